//! `[audit]` in `host.toml`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use dago_common::units::{Size, Span};
use serde::Deserialize;

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Auditing {
    /// Of one file.
    pub max_size: Size,
    /// How many older files are kept.
    pub keep: u32,
    /// A datagram socket. Empty for none.
    pub syslog: PathBuf,
    /// How long the code of a reviewed visit is kept, with what was released.
    pub evidence_retention: Span,
    /// One sender may fill a quarter of it.
    pub evidence_max_size: Size,
}

impl Default for Auditing {
    fn default() -> Self {
        Self {
            max_size: Size::mebibytes(16),
            keep: 8,
            syslog: "/dev/log".into(),
            evidence_retention: Span::seconds(365 * 86_400),
            evidence_max_size: Size::mebibytes(32 << 10),
        }
    }
}

impl Auditing {
    pub(super) fn check(&self) -> Result<()> {
        ensure!(self.max_size.0 >= 4096, "audit.max_size must be 4KiB or more");
        ensure!((1..=500).contains(&self.keep), "audit.keep must be from 1 to 500");
        ensure!(
            self.syslog.is_absolute() || self.syslog.as_os_str().is_empty(),
            "audit.syslog must be the absolute path of a socket, or \"\" for none"
        );
        Ok(())
    }
}
