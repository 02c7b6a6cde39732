//! The mechanisms' state on disk: one file for a journey and all its descendants.
//!
//! Each change appends a line, which takes one flush, and the last whole line counts. A visit
//! holds the file's lock while it judges an event, so relatives that run at once see one history.
//! A second file says how much of the first is known to be on disk. That tells damage, which would
//! make the mechanisms forget, from a line that a crash has torn.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use dago_agent::Id;
use dago_common::disk::{self, Damaged};
use dago_common::units::Time;
use dago_common::wait::{self, Watch};
use dago_rules::mechanisms::{Rules, Saved, State};
use serde::{Deserialize, Serialize};

use crate::Home;

const VERSION: u32 = 1;
/// A longer file is started anew.
const MAX_BYTES: u64 = 256 << 10;

#[derive(Serialize, Deserialize)]
struct Line<T> {
    version: u32,
    state: T,
}

#[derive(Default, Serialize, Deserialize)]
struct Synced {
    bytes: u64,
}

pub struct StateFile {
    path: PathBuf,
    file: File,
    saved: Saved,
    /// The file's length when `saved` was read or written.
    length: Option<u64>,
    /// Its length at our last flush.
    synced: Option<u64>,
}

impl StateFile {
    pub fn open(home: &Home, forebear: &Id) -> Result<Self> {
        drop(disk::lock_folder(&home.mechanisms())?);
        let path = home.mechanisms().join(forebear.as_str());
        // Removing the file is the way to clear damage.
        (!path.exists()).then(|| disk::remove(&synced_path(&path))).transpose()?;
        let file = open(&path)?;
        file.set_modified(Time::now().0)?;
        Ok(Self { path, file, saved: Saved::default(), length: None, synced: None })
    }

    /// Takes the lock, and brings `state` up to date.
    pub fn lock(&mut self, rules: &Rules, state: &mut State, watch: Watch) -> Result<()> {
        let length = loop {
            match self.file.try_lock() {
                Err(TryLockError::WouldBlock) => wait::sleep(Duration::from_millis(1), watch)?,
                Err(TryLockError::Error(error)) => return Err(error.into()),
                Ok(()) => match self.file.metadata()? {
                    found if found.nlink() > 0 => break found.len(),
                    _ => (self.file, self.length, self.synced) = (open(&self.path)?, None, None),
                },
            }
        };
        if self.length != Some(length) {
            self.saved =
                read(&self.path, &self.file).context("can't read the mechanisms' state")?;
            *state = State::restore(rules, &self.saved)?;
            self.length = Some(length);
        }
        Ok(())
    }

    pub fn unlock(&self) {
        let _ = self.file.unlock();
    }

    /// Of any file in the mechanisms' folder.
    pub fn check(path: &Path) -> Result<()> {
        let Some(file) = File::open(path).ok().filter(|_| path.extension().is_none()) else {
            return Ok(());
        };
        file.lock_shared()?;
        if file.metadata()?.nlink() == 0 { Ok(()) } else { read(path, &file).map(drop) }
    }

    /// Writes `state` if it has changed. With `durably`, returns once it is on disk.
    pub fn save(&mut self, rules: &Rules, state: &mut State, durably: bool) -> Result<()> {
        if !state.has_changed() {
            return Ok(());
        }
        state.save(rules, &mut self.saved);
        self.append(durably).context("can't write the mechanisms' state")
    }

    fn append(&mut self, durably: bool) -> Result<()> {
        let line = serde_json::to_vec(&Line { version: VERSION, state: &self.saved })?;
        let line = [b"\n", &line[..]].concat();
        // After a failure, the next event reads what the file really has.
        let mut length = self.length.take().context("an earlier write has failed")?;
        if length > MAX_BYTES {
            let new = self.path.with_extension("new");
            disk::remove(&new)?;
            disk::remove(&synced_path(&self.path))?;
            self.path.parent().map(disk::sync).transpose()?;
            let mut file = open(&new)?;
            file.lock().and_then(|()| file.write_all(&line)).and_then(|()| file.sync_all())?;
            fs::rename(new, &self.path)?;
            (self.file, length, self.synced) = (file, 0, None);
        } else {
            self.file.write_all(&line)?;
            durably.then(|| self.file.sync_data()).transpose()?;
        }
        if length == 0 {
            self.path.parent().map(disk::sync).transpose()?;
        }
        self.length = Some(length + line.len() as u64);
        if durably {
            self.synced = self.length;
        }
        Ok(())
    }

    /// Forgets the families that have not been here for `age`, unless they are `wanted`.
    pub fn expire(home: &Home, age: Duration, wanted: impl Fn(&str) -> bool) -> Result<()> {
        for name in disk::names(&home.mechanisms())? {
            let path = home.mechanisms().join(&name);
            let changed = fs::metadata(&path).and_then(|found| found.modified());
            if changed.is_ok_and(|changed| Time(changed).age() > age)
                && !wanted(name.trim_end_matches(".synced"))
            {
                disk::remove(&path)?;
            }
        }
        Ok(())
    }
}

impl Drop for StateFile {
    fn drop(&mut self) {
        let found = self.file.try_lock().ok().and_then(|()| self.file.metadata().ok());
        let Some(found) = found.filter(|found| found.nlink() > 0) else { return };
        match self.synced {
            Some(bytes) => _ = disk::replace(&synced_path(&self.path), &Synced { bytes }),
            None if found.len() == 0 && !synced_path(&self.path).exists() => {
                _ = disk::remove(&self.path)
            }
            None => {}
        }
    }
}

fn synced_path(path: &Path) -> PathBuf {
    path.with_extension("synced")
}

fn read(path: &Path, file: &File) -> Result<Saved> {
    let mut bytes = vec![0; file.metadata()?.len() as usize];
    file.read_exact_at(&mut bytes, 0)?;
    // No event went ahead on a line that a crash has torn.
    let (mut end, mut last) = (bytes.len(), None);
    for line in bytes.rsplit(|&byte| byte == b'\n') {
        last = serde_json::from_slice::<Line<serde_json::Value>>(line).ok();
        if last.is_some() {
            break;
        }
        end = end.saturating_sub(line.len() + 1);
    }
    let synced: Synced = disk::load(&synced_path(path)).ok().flatten().unwrap_or_default();
    let (why, fix) = (
        format!("only {end} of its {} bytes can be read", synced.bytes),
        "restore it from a backup, or remove it, and the mechanisms forget what that journey has done",
    );
    ensure!(end as u64 >= synced.bytes, Damaged { path: path.to_owned(), why, fix });
    let Some(Line { version, state }) = last else { return Ok(Saved::default()) };
    ensure!(version <= VERSION, "it has format {version}, from a later DAGO; upgrade this one");
    Ok(serde_json::from_value(state)?)
}

fn open(path: &Path) -> Result<File> {
    let file = File::options().read(true).append(true).create(true).open(path);
    file.with_context(|| format!("can't open {}", path.display()))
}
