//! What a host keeps on disk. Storage only: docs/formats.md has the layout.

mod checksum;
mod journey;
mod left;
mod promise;
mod record;
mod ticket;
mod trail;
mod usage;

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result};
use dago_agent::Id;
use dago_common::disk::{
    self, Damaged, load, make_private_folder, names, remove, store, sync, writing,
};
use dago_common::random::random_hex;
use dago_common::units::Time;
use serde::{Deserialize, Serialize};

pub use checksum::{Checksum, Ending};
pub use journey::{Journey, Part};
pub use promise::Promise;
pub use record::{Pointer, Record, State};
pub use ticket::{Label, Stage, Ticket};
pub use usage::{Sender, Usage};

/// How many refused uploads are remembered for each sender.
const REFUSALS_KEPT: usize = 20;
/// The least that a file or a folder takes on disk.
pub const BLOCK: u64 = 4096;

/// Others choose much of a refusal's text. This much of it fits in a block, even as JSON.
fn shorten(text: &str) -> String {
    format!("{text:.600}")
}

#[derive(Clone)]
pub struct Spool {
    root: PathBuf,
    host_id: OnceLock<String>,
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
    pub fn at(root: PathBuf) -> Self {
        Self { root, host_id: OnceLock::new() }
    }

    /// Tells this host from others, whatever they call it. Makes the spool if it is not there.
    pub fn host_id(&self) -> Result<&String> {
        if let Some(known) = self.host_id.get() {
            return Ok(known);
        }
        let identity = match self.identity()? {
            Some(identity) => identity,
            None => self.create().with_context(|| format!("can't make {}", self.root.display()))?,
        };
        Ok(self.host_id.get_or_init(|| identity.host_id))
    }

    fn identity(&self) -> Result<Option<Identity>> {
        let fix = "restore it from a backup. If you remove it instead, the host gets a new ID, and \
                   hops to it that are unconfirmed can't be settled";
        load(&self.root.join("spool.json")).map_err(Damaged::mended_by(fix))
    }

    /// Makes nothing.
    pub fn check_identity(&self) -> Result<()> {
        self.identity().map(drop)
    }

    fn create(&self) -> Result<Identity> {
        for folder in ["journeys", "tickets", "incoming", "refusals"] {
            make_private_folder(&self.root.join(folder))?;
        }
        let _lock = self.take_lock()?;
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
        self.host_id().and_then(|_| self.take_lock())
    }

    fn take_lock(&self) -> Result<Lock> {
        let path = self.root.join("lock");
        let file = writing(&path, File::options().append(true).create(true).open(&path))?;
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

    /// The same for a look at every ticket's lock. It is due if its time can't be read or noted.
    pub fn claim_probe(&self, _: &Lock, interval: Duration) -> bool {
        let mark = self.root.join("probed");
        let age = mark.metadata().and_then(|found| found.modified()).map(|last| last.elapsed());
        let is_due = !matches!(age, Ok(Ok(age)) if age < interval);
        if is_due {
            let _ = File::create(mark).and_then(|file| file.set_modified(Time::now().0));
        }
        is_due
    }

    /// If they can't be read, the one that comes back says so.
    pub fn refusals(&self, sender: &Sender) -> Vec<Refusal> {
        let fix = "it held only your refused uploads, and the next of those replaces it";
        match load::<Refusals>(&self.refusals_of(sender)).map_err(Damaged::mended_by(fix)) {
            Ok(stored) => stored.unwrap_or_default().refusals,
            Err(why) => {
                vec![Refusal { at: Time::now(), name: "-".into(), why: format!("{why:#}") }]
            }
        }
    }

    pub fn add_refusal(&self, sender: &Sender, refusal: Refusal) -> Result<()> {
        let _lock = self.lock()?;
        let stored = load::<Refusals>(&self.refusals_of(sender)).ok().flatten();
        let mut refusals = stored.unwrap_or_default().refusals;
        refusals.insert(0, Refusal { why: shorten(&refusal.why), ..refusal });
        refusals.truncate(REFUSALS_KEPT);
        store(&self.refusals_of(sender), &Refusals { refusals })
    }

    fn refusals_of(&self, sender: &Sender) -> PathBuf {
        self.root.join("refusals").join(format!("{sender}.json"))
    }

    /// Whether a signed journey of this ID has been here, and has been removed.
    pub fn is_spent(&self, id: &Id) -> bool {
        self.root.join("spent").join(id.as_str()).exists()
    }

    /// Leaves an empty file, whose time is that at which the journey's signature `expires`, and one
    /// more whose name says who pays for the two.
    fn mark_spent(&self, id: &Id, payer: &Sender, expires: Time) -> Result<()> {
        let folder = self.root.join("spent");
        let _lock = disk::lock_folder(&folder)?;
        let mark = |name: String| {
            let file = File::create(folder.join(name))?;
            file.set_modified(expires.0).map(|()| file)
        };
        let marked = mark(format!("{id}.{payer}")).and_then(|_| mark(id.to_string())?.sync_all());
        writing(&folder, marked.and_then(|()| sync(&folder)))
    }

    pub fn expire_spent(&self, _: &Lock) -> Result<()> {
        for name in names(&self.root.join("spent"))? {
            let mark = self.root.join("spent").join(name);
            if Time(fs::metadata(&mark)?.modified()?) < Time::now() {
                remove(&mark)?;
            }
        }
        Ok(())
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
