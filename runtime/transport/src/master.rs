//! Opens a session on a warm connection without starting ssh, which takes longer than the session.
//!
//! This is the part of OpenSSH's PROTOCOL.mux that `ssh HOST COMMAND` speaks to its master.

use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use dago_common::wait::{Timed, Watch};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

const HELLO: u32 = 1;
const VERSION: u32 = 4;
const NEW_SESSION: u32 = 0x1000_0002;
const STOP_LISTENING: u32 = 0x1000_0009;
const OK: u32 = 0x8000_0001;
const EXIT_MESSAGE: u32 = 0x8000_0004;
const SESSION_OPENED: u32 = 0x8000_0006;
const NO_ESCAPE_CHARACTER: u32 = u32::MAX;
const MAX_MESSAGE: usize = 4096;
/// Longer than a master takes to give up on a silent host.
const PATIENCE: Duration = Duration::from_secs(30);

/// Dropping it ends the session.
pub(super) struct Session(File);

impl Session {
    /// Has the master at `socket` run `command` with these standard streams.
    pub fn open(
        socket: &str,
        command: &str,
        streams: [BorrowedFd; 3],
        watch: Watch,
    ) -> io::Result<Self> {
        let session = Self::greet(socket, watch)?;
        let (request, empty_text, no) = (0, 0, 0);
        let (terminal, x11, agent, subsystem) = (no, no, no, no);
        let head = [NEW_SESSION, request, empty_text, terminal, x11, agent, subsystem];
        let tail = [NO_ESCAPE_CHARACTER, empty_text, command.len() as u32];
        session.send(&[&head[..], &tail].concat(), command)?;
        streams.into_iter().try_for_each(|stream| session.pass(stream))?;
        session.expect(&[SESSION_OPENED, request], PATIENCE, watch).map(|_| session)
    }

    /// As `ssh -O stop`: the master takes no more sessions, and ends with its last.
    pub fn stop_listening(socket: &str) -> io::Result<()> {
        let (watch, request) = (&mut dago_common::wait::until_interrupted, 0);
        let session = Self::greet(socket, watch)?;
        session.send(&[STOP_LISTENING, request], "")?;
        session.expect(&[OK, request], PATIENCE, watch).map(drop)
    }

    fn greet(socket: &str, watch: Watch) -> io::Result<Self> {
        let session = Self(OwnedFd::from(UnixStream::connect(socket)?).into());
        if rustix::net::sockopt::socket_peercred(&session.0)?.uid != rustix::process::geteuid() {
            return Err(ErrorKind::PermissionDenied.into());
        }
        session.send(&[HELLO, VERSION], "")?;
        session.expect(&[HELLO, VERSION], PATIENCE, watch).map(|_| session)
    }

    /// The command's exit status, if it comes within `patience`.
    pub fn exit_status(&self, patience: Duration) -> Option<i32> {
        let words = self.expect(&[EXIT_MESSAGE], patience, &mut || Ok(())).ok()?;
        words.get(2).map(|&status| status as i32)
    }

    fn send(&self, words: &[u32], text: &str) -> io::Result<()> {
        let length = (size_of_val(words) + text.len()) as u32;
        let numbers = [length].into_iter().chain(words.iter().copied()).flat_map(u32::to_be_bytes);
        (&self.0).write_all(&numbers.chain(text.bytes()).collect::<Vec<u8>>())
    }

    fn pass(&self, stream: BorrowedFd) -> io::Result<()> {
        let (streams, mut room) =
            ([stream], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut control = SendAncillaryBuffer::new(&mut room);
        control.push(SendAncillaryMessage::ScmRights(&streams));
        Ok(sendmsg(&self.0, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL).map(drop)?)
    }

    /// The next message as numbers, if it opens with `start`.
    fn expect(&self, start: &[u32], patience: Duration, watch: Watch) -> io::Result<Vec<u32>> {
        let (mut input, mut length) = (Timed { file: &self.0, patience, watch }, [0; 4]);
        input.read_exact(&mut length)?;
        let mut bytes = vec![0; MAX_MESSAGE.min(u32::from_be_bytes(length) as usize)];
        input.read_exact(&mut bytes)?;
        let words: Vec<u32> = bytes.as_chunks().0.iter().copied().map(u32::from_be_bytes).collect();
        if words.starts_with(start) { Ok(words) } else { Err(ErrorKind::InvalidData.into()) }
    }
}
