//! `dago host allow` and `dago host revoke`.

use anyhow::Result;

use crate::host::access::{self, Allowed, Grant, Revoked};
use crate::host::sshd::Door;
use crate::host::{PublicKeys, plain_name};
use crate::policy::Home;
use crate::text::{printable, say};

#[derive(clap::Args)]
pub struct Allow {
    /// A .pub file, the line that is in it, or - for standard input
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
    match Door::of(home) {
        Ok(_) if arguments.peer => {}
        Ok(door) => {
            let Door { name, user, address, port, .. } = &door;
            words += &format!(
                "\nA sender runs these once, and can then `dago send {name} AGENT`:\n\n  \
                 echo '{}' >> ~/.ssh/known_hosts\n  \
                 printf '\\nHost {name}\\n  HostName {address}\\n  Port {port}\\n  User {user}\\n' >> ~/.ssh/config\n",
                door.pin()
            );
        }
        Err(error) => say(error.context("can't say how a sender reaches this host")),
    }
    Ok(words)
}

pub fn revoke(Revoke { who }: &Revoke, home: &Home) -> Result<String> {
    let Revoked { keys, was_linked } = access::revoke(home, who)?;
    let mut words: String = keys.iter().map(|key| format!("revoked {key}\n")).collect();
    if was_linked || keys.is_empty() {
        let verb = if was_linked { "unlinked" } else { "removed" };
        words += &format!("{verb} {}\n", printable(who.trim()));
    }
    Ok(words)
}
