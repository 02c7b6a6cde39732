//! What jails keep on disk, in one private folder of the account's:
//!
//! - `jail.UID.RANDOM/files` has a jail's home, its temporary folders and a root's changes.
//! - `copy.UID.BOOT.LAYER/files` is a copy of a layer that belongs to that UID. An overlay can change
//!   no file of another owner. A jail takes a UID that has the copies which it needs, if one is free.
//!
//! Whoever uses one keeps it locked. The files inside belong to a leased UID, so the account reaches
//! them only through a [`helper`]. Nothing is synced, which is why a copy lasts only for one boot.

mod disk;
pub mod helper;
mod walks;

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, PipeReader};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use dago_common::disk::{make_private_folder, names};
use dago_common::units::Size;
use rustix::process::Pid;

use self::disk::Disk;
pub use self::disk::Excess;
use self::helper::{Helper, Task};
use crate::ids::{self, Ids};
use crate::lease::Lease;
use crate::{Layer, Spec, UidRange, storage};

const FILES: &str = "files";
/// Beside a whole copy, a link to its layer.
const SOURCE: &str = "source";

fn boot() -> String {
    let id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    id.chars().take(8).collect()
}

/// Deletes what dead jails have left, and copies that are of no more use. Returns the UIDs that have
/// idle copies of the layers that `spec` needs, the best first.
pub(crate) fn sweep(spec: &Spec, ids: &Ids) -> Vec<u32> {
    let mut scores = BTreeMap::<u32, Vec<bool>>::new();
    let wanted = Vec::from_iter(spec.owned_layers());
    for (uid, layer) in clear(&spec.scratch, ids, false).0 {
        if let Some(index) = wanted.iter().position(|one| one.id == layer) {
            scores.entry(uid).or_insert_with(|| vec![false; wanted.len()])[index] = true;
        }
    }
    // The lowest layers tend to be the largest.
    let mut uids = Vec::from_iter(scores);
    uids.sort_by(|one, other| other.1.cmp(&one.1));
    uids.into_iter().map(|(uid, _)| uid).collect()
}

/// As a start does, and with `all` every copy that no jail has now. Returns how many folders went.
pub fn prune(scratch: &Path, uids: Option<UidRange>, all: bool) -> Result<usize> {
    clear(scratch, &ids::find(uids)?.unwrap_or(Ids::Own), all).1
}

/// Returns the UID and the layer of each idle copy that stays, and how many folders went.
fn clear(scratch: &Path, ids: &Ids, all: bool) -> (Vec<(u32, String)>, Result<usize>) {
    let (mut idle, mut removed, mut this_boot) = (Vec::new(), Ok(0), None);
    if is_anothers(scratch) {
        return (idle, removed);
    }
    for name in names(scratch).unwrap_or_default() {
        let path = scratch.join(&name);
        let is_useful = |of: &str, boot: &String| !all && of == boot && path.join(SOURCE).exists();
        let parts = Vec::from_iter(name.split('.'));
        // The setting may name a folder that holds other things too.
        let is_ours = matches!(parts[..], [_, uid, .., last] if uid.parse::<u32>().is_ok()
            && last.len() >= 16 && last.bytes().all(|digit| digit.is_ascii_hexdigit()));
        let copy = match parts[..] {
            _ if !is_ours => continue,
            ["jail", _, _] => None,
            ["copy", uid, of, layer] if is_useful(of, this_boot.get_or_insert_with(boot)) => {
                uid.parse().ok().map(|uid| (uid, layer.to_owned()))
            }
            ["copy", _, _, _] => None,
            _ => continue,
        };
        if copy.is_some() {
            // If a jail has it, that holds its UID too.
            idle.extend(copy);
        } else if let Some(_lock) =
            File::open(&path).ok().filter(|folder| folder.try_lock().is_ok())
        {
            let deleted =
                delete(&path, ids).with_context(|| format!("can't delete {}", path.display()));
            removed = removed.and_then(|count| deleted.map(|()| count + 1));
        }
    }
    (idle, removed)
}

/// The usual place may be in /var/tmp, where anybody can be first.
fn is_anothers(scratch: &Path) -> bool {
    let owner = scratch.symlink_metadata().map(|found| found.uid());
    scratch.parent() == Some(Path::new("/var/tmp"))
        && owner.is_ok_and(|uid| uid != nix::unistd::geteuid().as_raw())
}

/// Makes the folder, if it can be ours.
pub fn prepare(scratch: &Path) -> io::Result<()> {
    make_private_folder(scratch)?;
    if is_anothers(scratch) { Err(io::Error::other("another user owns it")) } else { Ok(()) }
}

