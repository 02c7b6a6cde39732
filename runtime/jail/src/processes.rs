//! A jail's processes, read and signalled from outside through its own /proc, which lists no others.

use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::Result;
use rustix::fs::{Dir, Mode, OFlags};
use rustix::process::{Signal, pidfd_send_signal};

pub(super) struct Processes(OwnedFd);

#[derive(Default)]
pub(super) struct Count {
    pub cpu: Duration,
    pub threads: u64,
    pub private: u64,
    pub shared: u64,
    /// The most that any one has resident of files.
    pub most_mapped: u64,
}

impl Processes {
    pub fn new(proc: OwnedFd) -> Self {
        Self(proc)
    }

    pub fn pids(&self) -> Result<Vec<u32>> {
        let entries = Dir::read_from(&self.0)?.flatten();
        Ok(entries.filter_map(|entry| entry.file_name().to_str().ok()?.parse().ok()).collect())
    }

    fn open(&self, path: String) -> Option<OwnedFd> {
        rustix::fs::openat(&self.0, path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()
    }

    /// Empty if the process has gone.
    fn read(&self, pid: u32, file: &str) -> String {
        let mut bytes = Vec::with_capacity(2048);
        if let Some(file) = self.open(format!("{pid}/{file}")) {
            let _ = File::from(file).read_to_end(&mut bytes);
        }
        String::from_utf8_lossy(&bytes).into_owned()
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
        self.open(pid.to_string()).map(|process| pidfd_send_signal(process, signal));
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
            let stat = self.read(pid, "stat");
            // After the name, the 12th to 15th fields are its own times and its reaped children's.
            let times =
                stat.rsplit(')').next().unwrap_or_default().split_whitespace().skip(11).take(4);
            ticks += times.filter_map(|time| time.parse::<u64>().ok()).sum::<u64>();
            let status = self.read(pid, "status");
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

fn field(text: &str, key: &str) -> u64 {
    crate::live::field(text, key).unwrap_or(0)
}
