//! What comes back from a journey that has ended.

use std::fs::File;
use std::io::{self, Read, Seek};

use anyhow::{Context, Result};
use dago_agent::{Report, sealed};
use dago_archive::returned::Run;
use dago_archive::{scan, stored};
use dago_common::units::Time;
use dago_host::Home;
use dago_host::journey::protocol::{Phase, Status};
use dago_host::services::keys;

use crate::verify::TrailCheck;
use crate::{MAX_ARCHIVE, Observer, temporary_file};

/// A finished journey, collected.
pub struct Finished {
    pub status: Status,
    pub report: Report,
    /// `None` for a run that has no trail, or whose trail is this machine's own.
    pub trail: Option<TrailCheck>,
    /// The final archive if that was asked for, or else only `agent.result`.
    pub(crate) payload: File,
    is_archive: bool,
    /// What went in to a command, if its host was asked for that.
    pub(crate) original: Option<File>,
    /// The result with its sealed parts in the clear.
    opened: Option<File>,
}

impl Finished {
    pub(crate) fn new(status: Status, report: Report, payload: File, is_archive: bool) -> Self {
        Self { status, report, trail: None, payload, is_archive, original: None, opened: None }
    }

    /// Of a run that no spool knows.
    pub(crate) fn of_run(report: Report, archive: Option<File>, is_command: bool) -> Result<Self> {
        let (id, name, why) = (report.id.clone(), String::new(), String::new());
        let status = Status::bare(id, name, Phase::Ended, &report.host, Time::now(), why);
        let (is_archive, payload) = (archive.is_some(), archive.map_or_else(temporary_file, Ok)?);
        Ok(Self::new(Status { is_command, ..status }, report, payload, is_archive))
    }

    pub fn archive(&self) -> Option<&File> {
        self.is_archive.then_some(&self.payload)
    }

    /// The archives from which its home is made up. `original` is what was sent, if that is at hand.
    pub fn run<'a>(&'a self, original: Option<&'a File>) -> Option<Run<'a>> {
        Some(Run {
            returned: self.archive()?,
            original: original.or(self.original.as_ref()),
            is_command: self.status.is_command,
            has_moved: self.status.hop > 0,
        })
    }

    /// Opens sealed results with the key of `home`, which must be that of whoever will see them.
    pub fn unsealed(mut self, home: &Home, observer: &dyn Observer) -> Result<Self> {
        // With a damaged key, what is not sealed can still be shown.
        let unsealed = unseal(self.result()?, home, observer).or_else(|error| {
            let damage: dago_common::disk::Damaged = error.downcast()?;
            observer.warn(&format!("sealed parts stay closed: {damage}"));
            anyhow::Ok(None)
        })?;
        self.opened = unsealed.map(|unsealed| unsealed.text);
        Ok(self)
    }

    pub fn result(&self) -> Result<io::Take<&File>> {
        if let Some(mut opened) = self.opened.as_ref() {
            opened.rewind()?;
            return Ok(opened.take(u64::MAX));
        }
        (&self.payload).rewind()?;
        match self.archive() {
            _ if self.status.is_command => Ok((&self.payload).take(0)),
            Some(archive) => stored::result(archive),
            None => Ok((&self.payload).take(u64::MAX)),
        }
    }
}

/// An archive that another machine wrote, after it has passed the scanner.
pub(crate) fn scanned(received: impl Read) -> Result<File> {
    let archive = temporary_file()?;
    scan::scan(received, &archive, MAX_ARCHIVE).context("the archive that came back")?;
    Ok(archive)
}

pub struct Unsealed {
    pub text: File,
    /// How many sealed parts could not be opened.
    pub closed: usize,
}

/// `result` with what is sealed for `home` in the clear, unless nothing can be.
pub fn unseal(result: impl Read, home: &Home, observer: &dyn Observer) -> Result<Option<Unsealed>> {
    let Some(identity) = keys::existing_owner_identity(home)? else { return Ok(None) };
    let mut opened = temporary_file()?;
    let closed =
        sealed::open_all(&identity, io::BufReader::new(result), io::BufWriter::new(&opened))?;
    if closed > 0 {
        observer.warn(&format!(
            "{closed} of the sealed parts could not be opened: damaged, saved as UTF-16, or for another key than that in {}",
            home.keys().display()
        ));
    }
    opened.rewind()?;
    Ok(Some(Unsealed { text: opened, closed }))
}
