//! Review before release. What a held visit made lies in parts of the spool that no sender's
//! request reads. A decision copies what may leave, and only then ends the journey.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use dago_agent::{Reason, Report, sealed};
use dago_archive::stored::{self, Index};
use dago_archive::{Entry, Kind as EntryKind, Writer};
use dago_common::disk::temporary_beside;
use dago_common::units::{Size, Time};
use dago_wire::archive::Timestamp;
use dago_wire::frames::{Frame, Kind as Stream, Log};
use serde_json::json;

use super::{Caller, conclusion, dispatch, removal, trail};
use crate::Host;
use crate::audit::Kind;
use crate::evidence::contents::{self, Digest};
use crate::evidence::{Decided, Evidence};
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

    /// What the host keeps of it for good.
    pub fn evidence(&self, host: &Host) -> Result<Evidence> {
        Evidence::keep(host, &self.record)
    }

    fn require_files(&self, wanted: &BTreeSet<PathBuf>) -> Result<()> {
        let archive = self.open(Part::Departure)?;
        let (made, id) = (Index::of(&archive)?, self.record.envelope.id());
        match wanted.iter().find(|file| made.entry(file).and_then(Entry::size).is_none()) {
            Some(folder) if made.entry(folder).is_some_and(|one| one.kind == EntryKind::Folder) => {
                bail!(
                    "{} is a folder; name each file that is to leave, from `dago review {id}`",
                    folder.display()
                )
            }
            Some(absent) => bail!(
                "the agent left no file {}, or only as a link; `dago review {id}` lists its files",
                absent.display()
            ),
            None => Ok(()),
        }
    }

    /// Copies `clear`, with the parts sealed that the agent has marked for that.
    fn seal(&self, mut clear: impl Read, mut output: impl Write) -> Result<()> {
        match &self.record.envelope.header {
            Some(header) => sealed::seal_marked(
                &sealed::recipient(&header.recipient)?,
                BufReader::new(clear),
                output,
            ),
            None => Ok(io::copy(&mut clear, &mut output).map(drop)?),
        }
    }

    /// Writes what the sender gets: what it sent, with the `clear` files and `streams`.
    fn hand_out(&self, clear: &File, streams: &[Vec<u8>; 2]) -> Result<File> {
        let (hop, sealed) = (self.record.envelope.hop, temporary_beside(clear)?);
        let mut writer = Writer::new(&sealed, Size::ANY)?;
        stored::entries(clear, |entry, body| {
            if entry.size().is_none() {
                return Ok(());
            }
            let mut file = temporary_beside(clear)?;
            self.seal(body, BufWriter::new(&file))?;
            let kind = EntryKind::File { size: file.stream_position()? };
            file.rewind()?;
            writer.add(&Entry { kind, ..entry.clone() }, file)
        })?;
        writer.finish()?;
        let arrival = self
            .record
            .envelope
            .command
            .is_empty()
            .then(|| self.open(Part::Arrival))
            .transpose()?;
        let released = self.journey.open_to_write(hop, Part::Released)?;
        conclusion::merge(
            arrival.as_ref(),
            Some(&sealed),
            &|entry| entry.size().map(|_| entry.clone()),
            &released,
        )?;
        let mut log = Log::for_appending(self.journey.open_to_write(hop, Part::Output)?, 0)?;
        for (kind, clear) in [Stream::Stdout, Stream::Stderr].into_iter().zip(streams) {
            let mut bytes = Vec::new();
            self.seal(clear.as_slice(), &mut bytes)?;
            bytes.chunks(PIECE).try_for_each(|piece| log.append(kind, piece))?;
        }
        Ok(released)
    }
}

pub fn decide(host: &Host, prefix: &str, decision: Decision) -> Result<()> {
    let id = Held::find(host, prefix)?.record.envelope.id();
    // Under the lock, so that two stewards can't both decide.
    let lock = removal::await_workers(host, &id)?;
    let held = Held::find(host, id.as_str())?;
    let (journey, hop, size) = (&held.journey, held.record.envelope.hop, held.journey.size());
    let is_release = matches!(decision, Decision::Release { .. });
    let (files, output, status, reason) = match decision {
        Decision::Release { files, output, status } => {
            (BTreeSet::from_iter(files), output, status, None)
        }
        Decision::Reject { reason } => (BTreeSet::new(), false, false, reason),
    };
    held.open(Part::Output)?;
    held.require_files(&files)?;

    // The evidence and the log come first: nothing leaves that they don't have.
    let (mut evidence, streams) =
        (held.evidence(host)?, if output { held.output()? } else { Default::default() });
    // The steward has seen names and contents, and not the modes and times that the agent chose.
    let mtime = Timestamp::now().coarse();
    let choose = |entry: &Entry| {
        files.contains(&entry.path).then(|| Entry { mode: 0o644, mtime, ..entry.clone() })
    };
    let clear = evidence.keep_released(&streams, |archive| {
        conclusion::merge(None, Some(&held.open(Part::Departure)?), &choose, archive)
    })?;
    let (steward, code) = (steward(), &evidence.facts.code);
    let (kind, detail) = if is_release {
        let digests = contents::changes(None, &clear)?;
        let names = Vec::from_iter(digests.iter().map(|file| &file.path));
        let digests = Vec::from_iter(digests.iter().map(|file| &file.digest));
        let [stdout, stderr] =
            streams.each_ref().map(|bytes| Digest::of(&bytes[..]).ok().filter(|_| output));
        let detail = json!({
            "files": names, "digests": digests, "output": output, "stdout": stdout, "stderr": stderr,
            "status": status, "code": code, "steward": steward,
        });
        (Kind::Release, detail)
    } else {
        (Kind::Reject, json!({"why": reason, "code": code, "steward": steward}))
    };
    host.audit(&held.record.envelope, held.record.sender).require(kind, detail)?;
    let decided = Decided {
        at: Time::now(),
        steward,
        is_release,
        reason,
        status,
        report: held.report.clone(),
    };
    let report = report_for_sender(&decided);
    evidence.note(decided)?;

    let (released, mut record) = (held.hand_out(&clear, &streams)?, held.record.clone());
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

fn report_for_sender(Decided { is_release, reason, status, report, .. }: &Decided) -> Report {
    match (is_release, status) {
        (true, true) => report.clone(),
        (true, false) => Report {
            reason: Reason::Exit,
            exit_status: 0,
            status_withheld: true,
            ..report.withheld("the host's steward has withheld how it ended, so it may have failed")
        },
        (false, _) => {
            let why = reason.as_ref().map(|reason| format!(": {reason:.1000}")).unwrap_or_default();
            report.withheld(format!("the host's steward has released nothing{why}"))
        }
    }
}

fn steward() -> String {
    let own = || dago_common::lookup::account().map(|user| user.name.clone());
    std::env::var("SUDO_USER").ok().or_else(own).unwrap_or_default()
}
