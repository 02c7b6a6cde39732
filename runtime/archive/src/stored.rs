//! Takes things out of an archive that [`Writer`] wrote.
//!
//! This reads plain tar only, with no compression and no sparse files. It checks each path again,
//! since the writer may have run in a child that its input had taken over.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use dago_common::sha256;
use dago_common::units::Size;
use dago_wire::data::{self, Data};
use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::Errno;
use tar::EntryType;

use crate::writer::normalise;
use crate::{Entry, Kind, Writer};

fn describe(item: &tar::Entry<impl Read>) -> Result<Entry> {
    let (header, target) =
        (item.header(), || item.link_name().map(|to| to.unwrap_or_default().into()));
    let kind = match header.entry_type() {
        EntryType::Regular => Kind::File { size: item.size() },
        EntryType::Directory => Kind::Folder,
        EntryType::Symlink => Kind::Symlink(target()?),
        EntryType::Link => Kind::HardLink(target()?),
        _ => bail!("the archive is not as DAGO writes them"),
    };
    Ok(Entry {
        path: normalise(&item.path()?)?,
        kind,
        mode: header.mode()?,
        mtime: header.mtime()?,
    })
}

/// Calls `each` for every entry, and leaves the file's position at its start.
pub fn entries(
    mut archive: &File,
    mut each: impl FnMut(&Entry, &mut dyn Read) -> Result<()>,
) -> Result<()> {
    archive.rewind()?;
    for item in tar::Archive::new(BufReader::with_capacity(128 << 10, archive)).entries()? {
        let mut item = item?;
        each(&describe(&item)?, &mut item)?;
    }
    Ok(archive.rewind()?)
}

/// What an archive holds and where, found without reading the files' bytes.
pub struct Index<'a> {
    archive: &'a File,
    /// With where each one's bytes start.
    entries: HashMap<PathBuf, (Entry, u64)>,
}

impl<'a> Index<'a> {
    pub fn of(mut archive: &'a File) -> Result<Self> {
        archive.rewind()?;
        let mut entries = HashMap::new();
        for item in tar::Archive::new(archive).entries_with_seek()? {
            let item = item?;
            let entry = describe(&item)?;
            entries.insert(entry.path.clone(), (entry, item.raw_file_position()));
        }
        Ok(Self { archive, entries })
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

    fn digest(&self, path: &Path) -> io::Result<Option<String>> {
        self.open(path)?.map(sha256::of_all).transpose()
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
    let mut copy = dago_common::disk::in_memory()?;
    archive.rewind()?;
    io::copy(&mut archive, &mut copy)?;
    let mut writer = Writer::new(archive, Size::ANY)?;
    entries(&copy, |entry, body| if keep(&entry.path) { writer.add(entry, body) } else { Ok(()) })?;
    for (name, text) in added {
        writer.add(&Entry::file(name, text.len() as u64), text.as_bytes())?;
    }
    writer.finish().map(drop)
}

/// Writes under `folder` the regular files of `archive` that differ from those of `original`.
pub fn extract_changes(archive: &File, original: Option<&File>, folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).with_context(|| format!("can't make {}", folder.display()))?;
    let top = OwnedFd::from(File::open(folder)?);
    let (before, now) = (original.map(Index::of).transpose()?, Index::of(archive)?);
    for (path, (file, _)) in &now.entries {
        if let Some((before, old)) = before.as_ref().and_then(|all| Some((all, all.entry(path)?)))
            && (&old.kind, old.mode) == (&file.kind, file.mode)
            && before.digest(path)? == now.digest(path)?
        {
            continue;
        }
        let Some(mut body) = now.open(path)? else { continue };
        let written =
            create(&top, path, file.mode).and_then(|mut new| Ok(io::copy(&mut body, &mut new)?));
        written.with_context(|| format!("can't write {}", folder.join(path).display()))?;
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
