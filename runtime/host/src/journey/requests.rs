//! What an agent asks of its host. Every request is matched here, and put on record first.

use anyhow::{Context, Result, anyhow, ensure};
use dago_agent::{Address, sealed};
use dago_rules::mechanisms::{Event, names};
use dago_rules::{Access, Scope, StandardVariable, Terms, Trust, Variable};
use dago_transport::Link;
use dago_wire::request::Request;
use serde_json::json;

use super::service::Calls;
use crate::audit::Kind;
use crate::services::negotiation::{self, Item};
use crate::spool::{Journey, Record};
use crate::visit::{Denied, Visit};
use crate::{Host, admission};

/// How an agent's time in the jail has ended.
pub(crate) enum Exit {
    /// The journey ends here. The agent may have asked for its result to be mailed.
    Over { mail: Option<Address> },
    /// The record now says `Parked` or `Departing`. A link waits for the commit.
    Left(Option<Link>),
}

enum Reply {
    Answer(Vec<u8>),
    Exit(Exit),
}

/// Gives the journey's folder. A local run has none until it first tries to leave.
pub(crate) type Folder<'a> = &'a mut dyn FnMut(&mut Record) -> Result<Journey>;

/// The requests of one visit, and what they leave behind for its later ones.
pub(super) struct Session<'s, 'a> {
    pub host: &'a Host,
    pub terms: &'a Terms,
    pub trust: &'a Trust,
    pub visit: &'s mut Visit<'a>,
    pub record: &'s mut Record,
    pub folder: Folder<'s>,
    pub calls: Calls,
}

/// Answers the agent until it leaves or ends.
pub(crate) fn serve(visit: &mut Visit, record: &mut Record, folder: Folder) -> Exit {
    let (host, admission::Admission { trust, terms, .. }) = (visit.host, visit.admission);
    let inherited = record.envelope.trail.last().map(|entry| entry.children_left);
    (record.children, record.children_left) = (Vec::new(), inherited.unwrap_or(terms.max_children));
    visit.children_left = visit.children_left.min(record.children_left);
    if let Some(why) = admission::demotion(host, &record.envelope, trust) {
        visit.note(&why);
    }
    let mut session =
        Session { host, terms, trust, visit, record, folder, calls: Calls::default() };
    let exit = loop {
        let Some(request) = session.visit.next_request() else { break Exit::Over { mail: None } };
        match request.and_then(|bytes| session.handle(&bytes)) {
            Ok(Reply::Exit(exit)) => break exit,
            Ok(Reply::Answer(body)) => session.visit.answer(Ok(body)),
            Err(why) => {
                // A mechanism's denial is on record already.
                if !why.is::<Denied>() {
                    let detail = || json!({"what": "request", "why": format!("{why:#}")});
                    session.visit.audit.sample(Kind::Denial, "request", detail);
                }
                let is_own = session.record.sender.is_none();
                session.visit.answer(Err(if is_own {
                    why
                } else {
                    anyhow!(host.for_sender(&why))
                }));
            }
        }
    };
    session.settle_calls();
    exit
}

