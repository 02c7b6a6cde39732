//! The other processes of the jail, as PID 1 sees them.

use std::fs;
use std::time::{Duration, Instant};

use rustix::process::{Pid, WaitOptions, wait};

use crate::sys;

/// A parent inside `vfork` never shows as stopped, so the wait for all to stop has an end.
const FREEZE_PATIENCE: Duration = Duration::from_millis(200);

/// Reaps those that have ended, and returns the `wait` status of `program` if it is among them.
pub fn reap(program: Option<Pid>) -> Option<i32> {
    let ended = std::iter::from_fn(|| wait(WaitOptions::NOHANG).ok().flatten());
    ended.filter(|(pid, _)| Some(*pid) == program).last().map(|(_, status)| status.as_raw())
}

/// Kills and reaps them all, so that their CPU time is counted.
pub fn stop() {
    sys::kill(-1, libc::SIGKILL);
    while wait(WaitOptions::empty()).is_ok() {}
}

/// Stops them with a signal, for machines that have no cgroup freezer.
pub fn freeze() {
    let start = Instant::now();
    sys::kill(-1, libc::SIGSTOP);
    while any_runs() && start.elapsed() < FREEZE_PATIENCE {
        std::thread::sleep(Duration::from_micros(200));
        sys::kill(-1, libc::SIGSTOP);
    }
}

pub fn thaw() {
    sys::kill(-1, libc::SIGCONT);
}

fn any_runs() -> bool {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok());
    pids.filter(|&pid| pid != 1).filter_map(|pid| fs::read(format!("/proc/{pid}/stat")).ok()).any(
        |stat| {
            let after_name = stat.rsplit(|&byte| byte == b')').next().unwrap_or_default();
            !matches!(after_name.get(1), Some(b'T' | b'Z' | b'X'))
        },
    )
}
