//! Unpacking the home, which is the working directory, and knowing what came in.

use std::collections::HashMap;
use std::fs::{self, File, FileType, Metadata, Permissions};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use dago_wire::archive::Timestamp;
use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use rustix::io::Errno;
use tar::EntryType;

use crate::mend::{self, Originals};
use crate::{program, venv};

pub const BUFFER: usize = 64 << 10;

/// Tells whether a file was written or replaced.
#[derive(PartialEq)]
pub struct Stamp {
    pub kind: FileType,
    pub mtime: Timestamp,
    ctime: Timestamp,
    inode: u64,
    size: u64,
    mode: u32,
}

impl Stamp {
    pub fn of(file: &Metadata) -> Self {
        Self {
            kind: file.file_type(),
            mtime: Timestamp::of(file),
            ctime: Timestamp::new(file.ctime(), file.ctime_nsec()),
            inode: file.ino(),
            size: file.size(),
            mode: file.mode(),
        }
    }

    /// A write sets both times to the clock's tick. So it always shows, unless they were equal
    /// before: such a file counts as written.
    pub fn fits(&self, file: &Metadata) -> bool {
        *self == Self::of(file) && self.mtime != self.ctime
    }

    /// A link is never written, only replaced.
    pub fn is_of_link(&self, link: &Metadata) -> bool {
        (self.kind, self.inode) == (link.file_type(), link.ino())
    }
}

#[derive(Default)]
pub struct Home {
    pub unpacked: HashMap<PathBuf, Stamp>,
    /// Noted while their bytes pass, so that no file is opened again to find them.
    windows_scripts: Vec<PathBuf>,
    pub originals: Originals,
    /// What has not changed since then is the image's.
    began: Timestamp,
}

impl Home {
    /// The supervisor's scanner wrote `archive`: its paths are safe, a folder precedes its files,
    /// and nothing lies under a link.
    pub fn unpack(archive: impl Read) -> Result<Self> {
        let mut archive = tar::Archive::new(BufReader::with_capacity(BUFFER, archive));
        let (mut home, mut folders, mut environments) = (Self::default(), Vec::new(), Vec::new());
        let tick = rustix::time::clock_gettime(rustix::time::ClockId::RealtimeCoarse);
        home.began = Timestamp::new(tick.tv_sec, tick.tv_nsec);
        for entry in archive.entries()? {
            let mut entry = entry?;
            let (path, kind) = (entry.path()?.into_owned(), entry.header().entry_type());
            if kind.is_pax_global_extensions() {
                continue;
            }
            let (mtime, head) = (Timestamp::of_entry(&mut entry)?, program::head_of(&mut entry)?);
            if mend::is_windows_script(&path, &head) {
                home.windows_scripts.push(path.clone());
            }
            environments.extend(venv::marked_by(&path).map(Path::to_owned));
            make_room(&path, kind)
                .and_then(|()| create(&path, &head, &mut entry))
                .with_context(|| format!("can't unpack {}", path.display()))?;
            match kind {
                EntryType::Directory => folders.push((path, entry.header().mode()?, mtime)),
                _ => home.finish(path, mtime)?,
            }
        }
        for folder in environments {
            for (script, text) in venv::relocated(&folder) {
                (home.originals.replace(&script, text))
                    .with_context(|| format!("can't relocate {}", script.display()))?;
                home.stamp(script)?;
            }
        }
        // Last, since a folder may be read-only, and what is made in it sets its time.
        for (path, mode, mtime) in folders.into_iter().rev() {
            fs::set_permissions(&path, Permissions::from_mode(mode))?;
            home.finish(path, mtime)?;
        }
        // It is no file of the user's, and goes as the command starts.
        home.unpacked.remove(Path::new(dago_wire::STDIN));
        Ok(home)
    }

    /// Whether a snapshot has brought it, and it is as it was.
    pub fn is_from_image(&self, path: &Path, file: &Metadata) -> bool {
        Stamp::of(file).ctime < self.began && !self.unpacked.contains_key(path)
    }

    fn finish(&mut self, path: PathBuf, mtime: Timestamp) -> io::Result<()> {
        rustix::fs::utimensat(CWD, &path, &mtime.as_mtime(), AtFlags::SYMLINK_NOFOLLOW)?;
        self.stamp(path)
    }

    fn stamp(&mut self, path: PathBuf) -> io::Result<()> {
        let stamp = Stamp::of(&fs::symlink_metadata(&path)?);
        self.unpacked.insert(path, stamp);
        Ok(())
    }

    /// Makes an agent's code fit to run.
    pub fn mend(&mut self) -> Result<()> {
        let scripts = std::mem::take(&mut self.windows_scripts);
        self.originals.mend(&scripts)?;
        // Mending is not a change of the agent's.
        Ok(scripts.into_iter().try_for_each(|path| self.stamp(path))?)
    }
}

/// Opens a regular file of the home. It follows no link, and waits for no FIFO or lease.
pub fn open_regular(path: impl AsRef<Path>, flags: OFlags) -> io::Result<File> {
    let irregular = || io::Error::other("it is a link, or not a regular file; remove it");
    let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = match rustix::fs::open(path.as_ref(), flags, Mode::from_raw_mode(0o666)) {
        Err(Errno::LOOP | Errno::NXIO) => return Err(irregular()),
        opened => File::from(opened?),
    };
    // A folder on the way may have just been replaced by a link.
    let (found, home) = (file.metadata()?, fs::metadata(crate::layout::own(dago_wire::HOME))?);
    if found.is_file() && found.dev() == home.dev() { Ok(file) } else { Err(irregular()) }
}

/// What is unpacked takes the place of what a snapshot has there, but two folders become one.
fn make_room(path: &Path, kind: EntryType) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(old) if old.is_dir() && kind.is_dir() => {
            fs::set_permissions(path, Permissions::from_mode(0o700))
        }
        Ok(old) if old.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
}

/// `head` is what has been read of `entry`.
fn create(path: &Path, head: &[u8], entry: &mut tar::Entry<impl Read>) -> io::Result<()> {
    let target = entry.link_name()?.unwrap_or_default().into_owned();
    match entry.header().entry_type() {
        EntryType::Directory => fs::create_dir_all(path),
        EntryType::Symlink => std::os::unix::fs::symlink(target, path),
        EntryType::Link => fs::hard_link(target, path),
        _ => {
            let mut file = BufWriter::with_capacity(BUFFER, File::create_new(path)?);
            file.write_all(head)?;
            io::copy(entry, &mut file)?;
            file.into_inner()?.set_permissions(Permissions::from_mode(entry.header().mode()?))
        }
    }
}
