//! One connection to a sandbox. Nothing here blocks.

use std::collections::{BTreeMap, VecDeque};
use std::io::{ErrorKind, IoSlice, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use dago_wire::sandbox::{self as protocol, Decoder, Frame, MAX_DATA, Stream, Tell};

use super::Number;

/// With this much unsent, no more output is read for a client.
const OUTPUT_BACKLOG: usize = 2 * MAX_DATA;
/// With this much, which output alone never reaches, its own frames wait too.
const FULL_BACKLOG: usize = 4 << 20;

pub struct Client {
    socket: UnixStream,
    pub decoder: Decoder,
    unsent: VecDeque<u8>,
    /// The command on each channel that is in use.
    pub channels: BTreeMap<u32, Number>,
    /// It has hung up, or has broken the protocol.
    pub is_gone: bool,
}

impl Client {
    pub fn new(socket: UnixStream) -> Self {
        let is_gone = socket.set_nonblocking(true).is_err();
        let (decoder, unsent, channels) = Default::default();
        Self { socket, decoder, unsent, channels, is_gone }
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty() && !self.is_gone
    }

    pub fn takes_output(&self) -> bool {
        self.unsent.len() < OUTPUT_BACKLOG
    }

    pub fn may_be_heard(&self) -> bool {
        self.unsent.len() < FULL_BACKLOG && !self.is_gone
    }

    pub fn read(&mut self) {
        match self.decoder.read(&self.socket) {
            Ok(count) => self.is_gone |= count == 0,
            Err(error) => self.is_gone |= error.kind() != ErrorKind::WouldBlock,
        }
    }

    pub fn tell(&mut self, channel: u32, message: &Tell) {
        match protocol::encode(channel, message) {
            Ok(frame) => self.send(&frame, &[]),
            Err(_) => self.is_gone = true,
        }
    }

    pub fn send_data(&mut self, channel: u32, stream: Stream, bytes: &[u8]) {
        self.send(&protocol::data_header(stream, channel, bytes.len()), bytes);
    }

    pub fn grant(&mut self, channel: u32, count: u32) {
        let mut frame = Vec::new();
        Frame::Window(count).encode(channel, &mut frame);
        self.send(&frame, &[]);
    }

    /// Copies only what the socket does not take at once.
    fn send(&mut self, head: &[u8], body: &[u8]) {
        let sent = if self.unsent.is_empty() { self.write(head, body) } else { Some(0) };
        let Some(sent) = sent else { return self.is_gone = true };
        self.unsent.extend(&head[sent.min(head.len())..]);
        self.unsent.extend(&body[sent.saturating_sub(head.len())..]);
    }

    pub fn flush(&mut self) {
        let (first, second) = self.unsent.as_slices();
        match self.write(first, second) {
            Some(count) => drop(self.unsent.drain(..count)),
            None => self.is_gone = true,
        }
    }

    fn write(&self, first: &[u8], second: &[u8]) -> Option<usize> {
        match (&self.socket).write_vectored(&[IoSlice::new(first), IoSlice::new(second)]) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Some(0),
            written => written.ok(),
        }
    }
}

impl AsFd for Client {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
