//! The one gate for archives. Whatever is stored, sent on or unpacked was written by [`Writer`],
//! as a plain tar in which every name is safe and stands once, so no two readers can disagree.
//! A symbolic link may point anywhere, since nothing ever lies under one.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use dago_common::units::Size;
use dago_wire::archive::{self, MAX_DEPTH, MAX_ENTRIES, MAX_PATH, Note, Timestamp, header};
use dago_wire::{CODE, DATA};
use serde::{Deserialize, Serialize};
use tar::EntryType;

const MAX_NAME: usize = 255;
/// One for each entry that went in, one for each that came out, and a few more.
const MAX_NOTES: usize = 3 * MAX_ENTRIES;
/// What the jail's storage takes at least for an entry.
const PAGE: u64 = 4096;
const TOO_LONG: &str = "shorten it, or bring it inside a tar";

#[derive(Debug, Clone, PartialEq)]
pub enum Kind {
    File { size: u64 },
    Folder,
    Symlink(PathBuf),
    HardLink(PathBuf),
}

#[derive(Debug, Clone)]
pub struct Entry {
    pub path: PathBuf,
    pub kind: Kind,
    pub mode: u32,
    pub mtime: Timestamp,
}

impl Entry {
    /// A file that DAGO adds.
    pub fn file(name: &str, size: u64) -> Self {
        Self {
            path: name.into(),
            kind: Kind::File { size },
            mode: 0o644,
            mtime: Timestamp::default(),
        }
    }

    /// `None` for all but a regular file.
    pub fn size(&self) -> Option<u64> {
        if let Kind::File { size } = self.kind { Some(size) } else { None }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Seen {
    File,
    Link,
    Folder,
    /// A folder that we wrote because something in it came first.
    Implied,
}

/// What an archive turned out to hold.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Contents {
    /// The room that it takes when unpacked.
    pub storage: u64,
    /// The size of `agent.data`.
    pub data: u64,
    /// The folder that holds everything, if `agent.code` is in it.
    pub wrapper: Option<Vec<u8>>,
}

pub struct Writer<'a> {
    tar: tar::Builder<Box<dyn Write + 'a>>,
    /// What is to be rewound at the end.
    file: Option<&'a File>,
    storage: Size,
    seen: HashMap<PathBuf, Seen>,
    notes: usize,
    contents: Contents,
}

impl<'a> Writer<'a> {
    /// Replaces what `file` holds. The entries must fit in `storage` when unpacked.
    pub fn new(mut file: &'a File, storage: Size) -> Result<Self> {
        file.set_len(0)?;
        file.rewind()?;
        let output = BufWriter::with_capacity(128 << 10, file);
        Ok(Self { file: Some(file), ..Self::to_stream(output, storage) })
    }

    pub fn to_stream(output: impl Write + 'a, storage: Size) -> Self {
        let (tar, (seen, contents)) =
            (tar::Builder::new(Box::new(output) as _), Default::default());
        Self { tar, file: None, storage, seen, notes: 0, contents }
    }

    pub fn add(&mut self, entry: &Entry, body: impl Read) -> Result<()> {
        let shown: String = entry.path.to_string_lossy().chars().take(200).collect();
        self.check_and_write(entry, body).context(shown)
    }

    fn check_and_write(&mut self, entry: &Entry, body: impl Read) -> Result<()> {
        let path = normalise(&entry.path)?;
        if path.as_os_str().is_empty() {
            ensure!(entry.kind == Kind::Folder, "an entry has no name");
            return Ok(());
        }
        self.add_parents(&path, entry.mtime)?;
        match (self.seen.get(&path), &entry.kind) {
            (None, _) => {}
            (Some(Seen::Implied), Kind::Folder) => {
                self.seen.insert(path, Seen::Folder);
                return Ok(());
            }
            _ => bail!("the name stands twice; make the archive anew, without appending to it"),
        }
        let (kind, seen, target) = match &entry.kind {
            Kind::File { .. } => (EntryType::Regular, Seen::File, None),
            Kind::Folder => (EntryType::Directory, Seen::Folder, None),
            Kind::Symlink(target) => (EntryType::Symlink, Seen::Link, Some(check_target(target)?)),
            Kind::HardLink(target) => {
                let target =
                    normalise(target).context("the hard link points out of the archive")?;
                let is_file = self.seen.get(&target) == Some(&Seen::File);
                ensure!(is_file, "the hard link does not point at an earlier file of the archive");
                (EntryType::Link, Seen::File, Some(target))
            }
        };
        let (mut header, size) = (header(kind, entry.mode), entry.size().unwrap_or(0));
        self.claim(&path, seen, size)?;
        if path == Path::new(DATA) {
            self.contents.data = size;
        }
        header.set_size(size);
        let body = Exactly { body, left: size };
        Ok(archive::append(&mut self.tar, (header, entry.mtime), &path, target.as_deref(), body)?)
    }

