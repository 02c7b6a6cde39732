//! A journey as one web page.

use std::fmt::Write;

use anyhow::Result;
use dago::cli::show::{self, TRAIL_HEADING};
use dago::cli::table::brief;
use dago_common::units::Time;
use dago_host::journey::protocol::Status;

use crate::html::{self, cells, escape};

const TICKS: u32 = 4;

pub fn page(status: &Status) -> Result<String> {
    let (name, id) = (escape(&status.name), status.id.as_ref().map_or("", |id| id.as_str()));
    let (state, host) = (escape(&show::state(status)), escape(&status.host));
    let mut page = html::head(include_str!("timeline.css"));
    page += &format!("<title>{name}: journey {id}</title>\n<h1>{name}</h1>\n");
    writeln!(
        page,
        "<p>Journey <code>{id}</code>, sent {}: <b>{state}</b> on {host}.</p>",
        status.sent
    )?;
    if let Some(detail) = &status.detail {
        writeln!(page, "<p class=\"detail\">{}</p>", escape(detail))?;
    }
    draw_lanes(&mut page, status)?;
    writeln!(page, "<div class=\"scroll\"><table>\n<tr>{}</tr>", cells("th", TRAIL_HEADING))?;
    for row in show::trail_rows(&status.trail) {
        writeln!(page, "<tr>{}</tr>", cells("td", &row))?;
    }
    Ok(page + "</table></div>\n<p class=\"small\">Each time is by its own host's clock.</p>\n")
}

/// A lane for each host, with a bar for each stretch of the journey.
fn draw_lanes(page: &mut String, status: &Status) -> Result<()> {
    let times = || status.trail.iter().flat_map(|stop| [stop.arrived, stop.ended]);
    let Some((first, last)) = times().min().zip(times().max()) else { return Ok(()) };
    let whole = last.since(first).max(std::time::Duration::from_millis(1));
    let bar = |class: &str, from: Time, to: Time, title: &str| {
        let [left, width] =
            [from.since(first), to.since(from)].map(|part| 100.0 * part.div_duration_f64(whole));
        let title = format!("{title}, {}", brief(to.since(from)));
        format!(
            "<i class=\"{class}\" style=\"left:{left:.3}%;width:{width:.3}%\" title=\"{title}\"></i>"
        )
    };
    let mut lanes: Vec<(&str, String)> = Vec::new();
    for (hop, stop) in status.trail.iter().enumerate() {
        let host = stop.report.host.as_str();
        let lane = lanes.iter().position(|(name, _)| *name == host).unwrap_or_else(|| {
            lanes.push((host, String::new()));
            lanes.len() - 1
        });
        let bars = &mut lanes[lane].1;
        if let Some(before) = hop.checked_sub(1).map(|earlier| &status.trail[earlier]) {
            *bars += &bar(
                "hop",
                before.ended,
                stop.arrived,
                &format!("hop {hop}, from {}", escape(&before.report.host)),
            );
        }
        *bars += &bar("queued", stop.arrived, stop.started, "queued");
        let class = if stop.report.exit_status == 0 { "ran" } else { "failed" };
        *bars += &bar(
            class,
            stop.started,
            stop.ended,
            &format!("visit {hop}: {}", escape(&stop.report.outcome())),
        );
    }
    page.push_str("<div class=\"lanes\">\n");
    for (host, bars) in lanes {
        writeln!(page, "<b>{}</b><div class=\"lane\">{bars}</div>", escape(host))?;
    }
    let ticks: String =
        (0..=TICKS).map(|tick| format!("<span>{}</span>", brief(whole * tick / TICKS))).collect();
    writeln!(
        page,
        "<b></b><div class=\"axis small\">{ticks}</div>\n</div>\n<p class=\"key small\">"
    )?;
    for (class, meaning) in
        [("hop", "on the way"), ("queued", "queued"), ("ran", "ran"), ("failed", "failed")]
    {
        writeln!(page, "<i class=\"{class}\"></i>{meaning}")?;
    }
    Ok(writeln!(page, "</p>")?)
}
