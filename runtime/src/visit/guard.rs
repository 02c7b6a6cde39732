//! The mechanisms, applied to a live agent. While one event is judged, no other is, and nothing
//! passes the relay or the output.

use std::fmt;
use std::os::fd::BorrowedFd;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags};
use serde_json::json;

use super::denials::Denials;
use super::ending::Ending;
use super::{Job, Visit};
use crate::agent::random_hex;
use crate::audit::{Audit, Kind, Subject};
use crate::enforce::{Event, State, Verdict, World, names};
use crate::policy::{Host, Plan, Standing};
use crate::services::credits::Ledger;
use crate::services::granted::{self, Call, Reply};
use crate::services::memory::Memory;
use crate::services::variables::Variables;
use crate::wait;

/// The host's side of one visit.
pub struct Guard {
    host: Host,
    standing: Standing,
    hop: u32,
    /// For the commands that mechanisms invoke.
    identity: Vec<(&'static str, String)>,
    pub audit: Audit,
    pub variables: Variables,
    /// `None` with no mechanisms, and while an event is judged.
    memory: Option<(Memory, State)>,
    pub(super) denials: Denials,
    /// What the agent hears from `why_denied`.
    pub last_denial: Option<String>,
}

/// A mechanism's no. Its words hold nothing that the agent chose.
#[derive(Debug)]
pub struct Denied(String);

impl fmt::Display for Denied {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(out)
    }
}

impl Guard {
    pub(super) fn new(plan: &Plan, job: &Job) -> Result<Self> {
        let Job { host, standing, envelope, sender, .. } = *job;
        let subject = Subject::of(envelope, sender, Some(standing));
        let (mut memory, mut identity) = (None, Vec::new());
        if !plan.rules.is_empty() {
            let (mut file, mut state) =
                (Memory::open(&host.home, &envelope.first_id())?, State::new(&plan.rules));
            file.lock(&plan.rules, &mut state, &mut wait::until_interrupted)?;
            file.unlock();
            memory = Some((file, state));
            identity = granted::identity(host, standing, envelope, job.attempt);
        }
        Ok(Self {
            host: host.clone(),
            standing: standing.clone(),
            hop: envelope.hop,
            identity,
            audit: if sender.is_some() {
                Audit::new(host, subject)
            } else {
                Audit::local(host, subject)
            },
            variables: Variables::of(&host.home),
            memory,
            denials: Denials::default(),
            last_denial: None,
        })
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
        !self.plan.rules.watches(&event.name)
            || matches!(self.consult(event, true), Ok((Verdict::Proceed, _)))
    }

    fn consult(&mut self, event: &Event, is_trial: bool) -> Result<(Verdict, Reply)> {
        let (memory, mut state) = self.guard.memory.take().context("an event came out of turn")?;
        let reply = Reply::default();
        let mut live = Live { visit: self, memory, cause: event, is_trial, reply };
        let verdict = live.decide(&mut state);
        let Live { memory, reply, .. } = live;
        memory.unlock();
        self.guard.memory = Some((memory, state));
        Ok((verdict.inspect_err(|error| self.fail(error))?, reply))
    }

    fn judge(&mut self, event: &Event, takes_reply: bool) -> Result<Option<Reply>> {
        let rules = &self.plan.rules;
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
        self.guard.audit.sample(Kind::Denial, &format!("by {mechanism}"), detail);
        match verdict {
            Verdict::Replaced { .. } if takes_reply => return Ok(Some(reply)),
            Verdict::Halt { .. } | Verdict::Loop { .. } => {
                self.jail.relay.cut();
                self.end(Ending::Policy(words.clone()));
            }
            _ => {}
        }
        self.guard.last_denial = Some(words.clone());
        bail!(Denied(words))
    }

    /// Makes a share of the tier's `attach` appear. Returns its place.
    pub fn attach(&mut self, name: &str) -> Result<String> {
        let index = self.plan.attachable.iter().position(|one| one == name).with_context(|| {
            format!("there is no share {name:.64} to attach; that takes `attach` in the tier")
        })?;
        self.permit(&Event::new(names::ATTACH, [name]))?;
        self.jail.attach(index)?;
        Ok(self.plan.jail.attachable[index].place().display().to_string())
    }
}

