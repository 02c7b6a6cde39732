//! Asks each peer whether it takes this host's agents.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use dago_agent::Key;
use dago_common::parallel;
use dago_jail::diagnosis::Cause;
use dago_rules::Terms;
use dago_transport::Destination;
use serde_json::Value;

use super::findings::Findings;
use crate::Host;
use crate::journey::protocol;

/// How many peers are asked at once.
const AT_ONCE: usize = 8;
/// As deep as ssh lets `Include` go.
const MAX_DEPTH: u32 = 16;

pub fn examine(host: &Host, plans: &[Terms], peers: Vec<Destination>, findings: &mut Findings) {
    let peers = if peers.is_empty() { known_peers(host, plans) } else { peers };
    let client = host.home.client();
    let answers = parallel::map(&peers, AT_ONCE, |peer| protocol::ask_info(&client, peer));
    for (peer, answer) in peers.iter().zip(answers) {
        judge(host, plans, peer, answer, findings);
    }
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
