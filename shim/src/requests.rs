//! The agent's socket. docs/languages.md has the protocol.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;

use anyhow::Result;
use dago_wire::data;
use dago_wire::request::{self, Request};
use rustix::event::{PollFd, PollFlags};
use rustix::net::{SocketFlags, accept_with};

use crate::state::State;

/// Further callers wait in the socket's backlog.
const MAX_CALLERS: usize = 64;
const MAX_EXCESS_A_TURN: u64 = 1 << 20;

enum Stage {
    Asking(Vec<u8>),
    Hearing { answer: Vec<u8>, sent: usize },
}

struct Caller {
    stream: UnixStream,
    stage: Stage,
}

pub struct Server {
    listener: OwnedFd,
    callers: Vec<Caller>,
    /// Requests that the supervisor has not been given yet.
    queue: VecDeque<(UnixStream, Vec<u8>)>,
    mailbox: File,
    watched: Vec<String>,
    pub state: State,
    /// The request that the supervisor has.
    waiting: Option<(UnixStream, Vec<u8>)>,
}

impl Server {
    pub fn bind(mailbox: File, watched: Vec<String>) -> Result<Self> {
        let listener = crate::layout::listen()?;
        rustix::io::ioctl_fionbio(&listener, true)?;
        Ok(Self {
            listener,
            callers: Vec::new(),
            queue: VecDeque::new(),
            mailbox,
            watched,
            state: State::default(),
            waiting: None,
        })
    }

    fn has_room(&self) -> bool {
        self.callers.len() + self.queue.len() < MAX_CALLERS
    }

    pub fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        let listener = self.has_room().then(|| (self.listener.as_fd(), PollFlags::IN));
        let callers = self.callers.iter().map(|caller| match caller.stage {
            Stage::Asking(_) => (caller.stream.as_fd(), PollFlags::IN),
            Stage::Hearing { .. } => (caller.stream.as_fd(), PollFlags::OUT),
        });
        callers.chain(listener).map(|(socket, flags)| PollFd::from_borrowed_fd(socket, flags))
    }

    /// Does all that can be done without blocking. Returns whether the mailbox has a new request.
    pub fn serve(&mut self) -> Result<bool> {
        while self.has_room()
            && let Ok(stream) =
                accept_with(&self.listener, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC)
        {
            self.callers.push(Caller { stream: stream.into(), stage: Stage::Asking(Vec::new()) });
        }
        for caller in std::mem::take(&mut self.callers) {
            self.advance(caller);
        }
        let next = self.waiting.is_none().then(|| self.queue.pop_front()).flatten();
        let Some((stream, request)) = next else { return Ok(false) };
        self.mailbox.set_len(0)?;
        self.mailbox.write_all_at(&request, 0)?;
        self.waiting = Some((stream, request));
        Ok(true)
    }

    /// Gives the caller that waits what the mailbox holds.
    pub fn pass_answer(&mut self) -> Result<()> {
        let mut answer = vec![0; self.mailbox.metadata()?.len() as usize];
        self.mailbox.read_exact_at(&mut answer, 0)?;
        self.mailbox.set_len(0)?;
        let Some((stream, request)) = self.waiting.take() else { return Ok(()) };
        match Request::parse(&request) {
            Ok(Request::Home(request)) if answer == b"+" => {
                let outcome = self.state.carry_out(request);
                self.answer(stream, outcome)
            }
            _ => self.advance(Caller { stream, stage: Stage::Hearing { answer, sent: 0 } }),
        }
        Ok(())
    }

    /// Whether the supervisor has a request, for which it may have frozen the agent.
    pub fn is_waiting(&self) -> bool {
        self.waiting.is_some()
    }

    fn answer(&mut self, stream: UnixStream, outcome: Result<Vec<u8>>) {
        let answer = request::encode_answer(outcome);
        self.advance(Caller { stream, stage: Stage::Hearing { answer, sent: 0 } });
    }

    fn advance(&mut self, mut caller: Caller) {
        let progress = match &mut caller.stage {
            Stage::Asking(request) => {
                let room = data::MAX_BYTES + 1 - request.len();
                // The excess is read too: a caller hears the refusal only once it has sent all.
                let read = (&caller.stream).take(room as u64).read_to_end(request);
                let mut excess = (&caller.stream).take(MAX_EXCESS_A_TURN);
                match read.and_then(|_| io::copy(&mut excess, &mut io::sink())) {
                    Ok(MAX_EXCESS_A_TURN) => Ok(true),
                    Ok(_) => return self.take(caller.stream, std::mem::take(request)),
                    Err(error) => Err(error),
                }
            }
            Stage::Hearing { answer, sent } => caller.stream.write(&answer[*sent..]).map(|count| {
                *sent += count;
                *sent < answer.len()
            }),
        };
        if progress.unwrap_or_else(|error| error.kind() == ErrorKind::WouldBlock) {
            self.callers.push(caller);
        }
    }

    /// Carries out what needs no supervisor, and queues the rest.
    fn take(&mut self, stream: UnixStream, bytes: Vec<u8>) {
        match Request::parse(&bytes) {
            Ok(Request::Home(request))
                if !self.watched.iter().any(|one| one == request.describe().0) =>
            {
                let outcome = self.state.carry_out(request);
                self.answer(stream, outcome)
            }
            Err(why) if bytes.len() > data::MAX_BYTES => self.answer(stream, Err(why)),
            _ => self.queue.push_back((stream, bytes)),
        }
    }
}