    pub fn note(&mut self, note: &Note) -> Result<()> {
        self.notes += 1;
        ensure!(self.notes <= MAX_NOTES, "the archive has over {MAX_NOTES} notes");
        check_note(note)?;
        Ok(note.write(&mut self.tar)?)
    }

    fn add_parents(&mut self, path: &Path, mtime: Timestamp) -> Result<()> {
        let Some(parent) = path.parent().filter(|parent| !parent.as_os_str().is_empty()) else {
            return Ok(());
        };
        match self.seen.get(parent) {
            Some(Seen::Folder | Seen::Implied) => Ok(()),
            Some(_) => bail!("it lies under {}, which is not a folder", parent.display()),
            None => {
                self.add_parents(parent, mtime)?;
                self.claim(parent, Seen::Implied, 0)?;
                let header = (header(EntryType::Directory, 0o755), mtime);
                Ok(archive::append(&mut self.tar, header, parent, None, io::empty())?)
            }
        }
    }

    fn claim(&mut self, path: &Path, seen: Seen, size: u64) -> Result<()> {
        ensure!(
            self.seen.len() < MAX_ENTRIES,
            "the archive has over {MAX_ENTRIES} entries; put many small files into one"
        );
        let pages = size.div_ceil(PAGE).max(1);
        self.contents.storage = self.contents.storage.saturating_add(pages.saturating_mul(PAGE));
        ensure!(
            self.contents.storage <= self.storage.0,
            "with this the files take more than the storage limit of {}; bring less, or raise `storage`",
            self.storage
        );
        self.seen.insert(path.to_owned(), seen);
        Ok(())
    }

    pub fn has(&self, name: &str) -> bool {
        self.seen.contains_key(Path::new(name))
    }

    /// Leaves the file's position at its start.
    pub fn finish(mut self) -> Result<Contents> {
        self.tar.into_inner()?.flush()?;
        self.file.iter_mut().try_for_each(Seek::rewind)?;
        let codes = self.seen.keys().filter(|path| path.ends_with(CODE));
        let folder = codes.filter_map(|path| path.parent()).min_by_key(|path| path.iter().count());
        let wraps = |folder: &&Path| {
            !folder.as_os_str().is_empty()
                && self.seen.keys().all(|path| path.starts_with(folder) || folder.starts_with(path))
        };
        self.contents.wrapper = folder.filter(wraps).map(|path| path.as_os_str().as_bytes().into());
        Ok(self.contents)
    }
}

pub(crate) fn check_note(note: &Note) -> Result<()> {
    if let Some(path) = note.path() {
        ensure!(
            path.file_name().is_some() && normalise(path)? == path,
            "a note's path is not plain"
        );
    }
    if let Note::Link(.., target) = note {
        check_target(target)?;
    }
    Ok(())
}

fn check_target(target: &Path) -> Result<PathBuf> {
    let bytes = target.as_os_str().as_bytes();
    ensure!(bytes.len() <= MAX_PATH, "its target is over {MAX_PATH} bytes long; {TOO_LONG}");
    ensure!(!bytes.is_empty() && !bytes.contains(&0), "the link has no target; leave it out");
    Ok(target.into())
}

/// For an agent that is handed in as a tar, which anybody may also unpack with another program.
pub fn check_stays_inside(entry: &Entry) -> Result<()> {
    match &entry.kind {
        Kind::Symlink(target)
            if !dago_wire::link_stays_inside(&normalise(&entry.path)?, target) =>
        {
            bail!(
                "{:.200}: the link to {:.200} may point out of the archive; put the file itself there, \
             or bring the link with --in",
                entry.path.to_string_lossy(),
                target.to_string_lossy()
            )
        }
        _ => Ok(()),
    }
}

pub fn normalise(path: &Path) -> Result<PathBuf> {
    ensure!(
        path.as_os_str().len() <= MAX_PATH,
        "the path is over {MAX_PATH} bytes long; {TOO_LONG}"
    );
    let mut normal = PathBuf::new();
    for part in path.components() {
        match part {
            Component::CurDir => {}
            Component::Normal(name) if name.len() <= MAX_NAME && !name.as_bytes().contains(&0) => {
                normal.push(name);
            }
            Component::Normal(_) => bail!("a name is over {MAX_NAME} bytes long, or holds a NUL"),
            Component::ParentDir => bail!("the path has a .. in it; pack from inside the folder"),
            _ => bail!("the path is absolute; pack from inside the folder (tar -C FOLDER .)"),
        }
    }
    ensure!(
        normal.components().count() <= MAX_DEPTH,
        "the path is over {MAX_DEPTH} levels deep; {TOO_LONG}"
    );
    Ok(normal)
}

/// Gives just the bytes that the header promised, or fails.
struct Exactly<R> {
    body: R,
    left: u64,
}

impl<R: Read> Read for Exactly<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.body.by_ref().take(self.left).read(buffer)?;
        if count == 0 && self.left > 0 && !buffer.is_empty() {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the file is cut short"));
        }
        self.left -= count as u64;
        Ok(count)
    }
}
