//! Forgetting journeys: when the owner says so, and when their retention is over.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use dago_agent::Id;
use dago_transport::{Client, Destination, Fault, FaultKind};

use super::follow::{self, Discard};
use super::protocol::{self, Pass, Phase, Query, Removal, Reply, Request, Status};
use super::{Caller, dispatch, family};
use crate::Host;
use crate::services::mechanism_state::StateFile;
use crate::spool::{Lock, State};

const SWEEP_INTERVAL: Duration = Duration::from_secs(3600);
/// How long a pointer outlives the retention while the host that it names can't be asked.
const POINTER_GRACE: Duration = Duration::from_secs(90 * 86_400);
/// How long a removal waits for a worker that is finishing.
const WORKER_PATIENCE: Duration = Duration::from_secs(10);

/// Removes a finished journey from every host that it has been on. Returns their IDs.
///
/// A first pass makes sure that no hop is still open. If one were, its sender would offer it
/// again, and a host that had forgotten the journey would run it a second time.
pub fn remove(host: &Host, caller: &Caller, removal: Removal) -> Result<Vec<String>> {
    let Removal { id, pass, mut visited } = removal;
    let Some(pass) = pass else {
        if !id.trim().is_empty()
            && host.entries(caller, &id)?.is_empty()
            && let [(first, _), others @ ..] = &host.promises(caller, &id)?[..]
        {
            let is_one = others.iter().all(|(other, _)| other == first);
            ensure!(is_one, "several journeys start with {id}; give more of the ID");
            return remove_promises(host, caller, first).map(|()| visited);
        }
        let mut query = Query { id, ..Query::default() };
        let Reply::Status(status) = follow::here(host, caller, &mut query, &mut Discard)? else {
            bail!("the way to the agent runs in a circle");
        };
        ensure!(status.state != Phase::Unreachable, status.detail.unwrap_or_default());
        ensure!(
            status.state != Phase::Held,
            "the journey is held for review; it can be removed once the steward has released or rejected it"
        );
        ensure!(
            status.state == Phase::Ended,
            "the journey has not ended; wait for it, or kill it first"
        );
        let make = |pass| {
            remove(
                host,
                caller,
                Removal { id: query.id.clone(), pass: Some(pass), visited: Vec::new() },
            )
        };
        return make(Pass::Check).and_then(|_| make(Pass::Remove));
    };
    let id: Id = id.parse()?;
    if visited.contains(host.spool.host_id()?) {
        return Ok(visited);
    }
    visited.push(host.spool.host_id()?.clone());
    let is_here = !host.entries(caller, id.as_str())?.is_empty();
    is_here.then(|| await_workers(host, &id)).transpose()?;
    for to in family::sent_to(host, caller, &id)? {
        let removal = Removal { id: id.to_string(), pass: Some(pass), visited };
        visited = remove_there(&caller.client(host), &to.parse()?, removal)
            .context("the journey is kept")?;
    }
    if is_here && pass == Pass::Remove {
        let lock = await_workers(host, &id)?;
        host.spool.remove_journey(&lock, &id)?;
        dispatch::resume_locked(host, &lock)?;
    } else if pass == Pass::Remove && !host.promises(caller, id.as_str())?.is_empty() {
        remove_promises(host, caller, &id)?;
    }
    Ok(visited)
}

fn remove_promises(host: &Host, caller: &Caller, id: &Id) -> Result<()> {
    let lock = await_workers(host, id)?;
    for (_, promise) in host.promises(caller, id.as_str())? {
        host.spool.remove_promise(&lock, id, &promise)?;
    }
    dispatch::resume_locked(host, &lock).map(drop)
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

fn is_finished(host: &Host, lock: &Lock, id: &Id) -> Result<bool> {
    Ok(host.spool.tickets(lock)?.iter().all(|ticket| ticket.id != *id))
}

/// The spool's lock, at a moment when the journey has no ticket.
pub(super) fn await_workers(host: &Host, id: &Id) -> Result<Lock> {
    let start = Instant::now();
    while start.elapsed() < WORKER_PATIENCE {
        let lock = host.spool.lock()?;
        dispatch::withdraw_damaged(host, &lock, id)?;
        if is_finished(host, &lock, id)? {
            return Ok(lock);
        }
        dispatch::resume_locked(host, &lock)?;
        drop(lock);
        std::thread::sleep(Duration::from_millis(20));
    }
    bail!("{} still has a hop to confirm or a mail to send for it; try again later", host.name())
}

pub fn sweep_if_due(host: &Host, may_ask: bool) -> Result<()> {
    if host.spool.claim_sweep(SWEEP_INTERVAL.min(host.config.spool.retention.0))? {
        sweep(host, may_ask)?;
    }
    Ok(())
}

/// Removes what is past its retention, and returns how many journeys that was. A pointer stays
/// while its journey goes on; `may_ask` says that there is time to find that out.
pub fn sweep(host: &Host, may_ask: bool) -> Result<usize> {
    let retention = host.config.spool.retention.0;
    let (mut removed, mut down) = (0, BTreeSet::new());
    for id in host.spool.ids()? {
        let journey = host.spool.journey(&id);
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
            match asks.then(|| follow::here(host, &Caller::Account, &mut query, &mut Discard)) {
                // If it has ended, that is now noted, and starts the last retention.
                Some(Ok(Reply::Status(status))) if status.state != Phase::Unreachable => continue,
                // The host where it ended has forgotten it.
                Some(Err(error)) if Fault::kind_of(&error) == Some(FaultKind::Unknown) => {}
                _ if changed.age() > retention + POINTER_GRACE => {}
                _ => {
                    down.insert(pointer.to);
                    continue;
                }
            }
        }
        let lock = host.spool.lock()?;
        if is_finished(host, &lock, &id)? && journey.changed().is_ok_and(|now| now == changed) {
            host.spool.remove_journey(&lock, &id)?;
            removed += 1;
        }
    }
    let lock = host.spool.lock()?;
    host.spool.expire_refusals(retention)?;
    host.spool.expire_spent(&lock)?;
    crate::evidence::Evidence::expire(host)?;
    let is_here =
        |name: &str| name.parse().is_ok_and(|id| host.spool.journey(&id).changed().is_ok());
    StateFile::expire(&host.home, retention + POINTER_GRACE, is_here)?;
    host.spool.recount(&lock)?;
    dispatch::resume_locked(host, &lock)?;
    Ok(removed)
}
