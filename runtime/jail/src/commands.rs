//! Tells the commands of a sandbox apart, each with all its descendants, whatever those do about
//! their groups, sessions and parents.
//!
//! With cgroups, each command has one. Without, a command is marked by two hard resource limits that
//! hold nothing back in a jail: one rises with the command's number and the other falls. A process
//! inherits them and can only lower them. Whatever it does, its command's number lies between the two
//! numbers that they then stand for.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::ops::RangeInclusive;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Result, ensure};
use dago_wire::control::{Order, Rlimit};
use dago_wire::sandbox::Size;
use rustix::process::{Resource, Signal, getrlimit};

use crate::cgroup::Cgroup;
use crate::{Exec, ExecId, Exit, Jail, Terminal, Usage};

/// How many commands can start in a sandbox that is at its process limit, such as one that ends the
/// others. They can't fork.
pub(super) const SPARE_PROCESSES: u64 = 8;
/// PID 1 keeps up to three descriptors for each command.
pub(super) const OPEN_FILES_OF_INIT: u64 = 4096;
/// After this many sweeps that each found new processes, the sandbox stands still for the next.
const SWEEPS_WHILE_RUNNING: u32 = 5;

/// The values from which the two limits of a mark rise and fall.
#[derive(Clone, Copy)]
struct Marks([u64; 2]);

impl Marks {
    /// Below the hard limits that the jail inherits from us.
    fn new() -> Self {
        let most = |resource| getrlimit(resource).maximum.unwrap_or(u64::MAX).min(1 << 60);
        Self([most(Resource::Locks) / 2, most(Resource::Rttime)])
    }

    fn of(self, ExecId(number): ExecId) -> Result<[u64; 2]> {
        let [rising, falling] = self.0;
        ensure!(
            number < rising.min(falling),
            "it has had all the commands that can be told apart; make it where `ulimit -Hx` and \
             `ulimit -HR` are higher"
        );
        Ok([rising + number, falling - number])
    }

    /// The commands that a process with this mark may descend from.
    fn origins(self, [rising, falling]: [u64; 2]) -> RangeInclusive<u64> {
        rising.saturating_sub(self.0[0])..=self.0[1].saturating_sub(falling)
    }
}

/// The children of the cgroup `agent`. Each is used again once it is empty, since the kernel keeps a
/// removed one for as long as a file that it has written.
#[derive(Default)]
pub(super) struct Groups {
    used: BTreeMap<ExecId, Group>,
    free: Vec<Group>,
    /// Their commands have left processes behind.
    occupied: Vec<Group>,
    made: usize,
}

struct Group {
    number: usize,
    procs: File,
    /// The kernel's counts when its command started.
    before: Counts,
}

#[derive(Default, Clone, Copy)]
struct Counts {
    cpu_micros: u64,
    oom_kills: u64,
}

impl Group {
    fn read(&self, cgroup: &Cgroup, file: &str, key: &str) -> Result<u64> {
        cgroup.number(&format!("agent/{}/{file}", self.number), key)
    }

    fn counts(&self, cgroup: &Cgroup) -> Result<Counts> {
        let cpu_micros = self.read(cgroup, "cpu.stat", "usage_usec")?;
        Ok(Counts { cpu_micros, oom_kills: self.read(cgroup, "memory.events", "oom_kill")? })
    }

    fn is_empty(&self, cgroup: &Cgroup) -> bool {
        self.read(cgroup, "cgroup.events", "populated").is_ok_and(|populated| populated == 0)
    }
}

impl Groups {
    fn take(&mut self, cgroup: &Cgroup) -> Result<Group> {
        if self.free.is_empty() {
            self.free.extend(self.occupied.extract_if(.., |group| group.is_empty(cgroup)));
        }
        if let Some(group) = self.free.pop() {
            return Ok(Group { before: group.counts(cgroup)?, ..group });
        }
        let procs = cgroup.add_child(self.made + 1)?;
        self.made += 1;
        Ok(Group { number: self.made, procs, before: Counts::default() })
    }
}

/// How far the killing of one command has come.
#[derive(Default)]
pub struct Sweep {
    /// Those that were there at the last sweep.
    killed: BTreeSet<u32>,
    /// How many sweeps have found a process that the one before had not.
    fruitful: u32,
}

