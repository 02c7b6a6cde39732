//! The verbs that look after a host once it is set up.

mod check;
mod doctor;
mod drain;
mod findings;
mod login;
mod ps;
mod trial;

use anyhow::{Context, Result, ensure};

use super::options::Format;
use super::{json, print};
use crate::host::AS_THE_ACCOUNT;
use crate::journey::{Site, dispatch, removal};
use crate::policy::{Home, Host};
use crate::spool::{Label, Stage};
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
fn require_host(home: &Home) -> Result<()> {
    ensure!(
        home.host_toml().exists() || home.spool().exists(),
        "there is no host in {}; pass --home, or {AS_THE_ACCOUNT}",
        home.config.display()
    );
    Ok(())
}

/// The spool's tickets in the order of the queue, each with whether a process has it in hand.
fn tickets(site: &Site) -> Result<Vec<(Label, bool)>> {
    let lock = site.spool.lock()?;
    let look = |label: Label| {
        let is_held = label.stage != Stage::Queued && site.spool.take(&lock, &label)?.is_none();
        Ok((label, is_held))
    };
    site.spool.tickets(&lock)?.into_iter().map(look).collect()
}

fn recover(home: Home, as_json: bool) -> Result<u8> {
    let site = Site::open(Host::load(home)?)?;
    let awaits_a_jail = |(label, is_held): &(Label, bool)| {
        !is_held && matches!(label.stage, Stage::Queued | Stage::Running)
    };
    // Workers start where we stand, and would refuse their agents for what is missing only here.
    if tickets(&site)?.iter().any(awaits_a_jail) {
        site.host.unattended_machine().context("no agent can resume from here")?;
    }
    let (found, expired) = (dispatch::resume(&site)?, removal::sweep(&site, true)?);
    let dispatch::Resumed { started, queued, busy, mut problems, .. } = found;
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
