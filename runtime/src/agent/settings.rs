//! The limits and grants of a jail. Flags, a tier and an agent's requests all have this one shape.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Deserializer, Serialize};

use crate::image;
use crate::jail::{Profile, Share, net::Port};
use crate::units::{Cores, Size, Span};

#[derive(Debug, Default, Clone, PartialEq, clap::Args, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Memory for all its processes and files together, with no swap [default: 512MiB]
    #[arg(long, value_name = "SIZE", help_heading = "Limits")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Size>,

    /// Its share of the CPUs [default: 1]
    #[arg(long, value_name = "CORES", help_heading = "Limits")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu: Option<Cores>,

    /// CPU time, summed over all its processes [default: 10m]
    #[arg(long, value_name = "TIME", help_heading = "Limits")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_time: Option<Span>,

    /// Time on one host [default: 1h]
    #[arg(long, value_name = "TIME", help_heading = "Limits")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wall_time: Option<Span>,

    /// Processes and threads at once [default: 256]
    #[arg(long, value_name = "COUNT", help_heading = "Limits")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pids: Option<u32>,

    /// Room in the home, /tmp and /dev/shm together [default: 256MiB]
    #[arg(long, value_name = "SIZE", help_heading = "Limits")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub storage: Option<Size>,

    /// Output on one host [default: 64MiB where output is stored, otherwise no limit]
    #[arg(long, value_name = "SIZE", help_heading = "Limits")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_output: Option<Size>,

    /// Open files for each process [default: 1024]
    #[arg(long, value_name = "COUNT", help_heading = "Limits")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub open_files: Option<u32>,

    /// Moves in the whole journey [default: 1000]
    #[arg(long, value_name = "COUNT", help_heading = "Limits")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_hops: Option<u32>,

    /// Agents that it may send, with theirs [default: 16]
    #[arg(long, value_name = "COUNT", help_heading = "Limits")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_children: Option<u32>,

    /// Set a variable; NAME alone passes on yours
    #[arg(long, value_name = "NAME=VALUE", value_parser = variable, help_heading = "Grants")]
    #[serde(with = "table", skip_serializing_if = "Vec::is_empty")]
    pub env: Vec<(String, String)>,

    /// Allow TCP to a port of the host's loopback, or to NAME:PORT
    #[arg(
        long = "allow-port",
        value_name = "PORT",
        value_delimiter = ',',
        help_heading = "Grants"
    )]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<Port>,

    /// Allow `go` to the hosts that match, as in '*.lab'
    #[arg(
        long = "allow-go",
        value_name = "PATTERN",
        value_delimiter = ',',
        help_heading = "Grants"
    )]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub go: Vec<String>,

    /// Allow mail to the addresses that match, as in '*@example.org'
    #[arg(
        long = "allow-mail",
        value_name = "PATTERN",
        value_delimiter = ',',
        help_heading = "Grants"
    )]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mail: Vec<String>,

    /// Grant a command that host.toml declares as [service.NAME]
    #[arg(
        long = "allow-service",
        value_name = "NAME",
        value_delimiter = ',',
        help_heading = "Grants"
    )]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub services: Vec<String>,

    /// Show a folder or a file of the host, read-only; 'SRC?' may be absent
    #[arg(long = "share", value_name = "SRC[:DEST]", help_heading = "Grants")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub shares: Vec<Share>,

    /// Keep the account's supplementary groups, to read shares through them
    #[arg(long, help_heading = "Grants")]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub keep_groups: bool,

    /// The root file system, from `dago image list` [default: host]
    #[arg(long, value_name = "NAME", help_heading = "Grants")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<image::Name>,

    /// Patterns of the other images that an agent may ask for.
    #[arg(skip)]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub images: Vec<String>,

    /// The system calls to allow: default, strict, or the path of an OCI profile [default: default]
    #[arg(long, value_name = "PROFILE", help_heading = "Grants")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seccomp: Option<Profile>,

    /// Shares that appear only when the agent asks for them by name.
    #[arg(skip)]
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub attach: BTreeMap<String, Share>,

    #[arg(skip)]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mechanisms: Vec<String>,

    #[arg(skip)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub release: Option<Release>,
}

/// When what an agent has made may leave the host.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Release {
    Immediate,
    Review,
}

impl Settings {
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
            max_hops: over.max_hops.or(self.max_hops),
            max_children: over.max_children.or(self.max_children),
            services: [&self.services[..], &over.services].concat(),
            env: [&self.env[..], &over.env].concat(),
            ports: [&self.ports[..], &over.ports].concat(),
            go: [&self.go[..], &over.go].concat(),
            mail: [&self.mail[..], &over.mail].concat(),
            shares: [&self.shares[..], &over.shares].concat(),
            keep_groups: self.keep_groups || over.keep_groups,
            image: over.image.clone().or_else(|| self.image.clone()),
            attach: self.attach.clone().into_iter().chain(over.attach.clone()).collect(),
            mechanisms: [&self.mechanisms[..], &over.mechanisms].concat(),
            release: self.release.or(over.release),
            images: [&self.images[..], &over.images].concat(),
            seccomp: over.seccomp.clone().or_else(|| self.seccomp.clone()),
        }
    }
}

fn variable(text: &str) -> Result<(String, String)> {
    let (name, value) = match text.split_once('=') {
        Some((name, value)) => (name, value.to_owned()),
        None => (text, std::env::var(text).with_context(|| format!("{text} is not set here"))?),
    };
    check_variable(name, &value)?;
    Ok((name.to_owned(), value))
}

fn check_variable(name: &str, value: &str) -> Result<()> {
    ensure!(
        !name.is_empty() && !name.contains(['=', '\0', ' ']) && !value.contains('\0'),
        "{name:?} is not a variable; write NAME=VALUE"
    );
    ensure!(!name.starts_with("DAGO_"), "{name}: names that start with DAGO_ are DAGO's own");
    Ok(())
}

/// `env` is a list on the command line and a table in files.
mod table {
    use super::*;

    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a string, a whole number, true or false")]
    enum Value {
        Text(String),
        Number(i64),
        Truth(bool),
    }

    pub fn serialize<S: serde::Serializer>(
        pairs: &[(String, String)],
        out: S,
    ) -> Result<S::Ok, S::Error> {
        pairs.iter().cloned().collect::<BTreeMap<_, _>>().serialize(out)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(
        input: D,
    ) -> Result<Vec<(String, String)>, D::Error> {
        let pair = |(name, value): (String, Value)| {
            let value = match value {
                Value::Text(text) => text,
                Value::Number(number) => number.to_string(),
                Value::Truth(truth) => truth.to_string(),
            };
            check_variable(&name, &value).map_err(serde::de::Error::custom)?;
            Ok((name, value))
        };
        BTreeMap::deserialize(input)?.into_iter().map(pair).collect()
    }
}

/// Runs `parse` on the text of the TOML `file`. An error is one line, which names the place.
pub fn parse_toml<T>(
    file: &str,
    bytes: &[u8],
    parse: impl FnOnce(&str) -> Result<T, toml::de::Error>,
) -> Result<T> {
    let text = str::from_utf8(bytes).with_context(|| format!("{file} is not UTF-8; save it so"))?;
    parse(text).map_err(|error| match error.span() {
        Some(span) => {
            let line = 1 + bytes.iter().take(span.start).filter(|&&byte| byte == b'\n').count();
            anyhow!("{file}, line {line}: {}", error.message())
        }
        None => anyhow!("{file}: {}", error.message()),
    })
}