fn delete(folder: &Path, ids: &Ids) -> Result<()> {
    // First, so that half a copy never passes for a whole one.
    let _ = fs::remove_file(folder.join(SOURCE));
    let inside = fs::read_dir(folder.join(FILES)).into_iter().flatten().flatten().next();
    if let Some(owner) = inside.map(|entry| entry.metadata()).transpose()? {
        let files = File::open(folder.join(FILES))?;
        Helper::start_as(ids, (owner.uid(), owner.gid()), &Task::Empty, &[files.as_fd()])?
            .finish()?;
    }
    Ok(fs::remove_dir_all(folder)?)
}

/// Locks a folder, which is made if need be.
fn claim(path: &Path) -> io::Result<File> {
    loop {
        make_private_folder(path)?;
        let Ok(folder) = File::open(path) else { continue };
        folder.lock()?;
        // Another start may have taken it for an abandoned one.
        if folder.metadata()?.nlink() > 0 {
            return Ok(folder);
        }
    }
}

/// Makes the folder in which the leased UID makes its own.
fn make_files(parent: &Path) -> io::Result<File> {
    let path = parent.join(FILES);
    fs::create_dir_all(&path)?;
    fs::set_permissions(&path, Permissions::from_mode(0o777))?;
    File::open(path)
}

/// The host's folders that a jail is built from. The top layer comes first.
#[derive(Default)]
pub(crate) struct Places {
    image: Vec<PathBuf>,
    home: Vec<PathBuf>,
    disk: Option<PathBuf>,
}

/// The same, opened in the jail's mount namespace.
pub(crate) struct Folders {
    pub image: Vec<OwnedFd>,
    pub home: Vec<OwnedFd>,
    pub disk: Option<OwnedFd>,
}

impl Places {
    pub fn open(&self) -> Result<Folders> {
        let open = |path: &PathBuf| {
            let opened = File::open(path).map(OwnedFd::from);
            opened.with_context(|| {
                format!("can't open {}; remove the image and add it again", path.display())
            })
        };
        let all = |paths: &[PathBuf]| paths.iter().map(open).collect::<Result<_>>();
        Ok(Folders {
            image: all(&self.image)?,
            home: all(&self.home)?,
            disk: self.disk.as_ref().map(open).transpose()?,
        })
    }
}

/// One jail's part of the folder.
#[derive(Default)]
pub(crate) struct Scratch {
    pub places: Places,
    /// Each copy's folder, with its layer.
    copies: Vec<(PathBuf, Layer)>,
    own: Option<PathBuf>,
    /// The jail's user namespace.
    namespace: Option<OwnedFd>,
    pub disk: Option<Disk>,
    pub changes: Option<Changes>,
    is_sandbox: bool,
    locks: Vec<File>,
}

impl Scratch {
    /// Only names the folders, so that PID 1 can start knowing them.
    pub fn reserve(spec: &Spec, lease: &Lease) -> Result<Self> {
        let mut scratch = Self::default();
        let mut place = |layer: &Layer, is_owned: bool| {
            if !is_owned {
                return layer.path.clone();
            }
            let copy = spec.scratch.join(format!("copy.{}.{}.{}", lease.uid, boot(), layer.id));
            scratch.copies.push((copy.clone(), layer.clone()));
            copy.join(FILES).join(helper::COPY)
        };
        let image = spec.layers.iter().rev().map(|layer| place(layer, spec.is_root)).collect();
        let home = spec.home_layers.iter().rev().map(|layer| place(layer, true)).collect();
        scratch.own = spec
            .disk
            .map(|_| spec.scratch.join(format!("jail.{}.{:016x}", lease.uid, fastrand::u64(..))));
        scratch.places =
            Places { image, home, disk: scratch.own.as_ref().map(|own| own.join(FILES)) };
        scratch.is_sandbox = spec.is_sandbox;
        if scratch.own.is_some() || !scratch.copies.is_empty() {
            check(&spec.scratch).with_context(|| {
                format!("can't use {} for a jail's files; name another folder as `scratch` in host.toml", spec.scratch.display())
            })?;
        }
        Ok(scratch)
    }

