//! The values of the variables that a host declares.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use dago_common::disk;
use dago_rules::{Scope, Variable};
use serde::{Deserialize, Serialize};

use crate::Home;

const MAX_VALUE: usize = 64 << 10;

#[derive(Serialize, Deserialize)]
struct Stored {
    value: String,
}

/// Global values are on disk. Local ones last as long as this does.
pub struct Variables {
    folder: PathBuf,
    local: BTreeMap<String, String>,
}

impl Variables {
    pub fn of(home: &Home) -> Self {
        Self { folder: home.variables(), local: BTreeMap::new() }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.join(format!("{name}.json"))
    }

    pub fn get(&self, name: &str, declared: &Variable) -> Result<String> {
        let value = match declared.scope {
            Scope::Global => disk::load(&self.path(name))?.map(|Stored { value }| value),
            Scope::Local => self.local.get(name).cloned(),
        };
        Ok(value.unwrap_or_else(|| declared.value.0.clone()))
    }

    /// Returns false, and changes nothing, if the value is not the `expected` one.
    pub fn set(
        &mut self,
        name: &str,
        declared: &Variable,
        value: &str,
        expected: Option<&str>,
    ) -> Result<bool> {
        ensure!(value.len() <= MAX_VALUE, "a variable holds 64KiB at most");
        // Other agents will compute with it, and a shell's arithmetic runs what is not a number.
        let is_whole = |text: &str| text.parse::<i64>().is_ok();
        ensure!(is_whole(value) || !is_whole(&declared.value.0), "{name} holds only whole numbers");
        let is_global = declared.scope == Scope::Global;
        let _lock = is_global.then(|| disk::lock_folder(&self.folder)).transpose()?;
        if let Some(expected) = expected
            && self.get(name, declared)? != expected
        {
            return Ok(false);
        }
        match is_global {
            true => disk::store(&self.path(name), &Stored { value: value.to_owned() })?,
            false => drop(self.local.insert(name.to_owned(), value.to_owned())),
        }
        Ok(true)
    }
}
