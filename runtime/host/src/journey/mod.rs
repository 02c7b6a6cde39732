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
pub(crate) mod requests;
pub mod review;
pub mod serve;
mod service;
mod settlement;
mod trail;
mod unwinding;
pub mod worker;

use anyhow::{Result, bail, ensure};
use dago_agent::{Envelope, Id, Key};
use dago_common::disk::Damaged;
use dago_common::units::Size;
use dago_transport::{Client, Fault, FaultKind};

use crate::audit::{Audit, Kind, Subject};
use crate::spool::{Promise, Record, Sender};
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
        Ok(self.config.tier(self.config.tier_of(key))?.room())
    }

    /// For an agent whose signatures have been checked.
    pub(crate) fn audit(&self, envelope: &Envelope, sender: Option<Key>) -> Audit {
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
        Ok(self.entries(caller, prefix)?.into_iter().filter_map(|(_, found)| found.ok()).collect())
    }

    /// [`Self::matching`], with those whose record is damaged.
    fn entries(&self, caller: &Caller, prefix: &str) -> Result<Vec<(Id, Result<Record, Damaged>)>> {
        let (is_whole_id, mut entries) = (prefix.trim().parse::<Id>().is_ok(), Vec::new());
        for id in self.ids(prefix)? {
            let journey = self.spool.journey(&id);
            let is_callers = || match caller {
                Caller::Account => true,
                Caller::Key(key) => journey.is_noted(&Sender::of(&key.to_string())),
            };
            match journey.latest().map_err(anyhow::Error::downcast::<Damaged>) {
                Ok(Some(record)) if caller.may_see(&record) => entries.push((id, Ok(record))),
                Err(Ok(damage)) if is_callers() => entries.push((id, Err(damage))),
                Err(Ok(damage)) if is_whole_id && journey.noted_owner().is_none() => {
                    let fix = "only the host's account can remove it, with `dago rm ID` there";
                    bail!("{}", Damaged { fix, ..damage })
                }
                Err(Err(error)) if is_whole_id => return Err(error),
                _ => {}
            }
        }
        Ok(entries)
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
        Ok(!self.entries(caller, prefix)?.is_empty() || !self.promises(caller, prefix)?.is_empty())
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
        match &self.entries(caller, prefix)?[..] {
            [(id, _)] => Ok(id.clone()),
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
