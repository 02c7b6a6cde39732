//! The events that come from the jail itself: system calls, connections and output.

use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::event::{PollFd, PollFlags};
use serde_json::json;

use super::Visit;
use super::ending::Ending;
use crate::agent::output::Kind as Stream;
use crate::audit::Kind;
use crate::enforce::{Event, names};
use crate::jail::{Heard, Profile, net};
use crate::wait;

/// How many denials may wait to be told to the mechanisms.
const MAX_UNJUDGED: usize = 4096;
/// How long a call is waited for that may follow another, and how long that may go on.
const LINGER: Duration = Duration::from_millis(1);
const LONGEST_BURST: Duration = Duration::from_millis(20);

impl Visit<'_> {
    /// Takes one system call, once the listener is readable. One that needs a verdict has to wait.
    pub(super) fn hear(&mut self) -> Result<()> {
        if let Some(heard) =
            self.jail.calls.as_mut().map(|calls| calls.take()).transpose()?.flatten()
        {
            self.note_heard(heard);
        }
        Ok(())
    }

    /// Keeps calls moving, PID 1's above all, while we wait for something else.
    pub(super) fn hear_all(&mut self) -> Result<()> {
        let (start, mut patience) = (Instant::now(), Duration::ZERO);
        while let Some(calls) = self.jail.calls.as_ref().filter(|_| start.elapsed() < LONGEST_BURST)
        {
            let mut interest = [PollFd::new(calls, PollFlags::IN)];
            wait::poll(&mut interest, patience)?;
            if !interest[0].revents().contains(PollFlags::IN) {
                break;
            }
            self.hear()?;
            patience = LINGER;
        }
        Ok(())
    }

    fn note_heard(&mut self, heard: Heard) {
        let spec = &self.plan.jail;
        let (kind, target, remedy) = match heard {
            Heard::Watched(call, held) => {
                let event = Event::new(&self.call_names[&call], held.arguments);
                return self.unjudged.push_back((event, Some(held)));
            }
            Heard::Denied { call, default_allows } => {
                let remedy = match (default_allows, &spec.seccomp) {
                    (true, Profile::Strict) => {
                        "--seccomp default, or seccomp = \"default\" in the tier"
                    }
                    _ => "a profile that allows it, as --seccomp or `seccomp` in the tier",
                };
                ("call", call.to_string(), remedy.to_owned())
            }
            Heard::Unreachable(to) => match net::port_for(&spec.ports, to) {
                Some(port) if port.is_local() && to.port() == 53 => {
                    let remedy =
                        "--allow-port NAME:PORT, or `ports` in the tier, since a jail has no DNS";
                    ("connect", "a name server".to_owned(), remedy.to_owned())
                }
                Some(port) if !spec.ports.contains(&port) => {
                    let remedy =
                        format!("--allow-port {port}, or \"{port}\" in the tier's `ports`");
                    ("connect", port.to_string(), remedy)
                }
                // A program that finds no way over IPv6 goes on to IPv4.
                Some(_) => return,
                None => (
                    "connect",
                    to.to_string(),
                    "a name for it in --allow-port or `ports`".to_owned(),
                ),
            },
        };
        let what = match kind {
            "call" => format!("the system call {target}"),
            _ => format!("a connection to {target}"),
        };
        let detail = || json!({"what": kind, "arguments": [target], "remedy": remedy});
        self.guard.audit.sample(Kind::Denial, kind, detail);
        self.guard.denials.add(what, format!("that takes {remedy}"));
        if self.plan.rules.watches(names::DENIED) && self.unjudged.len() < MAX_UNJUDGED {
            self.unjudged.push_back((Event::new(names::DENIED, [kind, &target]), None));
        }
    }

    /// Calls that come meanwhile wait for the next turn, so that a flood keeps no limit from acting.
    pub(super) fn judge_calls(&mut self) {
        for _ in 0..self.unjudged.len() {
            let Some((event, held)) = self.unjudged.pop_front() else { break };
            let Some(held) = held else {
                let _ = self.permit(&event);
                continue;
            };
            let may_proceed = self.ending.is_none() && self.passes(&event, &event.name);
            let calls = self.jail.calls.as_mut();
            if let Some(heard) = calls.and_then(|calls| calls.answer(&held, may_proceed)) {
                self.note_heard(heard);
            }
        }
    }

    pub(super) fn judge_connections(&mut self) {
        while let Some(port) = self.jail.relay.knocking().map(ToString::to_string) {
            let event = Event::new(names::CONNECT, [&port]);
            let is_halted = matches!(self.ending, Some((Ending::Policy(_), _)));
            let may_pass = !is_halted && self.passes(&event, &format!("a connection to {port}"));
            if may_pass {
                self.guard.audit.sample(Kind::Connection, &port, || json!({"to": port}));
            }
            self.jail.relay.admit(may_pass);
        }
    }

    pub(super) fn judge_output(&mut self) {
        while let Some(frame) = self.streams.take_unjudged() {
            let stream = match frame.kind {
                Stream::Stdout => "stdout",
                Stream::Stderr => "stderr",
                _ => "note",
            };
            match self.permit(&Event::new(names::OUTPUT, [stream])) {
                Ok(()) => self.streams.pass(frame),
                Err(why) => self.streams.withhold(&why),
            }
        }
    }

    /// For an event whose refusal can carry no words, so that the owner hears of it at the end.
    fn passes(&mut self, event: &Event, what: &str) -> bool {
        let refusal = self.permit(event).err();
        refusal.map(|why| self.guard.denials.add(what.to_owned(), format!("{why:#}"))).is_none()
    }

    /// Passes on the last of the output, and what was denied. The agent must not be running.
    pub(super) fn drain(&mut self) -> Result<()> {
        let drained = self.streams.drain();
        self.guard.denials.take_summary().iter().for_each(|line| self.streams.note(line));
        self.judge_output();
        drained
    }
}
