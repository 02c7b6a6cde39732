//! `[audit]` in `host.toml`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use dago_common::units::Size;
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
}

impl Default for Auditing {
    fn default() -> Self {
        Self { max_size: Size::mebibytes(16), keep: 8, syslog: "/dev/log".into() }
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
