//! The user's folder. Every path is walked from its top, a name at a time, and through no link.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use dago_common::random::random_hex;
use dago_wire::archive::Timestamp;
use rustix::fs::{self as at, AtFlags, Mode, OFlags};
use rustix::io::Errno;

pub struct Folder {
    top: OwnedFd,
    /// Absolute, and with no link in it.
    pub path: PathBuf,
}

fn open(folder: &OwnedFd, name: &OsStr, flags: OFlags) -> Result<OwnedFd, Errno> {
    at::openat(folder, name, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}

fn enter(folder: &OwnedFd, name: &OsStr) -> Result<OwnedFd, Errno> {
    open(folder, name, OFlags::PATH | OFlags::DIRECTORY)
}

impl Folder {
    pub fn create(path: &Path) -> Result<Self> {
        fs::create_dir_all(path).with_context(|| format!("can't make {}", path.display()))?;
        Ok(Self { top: File::open(path)?.into(), path: path.canonicalize()? })
    }

    /// The folder that holds `path`, and its name there.
    fn place<'a>(&self, path: &'a Path) -> io::Result<(OwnedFd, &'a OsStr)> {
        let mut names = path.iter();
        let last = names.next_back().ok_or(Errno::INVAL)?;
        Ok((names.try_fold(self.top.try_clone()?, |folder, name| enter(&folder, name))?, last))
    }

    fn open(&self, path: &Path, flags: OFlags) -> io::Result<File> {
        let (folder, name) = self.place(path)?;
        Ok(open(&folder, name, flags)?.into())
    }

    pub fn find(&self, path: &Path) -> Option<Metadata> {
        self.open(path, OFlags::PATH).and_then(|found| found.metadata()).ok()
    }

    pub fn read(&self, path: &Path) -> io::Result<File> {
        self.open(path, OFlags::RDONLY | OFlags::NONBLOCK)
    }

    pub fn target(&self, link: &Path) -> Option<PathBuf> {
        let (folder, name) = self.place(link).ok()?;
        Some(OsStr::from_bytes(at::readlinkat(folder, name, []).ok()?.as_bytes()).into())
    }

    /// Makes `path` and the folders on its way. A regular file gives way, as it would to a file.
    pub fn make_folder(&self, path: &Path, mode: u32) -> Result<OwnedFd> {
        path.iter().try_fold(self.top.try_clone()?, |folder, name| {
            match enter(&folder, name) {
                Err(Errno::NOENT) => {}
                Err(Errno::NOTDIR | Errno::LOOP) => {
                    if !File::from(open(&folder, name, OFlags::PATH)?).metadata()?.is_file() {
                        bail!(
                            "{} is there already, and is not a folder; remove it",
                            name.display()
                        );
                    }
                    at::unlinkat(&folder, name, AtFlags::empty())?;
                }
                entered => return Ok(entered?),
            }
            match at::mkdirat(&folder, name, Mode::from_raw_mode(mode)) {
                Ok(()) | Err(Errno::EXIST) => Ok(enter(&folder, name)?),
                Err(errno) => Err(errno.into()),
            }
        })
    }

    /// Has `make` make something under a spare name, which then takes the place of `path`. So what
    /// is there is never written into, and stays if that fails.
    fn replace(&self, path: &Path, make: impl FnOnce(&OwnedFd, &str) -> Result<()>) -> Result<()> {
        let (parent, name) = path.parent().zip(path.file_name()).context("it has no name")?;
        let (folder, spare) = (self.make_folder(parent, 0o777)?, format!(".dago-{}", random_hex()));
        let rename = || at::renameat(&folder, &spare, &folder, name);
        let placed = make(&folder, &spare).and_then(|()| match rename() {
            Err(Errno::ISDIR) => match at::unlinkat(&folder, name, AtFlags::REMOVEDIR) {
                Err(Errno::NOTEMPTY) => {
                    bail!(
                        "a folder with files is there; remove it, or --mirror does if they went in"
                    )
                }
                removed => Ok(removed.and_then(|()| rename())?),
            },
            renamed => Ok(renamed?),
        });
        placed.inspect_err(|_| _ = at::unlinkat(&folder, &spare, AtFlags::empty()))
    }

    pub fn write(&self, path: &Path, mode: u32, mut body: impl Read) -> Result<()> {
        self.replace(path, |folder, name| {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let file = at::openat(folder, name, flags, Mode::from_raw_mode(mode & 0o777))?;
            Ok(io::copy(&mut body, &mut File::from(file)).map(drop)?)
        })
    }

    pub fn symlink(&self, path: &Path, target: &Path) -> Result<()> {
        self.replace(path, |folder, name| Ok(at::symlinkat(target, folder, name)?))
    }

    pub fn hard_link(&self, path: &Path, first: &Path) -> Result<()> {
        let (from, first) = self.place(first)?;
        self.replace(path, |to, name| Ok(at::linkat(from, first, to, name, AtFlags::empty())?))
    }

    /// A folder goes only if it is empty.
    pub fn remove(&self, path: &Path, is_folder: bool) -> io::Result<()> {
        let (folder, name) = self.place(path)?;
        let flags = if is_folder { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        Ok(at::unlinkat(folder, name, flags)?)
    }

    pub fn set_time(&self, path: &Path, time: Timestamp) -> io::Result<()> {
        let (folder, name) = self.place(path)?;
        Ok(at::utimensat(folder, name, &time.as_mtime(), AtFlags::SYMLINK_NOFOLLOW)?)
    }

    /// The owner keeps all rights, and nobody gains that to write.
    pub fn set_folder_mode(&self, path: &Path, mode: u32) -> io::Result<()> {
        let folder = self.open(path, OFlags::RDONLY | OFlags::DIRECTORY)?;
        let old = folder.metadata()?.mode();
        let new = 0o700 | (mode & 0o055) | (old & mode & 0o022) | (old & 0o7000);
        Ok(at::fchmod(folder, Mode::from_raw_mode(new))?)
    }
}
