//! Changes to `host.toml` that keep its comments, and never leave it broken.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, ensure};
use dago_common::disk;
use dago_rules::Config;
use nix::unistd::geteuid;
use toml_edit::{Array, DocumentMut, Item, Table, TableLike, Value};

use super::{AS_THE_ACCOUNT, files};
use crate::{Home, Host};

/// A host that has been set up, and that belongs to the caller.
pub fn load(home: &Home) -> Result<Host> {
    let host = Host::load(home.clone())?;
    let folder = home.config.display();
    ensure!(host.config.exists, "{folder} has no host; run `dago host init`, or {AS_THE_ACCOUNT}");
    ensure!(
        fs::metadata(&home.config)?.uid() == geteuid().as_raw(),
        "{folder} is another account's; {AS_THE_ACCOUNT}"
    );
    Ok(host)
}

/// Others who would change the home's files wait until this is dropped.
pub struct Edit<'a> {
    pub home: &'a Home,
    /// As it was before the changes.
    pub config: Config,
    document: DocumentMut,
    _lock: File,
}

impl<'a> Edit<'a> {
    pub fn open(home: &'a Home) -> Result<Self> {
        load(home)?;
        let _lock = disk::lock_folder(&home.config)?;
        let document = files::read(&home.host_toml())?.parse()?;
        Ok(Self { home, config: load(home)?.config, document, _lock })
    }

    pub fn save(&self) -> Result<()> {
        let text = self.document.to_string();
        files::replace(&self.home.host_toml(), &text, |draft| crate::load_config(draft).map(drop))
    }

    /// The table at `path`, which is made if need be.
    pub fn table(&mut self, path: &[&str]) -> Result<&mut dyn TableLike> {
        let mut table: &mut dyn TableLike = self.document.as_table_mut();
        for name in path {
            if !table.contains_key(name) {
                let mut new = Table::new();
                new.set_implicit(true);
                table.insert(name, Item::Table(new));
            }
            let item = table.get_mut(name).and_then(Item::as_table_like_mut);
            table = item.with_context(|| format!("{name} in host.toml is not a table"))?;
        }
        Ok(table)
    }

    /// The list `name` of the table at `path`. A lone value becomes a list of one.
    pub fn list(&mut self, path: &[&str], name: &str) -> Result<&mut Array> {
        let table = self.table(path)?;
        if !table.get(name).is_some_and(Item::is_array) {
            let lone = table.get(name).and_then(Item::as_str).map(Value::from);
            table.insert(name, toml_edit::value(Array::from_iter(lone)));
        }
        table.get_mut(name).and_then(Item::as_array_mut).context("not a list")
    }

    /// Drops the entries that `is_stale` picks from a list.
    pub fn prune(
        &mut self,
        path: &[&str],
        name: &str,
        is_stale: impl Fn(&str) -> bool,
    ) -> Result<()> {
        self.list(path, name)?.retain(|entry| !entry.as_str().is_some_and(&is_stale));
        Ok(())
    }
}
