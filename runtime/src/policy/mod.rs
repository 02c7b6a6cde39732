//! From `host.toml`, flags and requests to an immutable [`Plan`]. All deciding happens here.

mod auditing;
mod authority;
mod choices;
mod config;
mod home;
mod mechanisms;
mod offers;
mod plan;
mod shares;
mod trust;

pub use auditing::Auditing;
pub use config::{Bounds, Config};
pub use home::Home;
pub use offers::{Access, STANDARD_VARIABLES, Scope, Service, Variable};
pub use plan::{Plan, Storage};
pub use trust::{DEFAULT_TIER, Standing};

use anyhow::{Result, bail};

use crate::jail::Machine;

/// A host: its folders and its configuration.
#[derive(Debug, Clone)]
pub struct Host {
    pub home: Home,
    pub config: Config,
}

impl Host {
    pub fn load(home: Home) -> Result<Self> {
        let mut config = Config::load(&home.host_toml())?;
        config.certificates = home.certificates();
        Ok(Self { config, home })
    }

    /// The machine for a jail that nobody watches. A protection that it lacks must be waived.
    pub fn unattended_machine(&self) -> Result<Machine> {
        self.require_waivers(Machine::probe(self.config.uids, true)?)
    }

    /// The machine for a local run. With no `host.toml`, whatever it has will do.
    pub fn local_machine(&self) -> Result<Machine> {
        let machine = Machine::probe(self.config.uids, false)?;
        if self.config.exists { self.require_waivers(machine) } else { Ok(machine) }
    }

    fn require_waivers(&self, machine: Machine) -> Result<Machine> {
        let unwaived =
            machine.missing.iter().filter(|one| !self.config.waive.contains(&one.protection));
        let reasons: Vec<String> =
            unwaived.map(|one| format!("\"{}\" is missing: {}", one.protection, one.why)).collect();
        if !reasons.is_empty() {
            bail!("{}. To run without, name it under `waive` in host.toml", reasons.join(". "));
        }
        Ok(machine)
    }
}
