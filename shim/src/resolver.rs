//! The jail's name server. It reads the queries, and the supervisor decides each.

use std::io::{IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use dago_wire::control::Notice;
use dago_wire::dns::{Answer, Question};
use rustix::event::{PollFd, PollFlags};
use rustix::net::{RecvFlags, SendFlags};

/// With this many unanswered, the rest wait in the socket, so that a flood leaves the supervisor's
/// other orders room.
const MAX_OPEN: usize = 16;

pub struct Resolver {
    socket: OwnedFd,
    open: usize,
}

impl Resolver {
    pub fn new(socket: OwnedFd) -> Self {
        Self { socket, open: 0 }
    }

    pub fn interest(&self) -> Option<PollFd<'_>> {
        (self.open < MAX_OPEN).then(|| PollFd::new(&self.socket, PollFlags::IN))
    }

    /// Takes one query, if one has come. These two calls are among those that every profile allows.
    pub fn receive(&mut self) -> Option<Notice> {
        self.interest()?;
        let mut packet = [0; 512];
        let buffers = &mut [IoSliceMut::new(&mut packet)];
        let received = rustix::net::recvmsg(
            &self.socket,
            buffers,
            &mut Default::default(),
            RecvFlags::DONTWAIT,
        )
        .ok()?;
        let notice = Notice::Question(
            received.address?.try_into().ok()?,
            Question::parse(&packet[..received.bytes])?,
        );
        self.open += 1;
        Some(notice)
    }

    pub fn reply(&mut self, to: SocketAddr, question: &Question, answer: Answer) {
        self.open = self.open.saturating_sub(1);
        let packet = question.reply(answer);
        let _ = rustix::net::sendmsg_addr(
            &self.socket,
            &to,
            &[IoSlice::new(&packet)],
            &mut Default::default(),
            SendFlags::DONTWAIT,
        );
    }
}
