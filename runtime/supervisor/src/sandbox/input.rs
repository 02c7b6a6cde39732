//! A command's standard input. The client may send only what it has been granted, so a command that
//! does not read holds up no other command of the connection.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{ErrorKind, IoSlice, Write};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use dago_wire::sandbox::FIRST_WINDOW;

/// The window of a command that reads much, so that a distant client need not wait for each grant.
const WIDE_WINDOW: usize = 2 << 20;
/// How many commands of a sandbox may have that one.
pub const WIDE_WINDOWS: usize = 8;
/// Typed twice, it ends the input of a terminal even in the middle of a line.
const END_OF_FILE: u8 = 4;
/// It is lost if a program changes the terminal's mode before it reads, so it is typed again and again.
const RETYPE: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Input {
    /// `None` until the command has started, and once it is closed.
    file: Option<File>,
    is_terminal: bool,
    waiting: VecDeque<u8>,
    /// What the client has sent and has not been granted again.
    owed: usize,
    /// How much of that the command has taken.
    taken: usize,
    pub is_wide: bool,
    is_inside_line: bool,
    has_ended: bool,
    typed_end: Option<Instant>,
}

impl Input {
    /// Without `is_wanted`, a pipe is closed at once, and a terminal is left be.
    pub fn connect(&mut self, file: File, is_terminal: bool, is_wanted: bool) {
        (self.file, self.is_terminal) = (is_wanted.then_some(file), is_terminal);
        if self.has_ended {
            self.type_end();
        }
        self.flush();
    }

    pub fn disconnect(&mut self) {
        self.file = None;
    }

    fn window(&self) -> usize {
        if self.is_wide { WIDE_WINDOW } else { FIRST_WINDOW }
    }

    pub fn take(&mut self, bytes: &[u8]) -> Result<()> {
        self.owed += bytes.len();
        ensure!(self.owed <= self.window() && !self.has_ended, "input came that was not granted");
        self.is_inside_line = bytes.last().map_or(self.is_inside_line, |last| *last != b'\n');
        let written = if self.waiting.is_empty() { self.write(bytes, &[]) } else { Some(0) };
        let written = self.count(written);
        self.waiting.extend(&bytes[written..]);
        Ok(())
    }

    pub fn end(&mut self) {
        if !std::mem::replace(&mut self.has_ended, true) {
            self.type_end();
            self.flush();
        }
    }

    fn type_end(&mut self) {
        if self.is_terminal {
            self.typed_end = Some(Instant::now());
            self.waiting
                .extend(std::iter::repeat_n(END_OF_FILE, 1 + usize::from(self.is_inside_line)));
        }
    }

    pub fn retypes_in(&self) -> Option<Duration> {
        let typed = self.typed_end.filter(|_| self.file.is_some() && self.waiting.is_empty())?;
        Some(RETYPE.saturating_sub(typed.elapsed()))
    }

    pub fn retype_end(&mut self) {
        if self.retypes_in().is_some_and(|time| time.is_zero()) {
            self.type_end();
        }
    }

    /// The file, if there is something to write to it.
    pub fn wants_room(&self) -> Option<&File> {
        self.file.as_ref().filter(|_| !self.waiting.is_empty())
    }

    pub fn flush(&mut self) {
        if !self.waiting.is_empty() {
            let (first, second) = self.waiting.as_slices();
            let written = self.write(first, second);
            let written = self.count(written);
            self.waiting.drain(..written);
        }
        if self.has_ended && self.waiting.is_empty() && !self.is_terminal {
            self.file = None;
        }
    }

    /// `None` means that the command has closed its end.
    fn write(&self, first: &[u8], second: &[u8]) -> Option<usize> {
        let Some(mut file) = self.file.as_ref() else { return Some(0) };
        match file.write_vectored(&[IoSlice::new(first), IoSlice::new(second)]) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Some(0),
            written => written.ok(),
        }
    }

    fn count(&mut self, written: Option<usize>) -> usize {
        if written.is_none() {
            self.file = None;
        }
        self.taken += written.unwrap_or(0);
        written.unwrap_or(0)
    }

    /// How much more the client may send, once that is worth a frame.
    pub fn grant(&mut self, may_widen: bool) -> Option<u32> {
        if self.taken < self.window() / 4 || self.has_ended {
            return None;
        }
        let (before, taken) = (self.window(), std::mem::take(&mut self.taken));
        self.owed -= taken;
        if may_widen && !self.is_wide {
            self.is_wide = true;
            self.file.iter().for_each(super::widen_pipe);
        }
        Some((taken + self.window() - before) as u32)
    }
}
