//! The supervisor's events: system calls, connections and output that wait for a verdict.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use anyhow::{Context, Result};
use dago_common::grants::{Port, Profile};
use dago_common::wait;
use dago_jail::{Denial, HeldCall, net};
use dago_rules::Grantor;
use dago_rules::mechanisms::{Event, names};
use dago_supervisor::{Ending, Event as Reported};
use dago_wire::frames::Kind as Stream;
use rustix::event::{PollFd, PollFlags};
use serde_json::json;

use super::Visit;
use super::denials::{self, Denials};
use crate::audit::Kind;

/// How many destinations are sure of a line in the audit log.
const MAX_NAMED: usize = 1000;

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
        let longest = self.check_interval().unwrap_or(Duration::from_secs(3600));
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
                Reported::Connection { port, waits } => self.judge_connection(&port, waits),
                Reported::Denied(denial) => self.record_denial(denial),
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
        call.awaited_port.into_iter().for_each(|port| self.denials.withdraw_own(port));
    }

    fn record_denial(&mut self, denial: Denial) {
        let spec = &self.admission.plan.jail;
        let grantor = &self.admission.terms.grantor;
        let for_port = |port: &Port| {
            grantor
                .remedy(&format!("--allow-port {port}"), &format!("\"{port}\" among the `ports`"))
        };
        let mut what = None;
        let is_name = matches!(denial, Denial::Name(_));
        let (kind, target, remedy) = match denial {
            Denial::Port(port) => ("connect", port.to_string(), for_port(&port)),
            Denial::Name(name) => {
                what = Some(format!("the name {name}"));
                let remedy = for_port(&Port { host: Some(name.clone()), number: 443 });
                ("connect", name, format!("{remedy}, if 443 is the port"))
            }
            Denial::Inner(port, address) => {
                // A sender need not learn how the host's network is laid out.
                let shown = if matches!(grantor, Grantor::Caller) {
                    address.to_canonical().to_string()
                } else {
                    "CIDR".into()
                };
                what = Some(format!(
                    "a connection to {port}, which only a pattern allows and which is no public address"
                ));
                (
                    "connect",
                    port.to_string(),
                    grantor.remedy(
                        &format!("--allow-network {shown}"),
                        "its address among the `networks`",
                    ),
                )
            }
            Denial::ServerName(port, name) => {
                let name = name.unwrap_or("no server".into());
                what = Some(format!(
                    "a connection to {port}, which only a pattern allows and on which TLS named {name}"
                ));
                ("connect", port.to_string(), for_port(&port))
            }
            Denial::Profile { call, default_allows } => {
                let remedy = match (default_allows, &spec.seccomp) {
                    (true, Profile::Strict) => {
                        grantor.remedy("--seccomp default", "seccomp = \"default\"")
                    }
                    _ => grantor.remedy("--seccomp FILE", "a `seccomp` profile that allows it"),
                };
                ("call", call.to_string(), remedy)
            }
            Denial::Unreachable(to) => match net::port_for(&spec.reach.ports, to) {
                Some(port) if port.is_local() && to.port() == 53 => {
                    let remedy =
                        grantor.remedy("--allow-port NAME:PORT", "NAME:PORT among the `ports`");
                    (
                        "connect",
                        "a name server".to_owned(),
                        remedy + ", and the jail's own /etc/resolv.conf",
                    )
                }
                Some(port) if !spec.reach.ports.contains(&port) => {
                    net::is_own(to.ip()).then(|| self.denials.count_own(to.port()));
                    ("connect", port.to_string(), for_port(&port))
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
        let what = what.unwrap_or_else(|| match kind {
            "call" => format!("the system call {target}"),
            _ => denials::connection_to(&target),
        });
        let detail = || json!({"what": kind, "arguments": [target], "remedy": remedy});
        self.audit.sample(Kind::Denial, kind, detail);
        let add = if is_name { Denials::add_name } else { Denials::add };
        add(&mut self.denials, what, format!("that takes {remedy}"));
        (kind == "connect" && !target.contains(' ')).then(|| self.denials.add_destination(&target));
        let _ = self.permit(&Event::new(names::DENIED, [kind, &target]));
    }

    fn judge_connection(&mut self, port: &Port, waits: bool) {
        let port = port.to_string();
        let event = Event::new(names::CONNECT, [&port]);
        let may_pass =
            !waits || !self.is_halted && self.passes(&event, &format!("a connection to {port}"));
        if may_pass {
            // Under a pattern, the agent can make up any number of names.
            let is_topic = self.dialled.contains(&port)
                || self.dialled.len() < MAX_NAMED && self.dialled.insert(port.clone());
            self.audit.sample(
                Kind::Connection,
                if is_topic { &port } else { "" },
                || json!({"to": port}),
            );
        } else {
            self.denials.add_destination(&port);
        }
        waits.then(|| self.supervisor.admit(may_pass));
    }

    /// For a report. The agent has chosen these words, so they leave only where its output may.
    pub(super) fn take_denied(&mut self) -> Vec<String> {
        let denied = self.denials.take_destinations();
        let may_leave = !denied.is_empty()
            && !self.admission.terms.is_reviewed()
            && self.permit(&Event::new(names::OUTPUT, ["note"])).is_ok();
        if may_leave { denied } else { Vec::new() }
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