impl<'a> Session<'_, 'a> {
    /// A request that can be refused for another cause is judged once that is ruled out.
    fn handle(&mut self, bytes: &[u8]) -> Result<Reply> {
        let request = Request::parse(bytes).inspect_err(|_| {
            let verb = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
            self.record_request(&String::from_utf8_lossy(verb), &[]);
        })?;
        let travels = matches!(
            request,
            Request::Go { .. } | Request::Mail { .. } | Request::Unwind(_) | Request::Send(_)
        );
        ensure!(!travels || !self.visit.is_sandbox(), "that is for agents, and this is a sandbox");
        let fields = |fields: Vec<String>| fields.join("\0").into_bytes();
        Ok(Reply::Answer(match request {
            Request::Go { host, wait } => {
                self.record_request(names::GO, &[host]);
                return self.go(host, wait).map(|link| Reply::Exit(Exit::Left(link)));
            }
            Request::Mail { address } => {
                self.record_request(names::MAIL, address.as_slice());
                return self.address(address).map(|to| Reply::Exit(Exit::Over { mail: Some(to) }));
            }
            // PID 1 carries it out.
            Request::Home(request) => {
                let (name, variable) = request.describe();
                self.record_and_judge(name, variable.as_slice()).map(|()| Vec::new())?
            }
            Request::Seal(bytes) => {
                self.record_and_judge("seal", &[]).and_then(|()| self.seal(bytes))?
            }
            Request::Attach(name) => {
                self.record_request(names::ATTACH, &[name]);
                self.visit.attach(name)?.into()
            }
            Request::WhyDenied => {
                self.record_request("why_denied", &[]);
                self.visit.last_denial.clone().unwrap_or_default().into()
            }
            Request::Query => {
                fields(self.record_and_judge("query", &[]).and_then(|()| self.query())?)
            }
            Request::Require(pairs) => {
                self.record_and_judge("require", pairs.as_flattened())?;
                fields(self.require(&pairs)?)
            }
            Request::GetVar(name) => {
                self.record_and_judge(names::VAR_GET, &[name]).and_then(|()| self.get(name))?.into()
            }
            Request::SetVar { name, value, expected } => {
                self.record_request(names::VAR_SET, &[name, value]);
                if self.set(name, value, expected)? { "set" } else { "differs" }.into()
            }
            Request::Service(call) => {
                let words: Vec<_> =
                    call.arguments.iter().map(|word| String::from_utf8_lossy(word)).collect();
                self.record_request(
                    call.name,
                    &words.iter().map(|word| &**word).collect::<Vec<_>>(),
                );
                self.call(&call, &Event::new(call.name, words))?
            }
            Request::Unwind(wound) => {
                self.record_and_judge("unwind_agent", &[]).and_then(|()| self.unwind(&wound))?
            }
            Request::Send(child) => {
                self.record_request(names::AGENT_SEND, &[child.to]);
                self.send(&child)?.to_string().into()
            }
        }))
    }

    fn record_request(&mut self, name: &str, arguments: &[&str]) {
        let is_known = dago_wire::COMMANDS.contains(&name)
            || [names::MAIL, names::VAR_GET, names::VAR_SET].contains(&name)
            || self.terms.services.contains_key(name);
        let topic = match arguments {
            [share] if name == names::ATTACH && self.terms.tier.attach.contains_key(*share) => {
                &format!("{name}:{share}")
            }
            _ if is_known => name,
            _ => "",
        };
        let detail = || json!({"request": name, "arguments": arguments});
        self.visit.audit.sample(Kind::Request, topic, detail);
    }

    fn record_and_judge(&mut self, name: &str, arguments: &[&str]) -> Result<()> {
        self.record_request(name, arguments);
        self.visit.permit(&Event::new(name, arguments))
    }

    /// Why the agent can't `act` in an owner's name.
    pub fn unverified(&self, act: &str) -> String {
        let why = self.trust.doubt.as_deref().unwrap_or("it is not signed");
        format!("the agent has no verified owner to {act} for, since {why}")
    }

    fn address(&mut self, given: Option<&str>) -> Result<Address> {
        let to = given.map(str::parse).transpose()?.or(self.record.metadata.contact.clone());
        let to = to.context("the agent came with no agent.contact; give an address")?;
        self.terms.check_mail(&to)?;
        self.visit.permit(&Event::new(names::MAIL, [to.as_str().to_lowercase()])).map(|()| to)
    }

    fn seal(&self, bytes: &[u8]) -> Result<Vec<u8>> {
        let header = self.record.envelope.header.as_ref().context(
            "only a signed agent has an owner to seal for; use `dago send`, or `dago pack --sign`",
        )?;
        let recipient = sealed::recipient(&header.recipient)?;
        match self.terms.is_reviewed() {
            // The steward reads it first.
            true => sealed::mark(bytes),
            false => Ok(sealed::seal(&recipient, bytes)?.into()),
        }
    }

    fn query(&self) -> Result<Vec<String>> {
        let standard = StandardVariable::ALL.map(|(name, _)| name);
        let declared = self.host.config.variable.keys().map(String::as_str);
        let commands =
            dago_wire::COMMANDS.into_iter().chain(self.terms.services.keys().map(String::as_str));
        let mut fields = Vec::new();
        for name in standard.into_iter().chain(declared).chain(commands) {
            if let Some(Item { name, value, status, .. }) = self.item(name)? {
                fields.extend([name, value, status]);
            }
        }
        Ok(fields)
    }

    fn require(&self, pairs: &[[&str; 2]]) -> Result<Vec<String>> {
        let mut unmet = Vec::new();
        for &[name, wanted] in pairs {
            if let Some(has) = negotiation::shortfall(self.item(name)?, wanted) {
                unmet.extend([name.to_owned(), wanted.to_owned(), has]);
            }
        }
        Ok(unmet)
    }

    fn get(&self, name: &str) -> Result<String> {
        let item = self.item(name)?.filter(|item| !item.is_command);
        let item = item.with_context(|| undeclared(name))?;
        ensure!(!item.status.ends_with('N'), "{name} is hidden from agents");
        Ok(item.value)
    }

    /// Returns whether the value was the `expected` one.
    fn set(&mut self, name: &str, value: &str, expected: Option<&str>) -> Result<bool> {
        ensure!(StandardVariable::named(name).is_none(), "{name} is read-only");
        let variable = self.declared(name).with_context(|| undeclared(name))?;
        ensure!(variable.access == Access::Writable, "{name} is not writable");
        if variable.scope == Scope::Global {
            self.terms.check_unreviewed()?;
        }
        self.visit.permit(&Event::new(names::VAR_SET, [name, value]))?;
        self.visit.variables.set(name, variable, value, expected)
    }

    fn declared(&self, name: &str) -> Option<&'a Variable> {
        self.host.config.variable.get(name).filter(|variable| variable.is_in(&self.trust.tier))
    }

    fn item(&self, name: &str) -> Result<Option<Item>> {
        if let Some(variable) = self.declared(name) {
            let shown = (variable.access != Access::Hidden)
                .then(|| self.visit.variables.get(name, variable));
            let value = shown.transpose()?.unwrap_or_default();
            return Ok(Some(Item::variable(name, value, &variable.status())));
        }
        if let Some(variable) = StandardVariable::named(name) {
            let status = if variable.scope() == Scope::Global { "GR" } else { "LR" };
            return Ok(Some(Item::variable(name, self.visit.standard_variable(variable)?, status)));
        }
        let may_run = match name {
            "go" | "agent_send" => self.terms.may_leave(),
            "attach" => !self.visit.admission.attachable.is_empty(),
            "mail_result" => self.terms.may_mail(),
            _ => dago_wire::COMMANDS.contains(&name) || self.terms.services.contains_key(name),
        };
        Ok(may_run.then(|| Item::command(name)))
    }
}

fn undeclared(name: &str) -> String {
    format!("this host has no variable {name:.64}; `query` lists those that it has")
}
