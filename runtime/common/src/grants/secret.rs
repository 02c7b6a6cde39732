//! A secret that a jail may use without seeing it.

use std::collections::BTreeMap;
use std::fmt;
use std::net::Ipv4Addr;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};
use serde::{Deserialize, Serialize};

use super::Port;

/// `NAME=HOST`: the variable that holds its stand-in, and the one server that gets its value.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Secret {
    pub name: String,
    pub server: Port,
}

crate::stored_as_text!(Secret);

impl Secret {
    /// `server` is a name, with a port if that is not 443.
    pub fn new(name: &str, server: &str) -> Result<Self> {
        let (name, server) = (name.trim(), server.trim());
        ensure!(
            name.starts_with(|first: char| !first.is_ascii_digit())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_'),
            "{name:.80?} can't be the name of a secret's variable"
        );
        // What stands there may be the value itself, by mistake, so it is not shown.
        let mistake = || {
            format!("write {name}=HOST with the name of one server, as in {name}=api.example.org")
        };
        let server =
            if server.contains(':') { server.parse() } else { format!("{server}:443").parse() };
        let server: Port = server.ok().with_context(mistake)?;
        let is_name = |host: &String| host.parse::<Ipv4Addr>().is_err();
        ensure!(!server.is_pattern() && server.host.iter().all(is_name), mistake());
        Ok(Self { name: name.into(), server })
    }

    /// What the server's certificate must name.
    pub fn host(&self) -> &str {
        self.server.host.as_deref().unwrap_or("localhost")
    }
}

impl FromStr for Secret {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, server) =
            text.split_once('=').context("write NAME=HOST, as in API_KEY=api.example.org")?;
        Self::new(name, server)
    }
}

impl fmt::Display for Secret {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}={}:{}", self.name, self.host(), self.server.number)
    }
}

/// The values of secrets, by their names. They never show in a message.
#[derive(Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct SecretValues(pub BTreeMap<String, String>);

impl SecretValues {
    /// Those that this process's environment has.
    pub fn from_environment(secrets: &[Secret]) -> Self {
        Self(
            secrets
                .iter()
                .filter_map(|one| Some((one.name.clone(), std::env::var(&one.name).ok()?)))
                .collect(),
        )
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl fmt::Debug for SecretValues {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_list().entries(self.0.keys()).finish()
    }
}
