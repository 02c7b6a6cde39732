//! `dago policy check` and `dago policy simulate`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use dago::cli::table::{row, table};
use dago::cli::{json, options, print};
use dago_common::text::{printable, say};
use dago_common::units::Span;
use dago_rules::mechanisms::{
    Analysis, Dead, Event, Finding, Limits, Rules, State, Step, Stop, Unlimited, Verdict, World,
    names,
};
use dago_rules::{Config, Tier};
use serde::Serialize;

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Verb {
    /// Find where mechanisms interfere with each other, with the shortest trace to each place
    Check(Source),
    /// Play an agent's events through the mechanisms
    Simulate {
        #[command(flatten)]
        source: Source,
        /// As in read, attach:records or 'buy 3 apples'; +10s lets time pass
        #[arg(value_name = "EVENT", required = true)]
        events: Vec<String>,
        /// The value of a variable that a `when` reads
        #[arg(long = "var", value_name = "NAME=VALUE", value_parser = options::assignment)]
        variables: Vec<(String, String)>,
    },
}

#[derive(clap::Args)]
pub struct Source {
    /// A host.toml, or a file with only [[mechanism]] tables
    file: PathBuf,
    /// Only this tier
    #[arg(long, value_name = "NAME")]
    tier: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

struct Policy<'a> {
    /// `None` if no tier lists a mechanism: then all of them are one policy.
    tier: Option<&'a str>,
    rules: Rules,
    limits: Box<dyn Limits + 'a>,
}

impl Source {
    fn policies<'a>(&self, config: &'a Config) -> Result<Vec<Policy<'a>>> {
        self.tier.iter().try_for_each(|name| config.tier(name).map(drop))?;
        let mut policies = Vec::new();
        for (name, tier) in config.tiers() {
            if self.tier.as_ref().map_or(!tier.mechanisms.is_empty(), |chosen| chosen == name) {
                let rules = config.rules(tier).with_context(|| format!("[tier.{name}]"))?;
                policies.push(Policy {
                    tier: Some(name),
                    rules,
                    limits: Box::new(config.limits(tier, dago_jail::filter_of)?),
                });
            }
        }
        if policies.is_empty() {
            let is_hosts = config.tiers().any(|(_, tier)| *tier != Tier::default());
            if config.mechanism.is_empty() {
                say(format_args!("{} has no mechanism", self.file.display()));
            } else if is_hosts {
                say("no tier lists these mechanisms, and a host would refuse that; add them to a \
                     tier's `mechanisms`");
            }
            let all: Vec<String> = config.mechanism.iter().map(|one| one.name.clone()).collect();
            policies.push(Policy {
                tier: None,
                rules: config.compile(&all)?,
                limits: Box::new(Unlimited),
            });
        } else {
            config.check_listed()?;
        }
        Ok(policies)
    }
}

pub fn main(verb: Verb) -> Result<u8> {
    let (Verb::Check(source) | Verb::Simulate { source, .. }) = &verb;
    ensure!(!source.file.is_dir(), "{} is a folder; name the file in it", source.file.display());
    let config = dago_host::read_config(&source.file)?;
    ensure!(config.exists, "there is no file {}", source.file.display());
    let policies = source.policies(&config).with_context(|| source.file.display().to_string())?;
    match &verb {
        Verb::Check(_) => check(&policies, source.json),
        Verb::Simulate { events, variables, .. } => {
            ensure!(policies.len() == 1, "several tiers have mechanisms; choose one with --tier");
            simulate(&policies[0], events, variables, source.json)
        }
    }
}

#[derive(Serialize)]
struct InTier<'a, T> {
    #[serde(flatten)]
    item: T,
    tier: Option<&'a str>,
}

#[derive(Default, Serialize)]
struct Checked<'a> {
    findings: Vec<InTier<'a, Finding>>,
    ruled_out: Vec<InTier<'a, Finding>>,
    resolved: Vec<InTier<'a, Finding>>,
    dead: Vec<InTier<'a, Dead>>,
}

fn check(policies: &[Policy], as_json: bool) -> Result<u8> {
    let mut all = Checked::default();
    for &Policy { tier, ref rules, ref limits } in policies {
        let Analysis { findings, ruled_out, resolved } = rules.analyse(&**limits);
        let place = |item| InTier { item, tier };
        all.findings.extend(findings.into_iter().map(place));
        all.ruled_out.extend(ruled_out.into_iter().map(place));
        all.resolved.extend(resolved.into_iter().map(place));
        all.dead.extend(rules.dead(&**limits).into_iter().map(|item| InTier { item, tier }));
    }
    let errors = all.findings.iter().filter(|one| one.item.is_error()).count();
    print(if as_json { json(&all)? } else { in_words(&all, errors) })?;
    Ok(u8::from(errors > 0))
}

