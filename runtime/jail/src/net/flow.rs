//! One direction of a connection. Bytes go from socket to socket through a pipe, without a copy.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::pipe::{SpliceFlags, splice};

pub const PIPE_BYTES: usize = 256 << 10;
/// With this much held for slow readers, we move small pieces only, so memory stays bounded.
const MAX_HELD: usize = 8 << 20;
const SMALL_PIECE: usize = 4 << 10;

#[derive(Default)]
pub struct Flow {
    /// Read, but not yet taken by the other side.
    pub held: Vec<u8>,
    pub ended: bool,
}

impl Flow {
    /// Moves one piece, and returns how much it has read. `held` is the sum that all flows hold.
    pub fn carry(
        &mut self,
        from: &TcpStream,
        mut to: &TcpStream,
        (pipe_out, pipe_in): &(File, File),
        held: &mut usize,
    ) -> io::Result<usize> {
        if !self.held.is_empty() {
            let sent = or_nothing(to.write(&self.held))?;
            self.held = self.held.split_off(sent);
            return Ok(0);
        }
        if self.ended {
            return Ok(0);
        }
        let piece = if *held < MAX_HELD { PIPE_BYTES } else { SMALL_PIECE };
        let count = match splice_now(from, pipe_in, piece) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(0),
            count => count?,
        };
        if count == 0 {
            self.ended = true;
            return to.shutdown(Shutdown::Write).map(|()| 0);
        }
        let sent = or_nothing(splice_now(pipe_out, to, count));
        self.held = vec![0; count - sent.as_ref().unwrap_or(&0)];
        *held += self.held.len();
        (&*pipe_out).read_exact(&mut self.held)?;
        sent.map(|_| count)
    }
}

fn splice_now(from: impl AsFd, to: impl AsFd, most: usize) -> io::Result<usize> {
    Ok(splice(from, None, to, None, most, SpliceFlags::NONBLOCK)?)
}

fn or_nothing(sent: io::Result<usize>) -> io::Result<usize> {
    sent.or_else(|error| if error.kind() == ErrorKind::WouldBlock { Ok(0) } else { Err(error) })
}

/// Makes the close that follows a reset, so that a failure does not look like a clean end.
pub fn reset(socket: &TcpStream) {
    let _ = rustix::net::sockopt::set_socket_linger(socket, Some(Duration::ZERO));
}
