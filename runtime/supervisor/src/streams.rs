//! The program's standard streams. Nothing here blocks while the jail stands, so a reader that
//! stalls slows the program and not the supervisor.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use dago_common::units::Size;
use dago_common::{text, wait};
use dago_jail::Pipes;
use dago_wire::frames::{Frame, Kind, Log, MAX_LOG};
use rustix::event::{PollFd, PollFlags};
use rustix::fs::FileType;
use rustix::stdio;

use crate::input::Input;

const PIECE: usize = 64 << 10;
/// More than a pipe can hold.
const DRAINED: usize = 4 << 20;
/// An agent can cause notes, so they are bounded too.
const MAX_NOTES: u32 = 100;
/// Frames that may wait for a verdict.
const MAX_UNJUDGED: usize = 256;
/// A program closes its output at its end too, and our own end must then show only when we are done.
const CLOSE_DELAY: Duration = Duration::from_millis(50);

/// Where output goes.
pub enum Output {
    /// To our own standard streams.
    Direct {
        quiet: bool,
    },
    Log(Log),
}

impl Output {
    /// Whether standard output and standard error end up in the same place.
    pub fn is_one_file(&self) -> bool {
        let identity = |file| rustix::fs::fstat(file).map(|found| (found.st_dev, found.st_ino));
        matches!(self, Self::Direct { .. })
            && identity(stdio::stdout()) == identity(stdio::stderr())
    }
}

pub struct Streams {
    output: Output,
    input: Option<Input>,
    /// Standard output and standard error, each until it is closed.
    pipes: [(Kind, Option<File>); 2],
    /// Whether our own streams are the program's alone, and so end when its do.
    is_transparent: bool,
    /// When our standard output is to be closed.
    closes_at: Option<Instant>,
    /// Read, but not yet taken. We read on only when it is empty.
    pending: VecDeque<Frame>,
    /// Whether each frame waits for [`Self::judge`].
    is_judged: bool,
    unjudged: VecDeque<Frame>,
    /// How many of those the judge knows of.
    announced: usize,
    has_withheld: bool,
    /// How much the program has written.
    pub(crate) bytes: u64,
    /// What the limit has left.
    room: u64,
    over_limit: bool,
    notes: u32,
}

impl Streams {
    pub(crate) fn new(output: Output, limit: Option<Size>, is_judged: bool) -> Self {
        Self {
            output,
            input: None,
            pipes: [(Kind::Stdout, None), (Kind::Stderr, None)],
            is_transparent: false,
            closes_at: None,
            pending: VecDeque::new(),
            is_judged,
            unjudged: VecDeque::new(),
            announced: 0,
            has_withheld: false,
            bytes: 0,
            room: limit.map_or(u64::MAX, |limit| limit.0),
            over_limit: false,
            notes: 0,
        }
    }

    /// Only a command that runs in front of its caller gets our standard input.
    pub(crate) fn connect(&mut self, pipes: Pipes, is_command: bool) {
        self.is_transparent = is_command && matches!(self.output, Output::Direct { .. });
        self.input = self.is_transparent.then(|| Input::new(pipes.stdin));
        (self.pipes[0].1, self.pipes[1].1) = (Some(pipes.stdout), Some(pipes.stderr));
    }

