//! The lease on one UID: a locked file that all DAGO homes of the account share.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use dago_common::disk::make_private_folder;
use dago_common::lookup::{self, account};
use dago_common::sharing;
use nix::unistd::geteuid;
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::subordinate::Pool;

/// Every UID of the range is leased.
#[derive(Debug)]
pub struct NoFreeUid(String);

impl std::error::Error for NoFreeUid {}

impl std::fmt::Display for NoFreeUid {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "no UID is free in {}; wait for an agent to end, or widen `uids`", self.0)
    }
}

pub(super) struct Lease {
    pub uid: u32,
    pub gid: u32,
    lock: Option<(File, PathBuf)>,
}

impl Lease {
    /// For the caller's own UID, which needs no lease.
    pub fn unlocked(uid: u32, gid: u32) -> Self {
        Self { uid, gid, lock: None }
    }

    /// Searches from a random place, which is quick until nearly all are taken.
    pub fn take(pool: &Pool, preferred: &[u32]) -> Result<Self> {
        let folder = folder().context("can't make the folder for UID leases")?;
        let preferred = preferred.iter().filter_map(|&uid| Some((uid, pool.gid_if_ours(uid)?)));
        for (uid, gid) in preferred.chain(pool.candidates(|count| fastrand::u32(..count))) {
            let path = folder.join(uid.to_string());
            if let Some(file) =
                lock(&path).with_context(|| format!("can't lock {}", path.display()))?
                && last_holder_is_gone(&file, uid)?
                && !lookup::is_in_directory(uid)?
            {
                return Ok(Self { uid, gid, lock: Some((file, path)) });
            }
        }
        Err(NoFreeUid(pool.to_string()).into())
    }

    /// Notes the jail's PID 1, which may outlive the lock for a moment if we are killed.
    ///
    /// The note is the file's length, so that a full disk can't stop an agent that was accepted.
    pub fn record(&self, init: Pid) -> io::Result<()> {
        self.lock.iter().try_for_each(|(file, _)| file.set_len(init.as_raw_pid() as u64))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some((_, path)) = &self.lock {
            let _ = fs::remove_file(path);
        }
    }
}

/// No environment variable counts here: every login of the account must find the same folder.
pub(super) fn folder() -> Result<PathBuf> {
    let uid = geteuid().as_raw();
    let is_ours = |path: &Path| fs::metadata(path).is_ok_and(|found| found.uid() == uid);
    let folder = match account().map(|user| &user.dir).filter(|home| is_ours(home)) {
        Some(home) if sharing::may_be_shared(home) => {
            home.join(".local/state/dago/leases").join(sharing::machine())
        }
        Some(home) => home.join(".local/state/dago/leases"),
        None => PathBuf::from(format!("/tmp/dago-leases-{uid}")),
    };
    make_private_folder(&folder)?;
    let found = fs::symlink_metadata(&folder)?;
    ensure!(found.is_dir() && found.uid() == uid, "{} is not ours; remove it", folder.display());
    Ok(folder)
}

fn lock(path: &Path) -> io::Result<Option<File>> {
    loop {
        let file = File::options().write(true).create(true).truncate(false).open(path)?;
        match file.try_lock() {
            // Its holder removed it between our two calls.
            Ok(()) if file.metadata()?.nlink() == 0 => {}
            Ok(()) => return Ok(Some(file)),
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(error)) => return Err(error),
        }
    }
}

/// A PID 1 ends only after every other process of its namespace has.
fn last_holder_is_gone(lease: &File, uid: u32) -> Result<bool> {
    let Some(pid) = i32::try_from(lease.metadata()?.len()).ok().and_then(Pid::from_raw) else {
        return Ok(true);
    };
    let process = match pidfd_open(pid, PidfdFlags::empty()) {
        // There is no such process, or its number is now a thread's.
        Err(Errno::SRCH | Errno::INVAL | Errno::NOENT) => return Ok(true),
        opened => {
            opened.with_context(|| format!("can't tell whether UID {uid} is still in use"))?
        }
    };
    let status = fs::read_to_string(format!("/proc/{pid}/status"));
    let reused = status.is_ok_and(|status| !status.contains(&format!("\nUid:\t{uid}\t")));
    Ok(reused || dago_common::wait::ready(process, PollFlags::IN, Duration::from_secs(1))?)
}
