//! The requests that an agent makes of its host and that leave it in its jail.
//! docs/languages.md has their fields.

use std::borrow::Cow;
use std::collections::HashMap;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, bail, ensure};

use super::stay::{self, Stay};
use super::{child, service, unwinding};
use crate::agent::sealed;
use crate::enforce::{Event, names};
use crate::policy::{Access, STANDARD_VARIABLES, Variable};
use crate::services::credits::Ledger;
use crate::services::keys;
use crate::services::negotiation::{self, Item};
use crate::visit::Visit;

/// The requests that are events as they come.
const VERBS: [&str; 9] =
    ["seal", "unwind", "query", "require", "getvar", "setdata", "setarray", "getdata", "result"];
const MAX_REQUIREMENTS: usize = 1000;

/// What a visit's requests leave behind for its later ones.
#[derive(Default)]
pub(super) struct Desk {
    /// How often each call of a granted command has succeeded.
    pub calls: HashMap<String, u32>,
    /// The room that kept replies take.
    pub kept: u64,
    /// The calls whose replies could not be kept.
    pub unkept: Vec<String>,
}

/// The first `N` fields of `request` as text, and all that follows them.
pub(super) fn leading<const N: usize>(request: &[u8]) -> Result<([&str; N], &[u8])> {
    let (mut pieces, mut fields) = (request.splitn(N + 1, |&byte| byte == 0), [""; N]);
    for field in &mut fields {
        *field = str::from_utf8(pieces.next().context("too few fields")?)
            .context("a field is not UTF-8")?;
    }
    Ok((fields, pieces.next().unwrap_or_default()))
}

/// A request as the agent's author knows it: its name, and its arguments without any payload.
fn describe<'a>(verb: &'a str, rest: &'a [u8]) -> (Cow<'a, str>, Vec<Cow<'a, str>>) {
    let fields = rest.split(|&byte| byte == 0).filter(|_| !rest.is_empty());
    let mut fields = fields.map(String::from_utf8_lossy);
    let (name, count) = match verb {
        "service" => {
            let name = fields.next().unwrap_or_default();
            (name, fields.next().and_then(|count| count.parse().ok()).unwrap_or(0))
        }
        "getvar" => (names::VAR_GET.into(), 1),
        "setvar" => (names::VAR_SET.into(), 2),
        "setdata" | "setarray" => ("setdata".into(), 1),
        "unwind" => ("unwind_agent".into(), 0),
        "require" => (verb.into(), 2 * MAX_REQUIREMENTS),
        "getdata" | "attach" | "agent_send" => (verb.into(), 1),
        _ => (verb.into(), 0),
    };
    (name, fields.take(count.min(2 * MAX_REQUIREMENTS)).collect())
}

impl Desk {
    pub fn answer(
        &mut self,
        stay: &mut Stay,
        visit: &mut Visit,
        request: &[u8],
    ) -> Result<Vec<u8>> {
        let ([verb], rest) = leading(request)?;
        let (name, arguments) = describe(verb, rest);
        stay::record_request(
            visit,
            &name,
            &arguments.iter().map(|word| &**word).collect::<Vec<_>>(),
        );
        // Those that can be refused for another cause are judged once that is ruled out.
        if !["service", "agent_send", "attach", "setvar", "why_denied"].contains(&verb) {
            ensure!(VERBS.contains(&verb), "unknown request, or the wrong number of fields");
            visit.permit(&Event::new(&name, &arguments))?;
        }
        match verb {
            // PID 1 carries these out.
            "setdata" | "setarray" | "getdata" | "result" => return Ok(Vec::new()),
            "seal" => return seal(stay, rest),
            "service" => return service::call(self, stay, visit, rest),
            "unwind" => return unwinding::unwind(stay, rest),
            "agent_send" => return child::send(stay, visit, rest),
            _ => {}
        }
        let fields: Vec<&str> =
            str::from_utf8(request).context("a field is not UTF-8")?.split('\0').skip(1).collect();
        let answer = match (verb, &fields[..]) {
            ("attach", [name]) => vec![visit.attach(name)?],
            ("why_denied", []) => visit.guard.last_denial.iter().cloned().collect(),
            ("query", []) => self.query(stay, visit)?,
            ("require", pairs) => self.require(stay, visit, pairs)?,
            ("getvar", [name]) => vec![self.get(stay, visit, name)?],
            ("setvar", [name, value]) => vec![self.set(stay, visit, name, value, None)?],
            ("setvar", [name, value, expected]) => {
                vec![self.set(stay, visit, name, value, Some(expected))?]
            }
            _ => bail!("unknown request, or the wrong number of fields"),
        };
        Ok(answer.join("\0").into())
    }

    fn query(&self, stay: &Stay, visit: &mut Visit) -> Result<Vec<String>> {
        let declared = stay.host.config.variable.keys().map(String::as_str);
        let commands =
            dago_wire::COMMANDS.into_iter().chain(stay.plan.services.keys().map(String::as_str));
        let mut fields = Vec::new();
        for name in STANDARD_VARIABLES.into_iter().chain(declared).chain(commands) {
            if let Some(Item { name, value, status, .. }) = self.item(stay, visit, name)? {
                fields.extend([name, value, status]);
            }
        }
        Ok(fields)
    }

