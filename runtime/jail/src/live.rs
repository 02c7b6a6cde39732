//! What running jails use, read from outside, so that their supervisors need do nothing for it.

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use crate::delegation;

/// One jail, now.
#[derive(Debug, Clone)]
pub struct Live {
    /// As the host sees it.
    pub uid: u32,
    pub cpu: Duration,
    pub memory: u64,
    /// Processes and threads, without PID 1.
    pub pids: u64,
}

struct Process {
    pid: u32,
    /// Its own, and those of the children that it has reaped.
    ticks: u64,
    threads: u64,
}

/// The machine's processes at one moment, by their parents.
pub struct Snapshot(BTreeMap<u32, Vec<Process>>);

impl Snapshot {
    pub fn take() -> Self {
        let mut children = BTreeMap::<_, Vec<_>>::new();
        for pid in pids() {
            let stat = read(pid, "stat");
            let fields: Vec<_> = stat.rsplit(')').next().unwrap_or_default().split(' ').collect();
            // As proc(5) numbers them, the name being the second.
            let number = |place: usize| fields.get(place - 2)?.parse::<u64>().ok();
            if let (Some(parent), Some(threads)) = (number(4), number(20)) {
                let ticks = (14..=17).filter_map(number).sum();
                children.entry(parent as u32).or_default().push(Process { pid, ticks, threads });
            }
        }
        Self(children)
    }

    fn children(&self, pid: u32) -> impl Iterator<Item = &Process> {
        self.0.get(&pid).into_iter().flatten()
    }

    /// The jail of the process `supervisor`, if it has one.
    pub fn jail_of(&self, supervisor: u32) -> Option<Live> {
        let (init, status) = self.children(supervisor).find_map(|child| {
            let status = read(child.pid, "status");
            let pids = status.lines().find(|line| line.starts_with("NSpid:"))?;
            pids.ends_with("\t1").then_some((child, status))
        })?;
        let uid = field(&status, "Uid:")? as u32;
        by_cgroup(init.pid, uid).or_else(|| Some(self.by_processes(init, uid)))
    }

    /// Counts as the supervisor does where there is no cgroup.
    fn by_processes(&self, init: &Process, uid: u32) -> Live {
        let (mut all, mut next) = (vec![init], 0);
        while let Some(parent) = all.get(next) {
            all.extend(self.children(parent.pid));
            next += 1;
        }
        let (mut private, mut shared) = (0, 0);
        for process in &all {
            let figures = read(process.pid, "smaps_rollup") + &read(process.pid, "status");
            let either = |keys: [&str; 2]| keys.iter().find_map(|key| field(&figures, key));
            private += either(["Pss_Anon:", "RssAnon:"]).unwrap_or(0) * 1024;
            shared += either(["Pss_Shmem:", "RssShmem:"]).unwrap_or(0) * 1024;
        }
        // PID 1 stays in the home.
        let storage = rustix::fs::statvfs(format!("/proc/{}/cwd", init.pid));
        let stored = storage.map_or(0, |found| (found.f_blocks - found.f_bfree) * found.f_frsize);
        let ticks: u64 = all.iter().map(|process| process.ticks).sum();
        Live {
            uid,
            cpu: Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second()),
            memory: private + stored.max(shared),
            pids: all[1..].iter().map(|process| process.threads).sum(),
        }
    }
}

fn by_cgroup(init: u32, uid: u32) -> Option<Live> {
    let cgroup = delegation::cgroup_of(init).ok()?;
    let cgroup = if cgroup.ends_with(crate::cgroup::INIT) { cgroup.parent()? } else { &cgroup };
    cgroup.file_name()?.to_str()?.strip_prefix("jail-")?;
    let number = |file, key| field(&fs::read_to_string(cgroup.join(file)).ok()?, key);
    Some(Live {
        uid,
        cpu: Duration::from_micros(number("cpu.stat", "usage_usec")?),
        memory: number("memory.current", "")?,
        pids: number("pids.current", "")?.saturating_sub(1),
    })
}

/// Of every process that we can see.
pub fn pids() -> impl Iterator<Item = u32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// A file of /proc/PID. It is empty if the process has gone.
pub fn read(pid: u32, file: &str) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default()).into()
}

/// The number after `key`, which starts a line.
pub fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok())
}
