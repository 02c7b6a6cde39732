//! The older entries of a long trail. They lie in files that never change, each named by the digest of its
//! last entry, so the trail's own links lead from one file to the one before.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use dago_agent::signed::Signed;
use dago_agent::{Envelope, TrailEntry};
use dago_common::disk::{Damaged, load, store};
use serde::{Deserialize, Serialize};

use super::{Journey, checksum};

/// With more recent entries than this, a record gives them up to a file.
const MAX_RECENT: usize = 16;

#[derive(Serialize, Deserialize)]
struct Stored {
    entries: Vec<Signed<TrailEntry>>,
}

impl Journey {
    fn trail_path(&self, digest: &str) -> PathBuf {
        self.folder.join(format!("{digest}.trail"))
    }

    /// Abridges one that has just arrived, if that is due.
    pub fn abridge(&self, envelope: &mut Envelope) -> Result<()> {
        if envelope.recent().len() <= MAX_RECENT {
            return Ok(());
        }
        let stored = Stored { entries: envelope.abridge() };
        store(&self.trail_path(&envelope.link_before(envelope.whole_from() as usize)), &stored)
    }

    /// Whether the file is there at which an abridged one's gaps start to be filled.
    pub fn has_trail_of(&self, envelope: &Envelope) -> bool {
        let end = envelope.whole_from() as usize;
        end == 0 || self.trail_path(&envelope.link_before(end)).exists()
    }

    /// `envelope` with every entry of its trail.
    pub fn whole(&self, envelope: &Envelope) -> Result<Envelope> {
        self.since(envelope, 0)
    }

    /// `envelope` with every entry from the hop `first` on, and no other.
    pub fn since(&self, envelope: &Envelope, first: u32) -> Result<Envelope> {
        let mut backwards = Vec::from_iter(envelope.recent().iter().rev().cloned());
        let mut start = envelope.whole_from() as usize;
        let (end, mut digest) = (start + backwards.len(), envelope.link_before(start));
        while start > first as usize {
            let path = self.trail_path(&digest);
            let damaged =
                |why: &str| Damaged { path: path.clone(), why: why.into(), fix: checksum::FIX };
            let stored = load::<Stored>(&path).map_err(Damaged::mended_by(checksum::FIX))?;
            let entries = stored.ok_or_else(|| damaged("it is missing"))?.entries;
            ensure!((1..=start).contains(&entries.len()), damaged("its bytes have changed"));
            start -= entries.len();
            for entry in entries.into_iter().rev() {
                ensure!(entry.digest() == digest, damaged("its bytes have changed"));
                digest.clone_from(&entry.previous);
                backwards.push(entry);
            }
        }
        backwards.truncate(end.saturating_sub(first as usize));
        backwards.reverse();
        Ok(envelope.with_trail(backwards))
    }
}
