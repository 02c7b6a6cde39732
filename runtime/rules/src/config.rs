//! `host.toml`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use dago_agent::{Key, parse_toml};
use dago_common::grants::{Profile, Protection};
use dago_common::units::{Size, Span};
use dago_jail::UidRange;
use serde::Deserialize;

use crate::authority::Authority;
use crate::mechanisms::Mechanism;
use crate::offers::{self, Service, Variable};
use crate::trust::{DEFAULT_TIER, Party};
use crate::{Auditing, Certificates, Tier};

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Whether there is a file at all.
    #[serde(skip)]
    pub exists: bool,
    #[serde(skip)]
    pub name: String,
    #[serde(rename = "name")]
    stated_name: Option<String>,
    /// Whom to ask about this host.
    owner: Option<String>,
    greet: Option<String>,
    pub uids: Option<UidRange>,
    /// Where jails keep their files on disk.
    pub scratch: Option<PathBuf>,
    /// These three go before `HTTPS_PROXY`, `NO_PROXY` and `SSL_CERT_FILE`.
    pub proxy: Option<String>,
    pub no_proxy: Option<String>,
    pub ca_file: Option<PathBuf>,
    pub max_agents: u32,
    pub waive: Vec<Protection>,
    pub sendmail: PathBuf,
    pub spool: Bounds,
    tier: BTreeMap<String, Tier>,
    pub require_signature: bool,
    pub revoked: Vec<Key>,
    pub keys: BTreeMap<String, Party>,
    pub authority: BTreeMap<String, Authority>,
    #[serde(skip)]
    pub certificates: Option<Arc<dyn Certificates>>,
    pub service: BTreeMap<String, Service>,
    pub variable: BTreeMap<String, Variable>,
    pub mechanism: Vec<Mechanism>,
    pub allow_interference: bool,
    pub audit: Auditing,
}

/// The bounds of the spool.
#[derive(Debug, Clone, Deserialize, serde::Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Bounds {
    /// Unfinished visits beyond `max_agents`.
    pub max_queue: u32,
    pub max_queue_per_sender: u32,
    pub max_size: Size,
    pub max_size_per_sender: Size,
    /// How long a finished journey is kept.
    pub retention: Span,
    /// How often a visit may be started, if crashes cut it short.
    pub max_attempts: u32,
    /// The longest `go --wait`.
    pub max_wait: Span,
}

impl Default for Bounds {
    fn default() -> Self {
        Self {
            max_queue: 1000,
            max_queue_per_sender: 250,
            max_size: Size::mebibytes(8 << 10),
            max_size_per_sender: Size::mebibytes(2 << 10),
            retention: Span::seconds(7 * 86_400),
            max_attempts: 3,
            max_wait: Span::seconds(7 * 86_400),
        }
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            exists: false,
            name: "localhost".into(),
            stated_name: None,
            owner: None,
            uids: None,
            scratch: None,
            proxy: None,
            no_proxy: None,
            ca_file: None,
            max_agents: 64,
            waive: Vec::new(),
            sendmail: "/usr/sbin/sendmail".into(),
            spool: Bounds::default(),
            tier: [(DEFAULT_TIER.to_owned(), Tier::default())].into(),
            greet: None,
            require_signature: false,
            revoked: Vec::new(),
            keys: BTreeMap::new(),
            authority: BTreeMap::new(),
            certificates: None,
            service: BTreeMap::new(),
            variable: BTreeMap::new(),
            mechanism: Vec::new(),
            allow_interference: false,
            audit: Auditing::default(),
        }
    }
}

impl Config {
    /// Reads the text of `host.toml`, if there is one, with no look at its mechanisms. Errors call
    /// it `file`. `usual_name` is the host's if the file gives none.
    pub fn parse(file: &str, text: Option<&[u8]>, usual_name: &str) -> Result<Self> {
        let mut config: Self =
            parse_toml(file, text.unwrap_or_default(), |text| toml::from_str(text))?;
        config.exists = text.is_some();
        config.name = config.stated_name.take().unwrap_or_else(|| usual_name.to_owned());
        config.tier.entry(DEFAULT_TIER.to_owned()).or_default();
        config.check().with_context(|| file.to_owned())?;
        Ok(config)
    }

    fn check(&self) -> Result<()> {
        ensure!(
            dago_common::text::is_plain_name(&self.name),
            "name = {:?} is not a host name; use letters, digits, - and .",
            self.name
        );
        ensure!(self.max_agents > 0, "max_agents must be 1 or more");
        ensure!(self.spool.max_attempts > 0, "max_attempts must be 1 or more");
        self.audit.check()?;
        for (name, tier) in &self.tier {
            self.check_tier(tier).with_context(|| format!("[tier.{name}]"))?;
        }
        let mut seen = BTreeSet::new();
        for (name, party) in &self.keys {
            party
                .tier
                .iter()
                .try_for_each(|tier| self.tier(tier).map(drop))
                .with_context(|| format!("[keys.{name}]"))?;
            ensure!(
                party.key.iter().all(|key| seen.insert(key)),
                "[keys.{name}] has a key that is listed twice"
            );
        }
        for (name, authority) in &self.authority {
            let tier = authority.tier.iter().try_for_each(|tier| self.tier(tier).map(drop));
            tier.with_context(|| format!("[authority.{name}]"))?;
            ensure!(!authority.principals.is_empty(), "[authority.{name}] lists no `principals`");
        }
        for (name, service) in &self.service {
            offers::check_name(name)
                .and_then(|()| service.check())
                .with_context(|| format!("[service.{name}]"))?;
        }
        for (name, variable) in &self.variable {
            let tiers = variable.tiers.iter().try_for_each(|tier| self.tier(tier).map(drop));
            offers::check_name(name).and(tiers).with_context(|| format!("[variable.{name}]"))?;
            ensure!(!self.service.contains_key(name), "{name} is both a variable and a service");
        }
        Ok(())
    }

    fn check_tier(&self, tier: &Tier) -> Result<()> {
        for share in tier.shares.iter().chain(tier.attach.values()) {
            ensure!(
                share.source.is_absolute() || share.source.starts_with("~"),
                "the share {share} must have an absolute path"
            );
        }
        if let Some(profile @ Profile::File(path)) = &tier.seccomp {
            ensure!(path.is_absolute(), "the seccomp profile {profile} must have an absolute path");
        }
        for name in tier.attach.keys() {
            ensure!(
                dago_common::text::is_plain_name(name),
                "{name:?} in `attach` is not a plain name"
            );
        }
        tier.services.iter().try_for_each(|name| self.service(name).map(drop))?;
        self.check_release(tier)
    }

    pub fn tiers(&self) -> impl Iterator<Item = (&String, &Tier)> {
        self.tier.iter()
    }

    pub fn tier(&self, name: &str) -> Result<&Tier> {
        self.tier.get(name).with_context(|| format!("host.toml has no [tier.{name}]"))
    }

    pub fn service(&self, name: &str) -> Result<&Service> {
        self.service.get(name).with_context(|| format!("host.toml has no [service.{name}]"))
    }

    /// `account` is the name of the one that the host runs as.
    pub fn owner(&self, account: &str) -> String {
        self.owner.clone().unwrap_or_else(|| format!("{account}@{}", self.name))
    }

    pub fn greet(&self) -> String {
        self.greet.clone().unwrap_or_else(|| format!("Welcome to {}", self.name))
    }
}
