//! The values of the standard variables, for the agent and for the mechanisms alike.

use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use dago_rules::StandardVariable::{self, *};

use super::Visit;
use crate::admission::Admission;
use crate::services::credits::Ledger;
use crate::services::keys;

impl Visit<'_> {
    pub fn standard_variable(&self, variable: StandardVariable) -> Result<String> {
        let (host, Admission { trust, terms, .. }) = (self.host, self.admission);
        let seconds = |time: Duration| time.as_secs_f64().ceil().to_string();
        Ok(match variable {
            Version => {
                concat!(env!("CARGO_PKG_VERSION_MAJOR"), ".", env!("CARGO_PKG_VERSION_MINOR"))
                    .into()
            }
            Location => host.name().into(),
            Owner => host.owner(),
            Greet => host.config.greet(),
            CryptMethods => "age ssh".into(),
            AuthMethods => "sshsig ssh".into(),
            Time => UNIX_EPOCH.elapsed()?.as_secs().to_string(),
            Recipient => keys::host_identity(&host.home)?.to_public().to_string(),
            IdNumber => self.number.to_string(),
            Tier => trust.tier.clone(),
            Credits => {
                trust.owner.map_or(Ok(0), |key| Ledger::of(&host.home).balance(key))?.to_string()
            }
            Hops => terms.max_hops.saturating_sub(self.hop).to_string(),
            Children => self.children_left.to_string(),
            CpuTime => seconds(self.supervisor.remaining()?.cpu_time),
            WallTime => seconds(self.supervisor.remaining()?.wall_time),
            Memory => self.supervisor.remaining()?.memory.to_string(),
            Storage | BytesFree => self.supervisor.remaining()?.storage.to_string(),
        })
    }
}
