//! The socket between the supervisor and the jail's PID 1.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};

use anyhow::{Result, ensure};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

/// The descriptor on which the shim finds its end.
pub const DESCRIPTOR: RawFd = 3;
const MAX_MESSAGE: usize = 16 << 10;
const MAX_DESCRIPTORS: usize = 250;

/// What the supervisor tells PID 1.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// The ID maps are written and the cgroup is joined: build the jail.
    Build,
    /// Unpack and run. Carries the archive, the mailbox, and the agent's `cgroup.procs` if there is one.
    Start {
        /// What `agent.toml` says runs a script that has no `#!` line.
        interpreter: Option<String>,
        /// The granted commands, each with whether it takes standard input.
        services: Vec<(String, bool)>,
        /// The commands of PID 1's own that it must ask about first.
        watched: Vec<String>,
    },
    /// Send this signal to the program's process group.
    Signal(i32),
    /// Stop every other process. Answered by [`Notice::Done`].
    Freeze,
    /// Undo [`Order::Freeze`].
    Thaw,
    /// Kill and reap every other process. Answered by [`Notice::Done`].
    Stop,
    /// Write a tar to the pipe that this carries. Answered by `Done` or `Failed`.
    Pack(Selection),
    /// The open [`Request`] failed for this reason.
    Deny(String),
    /// The answer to [`Request::Call`] is in the mailbox.
    Answer,
}

/// Which files of the home to pack.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Selection {
    /// Whatever can travel.
    All,
    /// The regular files that the run made or changed.
    Changed,
    /// Only `agent.result`.
    Result,
}

/// What PID 1 tells the supervisor, which trusts none of it.
#[derive(Debug, Serialize, Deserialize)]
pub enum Notice {
    /// The jail stands. Carries the descriptors that the supervisor works with.
    Built,
    /// The agent asks for something that only the supervisor can do.
    Request(Request),
    /// The program ended with this `wait` status.
    Exited(i32),
    /// An order was carried out.
    Done {
        /// What the agent's owner should hear about it.
        warning: Option<String>,
        /// Whether a file was too large to be packed.
        overflowed: bool,
    },
    /// The set-up or an order failed.
    Failed(String),
}

/// What an agent asks of the supervisor. A way to leave that is granted has no answer: the jail ends.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// `go [--wait TIME] HOST`
    Go { host: String, wait: Option<String> },
    /// `mail_result [ADDRESS]`
    Mail { address: Option<String> },
    /// Any other. The mailbox holds it, as the agent wrote it.
    Call,
}

/// One end of the socket.
pub struct Channel(OwnedFd);

impl Channel {
    pub fn pair() -> Result<(Self, Self)> {
        let (one, other) = rustix::net::socketpair(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        )?;
        Ok((Self(one), Self(other)))
    }

    /// Never blocks: an end that has stopped reading is an error.
    pub fn send(&self, message: &impl Serialize, descriptors: &[BorrowedFd]) -> Result<()> {
        let bytes = serde_json::to_vec(message)?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut rights = SendAncillaryBuffer::new(&mut space);
        let fits = rights.push(SendAncillaryMessage::ScmRights(descriptors));
        ensure!(fits && bytes.len() <= MAX_MESSAGE, "a control message is too long");
        let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
        rustix::net::sendmsg(&self.0, &[IoSlice::new(&bytes)], &mut rights, flags)?;
        Ok(())
    }

    /// Waits for the next message. `None` means that the other end is gone.
    pub fn receive<T: DeserializeOwned>(&self) -> Result<Option<(T, Vec<OwnedFd>)>> {
        let mut bytes = vec![0; MAX_MESSAGE];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut rights = RecvAncillaryBuffer::new(&mut space);
        let length = loop {
            match retry_on_intr(|| {
                let buffers = &mut [IoSliceMut::new(&mut bytes)];
                rustix::net::recvmsg(&self.0, buffers, &mut rights, RecvFlags::CMSG_CLOEXEC)
            }) {
                // The other end left a message unread. What it wrote before is still to come.
                Err(Errno::CONNRESET) => {}
                received => break received?.bytes,
            }
        };
        if length == 0 {
            return Ok(None);
        }
        let mut descriptors = Vec::new();
        for message in rights.drain() {
            if let RecvAncillaryMessage::ScmRights(received) = message {
                descriptors.extend(received);
            }
        }
        Ok(Some((serde_json::from_slice(&bytes[..length])?, descriptors)))
    }
}

impl From<OwnedFd> for Channel {
    fn from(socket: OwnedFd) -> Self {
        Self(socket)
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
