//! The room that finished visits take, for each sender, kept as a running sum so that an arrival
//! never has to count. Unfinished ones are counted by their tickets.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use anyhow::Result;
use dago_agent::Id;
use dago_common::disk::{Damaged, load, names, remove, replace};
use dago_common::sha256;
use dago_common::units::{Size, Span, Time};
use serde::{Deserialize, Serialize};

use super::{Lock, Record, Spool};

/// What the marks of a spent signature take: two inodes, and their names.
const SPENT_BYTES: i64 = 1024;
/// No signature lasts longer.
const LONGEST_SIGNATURE: Span = Span::seconds(366 * 86_400);

/// A journey's owner, in a form that fits in a file name.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Sender(pub(crate) String);

impl Sender {
    pub fn of(owner: &str) -> Self {
        Self(sha256::of(owner)[..20].to_owned())
    }
}

impl fmt::Display for Sender {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(out)
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    bytes: BTreeMap<Sender, u64>,
}

impl Usage {
    /// What a sender has beyond its own `bound` does not count against the others.
    pub fn total(&self, bound: Size) -> u64 {
        self.bytes.values().map(|&bytes| bytes.min(bound.0)).sum()
    }

    pub fn of(&self, sender: &Sender) -> u64 {
        self.bytes.get(sender).copied().unwrap_or(0)
    }

    fn add(&mut self, sender: &Sender, change: i64) {
        match self.of(sender).saturating_add_signed(change) {
            0 => self.bytes.remove(sender),
            bytes => self.bytes.insert(sender.clone(), bytes),
        };
    }
}

impl Spool {
    fn usage_path(&self) -> PathBuf {
        self.root.join("usage.json")
    }

    pub fn usage(&self, lock: &Lock) -> Result<Usage> {
        // It is not synced, so a power cut may have spoilt it.
        load(&self.usage_path()).ok().flatten().map_or_else(|| self.recount(lock), Ok)
    }

    /// Mends whatever crashes have done to the sums.
    pub fn recount(&self, lock: &Lock) -> Result<Usage> {
        let (tickets, mut usage) = (self.tickets(lock)?, Usage::default());
        for id in self.ids()? {
            let journey = self.journey(&id);
            for promise in journey.promises().unwrap_or_default() {
                usage.add(&promise.payer(), promise.bytes as i64);
            }
            if tickets.iter().all(|ticket| ticket.id != id) {
                let owner = journey.latest().ok().flatten().map(|record| record.envelope.owner);
                let owner = owner.map(|owner| Sender::of(&owner)).or_else(|| journey.noted_owner());
                usage.add(&owner.unwrap_or(Sender::of("")), journey.size() as i64);
            }
        }
        for name in names(&self.root.join("spent"))? {
            if let Some((_, payer)) = name.split_once('.') {
                usage.add(&Sender(payer.to_owned()), SPENT_BYTES);
            }
        }
        for sender in names(&self.root.join("snapshots"))?.into_iter().map(Sender) {
            usage.add(&sender, self.snapshots(&sender) as i64);
        }
        self.save_usage(&usage);
        Ok(usage)
    }

    pub fn charge(&self, lock: &Lock, sender: &Sender, change: i64) -> Result<()> {
        let mut usage = self.usage(lock)?;
        usage.add(sender, change);
        self.save_usage(&usage);
        Ok(())
    }

    /// The room that a sender's snapshots take. It is kept as the length of a file with no content.
    pub fn snapshots(&self, sender: &Sender) -> u64 {
        self.root.join("snapshots").join(&sender.0).metadata().map_or(0, |file| file.len())
    }

    pub fn set_snapshots(&self, lock: &Lock, sender: &Sender, bytes: u64) -> Result<()> {
        self.charge(lock, sender, bytes as i64 - self.snapshots(sender) as i64)?;
        let folder = self.root.join("snapshots");
        std::fs::create_dir_all(&folder)?;
        Ok(std::fs::File::create(folder.join(&sender.0))?.set_len(bytes)?)
    }

    /// Removes a journey that has no ticket.
    pub fn remove_journey(&self, lock: &Lock, id: &Id) -> Result<()> {
        let journey = self.journey(id);
        let (owner, expires) = match journey.latest() {
            Ok(Some(Record { envelope, .. })) => {
                (Some(Sender::of(&envelope.owner)), envelope.header.map(|header| header.expires))
            }
            // It may have been signed, and its last hop may yet be offered again.
            Err(error) if error.is::<Damaged>() => {
                (journey.noted_owner(), Some(Time(Time::now().0 + LONGEST_SIGNATURE.0)))
            }
            none => none.map(|_| (None, None))?,
        };
        let (owner, mut change) = (owner.unwrap_or(Sender::of("")), -(journey.size() as i64));
        if let Some(expires) = expires {
            self.mark_spent(id, &owner, expires)?;
            change += SPENT_BYTES;
        }
        self.charge(lock, &owner, change)?;
        journey.promises()?.iter().try_for_each(|one| self.remove_promise(lock, id, one))?;
        self.drop_left_output(id);
        journey.remove()
    }

    fn save_usage(&self, usage: &Usage) {
        if replace(&self.usage_path(), usage).is_err() {
            let _ = remove(&self.usage_path());
        }
    }
}
