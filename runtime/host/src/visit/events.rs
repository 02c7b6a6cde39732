//! The supervisor's events: system calls, connections and output that wait for a verdict.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use anyhow::{Context, Result};
use dago_common::grants::{Port, Profile};
use dago_common::wait;
use dago_jail::{Denial, HeldCall, net};
use dago_rules::mechanisms::{Event, names};
use dago_supervisor::{Ending, Event as Reported};
use dago_wire::frames::Kind as Stream;
use rustix::event::{PollFd, PollFlags};
use serde_json::json;

use super::Visit;
use crate::audit::Kind;

impl Visit<'_> {
    /// Takes the events that come within `timeout`, or until one of `others` can be read.
    pub(super) fn wait(&mut self, others: &[BorrowedFd], timeout: Duration) -> io::Result<()> {
        let mut interests = vec![PollFd::new(&self.supervisor, PollFlags::IN)];
        interests.extend(others.iter().map(|file| PollFd::new(file, PollFlags::IN)));
        wait::poll(&mut interests, timeout)?;
        self.take_events();
        self.check_standing_if_due();
        Ok(())
    }

    /// The supervisor sees to it that this ends, at the latest with the visit.
    pub(super) fn wait_until(&mut self, holds: impl Fn(&Self) -> bool) {
        let longest = Duration::from_secs(if self.is_sandbox() { 1 } else { 3600 });
        while !holds(self) {
            if let Err(error) = self.wait(&[], longest) {
                self.end(Ending::Failed(format!("can't wait for the supervisor: {error}")));
                self.take_events();
            }
        }
    }

    pub(super) fn await_done(&mut self) -> Result<()> {
        self.wait_until(|visit| visit.done.is_some());
        self.done.take().context("the supervisor gave no answer")?
    }

    /// Sees that what we have told the supervisor is in the output, as far as it may be.
    pub(super) fn settle(&mut self) {
        self.supervisor.sync();
        if self.admission.plan.judges_output {
            self.take_events();
            self.supervisor.sync();
        }
    }

    pub(super) fn take_events(&mut self) {
        for event in self.supervisor.events() {
            match event {
                Reported::Request => self.has_request = true,
                Reported::Call(call) => self.judge_call(call),
                Reported::Connection(port) => self.judge_connection(&port),
                Reported::Output(stream) => self.judge_output(stream),
                Reported::Asked(number, start) => self.judge_command(number, *start),
                Reported::Over(number, outcome) => self.report_command(number, &outcome),
                Reported::Note(words) => self.keep_note(words),
                Reported::Woken => self.conclude_snapshot(),
                Reported::Done(outcome) => self.done = Some(outcome),
                Reported::Ended => self.has_ended = true,
                Reported::Stopped => self.is_stopped = true,
            }
        }
    }

    fn judge_call(&mut self, mut call: HeldCall) {
        if let Some(watched) = call.watched {
            let event = Event::new(&format!("{}{watched}", names::SYS), call.arguments());
            if self.has_ended || !self.passes(&event, &event.name) {
                return;
            }
            call.allow();
        }
        if let Some(denial) = call.denial.take() {
            self.record_denial(denial);
        }
    }

    fn record_denial(&mut self, denial: Denial) {
        let spec = &self.admission.plan.jail;
        let grantor = &self.admission.terms.grantor;
        let (kind, target, remedy) = match denial {
            Denial::Profile { call, default_allows } => {
                let remedy = match (default_allows, &spec.seccomp) {
                    (true, Profile::Strict) => {
                        grantor.remedy("--seccomp default", "seccomp = \"default\"")
                    }
                    _ => grantor.remedy("--seccomp FILE", "a `seccomp` profile that allows it"),
                };
                ("call", call.to_string(), remedy)
            }
            Denial::Unreachable(to) => match net::port_for(&spec.ports, to) {
                Some(port) if port.is_local() && to.port() == 53 => {
                    let remedy =
                        grantor.remedy("--allow-port NAME:PORT", "NAME:PORT among the `ports`");
                    ("connect", "a name server".to_owned(), remedy + ", since a jail has no DNS")
                }
                Some(port) if !spec.ports.contains(&port) => {
                    let remedy = grantor.remedy(
                        &format!("--allow-port {port}"),
                        &format!("\"{port}\" among the `ports`"),
                    );
                    ("connect", port.to_string(), remedy)
                }
                // A program that finds no way over IPv6 goes on to IPv4.
                Some(_) => return,
                None => (
                    "connect",
                    to.to_string(),
                    grantor
                        .remedy("a name for it in --allow-port", "a name for it among the `ports`"),
                ),
            },
        };
        let what = match kind {
            "call" => format!("the system call {target}"),
            _ => format!("a connection to {target}"),
        };
        let detail = || json!({"what": kind, "arguments": [target], "remedy": remedy});
        self.audit.sample(Kind::Denial, kind, detail);
        self.denials.add(what, format!("that takes {remedy}"));
        let _ = self.permit(&Event::new(names::DENIED, [kind, &target]));
    }

    fn judge_connection(&mut self, port: &Port) {
        let port = port.to_string();
        let event = Event::new(names::CONNECT, [&port]);
        let may_pass = !self.is_halted && self.passes(&event, &format!("a connection to {port}"));
        if may_pass {
            self.audit.sample(Kind::Connection, &port, || json!({"to": port}));
        }
        self.supervisor.admit(may_pass);
    }

    fn judge_output(&mut self, stream: Stream) {
        let verdict = self.permit(&match stream {
            Stream::Stdout => Event::new(names::OUTPUT, ["stdout"]),
            Stream::Stderr => Event::new(names::OUTPUT, ["stderr"]),
            Stream::Data => Event::bare(names::FILES),
            _ => Event::new(names::OUTPUT, ["note"]),
        });
        self.supervisor.pass_output(verdict.map_err(|why| why.to_string()));
    }

    /// For an event whose refusal can carry no words, so that the owner hears of it at the end.
    fn passes(&mut self, event: &Event, what: &str) -> bool {
        let refusal = self.permit(event).err();
        refusal.map(|why| self.denials.add(what.to_owned(), format!("{why:#}"))).is_none()
    }
}