struct Live<'v, 'a> {
    visit: &'v mut Visit<'a>,
    memory: Memory,
    /// The agent's own event.
    cause: &'v Event,
    /// Whether that is only supposed, so that no action may be done.
    is_trial: bool,
    /// Of the command that has been dispatched.
    reply: Reply,
}

impl Live<'_, '_> {
    fn decide(&mut self, state: &mut State) -> Result<Verdict> {
        let (rules, event) = (&self.visit.plan.rules, self.cause);
        // The last events of a visit are judged after its end.
        let watch = &mut || self.visit.watch().or_else(|_| wait::until_interrupted());
        self.memory.lock(rules, state, watch)?;
        if self.is_trial {
            return Ok(rules.judge(&mut state.clone(), event, self));
        }
        let verdict = rules.judge(state, event, self);
        // Nothing goes ahead on a denial, so a flood of them need not wait for the disk.
        self.memory.save(rules, state, event.name != names::DENIED)?;
        Ok(verdict)
    }

    fn run(&mut self, mechanism: &str, event: &Event) -> Result<Reply> {
        let Guard { host, identity, .. } = &self.visit.guard;
        let (home, service) = (host.home.clone(), host.config.service(&event.name)?.clone());
        let own = [("DAGO_CALL", random_hex()), ("DAGO_MECHANISM", mechanism.to_owned())];
        let arguments: Vec<&[u8]> = event.arguments.iter().map(String::as_bytes).collect();
        let call =
            Call { arguments: &arguments, input: &[], environment: [identity, &own[..]].concat() };
        // An agent must not be able to cut an action short by ending.
        let attend = &mut |files: &[BorrowedFd]| {
            let _ = self.visit.watch();
            let mut interests: Vec<_> =
                files.iter().map(|file| PollFd::new(file, PollFlags::IN)).collect();
            wait::poll(&mut interests, Duration::from_millis(20))?;
            wait::until_interrupted()
        };
        granted::run(&home, &service, call, attend)
    }
}

impl World for Live<'_, '_> {
    fn now(&self) -> u64 {
        UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
    }

    fn variable(&mut self, name: &str) -> Option<String> {
        let Guard { host, standing, hop, variables, .. } = &self.visit.guard;
        if let Some(declared) = host.config.variable.get(name) {
            return variables.get(name, declared).ok();
        }
        Some(match name {
            "location" => host.config.name.clone(),
            "tier" => standing.tier.clone(),
            "time" => (self.now() / 1000).to_string(),
            "hops" => self.visit.plan.max_hops.saturating_sub(*hop).to_string(),
            "credits" => standing
                .owner
                .map_or(Ok(0), |key| Ledger::of(&host.home).balance(key))
                .ok()?
                .to_string(),
            "cputime" => self.visit.remaining().ok()?.cpu_time.as_secs_f64().ceil().to_string(),
            "walltime" => self.visit.remaining().ok()?.wall_time.as_secs_f64().ceil().to_string(),
            "memory" => self.visit.remaining().ok()?.memory.to_string(),
            "storage" | "bytesfree" => self.visit.remaining().ok()?.storage.to_string(),
            _ => return None,
        })
    }

    fn perform(
        &mut self,
        by: usize,
        event: &Event,
        stands_in: bool,
        state: &mut State,
    ) -> Result<()> {
        ensure!(!self.is_trial, "it takes an action");
        let (rules, cause) = (&self.visit.plan.rules, self.cause);
        self.memory.save(rules, state, true)?;
        let (name, mechanism) = (&event.name, rules.name(by));
        let (kind, key) =
            if name == names::ALERT { (Kind::Alert, "message") } else { (Kind::Action, "action") };
        let words = if kind == Kind::Alert { event.arguments.join(" ") } else { event.to_string() };
        let detail = || json!({key: words, "mechanism": mechanism, "on": cause.to_string()});
        self.visit.guard.audit.sample(kind, mechanism, detail);
        match name.as_str() {
            names::ALERT => {}
            names::CUT => self.visit.jail.relay.cut(),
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
