//! What `dago-run` serves: admission, visits, the spool, journeys between hosts, the services that
//! agents call, the audit log, and setting a host up and looking after it. A connection from sshd
//! starts at [`gate`].
//!
//! It runs as the account and holds the host's keys. So it must leave others' archives and TOML to
//! the confined reader, and it knows nothing of flags or the terminal.

pub mod admission;
pub mod audit;
mod certificates;
pub mod disclosure;
pub mod evidence;
pub mod gate;
mod home;
pub mod journey;
pub mod prelude;
pub mod sandbox;
pub mod services;
pub mod setup;
pub mod slurm;
pub mod snapshots;
pub mod spool;
pub mod upkeep;
pub mod visit;

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use dago_common::grants::{Protection, SecretValues, Share};
use dago_common::{lookup, sharing, text};
use dago_jail::{Machine, Spec};
use dago_rules::Config;

use self::certificates::CertificateFolder;
pub use self::home::Home;
use self::spool::Spool;

/// DAGO as one account runs it: a [`Home`], and what is configured and queued there. What the
/// kernel and the account can give its jails is the [`Machine`].
#[derive(Clone)]
pub struct Host {
    pub home: Home,
    pub config: Config,
    pub spool: Spool,
    /// Those that a local caller has given.
    pub secret_values: SecretValues,
    /// What a local caller offers to `attach`, beside the tier's.
    pub attachable: BTreeMap<String, Share>,
}

/// Reads a `host.toml`, which may be absent, with no look at its mechanisms.
pub fn read_config(path: &Path) -> Result<Config> {
    let file = path.display().to_string();
    let bytes = match std::fs::read(path) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            None
        }
        read => Some(read.with_context(|| format!("can't read {file}; let the account read it"))?),
    };
    Config::parse(&file, bytes.as_deref(), &machine_name())
}

/// [`read_config`], which also refuses mechanisms that are wrong or interfere.
pub fn load_config(path: &Path) -> Result<Config> {
    let config = read_config(path)?;
    config
        .check_mechanisms(path, dago_jail::filter_of)
        .with_context(|| path.display().to_string())?;
    Ok(config)
}

/// What a host is called unless `host.toml` says otherwise.
pub fn machine_name() -> String {
    let node = std::env::var(dago_transport::slurm::NODE_NAME)
        .ok()
        .filter(|name| text::is_plain_name(name));
    node.unwrap_or_else(sharing::machine)
}

impl Host {
    /// It makes nothing on disk: the spool comes to be when it is first used.
    pub fn load(home: Home) -> Result<Self> {
        let mut config = load_config(&home.host_toml())?;
        config.certificates = Some(Arc::new(CertificateFolder(home.certificates())));
        Ok(Self { config, ..Self::unconfigured(home) })
    }

    /// [`Self::load`], for work that needs the spool.
    pub fn open(home: Home) -> Result<Self> {
        let host = Self::load(home)?;
        host.spool.host_id()?;
        Ok(host)
    }

    /// As if `home` had no `host.toml`.
    pub fn unconfigured(home: Home) -> Self {
        let mut config = Config::default();
        config.name = machine_name();
        Self {
            spool: Spool::at(home.spool()),
            home,
            config,
            secret_values: SecretValues::default(),
            attachable: BTreeMap::new(),
        }
    }

    pub fn name(&self) -> &str {
        &self.config.name
    }

    /// Where jails keep their files on disk. Homes may share it.
    pub fn scratch(&self) -> PathBuf {
        match &self.config.scratch {
            Some(folder) => self.home.config.join(folder),
            // An overlay can't keep its changes there, and each machine would sweep the other's away.
            None if sharing::may_be_shared(&self.home.state) => {
                format!("/var/tmp/dago-scratch-{}", nix::unistd::geteuid()).into()
            }
            None => self.home.state.join("scratch"),
        }
    }

    /// Whom to ask about it.
    pub fn owner(&self) -> String {
        self.config.owner(lookup::account().map_or("root", |user| &user.name))
    }

    /// The machine for a jail that nobody watches. A protection that it lacks must be waived.
    pub fn unattended_machine(&self) -> Result<Machine> {
        self.require_waivers(self.probe(true)?)
    }

    /// It needs no admission, so a caller can do it while it waits for something else.
    pub(crate) fn probe(&self, is_unattended: bool) -> Result<Machine> {
        Machine::probe(self.config.uids, is_unattended)
    }

    /// The `probed` machine for one jail. If that `is_own`, of an account with no `host.toml`, whatever the
    /// machine has will do.
    pub(crate) fn machine_for(
        &self,
        probed: Machine,
        spec: &Spec,
        is_own: bool,
    ) -> Result<Machine> {
        let machine = probed.for_jail(spec);
        if is_own && !self.config.exists { Ok(machine) } else { self.require_waivers(machine) }
    }

    /// What to tell somebody who has no `host.toml`, and so has waived nothing.
    pub(crate) fn warning_about(&self, machine: &Machine) -> Option<String> {
        let missing = Vec::from_iter(machine.missing.iter().map(|one| one.protection));
        Protection::warning(&missing).filter(|_| !self.config.exists)
    }

    fn require_waivers(&self, machine: Machine) -> Result<Machine> {
        let unwaived =
            machine.missing.iter().filter(|one| !one.protection.is_among(&self.config.waive));
        let reasons: Vec<String> =
            unwaived.map(|one| format!("\"{}\" is missing: {}", one.protection, one.why)).collect();
        if !reasons.is_empty() {
            bail!("{}. To run without, name it under `waive` in host.toml", reasons.join(". "));
        }
        Ok(machine)
    }
}
