//! How a visit's outcome is put into its report.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use dago_agent::{Limit, Reason, Report};
use dago_common::units::Span;
use dago_jail::scratch::Excess;
use dago_rules::Terms;
use dago_supervisor::{Ending, Outcome};
use dago_wire::control::StartFailure;
use nix::sys::signal::Signal;

use crate::admission::Admission;

const TIMED_OUT: u8 = 124;

/// `blank` says where the visit was. One that has not ended is reported as moving on.
pub(super) fn of(outcome: &Outcome, blank: Report, admission: &Admission) -> Report {
    let (terms, is_sandbox) = (&admission.terms, admission.plan.jail.is_sandbox);
    let seconds = |time: Duration| time.as_micros() as f64 / 1e6;
    let report = Report {
        never_started: !outcome.has_started,
        limits_hit: outcome.limits_hit.iter().copied().collect(),
        cpu_seconds: seconds(outcome.usage.cpu),
        peak_memory_bytes: outcome.usage.peak_memory,
        wall_seconds: seconds(outcome.wall_time),
        ..blank
    };
    let by_signal = |reason, signal: i32, words: String| {
        (reason, 128 + (signal & 0x7f) as u8, Some(signal), Some(words))
    };
    let (reason, exit_status, signal, message) = match outcome.ending.clone() {
        None => (Reason::Moved, 0, None, None),
        Some(Ending::Finished) => (Reason::Exit, 0, None, None),
        Some(Ending::Idle) => {
            (Reason::Exit, 0, None, Some("it had no command for too long".into()))
        }
        Some(Ending::Timeout(timeout)) => {
            let words = format!("stopped at its timeout of {}", Span(timeout));
            (Reason::WallTime, TIMED_OUT, Some(libc::SIGKILL), Some(words))
        }
        Some(Ending::Abandoned) => {
            by_signal(Reason::Killed, libc::SIGKILL, "its caller has gone".into())
        }
        Some(Ending::Removed) => {
            by_signal(Reason::Killed, libc::SIGKILL, "its sandbox was removed".into())
        }
        Some(Ending::Killed) => return report.killed(),
        Some(Ending::Failed(why)) => return report.failed(why),
        Some(Ending::Policy(why)) => by_signal(Reason::Policy, libc::SIGKILL, why),
        Some(Ending::Interrupted(signal)) => {
            by_signal(Reason::Killed, signal, format!("ended by {}", name(signal)))
        }
        Some(Ending::Limit(Limit::Disk)) if outcome.usage.disk == Some(Excess::Host) => {
            let words =
                "stopped since the host's disk is nearly full; make room, or move `scratch`";
            by_signal(Reason::Disk, libc::SIGKILL, words.into())
        }
        Some(Ending::Limit(limit)) => {
            let words = format!("stopped at {}", explain(limit, terms));
            match limit {
                Limit::CpuTime => (Reason::CpuTime, TIMED_OUT, Some(libc::SIGKILL), Some(words)),
                Limit::WallTime => (Reason::WallTime, TIMED_OUT, Some(libc::SIGKILL), Some(words)),
                Limit::Disk => by_signal(Reason::Disk, libc::SIGKILL, words),
                Limit::Output => by_signal(Reason::Output, libc::SIGKILL, words),
                _ => by_signal(Reason::Memory, libc::SIGKILL, words),
            }
        }
        Some(Ending::Exited(exit)) => {
            let status = ExitStatus::from_raw(exit.status);
            let met = report.limits_hit.first().filter(|_| !status.success());
            // Another of a sandbox's commands may have got it there.
            let when = if is_sandbox { "while the sandbox was at" } else { "after it met" };
            let met = met.map(|&limit| format!(" {when} {}", explain(limit, terms)));
            match (status.signal(), status.code().unwrap_or(0) as u8, exit.failure) {
                (Some(signal), ..) => by_signal(
                    Reason::Signal,
                    signal,
                    format!("ended by {}{}", name(signal), met.unwrap_or_default()),
                ),
                (None, code, Some(StartFailure::Program(why))) => {
                    (Reason::Exit, code, None, Some(why))
                }
                (None, code, _) => {
                    (Reason::Exit, code, None, met.map(|met| format!("failed{met}")))
                }
            }
        }
    };
    Report { reason, exit_status, signal, message, ..report }
}

fn name(signal: i32) -> String {
    Signal::try_from(signal).map_or(format!("signal {signal}"), |signal| signal.to_string())
}

fn explain(limit: Limit, terms: &Terms) -> String {
    let (what, value, key) = match limit {
        Limit::Memory => ("memory", terms.memory.to_string(), "memory"),
        Limit::CpuTime => ("CPU time", terms.cpu_time.to_string(), "cpu_time"),
        Limit::WallTime => ("wall time", terms.wall_time.to_string(), "wall_time"),
        Limit::Output => {
            let most = terms.max_output.map(|most| most.to_string());
            ("output", most.unwrap_or_default(), "max_output")
        }
        Limit::Pids => ("process", terms.pids.to_string(), "pids"),
        Limit::Storage => ("storage", terms.storage.to_string(), "storage"),
        Limit::Disk => ("disk", terms.room().to_string(), "disk"),
        Limit::MaxHops => ("hop", terms.max_hops.to_string(), "max_hops"),
    };
    format!("the {what} limit of {value} (--{}, or `{key}` in the tier)", key.replace('_', "-"))
}
