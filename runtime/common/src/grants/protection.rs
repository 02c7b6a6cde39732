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
}

impl Protection {
    /// For whoever has waived nothing. `None` if nothing is `missing`.
    pub fn warning(missing: &[Self]) -> Option<String> {
        let losses = Vec::from_iter(missing.iter().map(|one| format!("{one} ({})", one.loss())));
        (!losses.is_empty()).then(|| format!("running without {}", losses.join(" and ")))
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
        })
    }
}
