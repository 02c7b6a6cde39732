//! Checking a finished journey against what its owner signed, and what its sender was shown.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use dago_agent::inventory::Inventory;
use dago_agent::trail::Extent;
use dago_agent::verdict::{self, Finding, KnownHosts, Verdict};
use dago_agent::{Envelope, Id, Reason};
use dago_transport::Destination;

use crate::{Finished, Journeys, Observer, Sender};

pub struct Verification {
    /// With the very archive that was checked.
    pub finished: Finished,
    pub envelope: Envelope,
    /// One for each visit.
    pub findings: Vec<Finding>,
    /// The file with the hosts' public keys.
    pub key_list: PathBuf,
}

impl Verification {
    /// The first visit that is altered, or else the first that is unverified.
    pub fn worst(&self) -> Option<&Finding> {
        let first = |verdict| self.findings.iter().find(|one| one.verdict == verdict);
        first(Verdict::Altered).or(first(Verdict::Unverified))
    }
}

fn known_hosts(sender: &Sender, list: Option<&Path>) -> Result<(KnownHosts, PathBuf)> {
    let path = list.map_or_else(|| sender.home.config.join("host_keys"), Path::to_owned);
    let text = match std::fs::read_to_string(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound && list.is_none() => String::new(),
        text => text.with_context(|| format!("can't read {}", path.display()))?,
    };
    Ok((KnownHosts::parse(&text).with_context(|| path.display().to_string())?, path))
}

/// What the signatures say of a journey that has just been waited for.
#[derive(Debug, Clone, PartialEq)]
pub enum TrailCheck {
    Verified,
    /// Why not all could be checked.
    Unverified(String),
    Altered(String),
}

/// The part of [`verify`] that needs no more than what has come back. `origin` is where it was sent.
pub(crate) fn check_trail(
    sender: &Sender,
    journeys: &Journeys,
    origin: Option<&Destination>,
    finished: &Finished,
    observer: &mut dyn Observer,
) -> TrailCheck {
    let mut check = || -> Result<TrailCheck> {
        let ((known, path), trail) = (known_hosts(sender, None)?, &finished.status.trail);
        let unknown = TrailCheck::Unverified(format!(
            "not every host's key is in {}; get them from the hosts' owners",
            path.display()
        ));
        let origin = origin.map(ToString::to_string);
        if !trail.iter().any(|stop| known.has(stop.key)) && !origin.iter().any(|to| known.names(to))
        {
            return Ok(unknown);
        }
        let id = finished.status.id.as_ref().context("the host gave no ID")?;
        let envelope = journeys.envelope(id.as_str(), observer)?;
        let mut findings = verdict::judge_entries(&envelope, &known, origin.as_deref());
        if envelope.command.is_empty() && finished.report.reason != Reason::Refused {
            verdict::judge_results(&envelope, finished.result()?, &mut findings)?;
        }
        let altered = findings.iter().find(|one| one.verdict == Verdict::Altered);
        let altered = altered.map(|one| {
            format!(
                "at {}, hop {}: {}",
                one.suspect,
                one.hop,
                one.why.as_deref().unwrap_or_default()
            )
        });
        Ok(match altered.or(difference(&envelope, id, finished)?.map(String::from)) {
            Some(why) => TrailCheck::Altered(why),
            None if findings.iter().all(|one| one.verdict == Verdict::Verified) => {
                TrailCheck::Verified
            }
            None => unknown,
        })
    };
    check().unwrap_or_else(|error| TrailCheck::Unverified(format!("{error:#}")))
}

/// How what came back differs from what the last host has signed.
fn difference(envelope: &Envelope, id: &Id, finished: &Finished) -> Result<Option<&'static str>> {
    let Some(last) = envelope.trail.last().filter(|last| last.to.is_none()) else {
        return Ok(Some("at its end, which is missing"));
    };
    let has_other_files =
        |archive| Inventory::of(archive).map(|files| files.digest() != last.files);
    Ok(if envelope.id() != *id || envelope.check_header().is_err() {
        Some("as a whole: it is another journey's")
    } else if finished.report.reason == Reason::Refused {
        // It claims nothing, and a host says so of files that it has lost.
        None
    } else if finished.report.exit_status != last.report.exit_status {
        Some("on the way back: the exit status is not the one that was signed")
    } else if envelope.command.is_empty() && Extent::of_result(finished.result()?)? != last.result {
        Some("on the way back: the result is not the one that was signed")
    } else {
        let differs = finished.archive().map(has_other_files).transpose()? == Some(true);
        differs.then_some("on the way back: the files are not those that were signed")
    })
}

/// `is_origin` says that `journeys` are those of the host that this one was sent to.
pub fn verify(
    sender: &Sender,
    (journeys, id): (Journeys, String),
    is_origin: bool,
    list: Option<&Path>,
    observer: &mut dyn Observer,
) -> Result<Verification> {
    let (known, path) = known_hosts(sender, list)?;
    let (finished, envelope) = (journeys.fetch(&id, observer)?, journeys.envelope(&id, observer)?);
    // The ID derives from the header, so this is what ties the rest to what the owner signed.
    ensure!(
        envelope.id().as_str().starts_with(&id),
        "what came back is another journey, {}",
        envelope.id()
    );
    envelope.check_header()?;
    let first = match &journeys {
        Journeys::Remote(_, host) if is_origin => Some(host.to_string()),
        _ => None,
    };
    let archive = finished.archive().context("no archive came")?;
    let mut findings = verdict::judge(&envelope, archive, &known, first.as_deref())?;
    let result = Extent::of(archive)?;
    if sender
        .sent()
        .load(&envelope.id())?
        .iter()
        .flat_map(|record| &record.shown)
        .any(|shown| *shown != result)
    {
        let why =
            "the result that you were shown differs; this host or one on the way back changed it";
        findings.last_mut().context("the trail is empty")?.raise(Verdict::Altered, why.into());
    }
    Ok(Verification { finished, envelope, findings, key_list: path })
}
