//! One host's output: printed as it comes or kept for the end, and stored in that host's folder.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use dago::cli::options::{Copying, Results};
use dago::cli::printer::Printer;
use dago_agent::Report;
use dago_client::fanout::HostObserver;
use dago_client::{Finished, Observer};
use dago_common::disk::{ignore_absence, names};
use dago_wire::frames::Kind;

use crate::send::Arguments;

/// How much of each stream is kept for `--json` and `--group`.
const MAX_KEPT: usize = 8 << 20;
const STREAMS: [&str; 3] = ["stdout", "stderr", "result"];
const EARLIER: &str = "earlier";

#[derive(Default, serde::Serialize)]
pub struct Answer {
    #[serde(serialize_with = "as_text")]
    pub stdout: Vec<u8>,
    #[serde(serialize_with = "as_text")]
    pub stderr: Vec<u8>,
    #[serde(serialize_with = "as_text")]
    pub result: Vec<u8>,
    pub truncated: bool,
}

fn as_text<S: serde::Serializer>(bytes: &[u8], output: S) -> Result<S::Ok, S::Error> {
    output.serialize_str(&String::from_utf8_lossy(bytes))
}

pub struct HostPrinter {
    printer: Printer,
    /// `None` if it is printed as it comes.
    answer: Option<Answer>,
    folder: Option<PathBuf>,
    overwrites: bool,
    copying: Copying,
    /// For each of [`STREAMS`].
    files: Vec<File>,
}

impl HostPrinter {
    pub fn new(name: &str, arguments: &Arguments) -> Self {
        let (work, is_kept) = (&arguments.work, arguments.json || arguments.group);
        Self {
            printer: Printer::among_many(name.into(), work.quiet, is_kept),
            answer: is_kept.then(Answer::default),
            folder: work.results.out.as_ref().map(|out| out.join(name)),
            overwrites: arguments.overwrite,
            copying: work.results.copying,
            files: Vec::new(),
        }
    }

    /// `stream` is a place in [`STREAMS`].
    fn keep(&mut self, stream: usize, bytes: &[u8]) -> io::Result<()> {
        if let Some(Answer { stdout, stderr, result, truncated }) = &mut self.answer {
            let kept = &mut *[stdout, stderr, result][stream];
            *truncated |= kept.len() + bytes.len() > MAX_KEPT;
            kept.extend(&bytes[..bytes.len().min(MAX_KEPT - kept.len())]);
        }
        self.files.get_mut(stream).map_or(Ok(()), |file| file.write_all(bytes))
    }
}

fn results_in(folder: &Path) -> Results {
    Results {
        out: Some(folder.join("files")),
        report: Some(folder.join("report.json")),
        ..Results::default()
    }
}

/// What an earlier run left must not mix with this one's. It moves to the next number in `earlier`,
/// unless it is only the report of a run that never was.
fn make_way(folder: &Path, overwrites: bool) -> io::Result<()> {
    let has_bytes = |name| folder.join(name).metadata().is_ok_and(|found| found.len() > 0);
    let report = fs::read(folder.join("report.json")).ok();
    let report = report.and_then(|bytes| serde_json::from_slice::<Report>(&bytes).ok());
    let has_run = report.is_some_and(|report| report.has_run());
    if overwrites
        || !(has_run || STREAMS.into_iter().any(has_bytes) || folder.join("files").exists())
    {
        fs::remove_dir_all(folder.join("files")).or_else(ignore_absence)?;
        return fs::remove_file(folder.join("report.json")).or_else(ignore_absence);
    }
    let last =
        names(&folder.join(EARLIER))?.iter().filter_map(|name| name.parse::<u32>().ok()).max();
    let kept = folder.join(EARLIER).join((u64::from(last.unwrap_or(0)) + 1).to_string());
    fs::create_dir_all(&kept)?;
    let mut all = STREAMS.into_iter().chain(["files", "report.json"]);
    all.try_for_each(|name| fs::rename(folder.join(name), kept.join(name)).or_else(ignore_absence))
}

impl Observer for HostPrinter {
    fn output(&mut self, kind: Kind, bytes: &[u8]) -> io::Result<()> {
        let stream = [Kind::Stdout, Kind::Stderr].iter().position(|one| *one == kind);
        stream.map(|stream| self.keep(stream, bytes)).transpose()?;
        self.printer.output(kind, bytes)
    }

    fn end_of_output(&mut self) -> io::Result<()> {
        self.printer.end_of_output()
    }

    fn note(&self, words: &str) {
        self.printer.note(words);
    }

    fn warn(&self, words: &str) {
        self.printer.warn(words);
    }

    fn check_open(&self) -> io::Result<()> {
        self.printer.check_open()
    }
}

impl HostObserver for HostPrinter {
    type Answer = Answer;

    fn begin(&mut self) -> Result<()> {
        let Some(folder) = &self.folder else { return Ok(()) };
        let create = || -> io::Result<Vec<File>> {
            fs::create_dir_all(folder).and_then(|()| make_way(folder, self.overwrites))?;
            STREAMS.iter().map(|name| File::create(folder.join(name))).collect()
        };
        self.files = create().with_context(|| format!("can't write in {}", folder.display()))?;
        Ok(())
    }

    fn deliver(&mut self, finished: &Finished, original: &File) -> Result<()> {
        dago_wire::stream::in_pieces(finished.result()?, |piece| {
            self.keep(2, piece).and_then(|()| self.printer.output(Kind::Stdout, piece))
        })?;
        self.printer.end_of_output()?;
        let Some(folder) = &self.folder else { return Ok(()) };
        let (results, mut report) =
            (Results { copying: self.copying, ..results_in(folder) }, finished.report.clone());
        let written = finished
            .run(Some(original))
            .map_or(Ok(()), |run| results.write_files(run, &mut report.warnings));
        report
            .warnings
            .iter()
            .for_each(|words| self.printer.note(&format!("{}: {words}", folder.display())));
        results.write_report(&report).and(written)
    }

    fn refused(&mut self, report: &Report) {
        // Unless way was made for it, the report there is an earlier run's.
        let folder = self.folder.as_ref().filter(|_| !self.files.is_empty());
        let _ = folder.map(|folder| results_in(folder).write_report(report));
    }

    fn finish(self) -> Answer {
        self.answer.unwrap_or_default()
    }
}
