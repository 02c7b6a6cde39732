//! One owner's sandboxes on disk. A live one has `NAME.json`, which its supervisor keeps locked, and
//! `NAME.sock`. Of those that have ended, only a line in `ended` is left.
//!
//! Nothing here is synced: no sandbox outlives the machine's memory.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Error, Result, bail};
use dago_agent::{Id, Key};
use dago_common::disk::{self, Damaged, writing};
use dago_common::units::Time;
use dago_wire::sandbox::{Cause, Creation, End, Listed};
use serde::{Deserialize, Serialize};

use super::{Owner, Refusal, check_name};
use crate::Home;
use crate::spool::Sender;

const VERSION: u32 = 1;
const DEFAULT_IDLE: Duration = Duration::from_secs(30 * 60);
/// Past this size, the older half of `ended` is dropped. It then still has some 800 lines.
const MAX_ENDED: usize = 256 << 10;
/// The folder of [`Owner::Account`]. No key has this name.
const ACCOUNT: &str = "local";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    pub name: String,
    pub id: Id,
    pub created: Time,
    pub idle_ms: u64,
    pub key: Option<Key>,
    pub tier: String,
    pub memory: u64,
    /// Where its supervisor runs, since machines may share a home.
    pub machine: String,
    pub pid: u32,
    /// The parent of its jail's cgroup.
    pub cgroup: Option<PathBuf>,
    /// Whether it waits for its Slurm job.
    #[serde(default)]
    pub is_pending: bool,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    body: T,
}

#[derive(Serialize, Deserialize)]
struct Ended {
    name: String,
    #[serde(flatten)]
    end: End,
}

impl Record {
    /// Of the account's own sandbox, whose process this is.
    pub(crate) fn of(creation: &Creation, id: Id, tier: String, memory: u64) -> Self {
        Self {
            name: creation.name.clone(),
            id,
            created: Time::now(),
            idle_ms: creation.idle_ms.unwrap_or(DEFAULT_IDLE.as_millis() as u64),
            key: None,
            tier,
            memory,
            machine: crate::machine_name(),
            pid: std::process::id(),
            cgroup: None,
            is_pending: creation.slurm.is_some(),
        }
    }

    pub(super) fn listed(&self) -> Listed {
        let Self { name, id, created, idle_ms, .. } = self;
        Listed {
            name: name.clone(),
            id: id.to_string(),
            created: created.to_string(),
            idle_ms: *idle_ms,
            pending: self.is_pending,
        }
    }
}

pub(super) enum Found {
    Alive(UnixStream),
    Ended(End),
}

pub(super) fn missing(name: &str) -> Error {
    Refusal(Cause::Missing, format!("there is no sandbox {name}; `dago sandbox ls` lists them"))
        .into()
}

#[derive(Clone)]
pub(super) struct Folder(PathBuf);

impl Folder {
    pub fn of(home: &Home, owner: Owner) -> Self {
        Self(home.sandboxes().join(match owner {
            Owner::Account => ACCOUNT.to_owned(),
            Owner::Key(key) => Sender::of(&key.to_string()).to_string(),
        }))
    }

    pub fn all(home: &Home) -> Vec<Self> {
        let names = disk::names(&home.sandboxes()).unwrap_or_default();
        names.into_iter().map(|name| Self(home.sandboxes().join(name))).collect()
    }

    fn file(&self, name: &str, kind: &str) -> PathBuf {
        self.0.join(format!("{name}.{kind}"))
    }

    /// The folder's own path may be too long for a socket's address.
    fn at_socket<T>(&self, name: &str, act: fn(String) -> io::Result<T>) -> io::Result<T> {
        let folder = File::open(&self.0)?;
        act(format!("/proc/self/fd/{}/{name}.sock", folder.as_raw_fd()))
    }

    pub fn find(&self, name: &str) -> Result<Found> {
        check_name(name)?;
        // A supervisor that has been killed closes its socket a moment before it drops its lock.
        for attempt in 0.. {
            let error = match self.at_socket(name, UnixStream::connect) {
                Ok(socket) => return Ok(Found::Alive(socket)),
                Err(_) if !self.0.exists() => break,
                Err(error) => error,
            };
            let lock = disk::lock_folder(&self.0)?;
            let Some(Record { machine, .. }) = self.live(name)? else {
                return self.ending(name).map(Found::Ended).ok_or_else(|| missing(name));
            };
            drop(lock);
            if machine != crate::machine_name() {
                bail!(
                    "the sandbox {name} is on the machine {machine}, which shares this home; use it there"
                );
            } else if attempt == 500 {
                return Err(error).with_context(|| format!("can't reach the sandbox {name}"));
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Err(missing(name))
    }

    /// The record of a sandbox that is alive. What a dead supervisor has left is cleared away. The
    /// folder must be locked.
    fn live(&self, name: &str) -> Result<Option<Record>> {
        let path = self.file(name, "json");
        let file = match File::options().read(true).write(true).open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => writing(&path, opened)?,
        };
        let record = serde_json::from_slice::<Record>(&fs::read(&path)?);
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => {
                let fix = "the sandbox still runs; copy out what you need, and end it with `dago sandbox rm`";
                return Ok(Some(record.map_err(|why| Damaged {
                    path,
                    why: why.to_string(),
                    fix,
                })?));
            }
            Err(TryLockError::Error(error)) => return writing(&path, Err(error)),
            Ok(()) => {}
        }
        if let Ok(Record { cgroup: Some(parent), pid, .. }) = record {
            dago_jail::remove_cgroup_of(&parent, pid);
        }
        let end = End {
            reason: "supervisor_killed".into(),
            message: "then or soon after, its supervisor was killed or the machine went down"
                .into(),
            time: Time(file.metadata()?.modified()?).to_string(),
        };
        self.clear(name, Some(&end)).map(|()| None)
    }

