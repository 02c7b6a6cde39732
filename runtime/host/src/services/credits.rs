//! A durable balance for each owner's key.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use dago_agent::Key;
use dago_common::{disk, sha256};
use serde::{Deserialize, Serialize};

use crate::Home;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Account {
    pub key: Key,
    pub balance: u64,
    /// Charges whose call has not been answered for good. A repeat of one costs nothing.
    open: BTreeMap<String, u64>,
}

pub struct Ledger(PathBuf);

impl Ledger {
    pub fn of(home: &Home) -> Self {
        Self(home.credits())
    }

    fn path(&self, key: Key) -> PathBuf {
        self.0.join(format!("{}.json", sha256::of(key.to_string())))
    }

    fn account(&self, key: Key) -> Result<Account> {
        Ok(disk::load(&self.path(key))?.unwrap_or(Account {
            key,
            balance: 0,
            open: BTreeMap::new(),
        }))
    }

    pub fn balance(&self, key: Key) -> Result<u64> {
        Ok(self.account(key)?.balance)
    }

    pub fn accounts(&self) -> Result<Vec<Account>> {
        let names = disk::names(&self.0)?.into_iter().filter(|name| name.ends_with(".json"));
        names.filter_map(|name| disk::load(&self.0.join(name)).transpose()).collect()
    }

    /// Returns the balance, once the change is on disk.
    fn change(&self, key: Key, change: impl FnOnce(&mut Account) -> Result<()>) -> Result<u64> {
        let _lock = disk::lock_folder(&self.0)?;
        let before = self.account(key)?;
        let mut account = before.clone();
        change(&mut account)?;
        if account != before {
            disk::store(&self.path(key), &account)?;
        }
        Ok(account.balance)
    }

    pub fn add(&self, key: Key, amount: i64) -> Result<u64> {
        self.change(key, |account| {
            let balance = account.balance;
            let new = balance.checked_add_signed(amount);
            account.balance =
                new.with_context(|| format!("can't add {amount} to a balance of {balance}"))?;
            Ok(())
        })
    }

    /// `charge` starts with the name of its call.
    pub fn charge(&self, key: Key, charge: &str, amount: u64) -> Result<u64> {
        self.change(key, |account| {
            if let Some(&earlier) = account.open.get(charge) {
                ensure!(earlier == amount, "this call has been charged {earlier} already");
                return Ok(());
            }
            let balance = account.balance;
            account.balance = balance.checked_sub(amount).with_context(|| {
                format!("it costs {amount} credits, and {key} has {balance}; the host's owner can add some")
            })?;
            account.open.insert(charge.to_owned(), amount);
            Ok(())
        })
    }

    pub fn has_charged(&self, key: Key, call: &str) -> Result<bool> {
        Ok(self.account(key)?.open.keys().any(|charge| charge.starts_with(call)))
    }

    /// Ends the charges of `call`, and gives them back if it `has_failed`.
    pub fn close(&self, key: Key, call: &str, has_failed: bool) -> Result<()> {
        let close = |account: &mut Account| {
            let closed = account.open.iter().filter(|(charge, _)| charge.starts_with(call));
            let sum: u64 = closed.map(|(_, amount)| amount).sum();
            account.open.retain(|charge, _| !charge.starts_with(call));
            account.balance = account.balance.saturating_add(if has_failed { sum } else { 0 });
            Ok(())
        };
        if self.has_charged(key, call)? { self.change(key, close).map(drop) } else { Ok(()) }
    }
}
