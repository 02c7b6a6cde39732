//! Review before release. What a held visit made lies in parts of the spool that no sender's
//! request reads. A decision copies what may leave, and only then ends the journey.

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use dago_agent::{Reason, Report};
use dago_archive::{Entry, stored};
use dago_wire::archive::Timestamp;
use dago_wire::frames::{Frame, Kind as Stream, Log};
use serde_json::json;

use super::{Caller, conclusion, dispatch, removal, trail};
use crate::Host;
use crate::audit::Kind;
use crate::spool::{Journey, Part, Record, Sender, State};

pub const HELD: &str = "held for review by the host's steward";
const PIECE: usize = 64 << 10;

pub struct Held {
    pub record: Record,
    pub report: Report,
    journey: Journey,
}

pub enum Decision {
    Release { files: Vec<PathBuf>, output: bool, status: bool },
    Reject { reason: Option<String> },
}

impl Held {
    pub fn all(host: &Host) -> Result<Vec<Self>> {
        let records = host.matching(&Caller::Account, "")?;
        Ok(records.into_iter().filter_map(|record| Self::of(host, record)).collect())
    }

    pub fn find(host: &Host, prefix: &str) -> Result<Self> {
        let absent = || format!("{prefix} is not held; `dago review` lists the journeys that are");
        ensure!(!host.matching(&Caller::Account, prefix)?.is_empty(), absent());
        let id = host.find(&Caller::Account, prefix)?;
        let held = host.spool.journey(&id).latest()?.and_then(|record| Self::of(host, record));
        held.with_context(absent)
    }

    fn of(host: &Host, record: Record) -> Option<Self> {
        let State::Held { report } = record.state.clone() else { return None };
        Some(Self { journey: host.spool.journey(&record.envelope.id()), record, report })
    }

    pub fn open(&self, part: Part) -> Result<File> {
        self.journey.open_whole(&self.record, part)
    }

    /// Standard output, and standard error with DAGO's notes. How the agent cut them into pieces
    /// and mixed those is lost, since it could spell with that.
    pub fn output(&self) -> Result<[Vec<u8>; 2]> {
        let (mut log, mut stdout, mut stderr) =
            (Log::from(self.open(Part::Withheld)?, 0)?, Vec::new(), Vec::new());
        while let Some(Frame { kind, bytes }) = log.next_frame() {
            match kind {
                Stream::Stdout => stdout.extend(bytes),
                Stream::Stderr => stderr.extend(bytes),
                _ => stderr.extend([b"dago: ", &bytes[..], b"\n"].concat()),
            }
        }
        Ok([stdout, stderr])
    }

    /// The regular files in the agent's home at its end.
    pub fn files(&self) -> Result<Vec<Entry>> {
        let mut files = Vec::new();
        stored::entries(&self.open(Part::Departure)?, |entry, _| {
            files.extend(entry.size().map(|_| entry.clone()));
            Ok(())
        })?;
        Ok(files)
    }
}

pub fn decide(host: &Host, prefix: &str, decision: Decision) -> Result<()> {
    let id = Held::find(host, prefix)?.record.envelope.id();
    // Under the lock, so that two stewards can't both decide.
    let lock = removal::await_workers(host, &id)?;
    let held = Held::find(host, id.as_str())?;
    let (journey, hop, size) = (&held.journey, held.record.envelope.hop, held.journey.size());
    let (files, with_output, report, (kind, detail)) = match decision {
        Decision::Release { files, output, status } => {
            let blank = Report {
                reason: Reason::Exit,
                exit_status: 0,
                message: None,
                ..held.report.withheld("")
            };
            let report = if status { held.report.clone() } else { blank };
            let names: Vec<_> = files.iter().map(|file| file.to_string_lossy()).collect();
            let detail = json!({"files": names, "output": output, "status": status});
            (files, output, report, (Kind::Release, detail))
        }
        Decision::Reject { reason } => {
            let why = reason.as_ref().map(|reason| format!(": {reason:.1000}")).unwrap_or_default();
            let report =
                held.report.withheld(format!("the host's steward has released nothing{why}"));
            (Vec::new(), false, report, (Kind::Reject, json!({"why": reason})))
        }
    };
    held.open(Part::Output)?;
    let made = held.files()?;
    if let Some(absent) = files.iter().find(|file| made.iter().all(|entry| entry.path != **file)) {
        bail!("the agent left no file {}; `dago review {id}` lists its files", absent.display());
    }
    host.audit(&held.record.envelope, held.record.sender).require(kind, detail)?;

    let released = journey.open_to_write(hop, Part::Released)?;
    let arrival =
        held.record.envelope.command.is_empty().then(|| held.open(Part::Arrival)).transpose()?;
    // The steward has seen names and contents, and not the modes and times that the agent chose.
    let mtime = Timestamp::now().coarse();
    let choose = |entry: &Entry| {
        files.contains(&entry.path).then(|| Entry { mode: 0o644, mtime, ..entry.clone() })
    };
    conclusion::merge(arrival.as_ref(), Some(&held.open(Part::Departure)?), &choose, &released)?;
    if with_output {
        let to = journey.open_to_write(hop, Part::Output)?;
        let mut log = Log::for_appending(to)?;
        for (kind, bytes) in [Stream::Stdout, Stream::Stderr].into_iter().zip(held.output()?) {
            bytes.chunks(PIECE).try_for_each(|piece| log.append(kind, piece))?;
        }
    }
    let mut record = held.record.clone();
    journey.commit_parts(&mut record, &[Part::Released, Part::Output])?;
    trail::sign_end(host, &mut record, report, &released)?;
    record.state = State::Ended { kept: Part::Released, mail_due: None };
    journey.save(&record)?;
    journey.discard(hop, &[Part::Arrival, Part::Departure, Part::Withheld])?;
    host.spool.charge(
        &lock,
        &Sender::of(&record.envelope.owner),
        journey.size() as i64 - size as i64,
    )?;
    dispatch::resume_locked(host, &lock).map(drop)
}
