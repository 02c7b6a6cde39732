//! A jail's cgroup. It holds the limits and PID 1; its child `agent` holds the rest, and can freeze.
//!
//! In a sandbox PID 1 moves to the child `init`, and `agent` has a child for each command.

use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use cgroups_rs::fs::MaxValue;
use cgroups_rs::fs::cpu::CpuController;
use cgroups_rs::fs::memory::MemController;
use cgroups_rs::fs::pid::PidController;
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};

use crate::commands::SPARE_PROCESSES;
use crate::{Spec, delegation};

/// Holds the PID 1 of a sandbox.
pub(super) const INIT: &str = "init";
const PREFIX: &str = "jail-";
pub(super) const PERIOD_MICROS: u64 = 100_000;
/// Against the 100 of the account's other work.
const CPU_WEIGHT: u64 = 25;

pub(super) struct Cgroup {
    path: PathBuf,
    folder: File,
    /// Whether the controller is delegated. CPU time is counted without it too.
    has_cpu: bool,
}

impl Cgroup {
    pub fn create(parent: &Path, spec: &Spec) -> Result<Self> {
        remove_abandoned(parent)?;
        let path = parent.join(format!("{PREFIX}{}-{:08x}", std::process::id(), fastrand::u32(..)));
        make(&path)
            .and_then(|()| make(&path.join("agent")))
            .with_context(|| format!("can't make the cgroup {}", path.display()))?;
        let cgroup = Self {
            folder: File::open(&path)?,
            has_cpu: delegation::require_cpu(parent).is_ok(),
            path,
        };
        cgroup.limit(spec).context("can't set the jail's cgroup limits")?;
        Ok(cgroup)
    }

    fn limit(&self, spec: &Spec) -> Result<()> {
        let (path, root) = (|| self.path.clone(), || PathBuf::from(delegation::ROOT));

        let memory = MemController::new(path(), root(), true);
        let bytes = spec.memory.0 - spec.memory.0 % rustix::param::page_size() as u64;
        memory.set_limit(bytes as i64)?;
        self.confirm("memory.max", bytes)?;
        // The file is absent if the kernel has no swap, or does not count it.
        if self.path.join("memory.swap.max").exists() {
            memory.set_memswap_limit(0)?;
            self.confirm("memory.swap.max", 0)?;
        } else {
            let swaps = fs::read_to_string("/proc/swaps").unwrap_or_default();
            ensure!(
                swaps.lines().count() <= 1,
                "swap is on but not counted; boot with swapaccount=1"
            );
        }

        if self.has_cpu {
            let cpu = CpuController::new(path(), root(), true);
            let quota = (spec.cpu.0 * PERIOD_MICROS as f64).round() as i64;
            cpu.set_cfs_quota_and_period(Some(quota), Some(PERIOD_MICROS))?;
            self.confirm("cpu.max", format!("{quota} {PERIOD_MICROS}"))?;
            cpu.set_shares(CPU_WEIGHT)?;
            self.confirm("cpu.weight", CPU_WEIGHT)?;
        }

        let with_init =
            i64::from(spec.pids) + 1 + i64::from(spec.is_sandbox) * SPARE_PROCESSES as i64;
        PidController::new(path(), root(), true).set_pid_max(MaxValue::Value(with_init))?;
        self.confirm("pids.max", with_init)
    }

    fn confirm(&self, file: &str, expected: impl ToString) -> Result<()> {
        let (found, expected) = (self.read(file)?, expected.to_string());
        ensure!(found.trim() == expected, "{file} reads {}, not {expected}", found.trim());
        Ok(())
    }

    fn read(&self, file: &str) -> Result<String> {
        fs::read_to_string(self.path.join(file)).with_context(|| format!("can't read {file}"))
    }

    /// The number after `key` in `file`, or the file's only number if `key` is empty.
    pub fn number(&self, file: &str, key: &str) -> Result<u64> {
        let text = self.read(file)?;
        let number = text.lines().find_map(|line| line.strip_prefix(key)?.trim().parse().ok());
        number.with_context(|| format!("{file} has no {key}"))
    }

