//! Taking an agent in: room is kept for it, it is checked and stored, and then it is accepted.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, Read};

use anyhow::{Context, Result, ensure};

use super::protocol::Reply;
use super::{Site, dispatch, removal};
use crate::agent::archive::Papers;
use crate::agent::output::{Log, MAX_LOG};
use crate::agent::{Envelope, Id, scan};
use crate::policy::{Plan, Storage};
use crate::spool::{self, Label, Lock, Part, Record, Refusal, Sender, Stage, Ticket};
use crate::units::{Size, Time};

/// What must stay free on the disk, so that accepted agents can finish.
const DISK_RESERVE: u64 = 16 << 20;

/// A refusal for want of room, which may pass.
#[derive(Debug)]
pub struct NoRoom(String);

impl std::error::Error for NoRoom {}

impl fmt::Display for NoRoom {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(out)
    }
}

/// An agent on its way in. Dropping it before [`Self::accept`] leaves nothing behind.
pub struct Arrival<'a> {
    site: &'a Site,
    envelope: Envelope,
    papers: Papers,
    ticket: Option<Ticket>,
}

/// Takes an archive that came with no envelope, from stock ssh, scp or SFTP.
pub fn submit(site: &Site, owner: &str, name: &str, archive: impl Read) -> Result<Id> {
    let envelope = Envelope::new(owner, name);
    let (id, name) = (envelope.id(), envelope.name.clone());
    let accepted = Arrival::begin(site, envelope, 0).and_then(|mut arrival| {
        arrival.store_archive(archive)?;
        arrival.store_output(io::empty())?;
        arrival.accept(owner)
    });
    accepted.map(|_| id).inspect_err(|why| {
        let refusal = Refusal { at: Time::now(), name, why: format!("{why:#}") };
        let _ = site.spool.add_refusal(&Sender::of(owner), refusal);
    })
}

/// The answer that this host has already given for a hop, if it has. No policy can change it.
pub(super) fn earlier_answer(site: &Site, _: &Lock, envelope: &Envelope) -> Result<Option<Reply>> {
    let (id, journey) = (envelope.id(), site.spool.journey(&envelope.id()));
    let answer = match journey.never(envelope.hop)? {
        Some(why) => Reply::Never { why },
        // A later visit could only have come of this one.
        None if journey.hops()?.last() >= Some(&envelope.hop) => {
            Reply::Have { id, host_id: site.spool.host_id.clone() }
        }
        None => return Ok(None),
    };
    journey.sync()?;
    Ok(Some(answer))
}

/// What the tier and the agent's requests come to.
pub(super) fn plan(site: &Site, envelope: &Envelope, papers: &Papers) -> Result<Plan> {
    let requests = papers.manifest.requests.overlaid(&envelope.requests);
    let plan = Plan::decide(&site.host, site.tier(), &requests, Storage::Spool)?;
    ensure!(
        envelope.hop <= plan.max_hops,
        "this would be hop {}, and max_hops is {} here",
        envelope.hop,
        plan.max_hops
    );
    Ok(plan)
}

impl<'a> Arrival<'a> {
    /// Refuses what can be refused before the archive is read. `bytes` is its size, if known.
    pub fn begin(site: &'a Site, envelope: Envelope, bytes: u64) -> Result<Self> {
        site.host.unattended_machine()?;
        plan(site, &envelope, &Papers::default())?;
        let ticket = reserve(site, &envelope, bytes).or_else(|_| {
            // Crashed uploads and expired journeys may be holding the room.
            dispatch::resume(site)?;
            removal::sweep_if_due(site, false)?;
            reserve(site, &envelope, bytes)
        })?;
        Ok(Self { site, envelope, papers: Papers::default(), ticket: Some(ticket) })
    }

    fn create(&self, part: Part) -> Result<File> {
        let path = self.ticket.as_ref().context("no ticket")?.incoming(part);
        Ok(File::options().read(true).write(true).create_new(true).open(path)?)
    }

    pub fn store_archive(&mut self, input: impl Read) -> Result<()> {
        let (file, is_agent) = (self.create(Part::Arrival)?, self.envelope.command.is_empty());
        let most = Plan::storage_limit(self.site.tier());
        let (is_new, mut bytes) = (is_agent && self.envelope.hop == 0, 0u64);
        let contents = scan::scan_each(input, &file, most, is_new, &mut |entry| {
            bytes = bytes.saturating_add(entry.stored_size());
            // The scanner refuses what is over the storage limit, in better words.
            let is_kept = self.ticket.as_ref().is_some_and(|ticket| bytes <= ticket.label.bytes);
            if is_kept || bytes > most.0 {
                Ok(())
            } else {
                self.keep_room(bytes + bytes / 16 + 16_384)
            }
        });
        let contents = contents.map_err(explain_full_disk)?;
        if is_agent {
            self.papers = contents.papers()?;
        }
        let storage = plan(self.site, &self.envelope, &self.papers)?.jail.storage;
        ensure!(
            contents.storage <= storage.0,
            "the files don't fit in the {storage} of storage asked for"
        );
        Ok(file.sync_all()?)
    }

