//! How the shim gets into a jail.
//!
//! Copying it in takes a tenth of the start, so the account keeps one copy beside its leases, and
//! each jail binds that read-only. Where that can't be, the jail gets a copy of its own.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::Result;
use rustix::fs::{CWD, StatVfsMountFlags};
use rustix::mount::OpenTreeFlags;

use crate::mounts::{READ_ONLY, attach};
use crate::{Spec, lease};

const SHIM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/dago-shim"));
/// File systems that surely let another UID run a file: ext4, XFS, Btrfs, ZFS, tmpfs and overlay.
const LOCAL: [u32; 6] = [0xef53, 0x5846_5342, 0x9123_683e, 0x2fc1_2fc1, 0x0102_1994, 0x794c_7630];

/// The account's copy, if it can have one.
pub(super) fn keep() -> Option<PathBuf> {
    let folder = lease::folder().ok()?;
    let (kind, flags) =
        (rustix::fs::statfs(&folder).ok()?.f_type, rustix::fs::statvfs(&folder).ok()?.f_flag);
    if !LOCAL.contains(&(kind as u32)) || flags.contains(StatVfsMountFlags::NOEXEC) {
        return None;
    }
    let path = folder.join(concat!("shim-", env!("DAGO_SHIM_HASH")));
    let is_whole = fs::metadata(&path).is_ok_and(|found| found.len() == SHIM.len() as u64);
    (is_whole || store(&folder, &path).is_ok()).then_some(path)
}

fn store(folder: &Path, path: &Path) -> Result<()> {
    let mut new = tempfile::NamedTempFile::new_in(folder)?;
    new.write_all(SHIM)?;
    new.as_file().set_permissions(Permissions::from_mode(0o555))?;
    new.as_file().sync_all()?;
    // Closed first: nothing can run while it is open for writing. A copy that another process has
    // just made may be in use, so it stays.
    new.into_temp_path().persist_noclobber(path)?;
    Ok(())
}

/// A mount of the `kept` copy that is not attached yet. It needs the account's UID.
pub(super) fn open(kept: &Path) -> Option<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let mount = rustix::mount::open_tree(CWD, kept, flags).ok()?;
    dago_sys::restrict_mount(&mount, READ_ONLY).ok().map(|()| mount)
}

fn inside(path: &str) -> PathBuf {
    Path::new(".").join(&path[1..])
}

/// Writes the links for the agent's commands, and the shim or else its mount point.
pub(super) fn write(spec: &Spec, mount: Option<&OwnedFd>) -> Result<()> {
    fs::create_dir_all(inside(dago_wire::BIN))?;
    let mut file =
        File::options().write(true).create_new(true).mode(0o555).open(inside(dago_wire::SHIM))?;
    file.write_all(if mount.is_some() { &[] } else { SHIM })?;
    for command in dago_wire::COMMANDS {
        symlink(spec.own(dago_wire::SHIM), inside(dago_wire::BIN).join(command))?;
    }
    Ok(())
}

pub(super) fn mount(mount: Option<&OwnedFd>) -> Result<()> {
    mount.map_or(Ok(()), |mount| attach(mount, &inside(dago_wire::SHIM)))
}
