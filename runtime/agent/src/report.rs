//! How a visit ended: the JSON of `--report`.

use std::fmt;

use dago_common::grants::Protection;
use serde::{Deserialize, Serialize};

use crate::Id;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Exit,
    Signal,
    Moved,
    Memory,
    CpuTime,
    WallTime,
    Output,
    Disk,
    Killed,
    Policy,
    /// These three end a Slurm job, whatever its program does.
    SlurmCancelled,
    SlurmTimeLimit,
    SlurmNodeLost,
    /// DAGO refused the agent, or failed.
    Refused,
}

/// A limit that a visit met, whether or not that ended it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Limit {
    Memory,
    CpuTime,
    WallTime,
    Output,
    Pids,
    Storage,
    MaxHops,
    Disk,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub id: Option<Id>,
    pub host: String,
    /// As the host sees it. `None` if no jail was built.
    pub uid: Option<u32>,
    pub reason: Reason,
    /// What `dago-run` exits with.
    pub exit_status: u8,
    pub signal: Option<i32>,
    /// The cause in words, where the program's own status doesn't tell it.
    pub message: Option<String>,
    /// Whether the program is known not to have run.
    #[serde(default)]
    pub never_started: bool,
    /// Whether a steward has kept back how it ended. `reason` and `exit_status` then say nothing.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub status_withheld: bool,
    pub limits_hit: Vec<Limit>,
    pub cpu_seconds: f64,
    pub peak_memory_bytes: u64,
    pub wall_seconds: f64,
    pub missing: Vec<Protection>,
    /// Between hosts, those of `missing` that DAGO's first release would fail to read there.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub also_missing: Vec<Protection>,
    /// The limits that the cgroup of a Slurm job holds, in place of one of the jail's own.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub held_by_job: Vec<Protection>,
    /// The names, and the names with ports, that it tried to reach and was not allowed to.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub denied: Vec<String>,
    /// What `--out` and `--save` have left out. Only the side that writes the files sets it.
    #[serde(skip_deserializing, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

/// An error that has come before the program could start. It reads as the one that it holds.
#[derive(Debug)]
pub struct NeverStarted(anyhow::Error);

impl NeverStarted {
    pub fn mark(error: anyhow::Error) -> anyhow::Error {
        Self(error).into()
    }
}

impl fmt::Display for NeverStarted {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}", self.0)
    }
}

impl std::error::Error for NeverStarted {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source()
    }
}

impl Report {
    /// The exit status when DAGO refuses or fails.
    pub const REFUSED: u8 = 125;

    pub fn refusal(id: Option<&Id>, host: &str, why: impl fmt::Display) -> Self {
        Self {
            id: id.cloned(),
            host: host.to_owned(),
            uid: None,
            reason: Reason::Refused,
            exit_status: Self::REFUSED,
            signal: None,
            message: Some(format!("{why:#}")),
            never_started: false,
            status_withheld: false,
            limits_hit: Vec::new(),
            cpu_seconds: 0.0,
            peak_memory_bytes: 0,
            wall_seconds: 0.0,
            missing: Vec::new(),
            also_missing: Vec::new(),
            held_by_job: Vec::new(),
            denied: Vec::new(),
            warnings: Vec::new(),
        }
    }

    /// The same use of resources, with DAGO's failure as the end.
    pub fn failed(self, why: impl fmt::Display) -> Self {
        let (reason, exit_status) = (Reason::Refused, Self::REFUSED);
        Self { reason, exit_status, signal: None, message: Some(format!("{why:#}")), ..self }
    }

    /// The same use of resources, with a `kill` as the end.
    pub fn killed(self) -> Self {
        let (signal, message) = (Some(libc::SIGKILL), Some("killed on request".to_owned()));
        Self { reason: Reason::Killed, exit_status: 137, signal, message, ..self }
    }

    /// Says nothing that the agent had a hand in.
    pub fn withheld(&self, why: impl fmt::Display) -> Self {
        let blank = Self::refusal(self.id.as_ref(), &self.host, why);
        Self { reason: Reason::Policy, uid: self.uid, missing: self.missing.clone(), ..blank }
    }

    /// The message, unless the program's standard error has it already, or is to be all that shows.
    pub fn message_to_show(&self, quiet: bool) -> Option<&str> {
        let is_dagos = matches!(
            self.reason,
            Reason::Refused
                | Reason::SlurmCancelled
                | Reason::SlurmTimeLimit
                | Reason::SlurmNodeLost
        );
        let is_shown = self.reason == Reason::Exit && self.never_started;
        self.message.as_deref().filter(|_| is_dagos || !quiet && !is_shown)
    }

    /// For a trail, which hosts and senders of any release read. To the first, a part of the cgroup
    /// counts as the whole.
    pub fn split_missing(&mut self) {
        use Protection::{Cgroup, Linger, Subuid};
        self.also_missing
            .extend(self.missing.extract_if(.., |one| ![Cgroup, Subuid, Linger].contains(one)));
        if self.also_missing.iter().any(|one| one.is_part_of_cgroup())
            && !self.missing.contains(&Cgroup)
        {
            self.missing.insert(0, Cgroup);
        }
    }

    /// Undoes [`Self::split_missing`], for showing it.
    pub fn join_missing(&mut self) {
        if self.also_missing.iter().any(|one| one.is_part_of_cgroup()) {
            self.missing.retain(|one| *one != Protection::Cgroup);
        }
        self.missing.append(&mut self.also_missing);
    }

    /// Whether the program ran, however it ended.
    pub fn has_run(&self) -> bool {
        !self.never_started
            && (self.uid.is_some() && self.wall_seconds > 0.0
                || ![Reason::Refused, Reason::Killed].contains(&self.reason))
    }

    /// A word or two for a table.
    pub fn outcome(&self) -> String {
        match (self.reason, self.exit_status, self.signal) {
            _ if self.status_withheld && self.exit_status == 0 => "status withheld".to_owned(),
            (Reason::Exit, 0, _) => "ok".to_owned(),
            (Reason::Exit, status, _) => format!("exit {status}"),
            (Reason::Signal, _, Some(signal)) => format!("signal {signal}"),
            (reason, ..) => serde_json::json!(reason).as_str().unwrap_or_default().to_owned(),
        }
    }
}
