//! `dago host check`: whether the settings make sense, and the peers take this host's agents.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use dago_agent::Key;
use dago_host::admission::Admission;
use dago_host::journey::protocol;
use dago_host::{Home, Host};
use dago_jail::Machine;
use dago_jail::diagnosis::Cause;
use dago_rules::Terms;
use dago_transport::Destination;
use rustix::fs::Access;
use serde_json::Value;

use super::findings::Findings;
use crate::cli::fanout::in_parallel;
use crate::cli::options::Format;

/// How many peers are asked at once.
const AT_ONCE: usize = 8;
/// As deep as ssh lets `Include` go.
const MAX_DEPTH: u32 = 16;

#[derive(clap::Args)]
pub struct Arguments {
    /// Ask only these [default: each that a tier's `go` allows, and it or ssh_config names]
    #[arg(value_name = "PEER")]
    peers: Vec<Destination>,

    #[command(flatten)]
    format: Format,
}

pub fn main(Arguments { peers, format }: Arguments, home: Home) -> Result<u8> {
    let mut findings = Findings::default();
    match load(&home, &mut findings) {
        Some(host) if host.config.exists => {
            let plans = settings(&host, &mut findings);
            let peers = if peers.is_empty() { known_peers(&host, &plans) } else { peers };
            let client = home.client();
            let answers = in_parallel(&peers, AT_ONCE, |peer| protocol::ask_info(&client, peer));
            for (peer, answer) in peers.iter().zip(answers) {
                judge(&host, &plans, peer, answer, &mut findings);
            }
        }
        Some(_) => {
            let what = format!("there is no {}", home.host_toml().display());
            let fix = "run `dago host init`, or pass --home";
            findings.on("config").fail(Cause::Unclassified.told(what, fix));
        }
        None => {}
    }
    findings.show(format.json)
}

/// `None` if `host.toml` is wrong.
pub fn load(home: &Home, findings: &mut Findings) -> Option<Host> {
    let host = Host::load(home.clone()).map_err(|why| findings.on("config").fail(why)).ok()?;
    if host.config.exists {
        findings.on("config").pass(format!("{} is valid", home.host_toml().display()));
    }
    if let Some(drain) = super::drain::notice(home) {
        findings.on("admissions").warn(Cause::Draining.told(drain, "run `dago host undrain`"));
    }
    Some(host)
}

/// Looks for all that `host.toml` names. Returns the plans of the tiers that are sound.
fn settings(host: &Host, findings: &mut Findings) -> Vec<Terms> {
    let config = &host.config;
    if let Some(Err(why)) = config.uids.map(Machine::check_uids) {
        findings.on("config").fail(why);
    }
    let mut plans = Vec::new();
    for (name, tier) in config.tiers() {
        let plan = Admission::of_tier(host, tier);
        findings.on("tier").of(name).judge(plan.map(|plan| {
            plans.push(plan.terms);
            "its limits, shares, image and rules are sound"
        }));
    }
    for (name, service) in &config.service {
        let program = Path::new(&service.command[0]);
        findings.on("service").of(name).judge(runnable(program, "mend its `command`"));
    }
    if plans.iter().any(Terms::may_mail) {
        let fix = "install a mail system, or set `sendmail`";
        findings.on("mail").judge(runnable(&config.sendmail, fix));
    }
    plans
}

fn runnable(program: &Path, fix: &str) -> Result<String> {
    let shown = program.display();
    // A bare name is looked for on the PATH that sshd gives, which we can't know.
    ensure!(
        !program.is_absolute()
            || program.is_file() && rustix::fs::access(program, Access::EXEC_OK).is_ok(),
        "{shown} is not a program that the account may run; {fix}"
    );
    Ok(format!("runs {shown}"))
}

fn known_peers(host: &Host, plans: &[Terms]) -> Vec<Destination> {
    let mut names = BTreeSet::new();
    let own =
        dago_common::lookup::account().map(|account| account.dir.join(".ssh")).unwrap_or_default();
    let config = Some(host.home.ssh_config()).filter(|file| file.exists());
    add_hosts(&config.unwrap_or(own.join("config")), &own, MAX_DEPTH, &mut names);
    names.retain(|name| plans.iter().any(|plan| plan.check_go(name).is_ok()));
    names.extend(host.config.tiers().flat_map(|(_, tier)| tier.go.clone()));
    // A pattern is no destination.
    let peers: BTreeSet<_> = names.iter().filter_map(|name| name.parse().ok()).collect();
    peers.into_iter().collect()
}

/// Adds the names on the `Host` lines of an ssh_config. `own` is `~/.ssh`.
fn add_hosts(file: &Path, own: &Path, depth: u32, names: &mut BTreeSet<String>) {
    for line in fs::read_to_string(file).unwrap_or_default().lines() {
        let Some((keyword, rest)) = line.trim().split_once([' ', '\t', '=']) else { continue };
        let words = shlex::split(rest.trim_start_matches([' ', '\t', '='])).unwrap_or_default();
        if keyword.eq_ignore_ascii_case("Host") {
            names.extend(words);
        } else if keyword.eq_ignore_ascii_case("Include") && depth > 0 {
            for word in words {
                let pattern = own.join(
                    word.strip_prefix("~/").map_or(word.clone(), |rest| format!("../{rest}")),
                );
                let files = glob::glob(&pattern.to_string_lossy()).into_iter().flatten().flatten();
                files
                    .filter(|other| other != file)
                    .for_each(|other| add_hosts(&other, own, depth - 1, names));
            }
        }
    }
}

fn judge(
    host: &Host,
    plans: &[Terms],
    peer: &Destination,
    answer: Result<Value>,
    findings: &mut Findings,
) {
    let check = findings.on("peer").of(peer);
    let info = match answer {
        Ok(info) => info,
        Err(why) => return check.fail(Cause::Unclassified.told(format!("{why:#}"), remedy(&why))),
    };
    let text = |value: &Value| format!("{:.200}", value.as_str().unwrap_or_default());
    let name = text(&info["name"]);
    let key = info["key"].as_str().context("no key").and_then(str::parse::<Key>);
    let is_listed = key.is_ok_and(|key| host.config.party(key).is_some());
    if info["you"]["peer"] == false {
        let what = format!("{name} lets this host log in, but not hand over agents");
        check.fail(Cause::Unclassified.told(what, LINK));
    } else if !plans.iter().any(|plan| plan.check_go(&peer.to_string()).is_ok()) {
        let fix = "add it to a tier's `go`";
        check.warn(Cause::Unclassified.told("it answers, but no tier may go there", fix));
    } else if info["draining"].is_object() {
        let what = format!("{name} is drained, and takes no agents now");
        check.warn(Cause::Draining.told(what, "run `dago host undrain` there"));
    } else if host.config.keys.get(&name).is_some_and(|party| party.peer) && !is_listed {
        let what = format!("{name} signs trails with a key that [keys.{name}] does not list");
        check.warn(Cause::Unclassified.told(what, "add what `dago host key` prints there"));
    } else {
        check.pass(format!("{name} has DAGO {}, and takes our agents", text(&info["version"])));
    }
}

const LINK: &str = "introduce the two with `dago host link`, on both";

fn remedy(why: &anyhow::Error) -> &'static str {
    let words = why.to_string();
    let said = |signs: &[&str]| signs.iter().any(|sign| words.contains(sign));
    match () {
        () if said(&["Host key verification failed", "Permission denied"]) => LINK,
        () if said(&["Could not resolve"]) => "mend its name in `go`, or run `dago host link`",
        () => "run `dago doctor` there",
    }
}
