//! One run on a node that Slurm picks: a [bootstrap](crate::bootstrap) whose stream is `srun`'s.

use std::fs::File;
use std::time::Duration;

use anyhow::{Context, Error, Result, ensure};
use dago_agent::{NeverStarted, Report};
use dago_common::wait::{Timed, until_interrupted};
use dago_host::{Host, slurm};
use dago_rules::DEFAULT_TIER;
use dago_sys::signals;
use dago_transport::slurm::{Fate, Job as Srun};
use dago_transport::{Fault, FaultKind};

use crate::{Finished, Job, Observer, bootstrap};

const CANCELLED: &str = "its Slurm job is cancelled";

pub fn run(
    host: &Host,
    mut job: Job,
    archive: &File,
    observer: &mut dyn Observer,
) -> Result<Finished> {
    let is_command = !job.command.is_empty();
    let (mut srun, started) = start(host, &mut job, observer).map_err(NeverStarted::mark)?;
    let blank =
        Report::refusal(None, if srun.node.is_empty() { host.name() } else { &srun.node }, "");
    if let Err(fate) = started {
        return Finished::of_run(fate.ends(blank), None, is_command);
    }
    let ((input, output), watch) = (srun.streams()?, &mut until_interrupted);
    let streams = (srun.watched(input), Timed { file: &output, patience: Duration::MAX, watch });
    let ending = bootstrap::exchange(streams, &job, archive, observer);
    drop(output);
    let has_no_files =
        ending.as_ref().map_or_else(|error| Fault::kind_of(error).is_none(), Result::is_err);
    if has_no_files && job.wants_files && !job.quiet {
        observer.warn("its files have ended with its job, so none come back");
    }
    until_interrupted().context(CANCELLED)?;
    let (report, archive) =
        match ending.with_context(|| blank.host.clone()).map_err(mark_refusal)? {
            Ok((report, archive)) => {
                let report = Report { host: blank.host, ..report };
                srun.finish();
                match slurm::may_be_slurms_doing(&report).then(|| srun.fate()).flatten() {
                    Some(fate) => (fate.ends(report), archive),
                    None => (report, archive),
                }
            }
            Err(_) => (srun.loss().ends(blank), None),
        };
    Finished::of_run(report, archive, is_command)
}

/// Returns once the job has its node, or has ended without.
fn start(host: &Host, job: &mut Job, observer: &dyn Observer) -> Result<(Srun, Result<(), Fate>)> {
    let tier = host.config.tier(job.tier.as_deref().unwrap_or(DEFAULT_TIER))?.with(&job.requests);
    ensure!(
        !job.command.is_empty() || tier.go.is_empty() && tier.mail.is_empty(),
        "nothing outlasts a Slurm job, so an agent in one can't move or mail; leave out --allow-go and --allow-mail, or pick a tier without them"
    );
    signals::catch_interrupts();
    let mut srun = slurm::submit(&tier, &job.slurm.take().unwrap_or_default(), "")?;
    let note = |words: &str| {
        if !job.quiet {
            observer.warn(words)
        }
    };
    let started =
        slurm::start(host, &mut srun, (&tier, &mut job.requests), &note, &mut until_interrupted);
    until_interrupted().context(CANCELLED)?;
    Ok((srun, started?))
}

fn mark_refusal(error: Error) -> Error {
    if Fault::kind_of(&error) == Some(FaultKind::Refused) {
        NeverStarted::mark(error)
    } else {
        error
    }
}
