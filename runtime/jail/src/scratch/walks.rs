//! Counts and deletes a tree that a jail has made, and may be changing. No link is followed.

use std::collections::HashSet;
use std::ffi::{CStr, CString};
use std::os::fd::{AsFd, OwnedFd};

use anyhow::Result;
use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, Stat};
use rustix::io::Errno;

/// Each file, folder and link counts as at least this much, which bounds the inodes too.
const LEAST: u64 = 4096;
/// A tree that is deeper than this is not counted, and so is taken to be too large.
const MAX_DEPTH: usize = 500;

fn enter(folder: impl AsFd, name: impl rustix::path::Arg) -> Result<OwnedFd, Errno> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    rustix::fs::openat(folder, name, flags, Mode::empty())
}

fn names(folder: &OwnedFd) -> impl Iterator<Item = CString> + use<> {
    let entries = Dir::read_from(folder).into_iter().flatten().map_while(Result::ok);
    entries
        .map(|entry| entry.file_name().to_owned())
        .filter(|name| ![c".", c".."].contains(&&**name))
}

fn kind(status: &Stat) -> FileType {
    FileType::from_raw_mode(status.st_mode)
}

fn room(status: &Stat) -> u64 {
    (status.st_blocks as u64 * 512).max(LEAST)
}

pub fn size(folder: &OwnedFd) -> u64 {
    size_at(folder, 0, &mut HashSet::new())
}

fn size_at(folder: &OwnedFd, depth: usize, linked: &mut HashSet<u64>) -> u64 {
    if depth > MAX_DEPTH {
        return u64::MAX;
    }
    let size = |name: CString| match rustix::fs::statat(folder, &name, AtFlags::SYMLINK_NOFOLLOW) {
        Ok(status) if kind(&status) == FileType::Directory => {
            let below = enter(folder, &name).map_or(0, |inner| size_at(&inner, depth + 1, linked));
            below.saturating_add(room(&status))
        }
        Ok(status) if status.st_nlink < 2 || linked.insert(status.st_ino) => room(&status),
        _ => 0,
    };
    names(folder).map(size).fold(0, u64::saturating_add)
}

fn pids(proc: &OwnedFd) -> impl Iterator<Item = u32> + use<> {
    names(proc).filter_map(|name| name.to_str().ok()?.parse().ok())
}

pub fn has_processes(proc: &OwnedFd) -> bool {
    pids(proc).next().is_some()
}

/// Of the files on disk that a process of the jail has open and that have no name.
pub fn size_of_deleted(proc: &OwnedFd) -> u64 {
    let (mut seen, mut size) = (HashSet::new(), 0);
    for files in pids(proc).filter_map(|pid| enter(proc, format!("{pid}/fd")).ok()) {
        let open = |name: CString| {
            rustix::fs::openat(&files, name, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()
        };
        for file in names(&files).filter_map(open) {
            let is_on_disk = || {
                rustix::fs::fstatfs(&file)
                    .is_ok_and(|system| system.f_type as u32 != libc::TMPFS_MAGIC as u32)
            };
            let deleted = rustix::fs::fstat(&file)
                .ok()
                .filter(|one| one.st_nlink == 0 && kind(one).is_file());
            let deleted =
                deleted.filter(|one| is_on_disk() && seen.insert((one.st_dev, one.st_ino)));
            size += deleted.as_ref().map_or(0, room);
        }
    }
    size
}

/// Deletes all that `top` holds, however deep.
pub fn empty(top: &OwnedFd) -> Result<()> {
    while let Some(name) = names(top).next() {
        remove(top, &name, top, 0)?;
    }
    Ok(())
}

fn remove(folder: &OwnedFd, name: &CStr, top: &OwnedFd, depth: usize) -> Result<(), Errno> {
    match rustix::fs::unlinkat(folder, name, AtFlags::empty()) {
        // It has its turn later.
        Err(Errno::ISDIR) if depth > 64 => {
            rustix::fs::renameat(folder, name, top, format!("{:x}", fastrand::u128(..)))
        }
        Err(Errno::ISDIR) => {
            let inner = enter(folder, name)?;
            names(&inner).try_for_each(|name| remove(&inner, &name, top, depth + 1))?;
            rustix::fs::unlinkat(folder, name, AtFlags::REMOVEDIR)
        }
        removed => removed,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_counts_once_an_empty_one_as_a_block_and_any_depth_is_deleted() {
        let scratch = tempfile::tempdir().unwrap();
        let (path, top) =
            (|name| scratch.path().join(name), enter(rustix::fs::CWD, scratch.path()).unwrap());
        std::fs::write(path("large"), vec![1; 40 * 4096]).unwrap();
        std::fs::hard_link(path("large"), path("second")).unwrap();
        std::fs::write(path("empty"), "").unwrap();
        std::os::unix::fs::symlink("/usr", path("link")).unwrap();
        assert_eq!(size(&top), 42 * 4096);

        (0..3000).fold(top.try_clone().unwrap(), |folder, _| {
            rustix::fs::mkdirat(&folder, "d", Mode::RWXU).unwrap();
            enter(&folder, "d").unwrap()
        });
        empty(&top).unwrap();
        assert_eq!(size(&top), 0);
    }
}
