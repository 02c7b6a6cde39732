//! A journey from host to host: arrival, the queue, the hand-over, recovery and the way back.
//!
//! Each step is a change of one [`Record`](crate::spool::Record), written at one stroke. Whatever
//! process finds a visit's ticket unlocked goes on from that record, so a crash at any point loses
//! only the work since the last one. docs/delivery.md gives the argument.

pub mod arrival;
mod child;
mod conclusion;
mod departure;
pub mod dispatch;
pub mod drain;
mod family;
pub mod follow;
pub mod handover;
pub mod info;
mod leaving;
pub mod local;
pub mod protocol;
pub mod removal;
mod requests;
pub mod review;
pub mod serve;
mod service;
mod settlement;
mod trail;
mod unwinding;
pub mod worker;

use anyhow::{Result, bail, ensure};
use dago_agent::{Envelope, Id, Key};
use dago_common::units::Size;
use dago_transport::{Client, Fault, FaultKind};

use crate::audit::{Audit, Kind, Subject};
use crate::spool::{Promise, Record};
use crate::{Host, admission};

/// Who asks about a journey.
#[derive(Debug, Clone)]
pub enum Caller {
    /// The host's own account, which may see all.
    Account,
    /// Whoever holds this key.
    Key(Key),
}

impl Caller {
    /// The ssh with which its questions are passed on. Only the account lends them its ssh-agent.
    fn client(&self, host: &Host) -> Client {
        match self {
            Self::Account => host.home.client().in_our_environment(),
            Self::Key(_) => host.home.client(),
        }
    }

    fn may_see(&self, record: &Record) -> bool {
        match self {
            Self::Account => true,
            Self::Key(key) => {
                let name = key.to_string();
                name == record.envelope.owner
                    || record.peers.contains(&name)
                    || record.envelope.signer() == Some(*key)
            }
        }
    }
}

impl Host {
    /// The most that an archive from `key` may unpack to, on its first visit.
    pub fn storage_limit(&self, key: Key) -> Result<Size> {
        Ok(self.config.tier(self.config.tier_of(key))?.storage())
    }

    /// For an agent whose signatures have been checked.
    fn audit(&self, envelope: &Envelope, sender: Option<Key>) -> Audit {
        let Some(key) = sender else {
            return Audit::local(self, Subject::of(envelope, None, None));
        };
        let trust = admission::trust(self, envelope, key).ok();
        Audit::new(self, Subject::of(envelope, sender, trust.as_ref()))
    }

    /// Puts on record that `key` was refused. Nothing in `envelope` need be true.
    pub fn refused(&self, key: Key, envelope: Option<&Envelope>, why: &anyhow::Error) {
        let mut subject =
            envelope.map(|envelope| Subject::of(envelope, None, None)).unwrap_or_default();
        let signed = envelope.filter(|envelope| envelope.check_header().is_ok());
        subject.signer = signed.and_then(Envelope::signer).map(|signer| signer.to_string());
        subject.key = Some(key.to_string());
        Audit::new(self, subject)
            .record(Kind::Refusal, serde_json::json!({"why": format!("{why:#}")}));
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

    /// The promises never to take a hop that `caller` may see, of IDs that start with `prefix`.
    pub fn promises(&self, caller: &Caller, prefix: &str) -> Result<Vec<(Id, Promise)>> {
        let mut found = Vec::new();
        for id in self.ids(prefix)? {
            let promises = self.spool.journey(&id).promises()?.into_iter();
            found.extend(promises.map(|promise| (id.clone(), promise)));
        }
        if let Caller::Key(key) = caller {
            found.retain(|(_, promise)| promise.key == Some(*key));
        }
        Ok(found)
    }

    /// Whether `caller` can ask here about an ID that starts with `prefix`.
    pub fn knows(&self, caller: &Caller, prefix: &str) -> Result<bool> {
        Ok(!self.matching(caller, prefix)?.is_empty() || !self.promises(caller, prefix)?.is_empty())
    }

    fn ids(&self, prefix: &str) -> Result<Vec<Id>> {
        let prefix = prefix.trim().to_ascii_lowercase();
        let all = || self.spool.ids().map(IntoIterator::into_iter);
        match prefix.parse() {
            Ok(id) => Ok(vec![id]),
            Err(_) => Ok(all()?.filter(|id| id.as_str().starts_with(&prefix)).collect()),
        }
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
                bail!(Fault { kind: FaultKind::Unknown, why })
            }
            many => bail!("{} journeys start with {prefix}; give more of the ID", many.len()),
        }
    }
}
