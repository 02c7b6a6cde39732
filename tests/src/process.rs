//! The machine's processes, as the host sees them.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};

#[derive(Debug, Clone)]
pub struct Process {
    pub pid: i32,
    pub parent: i32,
    pub uid: u32,
    /// Its arguments, with spaces between.
    pub command: String,
}

impl Process {
    fn read(pid: i32) -> Option<Self> {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        let field =
            |key| status.lines().find_map(|line| line.strip_prefix(key)?.split('\t').nth(1));
        field("State:").filter(|state| !state.starts_with(['Z', 'X']))?;
        let command = fs::read(format!("/proc/{pid}/cmdline")).ok()?;
        Some(Self {
            pid,
            parent: field("PPid:")?.parse().ok()?,
            uid: field("Uid:")?.parse().ok()?,
            command: String::from_utf8_lossy(&command).replace('\0', " "),
        })
    }

    pub fn kill(&self) {
        self.signal(Signal::KILL);
    }

    pub fn signal(&self, signal: Signal) {
        let _ = kill_process(Pid::from_raw(self.pid).unwrap(), signal);
    }
}

/// The live ones whose arguments hold `mark`.
pub fn processes(mark: &str) -> Vec<Process> {
    let entries = fs::read_dir("/proc").unwrap().flatten();
    let all = entries.filter_map(|entry| Process::read(entry.file_name().to_str()?.parse().ok()?));
    all.filter(|process| process.command.contains(mark)).collect()
}

/// The PID 1 of the jail that `supervisor` has built, and all below it.
pub fn jail_of(supervisor: i32) -> Vec<Process> {
    let mut others = processes("");
    let is_init = |one: &mut Process| one.parent == supervisor && one.command == "dago-shim ";
    let (mut found, mut next) = (others.extract_if(.., is_init).collect::<Vec<_>>(), 0);
    while let Some(parent) = found.get(next).map(|process| process.pid) {
        found.extend(others.extract_if(.., |process| process.parent == parent));
        next += 1;
    }
    found
}
