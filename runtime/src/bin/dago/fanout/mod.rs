//! What `dago send --each` prints, and the lists that it keeps in the folder of `--out`.

mod groups;
mod host;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use dago::cli::table::{brief, row, table};
use dago::cli::{json, print, show};
use dago_agent::Id;
use dago_client::Packed;
use dago_client::fanout::{FanOut, HostOutcome};
use dago_client::inventory::Target;
use dago_client::verify::TrailCheck;
use dago_common::disk::ignore_absence;
use dago_common::grants::Protection;
use dago_common::text::say;
use dago_sys::signals;

use self::host::{Answer, HostPrinter};
use crate::send::{Arguments, hint_at_home};

#[derive(serde::Serialize)]
struct Line {
    #[serde(flatten)]
    outcome: HostOutcome,
    #[serde(flatten)]
    answer: Answer,
}

pub fn send(packed: &Packed, hosts: &[Target], arguments: &Arguments) -> Result<u8> {
    if hosts.is_empty() {
        say("there is no host to send to, so nothing to do");
        return Ok(print(if arguments.json { "[]\n" } else { "" }).map(|()| 0)?);
    }
    let fan_out =
        FanOut { jobs: arguments.jobs.into(), detach: arguments.detach, remove: arguments.rm };
    let lines = fan_out.send(packed, hosts, |host| HostPrinter::new(&host.name, arguments));
    let lines = Vec::from_iter(lines.into_iter().map(|(outcome, answer)| Line { outcome, answer }));
    let outcomes = Vec::from_iter(lines.iter().map(|line| &line.outcome));
    let out = arguments.work.results.out.as_deref();
    out.map(|folder| write_lists(folder, hosts, &outcomes, arguments.overwrite)).transpose()?;
    print(match (arguments.json, arguments.group) {
        (true, _) => json(&lines)?,
        (_, true) => groups::show(&lines),
        _ => rows(&outcomes),
    })?;
    if !arguments.work.quiet {
        say_what_is_common(&outcomes, arguments);
    }
    if out.is_none() && lines.iter().any(|line| line.answer.truncated) {
        say("some answers are too long to be shown whole; --out keeps all of each");
    }
    if let Some(signal) = signals::interrupt() {
        if !arguments.bootstrap {
            say(
                "the journeys that have an ID go on; `dago wait ID` comes back to one, and `dago kill ID` ends it",
            );
        }
        return Ok(128 + signal as u8);
    }
    Ok(u8::from(summarise(&outcomes, out).inspect(|words| say(words)).is_some()))
}

fn rows(outcomes: &[&HostOutcome]) -> String {
    let rows = outcomes.iter().map(|line| {
        let (id, time) = (
            line.id.as_ref().map_or("-", Id::as_str),
            brief(Duration::from_secs_f64(line.seconds)),
        );
        row([&line.host, &line.outcome, &time, &id, &line.detail.as_deref().unwrap_or_default()])
    });
    table(std::iter::once(row([&"HOST", &"OUTCOME", &"TIME", &"ID", &"DETAIL"])).chain(rows))
}

/// What an earlier run into the folder has listed stays, unless this one knows better or `overwrites`.
fn write_lists(
    folder: &Path,
    hosts: &[Target],
    outcomes: &[&HostOutcome],
    overwrites: bool,
) -> Result<()> {
    let names = BTreeSet::from_iter(hosts.iter().map(|host| host.name.as_str()));
    let extend = |list: &str, new: String| {
        let old = if overwrites {
            String::new()
        } else {
            fs::read_to_string(folder.join(list)).or_else(ignore_absence)?
        };
        let kept = old.lines().filter(|line| {
            line.split_whitespace().next().is_some_and(|name| !names.contains(name))
        });
        fs::write(folder.join(list), String::from_iter(kept.flat_map(|line| [line, "\n"])) + &new)
    };
    let again = hosts.iter().zip(outcomes).filter(|(_, one)| one.could_not_run());
    extend("failed.txt", again.map(|(host, _)| host.line()).collect())?;
    let unfinished = outcomes.iter().filter(|one| one.is_unfinished()).flat_map(|one| &one.id);
    Ok(extend("unfinished.txt", unfinished.map(|id| format!("{id}\n")).collect())?)
}

/// What would be said of each host, once for all that it holds for.
fn say_what_is_common(outcomes: &[&HostOutcome], arguments: &Arguments) {
    let mut counts = BTreeMap::<String, usize>::new();
    for one in outcomes {
        // A host's owner has waived what that lacks.
        let missing =
            one.report.iter().filter(|_| arguments.bootstrap).flat_map(|report| &report.missing);
        let unchecked = match &one.trail {
            Some(TrailCheck::Unverified(why)) => Some(format!("{}: {why}", show::UNCHECKED)),
            _ => None,
        };
        for words in missing.filter_map(|&lack| Protection::warning(&[lack])).chain(unchecked) {
            *counts.entry(words).or_default() += 1;
        }
    }
    counts.iter().for_each(|(words, count)| {
        say(format_args!("on {count} of {} hosts, {words}", outcomes.len()))
    });
    arguments.work.note_if_jail_was_asked(outcomes.iter().any(|one| one.ran));
    let refusals = outcomes.iter().filter(|one| !one.ran).flat_map(|one| one.detail.as_deref());
    hint_at_home(&arguments.work, &String::from_iter(refusals));
}

/// `None` if all went well.
fn summarise(outcomes: &[&HostOutcome], out: Option<&Path>) -> Option<String> {
    let count =
        |counts: fn(&HostOutcome) -> bool| outcomes.iter().filter(|one| counts(one)).count();
    let (failed, not_run) = (count(|one| !one.ok), count(HostOutcome::could_not_run));
    let kinds = [
        (not_run, "could not run it"),
        (count(|one| !one.ok && one.ran), "ran it, and it did not exit with 0"),
        (count(HostOutcome::is_unfinished), "may still be running it"),
    ];
    let kinds = kinds
        .iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, words)| format!("{count} {words}"));
    let advice = out.filter(|_| not_run > 0).map(|folder| {
        format!(
            ". --each {} tries again where it could not run",
            folder.join("failed.txt").display()
        )
    });
    (failed > 0).then(|| {
        format!(
            "{failed} of {} hosts failed: {}{}",
            outcomes.len(),
            Vec::from_iter(kinds).join("; "),
            advice.unwrap_or_default()
        )
    })
}
