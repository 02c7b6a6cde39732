//! The verbs that look after a host once it is set up.

mod check;
mod doctor;
mod drain;
mod findings;
mod login;
mod ps;
mod trial;

use anyhow::{Result, ensure};

use super::options::Format;
use super::{json, print};
use crate::journey::{Site, dispatch, removal};
use crate::policy::{Home, Host};
use crate::text::say;

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Build a jail, and say which protections are in force and how to get the others
    Doctor(doctor::Arguments),
    /// List the agents that are running or waiting on this host, with what they use
    Ps(ps::Arguments),
}

#[derive(clap::Subcommand)]
pub enum HostVerb {
    /// Check host.toml and what it names, and ask each peer whether it takes this host's agents
    Check(check::Arguments),
    /// Take no more agents, for maintenance. Those that are here go on
    Drain(drain::Arguments),
    /// Take agents again
    Undrain,
    /// Resume whatever a crash or a reboot left, and remove what is past its retention
    Recover(Format),
}

pub fn main(verb: Verb, home: Home) -> Result<u8> {
    match verb {
        Verb::Doctor(arguments) => doctor::main(arguments, home),
        Verb::Ps(arguments) => ps::main(arguments, home),
    }
}

pub fn host(verb: HostVerb, home: Home) -> Result<u8> {
    match verb {
        HostVerb::Check(arguments) => check::main(arguments, home),
        HostVerb::Drain(arguments) => drain::drain(arguments, home),
        HostVerb::Undrain => drain::undrain(home),
        HostVerb::Recover(format) => recover(home, format.json),
    }
}

/// The wrong home must not pass for a host that is idle, or drained.
fn of_a_host(home: Home) -> Result<Home> {
    ensure!(
        home.host_toml().exists() || home.spool().exists(),
        "there is no host in {}; run this as the host's account, and pass its --home",
        home.config.display()
    );
    Ok(home)
}

fn recover(home: Home, as_json: bool) -> Result<u8> {
    let site = Site::open(Host::load(home)?)?;
    let (found, expired) = (dispatch::resume(&site)?, removal::sweep(&site, true)?);
    let dispatch::Resumed { started, queued, busy, mut problems } = found;
    let unreadable =
        site.spool.ids()?.into_iter().filter_map(|id| site.spool.journey(&id).latest().err());
    problems.extend(unreadable.map(|error| format!("{error:#}")));
    print(match as_json {
        true => json(
            &serde_json::json!({"resumed": started, "queued": queued, "busy": busy, "expired": expired, "problems": problems}),
        )?,
        false => format!(
            "{started} resumed, {queued} queued, {busy} already at work, {expired} expired\n"
        ),
    })?;
    problems.iter().for_each(say);
    Ok(u8::from(!problems.is_empty()))
}
