//! The older entries of a long trail. They lie in files that never change, each named by its BLAKE3.

use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use dago_agent::signed::Signed;
use dago_agent::{Envelope, TrailEntry};
use dago_common::disk::{self, Damaged};

use super::{Journey, Record, checksum};

/// With more recent entries than this, a record gives them up to a file.
const MAX_RECENT: usize = 16;

impl Journey {
    fn trail_path(&self, digest: &str) -> PathBuf {
        self.folder.join(format!("{digest}.trail"))
    }

    /// Abridges the trail of one that is about to be accepted, if that is due.
    pub fn abridge(&self, record: &mut Record) -> Result<()> {
        if record.envelope.recent().len() <= MAX_RECENT {
            return Ok(());
        }
        let bytes = serde_json::to_vec(&record.envelope.abridge())?;
        let digest = blake3::hash(&bytes).to_string();
        disk::store_bytes(&self.trail_path(&digest), &bytes)?;
        record.trail_files.push(digest);
        Ok(())
    }

    /// Whether a later visit can rest on the files of `record`'s trail.
    pub fn has_trail_of(&self, record: &Record) -> bool {
        let is_sound = |digest: &String| {
            self.is_fresh(record, &self.trail_path(digest)) || self.read_trail(digest).is_ok()
        };
        record.trail_files.iter().all(is_sound)
    }

    fn read_trail(&self, digest: &str) -> Result<Vec<u8>> {
        let path = self.trail_path(digest);
        let read = fs::read(&path).map(Some).or_else(disk::ignore_absence);
        let read = read.map_err(|error| disk::unreadable(&path, error))?;
        let damaged =
            |why: &str| Damaged { path: path.clone(), why: why.into(), fix: checksum::FIX };
        let bytes = read.ok_or_else(|| damaged("it is missing"))?;
        ensure!(blake3::hash(&bytes).to_string() == digest, damaged(checksum::CHANGED));
        Ok(bytes)
    }

    /// The envelope of `record` with every entry of its trail.
    pub fn whole(&self, record: &Record) -> Result<Envelope> {
        self.since(record, 0)
    }

    /// The same with every entry from the hop `first` on, and no other.
    pub fn since(&self, record: &Record, first: u32) -> Result<Envelope> {
        let (envelope, mut files) = (&record.envelope, record.trail_files.iter().rev());
        let mut backwards = Vec::from_iter(envelope.recent().iter().rev().cloned());
        let count =
            (envelope.whole_from() as usize + backwards.len()).saturating_sub(first as usize);
        while backwards.len() < count {
            let bytes = self.read_trail(files.next().map_or("older", String::as_str))?;
            let entries: Vec<Signed<TrailEntry>> = serde_json::from_slice(&bytes)?;
            backwards.extend(entries.into_iter().rev());
        }
        backwards.truncate(count);
        backwards.reverse();
        Ok(envelope.with_trail(backwards))
    }
}
