//! What a host offers its agents: `[service.NAME]` and `[variable.NAME]`.

use std::path::Path;

use anyhow::{Result, ensure};
use dago_common::units::{Size, Span};
use serde::Deserialize;

use crate::StandardVariable;

/// What one answer to an agent can hold.
const MOST_OUTPUT: Size = Size::mebibytes(16);

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Service {
    /// The program, and the arguments that go before the agent's.
    pub command: Vec<String>,
    pub time: Span,
    pub max_output: Size,
    /// Whether it gets the agent's standard input.
    pub stdin: bool,
    /// Whether it answers with an agent, or `false`.
    pub transaction: bool,
    /// Credits for each call that succeeds.
    pub cost: u64,
}

impl Default for Service {
    fn default() -> Self {
        let (time, max_output) = (Span::seconds(30), Size::mebibytes(1));
        Self { command: Vec::new(), time, max_output, stdin: false, transaction: false, cost: 0 }
    }
}

impl Service {
    pub(super) fn check(&self) -> Result<()> {
        ensure!(
            self.command.first().is_some_and(|program| Path::new(program).is_absolute()),
            "it needs a command with an absolute path, as in command = [\"/usr/bin/date\", \"-u\"]"
        );
        ensure!(self.max_output <= MOST_OUTPUT, "max_output may be {MOST_OUTPUT} at most");
        Ok(())
    }
}

#[derive(Debug, Default, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Variable {
    pub scope: Scope,
    pub access: Access,
    /// What it holds until it is set.
    pub value: Text,
    /// The tiers that have it. With none named, all do.
    pub tiers: Vec<String>,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scope {
    #[default]
    Global,
    Local,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Access {
    #[default]
    ReadOnly,
    Writable,
    Hidden,
}

impl Variable {
    /// As `query` writes it.
    pub fn status(&self) -> String {
        let access = match self.access {
            Access::ReadOnly => 'R',
            Access::Writable => 'W',
            Access::Hidden => 'N',
        };
        format!("{}{access}", if self.scope == Scope::Global { 'G' } else { 'L' })
    }

    pub fn is_in(&self, tier: &str) -> bool {
        self.tiers.is_empty() || self.tiers.iter().any(|name| name == tier)
    }
}

/// A string, or a number or a truth value as it would be printed.
#[derive(Debug, Default, Clone, Deserialize)]
#[serde(from = "toml::Value")]
pub struct Text(pub String);

impl From<toml::Value> for Text {
    fn from(value: toml::Value) -> Self {
        Self(value.as_str().map_or_else(|| value.to_string(), str::to_owned))
    }
}

/// A name becomes a file's, a command's and a function's.
pub(super) fn check_name(name: &str) -> Result<()> {
    let is_word = name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
    ensure!(
        is_word && name.len() <= 64 && name.starts_with(|first: char| first.is_ascii_alphabetic()),
        "a name starts with a letter, and has up to 64 letters, digits, _ and -"
    );
    let is_taken = StandardVariable::named(name).is_some() || dago_wire::COMMANDS.contains(&name);
    ensure!(!is_taken, "the name is one of DAGO's own; choose another");
    Ok(())
}
