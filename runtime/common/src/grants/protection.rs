//! What a jail may have to do without.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A protection that a machine may lack.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protection {
    Cgroup,
    Subuid,
    Linger,
    /// Only a jail that observes can't do without.
    Landlock,
    /// Of [`Self::Cgroup`], only the share of the CPUs.
    Cpu,
    /// Of [`Self::Cgroup`], only the firm limit on memory.
    Memory,
    /// A /proc of the jail's own.
    Proc,
}

impl Protection {
    /// For whoever has waived nothing. `None` if nothing is `missing`.
    pub fn warning(missing: &[Self]) -> Option<String> {
        let losses = Vec::from_iter(missing.iter().map(|one| format!("{one} ({})", one.loss())));
        (!losses.is_empty()).then(|| format!("running without {}", losses.join(" and ")))
    }

    pub fn is_part_of_cgroup(self) -> bool {
        matches!(self, Self::Cpu | Self::Memory)
    }

    /// Whether `waived` allows running without it.
    pub fn is_among(self, waived: &[Self]) -> bool {
        waived.contains(&self) || self.is_part_of_cgroup() && waived.contains(&Self::Cgroup)
    }

    /// What running without it means.
    pub fn loss(self) -> &'static str {
        match self {
            Self::Cgroup => {
                "--cpu is not held, and the limits on memory and CPU time stop accidents but not \
                 a determined agent"
            }
            Self::Subuid => "the agent runs under the caller's own UID and groups",
            Self::Linger => "agents die when the account's last session ends",
            Self::Landlock => "a program under --observe can write to the machine's FIFOs",
            Self::Cpu => "--cpu is not held",
            Self::Memory => "the limit on memory stops accidents but not a determined agent",
            Self::Proc => {
                "the jail sees the names, arguments, sockets and mounts of all processes that DAGO \
                 can, under PIDs that are not its own, and shares the account's budgets, as of inotify"
            }
        }
    }
}

impl fmt::Display for Protection {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::Cgroup => "cgroup",
            Self::Subuid => "subuid",
            Self::Linger => "linger",
            Self::Landlock => "landlock",
            Self::Cpu => "cpu",
            Self::Memory => "memory",
            Self::Proc => "proc",
        })
    }
}
