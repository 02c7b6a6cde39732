//! A tier's mechanisms, held against what the tier grants.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use dago_agent::Address;
use dago_common::destination::Destination;
use dago_common::grants::{Port, Profile};
use dago_jail::{Call, Filter};

use crate::mechanisms::{Limits, Mechanism, Rules, Term, names};
use crate::terms::all_match;
use crate::{Config, StandardVariable, Terms, Tier};

/// Gives the compiled form of a profile, which may be a file.
pub type FilterOf = fn(&Profile) -> Result<Filter>;

impl Config {
    /// The `listed` ones of the host's own mechanisms and the shipped ones.
    pub fn compile(&self, listed: &[String]) -> Result<Rules> {
        match listed.is_empty() {
            true => Ok(Rules::default()),
            false => {
                Rules::compile(&[&self.mechanism[..], &Mechanism::shipped()?].concat(), listed)
            }
        }
    }

    /// A name that stands for nothing is an error: its rule would never act.
    pub fn rules(&self, tier: &Tier) -> Result<Rules> {
        let rules = self.compile(&tier.mechanisms)?;
        for term in rules.terms() {
            self.check_term(term).with_context(|| format!("a mechanism names {term}"))?;
        }
        for name in rules.invoked().map(|event| &event.name) {
            ensure!(
                names::ACTIONS.contains(&name.as_str()) || tier.services.contains(name),
                "a mechanism invokes {name}, which is not granted; add it to the tier's `services`"
            );
        }
        let standard = StandardVariable::ALL.into_iter().filter(|(_, one)| one.is_for_mechanisms());
        let standard: Vec<_> = standard.map(|(name, _)| name).collect();
        for name in rules.variables() {
            ensure!(
                standard.contains(&name.as_str()) || self.variable.contains_key(&name),
                "a `when` reads {name}, which is no [variable] and none of {}; text goes in quotes",
                standard.join(", ")
            );
        }
        if let Some(name) = tier.services.iter().find(|name| names::is_built_in(name)) {
            ensure!(rules.is_empty(), "the service {name} has a built-in event's name; rename it");
        }
        Ok(rules)
    }

    fn check_term(&self, Term { name, first }: &Term) -> Result<()> {
        if let Some(call) = name.strip_prefix(names::SYS) {
            return call.parse::<Call>().map(drop);
        }
        ensure!(
            names::is_built_in(name) || self.service.contains_key(name),
            "that is no built-in event, and there is no [service.{name}]"
        );
        let Some(first) = first else { return Ok(()) };
        let (is_known, kind) = match name.as_str() {
            names::CONNECT => (
                first
                    .parse()
                    .is_ok_and(|port: Port| port.to_string() == *first && !port.is_pattern()),
                "port; write connect:4444 for the host's own, or connect:NAME:4444",
            ),
            names::ATTACH => (
                self.tiers().any(|(_, tier)| tier.attach.contains_key(first)),
                "name in any tier's `attach`",
            ),
            names::VAR_GET | names::VAR_SET => (
                self.variable.contains_key(first) || StandardVariable::named(first).is_some(),
                "variable",
            ),
            names::GO | names::AGENT_SEND => (
                first.split(['@', ':']).all(dago_common::text::is_plain_name)
                    || first.parse().is_ok_and(|to: Destination| to.to_string() == *first),
                "host; write HOST, USER@HOST, HOST:PORT or [IPV6] in its shortest form, and | between events",
            ),
            names::MAIL => (
                first.parse().is_ok_and(|address: Address| address.as_str() == first),
                "address; for a domain, write when = \"arg1 ~ '*@DOMAIN'\"",
            ),
            names::EXIT => (
                first.parse().is_ok_and(|status: u8| status.to_string() == *first),
                "exit status; write a number up to 255",
            ),
            names::DENIED => {
                (["call", "connect"].contains(&&**first), "kind; write call or connect")
            }
            names::OUTPUT => (
                ["stdout", "stderr", "note"].contains(&&**first),
                "stream; write stdout, stderr or note",
            ),
            _ => return Ok(()),
        };
        ensure!(is_known, "{first} is no {kind}");
        Ok(())
    }

    pub fn check_listed(&self) -> Result<()> {
        for Mechanism { name, .. } in &self.mechanism {
            ensure!(
                self.tiers().any(|(_, tier)| tier.mechanisms.contains(name)),
                "no tier has the mechanism {name:?}; add it to a tier's `mechanisms`, or remove it"
            );
        }
        Ok(())
    }

