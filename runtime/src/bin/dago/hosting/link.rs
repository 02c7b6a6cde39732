//! `dago host link`.

use anyhow::{Context, Result};
use dago_host::Home;
use dago_host::setup::sshd::Endpoint;
use dago_host::setup::{DEFAULT_PORT, PublicKeys, link};
use dago_rules::DEFAULT_TIER;

#[derive(clap::Args)]
#[command(after_help = "A KEY is a .pub file, the line that is in it, or - for standard input.")]
#[command(group = clap::ArgGroup::new("pin").requires("name"))]
pub struct Link {
    /// What agents call the other host. With --host-ca it may be a pattern, as in '*.lab'
    #[arg(value_parser = link::name_or_pattern, requires = "pin")]
    name: Option<String>,
    /// Where it is [default: its name]
    #[arg(long, requires = "name", value_parser = link::address)]
    address: Option<String>,
    /// The port of its sshd
    #[arg(long, requires = "name", default_value_t = DEFAULT_PORT, value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,
    /// Its account [default: the name of this one]
    #[arg(long, requires = "name", value_parser = link::user)]
    user: Option<String>,
    /// The key of its sshd, to pin
    #[arg(long, value_name = "KEY", group = "pin")]
    host_key: Option<String>,
    /// The authority that has certified the key of its sshd
    #[arg(long, value_name = "KEY", group = "pin")]
    host_ca: Option<String>,
    /// The key with which it logs in. Without it, agents go there but none comes from there
    #[arg(long, requires = "name")]
    key: Option<String>,
    /// The tiers whose agents may go there
    #[arg(long, requires = "name", value_delimiter = ',', default_value = DEFAULT_TIER)]
    tier: Vec<String>,
}

pub fn link(arguments: &Link, home: &Home) -> Result<String> {
    let Link { name: Some(name), host_key, host_ca, .. } = arguments else {
        let Endpoint { name, user, address, port, host_key, login_key } = Endpoint::of(home)?;
        return Ok(format!(
            "dago host link {name} --address {address} --port {port} --user {user} \
             --host-key '{host_key}' --key '{login_key}'\n"
        ));
    };
    let pin = host_key.as_ref().or(host_ca.as_ref()).context("give --host-key or --host-ca")?;
    let login_keys = arguments.key.as_deref().map(PublicKeys::read).transpose().context("--key")?;
    let link = link::Link {
        name,
        address: arguments.address.as_deref(),
        port: arguments.port,
        user: arguments.user.as_deref(),
        host_keys: &PublicKeys::read(pin).context("the key to pin")?,
        by_authority: host_ca.is_some(),
        login_keys: login_keys.as_ref(),
        tiers: &arguments.tier,
    };
    link::add(home, &link)?;
    let back = if login_keys.is_some() { ", and come from there" } else { "" };
    Ok(format!("linked {name}: agents may go there{back}. `dago host check` tries the way.\n"))
}
