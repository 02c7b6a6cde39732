//! What a jail uses: from its cgroup, or else from a census of its processes.

use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::fs::{Dir, Mode, OFlags};

use super::Spec;
use super::cgroup::Cgroup;
use crate::sys::TaskClock;

/// About as fast as a few cores can fill memory, in bytes a second.
const FASTEST_GROWTH: f64 = 4e9;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(5);
const LONGEST_INTERVAL: Duration = Duration::from_millis(100);
/// For a jail that has not run for some time.
const INTERVAL_ASLEEP: Duration = Duration::from_secs(1);
/// A program that its user may run and not read drops out of the task clock.
const TRUST_IN_CLOCK: Duration = Duration::from_secs(1);

/// Of all the jail's processes together. No figure ever falls.
#[derive(Debug, Default, Clone)]
pub struct Usage {
    pub cpu: Duration,
    pub peak_memory: u64,
    pub out_of_memory: bool,
    pub out_of_pids: bool,
    pub out_of_storage: bool,
}

pub(super) struct Meter {
    memory_limit: u64,
    pids_limit: u64,
    census: Census,
    /// The tmpfs behind the home, /tmp and /dev/shm.
    storage: OwnedFd,
    usage: Usage,
    memory: u64,
    /// How long the last measurement took.
    cost: Duration,
    taken: Option<Instant>,
    /// The kernel's count of CPU time at that moment. Zero if there is none.
    clock: Duration,
    /// When the jail was last seen to have run.
    awake: Instant,
}

impl Meter {
    pub fn new(spec: &Spec, census: Census, storage: OwnedFd) -> Self {
        let (memory_limit, pids_limit) = (spec.memory.0, spec.pids.into());
        let (usage, cost, clock) = Default::default();
        Self {
            memory_limit,
            pids_limit,
            census,
            storage,
            usage,
            memory: 0,
            cost,
            taken: None,
            clock,
            awake: Instant::now(),
        }
    }

    pub fn measure(&mut self, cgroup: Option<&Cgroup>) -> Result<&Usage> {
        let start = Instant::now();
        let clock = match cgroup {
            Some(cgroup) => Duration::from_micros(cgroup.number("cpu.stat", "usage_usec")?),
            None => self.census.clock(),
        };
        // A jail that has not run has not changed, and a host may have a thousand that sleep.
        let is_recent = self.taken.is_some_and(|taken| start - taken < TRUST_IN_CLOCK);
        if clock != self.clock || clock.is_zero() {
            self.awake = start;
        } else if is_recent {
            return Ok(&self.usage);
        }
        (self.taken, self.clock) = (Some(start), clock);
        let storage = rustix::fs::fstatvfs(&self.storage)?;
        self.usage.out_of_storage |= storage.f_bfree == 0 || storage.f_ffree == 0;
        match cgroup {
            Some(cgroup) => self.read_cgroup(cgroup)?,
            None => self.take_census((storage.f_blocks - storage.f_bfree) * storage.f_frsize)?,
        }
        self.usage.peak_memory = self.usage.peak_memory.max(self.memory);
        self.cost = start.elapsed();
        Ok(&self.usage)
    }

    fn read_cgroup(&mut self, cgroup: &Cgroup) -> Result<()> {
        self.usage.cpu = self.clock;
        self.usage.out_of_memory |= cgroup.number("memory.events", "oom_kill")? > 0;
        self.usage.out_of_pids |= cgroup.number("pids.events", "max")? > 0;
        // Linux before 5.19 keeps no peak.
        let peak = cgroup.number("memory.peak", "");
        self.memory = peak.or_else(|_| cgroup.number("memory.current", ""))?;
        Ok(())
    }

