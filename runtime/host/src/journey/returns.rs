//! A journey that comes back to a host brings only what is new since it left. The host has the older
//! trail in any case, and keeps the output of a journey that has come back before.
//!
//! No guarantee rests on this: where anything is amiss, the sender offers it all.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use dago_agent::{Envelope, Id};

use super::dispatch;
use super::protocol::Rest;
use crate::Host;
use crate::spool::{Checksum, Journey, Part, Record, State};

/// Less output than this is quicker to send again than to keep.
const LEAST_KEPT: u64 = 64 << 10;

/// The whole of an envelope that was offered with the `rest` of its trail.
pub(super) fn complete(host: &Host, offered: &Envelope, rest: &Rest) -> Result<Envelope> {
    let journey = host.spool.journey(&rest.id);
    let own = journey.latest().ok().flatten().filter(|own| journey.has_trail_of(&own.envelope));
    let whole = own.and_then(|own| offered.continuing(rest.first, &own.envelope));
    whole.context("the start of its trail is not here; offer all of it")
}

/// For a visit that is over.
pub(super) fn leave_output(journey: &Journey, record: &Record) {
    let hop = record.envelope.hop;
    if matches!(record.state, State::Moved(_))
        && record.is_return
        && record.checksums.get(&Part::Output).is_some_and(|sum| sum.bytes >= LEAST_KEPT)
        && journey.hops().is_ok_and(|hops| hops.last() == Some(&hop))
    {
        let _ = fs::rename(journey.path(hop, Part::Output), journey.path(hop, Part::Left));
    }
}

/// Moves the output that has been left here to `place`, if there is any. Only one offer gets it.
pub(super) fn take_output(host: &Host, id: &Id, place: &Path) -> Option<Checksum> {
    release(host, id, |left| fs::rename(left, place))
}

/// For a journey that has ended, or that needs the room.
pub(super) fn drop_output(host: &Host, id: &Id) {
    release(host, id, |left| fs::remove_file(left));
}

fn release(
    host: &Host,
    id: &Id,
    take_away: impl FnOnce(&Path) -> std::io::Result<()>,
) -> Option<Checksum> {
    let journey = host.spool.journey(id);
    let hop = journey.hops().ok()?.pop()?;
    let left = Some(journey.path(hop, Part::Left)).filter(|left| left.exists())?;
    let mut record = journey.load(hop).ok()??;
    dispatch::change_files(host, &record, || take_away(&left)).ok()?.ok()?;
    record.checksums.remove(&Part::Output)
}
