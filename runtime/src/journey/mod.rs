//! A journey from host to host: arrival, the queue, the hand-over, recovery and the way back.
//!
//! Each step is a change of one [`Record`](crate::spool::Record), written at one stroke. Whatever
//! process finds a visit's ticket unlocked goes on from that record, so a crash at any point loses
//! only the work since the last one. docs/delivery.md gives the argument.

pub mod arrival;
mod departure;
pub mod dispatch;
pub mod follow;
pub mod handover;
pub mod local;
pub mod protocol;
pub mod removal;
pub mod serve;
mod stay;
pub mod worker;

use anyhow::{Result, bail, ensure};

use crate::agent::{Id, Settings};
use crate::policy::Host;
use crate::spool::{Record, Spool};
use crate::ssh::{Client, Fault, Trouble};

/// A host with its spool open.
#[derive(Clone)]
pub struct Site {
    pub host: Host,
    pub spool: Spool,
}

/// Who asks about a journey.
#[derive(Debug, Clone)]
pub enum Caller {
    /// The host's own account, which may see all.
    Account,
    /// Whoever holds the key with this fingerprint.
    Key(String),
}

impl Caller {
    fn may_see(&self, record: &Record) -> bool {
        match self {
            Self::Account => true,
            Self::Key(key) => *key == record.envelope.owner || record.peers.contains(key),
        }
    }
}

impl Site {
    pub fn open(host: Host) -> Result<Self> {
        Ok(Self { spool: Spool::open(&host.home.spool())?, host })
    }

    pub fn name(&self) -> &str {
        &self.host.config.name
    }

    /// What an arriving agent is granted.
    pub fn tier(&self) -> &Settings {
        &self.host.config.tier.default
    }

    fn client(&self) -> Client {
        Client::for_host(&self.host.home)
    }

    /// The journeys that `caller` may see and whose ID starts with `prefix`, by their last visit.
    pub fn matching(&self, caller: &Caller, prefix: &str) -> Result<Vec<Record>> {
        let prefix = prefix.trim().to_ascii_lowercase();
        let mut records: Vec<Record> = match prefix.parse::<Id>() {
            Ok(id) => self.spool.journey(&id).latest()?.into_iter().collect(),
            // A record that can't be read may be anybody's. Recovery reports it.
            Err(_) => {
                let ids =
                    self.spool.ids()?.into_iter().filter(|id| id.as_str().starts_with(&prefix));
                ids.filter_map(|id| self.spool.journey(&id).latest().ok()?).collect()
            }
        };
        records.retain(|record| caller.may_see(record));
        Ok(records)
    }

    /// Somebody else's journey and none at all get the same answer.
    fn find(&self, caller: &Caller, prefix: &str) -> Result<Id> {
        ensure!(!prefix.trim().is_empty(), "the ID is empty");
        match &self.matching(caller, prefix)?[..] {
            [one] => Ok(one.envelope.id()),
            [] => {
                let why = format!(
                    "{} keeps no journey {prefix} of yours; `ls` lists those that it does",
                    self.name()
                );
                bail!(Fault { trouble: Trouble::Unknown, why })
            }
            many => bail!("{} journeys start with {prefix}; give more of the ID", many.len()),
        }
    }
}
