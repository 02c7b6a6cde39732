//! What a jail uses: from its cgroup, or else from a count of its processes.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::Result;
use dago_sys::TaskClock;

use crate::cgroup::Cgroup;
use crate::processes::Processes;
use crate::{Exit, Spec};

/// About as fast as a few cores can fill memory, in bytes a second.
const FASTEST_GROWTH: f64 = 4e9;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(5);
const LONGEST_INTERVAL: Duration = Duration::from_millis(100);
/// For a jail that has not run for some time.
const INTERVAL_ASLEEP: Duration = Duration::from_secs(1);
/// How long a clock that stands still spares the count of processes. A program that its user may run
/// and not read drops out of the task clock, so the second holds once one like that has been seen.
const TRUST_IN_CLOCK: Duration = Duration::from_secs(10);
const DOUBT_IN_CLOCK: Duration = Duration::from_secs(1);

/// Of all the jail's processes together. No figure ever falls.
#[derive(Debug, Default, Clone)]
pub struct Usage {
    pub cpu: Duration,
    pub peak_memory: u64,
    pub out_of_memory: bool,
    pub out_of_pids: bool,
    pub out_of_storage: bool,
    /// Why it has to end for what it has written to disk.
    pub disk: Option<crate::scratch::Excess>,
}

pub(super) struct Meter {
    pub memory_limit: u64,
    pids_limit: u64,
    is_sandbox: bool,
    /// Whether a sandbox's command has ended since the last count of processes.
    pub has_command_ended: bool,
    /// How often the cgroup has refused a process: in all, and as of [`Self::forget_limits`].
    refused_forks: (u64, u64),
    /// Also counts children that nobody reaped, which /proc forgets.
    task_clock: Option<TaskClock>,
    /// The tmpfs behind the home, /tmp and /dev/shm.
    storage: OwnedFd,
    pub usage: Usage,
    memory: u64,
    /// The most that one process has been seen to have resident of files, which is no memory of its own.
    mapped: u64,
    /// How long the last measurement took.
    cost: Duration,
    taken: Option<Instant>,
    /// The kernel's count of CPU time at that moment. Zero if there is none.
    clock: Duration,
    trust_in_clock: Duration,
    /// When the jail was last seen to have run.
    pub awake: Instant,
    /// Whether the last count of processes found only PID 1.
    pub is_empty: bool,
}

impl Meter {
    pub fn new(spec: &Spec, task_clock: Option<TaskClock>, storage: OwnedFd) -> Self {
        let (memory_limit, pids_limit) = (spec.memory.0, spec.pids.into());
        let (usage, cost, clock) = Default::default();
        Self {
            memory_limit,
            pids_limit,
            is_sandbox: spec.is_sandbox,
            has_command_ended: false,
            refused_forks: (0, 0),
            task_clock,
            storage,
            usage,
            memory: 0,
            mapped: 0,
            cost,
            taken: None,
            clock,
            trust_in_clock: TRUST_IN_CLOCK,
            awake: Instant::now(),
            is_empty: false,
        }
    }

    pub fn measure(&mut self, cgroup: Option<&Cgroup>, processes: &Processes) -> Result<&Usage> {
        let start = Instant::now();
        let clock = match cgroup {
            Some(cgroup) => Duration::from_micros(cgroup.number("cpu.stat", "usage_usec")?),
            None => self.task_time(),
        };
        // A jail that has not run has not changed, and a host may have a thousand that sleep.
        let is_recent = self.taken.is_some_and(|taken| start - taken < self.trust_in_clock);
        if clock != self.clock || clock.is_zero() {
            self.awake = start;
        } else if is_recent && !self.has_command_ended {
            return Ok(&self.usage);
        }
        (self.taken, self.clock) = (Some(start), clock);
        let storage = rustix::fs::fstatvfs(&self.storage)?;
        self.usage.out_of_storage |= storage.f_bfree == 0 || storage.f_ffree == 0;
        match cgroup {
            Some(cgroup) => self.read_cgroup(cgroup)?,
            None => self.read_processes(
                processes,
                (storage.f_blocks - storage.f_bfree) * storage.f_frsize,
            )?,
        }
        self.usage.peak_memory = self.usage.peak_memory.max(self.memory);
        self.cost = start.elapsed();
        Ok(&self.usage)
    }

