//! A host's side of the protocol: one conversation on a pair of streams.

use std::io::{self, Read, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use dago_agent::{Envelope, Key};
use dago_common::units::Time;
use dago_transport::{Fault, FaultKind};
use dago_wire::frames::{Kind, write_frame};
use dago_wire::stream::{self, IncomingFile};

use super::arrival::{self, Arrival, NoRoom};
use super::follow::{self, Sink};
use super::protocol::{self, Decision, Offer, Reply, Request};
use super::{Caller, dispatch, family, info, removal};
use crate::Host;
use crate::spool::Sender;

const BEAT_INTERVAL: Duration = Duration::from_secs(5);

/// `opened` is the host and the caller's key, or why there is none: the caller is told that too.
pub fn converse(
    opened: Result<(Host, Key)>,
    mut input: impl Read,
    mut output: impl Write,
) -> Result<()> {
    // The host's own faults may be mended, and a parked agent should wait for that.
    let is_broken = opened.is_err();
    let reply = opened.and_then(|(host, key)| {
        let caller = Caller::Key(key);
        host.config.check_not_revoked(key).inspect_err(|why| host.refused(key, None, why))?;
        Ok(match protocol::read_request(&mut input)? {
            Request::Offer(offer) => take_offer(&host, key, *offer, &mut input, &mut output)?,
            Request::Follow(mut query) => follow::here(
                &host,
                &caller,
                &mut query,
                &mut Relay { output: &mut output, beaten: Instant::now() },
            )?,
            Request::List { prefix, all } => {
                let (journeys, more) = follow::list(&host, &caller, &prefix, all)?;
                Reply::Listing { journeys, more }
            }
            Request::Key => Reply::Key { key },
            Request::Info => Reply::Info { info: info::info(&host, key)? },
            Request::Locate { id, mut visited } => Reply::Located {
                found: family::locate(&host, &caller, &id, &mut visited)?,
                hosts: visited,
            },
            Request::Remove(removal) => {
                Reply::Visited { hosts: removal::remove(&host, &caller, removal)? }
            }
        })
    });
    let refusal = |error: anyhow::Error| match Fault::kind_of(&error) {
        Some(FaultKind::Unknown) => Reply::Unknown { why: format!("{error:#}") },
        _ => {
            Reply::Refused { passing: is_broken || !is_lasting(&error), why: format!("{error:#}") }
        }
    };
    Ok(stream::send(output, &reply.unwrap_or_else(refusal))?)
}

fn take_offer(
    host: &Host,
    key: Key,
    offer: Offer,
    mut input: impl Read,
    mut output: impl Write,
) -> Result<Reply> {
    let Offer { mut envelope, bytes, committed } = offer;
    if envelope.hop == 0 {
        (envelope.owner, envelope.sent) = (key.to_string(), Time::now());
    }
    envelope.check_form().inspect_err(|why| host.refused(key, None, why))?;
    let host_id = host.spool.host_id()?.clone();
    ensure!(
        committed.as_ref().is_none_or(|committed| committed.host_id == host_id),
        "the hop was committed to another host, and that name now leads to {}",
        host.name()
    );
    let earlier = arrival::earlier_answer(host, &host.spool.lock()?, &envelope)?;
    if let Some(answer) = earlier {
        // Whoever accepted it may have died before starting it.
        let _ = dispatch::resume(host);
        return Ok(answer);
    }
    if committed
        .as_ref()
        .is_some_and(|committed| committed.seconds_ago > host.config.spool.retention.0.as_secs())
    {
        return never(
            host,
            &envelope,
            "the hop is older than this host's memory, so it may have run here already",
        );
    }

    let mut was_cut = false;
    let begun = envelope
        .check_signatures()
        .and_then(|()| Arrival::begin(host, envelope.clone(), key, bytes));
    let stored = begun.and_then(|mut arrival| {
        stream::send(&mut output, &Reply::Send).inspect_err(|_| was_cut = true)?;
        let mut archive = IncomingFile::new(&mut input);
        arrival.store_archive(&mut archive).inspect_err(|_| was_cut = archive.was_cut)?;
        let mut log = IncomingFile::new(&mut input);
        arrival.store_output(&mut log).inspect_err(|_| was_cut = log.was_cut).map(|()| arrival)
    });
    let arrival = match stored.inspect_err(|why| host.refused(key, Some(&envelope), why)) {
        Ok(arrival) => arrival,
        // A sender that has committed can act on nothing less than a promise.
        Err(error) if committed.is_some() && !was_cut && is_lasting(&error) => {
            return never(host, &envelope, &format!("{error:#}"));
        }
        Err(error) => return Err(error),
    };
    stream::send(&mut output, &Reply::Ready { id: arrival.id(), host_id })?;
    let Decision::Commit = stream::receive(&mut input).context("the offer was withdrawn")?;
    arrival.accept()
}

fn is_lasting(error: &anyhow::Error) -> bool {
    let from_system = |cause: &io::Error| cause.raw_os_error().is_some();
    !error.is::<NoRoom>()
        && !error.chain().filter_map(|cause| cause.downcast_ref()).any(from_system)
}

/// Promises on disk, so that a commit that is still on its way in another connection finds it.
fn never(host: &Host, envelope: &Envelope, why: &str) -> Result<Reply> {
    let (lock, sender) = (host.spool.lock()?, Sender::of(""));
    if let Some(answer) = arrival::earlier_answer(host, &lock, envelope)? {
        return Ok(answer);
    }
    arrival::check_size(host, &lock, &[], &sender, 0)?;
    host.spool.charge(&lock, &sender, 4096)?;
    host.spool.journey(&envelope.id()).promise_never(envelope.hop, why)?;
    Ok(Reply::Never { why: why.to_owned() })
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
