//! Starts a worker for each visit that is due and has none. This is both the queue and recovery,
//! and it needs no daemon: arrivals, finishing visits and waiting senders all call it.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use dago_agent::Id;
use dago_common::disk::Damaged;
use dago_common::grants::ImageName;
use dago_rules::{Storage, Terms};

use super::worker;
use crate::admission::Submitter;
use crate::spool::{Label, Lock, Record, Sender, Stage, State, Ticket, Usage};
use crate::{Home, Host};

/// With more tickets than this, routine passes look for dead workers only every [`PROBE_INTERVAL`].
const CROWD: usize = 32;
const PROBE_INTERVAL: Duration = Duration::from_secs(2);

/// What one pass found.
#[derive(Debug, Default)]
pub struct Resumed {
    pub started: usize,
    pub queued: usize,
    /// Visits that had a live process already.
    pub busy: usize,
    /// Why some visits could not be taken up. They stay as they are.
    pub problems: Vec<String>,
    pub has_newcomer: bool,
}

pub fn resume(host: &Host) -> Result<Resumed> {
    resume_locked(host, &host.spool.lock()?)
}

pub(crate) fn resume_locked(host: &Host, lock: &Lock) -> Result<Resumed> {
    pass(host, lock, None, false)
}

/// [`resume_locked`] for what every visit does, which must not cost more in a crowd.
pub(crate) fn advance(host: &Host, lock: &Lock) -> Result<()> {
    pass(host, lock, None, true).map(drop)
}

/// [`resume`] for those who wait, of whom one a second is enough.
pub(super) fn resume_if_due(host: &Host) -> Result<()> {
    let lock = host.spool.lock()?;
    let is_due = host.spool.claim_probe(&lock, Duration::from_secs(1));
    is_due.then(|| resume_locked(host, &lock)).transpose().map(drop)
}

/// Queues a visit whose record is still to be written under `lock`, so that its worker gets ready
/// meanwhile. Returns whether it has one. If not, any later pass would start it.
pub(super) fn enqueue(host: &Host, lock: &Lock, mut ticket: Ticket) -> bool {
    let (queued, label) = (ticket.restage(lock, Stage::Queued), ticket.label.clone());
    drop(ticket);
    queued.is_ok() && pass(host, lock, Some(&label), true).is_ok_and(|pass| pass.has_newcomer)
}

/// `newcomer` is a ticket that is being accepted.
fn pass(host: &Host, lock: &Lock, newcomer: Option<&Label>, is_routine: bool) -> Result<Resumed> {
    let (mut resumed, mut queue, mut running) = (Resumed::default(), Vec::new(), 0);
    let tickets = host.spool.tickets(lock)?;
    let probes =
        !is_routine || tickets.len() <= CROWD || host.spool.claim_probe(lock, PROBE_INTERVAL);
    for label in tickets {
        if label.stage == Stage::Queued {
            queue.push(label);
        } else if newcomer.is_some_and(|new| (&new.id, new.hop) == (&label.id, label.hop)) {
            // An earlier offer's. With no record yet, withdrawing it would take the new one's files.
        } else if probes && let Some(orphan) = host.spool.take(lock, &label)? {
            match take_up(host, lock, orphan, &mut resumed) {
                Ok(requeued) => queue.extend(requeued),
                Err(error) => resumed.problems.push(format!("{}: {error:#}", label.id)),
            }
        } else {
            resumed.busy += 1;
            running += u32::from(label.stage.has_jail());
        }
    }
    let usage = host.spool.usage(lock)?;
    for label in queue {
        if running < host.config.max_agents
            && has_room(host, &usage, &label.sender)
            && let Some(ticket) = host.spool.take(lock, &label)?
        {
            let is_new = newcomer.is_some_and(|new| new.stamp == label.stamp);
            start_worker(host, lock, ticket, Stage::Running, is_new)?;
            resumed.has_newcomer |= is_new;
            running += 1;
            resumed.started += 1;
        } else {
            resumed.queued += 1;
        }
    }
    Ok(resumed)
}