fn in_words(all: &Checked, errors: usize) -> String {
    let place =
        |tier: &Option<&str>| tier.map(|tier| format!(" [tier.{tier}]")).unwrap_or_default();
    let mut lines = Vec::new();
    for InTier { item, tier } in &all.findings {
        let level = if item.is_error() { "error" } else { "warning" };
        lines.push(format!("{level}: {item}{}", place(tier)));
        lines.push(match (&item.witness, item.possible) {
            (Some(trace), false) => format!("  trace: {}", trace.join(" ")),
            (Some(trace), true) => format!("  possible, as `when` decides: {}", trace.join(" ")),
            (None, _) => "  possible: the search met its bound".to_owned(),
        });
        lines.push(format!("  to resolve: {}", item.remedy()));
    }
    for InTier { item: Dead { mechanism, why }, tier } in &all.dead {
        lines.push(format!("warning: dead: {mechanism} never acts: {why}{}", place(tier)));
    }
    for (label, list) in [("can't occur", &all.ruled_out), ("resolved", &all.resolved)] {
        lines.extend(list.iter().map(|one| format!("{label}: {}{}", one.item, place(&one.tier))));
    }
    let warnings = all.findings.len() - errors + all.dead.len();
    lines.push(format!("errors: {errors}, warnings: {warnings}"));
    lines.iter().map(|line| printable(line) + "\n").collect()
}

/// A world in which every action works.
struct Stage<'a> {
    rules: &'a Rules,
    now: u64,
    variables: BTreeMap<String, Option<String>>,
    steps: Vec<String>,
}

impl World for Stage<'_> {
    fn now(&self) -> u64 {
        self.now
    }

    fn variable(&mut self, name: &str) -> Option<String> {
        let unset = || {
            say(format_args!(
                "{name} has no value, so a `when` that hangs on it holds; set it with --var"
            ));
            None
        };
        self.variables.entry(name.to_owned()).or_insert_with(unset).clone()
    }

    fn perform(&mut self, _: usize, event: &Event, _: bool, _: &mut State) -> Result<()> {
        self.steps.push(format!("{event} runs"));
        Ok(())
    }

    fn note(&mut self, step: Step) {
        let (by, verb, event) = match step {
            Step::Invoked { by, event } => (by, "invokes", event),
            Step::Stopped { by, event, how: Stop::Return, .. } => (by, "stops", event),
            Step::Stopped { by, event, how: Stop::Dispatch, .. } => (by, "replaces", event),
            Step::Stopped { by, event, how: Stop::Halt, .. } => (by, "halts at", event),
            Step::Stopped { by, event, how: Stop::Loop, .. } => (by, "would loop at", event),
        };
        self.steps.push(format!("{} {verb} {event}", self.rules.name(by)));
    }
}

fn simulate(
    policy: &Policy,
    events: &[String],
    variables: &[(String, String)],
    as_json: bool,
) -> Result<u8> {
    #[derive(Serialize)]
    struct Played<'a> {
        event: &'a str,
        verdict: &'a str,
        by: Option<&'a str>,
        steps: Vec<String>,
    }
    let rules = &policy.rules;
    let variables =
        variables.iter().map(|(name, value)| (name.clone(), Some(value.clone()))).collect();
    let mut stage = Stage { rules, now: 0, variables, steps: Vec::new() };
    let (mut state, mut played) = (State::new(rules), Vec::new());
    for text in events {
        if let Some(time) = text.strip_prefix('+') {
            stage.now += time.parse::<Span>()?.0.as_millis() as u64;
            continue;
        }
        let event: Event = text.parse()?;
        ensure!(
            !names::ACTIONS.contains(&&*event.name),
            "only a mechanism can cause {}",
            event.name
        );
        if !rules.sees(&event) && !as_json {
            stage.steps.push("no mechanism watches it".to_owned());
        }
        let (verdict, by) = match rules.judge(&mut state, &event, &mut stage) {
            Verdict::Proceed => ("continue", None),
            Verdict::Denied { by } | Verdict::Failed { by, .. } => ("return", Some(by)),
            Verdict::Replaced { by } => ("dispatch", Some(by)),
            Verdict::Halt { by } | Verdict::Loop { by } => ("halt", Some(by)),
        };
        let (by, steps) = (by.map(|by| rules.name(by)), std::mem::take(&mut stage.steps));
        played.push(Played { event: text, verdict, by, steps });
        if verdict == "halt" {
            break;
        }
    }
    let cells = |one: &Played| row([&one.event, &one.verdict, &one.steps.join("; ")]);
    print(if as_json { json(&played)? } else { table(played.iter().map(cells)) })?;
    Ok(0)
}
