//! One journey's folder. The files of a visit start with its hop count.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use dago_common::disk::{self, Damaged, ignore_absence, load, names, remove, store, sync};
use dago_common::units::Time;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{BLOCK, Record, Sender, checksum, promise};

/// Empty files whose names say who owns a journey and who else may ask about it.
const OWNER: &str = "owner.";
const KEY: &str = "key.";
/// An empty file that is made once a visit's record is on disk, and removed before it. It tells a
/// record that has been deleted from one that was never written.
const SAVED: &str = ".saved";
const FRESH: Duration = Duration::from_secs(60);

/// A visit's files besides its record.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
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

    pub(super) fn writing<T>(&self, outcome: io::Result<T>) -> Result<T> {
        disk::writing(&self.folder, outcome)
    }

    pub fn create(&self) -> Result<()> {
        self.writing(disk::make_private_folder(&self.folder))?;
        self.writing(self.folder.parent().map_or(Ok(()), sync))
    }

    /// Makes sure of what a process that crashed may have written and not synced.
    pub fn sync(&self) -> Result<()> {
        self.writing(sync(&self.folder))
    }

    /// [`Self::sync`] for a visit's first record, unless its mark shows that this is done.
    pub fn sync_arrival(&self, hop: u32) -> Result<()> {
        if self.saved_mark(hop).exists() { Ok(()) } else { self.sync() }
    }

    /// Notes whose it is where damage to its record can't hide that. Without these notes, only the
    /// account could remove it then.
    pub fn note_keys(&self, record: &Record) {
        let keys = record.sender.into_iter().chain(record.envelope.signer());
        let others = keys.map(|key| key.to_string()).filter(|key| *key != record.envelope.owner);
        for (kind, key) in
            others.map(|key| (KEY, key)).chain([(OWNER, record.envelope.owner.clone())])
        {
            let _ = File::create(self.folder.join(format!("{kind}{}", Sender::of(&key))));
        }
    }

    pub fn is_noted(&self, key: &Sender) -> bool {
        [OWNER, KEY].iter().any(|kind| self.folder.join(format!("{kind}{key}")).exists())
    }

    pub fn noted_owner(&self) -> Option<Sender> {
        let names = names(&self.folder).ok()?;
        names.iter().find_map(|name| Some(Sender(name.strip_prefix(OWNER)?.to_owned())))
    }

    pub fn path(&self, hop: u32, part: Part) -> PathBuf {
        self.folder.join(format!("{hop}.{}", part.suffix()))
    }

    pub fn open(&self, hop: u32, part: Part) -> Result<File> {
        let path = self.path(hop, part);
        File::open(&path).map_err(|error| disk::unreadable(&path, error))
    }

    /// Makes the file if it is absent.
    pub fn open_to_write(&self, hop: u32, part: Part) -> Result<File> {
        let path = self.path(hop, part);
        let opened =
            File::options().read(true).write(true).create(true).truncate(false).open(&path);
        disk::writing(&path, opened)
    }

    pub fn discard(&self, hop: u32, parts: &[Part]) -> Result<()> {
        self.writing(parts.iter().try_for_each(|&part| remove(&self.path(hop, part))))
    }

    fn record_path(&self, hop: u32) -> PathBuf {
        self.folder.join(format!("{hop}.json"))
    }

    fn saved_mark(&self, hop: u32) -> PathBuf {
        self.folder.join(format!("{hop}{SAVED}"))
    }

    pub fn load(&self, hop: u32) -> Result<Option<Record>> {
        let (path, is_saved) = (self.record_path(hop), || self.saved_mark(hop).exists());
        let was_saved = is_saved();
        let record: Option<Record> = load(&path).map_err(Damaged::mended_by(checksum::FIX))?;
        // The visit may be stored or removed at any moment, so the mark must be there at both times.
        if record.is_none() && was_saved && is_saved() {
            bail!(Damaged { path, why: "it is missing".into(), fix: checksum::FIX });
        }
        ensure!(
            record.as_ref().is_none_or(|record| record.envelope.is_consistent()),
            Damaged {
                path,
                why: "its trail does not match its hop count".into(),
                fix: checksum::FIX
            }
        );
        Ok(record)
    }

    /// Whether a `file` that `record` names needs no reading to be trusted: it has not been written since
    /// the record was, and that was a moment ago. So no hop of a quick journey reads all that it has kept.
    pub(super) fn is_fresh(&self, record: &Record, file: &Path) -> bool {
        let written = |path: &Path| path.metadata().and_then(|found| found.modified()).ok();
        let times = written(file).zip(written(&self.record_path(record.envelope.hop)));
        times.is_some_and(|(file, record)| file <= record && Time(record).age() < FRESH)
    }

    pub fn save(&self, record: &Record) -> Result<()> {
        store(&self.record_path(record.envelope.hop), record)?;
        let _ = File::create_new(self.saved_mark(record.envelope.hop));
        Ok(())
    }

    /// The visits that have a record, or should have, in order.
    pub fn hops(&self) -> io::Result<Vec<u32>> {
        self.numbered(&[".json", SAVED])
    }

    pub(super) fn numbered(&self, suffixes: &[&str]) -> io::Result<Vec<u32>> {
        let number =
            |name: &String| suffixes.iter().find_map(|end| name.strip_suffix(end)?.parse().ok());
        let mut hops: Vec<u32> = names(&self.folder)?.iter().filter_map(number).collect();
        hops.sort();
        hops.dedup();
        Ok(hops)
    }

    /// The last visit that this host has accepted.
    pub fn latest(&self) -> Result<Option<Record>> {
        while let Some(&hop) = self.hops()?.last() {
            // It is gone if a later one has come since.
            if let Some(record) = self.load(hop)? {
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

    pub fn remove_visit(&self, hop: u32) -> Result<()> {
        self.discard(hop, &Part::ALL)?;
        self.remove_record(hop)
    }

    fn remove_record(&self, hop: u32) -> Result<()> {
        self.writing(remove(&self.saved_mark(hop)).and_then(|()| remove(&self.record_path(hop))))
    }

    pub fn remove_if_empty(&self) {
        let _ = fs::remove_dir(&self.folder);
    }

    fn replies(&self, hop: u32) -> PathBuf {
        self.folder.join(format!("{hop}.replies"))
    }

    /// What a granted command answered to `call` in an earlier attempt at the visit.
    pub fn reply(&self, hop: u32, call: &str) -> Result<Option<Vec<u8>>> {
        let path = self.replies(hop).join(call);
        let read = fs::read(&path).map(Some).or_else(ignore_absence);
        let Some(bytes) = read.map_err(|error| disk::unreadable(&path, error))? else {
            return Ok(None);
        };
        // DAGO's first release stored no checksum. A reply starts with its status, which is 0.
        let reply = if bytes.starts_with(b"0\0") {
            &bytes[..]
        } else {
            bytes.get(65..).unwrap_or_default()
        };
        let (why, fix) = ("its bytes have changed".into(), checksum::FIX);
        ensure!(
            reply.starts_with(b"0\0") && (reply == bytes || with_checksum(reply) == bytes),
            Damaged { path, why, fix }
        );
        Ok(Some(reply.to_owned()))
    }

    pub fn check_replies(&self, hop: u32) -> Result<()> {
        let mut calls = names(&self.replies(hop))?.into_iter().filter(|name| !name.contains('.'));
        calls.try_for_each(|call| self.reply(hop, &call).map(drop))
    }

    pub fn keep_reply(&self, hop: u32, call: &str, reply: &[u8]) -> Result<()> {
        let _lock = disk::lock_folder(&self.replies(hop))?;
        disk::store_bytes(&self.replies(hop).join(call), &with_checksum(reply))
    }

    pub fn discard_replies(&self, hop: u32) -> Result<()> {
        self.writing(fs::remove_dir_all(self.replies(hop)).or_else(ignore_absence))
    }

    pub fn kill_mark(&self) -> PathBuf {
        self.folder.join("kill")
    }

    pub fn mark_killed(&self) -> Result<()> {
        self.writing(File::create(self.kill_mark()))?;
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
    pub(super) fn remove(&self) -> Result<()> {
        self.hops()?.into_iter().try_for_each(|hop| self.remove_record(hop))?;
        self.writing(fs::remove_dir_all(&self.folder).or_else(ignore_absence))
    }
}

fn with_checksum(bytes: &[u8]) -> Vec<u8> {
    [blake3::hash(bytes).to_hex().as_bytes(), b"\n", bytes].concat()
}
