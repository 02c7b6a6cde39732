//! Shares that appear only when the supervisor puts them in place.
//!
//! PID 1 builds each like any share, takes it out of the tree again and hands it over, so nothing
//! in the jail holds it. A short-lived process of ours later enters the namespaces and mounts it.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::mount::{MntFlags, umount2};
use rustix::fs::{CWD, Mode, OFlags};
use rustix::mount::OpenTreeFlags;

use crate::mounts;

/// Each takes two of the descriptors that one message can carry.
pub const MAX_ATTACHABLE: usize = 16;

/// Runs in the jail's new root. `shares` has the mounts of each, the outermost first.
pub(super) fn set_aside(shares: Vec<Vec<(PathBuf, OwnedFd)>>) -> Result<Vec<OwnedFd>> {
    let mut files = Vec::new();
    if !shares.is_empty() {
        files.push(File::open("/proc/self/ns/user")?.into());
        files.push(File::open("/proc/self/ns/mnt")?.into());
    }
    for share in shares {
        share.iter().try_for_each(|(place, mount)| mounts::add_share(mount, place))?;
        let (root, (place, _)) = (Path::new("/"), share.first().context("a share has no mount")?);
        let place = root.join(dago_common::paths::resolve(root, place)?);
        let flags = OpenTreeFlags::OPEN_TREE_CLONE
            | OpenTreeFlags::AT_RECURSIVE
            | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        files.push(rustix::mount::open_tree(CWD, &place, flags)?);
        umount2(&place, MntFlags::MNT_DETACH)?;
        files.push(rustix::fs::open(&place, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?);
    }
    Ok(files)
}

/// The shares of [`Spec::attachable`](crate::Spec::attachable).
#[derive(Default)]
pub struct Attachments {
    /// The jail's user and mount namespaces.
    namespaces: Vec<OwnedFd>,
    /// Each share's mounts and its place, until it is there.
    shares: Vec<Option<(OwnedFd, OwnedFd)>>,
}

impl Attachments {
    /// Takes what [`set_aside`] gave for `count` shares.
    pub(super) fn new(count: usize, mut next: impl FnMut() -> Result<OwnedFd>) -> Result<Self> {
        if count == 0 {
            return Ok(Self::default());
        }
        let namespaces = vec![next()?, next()?];
        let shares = (0..count).map(|_| Ok(Some((next()?, next()?)))).collect::<Result<_>>()?;
        Ok(Self { namespaces, shares })
    }

    /// Makes one of them appear, if it has not yet.
    pub fn attach(&mut self, index: usize) -> Result<()> {
        let Some((tree, place)) = &self.shares[index] else { return Ok(()) };
        dago_sys::mount_within(&self.namespaces, tree, place).context("can't mount the share")?;
        self.shares[index] = None;
        Ok(())
    }
}
