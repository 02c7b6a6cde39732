//! The verbs that look after a host once it is set up.

mod drain;
mod findings;
mod ps;

use std::path::PathBuf;

use anyhow::Result;
use dago::cli::options::Format;
use dago::cli::{json, print};
use dago_common::text::say;
use dago_host::upkeep::{self, Recovery, check, doctor};
use dago_host::{Home, Host};
use dago_transport::Destination;

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Verb {
    /// Build a jail, and say which protections are in force and how to get the others
    Doctor {
        /// The settings of the sshd that agents come through [default: the home's, and the system's]
        #[arg(long, value_name = "FILE")]
        sshd_config: Option<PathBuf>,

        #[command(flatten)]
        format: Format,
    },
    /// List the agents that are running or waiting on this host, with what they use
    Ps(ps::Arguments),
}

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum HostVerb {
    /// Check host.toml and what it names, and ask each peer whether it takes this host's agents
    Check {
        /// Ask only these [default: each that a tier's `go` allows, and it or ssh_config names]
        #[arg(value_name = "PEER")]
        peers: Vec<Destination>,

        #[command(flatten)]
        format: Format,
    },
    /// Take no more agents, for maintenance. Those that are here go on
    Drain(drain::Arguments),
    /// Take agents again
    Undrain,
    /// Resume whatever a crash or a reboot left, and remove what is past its retention
    Recover(Format),
}

pub fn main(verb: Verb, home: Home) -> Result<u8> {
    match verb {
        Verb::Doctor { sshd_config, format } => {
            findings::show(&doctor::examine(home, sshd_config.as_deref())?, format.json)
        }
        Verb::Ps(arguments) => ps::main(arguments, home),
    }
}

pub fn host(verb: HostVerb, home: Home) -> Result<u8> {
    match verb {
        HostVerb::Check { peers, format } => {
            findings::show(&check::examine(&home, peers), format.json)
        }
        HostVerb::Drain(arguments) => drain::drain(arguments, home),
        HostVerb::Undrain => drain::undrain(home),
        HostVerb::Recover(format) => recover(home, format.json),
    }
}

fn recover(home: Home, as_json: bool) -> Result<u8> {
    let recovery = upkeep::recover(&Host::open(home)?)?;
    let Recovery { resumed, queued, busy, expired, problems } = &recovery;
    print(match as_json {
        true => json(&recovery)?,
        false => format!(
            "{resumed} resumed, {queued} queued, {busy} already at work, {expired} expired\n"
        ),
    })?;
    problems.iter().for_each(say);
    Ok(u8::from(!problems.is_empty()))
}
