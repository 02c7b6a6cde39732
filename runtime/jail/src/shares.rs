//! Folders of the host that a jail may read.
//!
//! A socket or FIFO under a read-only bind still leads to the host. Under an overlay it does not,
//! so each folder is shown through one. An overlay can't have mounts below it, so a folder that
//! has some is rebuilt as a list of its entries, each shared in turn.

use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use anyhow::{Context, Error, Result, bail, ensure};
use dago_common::grants::Share;
use rustix::fs::{Access, FileType, Mode, OFlags};
use rustix::mount::OpenTreeFlags;

use crate::mounts::{READ_ONLY, new_mount};

const MAX_MOUNTS: usize = 1000;
/// File systems that an overlay may refuse, and that can hold no socket or FIFO: FAT, exFAT, sysfs
/// and both kinds of cgroup.
const PLAIN_FILE_SYSTEMS: [u32; 5] = [0x4d44, 0x2011_bab0, 0x6265_6572, 0x0027_e0eb, 0x6367_7270];

/// A share whose source is held open, so that what is checked is what the jail gets.
#[derive(Debug, Clone)]
pub struct OpenShare {
    /// Its source is canonical.
    pub share: Share,
    source: Arc<OwnedFd>,
}

impl OpenShare {
    pub fn open(share: Share) -> io::Result<Self> {
        let source = open_path(&share.source)?.into();
        Ok(Self { share, source })
    }

    /// A path that leads to the source, whatever has become of its name.
    pub fn pinned(&self) -> PathBuf {
        by_descriptor(&self.source)
    }

    /// A mount can be made only of what was opened in the same mount namespace.
    fn reopen(&self) -> Result<(&Share, OwnedFd)> {
        let shown = self.share.source.display();
        let again = open_path(&self.share.source).with_context(|| format!("can't open {shown}"))?;
        let identity = |file: &OwnedFd| rustix::fs::fstat(file).map(|it| (it.st_dev, it.st_ino));
        ensure!(
            identity(&again)? == identity(&self.source)?,
            "the share {shown} was replaced after it had been checked; try again"
        );
        Ok((&self.share, again))
    }
}

/// The shares' sources, opened.
pub(super) struct Sources<'a> {
    opened: Vec<(&'a Share, OwnedFd)>,
    mount_points: Vec<PathBuf>,
}

impl<'a> Sources<'a> {
    pub fn open(shares: &'a [OpenShare]) -> Result<Self> {
        let mut opened = shares.iter().map(OpenShare::reopen).collect::<Result<Vec<_>>>()?;
        // A share inside another comes after it.
        opened.sort_by_key(|(share, _)| share.place());
        let mounts = if shares.is_empty() { Vec::new() } else { crate::mount_table::read()? };
        let mount_points = mounts.into_iter().map(|mount| mount.point).collect();
        Ok(Self { opened, mount_points })
    }

    /// Each share's place, and whether it is a folder.
    pub fn places(&self) -> Result<Vec<(&Path, bool)>> {
        self.opened
            .iter()
            .map(|(share, source)| Ok((share.place(), kind(source)?.is_dir())))
            .collect()
    }

    /// Detached read-only mounts with their places, in the order to attach them. Call it under the
    /// agent's UID: an overlay reads with the rights of its maker. `empty` is an empty folder.
    pub fn mount(self, empty: &Path) -> Result<Vec<(PathBuf, OwnedFd)>> {
        let mut builder = Builder { mount_points: &self.mount_points, empty, mounts: Vec::new() };
        for (share, source) in &self.opened {
            let shown = share.source.display();
            ensure!(
                is_readable(source)?,
                "the agent's UID may not read the share {shown}; {}",
                super::diagnosis::ways_to_share(&share.source)
            );
            builder.add(source, &share.source, share.place())?;
        }
        Ok(builder.mounts)
    }
}

struct Builder<'a> {
    mount_points: &'a [PathBuf],
    empty: &'a Path,
    mounts: Vec<(PathBuf, OwnedFd)>,
}

impl Builder<'_> {
    fn add(&mut self, source: &OwnedFd, path: &Path, place: &Path) -> Result<()> {
        let shown = path.display();
        ensure!(
            self.mounts.len() < MAX_MOUNTS,
            "sharing {shown} takes over {MAX_MOUNTS} mounts; share folders that have no mounts below"
        );
        let has_mounts =
            self.mount_points.iter().any(|point| point.starts_with(path) && point != path);
        let plain = PLAIN_FILE_SYSTEMS.contains(&(rustix::fs::fstatfs(source)?.f_type as u32));
        let mount = match kind(source)? {
            FileType::Directory if has_mounts => return self.add_entries(source, path, place),
            FileType::Directory if !plain => {
                let layers =
                    format!("{}:{}", by_descriptor(source).display(), self.empty.display());
                new_mount("overlay", &[("lowerdir", &layers), ("userxattr", "")])
            }
            FileType::Directory | FileType::RegularFile => {
                let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::AT_EMPTY_PATH;
                rustix::mount::open_tree(source, "", flags).map_err(Error::from)
            }
            _ => bail!("{shown} is neither a folder nor a regular file, so it can't be shared"),
        };
        let mount = mount.with_context(|| format!("can't share {shown} through an overlay"))?;
        dago_sys::restrict_mount(&mount, READ_ONLY)?;
        self.mounts.push((place.to_owned(), mount));
        Ok(())
    }

    fn add_entries(&mut self, source: &OwnedFd, path: &Path, place: &Path) -> Result<()> {
        let list = new_mount("tmpfs", &[("mode", "755"), ("size", "1m")])?;
        self.mounts.push((place.to_owned(), list.try_clone()?));
        for entry in fs::read_dir(by_descriptor(source))? {
            let entry = entry?;
            let name = entry.file_name();
            let Ok(child) = open_path(&entry.path()) else { continue };
            let kind = kind(&child)?;
            let readable = kind != FileType::Symlink && is_readable(&child)?;
            let mode = Mode::from_raw_mode(if readable { 0o555 } else { 0 });
            match kind {
                FileType::Symlink => {
                    rustix::fs::symlinkat(fs::read_link(entry.path())?, &list, &name)?
                }
                FileType::Directory => rustix::fs::mkdirat(&list, &name, mode)?,
                FileType::RegularFile => rustix::fs::mknodat(&list, &name, kind, mode, 0)?,
                _ => continue,
            }
            if readable {
                self.add(&child, &path.join(&name), &place.join(&name))?;
            }
        }
        Ok(dago_sys::restrict_mount(&list, READ_ONLY)?)
    }
}

fn open_path(path: &Path) -> rustix::io::Result<OwnedFd> {
    rustix::fs::open(path, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}

pub(super) fn by_descriptor(file: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

fn kind(file: &OwnedFd) -> Result<FileType> {
    Ok(FileType::from_raw_mode(rustix::fs::fstat(file)?.st_mode))
}

fn is_readable(file: &OwnedFd) -> Result<bool> {
    let enter = if kind(file)?.is_dir() { Access::EXEC_OK } else { Access::empty() };
    Ok(rustix::fs::access(by_descriptor(file), Access::READ_OK | enter).is_ok())
}
