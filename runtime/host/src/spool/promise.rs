//! Promises never to take a hop. Each is charged to the key that asked for the hop.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use dago_agent::{Id, Key};
use dago_common::disk::{load, remove, store};
use dago_common::units::Time;
use serde::{Deserialize, Serialize};

use super::{BLOCK, Journey, Lock, Sender, Spool};

pub(super) const SUFFIX: &str = ".never";

#[derive(Default, Serialize, Deserialize)]
struct Stored {
    why: String,
    /// Absent in those of DAGO's first release, which are the account's to remove.
    key: Option<Key>,
}

pub struct Promise {
    pub hop: u32,
    pub why: String,
    pub key: Option<Key>,
    pub made: Time,
    pub(super) bytes: u64,
}

impl Promise {
    /// What a new one takes: its file, and perhaps the journey's folder.
    pub const BYTES: u64 = 2 * BLOCK;

    pub(super) fn payer(&self) -> Sender {
        Sender::of(&self.key.map(|key| key.to_string()).unwrap_or_default())
    }
}

impl Journey {
    fn promise_path(&self, hop: u32) -> PathBuf {
        self.folder.join(format!("{hop}{SUFFIX}"))
    }

    /// A promise holds by being there, even if its reason can't be read.
    pub fn promise(&self, hop: u32) -> Result<Option<Promise>> {
        let path = self.promise_path(hop);
        let found = fs::metadata(&path).map(Some).or_else(dago_common::disk::ignore_absence)?;
        let Some(file) = found else { return Ok(None) };
        let unreadable = |why| Stored { why: format!("{why:#}"), key: None };
        let Stored { why, key } = load(&path).map_or_else(unreadable, Option::unwrap_or_default);
        let (made, bytes) = (Time(file.modified()?), BLOCK + file.len().next_multiple_of(BLOCK));
        Ok(Some(Promise { hop, why: super::shorten(&why), key, made, bytes }))
    }

    pub fn promises(&self) -> Result<Vec<Promise>> {
        self.numbered(&[SUFFIX])?
            .into_iter()
            .filter_map(|hop| self.promise(hop).transpose())
            .collect()
    }
}

impl Spool {
    pub fn promise_never(&self, lock: &Lock, id: &Id, hop: u32, key: Key, why: &str) -> Result<()> {
        let journey = self.journey(id);
        self.charge(lock, &Sender::of(&key.to_string()), Promise::BYTES as i64)?;
        journey.create()?;
        store(&journey.promise_path(hop), &Stored { why: super::shorten(why), key: Some(key) })
    }

    /// Only while the journey has no ticket, since a commit may be on its way to that.
    pub fn remove_promise(&self, lock: &Lock, id: &Id, promise: &Promise) -> Result<()> {
        let journey = self.journey(id);
        self.charge(lock, &promise.payer(), -(promise.bytes as i64))?;
        journey.writing(remove(&journey.promise_path(promise.hop)))?;
        journey.remove_if_empty();
        Ok(())
    }
}
