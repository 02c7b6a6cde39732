//! Taking an agent in: room is kept for it, it is checked and stored, and then it is accepted.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};

use anyhow::{Context, Result, bail, ensure};
use dago_agent::{Envelope, Id, Key, Metadata};
use dago_archive::scan;
use dago_common::disk::{self, Damaged};
use dago_common::units::{Size, Time};
use dago_image::Image;
use dago_wire::frames::{Log, MAX_LOG};

use super::settlement::{History, Settled};
use super::{dispatch, drain, removal};
use crate::Host;
use crate::admission::{Received, Submitter};
use crate::audit::Kind;
use crate::spool::{
    BLOCK, Checksum, Ending, Journey, Label, Lock, Part, Record, Refusal, Sender, Stage, Ticket,
};

/// What must stay free on the disk, so that accepted agents can finish.
pub(crate) const DISK_RESERVE: u64 = 16 << 20;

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
    host: &'a Host,
    envelope: Envelope,
    sender: Key,
    metadata: Metadata,
    came_whole: bool,
    /// Of the archive and the output, as far as they are known.
    bytes: u64,
    /// What its record and its folder take besides.
    overhead: u64,
    checksums: BTreeMap<Part, Checksum>,
    /// They are synced after the last write, so that a journal commits once for them all.
    unsynced: Vec<File>,
    /// Kept in the store by this, until the record does that.
    image: Option<Image>,
    ticket: Option<Ticket>,
}

/// Takes an archive that came with no envelope, from stock ssh, scp or SFTP.
pub fn submit(host: &Host, sender: Key, name: &str, archive: impl Read) -> Result<Id> {
    let envelope = Envelope::new(&sender.to_string(), name);
    let name = envelope.name.clone();
    let accepted = Arrival::begin(host, envelope, sender, 0).and_then(|mut arrival| {
        arrival.store_archive(archive, true)?;
        arrival.store_output(io::empty())?;
        let id = arrival.envelope.id();
        let earlier = earlier_answer(host, &host.spool.lock()?, &arrival.envelope)?;
        ensure!(earlier.is_none(), Replayed(id.clone()));
        match arrival.accept()? {
            Settled::Never(why) => bail!(why),
            _ => Ok(id),
        }
    });
    accepted.map_err(|why| {
        host.refused(sender, None, &why);
        let why = host.for_sender(&why);
        let refusal = Refusal { at: Time::now(), name, why: why.clone() };
        let _ = host.spool.add_refusal(&Sender::of(&sender.to_string()), refusal);
        anyhow::Error::msg(why)
    })
}

/// The answer that this host has already given for a hop, if it has. No policy can change it.
pub(super) fn earlier_answer(
    host: &Host,
    _: &Lock,
    envelope: &Envelope,
) -> Result<Option<Settled>> {
    let (id, journey) = (envelope.id(), host.spool.journey(&envelope.id()));
    if host.spool.is_spent(&id) {
        return Ok(Some(Settled::Never(Replayed(id).to_string())));
    }
    let promise = journey.promise(envelope.hop)?.map(|promise| promise.why);
    let history = History { promise, last_visit: journey.hops()?.pop() };
    let answer = history.answer(envelope.hop, host.spool.host_id()?);
    answer.is_some().then(|| journey.sync()).transpose()?;
    Ok(answer)
}

impl<'a> Arrival<'a> {
    /// Refuses what can be refused before the archive is read. `bytes` is its size, if known.
    pub fn begin(host: &'a Host, envelope: Envelope, sender: Key, bytes: u64) -> Result<Self> {
        host.unattended_machine()?;
        Submitter::Key(sender).admit(host, &envelope, &Metadata::default())?;
        let ticket = reserve(host, &envelope, bytes).or_else(|_| {
            // Crashed uploads, expired journeys and kept output may be holding the room.
            host.spool.trim_left_output(0);
            dispatch::resume(host)?;
            removal::sweep_if_due(host, false)?;
            reserve(host, &envelope, bytes)
        })?;
        let arrival = Self {
            host,
            bytes,
            overhead: ticket.label.bytes - bytes,
            checksums: BTreeMap::new(),
            unsynced: Vec::new(),
            image: None,
            envelope,
            sender,
            metadata: Metadata::default(),
            came_whole: true,
            ticket: Some(ticket),
        };
        // Only now that it has a ticket, so that a drain either refuses it or waits for it.
        drain::require_open(host).map(|()| arrival)
    }

    fn create(&self, part: Part) -> Result<File> {
        let path = self.ticket.as_ref().context("no ticket")?.incoming(part);
        disk::writing(
            &path,
            File::options().read(true).write(true).create(true).truncate(false).open(&path),
        )
    }

