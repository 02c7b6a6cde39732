//! Whether Slurm has ended a job, and why.

use std::time::{Duration, Instant};

use dago_agent::{Reason, Report};

use super::{Job, queue};

/// A job that is completing does not show why.
const PATIENCE: Duration = Duration::from_secs(5);

/// A state of `squeue`'s, what `srun` says of it, and what that means.
const ENDS: [(&str, &str, Reason, &str); 7] = [
    (
        "TIMEOUT",
        "DUE TO TIME LIMIT",
        Reason::SlurmTimeLimit,
        "reached its time limit; raise --wall-time, or srun's --time if you gave one, or pick another partition",
    ),
    ("DEADLINE", "DEADLINE", Reason::SlurmTimeLimit, "reached its deadline"),
    ("NODE_FAIL", "DUE TO NODE FAILURE", Reason::SlurmNodeLost, "lost its node; run it again"),
    ("BOOT_FAIL", "BOOT_FAIL", Reason::SlurmNodeLost, "lost its node; run it again"),
    ("PREEMPTED", "DUE TO PREEMPTION", Reason::SlurmCancelled, "was preempted; run it again"),
    ("OUT_OF_MEMORY", "Out Of Memory", Reason::Memory, "ran out of memory; raise --memory"),
    ("CANCELLED", "CANCELLED AT", Reason::SlurmCancelled, "was cancelled, as by scancel"),
];

/// How `srun` names the signals that people send with `scancel`, once one has ended DAGO on the node.
const SIGNALS: [&str; 6] =
    ["Hangup", "Interrupt", "Quit", "User defined signal", "Alarm clock", "Terminated"];
const SIGNALLED: &str = "was ended by a signal, as from scancel --signal; send one with `kill` in the jail, since DAGO passes none on";

/// What `srun` says when it cancels a job of its own accord, as with `--immediate`.
const GIVEN_UP: [&str; 2] =
    ["resources: Requested nodes are busy", "resources: Immediate execution"];

pub struct Fate {
    pub reason: Reason,
    pub message: String,
    /// Whether the job was still pending.
    never_started: bool,
}

impl Fate {
    /// `report` with this as its end.
    pub fn ends(self, report: Report) -> Report {
        let exit_status = match self.reason {
            Reason::SlurmTimeLimit => 124,
            Reason::Memory => 137,
            _ => Report::REFUSED,
        };
        Report {
            reason: self.reason,
            exit_status,
            never_started: self.never_started,
            ..report.failed(self.message)
        }
    }
}

impl Job {
    /// Ends the job, and says what Slurm has done to it, if anything.
    pub fn fate(&mut self) -> Option<Fate> {
        self.finish();
        self.fate_so_far(queue::PATIENCE)
    }

    /// The same for a job that may go on. `patience` is for each answer of the controller's.
    pub fn fate_so_far(&mut self, patience: Duration) -> Option<Fate> {
        let start = Instant::now();
        loop {
            let (state, words) =
                (self.ask("%T", patience).unwrap_or_default(), self.words().join("\n"));
            if self.node.is_empty() && GIVEN_UP.iter().any(|sign| words.contains(sign)) {
                return None;
            }
            let by_state = ENDS.iter().find(|end| state.starts_with(end.0));
            if let Some(&(.., reason, meaning)) =
                by_state.or_else(|| ENDS.iter().find(|end| words.contains(end.1)))
            {
                return Some(self.told(reason, meaning));
            }
            if state != "COMPLETING" || start.elapsed() > PATIENCE {
                let is_signalled =
                    SIGNALS.iter().any(|one| words.contains(&format!("task 0: {one}")));
                return is_signalled.then(|| self.told(Reason::SlurmCancelled, SIGNALLED));
            }
            std::thread::sleep(Duration::from_millis(20) + start.elapsed() / 2);
        }
    }

    /// For a job whose stream has ended with no word of why.
    pub fn loss(&mut self) -> Fate {
        self.fate().unwrap_or_else(|| {
            let words = self.words();
            let words = Vec::from_iter(
                words
                    .iter()
                    .map(String::as_str)
                    .filter(|line| !line.contains(" queued and waiting")),
            );
            match self.node.is_empty() {
                true => Fate {
                    reason: Reason::Refused,
                    message: format!("Slurm did not start the job: {}", words.join("; ")),
                    never_started: true,
                },
                false => self.told(
                    Reason::SlurmNodeLost,
                    &["ended with no word from DAGO there"]
                        .into_iter()
                        .chain(words)
                        .collect::<Vec<_>>()
                        .join("; "),
                ),
            }
        })
    }

    fn told(&mut self, reason: Reason, meaning: &str) -> Fate {
        let place = if self.node.is_empty() { String::new() } else { format!(" on {}", self.node) };
        let message = format!("Slurm job {}{place} {meaning}", self.id().unwrap_or_default());
        Fate { reason, message, never_started: self.node.is_empty() }
    }
}
