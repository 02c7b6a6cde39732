//! The program's standard streams. Nothing here blocks while the program runs, so a reader that
//! stalls slows the program and not the supervisor.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Read, Write};
use std::os::fd::BorrowedFd;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags};
use rustix::fs::FileType;
use rustix::io::Errno;
use rustix::stdio;

use crate::agent::output::{Frame, Kind, Log, MAX_LOG};
use crate::jail::Pipes;
use crate::units::Size;
use crate::{text, wait};

const PIECE: usize = 64 << 10;
/// More than a pipe can hold.
const DRAINED: usize = 4 << 20;
/// An agent can cause notes, so they are bounded too.
const MAX_NOTES: u32 = 100;

/// Where output goes.
pub enum Output {
    /// To our own standard streams.
    Direct {
        quiet: bool,
    },
    Log(Log),
}

impl Output {
    pub(super) fn is_one_file(&self) -> bool {
        let identity = |file| rustix::fs::fstat(file).map(|found| (found.st_dev, found.st_ino));
        matches!(self, Self::Direct { .. })
            && identity(stdio::stdout()) == identity(stdio::stderr())
    }
}

pub(super) struct Streams {
    output: Output,
    input: Option<Input>,
    /// Standard output and standard error, each until it is closed.
    pipes: [(Kind, Option<File>); 2],
    /// Read, but not yet taken. We read on only when it is empty.
    pending: VecDeque<Frame>,
    /// Read, but not yet let through. `None` if no mechanism watches the output.
    unjudged: Option<VecDeque<Frame>>,
    has_withheld: bool,
    /// How much the program has written.
    pub bytes: u64,
    /// What the limit has left.
    room: u64,
    over_limit: bool,
    notes: u32,
}

struct Input {
    pipe: File,
    pending: Vec<u8>,
}

impl Streams {
    /// Only a command that runs in front of its caller gets our standard input.
    pub fn new(pipes: Pipes, output: Output, limit: Option<Size>, is_command: bool) -> Self {
        let passes_input = is_command && matches!(output, Output::Direct { .. });
        Self {
            output,
            input: passes_input.then(|| Input { pipe: pipes.stdin, pending: Vec::new() }),
            pipes: [(Kind::Stdout, Some(pipes.stdout)), (Kind::Stderr, Some(pipes.stderr))],
            pending: VecDeque::new(),
            unjudged: None,
            has_withheld: false,
            bytes: 0,
            room: limit.map_or(u64::MAX, |limit| limit.0),
            over_limit: false,
            notes: 0,
        }
    }

    pub fn interests(&self) -> Vec<PollFd<'_>> {
        let mut interests = Vec::new();
        match (self.pending.front(), &self.output) {
            (None, _) => {
                let open = self.pipes.iter().filter_map(|(_, pipe)| pipe.as_ref());
                interests.extend(open.map(|pipe| PollFd::new(pipe, PollFlags::IN)));
            }
            (Some(frame), Output::Direct { .. }) => {
                interests.push(PollFd::from_borrowed_fd(own_stream(frame.kind), PollFlags::OUT));
            }
            // The disk is full. The next turn tries again.
            (Some(_), Output::Log(_)) => {}
        }
        interests.extend(self.input.as_ref().and_then(Input::interest));
        interests
    }

    pub fn advance(&mut self) -> Result<()> {
        if self.input.as_mut().is_some_and(|input| !input.advance()) {
            self.input = None;
        }
        if self.pending.is_empty() {
            self.read(PIECE)?;
        }
        self.write()
    }

    /// Takes all that the program has written. It must not be running.
    pub fn drain(&mut self) -> Result<()> {
        self.read(DRAINED)?;
        self.write()
    }

    pub fn require_stored(&self) -> Result<()> {
        let is_stored = self.pending.is_empty() || matches!(self.output, Output::Direct { .. });
        ensure!(is_stored, "the host's disk is full");
        Ok(())
    }

    pub fn is_over_limit(&self) -> bool {
        self.over_limit
    }

    /// From now on, each frame waits for [`Self::pass`].
    pub fn gate(&mut self) {
        self.unjudged = Some(VecDeque::new());
    }

    pub fn take_unjudged(&mut self) -> Option<Frame> {
        self.unjudged.as_mut()?.pop_front()
    }

    pub fn pass(&mut self, frame: Frame) {
        let frame = match (frame.kind, &self.output) {
            (Kind::Note, Output::Direct { quiet: true }) => return,
            (Kind::Note, Output::Direct { .. }) => {
                Frame { kind: Kind::Stderr, bytes: [b"dago: ", &frame.bytes[..], b"\n"].concat() }
            }
            _ => frame,
        };
        self.pending.push_back(frame);
        // Now, since the output may be about to travel. The next turn meets any error again.
        let _ = self.write();
    }

    /// Says once that output is missing.
    pub fn withhold(&mut self, why: &anyhow::Error) {
        if !std::mem::replace(&mut self.has_withheld, true) {
            self.pass(Frame {
                kind: Kind::Note,
                bytes: format!("output is withheld: {why}").into(),
            });
        }
    }

    pub fn note(&mut self, words: &str) {
        self.notes += 1;
        let frame = Frame { kind: Kind::Note, bytes: text::printable(words).into() };
        match &mut self.unjudged {
            _ if self.notes > MAX_NOTES => {}
            Some(unjudged) => unjudged.push_back(frame),
            None => self.pass(frame),
        }
    }

    /// Waits until all output is taken, be it by a slow reader or a full disk. Ctrl-C ends the wait.
    pub fn flush(mut self) {
        (self.input, self.pipes) = (None, [(Kind::Stdout, None), (Kind::Stderr, None)]);
        while self.write().is_ok() && !self.pending.is_empty() && wait::until_interrupted().is_ok()
        {
            let _ = wait::poll(&mut self.interests(), Duration::from_millis(200));
        }
    }

    fn read(&mut self, most: usize) -> io::Result<()> {
        for (kind, slot) in &mut self.pipes {
            let Some(pipe) = slot else { continue };
            let mut bytes = Vec::new();
            match pipe.take(most as u64).read_to_end(&mut bytes) {
                Ok(0) => *slot = None,
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
                _ => {}
            }
            if let Output::Log(log) = &self.output {
                self.room =
                    self.room.min(MAX_LOG.saturating_sub(log.position() + 2 * DRAINED as u64));
            }
            self.over_limit |= bytes.len() as u64 > self.room;
            bytes.truncate(self.room.try_into().unwrap_or(usize::MAX));
            self.room -= bytes.len() as u64;
            self.bytes += bytes.len() as u64;
            if !bytes.is_empty() {
                self.unjudged
                    .as_mut()
                    .unwrap_or(&mut self.pending)
                    .push_back(Frame { kind: *kind, bytes });
            }
        }
        Ok(())
    }

    fn write(&mut self) -> Result<()> {
        while let Some(frame) = self.pending.front_mut() {
            let written = match &mut self.output {
                Output::Log(log) => log.append(frame.kind, &frame.bytes),
                Output::Direct { .. } => write_some(own_stream(frame.kind), &mut frame.bytes),
            };
            match written.as_ref().map_err(io::Error::kind) {
                Ok(()) => {}
                Err(ErrorKind::WouldBlock) => break,
                Err(ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
                    if matches!(self.output, Output::Log(_)) =>
                {
                    break;
                }
                // The program gets its SIGPIPE, as it would without us.
                Err(ErrorKind::BrokenPipe) => {
                    self.pipes[usize::from(frame.kind != Kind::Stdout)].1 = None
                }
                Err(_) => return written.context("can't write the output"),
            }
            self.pending.pop_front();
        }
        Ok(())
    }
}

