//! Prints a journey's output as it comes, and then its result.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, IsTerminal, Read, Write};

use anyhow::{Context, Result};
use dago_agent::Report;
use dago_archive::returned::Returned;
use dago_client::verify::TrailCheck;
use dago_client::{Finished, Observer};
use dago_common::text::{printable, printable_line, say};
use dago_wire::frames::Kind;

use super::options::{Results, final_archive};

/// A longer line is broken, so that a label's turn always comes.
const LONGEST_LINE: usize = 64 << 10;

pub struct Printer {
    quiet: bool,
    /// Whether it says where the journey is.
    tells_place: bool,
    /// Whether each line gets its host's name, and is made safe for a terminal.
    labelled: bool,
    hidden: bool,
    /// A label that stays the same wherever the agent goes.
    fixed_label: Option<String>,
    host: String,
    /// The unfinished lines of standard output and standard error.
    partial: [Vec<u8>; 2],
}

impl Printer {
    /// Passes output on byte for byte, and says when the host changes.
    pub fn plain(quiet: bool) -> Self {
        let (host, partial) = Default::default();
        Self {
            quiet,
            tells_place: true,
            labelled: false,
            hidden: false,
            fixed_label: None,
            host,
            partial,
        }
    }

    /// For a command, which stays where it was sent. Only the host's notes, such as denials, are added.
    pub fn of_command(quiet: bool) -> Self {
        Self { tells_place: false, ..Self::plain(quiet) }
    }

    pub fn labelled() -> Self {
        Self { labelled: true, ..Self::plain(false) }
    }

    /// For one of many journeys that run side by side. A `hidden` one prints nothing.
    pub fn among_many(fixed_label: String, quiet: bool, hidden: bool) -> Self {
        Self { fixed_label: Some(fixed_label), hidden, quiet: quiet || hidden, ..Self::labelled() }
    }

    fn label(&self) -> &str {
        self.fixed_label.as_ref().unwrap_or(&self.host)
    }

    /// Writes the files and the report that were asked for, and prints the result. Returns the
    /// report, with what the files lack. That is also said, unless it is to be `quiet`.
    pub fn deliver(
        &self,
        finished: &Finished,
        results: &Results,
        original: Option<&File>,
        quiet: bool,
    ) -> Result<Report> {
        if let Some(TrailCheck::Unverified(why)) = finished.trail.as_ref().filter(|_| !quiet) {
            say(format_args!("{}: {why}", super::show::UNCHECKED));
        }
        let mut report = finished.report.clone();
        let written = results.show_files(finished.run(original), &mut report, quiet);
        let report = written.as_ref().err().into_iter().fold(report, Report::failed);
        let printed = written.and_then(|()| print_result(finished.result()?, self.labelled));
        // It comes last, since it may go to standard output too.
        results.write_report(&report).and(printed).map(|()| report)
    }

    fn write_lines(&mut self, stream: usize, length: usize) -> io::Result<()> {
        let bytes: Vec<u8> = self.partial[stream].drain(..length).collect();
        let label = printable(self.label());
        let text = String::from_utf8_lossy(&bytes);
        let lines: String =
            text.lines().map(|line| format!("{label} | {}\n", printable_line(line))).collect();
        if self.hidden { Ok(()) } else { write(stream, lines.as_bytes()) }
    }
}

impl Observer for Printer {
    fn output(&mut self, kind: Kind, bytes: &[u8]) -> io::Result<()> {
        match kind {
            Kind::Host => {
                self.end_of_output()?;
                self.host = String::from_utf8_lossy(bytes).chars().take(64).collect();
                if !self.labelled {
                    self.note(&format!("on {}", self.host));
                }
            }
            Kind::Note if self.quiet => {}
            Kind::Note => say(format_args!("{}: {}", self.label(), String::from_utf8_lossy(bytes))),
            _ => {
                let stream = usize::from(kind == Kind::Stderr);
                if !self.labelled {
                    return write(stream, bytes);
                }
                self.partial[stream].extend(bytes);
                let whole = match self.partial[stream].iter().rposition(|&byte| byte == b'\n') {
                    Some(end) => end + 1,
                    None if self.partial[stream].len() > LONGEST_LINE => self.partial[stream].len(),
                    None => 0,
                };
                self.write_lines(stream, whole)?;
            }
        }
        Ok(())
    }

    fn end_of_output(&mut self) -> io::Result<()> {
        (0..2).try_for_each(|stream| self.write_lines(stream, self.partial[stream].len()))
    }

    fn note(&self, words: &str) {
        if !self.quiet && self.tells_place {
            say(words);
        }
    }

    fn warn(&self, words: &str) {
        say(words);
    }

    fn check_open(&self) -> io::Result<()> {
        // sshd sends no signal when its client goes. Only the pipe shows it.
        match super::stdout::has_lost_its_reader()? {
            true => Err(ErrorKind::BrokenPipe.into()),
            false => Ok(()),
        }
    }
}

fn write(stream: usize, bytes: &[u8]) -> io::Result<()> {
    if stream == 0 { super::print(bytes) } else { io::stderr().write_all(bytes) }
}

/// Prints `agent.result`: byte for byte, unless it is to be `guarded` and goes to a terminal.
pub fn print_result(mut result: impl Read, guarded: bool) -> Result<()> {
    let mut stdout = io::stdout().lock();
    let written = if guarded && stdout.is_terminal() {
        let mut lines = BufReader::new(result).split(b'\n');
        lines.try_for_each(|line| {
            writeln!(stdout, "{}", printable_line(&String::from_utf8_lossy(&line?)))
        })
    } else {
        io::copy(&mut result, &mut stdout).map(drop)
    };
    match written.and_then(|()| stdout.flush()) {
        // Whoever reads has seen enough.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}

/// The whole home as a tar. What that lacks is said.
pub fn whole_archive(finished: &Finished) -> Result<File> {
    let (run, mut warnings) = (finished.run(None).context("no archive came")?, Vec::new());
    let archive = final_archive(&Returned::of(run)?, &mut warnings);
    warnings.iter().for_each(say);
    archive
}

pub fn print_archive(finished: &Finished) -> Result<()> {
    super::stdout::write_archive(&whole_archive(finished)?)
}
