//! The mechanisms' state on disk: one file for a journey and all its descendants.
//!
//! Each change appends a line, which takes one flush, and the last whole line counts. A visit
//! holds the file's lock while it judges an event, so relatives that run at once see one history.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use dago_agent::Id;
use dago_common::disk;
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

pub struct StateFile {
    path: PathBuf,
    file: File,
    saved: Saved,
    /// The file's length when `saved` was read or written.
    length: Option<u64>,
}

impl StateFile {
    pub fn open(home: &Home, forebear: &Id) -> Result<Self> {
        drop(disk::lock_folder(&home.mechanisms())?);
        let path = home.mechanisms().join(forebear.as_str());
        let file = open(&path)?;
        file.set_modified(Time::now().0)?;
        Ok(Self { path, file, saved: Saved::default(), length: None })
    }

    /// Takes the lock, and brings `state` up to date.
    pub fn lock(&mut self, rules: &Rules, state: &mut State, watch: Watch) -> Result<()> {
        let length = loop {
            match self.file.try_lock() {
                Err(TryLockError::WouldBlock) => wait::sleep(Duration::from_millis(1), watch)?,
                Err(TryLockError::Error(error)) => return Err(error.into()),
                Ok(()) => match self.file.metadata()? {
                    found if found.nlink() > 0 => break found.len(),
                    _ => (self.file, self.length) = (open(&self.path)?, None),
                },
            }
        };
        if self.length != Some(length) {
            self.saved = self.read(length).context("can't read the mechanisms' state")?;
            *state = State::restore(rules, &self.saved)?;
            self.length = Some(length);
        }
        Ok(())
    }

    pub fn unlock(&self) {
        let _ = self.file.unlock();
    }

    fn read(&self, length: u64) -> Result<Saved> {
        let mut bytes = vec![0; length as usize];
        self.file.read_exact_at(&mut bytes, 0)?;
        // No event went ahead on a line that a crash has torn.
        let whole = |line| serde_json::from_slice::<Line<serde_json::Value>>(line).ok();
        let Some(Line { version, state }) = bytes.rsplit(|&byte| byte == b'\n').find_map(whole)
        else {
            return Ok(Saved::default());
        };
        ensure!(version <= VERSION, "it has format {version}, from a later DAGO; upgrade this one");
        Ok(serde_json::from_value(state)?)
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
            let mut file = open(&new)?;
            file.lock().and_then(|()| file.write_all(&line)).and_then(|()| file.sync_all())?;
            fs::rename(new, &self.path)?;
            (self.file, length) = (file, 0);
        } else {
            self.file.write_all(&line)?;
            durably.then(|| self.file.sync_data()).transpose()?;
        }
        if length == 0 {
            self.path.parent().map(disk::sync).transpose()?;
        }
        self.length = Some(length + line.len() as u64);
        Ok(())
    }

    /// Forgets the families that have not been here for `age`, unless they are `wanted`.
    pub fn expire(home: &Home, age: Duration, wanted: impl Fn(&str) -> bool) -> Result<()> {
        for name in disk::names(&home.mechanisms())? {
            let path = home.mechanisms().join(&name);
            let changed = fs::metadata(&path).and_then(|found| found.modified());
            if changed.is_ok_and(|changed| Time(changed).age() > age) && !wanted(&name) {
                disk::remove(&path)?;
            }
        }
        Ok(())
    }
}

impl Drop for StateFile {
    fn drop(&mut self) {
        let is_unused = |found: fs::Metadata| found.len() == 0 && found.nlink() > 0;
        if self.file.try_lock().is_ok() && self.file.metadata().is_ok_and(is_unused) {
            let _ = disk::remove(&self.path);
        }
    }
}

fn open(path: &Path) -> Result<File> {
    let file = File::options().read(true).append(true).create(true).open(path);
    file.with_context(|| format!("can't open {}", path.display()))
}
