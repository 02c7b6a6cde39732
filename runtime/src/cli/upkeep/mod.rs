//! The verbs that look after a host once it is set up.

mod check;
mod doctor;
mod drain;
mod findings;
mod login;
mod ps;
mod trial;

use anyhow::{Context, Result, ensure};
use dago_common::text::say;
use dago_host::journey::{dispatch, removal};
use dago_host::setup::AS_THE_ACCOUNT;
use dago_host::spool::{Label, Stage};
use dago_host::{Home, Host};

use super::options::Format;
use super::{json, print};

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
fn tickets(host: &Host) -> Result<Vec<(Label, bool)>> {
    let lock = host.spool.lock()?;
    let look = |label: Label| {
        let is_held = label.stage != Stage::Queued && host.spool.take(&lock, &label)?.is_none();
        Ok((label, is_held))
    };
    host.spool.tickets(&lock)?.into_iter().map(look).collect()
}

fn recover(home: Home, as_json: bool) -> Result<u8> {
    let host = Host::open(home)?;
    let awaits_a_jail = |(label, is_held): &(Label, bool)| {
        !is_held && matches!(label.stage, Stage::Queued | Stage::Running)
    };
    // Workers start where we stand, and would refuse their agents for what is missing only here.
    if tickets(&host)?.iter().any(awaits_a_jail) {
        host.unattended_machine().context("no agent can resume from here")?;
    }
    let (found, expired) = (dispatch::resume(&host)?, removal::sweep(&host, true)?);
    let dispatch::Resumed { started, queued, busy, mut problems, .. } = found;
    let unreadable =
        host.spool.ids()?.into_iter().filter_map(|id| host.spool.journey(&id).latest().err());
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
