//! Taking an agent in: room is kept for it, it is checked and stored, and then it is accepted.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, Read};

use anyhow::{Context, Result, bail, ensure};

use super::protocol::Reply;
use super::{Site, admission, dispatch, drain, removal};
use crate::agent::archive::Papers;
use crate::agent::output::{Log, MAX_LOG};
use crate::agent::signed::Signed;
use crate::agent::{Envelope, Id, Key, scan};
use crate::audit::Kind;
use crate::policy::Plan;
use crate::spool::{Acquaintances, Label, Lock, Part, Record, Refusal, Sender, Stage, Ticket};
use crate::units::{Size, Time};
use crate::{disk, sys};

/// What must stay free on the disk, so that accepted agents can finish.
const DISK_RESERVE: u64 = 16 << 20;

/// A refusal for want of room, which may pass.
#[derive(Debug)]
pub struct NoRoom(pub(super) String);

impl std::error::Error for NoRoom {}

impl fmt::Display for NoRoom {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(out)
    }
}

/// A signed agent that is sent again.
#[derive(Debug)]
pub struct Replayed(pub Id);

impl fmt::Display for Replayed {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(
            out,
            "this signed agent has been here already, as journey {}; sign it anew to run it again",
            self.0
        )
    }
}

/// An agent on its way in. Dropping it before [`Self::accept`] leaves nothing behind.
pub struct Arrival<'a> {
    site: &'a Site,
    envelope: Envelope,
    sender: Key,
    papers: Papers,
    came_whole: bool,
    ticket: Option<Ticket>,
}

/// Takes an archive that came with no envelope, from stock ssh, scp or SFTP.
pub fn submit(site: &Site, sender: Key, name: &str, archive: impl Read) -> Result<Id> {
    let envelope = Envelope::new(&sender.to_string(), name);
    let name = envelope.name.clone();
    let accepted = Arrival::begin(site, envelope, sender, 0).and_then(|mut arrival| {
        arrival.store_archive(archive)?;
        arrival.store_output(io::empty())?;
        let id = arrival.envelope.id();
        let earlier = earlier_answer(site, &site.spool.lock()?, &arrival.envelope)?;
        ensure!(earlier.is_none(), Replayed(id.clone()));
        match arrival.accept()? {
            Reply::Never { why } => bail!(why),
            _ => Ok(id),
        }
    });
    accepted.inspect_err(|why| {
        site.refused(sender, None, why);
        let refusal = Refusal { at: Time::now(), name, why: format!("{why:#}") };
        let _ = site.spool.add_refusal(&Sender::of(&sender.to_string()), refusal);
    })
}

/// The answer that this host has already given for a hop, if it has. No policy can change it.
pub(super) fn earlier_answer(site: &Site, _: &Lock, envelope: &Envelope) -> Result<Option<Reply>> {
    let (id, journey) = (envelope.id(), site.spool.journey(&envelope.id()));
    if site.spool.is_spent(&id) {
        return Ok(Some(Reply::Never { why: Replayed(id).to_string() }));
    }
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

impl<'a> Arrival<'a> {
    /// Refuses what can be refused before the archive is read. `bytes` is its size, if known.
    pub fn begin(site: &'a Site, envelope: Envelope, sender: Key, bytes: u64) -> Result<Self> {
        site.host.unattended_machine()?;
        admission::decide(&site.host, &envelope, &Papers::default(), sender)?;
        let ticket = reserve(site, &envelope, bytes).or_else(|_| {
            // Crashed uploads and expired journeys may be holding the room.
            dispatch::resume(site)?;
            removal::sweep_if_due(site, false)?;
            reserve(site, &envelope, bytes)
        })?;
        let arrival = Self {
            site,
            envelope,
            sender,
            papers: Papers::default(),
            came_whole: true,
            ticket: Some(ticket),
        };
        // Only now that it has a ticket, so that a drain either refuses it or waits for it.
        drain::require_open(&site.host).map(|()| arrival)
    }

    fn create(&self, part: Part) -> Result<File> {
        let path = self.ticket.as_ref().context("no ticket")?.incoming(part);
        Ok(File::options().read(true).write(true).create_new(true).open(path)?)
    }

    pub fn store_archive(&mut self, input: impl Read) -> Result<()> {
        let (file, is_agent) = (self.create(Part::Arrival)?, self.envelope.command.is_empty());
        let (host, config) = (&self.site.host, &self.site.host.config);
        let tier = admission::standing(host, &self.envelope, self.sender)?.tier;
        let most = Plan::storage_limit(config.tier(&tier)?);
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
        sys::start_writing_out(&file);
        if is_new && self.envelope.header.is_none() {
            self.take_header(&file)?;
        }
        self.came_whole = self.envelope.check_archive(&file)?;
        if self.envelope.command.is_empty() {
            self.papers = contents.papers()?;
        }
        let (standing, plan) = admission::decide(host, &self.envelope, &self.papers, self.sender)?;
        config.check_signed(&self.envelope, &standing)?;
        let storage = plan.jail.storage;
        ensure!(
            contents.storage <= storage.0,
            "the files don't fit in the {storage} of storage asked for"
        );
        Ok(file.sync_all()?)
    }

    /// A packed agent has its header inside, and with that it gets another ID.
    fn take_header(&mut self, archive: &File) -> Result<()> {
        let Some(header) = Signed::detach(archive)? else { return Ok(()) };
        self.envelope.adopt(header);
        self.envelope.check_form().and_then(|()| self.envelope.check_signatures())?;
        let ticket = self.ticket.as_mut().context("no ticket")?;
        let label = Label { id: self.envelope.id(), ..ticket.label.clone() };
        Ok(ticket.rename(&self.site.spool.lock()?, label)?)
    }

    pub fn id(&self) -> Id {
        self.envelope.id()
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

    /// The point of no return. Answers "have" or "never".
    pub fn accept(mut self) -> Result<Reply> {
        let (site, id, hop) = (self.site, self.envelope.id(), self.envelope.hop);
        let lock = site.spool.lock()?;
        // The same offer may have come twice at once.
        if let Some(answer) = earlier_answer(site, &lock, &self.envelope)? {
            return Ok(answer);
        }
        let journey = site.spool.journey(&id);
        // From here on a failure leaves the ticket, for the dispatcher to hold against the record.
        let ticket = self.ticket.take().context("no ticket")?;
        let Label { stamp, bytes, .. } = ticket.label;
        let mut record = Record::new(self.envelope.clone(), self.papers.clone(), stamp);
        if let Some(earlier) = journey.latest_as::<Acquaintances>()? {
            (record.peers, record.sent_to) = (earlier.peers, earlier.sent_to);
            dispatch::uncharge(site, &lock, &ticket.label)?;
        }
        (record.sender, record.came_whole) = (Some(self.sender), self.came_whole);
        record.peers.insert(self.sender.to_string());
        journey.create()?;
        for part in [Part::Arrival, Part::Output] {
            fs::rename(ticket.incoming(part), journey.path(hop, part))?;
        }
        if dispatch::enqueue(site, &lock, ticket) {
            record.begin_attempt();
        }
        journey.save(&record)?;
        let detail = serde_json::json!({"name": record.name(), "owner": record.envelope.owner, "bytes": bytes});
        site.audit(&record.envelope, record.sender).record(Kind::Arrival, detail);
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
    if disk::is_disk_full(&error) { full_disk().into() } else { error }
}
