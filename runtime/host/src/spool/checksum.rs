//! Whether a visit's files are still as they were stored.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};

use anyhow::{Result, ensure};
use dago_agent::inventory::Inventory;
use dago_common::disk::Damaged;
use dago_wire::frames::Log;
use serde::{Deserialize, Serialize};

use super::{Journey, Part, Record, State};

pub(super) const FIX: &str = "restore it from a backup, or remove the journey with `rm ID`";

/// The BLAKE3 of a file's first `bytes`. A log may have grown since.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Checksum {
    bytes: u64,
    digest: String,
}

impl Checksum {
    pub fn of(file: &File) -> io::Result<Self> {
        Self::of_start(file, u64::MAX)
    }

    fn verify(&self, file: &File) -> Result<()> {
        let found = Self::of_start(file, self.bytes)?;
        ensure!(found.bytes == self.bytes, "it has {} of its {} bytes", found.bytes, self.bytes);
        ensure!(found == *self, "its bytes have changed");
        Ok(())
    }

    fn of_start(mut file: &File, most: u64) -> io::Result<Self> {
        let mut hasher = blake3::Hasher::new();
        file.rewind()?;
        hasher.update_reader(file.take(most))?;
        file.rewind()?;
        Ok(Self { bytes: hasher.count(), digest: hasher.finalize().to_string() })
    }
}

impl Record {
    /// The files that the visit still needs.
    pub fn parts(&self) -> Vec<Part> {
        match self.state {
            State::Queued | State::Running => vec![Part::Arrival, Part::Output],
            State::Parked { .. } | State::Departing { .. } => vec![Part::Departure, Part::Output],
            State::Moved(_) => Vec::new(),
            State::Held { .. } => {
                vec![Part::Arrival, Part::Departure, Part::Withheld, Part::Output]
            }
            State::Ended { kept, .. } => vec![kept, Part::Output],
        }
    }
}

impl Journey {
    /// Puts `parts` on disk, and their checksums into `record`, which is to be saved next.
    pub fn commit_parts(&self, record: &mut Record, parts: &[Part]) -> Result<()> {
        for &part in parts {
            let file = self.open_to_write(record.envelope.hop, part)?;
            // A log only grows, and a new checksum must not hide damage to what it had.
            let earlier = record.checksums.get(&part).filter(|_| part == Part::Output);
            if earlier.is_none_or(|earlier| earlier.verify(&file).is_ok()) {
                record.checksums.insert(part, Checksum::of(&file)?);
            }
            self.writing(file.sync_all())?;
        }
        Ok(())
    }

    /// Reads all of the file first. The error is [`Damaged`] unless it says nothing against the file.
    pub fn open_whole(&self, record: &Record, part: Part) -> Result<File> {
        let path = self.path(record.envelope.hop, part);
        let damaged = |why: String| Damaged { path: path.clone(), why, fix: FIX };
        ensure!(path.try_exists()?, damaged("it is missing".into()));
        let mut file = self.open(record.envelope.hop, part)?;
        check(&file, record, part).map_err(|why| damaged(format!("{why:.200}")))?;
        file.rewind()?;
        Ok(file)
    }

    /// Checks all of [`Record::parts`]. A visit that has gone on meanwhile may have dropped some.
    pub fn check(&self, record: &Record) -> Result<()> {
        let mut parts = record.parts().into_iter();
        let found = parts.try_for_each(|part| self.open_whole(record, part).map(drop));
        found.or_else(|error| match self.load(record.envelope.hop)? {
            Some(now) if now.state == record.state => Err(error),
            _ => Ok(()),
        })
    }
}

fn check(file: &File, record: &Record, part: Part) -> Result<()> {
    let (stored, length) = (record.checksums.get(&part), file.metadata()?.len());
    stored.map(|stored| stored.verify(file)).transpose()?;
    match part {
        // A crash may have torn the last frame.
        Part::Output if matches!(record.state, State::Queued | State::Running) => {}
        Part::Output | Part::Withheld => {
            let whole = Log::from(file.try_clone()?, u64::MAX)?.position();
            ensure!(whole == length, "it can't be read past byte {whole}");
        }
        _ if stored.is_some() => {}
        _ => check_by_signatures(file, record, part)?,
    }
    Ok(())
}

/// For an archive with no checksum, as DAGO's first release stored them all.
fn check_by_signatures(mut archive: &File, record: &Record, part: Part) -> Result<()> {
    let mut end = [1; 1024];
    let read = archive.seek(SeekFrom::End(-1024)).and_then(|_| archive.read_exact(&mut end));
    ensure!(read.is_ok() && end == [0; 1024], "it is cut short");
    let signed = match record.state {
        State::Held { .. } => None,
        State::Parked { .. } | State::Departing { .. } if part == Part::Arrival => None,
        State::Ended { kept, .. } if part != kept => None,
        _ => record.envelope.trail.last().map(|entry| &entry.files),
    };
    let found = Inventory::of(archive)?.digest();
    ensure!(signed.is_none_or(|signed| *signed == found), "its files are not those of the trail");
    Ok(())
}
