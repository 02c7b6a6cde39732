//! `dago host`: the verbs that set a host up.

mod access;
mod init;
mod link;

use anyhow::Result;
use dago::cli::print;
use dago_host::services::keys::HostKey;
use dago_host::setup::serve;
use dago_host::{Home, Host};

use crate::upkeep;

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Verb {
    /// Write a new host's settings, keys and unit, and say what to do next. It overwrites nothing
    Init(init::Init),
    /// Run this host's own sshd, and resume the agents that a restart cut short
    Serve,
    /// Let a sender in, or whoever has a certificate of an authority
    Allow(access::Allow),
    /// Shut a sender, a host or an authority out, at once
    Revoke(access::Revoke),
    /// Let agents go to another host and come from it; or print the command that links this one
    Link(link::Link),
    /// Print the public key with which this host signs trails
    Key,
    #[command(flatten)]
    Upkeep(upkeep::HostVerb),
}

pub fn main(verb: Verb, home: Home) -> Result<u8> {
    let words = match verb {
        Verb::Init(arguments) => init::init(&arguments, &home)?,
        Verb::Serve => return serve::serve(&home).map(|()| 0),
        Verb::Allow(arguments) => access::allow(&arguments, &home)?,
        Verb::Revoke(arguments) => access::revoke(&arguments, &home)?,
        Verb::Link(arguments) => link::link(&arguments, &home)?,
        Verb::Key => {
            let Host { home, config, .. } = Host::load(home)?;
            HostKey::of(&home)?.line(&config.name)? + "\n"
        }
        Verb::Upkeep(verb) => return upkeep::host(verb, home),
    };
    Ok(print(words).map(|()| 0)?)
}
