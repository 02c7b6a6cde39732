//! A sandbox's place among a host's `max_agents`. It never queues for one, since its client waits.

use anyhow::{Result, ensure};
use dago_agent::Envelope;
use dago_wire::sandbox::Cause;

use super::Refusal;
use crate::Host;
use crate::journey::{dispatch, drain};
use crate::spool::{Lock, Sender, Stage, Ticket};

/// `most` is how many sandboxes the envelope's owner may have.
pub(super) fn take(host: &Host, envelope: &Envelope, most: u32) -> Result<Ticket> {
    let lock = host.spool.lock()?;
    drain::require_open(host).map_err(|why| Refusal(Cause::Busy, format!("{why:#}")))?;
    // Agents that wait come first.
    dispatch::advance(host, &lock)?;
    issue(host, &lock, envelope, most).or_else(|_| {
        // Dead processes may be holding the places.
        dispatch::resume_locked(host, &lock)?;
        issue(host, &lock, envelope, most)
    })
}

fn issue(host: &Host, lock: &Lock, envelope: &Envelope, most: u32) -> Result<Ticket> {
    let busy = |words: String| Refusal(Cause::Busy, words);
    let (tickets, sender) = (host.spool.tickets(lock)?, Sender::of(&envelope.owner));
    let own = tickets.iter().filter(|one| one.stage == Stage::Sandbox && one.sender == sender);
    ensure!(
        own.count() < most as usize,
        busy(format!(
            "this key has all that its tier allows (sandboxes = {most}); remove one first"
        ))
    );
    let (name, places) = (host.name(), host.config.max_agents);
    ensure!(
        tickets.iter().filter(|one| one.stage.has_jail()).count() < places as usize,
        busy(format!("{name} is full (max_agents = {places}); try again later"))
    );
    let mut ticket = host.spool.issue(lock, &tickets, envelope, 0)?;
    ticket.restage(lock, Stage::Sandbox).map(|()| ticket)
}

/// Starts whatever waited for it.
pub(super) fn free(host: &Host, ticket: Ticket) -> Result<()> {
    let lock = host.spool.lock()?;
    ticket.remove(&lock)?;
    dispatch::advance(host, &lock)
}
