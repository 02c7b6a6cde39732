//! What `dago send --each` prints, and keeps in the folder of `--out`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use dago::cli::options::{Copying, Results};
use dago::cli::printer::Printer;
use dago::cli::table::{brief, row, table};
use dago::cli::{json, print};
use dago_agent::{Id, Report};
use dago_client::fanout::{FanOut, HostObserver};
use dago_client::{Finished, Observer, Packed};
use dago_common::text::say;
use dago_sys::signals;
use dago_transport::Destination;
use dago_wire::frames::Kind;

use crate::send::Arguments;

pub fn send(packed: &Packed, hosts: &[Destination], arguments: &Arguments) -> Result<u8> {
    let fan_out =
        FanOut { jobs: arguments.jobs.into(), detach: arguments.detach, remove: arguments.rm };
    let lines = fan_out.send(packed, hosts, |host| HostPrinter {
        printer: Printer::among_many(host.to_string(), arguments.work.quiet, arguments.json),
        folder: arguments.work.results.out.as_ref().map(|out| out.join(host.to_string())),
        copying: arguments.work.results.copying,
        files: None,
    });
    let failed: Vec<_> = lines.iter().filter(|line| !line.ok).collect();
    let rows = lines.iter().map(|line| {
        let (id, time) = (
            line.id.as_ref().map_or("-", Id::as_str),
            brief(Duration::from_secs_f64(line.seconds)),
        );
        row([&line.host, &line.outcome, &time, &id, &line.detail.as_deref().unwrap_or_default()])
    });
    let heading = row([&"HOST", &"OUTCOME", &"TIME", &"ID", &"DETAIL"]);
    print(if arguments.json {
        json(&lines)?
    } else {
        table(std::iter::once(heading).chain(rows))
    })?;

    let mut advice = String::new();
    if let Some(folder) = &arguments.work.results.out {
        let list = folder.join("failed.txt");
        let again = lines.iter().filter(|line| line.may_be_sent_again());
        fs::write(&list, again.map(|line| format!("{}\n", line.host)).collect::<String>())?;
        let unfinished = lines.iter().filter(|line| line.is_unfinished()).flat_map(|line| &line.id);
        fs::write(
            folder.join("unfinished.txt"),
            unfinished.map(|id| format!("{id}\n")).collect::<String>(),
        )?;
        advice =
            format!("; --each {} tries again those that have no journey going on", list.display());
    }
    if let Some(signal) = signals::interrupt() {
        if !arguments.bootstrap {
            say(
                "the journeys that have an ID go on; `dago wait ID` comes back to one, and `dago kill ID` ends it",
            );
        }
        return Ok(128 + signal as u8);
    }
    if !failed.is_empty() {
        say(format_args!("{} of {} hosts failed{advice}", failed.len(), hosts.len()));
    }
    Ok(u8::from(!failed.is_empty()))
}

/// Prints one host's output, and keeps it in that host's folder.
struct HostPrinter {
    printer: Printer,
    folder: Option<PathBuf>,
    copying: Copying,
    /// For standard output, standard error and the result.
    files: Option<[File; 3]>,
}

fn results_in(folder: &Path) -> Results {
    Results {
        out: Some(folder.join("files")),
        report: Some(folder.join("report.json")),
        ..Results::default()
    }
}

impl Observer for HostPrinter {
    fn output(&mut self, kind: Kind, bytes: &[u8]) -> io::Result<()> {
        match (kind, &mut self.files) {
            (Kind::Stdout, Some([file, _, _])) | (Kind::Stderr, Some([_, file, _])) => {
                file.write_all(bytes)?
            }
            _ => {}
        }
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
    fn begin(&mut self) -> Result<()> {
        let Some(folder) = &self.folder else { return Ok(()) };
        // What an earlier try left must not mix with this one's.
        let _ =
            (fs::remove_dir_all(folder.join("files")), fs::remove_file(folder.join("report.json")));
        fs::create_dir_all(folder)?;
        let create = |name| File::create(folder.join(name));
        self.files = Some([create("stdout")?, create("stderr")?, create("result")?]);
        Ok(())
    }

    fn deliver(&mut self, finished: &Finished, original: &File) -> Result<()> {
        if let (Some(folder), Some(run), Some([_, _, result])) =
            (&self.folder, finished.run(Some(original)), &mut self.files)
        {
            let results = Results { copying: self.copying, ..results_in(folder) };
            let mut report = finished.report.clone();
            let written = results.write_files(run, &mut report.warnings);
            let say = |words| self.printer.note(&format!("{}: {words}", folder.display()));
            report.warnings.iter().for_each(say);
            io::copy(&mut finished.result()?, result)?;
            results.write_report(&report).and(written)?;
        }
        dago_wire::stream::in_pieces(finished.result()?, |piece| {
            self.printer.output(Kind::Stdout, piece)
        })?;
        Ok(self.printer.end_of_output()?)
    }

    fn refused(&mut self, report: &Report) {
        let _ = self.folder.as_ref().map(|folder| results_in(folder).write_report(report));
    }
}