    /// A process that writes 0 here joins `agent`, by the rights of us who opened it.
    pub fn procs(&self) -> Result<File> {
        Ok(File::options().write(true).open(self.path.join("agent/cgroup.procs"))?)
    }

    /// Lets the children of `agent` count memory and CPU time, which no cgroup with a process of its
    /// own can allow.
    pub fn divide(&self, init: Pid, spec: &Spec) -> Result<()> {
        make(&self.path.join(INIT))?;
        fs::write(self.path.join(INIT).join("cgroup.procs"), init.as_raw_pid().to_string())?;
        let counting = if self.has_cpu { "+memory +cpu" } else { "+memory" };
        fs::write(self.path.join("cgroup.subtree_control"), format!("{counting} +pids"))?;
        fs::write(self.path.join("agent/cgroup.subtree_control"), counting)?;
        // It stops forks, and not a command that joins.
        fs::write(self.path.join("agent/pids.max"), spec.pids.to_string())?;
        self.confirm("agent/pids.max", spec.pids)
    }

    /// Makes a child of `agent`, all of whose processes die when memory runs out for one. Returns its
    /// `cgroup.procs`.
    pub fn add_child(&self, number: usize) -> Result<File> {
        let child = self.path.join(format!("agent/{number}"));
        make(&child)?;
        fs::write(child.join("memory.oom.group"), "1")?;
        // Runtimes size themselves by their own cgroup.
        for file in ["memory.max"].into_iter().chain(self.has_cpu.then_some("cpu.max")) {
            fs::write(child.join(file), self.read(file)?)?;
        }
        Ok(File::options().write(true).open(child.join("cgroup.procs"))?)
    }

    pub fn kill_child(&self, number: usize) {
        let _ = fs::write(self.path.join(format!("agent/{number}/cgroup.kill")), "1");
    }

    /// Returns whether all of `agent` has frozen yet.
    pub fn freeze(&self) -> Result<bool> {
        fs::write(self.path.join("agent/cgroup.freeze"), "1")?;
        Ok(self.number("agent/cgroup.events", "frozen")? == 1)
    }

    pub fn thaw(&self) -> Result<()> {
        Ok(fs::write(self.path.join("agent/cgroup.freeze"), "0")?)
    }

    /// At one stroke, which no fork outruns. The caller looks for survivors itself.
    pub fn kill(&self) {
        let _ = fs::write(self.path.join("agent/cgroup.kill"), "1");
    }
}

impl AsFd for Cgroup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.folder.as_fd()
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        remove(&self.path);
    }
}

/// Whatever the caller's umask is, since the jail reads its limits there.
fn make(cgroup: &Path) -> std::io::Result<()> {
    fs::create_dir_all(cgroup)
        .and_then(|()| fs::set_permissions(cgroup, fs::Permissions::from_mode(0o755)))
}

/// The kernel refuses while a process is inside.
fn remove(cgroup: &Path) {
    let entries = fs::read_dir(cgroup).into_iter().flatten().flatten();
    for child in entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())) {
        remove(&child.path());
    }
    let _ = fs::remove_dir(cgroup);
}

/// A supervisor that was killed leaves its cgroup, empty.
fn remove_abandoned(parent: &Path) -> Result<()> {
    for entry in fs::read_dir(parent)?.flatten() {
        let name = entry.file_name();
        let owner = name.to_str().and_then(|name| name.strip_prefix(PREFIX)?.split_once('-'));
        let owner = owner.and_then(|(pid, _)| Pid::from_raw(pid.parse().ok()?));
        if owner.is_some_and(|pid| test_kill_process(pid) == Err(Errno::SRCH)) {
            remove(&entry.path());
        }
    }
    Ok(())
}

/// Removes the cgroup of a supervisor that is known to be dead, and whose jail may still be dying.
pub fn remove_cgroup_of(parent: &Path, supervisor: u32) {
    let prefix = format!("{PREFIX}{supervisor}-");
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    for entry in entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(&prefix)) {
        for _ in (0..100).take_while(|_| entry.path().exists()) {
            remove(&entry.path());
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
    }
}
