//! How journeys are shown. `dago` and stock ssh get the same.

use std::time::Duration;

use anyhow::{Result, bail};
use dago_agent::{Reason, TrailEntry};
use dago_client::Finished;
use dago_common::text::{printable, say};
use dago_common::units::Size;
use dago_host::journey::protocol::{Phase, Status};

use super::table::{brief, row, table};
use super::{json, print};

pub fn state(status: &Status) -> String {
    match &status.report {
        Some(report) => report.outcome(),
        None => format!("{:?}", status.state).to_lowercase(),
    }
}

pub fn listing(journeys: &[Status], more: usize, as_json: bool) -> Result<u8> {
    let rows = journeys.iter().map(|one| {
        let id = one.id.as_ref().map_or("-", |id| id.as_str());
        let (sent, detail) =
            (brief(one.sent.age()) + " ago", one.detail.as_deref().unwrap_or_default());
        row([&id, &one.name, &state(one), &one.host, &one.hop, &sent, &detail])
    });
    let heading = row([&"ID", &"NAME", &"STATE", &"HOST", &"HOP", &"SENT", &"DETAIL"]);
    print(if as_json { json(&journeys)? } else { table(std::iter::once(heading).chain(rows)) })?;
    if more > 0 {
        say(format_args!("{more} older journeys are left out; --all lists them"));
    }
    Ok(0)
}

pub fn status(status: &Status, as_json: bool) -> Result<u8> {
    let mut rows: Vec<_> = status.id.iter().map(|id| row([&"id", id])).collect();
    rows.extend([
        row([&"name", &status.name]),
        row([
            &"state",
            &if status.report.is_some() {
                format!("ended: {}", state(status))
            } else {
                state(status)
            },
        ]),
        row([&"host", &status.host]),
        row([&"hop", &status.hop]),
        row([&"sent", &status.sent]),
    ]);
    let own = status.trail.iter().rposition(|stop| stop.birth.is_some()).map_or(0, |born| born + 1);
    let children = status.trail[own..].iter().flat_map(|stop| &stop.children);
    rows.extend(children.map(|child| row([&"child", child])));
    rows.extend(status.detail.iter().map(|detail| row([&"detail", detail])));
    print(if as_json { json(status)? } else { table(rows) })?;
    Ok(0)
}

pub fn info(info: &serde_json::Value, as_json: bool) -> Result<u8> {
    let as_toml = || -> Result<String> {
        Ok(toml::to_string(info)?.lines().map(|line| printable(line) + "\n").collect())
    };
    print(if as_json { json(info)? } else { as_toml()? })?;
    Ok(0)
}

/// What came of a `kill`.
pub fn killed(status: &Status) -> Result<String> {
    let (host, detail) = (&status.host, status.detail.as_deref().unwrap_or_default());
    Ok(match (&status.report, status.state) {
        (Some(report), _) if report.reason == Reason::Killed => {
            format!("killed on {host}")
        }
        (Some(report), _) => {
            format!("it had ended already, on {host}: {}", report.outcome())
        }
        (None, Phase::Unreachable) => {
            bail!("it is marked as killed as far as {host}, but has gone on: {detail}; try again")
        }
        (None, Phase::Held) => {
            format!(
                "it runs no more, and is held on {host} until the steward releases or rejects it"
            )
        }
        (None, _) => {
            format!("it is marked as killed on {host}, and ends as soon as it can. {detail}")
        }
    })
}

pub const UNCHECKED: &str = "the trail's signatures were not checked";

/// Says why a journey failed, and gives its exit status.
pub fn ending(finished: &Finished, quiet: bool) -> u8 {
    let report = &finished.report;
    if let Some(message) = report.message_to_show(quiet) {
        say(format_args!("{}: {message}", report.host));
    }
    report.exit_status
}

pub const TRAIL_HEADING: [&str; 9] =
    ["HOP", "HOST", "ARRIVED", "QUEUED", "RAN", "CPU", "MEMORY", "OUTCOME", "HOP TOOK"];

pub fn trail_rows(trail: &[TrailEntry]) -> impl Iterator<Item = Vec<String>> {
    trail.iter().enumerate().map(|(hop, stop)| {
        let report = &stop.report;
        let seconds = |seconds| brief(Duration::try_from_secs_f64(seconds).unwrap_or_default());
        let mut outcome = stop.to.as_ref().map_or(report.outcome(), |to| format!("go {to}"));
        if stop.birth.is_some() {
            outcome = outcome.replacen("go", "agent_send", 1);
        }
        if stop.attempt > 1 {
            outcome += &format!(" (attempt {})", stop.attempt);
        }
        let travel = trail.get(hop + 1).map(|next| brief(next.arrived.since(stop.ended)));
        row([
            &hop,
            &report.host,
            &stop.arrived,
            &brief(stop.started.since(stop.arrived)),
            &seconds(report.wall_seconds),
            &seconds(report.cpu_seconds),
            &Size(report.peak_memory_bytes).rounded(),
            &outcome,
            &travel.unwrap_or_default(),
        ])
    })
}

pub fn trail(status: &Status, as_json: bool) -> Result<u8> {
    let rows =
        std::iter::once(TRAIL_HEADING.map(String::from).to_vec()).chain(trail_rows(&status.trail));
    print(if as_json { json(&status.trail)? } else { table(rows) })?;
    if status.state != Phase::Ended {
        say(format_args!("it is now {} on {}", state(status), status.host));
    }
    Ok(0)
}
