//! Closing a host to arrivals, for maintenance.

use std::fmt;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use dago_common::disk::{self, Damaged};
use dago_common::units::Time;
use serde::{Deserialize, Serialize};

use super::arrival::NoRoom;
use crate::{Home, Host};

/// While this mark is in the spool, the host takes no agents.
#[derive(Serialize, Deserialize)]
pub struct Drain {
    since: Time,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
}

impl Drain {
    fn path(home: &Home) -> PathBuf {
        home.spool().join("drain.json")
    }

    /// A mark that is damaged still counts.
    pub fn of(home: &Home) -> Result<Option<Self>> {
        disk::load(&Self::path(home)).or_else(|error| {
            let Damaged { path, .. } = error.downcast()?;
            let reason = Some(format!("{} is damaged", path.display()));
            Ok(Some(Self { since: Time(path.metadata()?.modified()?), reason }))
        })
    }

    /// A drain that has begun already keeps its time, and its reason unless there is a new one.
    pub fn begin(host: &Host, reason: Option<String>) -> Result<()> {
        let (_lock, home) = (host.spool.lock()?, &host.home);
        let earlier = Self::of(home)?.unwrap_or(Self { since: Time::now(), reason: None });
        disk::store(&Self::path(home), &Self { reason: reason.or(earlier.reason), ..earlier })
    }

    /// Returns whether there was one.
    pub fn end(home: &Home) -> Result<bool> {
        let path = Self::path(home);
        let removed = std::fs::remove_file(&path).and_then(|()| disk::sync(&home.spool()));
        let removed = removed.map(|()| true).or_else(disk::ignore_absence);
        removed.with_context(|| format!("can't remove {}", path.display()))
    }
}

impl fmt::Display for Drain {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "drained for maintenance since {}", self.since)?;
        self.reason.iter().try_for_each(|reason| write!(out, " ({reason})"))
    }
}

/// The refusal is one that may pass, so an agent that can wait does.
pub(crate) fn require_open(host: &Host) -> Result<()> {
    let Some(drain) = Drain::of(&host.home)? else { return Ok(()) };
    bail!(NoRoom(format!("{} is {drain}; try again later", host.config.name)))
}
