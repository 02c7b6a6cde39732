//! A host's side of the protocol: one conversation on a pair of streams.

use std::io::{self, Read, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use dago_agent::{Envelope, Id, Key};
use dago_common::disk::Damaged;
use dago_common::units::Time;
use dago_transport::{Fault, FaultKind};
use dago_wire::frames::{Kind, write_frame};
use dago_wire::stream::{self, IncomingFile};

use super::arrival::{self, Arrival, NoRoom};
use super::follow::{self, Sink};
use super::protocol::{self, Decision, Offer, Reply, Request, Rest};
use super::settlement::{Denial, Reception, Settled};
use super::{Caller, dispatch, family, info, removal};
use crate::spool::{Promise, Sender, Stage};
use crate::{Host, admission};

const BEAT_INTERVAL: Duration = Duration::from_secs(5);

/// `caller` is the caller's key, or why it can't be served: it is told that too. Returns whether
/// another conversation may follow.
pub fn converse(
    host: &Host,
    caller: Result<Key>,
    mut input: impl Read,
    mut output: impl Write,
) -> Result<bool> {
    // The host's own faults may be mended, and a parked agent should wait for that.
    let is_broken = caller.is_err();
    let refusal = |error: anyhow::Error| match (Fault::kind_of(&error), host.for_sender(&error)) {
        (Some(FaultKind::Unknown), why) => Reply::Unknown { why },
        (_, why) => Reply::Refused { passing: is_broken || !is_lasting(&error), why },
    };
    let answered = caller.and_then(|key| {
        host.config.check_not_revoked(key).inspect_err(|why| host.refused(key, None, why))?;
        let (request, stays) = protocol::read_request(&mut input)?;
        stays.then(|| stream::send(&mut output, &Reply::Staying)).transpose()?;
        answer(host, key, request, input, &mut output).map(|reply| (reply, stays))
    });
    let (reply, stays) = answered.unwrap_or_else(|error| (refusal(error), false));
    stream::send(output, &reply)?;
    // After a "never", files may be left unread.
    Ok(stays && !matches!(reply, Reply::Never { .. }))
}

fn answer(
    host: &Host,
    key: Key,
    request: Request,
    input: impl Read,
    output: impl Write,
) -> Result<Reply> {
    let caller = &Caller::Key(key);
    Ok(match request {
        Request::Offer(offer) => take_offer(host, key, *offer, input, output)?,
        Request::Follow(mut query) => {
            follow::here(host, caller, &mut query, &mut Relay { output, beaten: Instant::now() })?
        }
        Request::List { prefix, all } => {
            let (journeys, more) = follow::list(host, caller, &prefix, all)?;
            Reply::Listing { journeys, more }
        }
        Request::Key => Reply::Key { key },
        Request::Info => Reply::Info { info: info::info(host, key)? },
        Request::Locate { id, mut visited } => Reply::Located {
            found: family::locate(host, caller, &id, &mut visited)?,
            hosts: visited,
        },
        Request::Remove(removal) => {
            Reply::Visited { hosts: removal::remove(host, caller, removal)? }
        }
    })
}

fn take_offer(
    host: &Host,
    key: Key,
    offer: Offer,
    mut input: impl Read,
    mut output: impl Write,
) -> Result<Reply> {
    let Offer { mut envelope, bytes, committed, rest } = offer;
    if envelope.hop == 0 {
        (envelope.owner, envelope.sent) = (key.to_string(), Time::now());
    }
    let checked = match &rest {
        Some(rest) => complete(host, &envelope, rest).map(|whole| envelope = whole),
        None => envelope.check_form(),
    };
    checked.inspect_err(|why| host.refused(key, None, why))?;
    let (host_id, retention) = (host.spool.host_id()?.clone(), host.config.spool.retention.0);
    let earlier = arrival::earlier_answer(host, &host.spool.lock()?, &envelope)?;
    match Reception::of(committed.as_ref(), earlier, &host_id, retention) {
        Reception::Misdirected => bail!(
            "the hop was committed to another host, and that name now leads to {}",
            host.name()
        ),
        Reception::Repeat(answer) => {
            // Whoever accepted it may have died before starting it.
            let _ = dispatch::resume(host);
            return Ok(reply(envelope.id(), answer));
        }
        Reception::TooOld => {
            let why = anyhow!(
                "the hop is older than this host's memory, so it may have run here already"
            );
            host.refused(key, Some(&envelope), &why);
            return deny(host, key, &envelope, &why);
        }
        Reception::Receive => {}
    }

    let (_reader, mut was_cut) = (dago_common::confined::prepare(), false);
    let begun = envelope
        .check_signatures()
        .and_then(|()| Arrival::begin(host, envelope.clone(), key, bytes));
    let stored = begun.and_then(|mut arrival| {
        let has = rest.and_then(|_| arrival.take_left_output());
        let send = Reply::Send { takes_rest: true, has };
        stream::send(&mut output, &send).inspect_err(|_| was_cut = true)?;
        let mut archive = IncomingFile::new(&mut input);
        arrival.store_archive(&mut archive, false).inspect_err(|_| was_cut = archive.was_cut)?;
        let mut log = IncomingFile::new(&mut input);
        arrival.store_output(&mut log).inspect_err(|_| was_cut = log.was_cut).map(|()| arrival)
    });
    let arrival = match stored.inspect_err(|why| host.refused(key, Some(&envelope), why)) {
        Ok(arrival) => arrival,
        // A sender that has committed can act on nothing less than a promise.
        Err(error) if committed.is_some() && !was_cut && is_lasting(&error) => {
            return deny(host, key, &envelope, &error);
        }
        Err(error) => return Err(error),
    };
    stream::send(&mut output, &Reply::Ready { id: arrival.id(), host_id })?;
    let Decision::Commit = stream::receive(&mut input).context("the offer was withdrawn")?;
    Ok(reply(arrival.id(), arrival.accept()?))
}

/// Puts what this host has of a trail before the `rest` that is offered.
fn complete(host: &Host, offered: &Envelope, rest: &Rest) -> Result<Envelope> {
    let journey = host.spool.journey(&rest.id);
    let own = journey.latest().ok().flatten().filter(|own| journey.has_trail_of(own));
    let whole = own.and_then(|own| offered.continuing(rest.first, &own.envelope));
    whole.context("the start of its trail is not here; offer all of it")
}

fn reply(id: Id, answer: Settled) -> Reply {
    match answer {
        Settled::Have { host_id } => Reply::Have { id, host_id },
        Settled::Never(why) => Reply::Never { why },
    }
}

fn is_lasting(error: &anyhow::Error) -> bool {
    let from_system = |cause: &io::Error| {
        cause.raw_os_error().is_some() || cause.kind() == io::ErrorKind::ReadOnlyFilesystem
    };
    !error.is::<NoRoom>()
        && !error.is::<Damaged>()
        && !error.chain().filter_map(|cause| cause.downcast_ref()).any(from_system)
}

/// Turns down for good a hop that `key` may have committed.
fn deny(host: &Host, key: Key, envelope: &Envelope, why: &anyhow::Error) -> Result<Reply> {
    let (id, hop, why) = (envelope.id(), envelope.hop, host.for_sender(why));
    let is_checked =
        envelope.check_signatures().is_ok() && admission::trust(host, envelope, key).is_ok();
    let lock = host.spool.lock()?;
    let (tickets, payer) = (host.spool.tickets(&lock)?, Sender::of(&key.to_string()));
    let has_room = arrival::check_size(host, &lock, &tickets, &payer, Promise::BYTES).is_ok();
    let is_arriving = tickets.iter().any(|one| {
        (&one.id, one.hop, one.stage) == (&id, hop, Stage::Incoming)
            && !matches!(host.spool.take(&lock, one), Ok(Some(_)))
    });
    let earlier = arrival::earlier_answer(host, &lock, envelope)?;
    match Denial::of(earlier, is_checked && has_room, is_arriving) {
        Denial::Repeat(answer) => return Ok(reply(id, answer)),
        Denial::Postpone => bail!(NoRoom(format!("{why}; an earlier offer of it is still open"))),
        Denial::Promise => host.spool.promise_never(&lock, &id, hop, key, &why)?,
        Denial::Tell => {}
    }
    Ok(Reply::Never { why })
}

/// Passes frames back to whoever asked.
struct Relay<W> {
    output: W,
    beaten: Instant,
}

impl<W: Write> Sink for Relay<W> {
    fn frame(&mut self, kind: Kind, bytes: &[u8]) -> io::Result<()> {
        write_frame(&mut self.output, kind, bytes)
    }

    fn beat(&mut self) -> io::Result<()> {
        if self.beaten.elapsed() < BEAT_INTERVAL {
            return Ok(());
        }
        self.beaten = Instant::now();
        stream::send(&mut self.output, &Reply::Beat)
    }
}
