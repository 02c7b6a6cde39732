//! What this machine can give a jail, and what it lacks.

use std::fmt;
use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::delegation;
use super::ids::{self, Ids, UidRange};

/// A protection that a machine may lack.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protection {
    Cgroup,
    Subuid,
    Linger,
}

impl Protection {
    /// What running without it means.
    pub fn loss(self) -> &'static str {
        match self {
            Self::Cgroup => {
                "--cpu is not held, and the limits on memory and CPU time stop accidents but not \
                 a determined agent"
            }
            Self::Subuid => "the agent runs under the caller's own UID and groups",
            Self::Linger => "agents die when the account's last session ends",
        }
    }
}

impl fmt::Display for Protection {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::Cgroup => "cgroup",
            Self::Subuid => "subuid",
            Self::Linger => "linger",
        })
    }
}

/// A protection that is not in force.
#[derive(Debug, Clone)]
pub struct Missing {
    pub protection: Protection,
    /// The cause, and its fix.
    pub why: String,
}

pub struct Machine {
    pub(super) ids: Ids,
    /// The cgroup under which jails get theirs.
    pub(super) cgroup: Option<PathBuf>,
    /// The account's copy of the shim.
    pub(super) shim: Option<PathBuf>,
    pub missing: Vec<Missing>,
}

impl Machine {
    /// Finds the best that there is. This may move the calling process to another cgroup.
    /// `unattended` says that jails must outlive the caller's login.
    pub fn probe(uids: Option<UidRange>, unattended: bool) -> Result<Self> {
        let mut missing = Vec::new();
        let mut lack = |protection, why| missing.push(Missing { protection, why });
        let cgroup =
            delegation::find().map_err(|why| lack(Protection::Cgroup, format!("{why:#}"))).ok();
        if let Some(why) = unattended.then(delegation::ends_at_logout).flatten() {
            lack(Protection::Linger, why);
        }
        let ids = ids::find(uids)?.unwrap_or_else(|why| {
            lack(Protection::Subuid, why);
            Ids::Own
        });
        Ok(Self { ids, cgroup, shim: super::shim::keep(), missing })
    }
}
