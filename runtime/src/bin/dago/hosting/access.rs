//! `dago host allow` and `dago host revoke`.

use anyhow::Result;
use dago_common::text::{printable, say};
use dago_host::Home;
use dago_host::setup::access::{self, Allowed, Grant, Revoked};
use dago_host::setup::sshd::Endpoint;
use dago_host::setup::{PublicKeys, plain_name};

#[derive(clap::Args)]
pub struct Allow {
    /// A .pub file, the line that is in it, or - for standard input
    #[arg(allow_hyphen_values = true)]
    key: String,
    /// The tier of host.toml that its agents get [default: default]
    #[arg(long)]
    tier: Option<String>,
    /// Whose key it is. Keys of one name speak for each other [default: from the key's comment]
    #[arg(long, value_parser = plain_name)]
    name: Option<String>,
    /// It is a host's, which may hand over agents that are under way
    #[arg(long)]
    peer: bool,
    /// It is a certificate authority's: let in the holders of its certificates
    #[arg(long)]
    ca: bool,
    /// Only certificates that name this principal [default: this account's name]
    #[arg(long, value_name = "NAME", requires = "ca", value_delimiter = ',', value_parser = access::principal)]
    principal: Vec<String>,
}

#[derive(clap::Args)]
pub struct Revoke {
    /// A name that `allow` or `link` listed; or a key as for `allow`, or its SHA256:… fingerprint
    #[arg(allow_hyphen_values = true)]
    who: String,
}

pub fn allow(arguments: &Allow, home: &Home) -> Result<String> {
    let grant = Grant {
        keys: &PublicKeys::read(&arguments.key)?,
        name: arguments.name.as_deref(),
        tier: arguments.tier.as_deref(),
        peer: arguments.peer,
        principals: arguments.ca.then_some(&arguments.principal),
    };
    let Allowed { name, tier, was_revoked } = access::allow(home, &grant)?;
    if was_revoked {
        say("that key was revoked, and now is not");
    }
    let who = if arguments.ca { format!("holders of {name}'s certificates") } else { name };
    let mut words = printable(&format!("allowed {who}, in the tier {tier}")) + "\n";
    match Endpoint::of(home) {
        Ok(_) if arguments.peer => {}
        Ok(endpoint) => words += &directions(&endpoint),
        Err(error) => say(error.context("can't say how a sender reaches this host")),
    }
    Ok(words)
}

/// They leave the sender's other logins on that machine as they are.
fn directions(endpoint: &Endpoint) -> String {
    let Endpoint { name, user, address, port, .. } = endpoint;
    let login = format!("{user}@{address}");
    let (target, block) = match (*port, *user) {
        (22, _) => (login, None),
        (_, "dago") => (login, Some(format!("Match host {address} user {user}"))),
        // Any other account may have a shell on port 22 as well.
        _ => {
            let alias = format!("{}-dago", plain_name(name).unwrap_or(address.clone()));
            let block = format!("Host {alias}\\n  HostName {address}\\n  User {user}");
            (alias, Some(block))
        }
    };
    let mut words = format!(
        "\nA sender runs this once, and can then `dago send {target} AGENT`:\n\n  \
         echo '{}' >> ~/.ssh/known_hosts\n",
        endpoint.pin()
    );
    if let Some(block) = block {
        words += &format!("  printf '\\n{block}\\n  Port {port}\\n' >> ~/.ssh/config\n");
    }
    words
}

pub fn revoke(Revoke { who }: &Revoke, home: &Home) -> Result<String> {
    let Revoked { keys, links, was_known } = access::revoke(home, who)?;
    let mut words: String = keys.iter().map(|key| format!("revoked {key}\n")).collect();
    words.extend(links.iter().map(|name| format!("unlinked {}\n", printable(name))));
    if words.is_empty() {
        words = format!("removed {}\n", printable(who.trim()));
    }
    if !was_known {
        say(
            "that key was not listed here; unless it has a certificate, look whether it is the right one",
        );
    }
    Ok(words)
}
