//! Writes records to a file system. It follows no link below the top, and never writes into a file
//! that was there: it makes a new one in its place.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{BufRead, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use rustix::fs::{AtFlags, Mode, OFlags, Timespec, Timestamps, UTIME_OMIT, XattrFlags};
use rustix::io::Errno;

use super::{Entry, Kind, OPAQUE, OPAQUE_ATTRIBUTE, Problem, is_name, make_whiteout, read_content};

/// What a file is called until it is whole, if it is to replace another.
const NEW: &str = ".dago-new";
const FOLDER: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

/// Where a copy goes, by the rules of `docker cp`.
#[derive(Debug, PartialEq)]
pub struct Place {
    /// A folder that is there.
    pub folder: PathBuf,
    /// The copy's name in it. With none, the folder itself takes what the source holds.
    pub name: Option<OsString>,
}

impl Place {
    /// `name` is [that of the source](super::name_of).
    pub fn of(destination: &Path, name: Option<&OsStr>, is_folder: bool) -> Result<Self, Errno> {
        if name.map_or(!is_folder, |name| !is_name(name)) {
            return Err(Errno::ISDIR);
        }
        match rustix::fs::stat(destination) {
            Ok(status) if rustix::fs::FileType::from_raw_mode(status.st_mode).is_dir() => {
                return Ok(Self { folder: destination.into(), name: name.map(OsStr::to_owned) });
            }
            Ok(_) if is_folder => return Err(Errno::NOTDIR),
            Err(Errno::NOENT)
                if is_folder || !destination.as_os_str().as_bytes().ends_with(b"/") => {}
            Ok(_) => {}
            Err(error) => return Err(error),
        }
        let name = destination.file_name().ok_or(Errno::NOENT)?;
        let folder = destination.parent().filter(|parent| !parent.as_os_str().is_empty());
        Ok(Self { folder: folder.unwrap_or(Path::new(".")).into(), name: Some(name.into()) })
    }

    /// The copy's own path.
    pub fn path(&self) -> PathBuf {
        self.folder.iter().chain(self.name.as_deref()).collect()
    }
}

pub struct Extractor {
    top: OwnedFd,
    name: Option<OsString>,
    /// The folder of the last entry, by its path below `top`.
    last: Option<(PathBuf, OwnedFd)>,
    /// A folder gets its mode and its time once it is filled.
    folders: BTreeMap<PathBuf, (u32, Timestamps)>,
    /// Whether the file that is being written is called [`NEW`].
    is_replacing: bool,
    /// Whether it makes whiteouts and opaque folders.
    pub is_layer: bool,
}

impl Extractor {
    pub fn new(place: Place) -> Result<Self, Errno> {
        let top = rustix::fs::open(&place.folder, FOLDER, Mode::empty())?;
        Ok(Self {
            top,
            name: place.name,
            last: None,
            folders: BTreeMap::new(),
            is_replacing: false,
            is_layer: false,
        })
    }

    /// Writes one entry, and reads its content from `input` even if it can't be written.
    pub fn add(&mut self, entry: &Entry, input: &mut impl BufRead) -> Result<Option<Problem>> {
        let mut made = self.make(entry);
        if let Kind::File(size) = entry.kind {
            read_content(input, size, |bytes| {
                if let Ok(Some(file)) = &mut made
                    && let Err(error) = file.write_all(bytes)
                {
                    made = Err(Errno::from_io_error(&error).unwrap_or(Errno::IO));
                    self.discard(&entry.path);
                }
                Ok(())
            })
            .inspect_err(|_| made.iter().for_each(|_| self.discard(&entry.path)))?;
        }
        let finished = made.and_then(|file| {
            let Some(file) = file else { return Ok(()) };
            rustix::fs::fchmod(&file, Mode::from_raw_mode(entry.mode & 0o777))?;
            rustix::fs::futimens(&file, &times(entry))?;
            if std::mem::take(&mut self.is_replacing) {
                let (folder, name) = self.beside(&entry.path)?;
                rustix::fs::renameat(folder, NEW, folder, &name)?;
            }
            Ok(())
        });
        Ok(finished.err().map(|error| Problem::new(&entry.path, error)))
    }

    /// What has been written is now at `place`, but for the folders that are not to be kept.
    pub fn moved(mut self, place: Place, keep: impl Fn(&Path) -> bool) -> Result<Self, Errno> {
        // The folder that takes what the source holds stays as it is.
        let is_top = |path: &Path| place.name.is_none() && path.as_os_str().is_empty();
        self.folders.retain(|path, _| keep(path) && !is_top(path));
        Ok(Self { folders: self.folders, ..Self::new(place)? })
    }

    /// Gives the folders their modes and times, the deepest first.
    pub fn finish(mut self) -> Vec<Problem> {
        let mut problems = Vec::new();
        for (path, (mode, times)) in std::mem::take(&mut self.folders).into_iter().rev() {
            let set = self.beside(&path).and_then(|(folder, name)| {
                let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
                let folder = rustix::fs::openat(folder, &name, flags, Mode::empty())?;
                rustix::fs::futimens(&folder, &times)?;
                if mode & OPAQUE != 0 {
                    rustix::fs::fsetxattr(&folder, OPAQUE_ATTRIBUTE, b"y", XattrFlags::empty())?;
                }
                rustix::fs::fchmod(&folder, Mode::from_raw_mode(mode & 0o1777))
            });
            problems.extend(set.err().map(|error| Problem::new(&path, error)));
        }
        problems
    }

