//! The owner's check of a finished journey: whose word stands behind each visit, and who changed what.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;

use anyhow::{Context, Result, ensure};
use dago_archive::stored;
use dago_common::destination::Destination;
use serde::Serialize;

use crate::inventory::Inventory;
use crate::trail::Extent;
use crate::{Envelope, Key};

/// The hosts' keys as the owner knows them, each with its names in lower case.
#[derive(Default)]
pub struct KnownHosts(BTreeMap<Key, Vec<String>>);

impl KnownHosts {
    /// A public key a line, with the host's names before it or as its comment.
    pub fn parse(text: &str) -> Result<Self> {
        let mut known = Self::default();
        for (index, line) in text.trim_start_matches('\u{feff}').lines().enumerate() {
            let words: Vec<&str> =
                line.split('#').next().unwrap_or_default().split_whitespace().collect();
            let key_at =
                |at: usize| Some((at, words.get(at..at + 2)?.join(" ").parse::<Key>().ok()?));
            if words.is_empty() {
                continue;
            }
            let problem =
                || format!("line {}: write a public key, then the host's name", index + 1);
            let (at, key) = (0..words.len()).find_map(key_at).with_context(problem)?;
            let names = if at > 0 { &words[..1] } else { &words[2..] };
            ensure!(!names.is_empty(), problem());
            let names =
                names.iter().flat_map(|word| word.split(',')).filter(|name| !name.is_empty());
            known.0.entry(key).or_default().extend(names.map(str::to_ascii_lowercase));
        }
        Ok(known)
    }

    pub fn has(&self, key: Key) -> bool {
        self.0.contains_key(&key)
    }

    /// Whether the list has a key for the host that `destination` names.
    pub fn names(&self, destination: &str) -> bool {
        let name = destination.parse::<Destination>();
        name.is_ok_and(|name| self.0.keys().any(|&known| self.is_called(known, name.host())))
    }

    fn is_called(&self, key: Key, name: &str) -> bool {
        self.0.get(&key).is_some_and(|names| names.contains(&name.to_ascii_lowercase()))
    }

    /// Whether `destination` names a host that we know, and `key` is not that host's.
    fn is_another(&self, key: Key, destination: &str) -> bool {
        let Ok(destination) = destination.parse::<Destination>() else { return false };
        let name = destination.host();
        !self.is_called(key, name) && self.0.keys().any(|&known| self.is_called(known, name))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Verified,
    Unverified,
    Altered,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub hop: usize,
    pub host: String,
    /// Who can have done it.
    pub suspect: String,
    pub key: Key,
    pub verdict: Verdict,
    pub why: Option<String>,
}

impl Finding {
    /// The first of the worst stands.
    pub fn raise(&mut self, verdict: Verdict, why: String) {
        if verdict > self.verdict {
            (self.verdict, self.why) = (verdict, Some(why));
        }
    }
}

/// A finding for each visit. `origin` is where the owner sent it, if that is known.
pub fn judge(
    envelope: &Envelope,
    archive: &File,
    known: &KnownHosts,
    origin: Option<&str>,
) -> Result<Vec<Finding>> {
    let mut findings = judge_entries(envelope, known, origin);
    let last = envelope.trail.last().context("the trail is empty")?;
    judge_results(envelope, stored::result(archive)?, &mut findings)?;

    // Each host checks the files when they arrive, so only the last can have changed them unseen.
    let (files, finding) = (Inventory::of(archive)?, &mut findings[envelope.trail.len() - 1]);
    if let Some(baseline) = envelope.baseline().filter(|_| envelope.command.is_empty())
        && let Err(error) = baseline.check_later(&files)
    {
        finding.raise(Verdict::Altered, format!("by the agent or by the host: {error:#}"));
    }
    if files.digest() != last.files {
        finding.raise(
            Verdict::Altered,
            "the files that came back are not those that it signed".into(),
        );
    }
    if let Some(to) = &last.to {
        finding.raise(
            Verdict::Altered,
            format!("it went on to {to}, and the rest of the trail is missing"),
        );
    }
    Ok(findings)
}

/// The part of [`judge`] that needs no archive: the signatures, and the order of the entries.
pub fn judge_entries(
    envelope: &Envelope,
    known: &KnownHosts,
    origin: Option<&str>,
) -> Vec<Finding> {
    (0..envelope.trail.len()).map(|hop| judge_entry(envelope, hop, known, origin)).collect()
}

/// The part of [`judge`] that needs only `result`: whether each host has kept what those before it wrote.
pub fn judge_results(
    envelope: &Envelope,
    result: impl Read,
    findings: &mut [Finding],
) -> Result<()> {
    let born = envelope.trail.iter().rposition(|stop| stop.birth.is_some()).unwrap_or(0);
    let stops = &envelope.trail[born..];
    let extents: Vec<_> = stops.iter().map(|stop| &stop.result).collect();
    let kept = Extent::kept_in_result(result, &extents)?;
    let by_the_end =
        kept.iter().rposition(|kept| !kept).map(|index| (index + 1).min(stops.len() - 1));
    let by_the_next_host =
        (1..stops.len()).filter(|&index| !stops[index].came_whole).map(|index| index - 1);
    for index in by_the_next_host.chain(by_the_end) {
        findings[born + index].raise(Verdict::Altered, "earlier results were changed here".into());
    }

    Ok(())
}

fn judge_entry(
    envelope: &Envelope,
    hop: usize,
    known: &KnownHosts,
    origin: Option<&str>,
) -> Finding {
    let stop = &envelope.trail[hop];
    let (host, key) = (&stop.report.host, stop.key);
    let mut finding = Finding {
        hop,
        host: host.clone(),
        suspect: host.clone(),
        key,
        verdict: Verdict::Verified,
        why: None,
    };
    let mut altered = |why: String| finding.raise(Verdict::Altered, why);
    if stop.verify().is_err() {
        altered("this entry was changed after it was signed".into());
    }
    if stop.previous != envelope.link_before(hop) {
        altered("what came before this entry was changed, dropped or reordered".into());
    }
    let Some(names) = known.0.get(&key) else {
        finding.raise(Verdict::Unverified, "its key is not in your list".into());
        return finding;
    };
    if !known.is_called(key, host) {
        altered(format!("this entry was signed by {}", names[0]));
    }
    let sent_to = hop.checked_sub(1).map_or(origin, |before| envelope.trail[before].to.as_deref());
    if let Some(to) = sent_to.filter(|to| known.is_another(key, to)) {
        altered(format!("the agent was sent to {to}, whose entry is missing"));
        if to != host {
            finding.suspect = format!("{to} or {host}");
        }
    }
    finding
}
