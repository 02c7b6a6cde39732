//! The folders that a jail can write to. One tmpfs serves them all, so that one limit covers them.
//! With a disk, that serves only /dev/shm and the shim, and one folder on disk serves the rest.

use std::fs::{self, File, Permissions};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::mount::{MntFlags, umount2};
use rustix::fs::{CWD, XattrFlags};
use rustix::mount::OpenTreeFlags;

use crate::Spec;
use crate::mounts::{INERT, attach, bind, new_mount, overlay};
use crate::scratch::Folders;
use crate::shares::by_descriptor;

/// Where the tmpfs sits while its parts are bound. It leaves with the host's root.
pub(super) const STAGE: &str = "/dev";
/// The names of the two parts that a snapshot reads.
pub(super) const HOME: &str = "home";
pub(super) const ROOT: &str = "root";

pub(super) struct Part {
    name: &'static str,
    pub place: &'static str,
    mode: u32,
    may_be_on_disk: bool,
}

pub(super) const PARTS: [Part; 5] = [
    Part { name: HOME, place: dago_wire::HOME, mode: 0o755, may_be_on_disk: true },
    Part { name: "tmp", place: "/tmp", mode: 0o1777, may_be_on_disk: true },
    Part { name: "var-tmp", place: "/var/tmp", mode: 0o1777, may_be_on_disk: true },
    Part { name: "shm", place: "/dev/shm", mode: 0o1777, may_be_on_disk: false },
    Part { name: "run", place: dago_wire::RUN, mode: 0o700, may_be_on_disk: false },
];

pub(super) struct Storage<'a> {
    tmpfs: OwnedFd,
    folders: &'a Folders,
}

impl<'a> Storage<'a> {
    pub fn new(spec: &Spec, folders: &'a Folders) -> Result<Self> {
        let (size, inodes) = (spec.storage.0.to_string(), (spec.storage.0 / 4096 + 16).to_string());
        let mut options = vec![("size", &*size), ("nr_inodes", &inodes)];
        // For `df`, which lists it among the machine's.
        options.extend(spec.observation.is_some().then_some(("source", "dago-jail")));
        Ok(Self { tmpfs: new_mount("tmpfs", &options)?, folders })
    }

    /// Makes one part's folder. If that is in the tmpfs, this must be at the [`STAGE`].
    fn make(&self, name: &str, mode: u32, may_be_on_disk: bool) -> Result<PathBuf> {
        let disk = self.folders.disk.as_ref().filter(|_| may_be_on_disk);
        let folder = disk.map_or(STAGE.into(), by_descriptor).join(name);
        fs::create_dir(&folder)?;
        fs::set_permissions(&folder, Permissions::from_mode(mode))?;
        Ok(folder)
    }

    /// An overlay of `layers` that keeps its changes in the part `name`.
    fn over(&self, layers: &[&OwnedFd], name: &str) -> Result<OwnedFd> {
        let (upper, work) =
            (self.make(name, 0o755, true)?, self.make(&format!("{name}-work"), 0o700, true)?);
        // Without them it would mount, and fail at the first folder that is replaced.
        rustix::fs::setxattr(&work, "user.dago", b"", XattrFlags::empty()).context(match self.folders.disk {
            Some(_) => "the scratch folder's file system has no extended attributes; set `scratch` in host.toml",
            None => "before Linux 6.6 an image's changes can't be kept in memory; add --disk SIZE",
        })?;
        overlay(layers, Some([&upper, &work]))
    }

    pub fn writable_root(&mut self, layers: &[&OwnedFd]) -> Result<OwnedFd> {
        // An upper layer has to be mounted somewhere, and the host's /dev is still needed.
        attach(&self.tmpfs, Path::new(STAGE))?;
        let root = self.over(layers, ROOT)?;
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        self.tmpfs = rustix::mount::open_tree(CWD, STAGE, flags)?;
        umount2(STAGE, MntFlags::MNT_DETACH)?;
        Ok(root)
    }

    /// Puts each part in its place below the working directory. Returns the tmpfs and the parts.
    pub fn add(self) -> Result<(OwnedFd, Vec<File>)> {
        attach(&self.tmpfs, Path::new(STAGE))?;
        fs::create_dir(Path::new(STAGE).join("empty"))?;
        let mut parts = Vec::new();
        for &Part { name, place, mode, may_be_on_disk } in &PARTS {
            let place = &place[1..];
            if name == HOME && !self.folders.home.is_empty() {
                attach(&self.over(&Vec::from_iter(&self.folders.home), HOME)?, Path::new(place))?;
            } else {
                bind(&self.make(name, mode, may_be_on_disk)?, place)?;
                self.folders
                    .disk
                    .iter()
                    .try_for_each(|_| dago_sys::restrict_mount_at(place, INERT))?;
            }
            parts.push(File::open(place)?);
        }
        Ok((self.tmpfs, parts))
    }
}
