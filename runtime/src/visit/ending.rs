//! Why a visit ended, and how the report says it.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::sys::signal::Signal;

use crate::agent::{Limit, Reason, Report};
use crate::policy::Plan;

const TIMED_OUT: u8 = 124;

#[derive(Debug)]
pub(super) enum Ending {
    /// The program ended with this `wait` status.
    Exited(i32),
    Limit(Limit),
    /// The supervisor got this signal.
    Interrupted(i32),
    Killed,
    /// A mechanism has halted it.
    Policy(String),
    Failed(String),
}

impl Ending {
    pub fn describe(&self, report: Report, plan: &Plan) -> Report {
        let by_signal = |signal: i32| 128 + (signal & 0x7f) as u8;
        let (reason, exit_status, signal, message) = match *self {
            Self::Killed => return report.killed(),
            Self::Failed(ref why) => return report.failed(why),
            Self::Policy(ref why) => {
                (Reason::Policy, by_signal(libc::SIGKILL), Some(libc::SIGKILL), Some(why.clone()))
            }
            Self::Interrupted(signal) => (
                Reason::Killed,
                by_signal(signal),
                Some(signal),
                Some(format!("ended by {}", name(signal))),
            ),
            Self::Limit(limit) => {
                let (reason, status) = match limit {
                    Limit::CpuTime => (Reason::CpuTime, TIMED_OUT),
                    Limit::WallTime => (Reason::WallTime, TIMED_OUT),
                    Limit::Output => (Reason::Output, by_signal(libc::SIGKILL)),
                    _ => (Reason::Memory, by_signal(libc::SIGKILL)),
                };
                (
                    reason,
                    status,
                    Some(libc::SIGKILL),
                    Some(format!("stopped at {}", explain(limit, plan))),
                )
            }
            Self::Exited(status) => {
                let status = ExitStatus::from_raw(status);
                let met = report.limits_hit.first().filter(|_| !status.success());
                let met = met.map(|&limit| format!("after it met {}", explain(limit, plan)));
                match (status.signal(), status.code().unwrap_or(0) as u8) {
                    (Some(signal), _) => {
                        let words =
                            format!("ended by {} {}", name(signal), met.unwrap_or_default());
                        (
                            Reason::Signal,
                            by_signal(signal),
                            Some(signal),
                            Some(words.trim().to_owned()),
                        )
                    }
                    (None, code) => {
                        (Reason::Exit, code, None, met.map(|met| format!("failed {met}")))
                    }
                }
            }
        };
        Report { reason, exit_status, signal, message, ..report }
    }
}

fn name(signal: i32) -> String {
    Signal::try_from(signal).map_or(format!("signal {signal}"), |signal| signal.to_string())
}

fn explain(limit: Limit, plan: &Plan) -> String {
    let (what, value, key) = match limit {
        Limit::Memory => ("memory", plan.jail.memory.to_string(), "memory"),
        Limit::CpuTime => ("CPU time", plan.cpu_time.to_string(), "cpu_time"),
        Limit::WallTime => ("wall time", plan.wall_time.to_string(), "wall_time"),
        Limit::Output => {
            let most = plan.max_output.map(|most| most.to_string());
            ("output", most.unwrap_or_default(), "max_output")
        }
        Limit::Pids => ("process", plan.jail.pids.to_string(), "pids"),
        Limit::Storage => ("storage", plan.jail.storage.to_string(), "storage"),
        Limit::MaxHops => ("hop", plan.max_hops.to_string(), "max_hops"),
    };
    format!("the {what} limit of {value} (--{}, or `{key}` in the tier)", key.replace('_', "-"))
}
