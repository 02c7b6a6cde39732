//! The mechanisms, applied to a live agent. While one event is judged no other is, and while an
//! action runs nothing passes the relay.

use std::fmt;
use std::os::fd::BorrowedFd;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, bail, ensure};
use dago_common::random::random_hex;
use dago_common::wait;
use dago_rules::StandardVariable;
use dago_rules::mechanisms::{Event, State, Verdict, World, names};
use dago_supervisor::Ending;
use rustix::event::{PollFd, PollFlags};
use serde_json::json;

use super::Visit;
use crate::audit::Kind;
use crate::services::granted::{self, Call, Reply};
use crate::services::mechanism_state::StateFile;

/// A mechanism's no. Its words hold nothing that the agent chose.
#[derive(Debug)]
pub struct Denied(String);

impl fmt::Display for Denied {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(out)
    }
}

impl Visit<'_> {
    /// Succeeds if the event may go ahead.
    pub fn permit(&mut self, event: &Event) -> Result<()> {
        self.judge(event, false).map(drop)
    }

    /// The same for a granted command, which may get the reply of another in its place.
    pub fn permit_command(&mut self, event: &Event) -> Result<Option<Reply>> {
        self.judge(event, true)
    }

    /// Whether the event could go ahead now with no action. Nothing is done, and nothing noted.
    pub fn would_permit(&mut self, event: &Event) -> bool {
        !self.admission.terms.rules.watches(&event.name)
            || matches!(self.consult(event, true), Ok((Verdict::Proceed, _)))
    }

    fn consult(&mut self, event: &Event, is_trial: bool) -> Result<(Verdict, Reply)> {
        let (file, mut state) = self.mechanisms.take().context("an event came out of turn")?;
        let reply = Reply::default();
        let mut live = LiveWorld { visit: self, file, cause: event, is_trial, reply };
        let verdict = live.decide(&mut state);
        let LiveWorld { file, reply, .. } = live;
        file.unlock();
        self.mechanisms = Some((file, state));
        Ok((verdict.inspect_err(|error| self.end(Ending::Failed(format!("{error:#}"))))?, reply))
    }

    fn judge(&mut self, event: &Event, takes_reply: bool) -> Result<Option<Reply>> {
        let rules = &self.admission.terms.rules;
        if !rules.watches(&event.name) {
            return Ok(None);
        }
        let (verdict, reply) = self.consult(event, false)?;
        let name = &event.name;
        let (by, what) = match &verdict {
            Verdict::Proceed => return Ok(None),
            Verdict::Replaced { by } => (by, format!("ran another command in place of {name}")),
            Verdict::Denied { by } => (by, format!("denied {name}")),
            Verdict::Failed { by, why } => (by, format!("denied {name}, since {why:#}")),
            Verdict::Halt { by } => (by, format!("halted the agent at {name}")),
            Verdict::Loop { by } => {
                (by, format!("halted the agent at {name}: invocations ran in a loop"))
            }
        };
        let mechanism = rules.name(*by);
        let words = format!("the mechanism {mechanism} {what}");
        let detail = || json!({"what": name, "arguments": event.arguments, "mechanism": mechanism, "why": words});
        self.audit.sample(Kind::Denial, &format!("by {mechanism}"), detail);
        match verdict {
            Verdict::Replaced { .. } if takes_reply => return Ok(Some(reply)),
            Verdict::Halt { .. } | Verdict::Loop { .. } => {
                self.supervisor.cut();
                self.is_halted = true;
                self.end(Ending::Policy(words.clone()));
            }
            _ => {}
        }
        self.last_denial = Some(words.clone());
        bail!(Denied(words))
    }
}

struct LiveWorld<'v, 'a> {
    visit: &'v mut Visit<'a>,
    file: StateFile,
    /// The agent's own event.
    cause: &'v Event,
    /// Whether that is only supposed, so that no action may be done.
    is_trial: bool,
    /// Of the command that has been dispatched.
    reply: Reply,
}

impl LiveWorld<'_, '_> {
    fn decide(&mut self, state: &mut State) -> Result<Verdict> {
        let (rules, event) = (&self.visit.admission.terms.rules, self.cause);
        self.file.lock(rules, state, &mut wait::until_interrupted)?;
        if self.is_trial {
            return Ok(rules.judge(&mut state.clone(), event, self));
        }
        let verdict = rules.judge(state, event, self);
        // Nothing goes ahead on a denial, so a flood of them need not wait for the disk.
        self.file.save(rules, state, event.name != names::DENIED)?;
        Ok(verdict)
    }

    fn run(&mut self, mechanism: &str, event: &Event) -> Result<Reply> {
        let Visit { host, identity, supervisor, .. } = &*self.visit;
        let service = host.config.service(&event.name)?;
        let own = [("DAGO_CALL", random_hex()), ("DAGO_MECHANISM", mechanism.to_owned())];
        let arguments: Vec<&[u8]> = event.arguments.iter().map(String::as_bytes).collect();
        let call =
            Call { arguments: &arguments, input: &[], environment: [identity, &own[..]].concat() };
        // An agent must not be able to cut an action short by ending.
        let attend = &mut |files: &[BorrowedFd]| {
            let mut interests: Vec<_> =
                files.iter().map(|file| PollFd::new(file, PollFlags::IN)).collect();
            wait::poll(&mut interests, Duration::from_millis(20))?;
            wait::until_interrupted()
        };
        supervisor.hold_relay(true);
        let reply = granted::run(&host.home, service, call, attend);
        supervisor.hold_relay(false);
        reply
    }
}

impl World for LiveWorld<'_, '_> {
    fn now(&self) -> u64 {
        UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
    }

    fn variable(&mut self, name: &str) -> Option<String> {
        match self.visit.host.config.variable.get(name) {
            Some(declared) => self.visit.variables.get(name, declared).ok(),
            None => self.visit.standard_variable(StandardVariable::named(name)?).ok(),
        }
    }

    fn perform(
        &mut self,
        by: usize,
        event: &Event,
        stands_in: bool,
        state: &mut State,
    ) -> Result<()> {
        ensure!(!self.is_trial, "it takes an action");
        let (rules, cause) = (&self.visit.admission.terms.rules, self.cause);
        self.file.save(rules, state, true)?;
        let (name, mechanism) = (&event.name, rules.name(by));
        let (kind, key) =
            if name == names::ALERT { (Kind::Alert, "message") } else { (Kind::Action, "action") };
        let words = if kind == Kind::Alert { event.arguments.join(" ") } else { event.to_string() };
        let detail = || json!({key: words, "mechanism": mechanism, "on": cause.to_string()});
        self.visit.audit.sample(kind, mechanism, detail);
        match name.as_str() {
            names::ALERT => {}
            names::CUT => self.visit.supervisor.cut(),
            _ => {
                let reply = self.run(mechanism, event).with_context(|| format!("{name} failed"))?;
                ensure!(stands_in || reply.status == 0, "{name} failed");
                if stands_in {
                    self.reply = reply;
                }
            }
        }
        Ok(())
    }
}
