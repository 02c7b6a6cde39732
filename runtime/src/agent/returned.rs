//! Takes things out of an archive that has passed the scanner.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::Errno;

use super::archive::{self, Entry, Writer};
use super::scan;
use crate::sha256;
use crate::units::Size;

/// Where a file's bytes lie in its archive.
#[derive(Clone, Copy)]
struct Stored {
    start: u64,
    size: u64,
    mode: u32,
}

impl Stored {
    fn open(self, mut archive: &File) -> io::Result<io::Take<&File>> {
        archive.seek(io::SeekFrom::Start(self.start))?;
        Ok(archive.take(self.size))
    }

    fn digest(self, archive: &File) -> io::Result<String> {
        sha256::of_all(self.open(archive)?)
    }
}

/// The regular files. A hard link has no bytes of its own, and is not among them.
fn index(mut archive: &File) -> Result<HashMap<PathBuf, Stored>> {
    archive.rewind()?;
    let mut files = HashMap::new();
    for entry in tar::Archive::new(archive).entries_with_seek()? {
        let entry = entry?;
        if entry.header().entry_type().is_file() {
            let (start, size, mode) =
                (entry.raw_file_position(), entry.size(), entry.header().mode()?);
            files.insert(entry.path()?.into_owned(), Stored { start, size, mode });
        }
    }
    Ok(files)
}

/// The bytes of the regular file `name`, if there is one.
pub fn file<'a>(archive: &'a File, name: &str) -> Result<Option<io::Take<&'a File>>> {
    Ok(index(archive)?.remove(Path::new(name)).map(|found| found.open(archive)).transpose()?)
}

/// The bytes of `agent.result`; none if there is no such file.
pub fn result(archive: &File) -> Result<io::Take<&File>> {
    Ok(file(archive, dago_wire::RESULT)?.unwrap_or(archive.take(0)))
}

/// Writes `archive` anew with only the entries to `keep`, and then the `added` names and texts.
pub fn rewrite(
    mut archive: &File,
    keep: impl Fn(&Path) -> bool,
    added: &[(&str, &str)],
) -> Result<()> {
    let mut copy = archive::in_memory()?;
    archive.rewind()?;
    io::copy(&mut archive, &mut copy)?;
    copy.rewind()?;
    let mut writer = Writer::new(archive, Size::ANY)?;
    scan::entries(copy, Size::ANY, |entry, body| {
        if keep(&entry.path) { writer.add(entry, body) } else { Ok(()) }
    })?;
    for (name, text) in added {
        writer.add(&Entry::file(name, text.len() as u64), text.as_bytes())?;
    }
    writer.finish().map(drop)
}

/// Writes under `folder` the regular files of `archive` that differ from those of `original`.
pub fn extract_changes(archive: &File, original: Option<&File>, folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).with_context(|| format!("can't make {}", folder.display()))?;
    let top = OwnedFd::from(File::open(folder)?);
    let before = original.map(index).transpose()?.unwrap_or_default();
    for (path, file) in index(archive)? {
        if let Some((old, original)) = before.get(&path).zip(original)
            && (old.size, old.mode) == (file.size, file.mode)
            && old.digest(original)? == file.digest(archive)?
        {
            continue;
        }
        let written = create(&top, &path, file.mode)
            .and_then(|mut new| Ok(io::copy(&mut file.open(archive)?, &mut new)?));
        written.with_context(|| format!("can't write {}", folder.join(&path).display()))?;
    }
    Ok(())
}

/// Follows no link that `top` may hold already, and replaces a file rather than write into it.
fn create(top: &OwnedFd, path: &Path, mode: u32) -> Result<File> {
    let mut folder = top.try_clone()?;
    for name in path.parent().into_iter().flatten() {
        match rustix::fs::mkdirat(&folder, name, Mode::from_raw_mode(0o777)) {
            Ok(()) | Err(Errno::EXIST) => {}
            Err(errno) => return Err(errno.into()),
        }
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        folder = rustix::fs::openat(&folder, name, flags, Mode::empty())
            .with_context(|| format!("{} is there already, and is not a folder", name.display()))?;
    }
    let name = path.file_name().context("no name")?;
    match rustix::fs::unlinkat(&folder, name, AtFlags::empty()) {
        Ok(()) | Err(Errno::NOENT) => {}
        Err(errno) => return Err(errno.into()),
    }
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    Ok(rustix::fs::openat(&folder, name, flags, Mode::from_raw_mode(mode & 0o777 | 0o600))?.into())
}
