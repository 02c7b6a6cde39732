//! `dago host`: the verbs that set a host up.

use anyhow::Result;

use super::{print, upkeep};
use crate::policy::{Home, Host};
use crate::services::keys::HostKey;

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Print the public key with which this host signs trails
    Key,
    #[command(flatten)]
    Upkeep(upkeep::HostVerb),
}

pub fn main(verb: Verb, home: Home) -> Result<u8> {
    match verb {
        Verb::Key => {
            let Host { home, config } = Host::load(home)?;
            Ok(print(HostKey::of(&home)?.line(&config.name)? + "\n").map(|()| 0)?)
        }
        Verb::Upkeep(verb) => upkeep::host(verb, home),
    }
}
