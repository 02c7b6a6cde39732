//! `dago send --bootstrap`: a local run on an account that has a shell and no DAGO.
//!
//! One SSH command does it all. A line of shell makes sure of the account's copy of `dago-run`
//! ([`program`]) and becomes it ([`remote`]), and frames follow. Both ends are of one release, so
//! nothing here is a format that has to last.

mod program;
pub mod remote;

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read};

use anyhow::{Context, Result, bail};
use dago_agent::{Report, Requests};
use dago_common::wait::until_interrupted;
use dago_transport::{Client, Destination, Fault, FaultKind};
use dago_wire::frames::{Frame, Kind};
use dago_wire::stream::{self, IncomingFile};
use serde::{Deserialize, Serialize};

use super::options::Work;
use super::origin::{End, checked};
use super::screen::Screen;

pub use self::program::Program;

/// The sender's one message. The archive follows it.
#[derive(Serialize, Deserialize)]
struct Order {
    name: String,
    command: Vec<String>,
    flags: Requests,
    quiet: bool,
    wants_files: bool,
}

/// What the host says between frames of output.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Answer {
    Beat,
    /// No program was started.
    Refused(String),
    Ended {
        report: Report,
        /// Whether the final archive follows.
        has_archive: bool,
    },
}

/// Runs `work`, as it is packed in `archive`, on `host`.
pub fn run(
    (client, host): (&Client, &Destination),
    program: &Program,
    (work, archive): (&Work, &File),
    screen: &mut Screen,
) -> Result<End> {
    let link = program.start(client, host, screen)?;
    let order = Order {
        name: work.envelope("").name,
        command: work.command.clone(),
        flags: work.flags.requests(),
        quiet: work.quiet,
        wants_files: work.results.wants_files(),
    };
    let watch = &mut until_interrupted;
    // A host that refuses stops reading, and its answer has the cause.
    let sent = stream::send(link.writer(watch), &order)
        .and_then(|()| stream::send_file(link.writer(watch), archive))
        .or_else(|error| if error.kind() == ErrorKind::BrokenPipe { Ok(()) } else { Err(error) });
    let heard = match sent {
        Ok(()) => listen(BufReader::new(link.reader(watch)), screen)?,
        Err(error) => Err(error),
    };
    screen.finish_lines()?;
    match heard {
        Ok((report, archive)) => End::of_run(report, archive, !work.command.is_empty(), screen),
        Err(error) => {
            until_interrupted().context("the run ends with its connection")?;
            Err(link.fault(&error)).context("the run has no result")
        }
    }
}

/// The inner error is the connection's.
fn listen(mut input: impl Read, screen: &mut Screen) -> Result<io::Result<(Report, Option<File>)>> {
    loop {
        let frame = match Frame::read(&mut input) {
            Ok(frame) => frame,
            Err(error) => return Ok(Err(error)),
        };
        if frame.kind.is_output() {
            screen.show(frame.kind, &frame.bytes)?;
            continue;
        }
        anyhow::ensure!(frame.kind == Kind::Message, "a frame is out of turn");
        match serde_json::from_slice(&frame.bytes).context("the host's answer is broken")? {
            Answer::Beat => {}
            Answer::Refused(why) => bail!(Fault { kind: FaultKind::Refused, why }),
            Answer::Ended { report, has_archive } => {
                let archive = has_archive.then(|| checked(IncomingFile::new(input))).transpose()?;
                return Ok(Ok((report, archive)));
            }
        }
    }
}