    /// `as_agent` is for a tar as a person packed it, and not one that DAGO has written.
    pub fn store_archive(&mut self, input: impl Read, as_agent: bool) -> Result<()> {
        let (file, host, submitter) =
            (self.create(Part::Arrival)?, self.host, Submitter::Key(self.sender));
        let most = submitter.tier(host, &self.envelope)?.1.room();
        let contents = scan::scan_with(input, &file, most, as_agent, &mut |bytes| {
            if bytes <= self.bytes { Ok(()) } else { self.keep_room(bytes + bytes / 16 + 16_384) }
        });
        let contents = contents.map_err(explain_full_disk)?;
        dago_sys::start_writing_out(&file);
        let had_header = self.envelope.header.is_some();
        let Received { metadata, came_whole, admission } =
            submitter.receive(host, &mut self.envelope, &file, &contents)?;
        (self.metadata, self.came_whole, self.image) = (metadata, came_whole, admission.image);
        self.checksums.insert(Part::Arrival, Checksum::of(&file)?);
        if self.envelope.header.is_some() != had_header {
            self.overhead = overhead(&self.envelope)?;
        }
        self.overhead += serde_json::to_vec(&self.metadata)?.len() as u64;
        let (id, ticket) = (self.envelope.id(), self.ticket.as_mut().context("no ticket")?);
        if ticket.label.id != id {
            ticket.rename(&host.spool.lock()?, Label { id, ..ticket.label.clone() })?;
        }
        self.unsynced.push(file);
        Ok(())
    }

    pub fn id(&self) -> Id {
        self.envelope.id()
    }

    /// Starts from the output that the journey has left here, if it has. Returns how that ends.
    pub fn take_left_output(&mut self) -> Option<Ending> {
        let place = self.ticket.as_ref()?.incoming(Part::Output);
        let left = self.host.spool.take_left_output(&self.id(), &place)?;
        Some(self.checksums.entry(Part::Output).or_insert(left).ending())
    }

    /// The last step before "ready".
    pub fn store_output(&mut self, input: impl Read) -> Result<()> {
        let (mut file, left) = (self.create(Part::Output)?, self.checksums.get(&Part::Output));
        let ticket = self.ticket.as_ref().context("no ticket")?;
        let (start, most) = (left.map_or(0, |left| left.bytes), MAX_LOG.min(self.bytes));
        let append = || {
            file.set_len(start)?;
            file.seek(SeekFrom::Start(start))?;
            io::copy(&mut input.take(most.saturating_sub(start) + 1), &mut file)
        };
        let length = start + append().map_err(|error| explain_full_disk(error.into()))?;
        ensure!(
            length <= most,
            "the journey's output is longer than announced, or over {}",
            Size(MAX_LOG)
        );
        if length > 0 {
            dago_sys::start_writing_out(&file);
            self.unsynced.push(file.try_clone()?);
        }
        self.checksums.insert(Part::Output, Checksum::of_log(&file, left)?);
        ensure!(
            Log::from_known(file, start, u64::MAX)?.position() == length,
            "the journey's output is malformed"
        );

        let bytes = length + fs::metadata(ticket.incoming(Part::Arrival))?.len();
        self.keep_room(bytes)?;
        self.unsynced.drain(..).try_for_each(|file| file.sync_all())?;
        self.ticket.as_ref().context("no ticket")?.sync()
    }

    /// Changes the room that is kept for it, if the bounds and the disk allow.
    fn keep_room(&mut self, bytes: u64) -> Result<()> {
        let (spool, ticket) = (&self.host.spool, self.ticket.as_mut().context("no ticket")?);
        let (lock, room) = (spool.lock()?, bytes + self.overhead);
        let mut others = spool.tickets(&lock)?;
        others.retain(|other| other.stamp != ticket.label.stamp);
        check_size(self.host, &lock, &others, &ticket.label.sender, room)?;
        let more = room.saturating_sub(ticket.label.bytes);
        ensure!(more == 0 || spool.free_bytes()? >= more + DISK_RESERVE, full_disk());
        self.bytes = bytes;
        ticket.relabel(&lock, Stage::Incoming, room)
    }

    /// Its envelope, abridged as far as that of the `earlier` visit is, and the files that have the rest.
    fn beside(
        &self,
        journey: &Journey,
        earlier: Option<&Record>,
    ) -> Result<(Envelope, Vec<String>)> {
        let (own, first) = (&self.envelope, self.envelope.whole_from());
        let recent = own.with_trail(own.recent().to_vec());
        let joined = earlier.filter(|earlier| journey.has_trail_of(earlier)).and_then(|earlier| {
            Some((recent.continuing(first, &earlier.envelope)?, earlier.trail_files.clone()))
        });
        let whole = || (first == 0).then(|| (own.clone(), Vec::new()));
        joined.or_else(whole).ok_or_else(|| NoRoom("its trail has gone from here".into()).into())
    }