    /// The name is free afterwards, even if there is no room to write down why.
    fn clear(&self, name: &str, end: Option<&End>) -> Result<()> {
        let _ = end.map(|end| self.add_ending(name, end));
        let mut files = ["sock", "json"].map(|kind| self.file(name, kind)).into_iter();
        files.try_for_each(|path| writing(&path, disk::remove(&path)))
    }

    /// For a sandbox that was on another machine.
    pub fn remember(&self, name: &str, end: &End) -> Result<()> {
        writing(&self.0, disk::make_private_folder(&self.0))?;
        let _lock = disk::lock_folder(&self.0)?;
        self.add_ending(name, end)
    }

    fn add_ending(&self, name: &str, end: &End) -> Result<()> {
        let body = Ended { name: name.into(), end: end.clone() };
        let line = serde_json::to_string(&Versioned { version: VERSION, body })? + "\n";
        let path = self.0.join("ended");
        let mut file = File::options().create(true).append(true).open(&path)?;
        file.write_all(line.as_bytes())?;
        if file.metadata()?.len() > MAX_ENDED as u64 {
            let all = fs::read(&path)?;
            let newer = all[all.len() - MAX_ENDED / 2..].splitn(2, |byte| *byte == b'\n').last();
            disk::store_bytes(&path, newer.unwrap_or_default())?;
        }
        Ok(())
    }

    fn ending(&self, name: &str) -> Option<End> {
        let all = fs::read(self.0.join("ended")).ok()?;
        let mut lines =
            all.rsplit(|byte| *byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok());
        lines.find(|one: &Ended| one.name == name).map(|one| one.end)
    }

    /// Of those that are alive, the oldest first, and by name those that can't be read.
    pub fn records(&self) -> Result<(Vec<Record>, BTreeMap<String, Damaged>)> {
        let (mut records, mut damaged) = (Vec::new(), BTreeMap::new());
        if !self.0.exists() {
            return Ok((records, damaged));
        }
        let (_lock, names) = (disk::lock_folder(&self.0)?, disk::names(&self.0)?);
        for name in names.iter().filter_map(|file| file.strip_suffix(".json")) {
            match self.live(name) {
                Ok(record) => records.extend(record),
                Err(error) => drop(damaged.insert(name.to_owned(), error.downcast()?)),
            }
        }
        records.sort_by(|one, other| (one.created, &one.name).cmp(&(other.created, &other.name)));
        Ok((records, damaged))
    }

    /// Takes the record's name, unless a live sandbox has it.
    pub fn claim(&self, record: &Record) -> Result<(Claim, UnixListener)> {
        let (name, path) = (&record.name, self.file(&record.name, "json"));
        writing(&self.0, disk::make_private_folder(&self.0))?;
        let _lock = disk::lock_folder(&self.0)?;
        if self.live(name)?.is_some() {
            bail!(taken(name));
        }
        let make = || {
            self.clear(name, None)?;
            let file = writing(&path, File::create_new(&path))?;
            file.lock()?;
            writing(&path, write_record(&file, record))?;
            let listener =
                writing(&self.file(name, "sock"), self.at_socket(name, UnixListener::bind))?;
            Ok((Claim { folder: self.clone(), name: name.clone(), file }, listener))
        };
        make().inspect_err(|_: &Error| drop(self.clear(name, None)))
    }
}

/// The folder must be locked, as it is by whoever reads a record.
fn write_record(file: &File, record: &Record) -> io::Result<()> {
    let text = serde_json::to_vec(&Versioned { version: VERSION, body: record })?;
    file.write_all_at(&text, 0).and_then(|()| file.set_len(text.len() as u64))
}

pub fn taken(name: &str) -> Error {
    let words = format!(
        "there is a sandbox {name} already; pick another name, or `dago sandbox rm {name}`"
    );
    Refusal(Cause::Taken, words).into()
}

/// A name that is ours.
pub(crate) struct Claim {
    folder: Folder,
    name: String,
    file: File,
}

impl Claim {
    /// Returns what notes that the supervisor is alive, for whoever later finds it dead.
    pub fn sign_of_life(&self) -> io::Result<impl Fn() + use<>> {
        let file = self.file.try_clone()?;
        Ok(move || drop(file.set_modified(SystemTime::now())))
    }

    pub fn update(&self, record: &Record) -> Result<()> {
        let _lock = disk::lock_folder(&self.folder.0)?;
        writing(&self.folder.file(&self.name, "json"), write_record(&self.file, record))
    }

    /// With no `end`, it is as if there had never been a sandbox.
    pub fn release(self, end: Option<&End>) -> Result<()> {
        let _lock = disk::lock_folder(&self.folder.0)?;
        self.folder.clear(&self.name, end)
    }
}
