//! An agent's call of a granted command. One that charges, or is a transaction, takes effect once:
//! its reply is kept, and a visit that runs again gets that.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use dago_agent::Envelope;
use dago_common::sha256;
use dago_rules::Service;
use dago_rules::mechanisms::Event;
use dago_wire::request::ServiceCall;

use super::requests::Session;
use crate::Home;
use crate::services::credits::Ledger;
use crate::services::granted::{self, Call, Reply};
use crate::spool::{Journey, Record};

/// What the kept replies of one visit may take.
const MAX_KEPT: u64 = 64 << 20;

/// What a visit's calls leave behind for its later ones.
#[derive(Default)]
pub(super) struct Calls {
    /// How often each has succeeded.
    succeeded: HashMap<String, u32>,
    /// The room that kept replies take.
    kept: u64,
    /// Those whose replies could not be kept.
    unkept: Vec<String>,
}

impl Session<'_, '_> {
    pub fn call(&mut self, request: &ServiceCall, event: &Event) -> Result<Vec<u8>> {
        let ServiceCall { name, ref arguments, input, text } = *request;
        let (tier, ledger) = (&self.trust.tier, Ledger::of(&self.host.home));
        let service = self.terms.services.get(name);
        let service = service
            .with_context(|| format!("the tier {tier} is not granted the command {name:.64}"))?;
        ensure!(
            self.calls.kept < MAX_KEPT,
            "this visit's transactions have used up their 64MiB of the spool"
        );

        if let Some(other) = self.visit.permit_command(event)? {
            return Ok(encode(&other));
        }

        // The same call has the same name in every attempt, whatever else the agent does meanwhile.
        let (envelope, what) = (&self.record.envelope, sha256::of(text));
        // Only a visit that came through the spool may run again.
        let sender = self.record.sender.filter(|_| !self.visit.is_sandbox());
        let (hop, journey) =
            (envelope.hop, sender.map(|_| self.host.spool.journey(&envelope.id())));
        let earlier = self.calls.succeeded.get(&what).copied().unwrap_or(0);
        let id = &(stem(envelope) + &sha256::of(format!("{what} {earlier}"))[..16]);
        let owner = self.trust.owner;
        let close = |has_failed| owner.map_or(Ok(()), |key| ledger.close(key, id, has_failed));
        let kept = journey.as_ref().map(|journey| journey.reply(hop, id)).transpose()?;
        let answer = match kept.flatten() {
            Some(answer) => answer,
            None => {
                let mut environment =
                    granted::identity(self.host, self.trust, envelope, self.record.attempts);
                environment.push(("DAGO_CALL", id.to_owned()));
                let call = Call { arguments, input, environment };
                let reply = self.run(service, call, id);
                let answer = encode(&reply);
                if reply.status != 0 {
                    return close(true).map(|()| answer);
                }
                let has_charged =
                    self.trust.owner.map(|key| ledger.has_charged(key, id)).transpose()?;
                if !service.transaction && has_charged != Some(true) {
                    return Ok(answer);
                }
                let keep = |journey: &Journey| journey.keep_reply(hop, id, &answer);
                if journey.as_ref().is_some_and(|journey| keep(journey).is_err()) {
                    // The charge stays open, and that keeps a repeat from paying twice.
                    self.calls.succeeded.insert(what, earlier + 1);
                    self.calls.unkept.push(id.clone());
                    return Ok(answer);
                }
                answer
            }
        };
        self.calls.succeeded.insert(what, earlier + 1);
        self.calls.kept += (answer.len() as u64).next_multiple_of(4096);
        let _ = close(false);
        Ok(answer)
    }

    /// Lets the charges stand whose replies the agent has had, though they could not be kept.
    pub fn settle_calls(&self) {
        for (key, call) in self
            .trust
            .owner
            .iter()
            .flat_map(|key| self.calls.unkept.iter().map(move |call| (key, call)))
        {
            let _ = Ledger::of(&self.host.home).close(*key, call, false);
        }
    }

    /// Whatever goes wrong is the command's failure, so that a transaction answers `false`.
    fn run(&mut self, service: &Service, call: Call, id: &str) -> Reply {
        let asks_syntax = service.transaction && call.arguments == [b"-syntax"];
        let attempt = || {
            if service.cost > 0 && !asks_syntax {
                let payer = self.trust.owner.with_context(|| self.unverified("pay"))?;
                Ledger::of(&self.host.home).charge(payer, id, service.cost)?;
            }
            granted::run(&self.host.home, service, call, &mut |files| self.visit.attend(files))
        };
        let failure = |why: anyhow::Error| Reply {
            status: 125,
            stderr: format!("dago: {why:#}\n").into(),
            ..Reply::default()
        };
        let reply = attempt().unwrap_or_else(failure);
        match reply.stdout.trim_ascii() {
            words
                if service.transaction
                    && (reply.status != 0 || matches!(words, b"" | b"false")) =>
            {
                Reply { status: reply.status.max(1), stdout: b"false\n".into(), ..reply }
            }
            _ => reply,
        }
    }
}

/// What the names of a visit's calls start with.
fn stem(envelope: &Envelope) -> String {
    sha256::of(format!("{} {}", envelope.id(), envelope.hop))[..16].to_owned()
}

/// Gives back what a visit that is over paid for calls that a crash cut short for good.
pub(super) fn refund_unanswered(home: &Home, record: &Record) -> Result<()> {
    let mut payers = record.envelope.signer().into_iter().chain(record.sender);
    payers.try_for_each(|key| Ledger::of(home).close(key, &stem(&record.envelope), true))
}

fn encode(Reply { status, stdout, stderr }: &Reply) -> Vec<u8> {
    let stderr: Vec<u8> = stderr.iter().copied().filter(|&byte| byte != 0).collect();
    [status.to_string().as_bytes(), &stderr, stdout].join(&0)
}
