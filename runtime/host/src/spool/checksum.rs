//! Whether a visit's files are still as they were stored.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};

use anyhow::{Error, Result, ensure};
use dago_agent::inventory::Inventory;
use dago_common::disk::Damaged;
use dago_wire::frames::Log;
use serde::{Deserialize, Serialize};

use super::{Journey, Part, Record, State};

pub(super) const CHANGED: &str = "its bytes have changed";
pub(super) const FIX: &str = "restore it from a backup, or remove the journey with `rm ID`";

/// A log has a digest for each block of this size, so that one that grows is not read anew.
const LOG_BLOCK: u64 = 1 << 20;

/// Of a file's first `bytes`. A log may have grown since.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Checksum {
    pub bytes: u64,
    /// The BLAKE3 of each of a log's first blocks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    blocks: Vec<String>,
    /// That of what comes after them.
    digest: String,
}

/// How a log ends: the BLAKE3 of its bytes between two offsets.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    from: u64,
    pub to: u64,
    digest: String,
}

impl Ending {
    pub fn is_in(&self, file: &File) -> io::Result<bool> {
        let count = self.to.saturating_sub(self.from);
        Ok(self.to <= file.metadata()?.len() && hash(file, self.from, count)?.1 == self.digest)
    }
}

/// Of `most` bytes at `offset`: how many there are, and their digest.
fn hash(mut file: &File, offset: u64, most: u64) -> io::Result<(u64, String)> {
    let mut hasher = blake3::Hasher::new();
    file.seek(SeekFrom::Start(offset))?;
    hasher.update_reader(file.take(most))?;
    file.rewind()?;
    Ok((hasher.count(), hasher.finalize().to_string()))
}

impl Checksum {
    pub fn of(file: &File) -> io::Result<Self> {
        hash(file, 0, u64::MAX).map(|(bytes, digest)| Self { bytes, blocks: Vec::new(), digest })
    }

    /// Of a log that has grown since `earlier`. If what that has of its end is damaged, it stays as it is: a
    /// new checksum must not hide damage.
    pub fn of_log(file: &File, earlier: Option<&Self>) -> io::Result<Self> {
        let mut blocks = match earlier {
            Some(earlier) if !earlier.ending().is_in(file)? => return Ok(earlier.clone()),
            _ => earlier.map(|earlier| earlier.blocks.clone()).unwrap_or_default(),
        };
        loop {
            let offset = blocks.len() as u64 * LOG_BLOCK;
            match hash(file, offset, LOG_BLOCK)? {
                (LOG_BLOCK, digest) => blocks.push(digest),
                (count, digest) => return Ok(Self { bytes: offset + count, blocks, digest }),
            }
        }
    }

    pub fn ending(&self) -> Ending {
        let from = self.blocks.len() as u64 * LOG_BLOCK;
        Ending { from, to: self.bytes, digest: self.digest.clone() }
    }

    /// Checks at least the bytes from `offset` on.
    pub fn verify(&self, file: &File, offset: u64) -> Result<()> {
        let length = file.metadata()?.len();
        ensure!(length >= self.bytes, "it has {length} of its {} bytes", self.bytes);
        for (number, digest) in (0..).zip(&self.blocks).skip((offset / LOG_BLOCK) as usize) {
            ensure!(hash(file, number * LOG_BLOCK, LOG_BLOCK)?.1 == *digest, CHANGED);
        }
        ensure!(self.ending().is_in(file)?, CHANGED);
        Ok(())
    }
}

impl Record {
    /// An offset in its output at which a frame starts, as late as is known.
    pub fn known_frame(&self) -> u64 {
        let is_as_it_came = matches!(self.state, State::Queued | State::Running);
        self.checksums.get(&Part::Output).filter(|_| is_as_it_came).map_or(0, |sum| sum.bytes)
    }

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
            let checksum = match part {
                Part::Output => Checksum::of_log(&file, record.checksums.get(&part))?,
                _ => Checksum::of(&file)?,
            };
            record.checksums.insert(part, checksum);
            self.writing(file.sync_all())?;
        }
        Ok(())
    }

    /// Reads all of the file first. The error is [`Damaged`] unless it says nothing against the file.
    pub fn open_whole(&self, record: &Record, part: Part) -> Result<File> {
        let path = self.path(record.envelope.hop, part);
        let damaged = |why: String| Damaged { path: path.clone(), why, fix: FIX };
        ensure!(path.try_exists()?, damaged("it is missing".into()));
        // One that is closed to us may be opened again, so only a `kill` gives it up.
        let mut file = self.open(record.envelope.hop, part).map_err(|error| {
            if is_closed(&error) && self.kill_mark().exists() {
                damaged("the account may not read it".into()).into()
            } else {
                error
            }
        })?;
        check(&file, record, part).map_err(|why| damaged(format!("{why:.200}")))?;
        file.rewind()?;
        Ok(file)
    }

    /// The error of a file that the visit waits for, since the account may not read it.
    pub fn closed_file(&self, record: &Record) -> Option<Error> {
        let parts = record.parts().into_iter();
        let mut errors = parts.filter_map(|part| self.open(record.envelope.hop, part).err());
        errors.find(is_closed).filter(|_| !self.kill_mark().exists())
    }

    /// Checks all of [`Record::parts`], and the trail. A visit that has gone on meanwhile may have dropped some.
    pub fn check(&self, record: &Record) -> Result<()> {
        let mut parts = record.parts().into_iter();
        let found = parts.try_for_each(|part| self.open_whole(record, part).map(drop));
        let found = found.and_then(|()| self.whole(record).map(drop));
        found.or_else(|error| match self.load(record.envelope.hop)? {
            Some(now) if now.state == record.state => Err(error),
            _ => Ok(()),
        })
    }
}

fn is_closed(error: &Error) -> bool {
    let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
    kind == Some(io::ErrorKind::PermissionDenied)
}

fn check(file: &File, record: &Record, part: Part) -> Result<()> {
    let (stored, length) = (record.checksums.get(&part), file.metadata()?.len());
    stored.map(|stored| stored.verify(file, 0)).transpose()?;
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
