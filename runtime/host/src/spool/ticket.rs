//! Tickets: an empty file for each visit that is not finished. They are the queue, and the only
//! place that recovery looks. The process that works on a visit holds its ticket's lock.

use std::fmt;
use std::fs::{self, File, TryLockError};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Error, Result, bail};
use dago_agent::{Envelope, Id};
use dago_common::disk::{names, remove, sync, writing};

use super::{Lock, Part, Sender, Spool};

/// Only a hint for the dispatcher: the visit's record has the truth.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Stage {
    /// Room is kept for it, and it has not been accepted.
    Incoming,
    /// It waits for one of `max_agents` places, and has no process.
    Queued,
    Running,
    /// It has left the jail, and a hop or a mail is still to be made.
    Sending,
    /// It keeps one of `max_agents` places for a sandbox, which has no record in the spool.
    Sandbox,
}

impl Stage {
    pub fn has_jail(self) -> bool {
        matches!(self, Self::Running | Self::Sandbox)
    }
}

const STAGES: [(Stage, &str); 5] = [
    (Stage::Incoming, "incoming"),
    (Stage::Queued, "queued"),
    (Stage::Running, "running"),
    (Stage::Sending, "sending"),
    (Stage::Sandbox, "sandbox"),
];

/// A ticket's name, which is all that it holds.
#[derive(Debug, Clone)]
pub struct Label {
    /// Its place in the queue.
    pub stamp: u64,
    pub id: Id,
    pub hop: u32,
    pub sender: Sender,
    pub bytes: u64,
    pub stage: Stage,
}

impl fmt::Display for Label {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { stamp, id, hop, sender, bytes, stage } = self;
        let (_, stage) = STAGES.iter().find(|(known, _)| known == stage).ok_or(fmt::Error)?;
        write!(out, "{stamp}.{id}.{hop}.{sender}.{bytes}.{stage}")
    }
}

impl FromStr for Label {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let [stamp, id, hop, sender, bytes, stage] = text.split('.').collect::<Vec<_>>()[..] else {
            bail!("{text:?} is not a ticket");
        };
        Ok(Self {
            stamp: stamp.parse()?,
            id: id.parse()?,
            hop: hop.parse()?,
            sender: Sender(sender.to_owned()),
            bytes: bytes.parse()?,
            stage: STAGES.iter().find(|(_, name)| *name == stage).context("unknown stage")?.0,
        })
    }
}

/// A ticket whose lock we hold.
pub struct Ticket {
    pub label: Label,
    root: PathBuf,
    file: File,
}

impl Spool {
    /// In the order of the queue.
    pub fn tickets(&self, _: &Lock) -> Result<Vec<Label>> {
        let names = names(&self.root.join("tickets"))?;
        let mut labels: Vec<Label> = names.iter().filter_map(|name| name.parse().ok()).collect();
        labels.sort_by_key(|label| label.stamp);
        Ok(labels)
    }

    /// A ticket behind all of `others`.
    pub fn issue(
        &self,
        _: &Lock,
        others: &[Label],
        envelope: &Envelope,
        bytes: u64,
    ) -> Result<Ticket> {
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
        let label = Label {
            stamp: others.last().map_or(now, |last| now.max(last.stamp + 1)),
            id: envelope.id(),
            hop: envelope.hop,
            sender: Sender::of(&envelope.owner),
            bytes,
            stage: Stage::Incoming,
        };
        let path = self.root.join("tickets").join(label.to_string());
        let file = writing(&path, File::create_new(&path))?;
        file.lock()?;
        Ok(self.adopt(label, file))
    }

    /// `None` if a live process holds it.
    pub fn take(&self, _: &Lock, label: &Label) -> Result<Option<Ticket>> {
        let path = self.root.join("tickets").join(label.to_string());
        let file = writing(&path, File::options().read(true).write(true).open(&path))?;
        match file.try_lock() {
            Ok(()) => Ok(Some(self.adopt(label.clone(), file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => writing(&path, Err(error)),
        }
    }

    /// A ticket that was passed to us as an open, locked `file`.
    pub fn adopt(&self, label: Label, file: File) -> Ticket {
        Ticket { label, root: self.root.clone(), file }
    }
}

impl Ticket {
    fn path(&self, label: &Label) -> PathBuf {
        self.root.join("tickets").join(label.to_string())
    }

    /// It must be on disk before its visit's record is, or a crash could hide the visit.
    pub fn sync(&self) -> Result<()> {
        writing(&self.path(&self.label), sync(&self.root.join("tickets")))
    }

    /// Where a file waits until its visit is accepted.
    pub fn incoming(&self, part: Part) -> PathBuf {
        self.root.join("incoming").join(format!("{}.{}", self.label.stamp, part.suffix()))
    }

    pub fn relabel(&mut self, lock: &Lock, stage: Stage, bytes: u64) -> Result<()> {
        self.rename(lock, Label { stage, bytes, ..self.label.clone() })
    }

    pub fn rename(&mut self, _: &Lock, label: Label) -> Result<()> {
        writing(&self.path(&label), fs::rename(self.path(&self.label), self.path(&label)))?;
        self.label = label;
        Ok(())
    }

    pub fn restage(&mut self, lock: &Lock, stage: Stage) -> Result<()> {
        self.relabel(lock, stage, self.label.bytes)
    }

    pub fn into_file(self) -> File {
        self.file
    }

    pub fn remove(self, _: &Lock) -> Result<()> {
        let mut files =
            Part::ALL.map(|part| self.incoming(part)).into_iter().chain([self.path(&self.label)]);
        files.try_for_each(|file| writing(&file, remove(&file)))
    }
}
