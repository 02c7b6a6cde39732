//! Checking a finished journey against what its owner signed, and what its sender was shown.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use dago_agent::Envelope;
use dago_agent::trail::Extent;
use dago_agent::verdict::{self, Finding, KnownHosts, Verdict};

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

/// `is_origin` says that `journeys` are those of the host that this one was sent to.
pub fn verify(
    sender: &Sender,
    (journeys, id): (Journeys, String),
    is_origin: bool,
    list: Option<&Path>,
    observer: &mut dyn Observer,
) -> Result<Verification> {
    let usual = sender.home.config.join("host_keys");
    let path = list.unwrap_or(&usual);
    let text = match std::fs::read_to_string(path) {
        Err(error) if error.kind() == ErrorKind::NotFound && list.is_none() => String::new(),
        text => text.with_context(|| format!("can't read {}", path.display()))?,
    };
    let known = KnownHosts::parse(&text).with_context(|| path.display().to_string())?;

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
    Ok(Verification { finished, envelope, findings, key_list: path.to_owned() })
}
