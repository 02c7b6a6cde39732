//! `dago ps`: the agents that are on this host now.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use anyhow::Result;
use dago_agent::Id;
use dago_common::text::{printable, say};
use dago_common::units::{Size, Time};
use dago_host::spool::{Label, Record, Stage, State};
use dago_host::{Home, Host, admission};
use dago_jail::live::{self, Live, Snapshot};
use dago_rules::Tier;
use serde::Serialize;

use super::drain;
use crate::cli::options::Format;
use crate::cli::table::{brief, row, table};
use crate::cli::{json, print};

const INTERVAL: Duration = Duration::from_secs(1);
/// The time over which the first share of the CPU is taken.
const FIRST_INTERVAL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Arguments {
    /// Show it anew each second, until Ctrl-C
    #[arg(long, short)]
    watch: bool,

    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Agent {
    id: Id,
    name: String,
    state: &'static str,
    hop: u32,
    /// The key that delivered it, and its name in `host.toml`.
    key: Option<String>,
    sender: Option<String>,
    tier: Option<String>,
    /// When it came to its state.
    since: Time,
    uid: Option<u32>,
    /// How many cores it has kept busy since the last look.
    cpu: Option<f64>,
    cpu_seconds: Option<f64>,
    memory_bytes: Option<u64>,
    memory_limit_bytes: Option<u64>,
    pids: Option<u64>,
    detail: Option<String>,
}

/// The unfinished visits at one moment.
struct Look {
    at: Instant,
    tickets: Vec<(Label, bool)>,
    /// By the ticket's stamp.
    jails: BTreeMap<u64, Live>,
}

pub fn main(Arguments { watch, format }: Arguments, home: Home) -> Result<u8> {
    super::require_host(&home)?;
    let host = Host::open(home)?;
    let mut earlier = Look::take(&host)?;
    let mut pause = if earlier.jails.is_empty() { Duration::ZERO } else { FIRST_INTERVAL };
    loop {
        std::thread::sleep(pause);
        let look = Look::take(&host)?;
        let (agents, notice) = (look.agents(&host, &earlier), drain::notice(&host.home));
        match (format.json, watch) {
            (true, false) => print(json(&agents)?)?,
            // JSON has no line ends but those of its layout.
            (true, true) => {
                print(json(&agents)?.lines().map(str::trim).collect::<String>() + "\n")?
            }
            (false, false) => print(listing(&agents))?,
            (false, true) => print(frame(&host, &agents, notice.as_deref()))?,
        }
        if !watch {
            notice.iter().for_each(say);
            return Ok(0);
        }
        (earlier, pause) = (look, INTERVAL);
    }
}

impl Look {
    fn take(host: &Host) -> Result<Self> {
        let (tickets, mut jails) = (super::tickets(host)?, BTreeMap::new());
        if tickets.iter().any(|(label, _)| label.stage == Stage::Running) {
            let snapshot = Snapshot::take();
            let jailed = live::pids().filter_map(|pid| Some((pid, snapshot.jail_of(pid)?)));
            jails.extend(jailed.filter_map(|(pid, jail)| Some((ticket_of(pid)?.stamp, jail))));
        }
        Ok(Self { at: Instant::now(), tickets, jails })
    }

    fn agents(&self, host: &Host, earlier: &Self) -> Vec<Agent> {
        let agent = |(label, is_held): &(Label, bool)| {
            // A record that can't be read is for `dago host recover` to report.
            let record = host.spool.journey(&label.id).load(label.hop).ok()??;
            let mut agent = Agent::of(host, label, *is_held, &record)?;
            if let Some(now) = self.jails.get(&label.stamp) {
                let busy = |before: &Live| {
                    let cores =
                        now.cpu.saturating_sub(before.cpu).div_duration_f64(self.at - earlier.at);
                    (cores * 100.0).round() / 100.0
                };
                agent.cpu = earlier.jails.get(&label.stamp).map(busy);
                (agent.uid, agent.pids) = (Some(now.uid), Some(now.pids));
                (agent.cpu_seconds, agent.memory_bytes) =
                    (Some(now.cpu.as_secs_f64()), Some(now.memory));
            }
            Some(agent)
        };
        let mut agents: Vec<_> = self.tickets.iter().filter_map(agent).collect();
        agents.sort_by_key(|one| (one.state != "running", one.state == "queued"));
        agents
    }
}

/// A worker keeps its visit's ticket open.
fn ticket_of(pid: u32) -> Option<Label> {
    let mut files = std::fs::read_dir(format!("/proc/{pid}/fd")).ok()?.flatten();
    files.find_map(|file| file.path().read_link().ok()?.file_name()?.to_str()?.parse().ok())
}

impl Agent {
    /// `None` if the visit is as good as over, or was never accepted.
    fn of(host: &Host, label: &Label, is_held: bool, record: &Record) -> Option<Self> {
        let left = record.trail_entry().map_or(record.started, |stop| stop.ended);
        let (state, since, detail) = match &record.state {
            _ if record.ticket != label.stamp => return None,
            State::Moved(_) | State::Held { .. } | State::Ended { mail_due: None, .. } => {
                return None;
            }
            _ if label.stage == Stage::Queued => ("queued", record.arrived, None),
            _ if !is_held => (
                "stalled",
                left,
                Some("its process has died; `dago host recover` or `serve` resumes it".into()),
            ),
            State::Queued | State::Running => ("running", record.started, None),
            State::Parked { to, why, .. } => ("parked", left, Some(format!("for {to}: {why}"))),
            State::Departing { to, since, .. } => ("departing", *since, Some(format!("to {to}"))),
            State::Ended { mail_due: Some(to), .. } => ("mailing", left, Some(format!("to {to}"))),
        };
        let (config, envelope) = (&host.config, &record.envelope);
        let trust = record.sender.and_then(|key| admission::trust(&host, envelope, key).ok());
        let tier = trust.map(|trust| trust.tier);
        let asked = record.metadata.manifest.requests.overlaid(&envelope.requests).memory;
        let granted = |tier: &Tier| asked.unwrap_or(tier.memory()).0;
        Some(Self {
            id: label.id.clone(),
            name: record.name().to_owned(),
            state,
            hop: label.hop,
            key: record.sender.map(|key| key.to_string()),
            sender: record.sender.and_then(|key| Some(config.party(key)?.0.to_owned())),
            memory_limit_bytes: tier.as_ref().and_then(|tier| config.tier(tier).ok()).map(granted),
            tier,
            since,
            uid: None,
            cpu: None,
            cpu_seconds: None,
            memory_bytes: None,
            pids: None,
            detail,
        })
    }

    fn row(&self) -> Vec<String> {
        let key = self.key.as_ref().map(|key| format!("{key:.15}"));
        let memory = self.memory_bytes.map(|bytes| match self.memory_limit_bytes {
            Some(limit) => format!("{}/{}", Size(bytes).rounded(), Size(limit)),
            None => Size(bytes).rounded(),
        });
        let cells = [
            Some(brief(self.since.age())),
            self.cpu.map(|cores| format!("{:.0}%", cores * 100.0)),
            memory,
            self.pids.map(|count| count.to_string()),
            self.cpu_seconds.map(|seconds| brief(Duration::from_secs_f64(seconds))),
            self.sender.clone().or(key),
            self.tier.clone(),
        ];
        let mut row = row([&self.id, &format!("{:.24}", self.name), &self.state]);
        row.extend(cells.map(|cell| cell.unwrap_or("-".into())));
        row.extend(self.detail.clone());
        row
    }
}

fn listing(agents: &[Agent]) -> String {
    let heading = [
        "ID", "NAME", "STATE", "FOR", "CPU", "MEMORY", "PIDS", "CPU TIME", "SENDER", "TIER",
        "DETAIL",
    ];
    table(std::iter::once(heading.map(String::from).to_vec()).chain(agents.iter().map(Agent::row)))
}

/// On a terminal it replaces the last, and is cut to fit.
fn frame(host: &Host, agents: &[Agent], notice: Option<&str>) -> String {
    let count = |state| agents.iter().filter(|one| one.state == state).count();
    let text = format!(
        "{} at {}: {} of {} running, {} queued\n{}\n{}",
        host.name(),
        Time::now(),
        count("running"),
        host.config.max_agents,
        count("queued"),
        printable(notice.unwrap_or_default()),
        listing(agents)
    );
    if !io::stdout().is_terminal() {
        return text + "\n";
    }
    let size = rustix::termios::tcgetwinsize(io::stdout()).ok();
    let size = size.filter(|size| size.ws_row > 1 && size.ws_col > 0);
    let (rows, columns) = size.map_or((24, 80), |size| (size.ws_row.into(), size.ws_col.into()));
    let lines = text.lines().take(rows - 1).map(|line| format!("\x1b[K{line:.columns$}\n"));
    format!("\x1b[H{}\x1b[J", lines.collect::<String>())
}