    fn require(&self, stay: &Stay, visit: &mut Visit, fields: &[&str]) -> Result<Vec<String>> {
        let (pairs, []) = fields.as_chunks() else { bail!("each name needs a value") };
        ensure!(pairs.len() <= MAX_REQUIREMENTS, "it takes {MAX_REQUIREMENTS} pairs at most");
        let mut unmet = Vec::new();
        for &[name, wanted] in pairs {
            if let Some(has) = negotiation::shortfall(self.item(stay, visit, name)?, wanted) {
                unmet.extend([name.to_owned(), wanted.to_owned(), has]);
            }
        }
        Ok(unmet)
    }

    fn get(&self, stay: &Stay, visit: &mut Visit, name: &str) -> Result<String> {
        let item = self.item(stay, visit, name)?.filter(|item| !item.is_command);
        let item = item.with_context(|| undeclared(name))?;
        ensure!(!item.status.ends_with('N'), "{name} is hidden from agents");
        Ok(item.value)
    }

    fn set(
        &mut self,
        stay: &Stay,
        visit: &mut Visit,
        name: &str,
        value: &str,
        expected: Option<&str>,
    ) -> Result<String> {
        ensure!(!STANDARD_VARIABLES.contains(&name), "{name} is read-only");
        let variable = declared(stay, name).with_context(|| undeclared(name))?;
        ensure!(variable.access == Access::Writable, "{name} is not writable");
        if stay.host.config.is_global(name) {
            stay.plan.check_unreviewed()?;
        }
        visit.permit(&Event::new(names::VAR_SET, [name, value]))?;
        Ok(if visit.guard.variables.set(name, variable, value, expected)? {
            "set"
        } else {
            "differs"
        }
        .into())
    }

    fn item(&self, stay: &Stay, visit: &mut Visit, name: &str) -> Result<Option<Item>> {
        if let Some(variable) = declared(stay, name) {
            let shown = (variable.access != Access::Hidden)
                .then(|| visit.guard.variables.get(name, variable));
            return Ok(Some(Item::variable(
                name,
                shown.transpose()?.unwrap_or_default(),
                &variable.status(),
            )));
        }
        let may_run = match name {
            "go" | "agent_send" => stay.plan.may_leave(),
            "attach" => !stay.plan.attachable.is_empty(),
            "mail_result" => stay.plan.may_mail(),
            _ => dago_wire::COMMANDS.contains(&name) || stay.plan.services.contains_key(name),
        };
        if may_run { Ok(Some(Item::command(name))) } else { standard(stay, visit, name) }
    }
}

fn declared<'a>(stay: &Stay<'a>, name: &str) -> Option<&'a Variable> {
    stay.host.config.variable.get(name).filter(|variable| variable.is_in(&stay.standing.tier))
}

fn undeclared(name: &str) -> String {
    format!("this host has no variable {name:.64}; `query` lists those that it has")
}

fn standard(stay: &Stay, visit: &mut Visit, name: &str) -> Result<Option<Item>> {
    let (config, home, record) = (&stay.host.config, &stay.host.home, &stay.record);
    let of_host = |value: &dyn ToString| Item::variable(name, value.to_string(), "GR");
    let of_agent = |value: &dyn ToString| Item::variable(name, value.to_string(), "LR");
    Ok(Some(match name {
        "version" => {
            of_host(&concat!(env!("CARGO_PKG_VERSION_MAJOR"), ".", env!("CARGO_PKG_VERSION_MINOR")))
        }
        "location" => of_host(&config.name),
        "owner" => of_host(&config.owner()),
        "greet" => of_host(&config.greet()),
        "cryptmethods" => of_host(&"age ssh"),
        "authmethods" => of_host(&"sshsig ssh"),
        "time" => of_host(&UNIX_EPOCH.elapsed()?.as_secs()),
        "recipient" => of_host(&keys::host_identity(home)?.to_public()),
        "idnum" => of_agent(&record.number()),
        "tier" => of_agent(&stay.standing.tier),
        "credits" => {
            of_agent(&stay.standing.owner.map_or(Ok(0), |key| Ledger::of(home).balance(key))?)
        }
        "hops" => of_agent(&stay.plan.max_hops.saturating_sub(record.envelope.hop)),
        "children" => of_agent(&child::allowance(stay)),
        "cputime" => of_agent(&visit.remaining()?.cpu_time.as_secs_f64().ceil()),
        "walltime" => of_agent(&visit.remaining()?.wall_time.as_secs_f64().ceil()),
        "memory" => of_agent(&visit.remaining()?.memory),
        "storage" | "bytesfree" => of_agent(&visit.remaining()?.storage),
        _ => return Ok(None),
    }))
}

fn seal(stay: &Stay, bytes: &[u8]) -> Result<Vec<u8>> {
    let header = stay.record.envelope.header.as_ref();
    let header = header.context(
        "only a signed agent has an owner to seal for; use `dago send`, or `dago pack --sign`",
    )?;
    Ok(sealed::seal(&sealed::recipient(&header.recipient)?, bytes)?.into())
}
