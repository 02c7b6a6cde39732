//! Gives a command our standard input, and leaves there what it does not read.
//!
//! The jail gets no descriptor of its caller's. So a piece is copied into its pipe without being
//! taken, and is taken only once the program has read it. A terminal can't be read in that way.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::fs::{FileType, SeekFrom};
use rustix::io::{Errno, ioctl_fionread};
use rustix::net::RecvFlags;
use rustix::pipe::{SpliceFlags, fcntl_setpipe_size};
use rustix::stdio::stdin;

use crate::streams::is_ready;

/// A pipe of this size polls as writable just when it is empty.
const PAGE: usize = libc::PIPE_BUF;
/// For input in bulk. Only a timer tells when the last of such a piece has been read.
const PIECE: usize = 64 << 10;
const FIRST_LOOK: Duration = Duration::from_micros(20);
const RAREST_LOOK: Duration = Duration::from_millis(100);

pub struct Input {
    pipe: File,
    kind: FileType,
    /// How much is in the pipe, and still in our input too.
    lent: usize,
    /// Since when the pipe has had room and not been empty, which no poll shows the end of.
    draining: Option<Instant>,
}

impl Input {
    pub fn new(pipe: File) -> Self {
        let found = rustix::fs::fstat(stdin());
        let kind = found.map_or(FileType::Unknown, |found| FileType::from_raw_mode(found.st_mode));
        Self { pipe, kind, lent: 0, draining: None }
    }

    pub fn interest(&self) -> Option<PollFd<'_>> {
        match (self.lent, self.draining) {
            (0, _) => may_read().then(|| PollFd::from_borrowed_fd(stdin(), PollFlags::IN)),
            (_, None) => Some(PollFd::new(&self.pipe, PollFlags::OUT)),
            _ => None,
        }
    }

    pub fn timeout(&self) -> Option<Duration> {
        self.draining.map(|since| (since.elapsed() / 4).clamp(FIRST_LOOK, RAREST_LOOK))
    }

    /// Returns whether more may pass.
    pub fn advance(&mut self) -> bool {
        if self.lent > 0 {
            // This first, so that a pipe that is emptied meanwhile is not taken for draining.
            let has_room = is_ready(self.pipe.as_fd(), PollFlags::OUT);
            // With nothing to wait for, only an error shows: the program has closed its end.
            if is_ready(self.pipe.as_fd(), PollFlags::empty()) {
                return false;
            }
            self.take_what_was_read();
            self.draining =
                (self.lent > 0 && has_room).then(|| self.draining.unwrap_or_else(Instant::now));
        }
        if self.lent > 0 || !may_read() || !is_ready(stdin(), PollFlags::IN) {
            return true;
        }
        match self.lend() {
            Ok(count @ 1..) => self.lent = count,
            Err(Errno::AGAIN | Errno::INTR) => {}
            Ok(0) | Err(_) => return false,
        }
        true
    }

    /// Copies the next piece into the empty pipe.
    fn lend(&self) -> rustix::io::Result<usize> {
        let can_peek =
            matches!(self.kind, FileType::Fifo | FileType::Socket | FileType::RegularFile);
        let is_bulk = can_peek && ioctl_fionread(stdin()).is_ok_and(|count| count > PAGE as u64);
        let size = if is_bulk { PIECE } else { PAGE };
        let _ = fcntl_setpipe_size(&self.pipe, size);
        if self.kind == FileType::Fifo {
            return rustix::pipe::tee(stdin(), &self.pipe, size, SpliceFlags::NONBLOCK);
        }
        let mut piece = vec![0; size];
        let count = match self.kind {
            FileType::Socket => {
                rustix::net::recv(stdin(), &mut piece[..], RecvFlags::PEEK | RecvFlags::DONTWAIT)?.0
            }
            FileType::RegularFile => {
                rustix::io::pread(stdin(), &mut piece[..], rustix::fs::tell(stdin())?)?
            }
            _ => rustix::io::read(stdin(), &mut piece[..])?,
        };
        rustix::io::write(&self.pipe, &piece[..count])
    }

    fn take_what_was_read(&mut self) {
        let unread = ioctl_fionread(&self.pipe).map_or(0, |count| self.lent.min(count as usize));
        let read = std::mem::replace(&mut self.lent, unread) - unread;
        // Another reader may have taken it first, so none of these waits.
        match self.kind {
            _ if read == 0 => {}
            FileType::RegularFile => _ = rustix::fs::seek(stdin(), SeekFrom::Current(read as i64)),
            FileType::Socket => {
                _ = rustix::net::recv(stdin(), &mut vec![0; read][..], RecvFlags::DONTWAIT)
            }
            FileType::Fifo => {
                if let Ok(null) = File::create("/dev/null") {
                    let _ = rustix::pipe::splice(
                        stdin(),
                        None,
                        null,
                        None,
                        read,
                        SpliceFlags::NONBLOCK,
                    );
                }
            }
            _ => {}
        }
    }
}

impl Drop for Input {
    fn drop(&mut self) {
        self.take_what_was_read();
    }
}

/// Reading a terminal from the background would stop the supervisor.
fn may_read() -> bool {
    !io::stdin().is_terminal()
        || rustix::termios::tcgetpgrp(stdin())
            .map_or(true, |group| group == rustix::process::getpgrp())
}
