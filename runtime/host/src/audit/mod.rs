//! The audit log: a JSON line for each thing that happens, in a file and to syslog. docs/audit.md
//! has the format.

mod files;
mod flood;
mod syslog;
mod usage;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use dago_agent::{Envelope, Key};
use dago_common::text;
use dago_common::units::Time;
use dago_rules::{Auditing, Trust};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use self::flood::Flood;
use crate::Host;

pub use files::Reader;
pub use usage::{Period, Sums};

const VERSION: u32 = 1;
/// Others choose much of what a line says, so each text and list is cut short.
const MAX_TEXT: usize = 500;
const MAX_ITEMS: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Arrival,
    Refusal,
    Start,
    Request,
    Connection,
    Traffic,
    Denial,
    Action,
    Alert,
    Flood,
    Hop,
    End,
    Release,
    Reject,
    Evidence,
}

impl Kind {
    pub const NAMES: [&str; 15] = [
        "arrival",
        "refusal",
        "start",
        "request",
        "connection",
        "traffic",
        "denial",
        "action",
        "alert",
        "flood",
        "hop",
        "end",
        "release",
        "reject",
        "evidence",
    ];
}

/// Whom a line is about. What is not known yet is null.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Subject {
    pub journey: Option<String>,
    pub hop: Option<u32>,
    pub signer: Option<String>,
    /// The key that delivered it.
    pub key: Option<String>,
    pub tier: Option<String>,
    pub uid: Option<u32>,
}

impl Subject {
    /// The signer is named only once its signature has been checked, which `trust` implies.
    pub fn of(envelope: &Envelope, sender: Option<Key>, trust: Option<&Trust>) -> Self {
        Self {
            journey: Some(envelope.id().to_string()),
            hop: Some(envelope.hop),
            signer: trust.and(envelope.signer()).map(|key| key.to_string()),
            key: sender.map(|key| key.to_string()),
            tier: trust.map(|trust| trust.tier.clone()),
            uid: None,
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Line {
    version: u32,
    pub time: Time,
    pub event: Kind,
    pub host: String,
    #[serde(flatten)]
    pub subject: Subject,
    #[serde(flatten)]
    pub detail: Map<String, Value>,
}

/// Writes lines about one subject.
pub struct Audit {
    /// `None` if nothing is kept.
    folder: Option<PathBuf>,
    settings: Auditing,
    host: String,
    pub subject: Subject,
    flood: Flood,
    has_complained: bool,
}

impl Audit {
    pub fn new(host: &Host, subject: Subject) -> Self {
        Self {
            folder: Some(host.home.audit()),
            settings: host.config.audit.clone(),
            host: host.config.name.clone(),
            subject,
            flood: Flood::default(),
            has_complained: false,
        }
    }

    /// A local run is audited only on a machine that has been set up as a host.
    pub fn local(host: &Host, subject: Subject) -> Self {
        let mut audit = Self::new(host, subject);
        audit.folder.take_if(|_| !host.config.exists);
        audit
    }

    /// For a line without which the caller must not go on. `detail` is an object.
    pub fn require(&self, event: Kind, mut detail: Value) -> Result<()> {
        let Some(folder) = &self.folder else { return Ok(()) };
        // What has left the host is on record in full.
        if event != Kind::Release {
            shorten(&mut detail);
        }
        let Value::Object(mut detail) = detail else { anyhow::bail!("a line needs names") };
        detail.retain(|_, value| !value.is_null());
        let (host, subject) = (self.host.clone(), self.subject.clone());
        let line = Line { version: VERSION, time: Time::now(), event, host, subject, detail };
        let line = line.to_json()?;
        syslog::send(&self.settings.syslog, event, &line);
        files::append(folder, &self.settings, &(line + "\n")).with_context(|| {
            format!("can't write the audit log of {}, where `dago doctor` tells why", self.host)
        })
    }

    /// For what has happened already.
    pub fn record(&mut self, event: Kind, detail: Value) {
        if let Err(error) = self.require(event, detail)
            && !std::mem::replace(&mut self.has_complained, true)
        {
            text::say(format_args!("{} lines are lost: {error:#}", Time::now()));
        }
    }

    /// For what an agent can cause as often as it likes. It must not be able to make up a `topic`.
    pub fn sample(&mut self, event: Kind, topic: &str, detail: impl FnOnce() -> Value) {
        if let Some(left_out) = self.flood.admit(event, topic, Instant::now()) {
            self.record_flood(event, left_out);
            self.record(event, detail());
        }
    }

    /// Writes how many lines were left out since the last of their kind.
    pub fn settle(&mut self) {
        for (event, left_out) in self.flood.take_counts() {
            self.record_flood(event, left_out);
        }
    }

    fn record_flood(&mut self, of: Kind, count: u64) {
        if count > 0 {
            self.record(Kind::Flood, json!({"of": of, "count": count}));
        }
    }
}

impl Drop for Audit {
    fn drop(&mut self) {
        self.settle();
    }
}

impl Line {
    /// On one line, and with nothing that could steer a terminal.
    pub fn to_json(&self) -> Result<String> {
        Ok(text::printable_json(&serde_json::to_string(self)?))
    }
}

fn shorten(value: &mut Value) {
    match value {
        Value::String(text) => {
            if let Some((end, _)) = text.char_indices().nth(MAX_TEXT) {
                text.replace_range(end.., "…");
            }
        }
        Value::Array(items) => {
            if items.len() > MAX_ITEMS {
                let more = format!("… {} more", items.len() - MAX_ITEMS);
                items.splice(MAX_ITEMS.., [more.into()]);
            }
            items.iter_mut().for_each(shorten);
        }
        Value::Object(fields) => fields.values_mut().for_each(shorten),
        _ => {}
    }
}
