//! Takes things out of an archive that [`Writer`] wrote.
//!
//! This reads plain tar only, with no compression and no sparse files. It checks each path again,
//! since the writer may have run in a child that its input had taken over.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use dago_common::units::Size;
use dago_wire::archive::{Note, Timestamp};
use dago_wire::data::{self, Data};
use tar::EntryType;

use crate::writer::{check_note, normalise};
use crate::{Entry, Kind, Writer};

pub(crate) const FOREIGN: &str = "the archive is not as DAGO writes them";

enum Found {
    Entry(Entry),
    Note(Note),
}

fn describe(item: &mut tar::Entry<impl Read>) -> Result<Found> {
    if item.header().entry_type() == EntryType::XGlobalHeader {
        let note = Note::read(item)?.context(FOREIGN)?;
        return check_note(&note).map(|()| Found::Note(note));
    }
    let (mtime, path) = (Timestamp::of_entry(item)?, normalise(&item.path()?)?);
    let (header, target) = (item.header(), item.link_name()?.unwrap_or_default().into());
    let kind = match header.entry_type() {
        EntryType::Regular => Kind::File { size: item.size() },
        EntryType::Directory => Kind::Folder,
        EntryType::Symlink => Kind::Symlink(target),
        EntryType::Link => Kind::HardLink(target),
        _ => bail!(FOREIGN),
    };
    Ok(Found::Entry(Entry { path, kind, mode: header.mode()?, mtime }))
}

/// Calls `each` for every entry, and leaves the file's position at its start.
pub fn entries(
    mut archive: &File,
    mut each: impl FnMut(&Entry, &mut dyn Read) -> Result<()>,
) -> Result<()> {
    archive.rewind()?;
    for item in tar::Archive::new(BufReader::with_capacity(128 << 10, archive)).entries()? {
        let mut item = item?;
        if let Found::Entry(entry) = describe(&mut item)? {
            each(&entry, &mut item)?;
        }
    }
    Ok(archive.rewind()?)
}

/// What an archive holds and where, found without reading the files' bytes.
pub struct Index<'a> {
    archive: &'a File,
    /// With where each one's bytes start.
    entries: HashMap<PathBuf, (Entry, u64)>,
    pub(crate) notes: Vec<Note>,
}

impl<'a> Index<'a> {
    pub fn of(mut archive: &'a File) -> Result<Self> {
        archive.rewind()?;
        let (mut entries, mut notes) = (HashMap::new(), Vec::new());
        for item in tar::Archive::new(archive).entries_with_seek()? {
            let mut item = item?;
            match describe(&mut item)? {
                Found::Entry(entry) => {
                    entries.insert(entry.path.clone(), (entry, item.raw_file_position()));
                }
                Found::Note(note) => notes.push(note),
            }
        }
        Ok(Self { archive, entries, notes })
    }

    /// In no order.
    pub(crate) fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values().map(|(entry, _)| entry)
    }

    /// Writes the whole archive to an empty file, whose position it leaves at the start.
    pub(crate) fn copy_to(&self, mut output: &File) -> Result<()> {
        let mut archive = self.archive;
        archive.rewind()?;
        io::copy(&mut archive, &mut output)?;
        Ok(output.rewind()?)
    }

    pub fn entry(&self, path: impl AsRef<Path>) -> Option<&Entry> {
        self.entries.get(path.as_ref()).map(|(entry, _)| entry)
    }

    /// The bytes of a regular file. A hard link has none of its own.
    pub fn open(&self, path: impl AsRef<Path>) -> io::Result<Option<io::Take<&'a File>>> {
        let (mut archive, found) = (self.archive, self.entries.get(path.as_ref()));
        let Some((size, start)) = found.and_then(|(entry, start)| Some((entry.size()?, *start)))
        else {
            return Ok(None);
        };
        archive.seek(io::SeekFrom::Start(start))?;
        Ok(Some(archive.take(size)))
    }

    /// One of an agent's own files, which may be absent but not of another kind.
    pub fn small_file(&self, name: &str, most: Size) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        if self.entry(name).is_some() {
            let body = self.open(name)?;
            let mut body = body.with_context(|| {
                format!("{name} must be a regular file, not a link or a folder")
            })?;
            ensure!(body.limit() <= most.0, "{name} is over {most}");
            body.read_to_end(&mut bytes)?;
        }
        Ok(bytes)
    }

    /// The variables of `agent.data`.
    pub fn data(&self) -> Result<Data> {
        Data::parse(&self.small_file(dago_wire::DATA, Size(data::MAX_BYTES as u64))?)
    }
}

/// The bytes of the regular file `name`, if there is one.
pub fn file<'a>(archive: &'a File, name: &str) -> Result<Option<io::Take<&'a File>>> {
    Ok(Index::of(archive)?.open(name)?)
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
    let mut copy = dago_common::disk::temporary_beside(archive)?;
    archive.rewind()?;
    io::copy(&mut archive, &mut copy)?;
    let mut writer = Writer::new(archive, Size::ANY)?;
    entries(&copy, |entry, body| if keep(&entry.path) { writer.add(entry, body) } else { Ok(()) })?;
    for (name, text) in added {
        writer.add(&Entry::file(name, text.len() as u64), text.as_bytes())?;
    }
    writer.finish().map(drop)
}
