//! One journey's folder. The files of a visit start with its hop count.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use dago_common::disk::{self, ignore_absence, load, names, remove, store, sync};
use dago_common::units::Time;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{BLOCK, Record, promise};

/// A visit's files besides its record.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    /// The archive as it came. A visit that runs again starts from it.
    Arrival,
    /// The archive as it left the jail.
    Departure,
    /// The output of the whole journey so far.
    Output,
    /// The output of a visit that is under review.
    Withheld,
    /// The archive with what the steward has released.
    Released,
}

impl Part {
    pub const ALL: [Self; 5] =
        [Self::Arrival, Self::Departure, Self::Output, Self::Withheld, Self::Released];

    pub(super) fn suffix(self) -> &'static str {
        match self {
            Self::Arrival => "in.tar",
            Self::Departure => "out.tar",
            Self::Output => "log",
            Self::Withheld => "held.log",
            Self::Released => "released.tar",
        }
    }
}

#[derive(Clone)]
pub struct Journey {
    pub(super) folder: PathBuf,
}

impl Journey {
    pub(super) fn at(folder: PathBuf) -> Self {
        Self { folder }
    }

    pub fn create(&self) -> io::Result<()> {
        disk::make_private_folder(&self.folder)?;
        self.folder.parent().map_or(Ok(()), sync)
    }

    /// Makes sure of what a process that crashed may have written and not synced.
    pub fn sync(&self) -> io::Result<()> {
        sync(&self.folder)
    }

    pub fn path(&self, hop: u32, part: Part) -> PathBuf {
        self.folder.join(format!("{hop}.{}", part.suffix()))
    }

    pub fn open(&self, hop: u32, part: Part) -> Result<File> {
        let path = self.path(hop, part);
        File::open(&path).with_context(|| format!("can't read {}", path.display()))
    }

    /// Makes the file if it is absent.
    pub fn open_to_write(&self, hop: u32, part: Part) -> io::Result<File> {
        File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(self.path(hop, part))
    }

    pub fn discard(&self, hop: u32, parts: &[Part]) -> io::Result<()> {
        parts.iter().try_for_each(|&part| remove(&self.path(hop, part)))
    }

    fn record_path(&self, hop: u32) -> PathBuf {
        self.folder.join(format!("{hop}.json"))
    }

    pub fn load(&self, hop: u32) -> Result<Option<Record>> {
        load(&self.record_path(hop))
    }

    pub fn save(&self, record: &Record) -> Result<()> {
        store(&self.record_path(record.envelope.hop), record)
    }

    /// The visits that have a record, in order.
    pub fn hops(&self) -> io::Result<Vec<u32>> {
        self.numbered(".json")
    }

    pub(super) fn numbered(&self, suffix: &str) -> io::Result<Vec<u32>> {
        let names = names(&self.folder)?;
        let mut hops: Vec<u32> =
            names.iter().filter_map(|name| name.strip_suffix(suffix)?.parse().ok()).collect();
        hops.sort();
        Ok(hops)
    }

    /// The last visit that this host has accepted.
    pub fn latest(&self) -> Result<Option<Record>> {
        self.latest_as()
    }

    /// Some fields of [`Self::latest`]. Most of a record is its trail, which is slow to read.
    pub fn latest_as<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        while let Some(&hop) = self.hops()?.last() {
            // It is gone if a later one has come since.
            if let Some(record) = load(&self.record_path(hop))? {
                return Ok(Some(record));
            }
        }
        Ok(None)
    }

    /// Differs whenever [`Self::latest`] does, as long as the file that comes with it is kept open.
    pub fn edition(&self) -> Option<(u64, File)> {
        let file = File::open(self.record_path(*self.hops().ok()?.last()?)).ok()?;
        Some((file.metadata().ok()?.ino(), file))
    }

    pub fn remove_visit(&self, hop: u32) -> io::Result<()> {
        self.discard(hop, &Part::ALL)?;
        remove(&self.record_path(hop))
    }

    pub fn remove_if_empty(&self) {
        let _ = fs::remove_dir(&self.folder);
    }

    fn replies(&self, hop: u32) -> PathBuf {
        self.folder.join(format!("{hop}.replies"))
    }

    /// What a granted command answered to `call` in an earlier attempt at the visit.
    pub fn reply(&self, hop: u32, call: &str) -> io::Result<Option<Vec<u8>>> {
        fs::read(self.replies(hop).join(call)).map(Some).or_else(ignore_absence)
    }

    pub fn keep_reply(&self, hop: u32, call: &str, reply: &[u8]) -> Result<()> {
        let _lock = disk::lock_folder(&self.replies(hop))?;
        disk::store_bytes(&self.replies(hop).join(call), reply)
    }

    pub fn discard_replies(&self, hop: u32) -> io::Result<()> {
        fs::remove_dir_all(self.replies(hop)).or_else(ignore_absence)
    }

    pub fn kill_mark(&self) -> PathBuf {
        self.folder.join("kill")
    }

    pub fn mark_killed(&self) -> io::Result<()> {
        File::create(self.kill_mark())?;
        self.sync()
    }

    /// How the journey ended elsewhere, if that has been seen from here.
    pub fn known_end<T: DeserializeOwned>(&self) -> Option<T> {
        load(&self.folder.join("end")).ok().flatten()
    }

    /// Only saves asking again, so it may be lost.
    pub fn note_end(&self, end: &impl Serialize) {
        let _ = disk::replace(&self.folder.join("end"), end);
    }

    /// When a file was last made or replaced here.
    pub fn changed(&self) -> io::Result<Time> {
        Ok(Time(fs::metadata(&self.folder)?.modified()?))
    }

    /// The room that its visits take, in whole blocks, with their folder.
    pub fn size(&self) -> u64 {
        let files = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let sizes = files
            .filter(|file| !file.file_name().to_string_lossy().ends_with(promise::SUFFIX))
            .filter_map(|file| Some(file.metadata().ok()?.len().next_multiple_of(BLOCK)));
        sizes.reduce(|sum, size| sum + size).map_or(0, |sum| sum + BLOCK)
    }

    /// The records go first, so that none is ever left without its archive.
    pub(super) fn remove(&self) -> io::Result<()> {
        self.hops()?.into_iter().try_for_each(|hop| remove(&self.record_path(hop)))?;
        fs::remove_dir_all(&self.folder).or_else(ignore_absence)
    }
}
