//! Jails on the nodes of a Slurm cluster, from the login node's side. Each is one job.

pub(crate) mod keeper;
pub mod node;
mod streams;

use std::io;
use std::time::Duration;

use anyhow::Result;
use dago_agent::{Reason, Report, Requests};
use dago_common::units::Size;
use dago_common::wait::{Timed, Watch};
use dago_jail::JOB_OVERHEAD;
use dago_rules::Tier;
use dago_transport::slurm::{Fate, Job, Request};
use dago_wire::sandbox::Slurm;

use crate::prelude::{self, Place};
use crate::{Host, sandbox};

/// For copying, and so that DAGO's own limit comes first.
const EXTRA_TIME: Duration = Duration::from_secs(120);

/// Asks for what a jail of `tier` needs. `mode` is as in [`Request`].
pub fn submit(tier: &Tier, slurm: &Slurm, mode: &str) -> Result<Job> {
    Job::submit(&Request {
        memory: Size(tier.memory().0.saturating_add(JOB_OVERHEAD.0)),
        cpus: tier.cpu.map_or(1, |cores| cores.0.ceil() as u32).max(1),
        time: tier.wall_time().0 + EXTRA_TIME,
        options: &slurm.options,
        mode,
    })
}

/// Waits until the node runs DAGO and has the image, whose name there goes into `requests`. The inner
/// error is what Slurm has done to the job.
pub fn start(
    host: &Host,
    job: &mut Job,
    (tier, requests): (&Tier, &mut Requests),
    note: &dyn Fn(&str),
    watch: Watch,
) -> Result<Result<(), Fate>> {
    let watch = std::cell::RefCell::new(watch);
    let (reading, writing) = (&mut || watch.borrow_mut()(), &mut || watch.borrow_mut()());
    let started = job.start(&sandbox::program(), note, reading).and_then(|()| {
        let ((input, output), patience) = (job.streams()?, Duration::MAX);
        let streams = (
            Timed { file: &input, patience, watch: reading },
            Timed { file: &output, patience, watch: writing },
        );
        requests.image = tier.image.clone().filter(|_| !requests.observe).or(requests.image.take());
        prelude::send(
            &host.home,
            Place { name: &job.node, is_node: true },
            &mut requests.image,
            streams,
            note,
        )
    });
    let is_cut = |error: &anyhow::Error| {
        let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
        causes.any(|cause| {
            matches!(cause.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::BrokenPipe)
        })
    };
    match started {
        Err(error) if is_cut(&error) => Ok(Err(job.loss())),
        started => started.map(Ok),
    }
}

/// Slurm ends a job by signalling each of its processes, so the program's end may be told first.
pub fn may_be_slurms_doing(report: &Report) -> bool {
    matches!(report.reason, Reason::Signal | Reason::Killed | Reason::Refused)
        || [137, 143].contains(&report.exit_status)
}