impl Input {
    fn interest(&self) -> Option<PollFd<'_>> {
        match self.pending.is_empty() {
            true => may_read().then(|| PollFd::from_borrowed_fd(stdio::stdin(), PollFlags::IN)),
            false => Some(PollFd::new(&self.pipe, PollFlags::OUT)),
        }
    }

    /// Returns whether more may come.
    fn advance(&mut self) -> bool {
        if self.pending.is_empty() && may_read() && is_ready(stdio::stdin(), PollFlags::IN) {
            self.pending.reserve(PIECE);
            match rustix::io::read(
                stdio::stdin(),
                rustix::buffer::spare_capacity(&mut self.pending),
            ) {
                Ok(1..) | Err(Errno::AGAIN | Errno::INTR) => {}
                Ok(0) | Err(_) => return false,
            }
        }
        match self.pipe.write(&self.pending) {
            Ok(count) => drop(self.pending.drain(..count)),
            Err(error) => return error.kind() == ErrorKind::WouldBlock,
        }
        true
    }
}

/// Reading a terminal from the background would stop the supervisor.
fn may_read() -> bool {
    !io::stdin().is_terminal()
        || rustix::termios::tcgetpgrp(stdio::stdin())
            .map_or(true, |group| group == rustix::process::getpgrp())
}

fn own_stream(kind: Kind) -> BorrowedFd<'static> {
    if kind == Kind::Stdout { stdio::stdout() } else { stdio::stderr() }
}

fn is_ready(stream: BorrowedFd, flags: PollFlags) -> bool {
    wait::ready(stream, flags, Duration::ZERO).unwrap_or(true)
}

/// Removes from `bytes` what `stream` takes at once. Others share the stream, so it can't be made
/// non-blocking; but one that polls as writable takes `PIPE_BUF` bytes.
fn write_some(stream: BorrowedFd, bytes: &mut Vec<u8>) -> io::Result<()> {
    let is_file = FileType::from_raw_mode(rustix::fs::fstat(stream)?.st_mode).is_file();
    let piece = if is_file { bytes.len() } else { libc::PIPE_BUF };
    let mut sent = 0;
    let outcome = loop {
        if sent == bytes.len() {
            break Ok(());
        }
        if !is_ready(stream, PollFlags::OUT) {
            break Err(ErrorKind::WouldBlock.into());
        }
        match rustix::io::write(stream, &bytes[sent..bytes.len().min(sent + piece)]) {
            Ok(count) => sent += count,
            Err(errno) => break Err(errno.into()),
        }
    };
    bytes.drain(..sent);
    outcome
}