    /// Half a file would pass for a whole one.
    pub fn discard(&mut self, path: &Path) {
        let new = std::mem::take(&mut self.is_replacing).then(|| NEW.into());
        if let Ok((folder, name)) = self.beside(path) {
            let name = new.unwrap_or(name);
            let _ = rustix::fs::unlinkat(folder, &name, AtFlags::empty());
        }
    }

    fn make(&mut self, entry: &Entry) -> Result<Option<File>, Errno> {
        if self.name.is_none() && entry.path.as_os_str().is_empty() {
            return if entry.kind == Kind::Folder { Ok(None) } else { Err(Errno::ISDIR) };
        }
        let kept_bits = if self.is_layer { u32::MAX } else { !OPAQUE };
        let first = match &entry.kind {
            Kind::Whiteout if !self.is_layer => return Err(Errno::INVAL),
            Kind::HardLink(first) if *first == entry.path => return Ok(None),
            Kind::HardLink(first) => {
                let (folder, name) = self.beside(first)?;
                Some((rustix::io::fcntl_dupfd_cloexec(folder, 0)?, name))
            }
            _ => None,
        };
        let (folder, name) = self.beside(&entry.path)?;
        let name = name.as_os_str();
        match (&entry.kind, first) {
            (Kind::Folder, _) => {
                let there = rustix::fs::fstat(make_folder(folder, name, Mode::RWXU)?)?.st_mode;
                if there & 0o700 != 0o700 {
                    // An earlier copy may have closed it. Only its owner may open it again.
                    let _ = rustix::fs::chmodat(
                        folder,
                        name,
                        (there & 0o7777 | 0o700).into(),
                        AtFlags::empty(),
                    );
                }
                self.folders.insert(entry.path.clone(), (entry.mode & kept_bits, times(entry)));
            }
            (Kind::Whiteout, _) => make_whiteout(folder, name)?,
            (Kind::Link(target), _) => {
                replacing(folder, name, || rustix::fs::symlinkat(target, folder, name))?;
                rustix::fs::utimensat(folder, name, &times(entry), AtFlags::SYMLINK_NOFOLLOW)?;
            }
            (_, Some((from, first))) => {
                // A second name for a link would lead somewhere that nobody has checked.
                let status = rustix::fs::statat(&from, &first, AtFlags::SYMLINK_NOFOLLOW)?;
                if !rustix::fs::FileType::from_raw_mode(status.st_mode).is_file() {
                    return Err(Errno::INVAL);
                }
                let link = || rustix::fs::linkat(&from, &first, folder, name, AtFlags::empty());
                replacing(folder, name, link)?;
            }
            _ => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let create =
                    |name| rustix::fs::openat(folder, name, flags, Mode::RUSR | Mode::WUSR);
                let (file, is_replacing) = match create(name) {
                    Err(Errno::EXIST) if enter(folder, name).is_ok() => return Err(Errno::ISDIR),
                    Err(Errno::EXIST) => {
                        (replacing(folder, NEW.as_ref(), || create(NEW.as_ref()))?, true)
                    }
                    created => (created?, false),
                };
                self.is_replacing = is_replacing;
                return Ok(Some(file.into()));
            }
        }
        Ok(None)
    }

    /// The folder that holds `path`, made if need be, and the name in it.
    fn beside(&mut self, path: &Path) -> Result<(BorrowedFd<'_>, OsString), Errno> {
        let whole: PathBuf = self.name.as_deref().into_iter().chain(path).collect();
        let (Some(parent), Some(name)) = (whole.parent(), whole.file_name()) else {
            return Err(Errno::ISDIR);
        };
        let last = match self.last.take() {
            Some(last) if last.0 == parent => last,
            last => {
                let nearer = last.filter(|(path, _)| parent.starts_with(path));
                let (known, mut folder) = match nearer {
                    Some((path, folder)) => (path.iter().count(), folder),
                    None => (0, rustix::io::fcntl_dupfd_cloexec(&self.top, 0)?),
                };
                for name in parent.iter().skip(known) {
                    folder = match enter(folder.as_fd(), name) {
                        Err(Errno::NOENT) => make_folder(folder.as_fd(), name, 0o755.into())?,
                        entered => entered?,
                    };
                }
                (parent.into(), folder)
            }
        };
        Ok((self.last.insert(last).1.as_fd(), name.into()))
    }
}

fn enter(folder: BorrowedFd, name: &OsStr) -> Result<OwnedFd, Errno> {
    rustix::fs::openat(folder, name, FOLDER | OFlags::NOFOLLOW, Mode::empty())
}

/// One that is there stays, with what it holds.
fn make_folder(folder: BorrowedFd, name: &OsStr, mode: Mode) -> Result<OwnedFd, Errno> {
    match replacing(folder, name, || rustix::fs::mkdirat(folder, name, mode)) {
        Ok(()) | Err(Errno::ISDIR) => enter(folder, name),
        Err(error) => Err(error),
    }
}

/// Makes something new, in place of anything but a folder.
fn replacing<T>(
    folder: BorrowedFd,
    name: &OsStr,
    make: impl Fn() -> Result<T, Errno>,
) -> Result<T, Errno> {
    match make() {
        Err(Errno::EXIST) => {
            // `unlink` would blame a read-only parent first.
            if enter(folder, name).is_ok() {
                return Err(Errno::ISDIR);
            }
            rustix::fs::unlinkat(folder, name, AtFlags::empty()).and_then(|()| make())
        }
        made => made,
    }
}

fn times(entry: &Entry) -> Timestamps {
    Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        last_modification: Timespec { tv_sec: entry.time.0, tv_nsec: entry.time.1.into() },
    }
}
