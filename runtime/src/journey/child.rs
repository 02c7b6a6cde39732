//! `agent_send`. A child is a fork of its parent's trail with other files. It starts as a parked
//! agent in this host's spool, and so is handed over as any hop is.

use std::io::{self, Seek};

use anyhow::{Context, Result, ensure};

use super::admission::{self, Parting};
use super::desk::leading;
use super::stay::Stay;
use super::{Site, arrival, conclusion, dispatch, unwinding};
use crate::agent::archive::in_memory;
use crate::agent::inventory::Baseline;
use crate::agent::trail::Birth;
use crate::agent::{Id, Report, source};
use crate::enforce::{Event, names};
use crate::spool::{Part, Record, State};
use crate::units::{Span, Time};
use crate::visit::Visit;

const USUAL_WAIT: Span = Span::seconds(3600);
/// The list of a child's files is in its trail.
const MAX_FILES: usize = 1000;

/// How many more this visit may send, with theirs.
pub(super) fn allowance(stay: &Stay) -> u32 {
    stay.record.children_left.min(stay.plan.max_children.saturating_sub(stay.spent_on_children))
}

pub(super) fn send(stay: &mut Stay, visit: &mut Visit, request: &[u8]) -> Result<Vec<u8>> {
    let ([to, method, wait, share, name], bytes) = leading(request)?;
    unwinding::check_method("method", method, "ssh")?;
    let (to, wait) = stay.check_departure(visit, to, Some(wait).filter(|wait| !wait.is_empty()))?;
    let share: u32 = if share.is_empty() {
        0
    } else {
        share.parse().ok().context("children must be a count")?
    };
    visit.permit(&Event::new(names::AGENT_SEND, [to.to_string().to_lowercase()]))?;
    let mut archive = in_memory()?;
    let papers =
        source::pack_stream(bytes, name.as_ref(), 0, &archive, stay.plan.jail.storage)?.papers()?;
    let baseline = Baseline::new(&archive, &papers.manifest.state)?;
    ensure!(
        baseline.files.paths().count() <= MAX_FILES,
        "a child may start with {MAX_FILES} files at most"
    );

    let site = Site::open(stay.host.clone())?;
    let (number, id) = next_number(stay, &site, &to.to_string(), &baseline.files.digest())?;
    let left = allowance(stay);
    ensure!(
        share < left,
        "this takes {} of the agent's children, and {left} are left (max_children)",
        u64::from(share) + 1
    );

    let mut child = Record {
        papers,
        children: Vec::new(),
        children_left: share,
        sent_to: Default::default(),
        ..stay.record.clone()
    };
    conclusion::foresee(visit, &mut child);
    child.envelope.name = format!("child of {:.40}", stay.record.name());
    let (files, inherits) = (&baseline.files.clone(), stay.standing.signer.is_some());
    let (report, birth) =
        (Report { id: Some(id.clone()), ..visit.report() }, Birth { number, inherits, baseline });
    let parting =
        Parting { report, to: Some(to.to_string()), archive: &archive, files, birth: Some(birth) };
    admission::sign_stop(stay.host, &mut child, parting)?;
    let wait = wait.unwrap_or(USUAL_WAIT).0.min(stay.host.config.spool.max_wait.0);
    child.state = State::Parked {
        to: to.to_string(),
        until: Time(Time::now().0 + wait),
        why: "it is new".into(),
    };

    let (journey, hop) = (site.spool.journey(&id), child.envelope.hop);
    // If it is here, an earlier attempt at this visit has sent it.
    if journey.hops()?.is_empty() && !site.spool.is_spent(&id) {
        let ticket = arrival::reserve(&site, &child.envelope, archive.metadata()?.len())?;
        child.ticket = ticket.label.stamp;
        ticket.sync()?;
        journey.create()?;
        journey.open_to_write(hop, Part::Output)?;
        let mut stored = journey.open_to_write(hop, Part::Departure)?;
        stored.set_len(0)?;
        archive.rewind()?;
        io::copy(&mut archive, &mut stored)?;
        stored.sync_all()?;
        journey.save(&child)?;
    }
    let _ = dispatch::resume(&site);
    count(stay, id.clone(), share);
    Ok(id.to_string().into())
}

/// Passes over the children of an earlier attempt that went elsewhere, or had other files.
fn next_number(stay: &mut Stay, site: &Site, to: &str, files: &str) -> Result<(u32, Id)> {
    loop {
        let (hop, number) = (stay.record.envelope.hop, stay.record.children.len() as u32);
        let id = stay.record.envelope.id().child(hop, number);
        let earlier = site.spool.journey(&id).latest()?;
        match earlier.as_ref().and_then(|record| record.envelope.trail.get(hop as usize)) {
            Some(stop)
                if stop.files != files || stop.to.as_ref().is_some_and(|went| went != to) =>
            {
                count(stay, id, stop.children_left)
            }
            _ => return Ok((number, id)),
        }
    }
}

fn count(stay: &mut Stay, child: Id, share: u32) {
    stay.record.children.push(child);
    stay.record.children_left = stay.record.children_left.saturating_sub(share + 1);
    stay.spent_on_children += share + 1;
}
