//! A local run on an account that has a shell and no DAGO.
//!
//! [`dago_transport::bootstrap`] gives a byte stream to a copy of `dago-run`, whose side is
//! [`remote`]. The sender writes a [`Job`] and its archive, and frames come back. Both ends are of
//! one release, so nothing here is a format that has to last.

pub mod remote;

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read, Write};

use anyhow::{Context, Result, bail};
use dago_agent::Report;
use dago_common::wait::until_interrupted;
use dago_host::Home;
use dago_host::prelude::{self, Place};
use dago_transport::{Fault, FaultKind, Link};
use dago_wire::frames::{Frame, Kind};
use dago_wire::stream::{self, IncomingFile};
use serde::{Deserialize, Serialize};

use crate::finished::scanned;
use crate::{Finished, Job, Observer};

/// What the host says between frames of output.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Answer {
    Beat,
    /// No program was started.
    Refused(String),
    /// One may have been.
    Failed(String),
    Ended {
        report: Box<Report>,
        /// Whether the final archive follows.
        has_archive: bool,
    },
}

/// Has the copy at the other end of `link` run `job`, with the files of `archive`.
pub(crate) fn run(
    link: Link,
    home: &Home,
    mut job: Job,
    archive: &File,
    observer: &mut dyn Observer,
) -> Result<Finished> {
    let (reading, writing) = (&mut until_interrupted, &mut until_interrupted);
    let (to, streams) = (
        Place { name: &link.to.to_string(), is_node: false },
        (link.reader(reading), link.writer(writing)),
    );
    prelude::send(home, to, &mut job.requests.image, streams, &|words| observer.note(words))?;
    match exchange((link.reader(reading), link.writer(writing).paced()), &job, archive, observer)? {
        Ok((report, archive)) => Finished::of_run(report, archive, !job.command.is_empty()),
        Err(error) => {
            until_interrupted().context("the run ends with its connection")?;
            Err(link.fault(&error)).context("the run has no result")
        }
    }
}

/// The report and the final archive.
type Ending = (Report, Option<File>);

/// Hands `job` over, after the prelude, and waits for its end. The inner error is the connection's.
pub(crate) fn exchange(
    (input, mut output): (impl Read, impl Write),
    job: &Job,
    archive: &File,
    observer: &mut dyn Observer,
) -> Result<io::Result<Ending>> {
    let ending =
        match stream::send(&mut output, job).and_then(|()| stream::send_file(output, archive)) {
            // A host that refuses stops reading, and its answer has the cause.
            Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error),
            _ => read_answers(BufReader::new(input), observer)?,
        };
    Ok(observer.end_of_output().map(|()| ending)?)
}

fn read_answers(mut input: impl Read, observer: &mut dyn Observer) -> Result<io::Result<Ending>> {
    loop {
        let frame = match Frame::read(&mut input) {
            Ok(frame) => frame,
            Err(error) => return Ok(Err(error)),
        };
        if frame.kind.is_output() {
            observer.output(frame.kind, &frame.bytes)?;
            continue;
        }
        anyhow::ensure!(frame.kind == Kind::Message, "a frame is out of turn");
        match serde_json::from_slice(&frame.bytes).context("the host's answer is broken")? {
            Answer::Beat => {}
            Answer::Refused(why) => bail!(Fault { kind: FaultKind::Refused, why }),
            Answer::Failed(why) => bail!(why),
            Answer::Ended { report, has_archive } => {
                let archive = has_archive.then(|| scanned(IncomingFile::new(input))).transpose()?;
                return Ok(Ok((*report, archive)));
            }
        }
    }
}
