//! One journey for each of many hosts.

use std::fs::File;
use std::time::Instant;

use anyhow::{Context, Result};
use dago_agent::{Id, Report};
use dago_common::parallel;
use dago_common::wait::until_interrupted;
use dago_transport::{Destination, Fault, FaultKind};

use crate::inventory::Target;
use crate::send::Unsettled;
use crate::verify::TrailCheck;
use crate::{Finished, Observer, Packed};

/// Connections to this many of a list's hosts stay warm. Each takes a process, and over a megabyte.
const KEPT_WARM: usize = 32;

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
    /// What is kept of it until all hosts are done.
    type Answer: Send;

    /// Nothing has been sent yet.
    fn begin(&mut self) -> Result<()>;

    /// `original` is the archive as it was sent.
    fn deliver(&mut self, finished: &Finished, original: &File) -> Result<()>;

    /// The host has no journey.
    fn refused(&mut self, report: &Report);

    fn finish(self) -> Self::Answer;
}

/// What came of sending to one host.
#[derive(serde::Serialize)]
pub struct HostOutcome {
    /// What the list calls it.
    pub host: String,
    pub destination: Destination,
    pub id: Option<Id>,
    pub ok: bool,
    /// Whether the program ran, however it ended.
    pub ran: bool,
    pub outcome: String,
    pub seconds: f64,
    pub detail: Option<String>,
    pub report: Option<Report>,
    #[serde(skip)]
    pub trail: Option<TrailCheck>,
}

impl HostOutcome {
    /// Whether the host has, or may have, a journey that we did not see end.
    pub fn is_unfinished(&self) -> bool {
        !self.ok && self.id.is_some() && self.report.is_none()
    }

    /// Whether the program has not run, and is not going to.
    pub fn could_not_run(&self) -> bool {
        !self.ok && !self.ran && !self.is_unfinished()
    }
}

impl FanOut {
    /// The outcomes are in the order of `hosts`.
    pub fn send<O: HostObserver>(
        &self,
        packed: &Packed,
        hosts: &[Target],
        observer: impl Fn(&Target) -> O + Sync,
    ) -> Vec<(HostOutcome, O::Answer)> {
        parallel::map(&Vec::from_iter(hosts.iter().enumerate()), self.jobs, |&(index, host)| {
            let (mut observer, is_skipped) = (observer(host), until_interrupted().is_err());
            let outcome = self.send_to(packed, host, &mut observer);
            if index >= KEPT_WARM && !is_skipped {
                packed.release(&host.destination);
            }
            (outcome, observer.finish())
        })
    }

    fn send_to(
        &self,
        packed: &Packed,
        target: &Target,
        observer: &mut impl HostObserver,
    ) -> HostOutcome {
        let start = Instant::now();
        let outcome = "sent".to_owned();
        let mut state = HostOutcome {
            host: target.name.clone(),
            destination: target.destination.clone(),
            id: None,
            ok: true,
            ran: false,
            outcome,
            seconds: 0.0,
            detail: None,
            report: None,
            trail: None,
        };
        if let Err(error) = self.run(&packed.named(&target.name), observer, &mut state) {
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
                let never_started = outcome == "refused";
                observer.refused(&Report {
                    never_started,
                    ..Report::refusal(None, &target.name, error)
                });
            }
        }
        HostOutcome { seconds: start.elapsed().as_millis() as f64 / 1e3, ..state }
    }

    /// Keeps `state` up to date, so that it tells how far a failure came.
    fn run(
        &self,
        packed: &Packed,
        observer: &mut impl HostObserver,
        state: &mut HostOutcome,
    ) -> Result<()> {
        let host = state.destination.clone();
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
        (state.ran, state.trail) = (report.has_run(), finished.trail.clone());
        state.detail = report.message.as_ref().map(|message| format!("{}: {message}", report.host));
        observer.deliver(&finished, &packed.archive()?)?;
        state.id.iter().filter(|_| self.remove).try_for_each(|id| packed.remove(&host, id))
    }
}
