//! `dago credits` and `dago var`: for a host's administrator, and for its granted commands.

use anyhow::{Context, Result, ensure};
use dago::cli::table::{row, table};
use dago::cli::{json, print};
use dago_host::Host;
use dago_host::services::credits::Ledger;
use dago_host::services::variables::Variables;
use dago_rules::Scope;

use crate::signing::key_argument;

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Credits {
    /// Show each key's balance
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Top up a balance, or lower it, and print it
    Add {
        /// A name under [keys] in host.toml, a fingerprint, or a .pub file
        key: String,
        #[arg(allow_negative_numbers = true)]
        amount: i64,
    },
    /// In a granted command: charge its caller, once however often the call is repeated
    Charge { amount: u64 },
}

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Var {
    /// Show the variables that host.toml declares, hidden ones too
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print one
    Get { name: String },
    /// Set a global one, whatever agents may do with it
    Set {
        name: String,
        #[arg(allow_negative_numbers = true)]
        value: String,
        /// Only if it has this value now; or else exit 1
        #[arg(long = "if", value_name = "VALUE", allow_negative_numbers = true)]
        expected: Option<String>,
    },
}

pub fn credits(verb: Credits, Host { home, config, .. }: &Host) -> Result<u8> {
    let ledger = Ledger::of(home);
    match verb {
        Credits::List { json: as_json } => {
            let name = |key| config.party(key).map(|(name, _)| name);
            let mut accounts = ledger.accounts()?;
            accounts.sort_by_key(|account| (name(account.key), account.key));
            let values = accounts.iter().map(|one| serde_json::json!({"key": one.key, "name": name(one.key), "balance": one.balance}));
            let rows = accounts
                .iter()
                .map(|one| row([&one.key, &name(one.key).unwrap_or("-"), &one.balance]));
            print(match as_json {
                true => json(&values.collect::<Vec<_>>())?,
                false => table(std::iter::once(row([&"KEY", &"NAME", &"BALANCE"])).chain(rows)),
            })?;
        }
        Credits::Add { key, amount } => {
            let key = match config.keys.get(&key).map(|party| &party.key[..]) {
                Some([one]) => *one,
                Some(_) => {
                    anyhow::bail!("{key} has several keys, each with a balance; give a fingerprint")
                }
                None => {
                    key_argument(&key).context("it is no name under [keys] in host.toml either")?
                }
            };
            print(format!("{}\n", ledger.add(key, amount)?))?;
        }
        Credits::Charge { amount } => {
            let call =
                std::env::var("DAGO_CALL").ok().context("only a granted command can charge")?;
            let payer = std::env::var("DAGO_OWNER")
                .ok()
                .context("the agent has no verified owner to pay")?;
            ledger.charge(payer.parse()?, &format!("{call} own"), amount)?;
        }
    }
    Ok(0)
}

pub fn var(verb: Var, Host { home, config, .. }: &Host) -> Result<u8> {
    let mut values = Variables::of(home);
    let declared = |name: &str| {
        config
            .variable
            .get(name)
            .with_context(|| format!("host.toml has no [variable.{name}]; declare it there"))
    };
    match verb {
        Var::List { json: as_json } => {
            let (mut listed, mut rows) = (Vec::new(), vec![row([&"NAME", &"STATUS", &"VALUE"])]);
            for (name, variable) in &config.variable {
                let (status, value) = (variable.status(), values.get(name, variable)?);
                rows.push(row([name, &status, &value]));
                listed.push(serde_json::json!({"name": name, "status": status, "value": value}));
            }
            print(if as_json { json(&listed)? } else { table(rows) })?;
        }
        Var::Get { name } => print(values.get(&name, declared(&name)?)? + "\n")?,
        Var::Set { name, value, expected } => {
            let variable = declared(&name)?;
            ensure!(
                variable.scope == Scope::Global,
                "{name} is local to each visit; change its `value` in host.toml"
            );
            return Ok(u8::from(!values.set(&name, variable, &value, expected.as_deref())?));
        }
    }
    Ok(0)
}
