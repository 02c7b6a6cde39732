//! All that a host knows of one visit.

use std::collections::{BTreeMap, BTreeSet};

use dago_agent::{Address, Envelope, Id, Key, Metadata, Report, TrailEntry};
use dago_common::environment::{self, Variables};
use dago_common::units::Time;
use serde::{Deserialize, Serialize};

use super::{Checksum, Part};

/// `Queued → Running → (Parked →) Departing → Moved`, or to `Ended` from any but the last. Under
/// review, `Running → Held → Ended`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "is", rename_all = "snake_case")]
pub enum State {
    Queued,
    Running,
    /// It has left the jail, and `to` has not been ready for it yet.
    Parked {
        to: String,
        until: Time,
        why: String,
    },
    /// The departure record. `to` may have it, so it never runs here again, nor goes elsewhere.
    Departing {
        to: String,
        host_id: String,
        since: Time,
        /// Why the last try at settling it failed.
        why: Option<String>,
    },
    Moved(Pointer),
    /// It is over, and waits for the steward.
    Held {
        report: Report,
    },
    /// `kept` is the archive that the owner gets.
    Ended {
        kept: Part,
        mail_due: Option<Address>,
    },
}

/// The way to a host that took the agent.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Pointer {
    pub to: String,
    pub host_id: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    pub state: State,
    /// As it arrived. Once the agent has left the jail, the trail ends with this visit.
    pub envelope: Envelope,
    #[serde(rename = "papers")]
    pub metadata: Metadata,
    /// The stamp of the one ticket that may work on it.
    pub ticket: u64,
    pub arrived: Time,
    pub started: Time,
    pub attempts: u32,
    /// The key that delivered it. A local run has none.
    pub sender: Option<Key>,
    /// As in [`TrailEntry`].
    pub came_whole: bool,
    pub children: Vec<Id>,
    pub children_left: u32,
    /// The mechanisms let it leave for another host, but would not have let its files out here.
    #[serde(default)]
    pub withholds_files: bool,
    /// Every key that has handed this journey to this host.
    pub peers: BTreeSet<String>,
    /// Every host that this host has handed it to.
    pub sent_to: BTreeSet<String>,
    /// Those of them that take it back with only what is new, and the last hop that each was handed.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub handed: BTreeMap<String, u32>,
    /// The digests of the files that have what an abridged envelope's trail lacks, the oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub trail_files: Vec<String>,
    /// Whether the journey had been here before.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_return: bool,
    /// How the user of a local run logs in, for the worker that hands its agent over.
    #[serde(default, skip_serializing_if = "Variables::is_empty")]
    pub ssh_variables: Variables,
    #[serde(default)]
    pub checksums: BTreeMap<Part, Checksum>,
}

impl Record {
    pub fn new(envelope: Envelope, metadata: Metadata, ticket: u64) -> Self {
        let (now, (peers, sent_to)) = (Time::now(), Default::default());
        let state = State::Queued;
        Self {
            state,
            envelope,
            metadata,
            ticket,
            arrived: now,
            started: now,
            attempts: 0,
            sender: None,
            came_whole: true,
            children: Vec::new(),
            children_left: 0,
            withholds_files: false,
            peers,
            sent_to,
            handed: BTreeMap::new(),
            trail_files: Vec::new(),
            is_return: false,
            ssh_variables: Variables::new(),
            checksums: BTreeMap::new(),
        }
    }

    /// For an agent or a child that leaves the jail, and may be left to a worker.
    pub fn keep_login(&mut self) {
        if self.sender.is_none() {
            self.ssh_variables = environment::for_ssh();
        }
    }

    pub fn begin_attempt(&mut self) {
        (self.state, self.started) = (State::Running, Time::now());
        self.attempts += 1;
    }

    pub fn name(&self) -> &str {
        self.metadata.manifest.name.as_ref().unwrap_or(&self.envelope.name)
    }

    /// This visit in the trail, once it has left the jail.
    pub fn trail_entry(&self) -> Option<&TrailEntry> {
        self.envelope.entry(self.envelope.hop).map(|stop| &**stop)
    }

    /// A number that no other visit to this host has.
    pub fn number(&self) -> u64 {
        let micros = self.arrived.since(Time(std::time::UNIX_EPOCH)).as_micros() as u64;
        if self.sender.is_some() { self.ticket } else { micros }
    }
}
