//! Shows a journey's output as it comes.

use std::io::{self, BufRead, BufReader, ErrorKind, IsTerminal, Read, Write};

use anyhow::Result;
use dago_common::text::{printable, say};
use dago_wire::frames::Kind;

/// A longer line is broken, so that a label's turn always comes.
const LONGEST_LINE: usize = 64 << 10;

pub struct Screen {
    quiet: bool,
    /// Whether each line gets its host's name, and is made safe for a terminal.
    labelled: bool,
    hidden: bool,
    /// A label that stays the same wherever the agent goes.
    origin: Option<String>,
    host: String,
    /// The unfinished lines of standard output and standard error.
    partial: [Vec<u8>; 2],
    /// Gets all output as it is, too.
    pub copy: Option<[std::fs::File; 2]>,
}

impl Screen {
    /// Passes output on byte for byte, and says when the host changes.
    pub fn plain(quiet: bool) -> Self {
        let (host, partial) = Default::default();
        Self { quiet, labelled: false, hidden: false, origin: None, host, partial, copy: None }
    }

    pub fn labelled() -> Self {
        Self { labelled: true, ..Self::plain(false) }
    }

    /// For one of many journeys that run side by side.
    pub fn among_many(origin: String, hidden: bool) -> Self {
        Self { origin: Some(origin), hidden, quiet: hidden, ..Self::labelled() }
    }

    fn label(&self) -> &str {
        self.origin.as_ref().unwrap_or(&self.host)
    }

    pub fn is_labelled(&self) -> bool {
        self.labelled
    }

    pub fn note(&self, words: impl std::fmt::Display) {
        if !self.quiet {
            say(words);
        }
    }

    pub fn show(&mut self, kind: Kind, bytes: &[u8]) -> io::Result<()> {
        match kind {
            Kind::Host => {
                self.finish_lines()?;
                self.host = String::from_utf8_lossy(bytes).chars().take(64).collect();
                if !self.labelled {
                    self.note(format_args!("on {}", self.host));
                }
            }
            Kind::Note => {
                self.note(format_args!("{}: {}", self.label(), String::from_utf8_lossy(bytes)))
            }
            _ => {
                let stream = usize::from(kind == Kind::Stderr);
                self.copy.iter().try_for_each(|files| (&files[stream]).write_all(bytes))?;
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

    pub fn finish_lines(&mut self) -> io::Result<()> {
        (0..2).try_for_each(|stream| self.write_lines(stream, self.partial[stream].len()))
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

fn printable_line(line: &str) -> String {
    line.split('\t').map(printable).collect::<Vec<_>>().join("\t")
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