impl Jail {
    /// As [`Self::spawn`], for a sandbox. [`Self::close_command`] must follow.
    pub fn spawn_command(
        &mut self,
        exec: Exec,
        size: Option<Size>,
    ) -> Result<(ExecId, Option<Terminal>)> {
        let terminal = size.map(|size| Terminal::open(&self.terminals, size)).transpose()?;
        let (outer, inner) = terminal.unzip();
        let group = self.cgroup.as_ref().map(|cgroup| self.groups.take(cgroup)).transpose()?;
        let id = self.next_id();
        let mut limits = self.command_limits.to_vec();
        if group.is_none() {
            limits.extend([Rlimit::Locks, Rlimit::RealTime].into_iter().zip(Marks::new().of(id)?));
        }
        let exec = Exec { limits, has_terminal: outer.is_some(), ..exec };
        let procs = group.iter().map(|group| group.procs.as_fd());
        let sent = self.order_spawn(
            id,
            &exec,
            &Vec::from_iter(inner.iter().map(AsFd::as_fd).chain(procs)),
        );
        match sent {
            Ok(()) => self.groups.used.extend(group.map(|group| (id, group))),
            Err(_) => self.groups.free.extend(group),
        }
        sent.map(|()| (id, outer))
    }

    /// Kills a command and its descendants. Call it until it returns that none is left.
    pub fn kill_command(&self, id: ExecId, sweep: &mut Sweep) -> Result<bool> {
        // It may not have taken its mark or its cgroup yet.
        let _ = self.channel.send(&Order::Signal(id, libc::SIGKILL), &[]);
        let is_over = match self.cgroup.as_ref().zip(self.groups.used.get(&id)) {
            Some((cgroup, group)) => {
                cgroup.kill_child(group.number);
                group.is_empty(cgroup)
            }
            None => self.kill_marked(id, sweep)?,
        };
        if is_over && sweep.fruitful > SWEEPS_WHILE_RUNNING {
            self.channel.send(&Order::SignalAll(libc::SIGCONT), &[])?;
        }
        Ok(is_over)
    }

    fn kill_marked(&self, id: ExecId, sweep: &mut Sweep) -> Result<bool> {
        let (mut killed, mut has_news, marks) = (BTreeSet::new(), false, Marks::new());
        for pid in self.processes.pids()?.into_iter().filter(|&pid| pid != 1) {
            match self.processes.mark(pid) {
                Some(mark) if !marks.origins(mark).contains(&id.0) => continue,
                Some(_) => self.processes.signal_one(pid, Signal::KILL),
                // It may have been one of them, and have forked since the list was read.
                None => {}
            }
            has_news |= !sweep.killed.contains(&pid);
            killed.insert(pid);
        }
        sweep.fruitful += u32::from(has_news);
        if has_news && sweep.fruitful > SWEEPS_WHILE_RUNNING {
            // Its `kill -1` is one that no fork outruns.
            let _ = self.channel.send(&Order::SignalAll(libc::SIGSTOP), &[]);
        }
        sweep.killed = killed;
        Ok(sweep.killed.is_empty())
    }

    /// The command whose processes hold the most memory, and how much. It may have ended itself.
    pub fn largest_command(&self) -> Result<Option<(ExecId, u64)>> {
        let mut sizes = BTreeMap::<u64, u64>::new();
        for pid in self.processes.pids()?.into_iter().filter(|&pid| pid != 1) {
            if let Some(origin) = self.processes.mark(pid).map(|mark| Marks::new().origins(mark)) {
                // If it has lowered one of the two, the other still tells.
                let origin = *if *origin.start() > 0 { origin.start() } else { origin.end() };
                let (private, shared) = self.processes.proportional_memory(&[pid]);
                *sizes.entry(origin).or_default() += private + shared;
            }
        }
        Ok(sizes.into_iter().map(|(number, size)| (ExecId(number), size)).max_by_key(|one| one.1))
    }

    /// What a command that has ended has used.
    pub fn close_command(&mut self, id: ExecId, exit: &Exit) -> Result<Usage> {
        let mut usage =
            Usage { cpu: exit.cpu, peak_memory: self.meter.peak_of(exit), ..Usage::default() };
        let Some((cgroup, group)) = self.cgroup.as_ref().zip(self.groups.used.remove(&id)) else {
            usage.out_of_memory = usage.peak_memory > self.meter.memory_limit;
            return Ok(usage);
        };
        let (now, before) = (group.counts(cgroup), group.before);
        self.groups.occupied.push(group);
        let now = now?;
        usage.cpu = Duration::from_micros(now.cpu_micros.saturating_sub(before.cpu_micros));
        usage.out_of_memory = now.oom_kills > before.oom_kills;
        Ok(usage)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mark_names_one_command_and_no_lowering_of_it_hides_that_one() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..10_000 {
            let marks =
                Marks([(); 2].map(|()| random.u64(1000..1 << 60) >> random.u32(..40) | 512));
            let number = random.u64(1..512);
            let mark = marks.of(ExecId(number)).unwrap();
            assert_eq!(marks.origins(mark), number..=number);
            let lowered =
                mark.map(|limit| limit.saturating_sub(random.u64(..) >> random.u32(..64)));
            assert!(marks.origins(lowered).contains(&number), "{number} as {lowered:?}");
        }
        assert!(!Marks::new().origins([u64::MAX; 2]).contains(&1));
        assert!(Marks([9, 5]).of(ExecId(5)).is_err());
    }
}
