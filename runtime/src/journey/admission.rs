//! What this host makes of an agent: its standing, its plan, and the host's word on its visit.

use std::fs::File;

use anyhow::{Context, Result, ensure};

use crate::agent::archive::Papers;
use crate::agent::inventory::Inventory;
use crate::agent::signed::{Signed, Signer};
use crate::agent::trail::{Birth, Extent};
use crate::agent::{Envelope, Key, Report, Stop};
use crate::policy::{Host, Plan, Standing, Storage};
use crate::services::keys::HostKey;
use crate::spool::Record;
use crate::units::Time;

/// Decided at arrival, and again when the visit starts, since `host.toml` may have changed.
pub(super) fn decide(
    host: &Host,
    envelope: &Envelope,
    papers: &Papers,
    sender: Key,
) -> Result<(Standing, Plan)> {
    let standing = standing(host, envelope, sender)?;
    let requests = papers.manifest.requests.overlaid(&envelope.requests);
    let mut plan = Plan::decide(host, host.config.tier(&standing.tier)?, &requests, Storage::Spool);
    if let Some(doubt) = demotion(host, envelope, &standing) {
        plan = plan.context(doubt);
    }
    let plan = plan?;
    ensure!(
        envelope.hop <= plan.max_hops,
        "this would be hop {}, and max_hops is {} here",
        envelope.hop,
        plan.max_hops
    );
    Ok((standing, plan))
}

pub fn standing(host: &Host, envelope: &Envelope, sender: Key) -> Result<Standing> {
    host.config.standing(envelope, sender, HostKey::of(&host.home)?.key())
}

/// Why the agent does not have its signer's tier, if that would be another.
pub(super) fn demotion(host: &Host, envelope: &Envelope, standing: &Standing) -> Option<String> {
    let (doubt, tier) = (standing.doubt.as_ref()?, &standing.tier);
    (host.config.tier_of(envelope.signer()?) != tier)
        .then(|| format!("the agent has the tier {tier} and not its signer's, since {doubt}"))
}

/// How a visit ends, and what leaves it.
pub(super) struct Parting<'a> {
    pub report: Report,
    pub to: Option<String>,
    pub archive: &'a File,
    /// Of `archive`.
    pub files: &'a Inventory,
    pub birth: Option<Birth>,
}

/// Makes this visit the last of the trail, in place of an earlier account of it.
pub(super) fn sign_stop(host: &Host, record: &mut Record, parting: Parting) -> Result<()> {
    let (key, hop) = (HostKey::of(&host.home)?, record.envelope.hop as usize);
    let stop = Stop {
        arrived: record.arrived,
        started: record.started,
        ended: Time::now(),
        attempt: record.attempts,
        to: parting.to,
        report: parting.report,
        key: key.key(),
        doubtful_sender: record
            .sender
            .filter(|&sender| hop > 0 && !host.config.trusts(sender, key.key())),
        previous: record.envelope.link_before(hop),
        files: parting.files.digest(),
        result: Extent::of(parting.archive)?,
        came_whole: record.came_whole,
        children: record.children.clone(),
        children_left: record.children_left,
        // A child that fails to leave is still that child.
        birth: parting.birth.or_else(|| record.stop()?.birth.clone()),
    };
    let stop = Signed::new(&stop, &key)?;
    record.envelope.trail.truncate(hop);
    record.envelope.trail.push(stop);
    Ok(())
}

/// [`sign_stop`] for a journey that ends here.
pub(super) fn sign_end(
    host: &Host,
    record: &mut Record,
    report: Report,
    archive: &File,
) -> Result<()> {
    let files = &Inventory::of(archive)?;
    sign_stop(host, record, Parting { report, to: None, archive, files, birth: None })
}
