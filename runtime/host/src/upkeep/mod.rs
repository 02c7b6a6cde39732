//! Looking after a host once it is set up: examining it, seeing what it runs, draining it and
//! recovering it. Each returns what it has found, and prints nothing.

pub mod agents;
pub mod check;
pub mod doctor;
pub mod findings;
mod login;
mod peers;
mod shell;
mod storage;
mod tiers;
mod trial;

use anyhow::{Context, Result, ensure};

use crate::journey::drain::Drain;
use crate::journey::{dispatch, removal};
use crate::setup::AS_THE_ACCOUNT;
use crate::spool::{Label, Stage};
use crate::{Home, Host};

/// The wrong home must not pass for a host that is idle, or drained.
pub fn require_host(home: &Home) -> Result<()> {
    ensure!(
        home.host_toml().exists() || home.spool().exists(),
        "there is no host in {}; pass --home, or {AS_THE_ACCOUNT}",
        home.config.display()
    );
    Ok(())
}

/// The spool's tickets in the order of the queue, each with whether a process holds it.
fn tickets(host: &Host) -> Result<Vec<(Label, bool)>> {
    let lock = host.spool.lock()?;
    let with_holder = |label: Label| {
        let is_held = label.stage != Stage::Queued && host.spool.take(&lock, &label)?.is_none();
        Ok((label, is_held))
    };
    host.spool.tickets(&lock)?.into_iter().map(with_holder).collect()
}

/// How many agents still need a jail, and whether any process is at work on one. Those that wait
/// for their next host don't count, since they may do so for days.
pub fn unfinished(host: &Host) -> Result<(usize, bool)> {
    let mut tickets = tickets(host)?;
    tickets.retain(|(label, is_held)| match label.stage {
        Stage::Incoming | Stage::Sandbox => *is_held,
        stage => stage != Stage::Sending,
    });
    Ok((tickets.len(), tickets.iter().any(|(_, is_held)| *is_held)))
}

/// For those who look at a host that is drained.
pub fn drain_notice(home: &Home) -> Option<String> {
    let drain = Drain::of(home).transpose()?;
    Some(drain.map_or_else(|why| format!("{why:#}"), |drain| format!("this host is {drain}")))
}

/// What [`recover`] has found and done.
#[derive(serde::Serialize)]
pub struct Recovery {
    pub busy: usize,
    pub expired: usize,
    pub problems: Vec<String>,
    pub queued: usize,
    pub resumed: usize,
}

/// Resumes whatever a crash or a reboot left, and removes what is past its retention.
pub fn recover(host: &Host) -> Result<Recovery> {
    let awaits_a_jail = |(label, is_held): &(Label, bool)| {
        !is_held && matches!(label.stage, Stage::Queued | Stage::Running)
    };
    // Workers start where we stand, and would refuse their agents for what is missing only here.
    if tickets(host)?.iter().any(awaits_a_jail) {
        host.unattended_machine().context("no agent can resume from here")?;
    }
    let (found, expired) = (dispatch::resume(host)?, removal::sweep(host, true)?);
    let dispatch::Resumed { started, queued, busy, mut problems, .. } = found;
    let unreadable =
        host.spool.ids()?.into_iter().filter_map(|id| host.spool.journey(&id).latest().err());
    problems.extend(unreadable.map(|error| format!("{error:#}")));
    Ok(Recovery { busy, expired, problems, queued, resumed: started })
}