    /// `path` is that of `host.toml`.
    pub fn check_mechanisms(&self, path: &Path, filter_of: FilterOf) -> Result<()> {
        self.check_listed()?;
        for (name, tier) in self.tiers() {
            let rules = self.rules(tier).with_context(|| format!("[tier.{name}]"))?;
            if !self.allow_interference
                && !rules.is_empty()
                && let Some(finding) = rules.errors(&self.limits(tier, filter_of)?).first()
            {
                bail!(
                    "the mechanisms of [tier.{name}] interfere ({finding}); run `dago policy check \
                     {}`, and resolve that or set allow_interference = true",
                    path.display()
                );
            }
        }
        Ok(())
    }

    pub(super) fn check_release(&self, tier: &Tier) -> Result<()> {
        if !tier.is_reviewed() {
            return Ok(());
        }
        if let Some(port) = tier.all_ports().iter().find(|port| !port.is_local()) {
            bail!("with release = \"review\" nothing may leave the host; remove the port {port}");
        }
        for name in &tier.services {
            let service = self.service(name)?;
            ensure!(
                service.cost == 0 && !service.transaction,
                "with release = \"review\", what {name} charges would tell the sender something \
                 unreviewed; remove it from `services`"
            );
        }
        Ok(())
    }

    pub fn limits<'a>(&self, tier: &'a Tier, filter_of: FilterOf) -> Result<impl Limits + use<'a>> {
        let has_calls =
            self.compile(&tier.mechanisms)?.terms().iter().any(|term| call(term).is_some());
        let profile = tier.seccomp.as_ref().unwrap_or(&Profile::Default);
        Ok(TierLimits { tier, filter: has_calls.then(|| filter_of(profile)).transpose()? })
    }
}

impl Terms {
    /// The system calls that a mechanism must see before they go ahead.
    pub fn watched_calls(&self) -> Vec<Call> {
        self.rules.terms().iter().filter_map(call).collect()
    }
}

fn call(term: &Term) -> Option<Call> {
    term.name.strip_prefix(names::SYS)?.parse().ok()
}

struct TierLimits<'a> {
    tier: &'a Tier,
    filter: Option<Filter>,
}

impl Limits for TierLimits<'_> {
    fn forbids(&self, term: &Term) -> Option<String> {
        let tier = self.tier;
        let has =
            |all: Vec<String>| term.first.as_ref().map_or(!all.is_empty(), |one| all.contains(one));
        let matches = |patterns: &Vec<String>| match &term.first {
            Some(one) => all_match(std::slice::from_ref(patterns), one),
            None => !patterns.is_empty(),
        };
        let (is_possible, key) = match term.name.as_str() {
            names::GO | names::AGENT_SEND | names::MAIL if tier.is_reviewed() => (false, "release"),
            names::AGENT_SEND if tier.max_children == Some(0) => (false, "max_children"),
            names::GO | names::AGENT_SEND if tier.max_hops == Some(0) => (false, "max_hops"),
            names::GO | names::AGENT_SEND => (matches(&tier.go), "go"),
            names::MAIL => (matches(&tier.mail), "mail"),
            names::CONNECT => {
                let named = term.first.as_ref().and_then(|one| one.parse::<Port>().ok());
                (
                    tier.all_ports()
                        .iter()
                        .any(|port| named.as_ref().is_none_or(|one| port.covers(one))),
                    "ports",
                )
            }
            names::ATTACH => (has(tier.attach.keys().cloned().collect()), "attach"),
            name if !names::is_built_in(name) => (tier.services.contains(&term.name), "services"),
            _ => {
                let denies = |(call, filter): (Call, _)| call.is_denied_by(filter);
                (!call(term).zip(self.filter.as_ref()).is_some_and(denies), "seccomp")
            }
        };
        (!is_possible).then(|| format!("the tier's `{key}` allows no {term}"))
    }

    fn most(&self, variable: &str) -> Option<f64> {
        let tier = self.tier;
        Some(match StandardVariable::named(variable)? {
            StandardVariable::CpuTime => tier.cpu_time().0.as_secs_f64().ceil(),
            StandardVariable::WallTime => tier.wall_time().0.as_secs_f64().ceil(),
            StandardVariable::Memory => tier.memory().0 as f64,
            StandardVariable::Storage | StandardVariable::BytesFree => tier.storage().0 as f64,
            StandardVariable::Hops => tier.max_hops().into(),
            _ => return None,
        })
    }
}