    /// The last step before "ready".
    pub fn store_output(&mut self, input: impl Read) -> Result<()> {
        let mut file = self.create(Part::Output)?;
        let ticket = self.ticket.as_ref().context("no ticket")?;
        let most = MAX_LOG.min(ticket.label.bytes);
        let length = io::copy(&mut input.take(most + 1), &mut file)
            .map_err(|error| explain_full_disk(error.into()))?;
        ensure!(
            length <= most,
            "the journey's output is longer than announced, or over {}",
            Size(MAX_LOG)
        );
        if length > 0 {
            file.sync_all()?;
        }
        ensure!(
            Log::from(file, u64::MAX)?.position() == length,
            "the journey's output is malformed"
        );

        let bytes = length + fs::metadata(ticket.incoming(Part::Arrival))?.len();
        self.keep_room(bytes)?;
        Ok(self.ticket.as_ref().context("no ticket")?.sync()?)
    }

    /// Changes the room that is kept for it, if the bounds and the disk allow.
    fn keep_room(&mut self, bytes: u64) -> Result<()> {
        let (spool, ticket) = (&self.site.spool, self.ticket.as_mut().context("no ticket")?);
        let lock = spool.lock()?;
        let mut others = spool.tickets(&lock)?;
        others.retain(|other| other.stamp != ticket.label.stamp);
        check_size(self.site, &lock, &others, &ticket.label.sender, bytes)?;
        let more = bytes.saturating_sub(ticket.label.bytes);
        ensure!(more == 0 || spool.free_bytes()? >= more + DISK_RESERVE, full_disk());
        Ok(ticket.relabel(&lock, Stage::Incoming, bytes)?)
    }

    /// The point of no return. `peer` is the key that delivers it. Answers "have" or "never".
    pub fn accept(mut self, peer: &str) -> Result<Reply> {
        let (site, id, hop) = (self.site, self.envelope.id(), self.envelope.hop);
        let lock = site.spool.lock()?;
        // The same offer may have come twice at once.
        if let Some(answer) = earlier_answer(site, &lock, &self.envelope)? {
            return Ok(answer);
        }
        let journey = site.spool.journey(&id);
        // From here on a failure leaves the ticket, for the dispatcher to hold against the record.
        let mut ticket = self.ticket.take().context("no ticket")?;
        let mut record =
            Record::new(self.envelope.clone(), self.papers.clone(), ticket.label.stamp);
        if let Some(earlier) = journey.latest()? {
            (record.peers, record.sent_to) = (earlier.peers, earlier.sent_to);
            dispatch::uncharge(site, &lock, &ticket.label)?;
        }
        record.peers.insert(peer.to_owned());
        journey.create()?;
        for part in [Part::Arrival, Part::Output] {
            fs::rename(ticket.incoming(part), journey.path(hop, part))?;
        }
        journey.save(&record)?;
        // It is accepted, whatever fails now: the next arrival or `wait` would start it.
        let _ = ticket.restage(&lock, Stage::Queued);
        drop(ticket);
        let _ = dispatch::resume_locked(site, &lock);
        Ok(Reply::Have { id, host_id: site.spool.host_id.clone() })
    }
}

impl Drop for Arrival<'_> {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket.take()
            && let Ok(lock) = self.site.spool.lock()
        {
            let _ = ticket.remove(&lock);
        }
    }
}

/// A ticket, if every bound leaves room for one more visit of `bytes`.
pub(super) fn reserve(site: &Site, envelope: &Envelope, bytes: u64) -> Result<Ticket> {
    let (config, sender) = (&site.host.config, Sender::of(&envelope.owner));
    let lock = site.spool.lock()?;
    let tickets = site.spool.tickets(&lock)?;
    let (running, waiting): (Vec<_>, Vec<_>) =
        tickets.iter().partition(|one| one.stage == Stage::Running);
    let free_places = (config.max_agents as usize).saturating_sub(running.len());
    let senders = waiting.iter().filter(|one| one.sender == sender).count();
    for (count, most, key) in [
        (waiting.len(), config.spool.max_queue, "max_queue"),
        (senders, config.spool.max_queue_per_sender, "max_queue_per_sender"),
    ] {
        ensure!(
            count < most as usize + free_places,
            NoRoom(format!("the queue is full ({key} = {most}); try again later"))
        );
    }
    check_size(site, &lock, &tickets, &sender, bytes)?;
    ensure!(site.spool.free_bytes()? >= bytes.saturating_add(DISK_RESERVE), full_disk());
    site.spool.issue(&lock, &tickets, envelope, bytes)
}

pub(super) fn check_size(
    site: &Site,
    lock: &Lock,
    tickets: &[Label],
    sender: &Sender,
    bytes: u64,
) -> Result<()> {
    let (bounds, usage) = (&site.host.config.spool, site.spool.usage(lock)?);
    let all: u64 = tickets.iter().map(|one| one.bytes).sum();
    let senders: u64 =
        tickets.iter().filter(|one| one.sender == *sender).map(|one| one.bytes).sum();
    for (used, most, key) in [
        (usage.total(bounds.max_size_per_sender) + all, bounds.max_size, "max_size"),
        (usage.of(sender) + senders, bounds.max_size_per_sender, "max_size_per_sender"),
    ] {
        let why = || {
            format!(
                "the spool is full ({key} = {most}); remove finished journeys with `rm ID`, or try again later"
            )
        };
        ensure!(used.saturating_add(bytes) < most.0, NoRoom(why()));
    }
    Ok(())
}

fn full_disk() -> NoRoom {
    NoRoom("the host's disk is full; try again later".into())
}

fn explain_full_disk(error: anyhow::Error) -> anyhow::Error {
    if spool::is_disk_full(&error) { full_disk().into() } else { error }
}
