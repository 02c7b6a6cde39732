//! Forgetting journeys: when the owner says so, and when their retention is over.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::follow::{self, Discard};
use super::protocol::{self, Pass, Phase, Query, Removal, Reply, Request, Status};
use super::{Caller, Site, dispatch, family};
use crate::agent::Id;
use crate::services::memory::Memory;
use crate::spool::{Lock, State};
use crate::ssh::{Client, Destination, Fault, Trouble};

const SWEEP_INTERVAL: Duration = Duration::from_secs(3600);
/// How long a pointer outlives the retention while the host that it names can't be asked.
const POINTER_GRACE: Duration = Duration::from_secs(90 * 86_400);
/// How long a removal waits for a worker that is finishing.
const WORKER_PATIENCE: Duration = Duration::from_secs(10);

/// Removes a finished journey from every host that it has been on. Returns their IDs.
///
/// A first pass makes sure that no hop is still open. If one were, its sender would offer it
/// again, and a host that had forgotten the journey would run it a second time.
pub fn remove(site: &Site, caller: &Caller, removal: Removal) -> Result<Vec<String>> {
    let Removal { id, pass, mut visited } = removal;
    let Some(pass) = pass else {
        let mut query = Query { id, ..Query::default() };
        let Reply::Status(status) = follow::here(site, caller, &mut query, &mut Discard)? else {
            bail!("the way to the agent runs in a circle");
        };
        ensure!(status.state != Phase::Unreachable, status.detail.unwrap_or_default());
        ensure!(
            status.state == Phase::Ended,
            "the journey has not ended; wait for it, or kill it first"
        );
        let make = |pass| {
            remove(
                site,
                caller,
                Removal { id: query.id.clone(), pass: Some(pass), visited: Vec::new() },
            )
        };
        return make(Pass::Check).and_then(|_| make(Pass::Remove));
    };
    let id: Id = id.parse()?;
    if visited.contains(&site.spool.host_id) {
        return Ok(visited);
    }
    visited.push(site.spool.host_id.clone());
    let is_here = !site.matching(caller, id.as_str())?.is_empty();
    is_here.then(|| await_workers(site, &id)).transpose()?;
    for to in family::sent_to(site, caller, &id)? {
        let removal = Removal { id: id.to_string(), pass: Some(pass), visited };
        visited =
            remove_there(&site.client(), &to.parse()?, removal).context("the journey is kept")?;
    }
    if is_here && pass == Pass::Remove {
        let lock = await_workers(site, &id)?;
        site.spool.remove_journey(&lock, &id)?;
        dispatch::resume_locked(site, &lock)?;
    }
    Ok(visited)
}

pub fn remove_there(
    client: &Client,
    to: &Destination,
    removal: Removal,
) -> Result<Vec<String>, Fault> {
    match protocol::ask(client, to, &Request::Remove(removal))? {
        Reply::Visited { hosts } => Ok(hosts),
        _ => Err(protocol::out_of_turn(to)),
    }
}

fn is_finished(site: &Site, lock: &Lock, id: &Id) -> Result<bool> {
    Ok(site.spool.tickets(lock)?.iter().all(|ticket| ticket.id != *id))
}

/// The spool's lock, at a moment when the journey has no ticket.
pub(super) fn await_workers(site: &Site, id: &Id) -> Result<Lock> {
    let start = Instant::now();
    while start.elapsed() < WORKER_PATIENCE {
        let lock = site.spool.lock()?;
        if is_finished(site, &lock, id)? {
            return Ok(lock);
        }
        dispatch::resume_locked(site, &lock)?;
        drop(lock);
        std::thread::sleep(Duration::from_millis(20));
    }
    bail!("{} still has a hop to confirm or a mail to send for it; try again later", site.name())
}

pub fn sweep_if_due(site: &Site, may_ask: bool) -> Result<()> {
    if site.spool.claim_sweep(SWEEP_INTERVAL.min(site.host.config.spool.retention.0))? {
        sweep(site, may_ask)?;
    }
    Ok(())
}

/// Removes what is past its retention, and returns how many journeys that was. A pointer stays
/// while its journey goes on; `may_ask` says that there is time to find that out.
pub fn sweep(site: &Site, may_ask: bool) -> Result<usize> {
    let retention = site.host.config.spool.retention.0;
    let (mut removed, mut down) = (0, BTreeSet::new());
    for id in site.spool.ids()? {
        let journey = site.spool.journey(&id);
        let Some(changed) = journey.changed().ok().filter(|changed| changed.age() > retention)
        else {
            continue;
        };
        let Ok(record) = journey.latest() else { continue };
        if let Some(State::Moved(pointer)) = record.map(|record| record.state)
            && journey.known_end::<Status>().is_none()
        {
            let mut query = Query { id: id.to_string(), ..Query::default() };
            let asks = may_ask && !down.contains(&pointer.to);
            match asks.then(|| follow::here(site, &Caller::Account, &mut query, &mut Discard)) {
                // If it has ended, that is now noted, and starts the last retention.
                Some(Ok(Reply::Status(status))) if status.state != Phase::Unreachable => continue,
                // The host where it ended has forgotten it.
                Some(Err(error)) if Fault::trouble_of(&error) == Some(Trouble::Unknown) => {}
                _ if changed.age() > retention + POINTER_GRACE => {}
                _ => {
                    down.insert(pointer.to);
                    continue;
                }
            }
        }
        let lock = site.spool.lock()?;
        if is_finished(site, &lock, &id)? && journey.changed().is_ok_and(|now| now == changed) {
            site.spool.remove_journey(&lock, &id)?;
            removed += 1;
        }
    }
    let lock = site.spool.lock()?;
    site.spool.expire_refusals(retention)?;
    site.spool.expire_spent(&lock)?;
    let is_here =
        |name: &str| name.parse().is_ok_and(|id| site.spool.journey(&id).changed().is_ok());
    Memory::expire(&site.host.home, retention + POINTER_GRACE, is_here)?;
    site.spool.recount(&lock)?;
    dispatch::resume_locked(site, &lock)?;
    Ok(removed)
}
