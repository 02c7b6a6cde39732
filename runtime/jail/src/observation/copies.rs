//! The files of /proc that answer by the namespaces of their reader. The supervisor reads them, and
//! the jail sees its copies.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::Result;
use rustix::fs::{Mode, OFlags};

use crate::mounts::bind;

/// Those of the network, user, IPC and PID namespaces.
const SETTINGS: &str = "sys/net sys/user sys/fs/mqueue sysvipc sys/kernel/sem sys/kernel/msgmax \
    sys/kernel/msgmnb sys/kernel/msgmni sys/kernel/shmall sys/kernel/shmmax sys/kernel/shmmni \
    sys/kernel/pid_max";
/// Each takes a mount and a page. The owners of further processes show as `nobody`.
const MAX_STATUSES: usize = 8192;
/// So many take the supervisor a few milliseconds.
const REFRESHED_AT_ONCE: usize = 256;

#[derive(Default)]
pub(super) struct Copies {
    /// By their paths below /proc.
    files: Vec<(PathBuf, Vec<u8>)>,
    /// The processes whose `status` is among them. It is where `ps` finds an owner, which the kernel
    /// would give as `nobody` unless the jail maps it.
    pids: Vec<u32>,
}

impl Copies {
    /// `uid` is the jail's, which needs no copy to be named. Root's jails map every ID.
    pub fn gather(uid: u32) -> Self {
        let mut copies = Self::default();
        SETTINGS.split_whitespace().chain(["mounts"]).for_each(|path| copies.add(path.into()));
        let is_root = nix::unistd::geteuid().is_root();
        let others = fs::read_dir("/proc")
            .into_iter()
            .flatten()
            .flatten()
            .filter(|entry| !is_root && entry.metadata().is_ok_and(|found| found.uid() != uid));
        let pids = others.filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok());
        for pid in pids.take(MAX_STATUSES) {
            if let Ok(status) = fs::read(format!("/proc/{pid}/status")) {
                copies.files.push((pid.to_string().into(), status));
                copies.pids.push(pid);
            }
        }
        copies
    }

    fn add(&mut self, path: PathBuf) {
        let source = Path::new("/proc").join(&path);
        let Some(found) = source.metadata().ok().filter(|found| found.mode() & 0o4 != 0) else {
            return;
        };
        if !found.is_dir() {
            return self.files.extend(fs::read(source).ok().map(|bytes| (path, bytes)));
        }
        // A machine may have thousands of interfaces.
        let is_by_interface = path.ends_with("conf") || path.ends_with("neigh");
        for name in fs::read_dir(source).into_iter().flatten().flatten().map(|one| one.file_name())
        {
            if !is_by_interface || name == "all" || name == "default" {
                self.add(path.join(name));
            }
        }
    }

    pub fn write(&self, folder: &Path) -> io::Result<()> {
        for (path, bytes) in &self.files {
            let path = folder.join(path);
            path.parent().map(fs::create_dir_all).transpose()?;
            fs::write(path, bytes)?;
        }
        // The supervisor may have another UID. The jail's own mount is read-only.
        let open = |pid: &u32| {
            fs::set_permissions(folder.join(pid.to_string()), Permissions::from_mode(0o666))
        };
        self.pids.iter().try_for_each(open)
    }

    /// Lays those in `folder` over the machine's /proc.
    pub fn mount(&self, folder: &Path) -> Result<()> {
        for path in SETTINGS.split_whitespace().filter(|path| folder.join(path).exists()) {
            bind(&folder.join(path), &format!("/proc/{path}"))?;
        }
        for pid in &self.pids {
            // It may have ended. When it does later, the kernel takes the mount away.
            let _ = bind(&folder.join(pid.to_string()), &format!("/proc/{pid}/status"));
        }
        Ok(())
    }

    pub fn into_statuses(self, folder: OwnedFd) -> Statuses {
        Statuses { folder, pids: self.pids.into() }
    }
}

/// Keeps the copies of `status` up to date, since they also tell how much memory a process has.
pub(crate) struct Statuses {
    folder: OwnedFd,
    pids: std::collections::VecDeque<u32>,
}

impl Statuses {
    /// Those that have waited longest.
    pub fn refresh(&mut self) {
        let due = Vec::from_iter(self.pids.drain(..self.pids.len().min(REFRESHED_AT_ONCE)));
        let alive = Vec::from_iter(due.into_iter().filter(|&pid| self.rewrite(pid).is_ok()));
        self.pids.extend(alive);
    }

    fn rewrite(&self, pid: u32) -> io::Result<()> {
        let (status, flags) =
            (fs::read(format!("/proc/{pid}/status"))?, OFlags::WRONLY | OFlags::CLOEXEC);
        let copy =
            File::from(rustix::fs::openat(&self.folder, pid.to_string(), flags, Mode::empty())?);
        copy.write_all_at(&status, 0).and_then(|()| copy.set_len(status.len() as u64))
    }
}