/// A visit leaves more than it brought, so none starts while results fill the spool.
pub(super) fn has_room(host: &Host, usage: &Usage, sender: &Sender) -> bool {
    let (all, each) = (host.config.spool.max_size, host.config.spool.max_size_per_sender);
    usage.total(each) < all.0 && usage.of(sender) < each.0
}

/// Deals with a ticket whose process has died. Returns its label if it goes back into the queue.
fn take_up(
    host: &Host,
    lock: &Lock,
    mut ticket: Ticket,
    resumed: &mut Resumed,
) -> Result<Option<Label>> {
    match record_of(host, &ticket.label)?.map(|record| record.state) {
        None => withdraw(host, lock, ticket)?,
        Some(State::Queued | State::Running) => {
            ticket.restage(lock, Stage::Queued)?;
            return Ok(Some(ticket.label));
        }
        Some(_) => {
            start_worker(host, lock, ticket, Stage::Sending, false)?;
            resumed.started += 1;
        }
    }
    Ok(None)
}

/// The visit that a ticket may work on. A ticket of an offer that was never accepted has none.
pub(super) fn record_of(host: &Host, label: &Label) -> Result<Option<Record>> {
    Ok(host.spool.journey(&label.id).load(label.hop)?.filter(|record| record.ticket == label.stamp))
}

/// Removes the ticket of a visit that never got a record, and what it left.
pub(super) fn withdraw(host: &Host, lock: &Lock, ticket: Ticket) -> Result<()> {
    let (journey, hop) = (host.spool.journey(&ticket.label.id), ticket.label.hop);
    if !journey.hops()?.contains(&hop) {
        journey.remove_visit(hop)?;
        journey.remove_if_empty();
    }
    ticket.remove(lock)
}

/// Removes the tickets of a journey that no worker can go on with, since their record is damaged.
pub(super) fn withdraw_damaged(host: &Host, lock: &Lock, id: &Id) -> Result<()> {
    for label in host.spool.tickets(lock)?.iter().filter(|one| one.id == *id) {
        if record_of(host, label).is_err_and(|error| error.is::<Damaged>())
            && let Some(ticket) = host.spool.take(lock, label)?
        {
            ticket.remove(lock)?;
            host.spool.recount(lock)?;
        }
    }
    Ok(())
}

/// Fails if an agent that has been accepted will need the image for its jail.
pub(crate) fn require_unwanted(home: &Home, image: &ImageName) -> Result<()> {
    let spool = crate::spool::Spool::at(home.spool());
    let tickets = if home.spool().exists() { spool.tickets(&spool.lock()?)? } else { Vec::new() };
    if tickets.is_empty() {
        return Ok(());
    }
    let host = Host::load(home.clone())?;
    for record in tickets.iter().filter_map(|label| record_of(&host, label).ok()?) {
        let (State::Queued | State::Running, Some(key)) = (&record.state, record.sender) else {
            continue;
        };
        let requests = record.metadata.manifest.requests.overlaid(&record.envelope.requests);
        // One that would be refused needs no image.
        let terms = Submitter::Key(key)
            .tier(&host, &record.envelope)
            .and_then(|(_, tier)| Terms::decide(&host.config, &tier, &requests, Storage::Spool));
        ensure!(
            !terms.is_ok_and(|terms| home.images().stored_name(&terms.image) == *image),
            "the image \"{image}\" is in use: journey {0} waits to run in it; try again once that has \
             run, or end it with `dago kill {0}`",
            record.envelope.id()
        );
    }
    Ok(())
}

/// Whether a process works on the journey.
pub(super) fn has_worker(host: &Host, id: &Id) -> Result<bool> {
    let lock = host.spool.lock()?;
    let is_held = |label: &Label| matches!(host.spool.take(&lock, label), Ok(None));
    Ok(host.spool.tickets(&lock)?.iter().filter(|one| one.id == *id).any(is_held))
}

