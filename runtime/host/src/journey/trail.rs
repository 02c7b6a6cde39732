//! This host's signed word on a visit.

use std::fs::File;

use anyhow::Result;
use dago_agent::inventory::Inventory;
use dago_agent::signed::{Signed, Signer};
use dago_agent::trail::{Birth, Extent};
use dago_agent::{Report, TrailEntry};
use dago_common::units::Time;

use crate::Host;
use crate::services::keys::HostKey;
use crate::spool::Record;

/// How a visit ends, and what leaves it.
pub(super) struct VisitEnd<'a> {
    pub report: Report,
    pub to: Option<String>,
    pub archive: &'a File,
    /// Of `archive`.
    pub files: &'a Inventory,
    pub birth: Option<Birth>,
}

/// Makes this visit the last of the trail, in place of an earlier account of it.
pub(super) fn sign_entry(host: &Host, record: &mut Record, end: VisitEnd) -> Result<()> {
    let (key, hop) = (HostKey::of(&host.home)?, record.envelope.hop as usize);
    let mut report = end.report;
    report.message = report.message.map(|words| host.without_paths(&words));
    report.split_missing();
    let stop = TrailEntry {
        arrived: record.arrived,
        started: record.started,
        ended: Time::now(),
        attempt: record.attempts,
        to: end.to,
        report,
        key: key.key(),
        doubtful_sender: record
            .sender
            .filter(|&sender| hop > 0 && !host.config.trusts(sender, key.key())),
        sender_certificate: record.sender.and_then(|sender| {
            host.config.certificate_to_pass_on(&record.envelope, sender, key.key())
        }),
        previous: record.envelope.link_before(hop),
        files: end.files.digest(),
        result: Extent::of(end.archive)?,
        came_whole: record.came_whole,
        children: record.children.clone(),
        children_left: record.children_left,
        // A child that fails to leave is still that child.
        birth: end.birth.or_else(|| record.trail_entry()?.birth.clone()),
    };
    let stop = Signed::new(&stop, &key)?;
    record.envelope.trail.truncate(record.envelope.position(hop as u32));
    record.envelope.trail.push(stop);
    Ok(())
}

/// [`sign_entry`] for a journey that ends here.
pub(super) fn sign_end(
    host: &Host,
    record: &mut Record,
    report: Report,
    archive: &File,
) -> Result<()> {
    let files = &Inventory::of(archive)?;
    sign_entry(host, record, VisitEnd { report, to: None, archive, files, birth: None })
}
