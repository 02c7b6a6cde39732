//! `[tier.NAME]`: the most that an agent gets.

use std::collections::BTreeMap;
use std::path::PathBuf;

use dago_agent::{Address, Requests, Variables};
use dago_common::grants::{ImageName, Network, Port, Profile, Secret, Share};
use dago_common::units::{Cores, Size, Span};
use serde::{Deserialize, Serialize};

use crate::terms::all_match;

/// docs/jail.md has each key.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tier {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Size>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu: Option<Cores>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_time: Option<Span>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wall_time: Option<Span>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pids: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub storage: Option<Size>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_output: Option<Size>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub open_files: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stack: Option<Size>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_hops: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_children: Option<u32>,
    #[serde(skip_serializing_if = "Variables::is_empty")]
    pub env: Variables,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<Port>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub go: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mail: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub services: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub shares: Vec<Share>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub keep_groups: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<ImageName>,
    /// Patterns of the other images that an agent may ask for.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub images: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seccomp: Option<Profile>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disk: Option<Size>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub root: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub observe: bool,
    /// Where a name that only a pattern allows may lead, besides public addresses.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub networks: Vec<Network>,
    /// By the name of the variable.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub secrets: BTreeMap<String, StoredSecret>,
    /// Shares that appear only when the agent asks for them by name.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub attach: BTreeMap<String, Share>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mechanisms: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub release: Option<Release>,
    /// How many sandboxes one key may have at a time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sandboxes: Option<u32>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StoredSecret {
    pub host: String,
    /// Holds its value. Only a local caller's own has none. Senders are not told of it.
    #[serde(skip_serializing, deserialize_with = "required")]
    pub file: Option<PathBuf>,
}

fn required<'a, D: serde::Deserializer<'a>>(from: D) -> Result<Option<PathBuf>, D::Error> {
    PathBuf::deserialize(from).map(Some)
}

/// When what an agent has made may leave the host.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Release {
    Immediate,
    Review,
}

impl Tier {
    /// For a local run, whose caller may grant anything: its limits in place of ours, and its
    /// grants beside ours.
    pub fn with(&self, flags: &Requests) -> Self {
        let stored = self.stored_secrets().unwrap_or_default();
        let is_new = |one: &&Secret| !stored.contains(one);
        let given = flags.secrets.iter().filter(is_new).map(|Secret { name, .. }| {
            let same = flags.secrets.iter().filter(|one| one.name == *name);
            let servers =
                Vec::from_iter(same.map(|one| format!("{}:{}", one.host(), one.server.number)));
            (name.clone(), StoredSecret { host: servers.join(","), file: None })
        });
        Self {
            memory: flags.memory.or(self.memory),
            cpu: flags.cpu.or(self.cpu),
            cpu_time: flags.cpu_time.or(self.cpu_time),
            wall_time: flags.wall_time.or(self.wall_time),
            pids: flags.pids.or(self.pids),
            storage: flags.storage.or(self.storage),
            max_output: flags.max_output.or(self.max_output),
            open_files: flags.open_files.or(self.open_files),
            stack: flags.stack.or(self.stack),
            max_hops: flags.max_hops.or(self.max_hops),
            max_children: flags.max_children.or(self.max_children),
            env: self.env.overlaid(&flags.env),
            ports: [&self.ports[..], &flags.ports].concat(),
            go: [&self.go[..], &flags.go].concat(),
            mail: [&self.mail[..], &flags.mail].concat(),
            services: [&self.services[..], &flags.services].concat(),
            shares: [&self.shares[..], &flags.shares].concat(),
            keep_groups: self.keep_groups || flags.keep_groups,
            image: flags.image.clone().or_else(|| self.image.clone()),
            seccomp: flags.seccomp.clone().or_else(|| self.seccomp.clone()),
            networks: [&self.networks[..], &flags.networks].concat(),
            secrets: self.secrets.clone().into_iter().chain(given).collect(),
            disk: flags.disk.or(self.disk),
            root: self.root || flags.root,
            observe: self.observe || flags.observe,
            ..self.clone()
        }
    }

    pub fn stored_secrets(&self) -> anyhow::Result<Vec<Secret>> {
        let secrets = self
            .secrets
            .iter()
            .flat_map(|(name, stored)| stored.host.split(',').map(|host| Secret::new(name, host)));
        secrets.collect()
    }

    /// Its `ports`, and the servers of its secrets.
    pub fn all_ports(&self) -> Vec<Port> {
        let servers = self.stored_secrets().into_iter().flatten().map(|secret| secret.server);
        self.ports.iter().cloned().chain(servers).collect()
    }

    pub fn memory(&self) -> Size {
        self.memory.unwrap_or(Size::mebibytes(512))
    }

    /// The most that an archive may unpack to, before its requests are known.
    pub fn room(&self) -> Size {
        Size(self.storage().0.max(self.disk.map_or(0, |disk| disk.0)))
    }

    pub fn storage(&self) -> Size {
        self.storage.unwrap_or(Size::mebibytes(256))
    }

    pub fn cpu_time(&self) -> Span {
        self.cpu_time.unwrap_or(Span::seconds(600))
    }

    pub fn wall_time(&self) -> Span {
        self.wall_time.unwrap_or(Span::seconds(3600))
    }

    pub fn max_hops(&self) -> u32 {
        self.max_hops.unwrap_or(1000)
    }

    pub fn is_reviewed(&self) -> bool {
        self.release == Some(Release::Review)
    }

    /// How many sandboxes a key of the tier `name` may have. It fails if that is none.
    pub fn sandboxes(&self, name: &str, host: &str) -> anyhow::Result<u32> {
        anyhow::ensure!(
            !self.is_reviewed(),
            "the tier {name} of {host} is under review, and a sandbox's output can't be held; use \
             `dago send`"
        );
        self.sandboxes.filter(|&most| most > 0).ok_or_else(|| {
            anyhow::anyhow!(
                "the tier {name} of {host} grants no sandboxes; that takes `sandboxes = 1` or more \
                 under [tier.{name}] in its host.toml"
            )
        })
    }

    /// For the mail about a failure, which may be that the agent was not admitted.
    pub fn allows_mail(&self, address: &Address) -> bool {
        !self.is_reviewed() && all_match(std::slice::from_ref(&self.mail), address.as_str())
    }
}