/// Lets a queued visit that is marked as killed end now, without waiting for a place.
pub(super) fn expedite(host: &Host, id: &Id) -> Result<()> {
    let lock = host.spool.lock()?;
    resume_locked(host, &lock)?;
    for label in
        host.spool.tickets(&lock)?.iter().filter(|one| one.id == *id && one.stage == Stage::Queued)
    {
        if let Some(ticket) = host.spool.take(&lock, label)? {
            start_worker(host, &lock, ticket, Stage::Sending, false)?;
        }
    }
    Ok(())
}

/// The ticket's lock passes to the worker as its standard input, so it is never free in between.
fn start_worker(
    host: &Host,
    lock: &Lock,
    mut ticket: Ticket,
    stage: Stage,
    is_new: bool,
) -> Result<()> {
    ticket.restage(lock, stage)?;
    let program = std::env::current_exe().ok().filter(|path| path.exists());
    let mut command = Command::new(program.unwrap_or("/proc/self/exe".into()));
    command.arg0("dago-run").arg(worker::FLAG).arg(ticket.label.to_string());
    command.arg(&host.home.config).arg(&host.home.state).current_dir("/");
    command.env_clear().envs(dago_common::environment::fixed());
    command.args(is_new.then_some(worker::FIRST));
    let errors = host.spool.error_log().map_or_else(|_| Stdio::null(), Stdio::from);
    command.stdin(ticket.into_file()).stdout(Stdio::null()).stderr(errors);
    dago_sys::spawn_detached(&mut command).context("can't start a worker")
}

/// Whether a visit of the ticket's journey, other than its own, is unfinished here.
fn has_sibling(host: &Host, lock: &Lock, label: &Label) -> Result<bool> {
    let is_sibling = |other: &Label| other.id == label.id && other.stamp != label.stamp;
    Ok(host
        .spool
        .tickets(lock)?
        .iter()
        .any(|other| is_sibling(other) && other.stage != Stage::Incoming))
}

/// A journey that comes back counts by its ticket again, until that retires.
pub(super) fn uncharge(host: &Host, lock: &Lock, label: &Label) -> Result<()> {
    if !has_sibling(host, lock, label)? {
        host.spool.charge(lock, &label.sender, -(host.spool.journey(&label.id).size() as i64))?;
    }
    Ok(())
}

/// Runs `change` on the files of a journey that may have retired, and keeps its owner's usage right.
pub(super) fn change_files<T>(
    host: &Host,
    record: &Record,
    change: impl FnOnce() -> T,
) -> Result<T> {
    let (lock, id) = (host.spool.lock()?, record.envelope.id());
    let has_visit = |one: &Label| one.id == id && one.stage != Stage::Incoming;
    let (journey, has_ticket) =
        (host.spool.journey(&id), host.spool.tickets(&lock)?.iter().any(has_visit));
    let (before, changed) = (journey.size(), change());
    let growth = journey.size() as i64 - before as i64;
    if !has_ticket && growth != 0 {
        host.spool.charge(&lock, &Sender::of(&record.envelope.owner), growth)?;
    }
    Ok(changed)
}

/// Ends the ticket of a visit that needs nothing more, and starts whatever waited for its place.
pub(super) fn retire(host: &Host, ticket: Ticket) -> Result<()> {
    let (lock, journey) = (host.spool.lock()?, host.spool.journey(&ticket.label.id));
    if !has_sibling(host, &lock, &ticket.label)? {
        // The last visit says all that the earlier ones did.
        let hops = journey.hops()?;
        hops.iter().rev().skip(1).try_for_each(|&hop| journey.remove_visit(hop))?;
        host.spool.charge(&lock, &ticket.label.sender, journey.size() as i64)?;
    }
    ticket.remove(&lock)?;
    advance(host, &lock)
}