    fn take_census(&mut self, stored: u64) -> Result<()> {
        let pids = self.census.pids()?;
        let count = self.census.count(&pids);
        self.usage.cpu = self.usage.cpu.max(count.cpu).max(self.clock);
        // The program is PID 2. It still counts when it has just ended, perhaps for want of a PID.
        self.usage.out_of_pids |= count.threads + u64::from(!pids.contains(&2)) > self.pids_limit;
        // Mapped files of the tmpfs are both shared memory and stored.
        self.memory = count.private + count.shared.max(stored);
        // The quick sum counts pages that forks share many times over, and so is only a bound.
        let new_peak = self.memory > self.usage.peak_memory + self.usage.peak_memory / 16;
        if pids.len() > 2 && (new_peak || self.memory > self.memory_limit) {
            let (private, shared) = self.census.proportional_memory(&pids);
            self.memory = private + shared.max(stored);
        }
        self.usage.out_of_memory |= self.memory > self.memory_limit;
        Ok(())
    }

    pub fn room(&self, cgroup: Option<&Cgroup>) -> Result<(u64, u64)> {
        let used = cgroup.map_or(Ok(self.memory), |cgroup| cgroup.number("memory.current", ""))?;
        let storage = rustix::fs::fstatvfs(&self.storage)?;
        Ok((self.memory_limit.saturating_sub(used), storage.f_bavail * storage.f_frsize))
    }

    /// Without a cgroup, the nearer memory is to its limit, the sooner we look again.
    pub fn interval(&self, has_cgroup: bool) -> Duration {
        let longest = (self.awake.elapsed() / 4).clamp(LONGEST_INTERVAL, INTERVAL_ASLEEP);
        if has_cgroup {
            return longest;
        }
        let headroom = self.memory_limit.saturating_sub(self.memory) as f64;
        let interval = Duration::from_secs_f64(headroom / FASTEST_GROWTH);
        interval.max(self.cost * 4).clamp(SHORTEST_INTERVAL, longest)
    }

    /// The last word, once PID 1 has been `reaped`.
    pub fn close(mut self, cgroup: Option<&Cgroup>, reaped: &libc::rusage) -> Usage {
        if cgroup.is_some() {
            let _ = self.measure(cgroup);
            return self.usage;
        }
        let time =
            |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
        let cpu = (time(reaped.ru_utime) + time(reaped.ru_stime)).max(self.census.clock());
        self.usage.cpu = self.usage.cpu.max(cpu);
        self.usage.peak_memory = self.usage.peak_memory.max(reaped.ru_maxrss as u64 * 1024);
        self.usage
    }
}

/// Reads the jail's own /proc, which lists its processes and no others.
pub(super) struct Census {
    proc: OwnedFd,
    /// Also counts children that nobody reaped, which /proc forgets.
    clock: Option<TaskClock>,
}

#[derive(Default)]
struct Count {
    cpu: Duration,
    threads: u64,
    private: u64,
    shared: u64,
}

impl Census {
    pub fn new(proc: OwnedFd, clock: Option<TaskClock>) -> Self {
        Self { proc, clock }
    }

    fn clock(&self) -> Duration {
        self.clock.as_ref().and_then(|clock| clock.read().ok()).unwrap_or_default()
    }

    fn pids(&self) -> Result<Vec<u32>> {
        let entries = Dir::read_from(&self.proc)?.flatten();
        Ok(entries.filter_map(|entry| entry.file_name().to_str().ok()?.parse().ok()).collect())
    }

    /// Empty if the process has gone.
    fn read(&self, pid: u32, file: &str) -> String {
        let mut bytes = Vec::with_capacity(2048);
        let flags = OFlags::RDONLY | OFlags::CLOEXEC;
        if let Ok(file) =
            rustix::fs::openat(&self.proc, format!("{pid}/{file}"), flags, Mode::empty())
        {
            let _ = File::from(file).read_to_end(&mut bytes);
        }
        String::from_utf8_lossy(&bytes).into_owned()
    }

    fn count(&self, pids: &[u32]) -> Count {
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
        }
        let counted = Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second());
        Count { cpu: counted, ..count }
    }

    /// Private and shared memory, with each page counted once. Slow: the kernel walks every page.
    fn proportional_memory(&self, pids: &[u32]) -> (u64, u64) {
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
    super::live::field(text, key).unwrap_or(0)
}
