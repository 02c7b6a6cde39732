//! `-` as one end of a copy: a tar, to and from the records that a sandbox speaks.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};

use anyhow::Result;
use dago_archive::{Entry, Kind, Writer, scan, stored};
use dago_wire::archive::Timestamp;
use dago_wire::sandbox::MAX_DATA;
use dago_wire::tree::{self, Record};

use super::copy::Records;
use crate::{MAX_ARCHIVE, temporary_file};

/// Another's tar is read only by the confined scanner.
pub(super) fn check(input: impl Read) -> Result<File> {
    let archive = temporary_file()?;
    scan::scan(input, &archive, MAX_ARCHIVE).map(|_| archive)
}

/// What the archive holds goes into a folder.
pub(super) fn to_records(archive: &File, output: &mut impl Write) -> Result<()> {
    let time = Timestamp::now().parts();
    Record::Entry(tree::Entry {
        path: PathBuf::new(),
        kind: tree::Kind::Folder,
        mode: 0o755,
        time,
    })
    .write(output)?;
    stored::entries(archive, |Entry { path, kind, mode, mtime }, body| {
        let kind = match kind.clone() {
            Kind::File { size } => tree::Kind::File(size),
            Kind::Folder => tree::Kind::Folder,
            Kind::Symlink(target) => tree::Kind::Link(target),
            Kind::HardLink(first) => tree::Kind::HardLink(first),
        };
        // A folder's name ends in `/` there.
        let entry =
            tree::Entry { path: path.iter().collect(), kind, mode: *mode, time: mtime.parts() };
        Record::Entry(entry).write(output)?;
        Ok(io::copy(body, output).map(drop)?)
    })?;
    Ok(Record::End.write(output)?)
}

/// The tar holds the source under its `name`.
pub(super) fn from_records(
    records: &mut Records,
    name: Option<&OsStr>,
    output: impl Write,
) -> Result<()> {
    // Dropping it would end the tar properly, and half a copy would pass for a whole one.
    let output = BufWriter::with_capacity(MAX_DATA, output);
    let mut writer = ManuallyDrop::new(Writer::to_stream(output, MAX_ARCHIVE));
    let named = |path: &Path| PathBuf::from_iter(name.into_iter().chain(path));
    let mut is_empty = true;
    while let Some(tree::Entry { path, kind, mode, time }) = records.entry()? {
        let (kind, size) = match kind {
            tree::Kind::File(size) => (Kind::File { size }, size),
            tree::Kind::Folder => (Kind::Folder, 0),
            tree::Kind::Whiteout => anyhow::bail!("the copy holds a record of an unknown kind"),
            tree::Kind::Link(target) => (Kind::Symlink(target), 0),
            tree::Kind::HardLink(first) => (Kind::HardLink(named(&first)), 0),
        };
        let entry =
            Entry { path: named(&path), kind, mode, mtime: Timestamp::new(time.0, time.1.into()) };
        writer.add(&entry, records.by_ref().take(size))?;
        is_empty = false;
    }
    if is_empty { Ok(()) } else { ManuallyDrop::into_inner(writer).finish().map(drop) }
}
