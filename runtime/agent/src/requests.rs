//! The limits and grants that an agent asks for: in `agent.toml`, and in the envelope between hosts.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use dago_common::grants::{ImageName, Network, Port, Profile, Secret, Share};
use dago_common::units::{Cores, Size, Span};
use serde::{Deserialize, Deserializer, Serialize};

/// docs/jail.md has each key. A host of an earlier release refuses one that it does not know, so
/// none is written unless it is set.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Requests {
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
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seccomp: Option<Profile>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disk: Option<Size>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub root: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub networks: Vec<Network>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<Secret>,
    /// Where a command starts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workdir: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub observe: bool,
}

impl Requests {
    /// `over`'s limits in place of ours, and its grants beside ours.
    pub fn overlaid(&self, over: &Self) -> Self {
        Self {
            memory: over.memory.or(self.memory),
            cpu: over.cpu.or(self.cpu),
            cpu_time: over.cpu_time.or(self.cpu_time),
            wall_time: over.wall_time.or(self.wall_time),
            pids: over.pids.or(self.pids),
            storage: over.storage.or(self.storage),
            max_output: over.max_output.or(self.max_output),
            open_files: over.open_files.or(self.open_files),
            stack: over.stack.or(self.stack),
            max_hops: over.max_hops.or(self.max_hops),
            max_children: over.max_children.or(self.max_children),
            env: self.env.overlaid(&over.env),
            ports: [&self.ports[..], &over.ports].concat(),
            go: [&self.go[..], &over.go].concat(),
            mail: [&self.mail[..], &over.mail].concat(),
            services: [&self.services[..], &over.services].concat(),
            shares: [&self.shares[..], &over.shares].concat(),
            keep_groups: self.keep_groups || over.keep_groups,
            image: over.image.clone().or_else(|| self.image.clone()),
            seccomp: over.seccomp.clone().or_else(|| self.seccomp.clone()),
            networks: [&self.networks[..], &over.networks].concat(),
            secrets: [&self.secrets[..], &over.secrets].concat(),
            disk: over.disk.or(self.disk),
            root: self.root || over.root,
            observe: self.observe || over.observe,
            workdir: over.workdir.clone().or_else(|| self.workdir.clone()),
        }
    }
}

/// Environment variables for a jail.
#[derive(Debug, Default, Clone, PartialEq, Serialize)]
pub struct Variables(pub BTreeMap<String, String>);

impl Variables {
    pub fn check(name: &str, value: &str) -> Result<()> {
        ensure!(
            !name.is_empty() && !name.contains(['=', '\0', ' ']) && !value.contains('\0'),
            "{name:?} is not a variable; write NAME=VALUE"
        );
        ensure!(!name.starts_with("DAGO_"), "{name}: names that start with DAGO_ are DAGO's own");
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Where both have a name, `over`'s value stands.
    pub fn overlaid(&self, over: &Self) -> Self {
        Self(self.0.clone().into_iter().chain(over.0.clone()).collect())
    }
}

impl<'de> Deserialize<'de> for Variables {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "expected a string, a whole number, true or false")]
        enum Value {
            Text(String),
            Number(i64),
            Truth(bool),
        }
        let pair = |(name, value): (String, Value)| {
            let value = match value {
                Value::Text(text) => text,
                Value::Number(number) => number.to_string(),
                Value::Truth(truth) => truth.to_string(),
            };
            Self::check(&name, &value).map_err(serde::de::Error::custom)?;
            Ok((name, value))
        };
        BTreeMap::deserialize(input)?.into_iter().map(pair).collect::<Result<_, _>>().map(Self)
    }
}