    /// Unless the jail `moves`, nothing is taken from it or given to it.
    pub(crate) fn interests(&self, moves: bool) -> Vec<PollFd<'_>> {
        let mut interests = Vec::new();
        match (self.pending.front(), &self.output) {
            (None, _) if moves && self.unjudged.is_empty() => {
                let open = self.pipes.iter().filter_map(|(_, pipe)| pipe.as_ref());
                interests.extend(open.map(|pipe| PollFd::new(pipe, PollFlags::IN)));
            }
            (Some(frame), Output::Direct { .. }) => {
                interests.push(PollFd::from_borrowed_fd(own_stream(frame.kind), PollFlags::OUT));
            }
            // A verdict is due, or the disk is full and the next turn tries again.
            _ => {}
        }
        interests.extend(self.input.as_ref().filter(|_| moves).and_then(Input::interest));
        interests
    }

    /// How soon [`Self::advance`] has something to do that no descriptor shows.
    pub(crate) fn timeout(&self) -> Option<Duration> {
        let closing = self.closes_at.filter(|_| self.is_settled());
        let closing = closing.map(|at| at.saturating_duration_since(Instant::now()));
        closing.into_iter().chain(self.input.as_ref().and_then(Input::timeout)).min()
    }

    fn is_settled(&self) -> bool {
        self.pending.is_empty() && self.unjudged.is_empty()
    }

    /// With `before_event`, output is read even while a verdict is due, so that it is judged first.
    pub(crate) fn advance(&mut self, moves: bool, before_event: bool) -> Result<()> {
        if self.input.take_if(|input| moves && !input.advance()).is_some() {
            // Whoever writes to it gets SIGPIPE if the program has closed it.
            stdio::dup2_stdin(File::open("/dev/null")?)?;
        }
        let has_room = self.unjudged.len() < if before_event { MAX_UNJUDGED } else { 1 };
        if moves && self.pending.is_empty() && has_room {
            let was_open = self.pipes[0].1.is_some();
            self.read(PIECE)?;
            if was_open && self.pipes[0].1.is_none() && self.is_transparent && !self.is_judged {
                self.closes_at = Some(Instant::now() + CLOSE_DELAY);
            }
        }
        self.write()?;
        if self.is_settled() && self.closes_at.take_if(|at| *at <= Instant::now()).is_some() {
            stdio::dup2_stdout(File::create("/dev/null")?)?;
        }
        Ok(())
    }

    /// Takes all that the program has written. It must not be running.
    pub(crate) fn drain(&mut self) -> Result<()> {
        (self.input, self.closes_at) = (None, None);
        self.read(DRAINED)?;
        self.write()
    }

    pub(crate) fn require_stored(&self) -> Result<()> {
        let is_stored = self.pending.is_empty() || matches!(self.output, Output::Direct { .. });
        ensure!(is_stored, io::Error::new(ErrorKind::StorageFull, "the host's disk is full"));
        Ok(())
    }

    pub(crate) fn is_over_limit(&self) -> bool {
        self.over_limit
    }

    /// The kinds of the frames that have begun to wait for a verdict.
    pub(crate) fn take_unannounced(&mut self) -> impl Iterator<Item = Kind> {
        let known = std::mem::replace(&mut self.announced, self.unjudged.len());
        self.unjudged.range(known..).map(|frame| frame.kind)
    }

    /// Passes the oldest frame that waits, or says once why output is missing.
    pub(crate) fn judge(&mut self, verdict: Result<(), String>) {
        let Some(frame) = self.unjudged.pop_front() else { return };
        self.announced -= 1;
        match verdict {
            Ok(()) => self.pass(frame),
            Err(_) if std::mem::replace(&mut self.has_withheld, true) => {}
            Err(why) => self.pass(Frame {
                kind: Kind::Note,
                bytes: format!("output is withheld: {why}").into(),
            }),
        }
    }

    fn pass(&mut self, frame: Frame) {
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

    pub(crate) fn note(&mut self, words: &str) {
        self.notes = self.notes.saturating_add(1);
        let frame = Frame { kind: Kind::Note, bytes: text::printable(words).into() };
        match self.is_judged {
            _ if self.notes > MAX_NOTES => {}
            true => self.unjudged.push_back(frame),
            false => self.pass(frame),
        }
    }

    /// For when the jail is gone: waits until all output is taken, be it by a slow reader or a full
    /// disk. Ctrl-C ends the wait.
    pub fn flush(mut self) {
        while self.write().is_ok() && !self.pending.is_empty() && wait::until_interrupted().is_ok()
        {
            let _ = wait::poll(&mut self.interests(false), Duration::from_millis(200));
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
                let queue = if self.is_judged { &mut self.unjudged } else { &mut self.pending };
                queue.push_back(Frame { kind: *kind, bytes });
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
                Err(_) => {
                    (self.pipes[0].1, self.pipes[1].1) = (None, None);
                    self.pending.clear();
                    return written.context("can't write the output");
                }
            }
            self.pending.pop_front();
        }
        Ok(())
    }
}

fn own_stream(kind: Kind) -> BorrowedFd<'static> {
    if kind == Kind::Stdout { stdio::stdout() } else { stdio::stderr() }
}

pub(crate) fn is_ready(stream: BorrowedFd, flags: PollFlags) -> bool {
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