    fn read_cgroup(&mut self, cgroup: &Cgroup) -> Result<()> {
        self.usage.cpu = self.clock;
        // The kernel has killed the one command of a sandbox that was at fault, unless it was PID 1.
        let (memory, pids) = match self.is_sandbox {
            true => ("init/memory.events", "agent/pids.events"),
            false => ("memory.events", "pids.events"),
        };
        self.usage.out_of_memory |= cgroup.number(memory, "oom_kill")? > 0;
        self.refused_forks.0 = cgroup.number(pids, "max")?;
        self.usage.out_of_pids |= self.refused_forks.0 > self.refused_forks.1;
        // Linux before 5.19 keeps no peak.
        let peak = cgroup.number("memory.peak", "");
        // The kernel lets a few of its own pages pass the limit, and ends nothing for those.
        self.memory = peak.or_else(|_| cgroup.number("memory.current", ""))?.min(self.memory_limit);
        Ok(())
    }

    fn read_processes(&mut self, processes: &Processes, stored: u64) -> Result<()> {
        let pids = processes.pids()?;
        let count = processes.count(&pids);
        self.is_empty = pids == [1];
        if count.has_closed {
            self.trust_in_clock = DOUBT_IN_CLOCK;
        }
        self.usage.cpu = self.usage.cpu.max(count.cpu).max(self.clock);
        // A program still counts when it has just ended, perhaps for want of a PID. A jail's only one is PID 2.
        let has_ended =
            std::mem::take(&mut self.has_command_ended) || !self.is_sandbox && !pids.contains(&2);
        self.usage.out_of_pids |= count.threads + u64::from(has_ended) > self.pids_limit;
        self.mapped = self.mapped.max(count.most_mapped);
        // Mapped files of the tmpfs are both shared memory and stored.
        self.memory = count.private + count.shared.max(stored);
        // The quick sum counts pages that forks share many times over, and so is only a bound.
        let new_peak = self.memory > self.usage.peak_memory + self.usage.peak_memory / 16;
        if pids.len() > 2 && (new_peak || self.memory > self.memory_limit) {
            let (private, shared) = processes.proportional_memory(&pids);
            self.memory = private + shared.max(stored);
        }
        self.usage.out_of_memory |= self.memory > self.memory_limit;
        Ok(())
    }

    pub fn note_exit(&mut self, exit: &Exit) {
        self.usage.peak_memory = self.usage.peak_memory.max(self.peak_of(exit));
        self.usage.out_of_memory |= self.usage.peak_memory > self.memory_limit;
    }

    /// The kernel's peak for one process has its mapped files too, and no sample may have seen those.
    /// So one above the limit stands only as far as the program's faults bear it out: a fault brings one
    /// page of its own, and many of a file.
    pub fn peak_of(&self, exit: &Exit) -> u64 {
        let peak = exit.largest_process.saturating_sub(self.mapped);
        if peak > self.memory_limit { peak.min(exit.touched) } else { peak }
    }

    pub fn forget_limits(&mut self) {
        let Usage { cpu, peak_memory, .. } = self.usage;
        self.usage = Usage { cpu, peak_memory, ..Usage::default() };
        self.refused_forks.1 = self.refused_forks.0;
    }

    fn task_time(&self) -> Duration {
        self.task_clock.as_ref().and_then(|clock| clock.read().ok()).unwrap_or_default()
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
    pub fn close(
        mut self,
        cgroup: Option<&Cgroup>,
        processes: &Processes,
        reaped: &libc::rusage,
    ) -> Usage {
        if cgroup.is_some() {
            let _ = self.measure(cgroup, processes);
            return self.usage;
        }
        let time =
            |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
        let cpu = (time(reaped.ru_utime) + time(reaped.ru_stime)).max(self.task_time());
        self.usage.cpu = self.usage.cpu.max(cpu);
        self.usage
    }
}
