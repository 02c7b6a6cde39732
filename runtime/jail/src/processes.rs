//! A jail's processes, read and signalled from outside through its own /proc, which lists no others.
//! Where it has none, they are picked from ours by their PID namespace.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use anyhow::Result;
use rustix::fs::{AtFlags, Dir, Mode, OFlags};
use rustix::process::{Pid, Signal, pidfd_send_signal};

pub(super) struct Processes {
    proc: OwnedFd,
    among_ours: Option<AmongOurs>,
}

pub(super) struct AmongOurs {
    namespace: u64,
    /// Our number for each of the jail's, as of the last listing.
    numbers: RefCell<HashMap<u32, u32>>,
}

impl AmongOurs {
    /// `init` must still have our UID: from then until its `exec` it hides its namespaces.
    pub fn of(init: Pid) -> Result<Self> {
        let namespace = rustix::fs::stat(format!("/proc/{init}/ns/pid"))?.st_ino;
        Ok(Self { namespace, numbers: HashMap::from([(1, init.as_raw_pid() as u32)]).into() })
    }
}

#[derive(Default)]
pub(super) struct Count {
    pub cpu: Duration,
    pub threads: u64,
    pub private: u64,
    pub shared: u64,
    /// The most that any one has resident of files.
    pub most_mapped: u64,
    /// Whether any but PID 1 is closed to its own user, as one is that runs a file that it may not read.
    pub has_closed: bool,
}

impl Processes {
    /// `among_ours` is for a `proc` that is not the jail's own.
    pub fn new(proc: OwnedFd, among_ours: Option<AmongOurs>) -> Self {
        Self { proc, among_ours }
    }

    /// As the jail numbers them.
    pub fn pids(&self) -> Result<Vec<u32>> {
        let entries = Dir::read_from(&self.proc)?.flatten();
        let listed = entries.filter_map(|entry| entry.file_name().to_str().ok()?.parse().ok());
        let Some(AmongOurs { numbers, .. }) = &self.among_ours else { return Ok(listed.collect()) };
        let inner = |ours: u32| {
            let status = read(open(self.folder(ours)?, "status"));
            let line = status.lines().find_map(|line| line.strip_prefix("NSpid:"))?;
            Some((line.split_whitespace().last()?.parse().ok()?, ours))
        };
        numbers.replace(listed.filter_map(inner).collect());
        Ok(numbers.borrow().keys().copied().collect())
    }

    /// By its name in `proc`. Once it is open, it stays that process's.
    fn folder(&self, name: u32) -> Option<OwnedFd> {
        let folder = open(&self.proc, &name.to_string())?;
        let is_inside = |among: &AmongOurs| {
            rustix::fs::statat(&folder, "ns/pid", AtFlags::empty())
                .is_ok_and(|found| found.st_ino == among.namespace)
        };
        self.among_ours.as_ref().is_none_or(is_inside).then_some(folder)
    }

    fn find(&self, pid: u32) -> Option<OwnedFd> {
        self.folder(
            self.among_ours
                .as_ref()
                .map_or(Some(pid), |among| among.numbers.borrow().get(&pid).copied())?,
        )
    }

    /// Empty if the process has gone.
    fn read(&self, pid: u32, file: &str) -> String {
        read(self.find(pid).and_then(|folder| open(folder, file)))
    }

    /// The letter that `ps` shows.
    pub fn state(&self, pid: u32) -> Option<char> {
        self.read(pid, "stat").rsplit(')').next()?.trim_start().chars().next()
    }

    /// Signals all but PID 1, and returns how many those were.
    pub fn signal(&self, signal: Signal) -> Result<usize> {
        let others: Vec<u32> = self.pids()?.into_iter().filter(|&pid| pid != 1).collect();
        others.iter().for_each(|&pid| self.signal_one(pid, signal));
        Ok(others.len())
    }

    pub fn signal_one(&self, pid: u32, signal: Signal) {
        // A process's folder serves as its pidfd.
        self.find(pid).map(|process| pidfd_send_signal(process, signal));
    }

    /// Its hard limits on file locks and on real-time CPU time. `None` if it has gone.
    pub fn mark(&self, pid: u32) -> Option<[u64; 2]> {
        let limits = self.read(pid, "limits");
        let hard = |name| {
            let mut values =
                limits.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace();
            Some(values.nth(1)?.parse().unwrap_or(u64::MAX))
        };
        Some([hard("Max file locks")?, hard("Max realtime timeout")?])
    }

    /// Sends SIGSTOP to all but PID 1, and returns whether they stand still.
    pub fn stop(&self) -> Result<bool> {
        self.signal(Signal::STOP)?;
        let runs = |&pid: &u32| pid != 1 && !matches!(self.state(pid), Some('T' | 'Z' | 'X'));
        Ok(!self.pids()?.iter().any(runs))
    }

    pub fn count(&self, pids: &[u32]) -> Count {
        let mut count = Count::default();
        let mut ticks = 0;
        for &pid in pids {
            let Some(folder) = self.find(pid) else { continue };
            let [stat, status] = ["stat", "status"].map(|name| open(&folder, name));
            // The files of such a process are root's.
            let owner = |file: &OwnedFd| rustix::fs::fstat(file).ok().map(|found| found.st_uid);
            count.has_closed |=
                pid != 1 && stat.as_ref().is_some_and(|stat| owner(stat) != owner(&folder));
            let [stat, status] = [stat, status].map(read);
            // After the name, the 12th to 15th fields are its own times and its reaped children's.
            let times =
                stat.rsplit(')').next().unwrap_or_default().split_whitespace().skip(11).take(4);
            ticks += times.filter_map(|time| time.parse::<u64>().ok()).sum::<u64>();
            count.threads += field(&status, "Threads:");
            count.private += (field(&status, "RssAnon:") + field(&status, "VmSwap:")) * 1024;
            count.shared += field(&status, "RssShmem:") * 1024;
            count.most_mapped = count.most_mapped.max(field(&status, "RssFile:") * 1024);
        }
        let counted = Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second());
        Count { cpu: counted, ..count }
    }

    /// Private and shared memory, with each page counted once. Slow: the kernel walks every page.
    pub fn proportional_memory(&self, pids: &[u32]) -> (u64, u64) {
        let (mut private, mut shared) = (0, 0);
        for &pid in pids {
            let mut figures = self.read(pid, "smaps_rollup");
            let mut keys = ["Pss_Anon:", "SwapPss:", "Pss_Shmem:"];
            if figures.is_empty() {
                (figures, keys) = (self.read(pid, "status"), ["RssAnon:", "VmSwap:", "RssShmem:"]);
            }
            private += (field(&figures, keys[0]) + field(&figures, keys[1])) * 1024;
            shared += field(&figures, keys[2]) * 1024;
        }
        (private, shared)
    }
}

fn open(folder: impl AsFd, name: &str) -> Option<OwnedFd> {
    rustix::fs::openat(folder, name, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()
}

fn read(file: Option<OwnedFd>) -> String {
    let mut bytes = Vec::with_capacity(2048);
    let _ = file.map(|file| File::from(file).read_to_end(&mut bytes));
    String::from_utf8_lossy(&bytes).into_owned()
}

fn field(text: &str, key: &str) -> u64 {
    crate::live::field(text, key).unwrap_or(0)
}
