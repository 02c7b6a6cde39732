//! What a host keeps on disk. Storage only: docs/formats.md has the layout.

mod journey;
mod record;
mod ticket;
mod usage;

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

pub use journey::{Journey, Part};
pub use record::{Pointer, Record, State};
pub use ticket::{Label, Stage, Ticket};
pub use usage::{Sender, Usage};

use crate::agent::{Id, random_hex};
use crate::units::Time;

/// The format of every JSON file that DAGO stores.
const VERSION: u32 = 1;
/// How many refused uploads are remembered for each sender.
const REFUSALS_KEPT: usize = 20;

#[derive(Clone)]
pub struct Spool {
    root: PathBuf,
    /// Tells this host from others, whatever they call it.
    pub host_id: String,
}

/// Held while tickets or the usage change, and while an agent is accepted.
pub struct Lock(File);

#[derive(Serialize, Deserialize)]
struct Identity {
    host_id: String,
}

/// An upload that was refused, for a sender whose client could not show why.
#[derive(Serialize, Deserialize)]
pub struct Refusal {
    pub at: Time,
    pub name: String,
    pub why: String,
}

#[derive(Default, Serialize, Deserialize)]
struct Refusals {
    refusals: Vec<Refusal>,
}

impl Spool {
    /// Makes it if it is not there.
    pub fn open(root: &Path) -> Result<Self> {
        let mut spool = Self { root: root.to_owned(), host_id: String::new() };
        let identity = match load::<Identity>(&root.join("spool.json"))? {
            Some(identity) => identity,
            None => spool.create().with_context(|| format!("can't make {}", root.display()))?,
        };
        spool.host_id = identity.host_id;
        Ok(spool)
    }

    fn create(&self) -> Result<Identity> {
        for folder in ["journeys", "tickets", "incoming", "refusals"] {
            make_private_folder(&self.root.join(folder))?;
        }
        let _lock = self.lock()?;
        let path = self.root.join("spool.json");
        if let Some(identity) = load(&path)? {
            return Ok(identity);
        }
        let identity = Identity { host_id: random_hex() };
        store(&path, &identity)?;
        self.root.parent().map(sync).transpose()?;
        Ok(identity)
    }

    pub fn lock(&self) -> Result<Lock> {
        let file = File::options().append(true).create(true).open(self.root.join("lock"))?;
        file.lock().context("can't lock the spool")?;
        Ok(Lock(file))
    }

    pub fn journey(&self, id: &Id) -> Journey {
        Journey::at(self.root.join("journeys").join(id.as_str()))
    }

    pub fn ids(&self) -> Result<Vec<Id>> {
        Ok(names(&self.root.join("journeys"))?
            .iter()
            .filter_map(|name| name.parse().ok())
            .collect())
    }

    pub fn free_bytes(&self) -> Result<u64> {
        let disk = rustix::fs::statvfs(&self.root)?;
        Ok(disk.f_bavail.saturating_mul(disk.f_frsize))
    }

    /// Where a process that nobody watches says why it gave up. Started anew at 1 MiB.
    pub fn error_log(&self) -> io::Result<File> {
        let file = File::options().append(true).create(true).open(self.root.join("errors.log"))?;
        if file.metadata()?.len() > 1 << 20 {
            file.set_len(0)?;
        }
        Ok(file)
    }

    /// Whether the last sweep is `interval` ago. If so, the caller is the one to sweep.
    pub fn claim_sweep(&self, interval: Duration) -> Result<bool> {
        let lock = self.lock()?;
        let is_due = Time(lock.0.metadata()?.modified()?).age() >= interval;
        if is_due {
            lock.0.set_modified(Time::now().0)?;
        }
        Ok(is_due)
    }

    pub fn refusals(&self, sender: &Sender) -> Result<Vec<Refusal>> {
        Ok(load::<Refusals>(&self.refusals_of(sender))?.unwrap_or_default().refusals)
    }

    pub fn add_refusal(&self, sender: &Sender, refusal: Refusal) -> Result<()> {
        let _lock = self.lock()?;
        let mut refusals = self.refusals(sender)?;
        refusals.insert(0, refusal);
        refusals.truncate(REFUSALS_KEPT);
        store(&self.refusals_of(sender), &Refusals { refusals })
    }

    fn refusals_of(&self, sender: &Sender) -> PathBuf {
        self.root.join("refusals").join(format!("{sender}.json"))
    }

    /// Forgets the refusals of senders who have had none for `retention`.
    pub fn expire_refusals(&self, retention: Duration) -> Result<()> {
        for entry in fs::read_dir(self.root.join("refusals"))? {
            let entry = entry?;
            if Time(entry.metadata()?.modified()?).age() > retention {
                remove(&entry.path())?;
            }
        }
        Ok(())
    }
}

#[derive(Serialize)]
struct Versioned<'a, T> {
    version: u32,
    #[serde(flatten)]
    body: &'a T,
}

/// `None` if there is no such file.
pub fn load<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    #[derive(Deserialize)]
    struct Version {
        version: u32,
    }
    let read = || -> Result<Option<T>> {
        let bytes = match fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            bytes => bytes?,
        };
        let Version { version } = serde_json::from_slice(&bytes)?;
        ensure!(version <= VERSION, "it has format {version}, from a later DAGO; upgrade this one");
        Ok(serde_json::from_slice(&bytes)?)
    };
    read().with_context(|| format!("can't read {}", path.display()))
}

/// Replaces the file at one stroke, and returns once that is on disk. One writer at a time.
pub fn store(path: &Path, body: &impl Serialize) -> Result<()> {
    replace(path, body, File::sync_all)?;
    path.parent().map(sync).transpose()?;
    Ok(())
}

fn replace(path: &Path, body: &impl Serialize, settle: fn(&File) -> io::Result<()>) -> Result<()> {
    let new = path.with_extension("new");
    let write = || {
        let mut file = File::create(&new)?;
        file.write_all(&serde_json::to_vec(&Versioned { version: VERSION, body })?)?;
        settle(&file)?;
        fs::rename(&new, path)
    };
    write()
        .inspect_err(|_| drop(remove(&new)))
        .with_context(|| format!("can't write {}", path.display()))
}

pub fn make_private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

fn remove(path: &Path) -> io::Result<()> {
    fs::remove_file(path).or_else(ignore_absence)
}

fn ignore_absence<T: Default>(error: io::Error) -> io::Result<T> {
    if error.kind() == ErrorKind::NotFound { Ok(T::default()) } else { Err(error) }
}

/// The names in a folder; none if it is absent.
pub fn names(folder: &Path) -> io::Result<Vec<String>> {
    let name =
        |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
    fs::read_dir(folder).and_then(|entries| entries.map(name).collect()).or_else(ignore_absence)
}

/// Whether `error` came of a full disk or quota.
pub fn is_disk_full(error: &anyhow::Error) -> bool {
    let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
    causes.any(|cause| matches!(cause.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded))
}