    /// The point of no return. Answers "have" or "never".
    pub fn accept(mut self) -> Result<Settled> {
        let (host, id, hop) = (self.host, self.envelope.id(), self.envelope.hop);
        let lock = host.spool.lock()?;
        // The same offer may have come twice at once.
        if let Some(answer) = earlier_answer(host, &lock, &self.envelope)? {
            return Ok(answer);
        }
        let journey = host.spool.journey(&id);
        // A damaged record shows that the journey's folder is on disk, as a whole one does.
        let earlier =
            journey.latest().map(Some).or_else(|why| why.downcast::<Damaged>().map(|_| None))?;
        let (is_new, earlier) = (matches!(earlier, Some(None)), earlier.flatten());
        let (envelope, trail_files) = self.beside(&journey, earlier.as_ref())?;
        // From here on a failure leaves the ticket, for the dispatcher to hold against the record.
        let ticket = self.ticket.take().context("no ticket")?;
        let (stamp, bytes) = (ticket.label.stamp, self.bytes);
        let mut record =
            Record { trail_files, ..Record::new(envelope, self.metadata.clone(), stamp) };
        record.checksums = std::mem::take(&mut self.checksums);
        match is_new {
            true => journey.create()?,
            false => dispatch::uncharge(host, &lock, &ticket.label)?,
        }
        if let Some(earlier) = earlier {
            (record.peers, record.sent_to) = (earlier.peers, earlier.sent_to);
            (record.handed, record.is_return) = (earlier.handed, true);
            journey.abridge(&mut record)?;
        }
        (record.sender, record.came_whole) = (Some(self.sender), self.came_whole);
        record.peers.insert(self.sender.to_string());
        for part in [Part::Arrival, Part::Output] {
            let path = journey.path(hop, part);
            disk::writing(&path, fs::rename(ticket.incoming(part), &path))?;
        }
        if dispatch::enqueue(host, &lock, ticket) {
            record.begin_attempt();
        }
        journey.save(&record)?;
        journey.note_keys(&record);
        let detail = serde_json::json!({"name": record.name(), "owner": record.envelope.owner, "bytes": bytes});
        host.audit(&record.envelope, record.sender).record(Kind::Arrival, detail);
        Ok(Settled::Have { host_id: host.spool.host_id()?.clone() })
    }
}

impl Drop for Arrival<'_> {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket.take()
            && let Ok(lock) = self.host.spool.lock()
        {
            let _ = ticket.remove(&lock);
        }
    }
}

/// What a visit takes besides its files: its record, its folder, and the ends of blocks.
fn overhead(envelope: &Envelope) -> Result<u64> {
    Ok(serde_json::to_vec(envelope)?.len() as u64 + 4 * BLOCK)
}

/// A ticket, if every bound leaves room for one more visit whose files have `bytes`.
pub(super) fn reserve(host: &Host, envelope: &Envelope, bytes: u64) -> Result<Ticket> {
    let (config, sender) = (&host.config, Sender::of(&envelope.owner));
    let bytes = bytes.saturating_add(overhead(envelope)?);
    let lock = host.spool.lock()?;
    let tickets = host.spool.tickets(&lock)?;
    let (running, waiting): (Vec<_>, Vec<_>) = tickets.iter().partition(|one| one.stage.has_jail());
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
    check_size(host, &lock, &tickets, &sender, bytes)?;
    ensure!(host.spool.free_bytes()? >= bytes.saturating_add(DISK_RESERVE), full_disk());
    host.spool.issue(&lock, &tickets, envelope, bytes)
}

pub(crate) fn check_size(
    host: &Host,
    lock: &Lock,
    tickets: &[Label],
    sender: &Sender,
    bytes: u64,
) -> Result<()> {
    let (bounds, usage) = (&host.config.spool, host.spool.usage(lock)?);
    let all: u64 = tickets.iter().map(|one| one.bytes).sum();
    let senders: u64 =
        tickets.iter().filter(|one| one.sender == *sender).map(|one| one.bytes).sum();
    let used = usage.total(bounds.max_size_per_sender) + all;
    for (used, most, key) in [
        (used, bounds.max_size, "max_size"),
        (usage.of(sender) + senders, bounds.max_size_per_sender, "max_size_per_sender"),
    ] {
        let why = || {
            format!(
                "the spool is full ({key} = {most}); remove finished journeys with `rm ID`, or try again later"
            )
        };
        ensure!(used.saturating_add(bytes) < most.0, NoRoom(why()));
    }
    host.spool.trim_left_output(bounds.max_size.0 - used - bytes);
    Ok(())
}

fn full_disk() -> NoRoom {
    NoRoom("the host's disk is full; try again later".into())
}

fn explain_full_disk(error: anyhow::Error) -> anyhow::Error {
    if disk::is_disk_full(&error) { full_disk().into() } else { error }
}