    /// Makes the folders, once the namespace of `init` has its maps.
    pub fn prepare(&mut self, spec: &Spec, init: Pid) -> Result<()> {
        if self.own.is_none() && self.copies.is_empty() && !spec.is_sandbox {
            return Ok(());
        }
        let namespace =
            &*self.namespace.insert(File::open(format!("/proc/{init}/ns/user"))?.into());
        if let Some((own, limit)) = self.own.as_ref().zip(spec.disk) {
            let lock = claim(own)?;
            self.disk = Some(Disk::start(namespace, limit, make_files(own)?, &lock)?);
            self.locks.push(lock);
        }
        for (copy, layer) in &self.copies {
            self.locks.push(copy_layer(namespace, spec.inside_id(), layer, copy).with_context(
                || {
                    format!(
                        "can't copy the image to {}; `dago image prune` makes room",
                        spec.scratch.display()
                    )
                },
            )?);
        }
        Ok(())
    }

    /// Takes the /proc and the tmpfs of the jail that now stands.
    pub fn connect(&mut self, proc: &OwnedFd, tmpfs: &OwnedFd) -> Result<()> {
        self.disk.iter().try_for_each(|disk| disk.connect(proc))?;
        if let Some(namespace) = self.namespace.take().filter(|_| self.is_sandbox) {
            let files = self
                .places
                .disk
                .as_ref()
                .map_or_else(|| tmpfs.try_clone(), |disk| Ok(File::open(disk)?.into()))?;
            self.changes = Some(Changes { namespace, files });
        }
        Ok(())
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        self.disk.take().into_iter().for_each(Disk::finish);
        // What is still there is for the next start.
        self.own
            .iter()
            .flat_map(|own| [own.join(FILES), own.clone()])
            .for_each(|path| drop(fs::remove_dir(path)));
    }
}

fn check(scratch: &Path) -> Result<()> {
    prepare(scratch)?;
    let (found, system) = (scratch.metadata()?, rustix::fs::statfs(scratch)?);
    ensure!(found.uid() == rustix::process::geteuid().as_raw(), "it belongs to another user");
    ensure!(system.f_type as u32 != libc::NFS_SUPER_MAGIC as u32, "it is on NFS");
    ensure!(system.f_flags as u64 & libc::ST_NOEXEC == 0, "no program may run there (noexec)");
    ensure_room(scratch, 0)
}

/// Fails if so many more bytes in `folder` would take its file system's reserve.
fn ensure_room(folder: &Path, bytes: u64) -> Result<()> {
    let room = room_in(folder)?;
    ensure!(
        room > bytes,
        "its file system is nearly full: it has {} to spare",
        Size(room).rounded()
    );
    Ok(())
}

/// How much may still be written to the file system of `folder` before jails with a disk are ended.
pub fn room_in(folder: &Path) -> Result<u64> {
    let (free, reserve) = disk::free_and_reserve(File::open(folder)?)?;
    Ok(free.saturating_sub(reserve))
}

/// Returns a shared lock on a whole copy. With no range of UIDs, jails that run at once share one.
fn copy_layer(namespace: &OwnedFd, id: u32, layer: &Layer, copy: &Path) -> Result<File> {
    loop {
        if let Ok(lock) = File::open(copy)
            && lock.lock_shared().is_ok()
            && lock.metadata()?.nlink() > 0
            && copy.join(SOURCE).exists()
        {
            return Ok(lock);
        }
        make_private_folder(copy)?;
        let Some(_lock) = File::open(copy).ok().filter(|folder| folder.try_lock().is_ok()) else {
            // Another is making or deleting it.
            std::thread::sleep(std::time::Duration::from_millis(10));
            continue;
        };
        if copy.is_dir() && !copy.join(SOURCE).exists() {
            ensure_room(copy, layer.room)?;
            let (task, files) = (Task::Copy { from: layer.path.clone(), id }, make_files(copy)?);
            let _ = fs::remove_file(copy.join(SOURCE));
            Helper::start(namespace, &task, &[files.as_fd()])?.finish()?;
            symlink(&layer.path, copy.join(SOURCE))?;
        }
    }
}

/// Reads what a jail that runs has changed, as [layers](dago_wire::tree::send_layer).
pub struct Changes {
    namespace: OwnedFd,
    files: OwnedFd,
}

impl Changes {
    /// `take` gets the records of the home's changes, or else of those that root has made to the image.
    pub fn read<T>(&self, is_home: bool, take: impl FnOnce(PipeReader) -> Result<T>) -> Result<T> {
        let (reader, writer) = io::pipe()?;
        let task = Task::Send { part: if is_home { storage::HOME } else { storage::ROOT }.into() };
        let helper = Helper::start(&self.namespace, &task, &[self.files.as_fd(), writer.as_fd()])?;
        drop(writer);
        let (taken, sent) = (take(reader), helper.finish());
        taken.and_then(|taken| sent.map(|()| taken))
    }
}
