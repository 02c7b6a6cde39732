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
        let _ = kill_process(Pid::from_raw(self.pid).unwrap(), Signal::KILL);
    }
}

/// The live ones whose arguments hold `mark`.
pub fn processes(mark: &str) -> Vec<Process> {
    let entries = fs::read_dir("/proc").unwrap().flatten();
    let all = entries.filter_map(|entry| Process::read(entry.file_name().to_str()?.parse().ok()?));
    all.filter(|process| process.command.contains(mark)).collect()
}
