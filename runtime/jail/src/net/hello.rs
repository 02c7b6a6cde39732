//! Holds back the first bytes of a connection that a pattern has allowed, until it is known that they
//! are not TLS for another server. One address may serve many names. A confined child reads them.

use std::io::{self, ErrorKind, Read};
use std::net::TcpStream;
use std::process::Child;

use anyhow::{Context, Result};
use dago_wire::control::Channel;
use dago_wire::tls::{HELLO_FLAG, Hello, MAX_HELLO};

/// A client that sends its hello in more pieces than this is refused.
const MAX_PIECES: u32 = 64;

/// What the jail has sent on a connection, and that has not been passed on.
#[derive(Default)]
pub struct Opening {
    pub bytes: Vec<u8>,
    pieces: u32,
    pub state: State,
}

#[derive(Default, Clone, Copy, PartialEq)]
pub enum State {
    #[default]
    Reading,
    /// It waits its turn with the child.
    Due,
    Asked,
}

impl Opening {
    /// Reads once. Returns whether it is no TLS, and so is free to pass.
    pub fn read(&mut self, socket: &TcpStream) -> io::Result<bool> {
        let (mut piece, room) = ([0; 4096], MAX_HELLO - self.bytes.len());
        let count = match socket.take(room as u64).read(&mut piece) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
            count => count?,
        };
        self.bytes.extend(&piece[..count]);
        self.pieces += 1;
        // Every kind of record counts, since a server may pass over an alert before the hello.
        // So does every version, since servers differ in which they take.
        match self.bytes[..] {
            [0x14..=0x18, ..] if count == 0 || self.pieces > MAX_PIECES => {
                Err(ErrorKind::InvalidData.into())
            }
            [0x14..=0x18, ..] => {
                self.state = State::Due;
                Ok(false)
            }
            _ => Ok(true),
        }
    }
}

/// A confined child, with the socket that is its standard input.
pub struct Confined {
    child: Child,
    pub channel: Channel,
}

impl Confined {
    pub fn start(flag: &str) -> Result<Self> {
        let (child, channel) = crate::anew::start(flag).context("can't start a confined child")?;
        Ok(Self { child, channel })
    }
}

impl Drop for Confined {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// The child starts when it is first needed, and has one question at a time.
#[derive(Default)]
pub struct Reader {
    child: Option<Confined>,
    is_busy: bool,
}

impl Reader {
    /// Its socket, while an answer is due.
    pub fn awaited(&self) -> Option<&Channel> {
        self.child.as_ref().filter(|_| self.is_busy).map(|child| &child.channel)
    }

    pub fn ask(&mut self, opening: &mut Opening) -> Result<()> {
        let child = self.child.take().map_or_else(|| Confined::start(HELLO_FLAG), Ok)?;
        let flags = rustix::net::SendFlags::DONTWAIT | rustix::net::SendFlags::NOSIGNAL;
        rustix::net::send(&child.channel, &opening.bytes, flags)?;
        (self.child, self.is_busy, opening.state) = (Some(child), true, State::Asked);
        Ok(())
    }

    /// Once [`Self::awaited`] is readable. A child that has died names no server.
    pub fn answer(&mut self) -> Hello {
        self.is_busy = false;
        let answer = self.child.as_ref().and_then(|child| child.channel.receive().ok()?);
        self.child.take_if(|_| answer.is_none());
        answer.map_or(Hello::Names(None), |(hello, _)| hello)
    }
}
