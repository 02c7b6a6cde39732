//! One journey for each of many hosts.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use dago_agent::{Id, Report};
use dago_common::parallel;
use dago_common::wait::until_interrupted;
use dago_transport::{Destination, Fault, FaultKind};

use crate::send::Unsettled;
use crate::{Finished, Observer, Packed};

const MAX_HOSTS_FILE: u64 = 4 << 20;

pub struct FanOut {
    /// How many hosts to work on at once.
    pub jobs: usize,
    /// Whether to return once each host has taken its journey.
    pub detach: bool,
    /// Whether to remove each journey once its result is here.
    pub remove: bool,
}

/// Takes what comes from one of the hosts.
pub trait HostObserver: Observer {
    /// Nothing has been sent yet.
    fn begin(&mut self) -> Result<()>;

    /// `original` is the archive as it was sent.
    fn deliver(&mut self, finished: &Finished, original: &File) -> Result<()>;

    /// The host has no journey.
    fn refused(&mut self, report: &Report);
}

/// What came of sending to one host.
#[derive(serde::Serialize)]
pub struct HostOutcome {
    pub host: Destination,
    pub id: Option<Id>,
    pub ok: bool,
    pub outcome: String,
    pub seconds: f64,
    pub detail: Option<String>,
    pub report: Option<Report>,
}

impl HostOutcome {
    /// Whether the host has, or may have, a journey that we did not see end.
    pub fn is_unfinished(&self) -> bool {
        !self.ok && self.id.is_some() && self.report.is_none()
    }

    pub fn may_be_sent_again(&self) -> bool {
        !self.ok
            && !self.is_unfinished()
            && self.report.as_ref().is_none_or(|report| report.exit_status != 0)
    }
}

/// One host a line. Blank lines, `#` comments and repeats are passed over.
pub fn read_hosts(input: impl Read, shown: &str) -> Result<Vec<Destination>> {
    let text = io::read_to_string(input.take(MAX_HOSTS_FILE + 1));
    let text = text.with_context(|| format!("can't read {shown}"))?;
    ensure!(
        text.len() as u64 <= MAX_HOSTS_FILE,
        "{shown} is over 4MiB, too long for a list of hosts"
    );
    let (mut hosts, mut seen) = (Vec::new(), BTreeSet::new());
    for (index, line) in text.trim_start_matches('\u{feff}').lines().enumerate() {
        let host = line.split('#').next().unwrap_or_default().trim();
        if !host.is_empty() && seen.insert(host.to_ascii_lowercase()) {
            hosts.push(host.parse().with_context(|| format!("{shown}, line {}", index + 1))?);
        }
    }
    ensure!(!hosts.is_empty(), "{shown} names no host; write one a line");
    Ok(hosts)
}

impl FanOut {
    /// The outcomes are in the order of `hosts`.
    pub fn send<O: HostObserver>(
        &self,
        packed: &Packed,
        hosts: &[Destination],
        observer: impl Fn(&Destination) -> O + Sync,
    ) -> Vec<HostOutcome> {
        parallel::map(hosts, self.jobs, |host| self.send_to(packed, host, &mut observer(host)))
    }

    fn send_to(
        &self,
        packed: &Packed,
        host: &Destination,
        observer: &mut dyn HostObserver,
    ) -> HostOutcome {
        let start = Instant::now();
        let outcome = "sent".to_owned();
        let mut state = HostOutcome {
            host: host.clone(),
            id: None,
            ok: true,
            outcome,
            seconds: 0.0,
            detail: None,
            report: None,
        };
        if let Err(error) = self.run(packed, observer, &mut state) {
            state.id = state.id.or(error.downcast_ref().map(|Unsettled(id)| id.clone()));
            let outcome = match Fault::kind_of(&error) {
                _ if state.id.is_some() && state.report.is_none() => "unfinished",
                _ if until_interrupted().is_err() => "interrupted",
                Some(FaultKind::Refused) => "refused",
                Some(_) => "unreachable",
                None => "failed",
            };
            (state.ok, state.outcome, state.detail) =
                (false, outcome.to_owned(), Some(format!("{error:#}")));
            if state.id.is_none() {
                observer.refused(&Report::refusal(None, &host.to_string(), error));
            }
        }
        HostOutcome { seconds: start.elapsed().as_millis() as f64 / 1e3, ..state }
    }

    /// Keeps `state` up to date, so that it tells how far a failure came.
    fn run(
        &self,
        packed: &Packed,
        observer: &mut dyn HostObserver,
        state: &mut HostOutcome,
    ) -> Result<()> {
        let host = state.host.clone();
        until_interrupted().context("nothing was sent")?;
        observer.begin()?;
        let finished = match packed.program() {
            Some(program) => packed.bootstrap(program, &host, observer)?,
            None => {
                let id = state.id.insert(packed.submit(&host, &mut |_, _| {})?);
                if self.detach {
                    return Ok(());
                }
                packed.wait(&host, id, observer)?
            }
        };
        let report = &finished.report;
        (state.ok, state.outcome, state.report) =
            (report.exit_status == 0, report.outcome(), Some(report.clone()));
        state.detail = report.message.as_ref().map(|message| format!("{}: {message}", report.host));
        observer.deliver(&finished, &packed.archive()?)?;
        state.id.iter().filter(|_| self.remove).try_for_each(|id| packed.remove(&host, id))
    }
}
