//! The agents that are on this host now, and what they use.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::Result;
use dago_agent::Id;
use dago_common::units::Time;
use dago_jail::live::{self, Live, Snapshot};
use dago_rules::Tier;
use serde::Serialize;

use crate::spool::{Label, Record, Stage, State};
use crate::{Host, admission, sandbox};

#[derive(Serialize)]
pub struct Agent {
    pub id: Id,
    pub name: String,
    pub state: &'static str,
    pub hop: u32,
    /// The key that delivered it, and its name in `host.toml`.
    pub key: Option<String>,
    pub sender: Option<String>,
    pub tier: Option<String>,
    /// When it came to its state.
    pub since: Time,
    pub uid: Option<u32>,
    /// How many cores it has kept busy since the earlier sample.
    pub cpu: Option<f64>,
    pub cpu_seconds: Option<f64>,
    pub memory_bytes: Option<u64>,
    pub memory_limit_bytes: Option<u64>,
    pub pids: Option<u64>,
    pub detail: Option<String>,
}

/// The unfinished visits at one moment.
pub struct Sample {
    at: Instant,
    tickets: Vec<(Label, bool)>,
    /// By the ticket's stamp.
    jails: BTreeMap<u64, Live>,
}

impl Sample {
    pub fn take(host: &Host) -> Result<Self> {
        let (tickets, mut jails) = (super::tickets(host)?, BTreeMap::new());
        if tickets.iter().any(|(label, _)| label.stage.has_jail()) {
            let snapshot = Snapshot::take();
            let jailed = live::pids().filter_map(|pid| Some((pid, snapshot.jail_of(pid)?)));
            jails.extend(jailed.filter_map(|(pid, jail)| Some((ticket_of(pid)?.stamp, jail))));
        }
        Ok(Self { at: Instant::now(), tickets, jails })
    }

    pub fn has_jails(&self) -> bool {
        !self.jails.is_empty()
    }

    pub fn agents(&self, host: &Host, earlier: &Self) -> Vec<Agent> {
        let sandboxes = sandbox::all(&host.home);
        let agent = |(label, is_held): &(Label, bool)| {
            let mut agent = if label.stage == Stage::Sandbox {
                Agent::of_sandbox(host, sandboxes.iter().find(|one| one.id == label.id)?)
            } else {
                // A record that can't be read is for `dago host recover` to report.
                let record = host.spool.journey(&label.id).load(label.hop).ok()??;
                Agent::of(host, label, *is_held, &record)?
            };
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
        agents.sort_by_key(|one| {
            (!matches!(one.state, "running" | "sandbox"), one.state == "queued")
        });
        agents
    }
}

/// A worker keeps its visit's ticket open.
fn ticket_of(pid: u32) -> Option<Label> {
    let mut files = std::fs::read_dir(format!("/proc/{pid}/fd")).ok()?.flatten();
    files.find_map(|file| file.path().read_link().ok()?.file_name()?.to_str()?.parse().ok())
}

impl Agent {
    fn of_sandbox(host: &Host, record: &sandbox::Record) -> Self {
        Self {
            id: record.id.clone(),
            name: record.name.clone(),
            state: "sandbox",
            hop: 0,
            key: record.key.map(|key| key.to_string()),
            sender: record.key.and_then(|key| Some(host.config.party(key)?.0.to_owned())),
            tier: Some(record.tier.clone()),
            since: record.created,
            uid: None,
            cpu: None,
            cpu_seconds: None,
            memory_bytes: None,
            memory_limit_bytes: Some(record.memory),
            pids: None,
            detail: None,
        }
    }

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
        let trust = record.sender.and_then(|key| admission::trust(host, envelope, key).ok());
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
}
