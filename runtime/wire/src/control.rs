//! The socket between the supervisor and the jail's PID 1.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};

use anyhow::{Result, ensure};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::dns::{Answer, Question};

/// The descriptor on which the shim finds its end.
pub const DESCRIPTOR: RawFd = 3;
const MAX_MESSAGE: usize = 16 << 10;
const MAX_DESCRIPTORS: usize = 250;

/// A program to start in a jail that stands.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Exec {
    /// The program and its arguments. With none, what [`Order::Serve`] has prepared is run.
    pub command: Vec<String>,
    pub environment: Vec<(String, String)>,
    /// Whether standard error is to be the same pipe as standard output, which keeps their order.
    pub one_output: bool,
    /// Whether nothing else is meant to run once it has ended.
    pub is_last: bool,
    /// Where it starts, if not in the home.
    pub directory: Option<String>,
    /// What the shim does in place of running a program.
    pub copy: Option<crate::sandbox::Copy>,
    /// The same: it joins its standard streams to this port of the jail's loopback.
    pub connect: Option<u16>,
    /// Whether [`Order::Spawn`] brings a terminal for it.
    pub has_terminal: bool,
    /// Hard limits that are lower than PID 1's own.
    pub limits: Vec<(Rlimit, u64)>,
    /// Whether `directory` is to be made if it is not there.
    pub makes_directory: bool,
    /// How many bytes of holes in sparse files a copy may fill in.
    pub max_holes: u64,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum Rlimit {
    Processes,
    OpenFiles,
    Locks,
    RealTime,
}

/// Tells the programs of one jail apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ExecId(pub u64);

/// What the supervisor tells PID 1.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// The ID maps are written and the cgroup is joined: build the jail.
    Build,
    /// Unpack the archive that this carries into the home. Answered by `Done` or `Failed`.
    Unpack,
    /// Make the home's `agent.code` fit to run, and serve its socket. Carries the mailbox.
    Serve(Agent),
    /// Serve the socket of a sandbox, whose home starts empty. Carries the mailbox. Answered by
    /// `Done` or `Failed`.
    ServeSandbox(Agent),
    /// Start a program. Carries a file with its [`Exec`], then its terminal, if any, and then the
    /// `cgroup.procs` that it is to join, if any. Answered by [`Notice::Spawned`], and later by
    /// [`Notice::Exited`]. In a sandbox that can't fork, only the second comes.
    Spawn(ExecId),
    /// Send this signal to a program's process group.
    Signal(ExecId, i32),
    /// Send this signal to every other process, at one stroke.
    SignalAll(i32),
    /// Answer the DNS queries that come to the socket that this carries.
    Resolve,
    /// The answer to a [`Notice::Question`], with all that that had.
    Reply(SocketAddr, Question, Answer),
    /// Kill every other process, and take no more requests.
    Stop,
    /// Write a tar to the pipe that this carries. Answered by `Done` or `Failed`.
    Pack(Selection),
    /// The answer to [`Notice::Request`] is in the mailbox.
    Answer,
}

/// What PID 1 must know to serve an agent.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Agent {
    /// What `agent.toml` says runs a script that has no `#!` line.
    pub interpreter: Option<String>,
    /// The granted commands, each with whether it takes standard input.
    pub services: Vec<(String, bool)>,
    /// The requests that PID 1 carries out itself, and must ask about first.
    pub watched: Vec<String>,
}

/// Which files of the home to pack.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Selection {
    /// Whatever can travel.
    All,
    /// What the run made or changed.
    Changed,
    /// Only `agent.result`.
    Result,
}

/// What PID 1 tells the supervisor, which trusts none of it.
#[derive(Debug, Serialize, Deserialize)]
pub enum Notice {
    /// The jail stands. Carries the descriptors that the supervisor works with.
    Built,
    /// Carries the outer ends of the program's three standard streams, unless it has a terminal.
    Spawned(ExecId),
    /// The mailbox holds a [request](crate::request), as the agent wrote it.
    Request,
    Exited(ExecId, Exit),
    /// A DNS query has come from this address.
    Question(SocketAddr, Question),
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

/// How a program ended.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct Exit {
    /// As `wait` gives it.
    pub status: i32,
    /// Why none of its own code ran, if so.
    pub failure: Option<StartFailure>,
    /// The most that any one process that has ended so far had resident, in bytes. In a sandbox,
    /// only the program and the descendants that it has waited for count.
    pub largest_process: u64,
    /// The most that the program itself can have had of its own: a page for each of its faults.
    pub touched: u64,
    /// The CPU time of the program and of those descendants.
    pub cpu: std::time::Duration,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum StartFailure {
    /// It is not there, or is no program. Its status is the one that a shell would give.
    Program(String),
    /// The jail could not prepare for it.
    Jail(String),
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
        self.send_with(SendFlags::DONTWAIT, message, descriptors)
    }

    /// For PID 1, which may have hundreds of programs' ends to tell at once.
    pub fn send_or_wait(&self, message: &impl Serialize, descriptors: &[BorrowedFd]) -> Result<()> {
        self.send_with(SendFlags::empty(), message, descriptors)
    }

    fn send_with(
        &self,
        flags: SendFlags,
        message: &impl Serialize,
        descriptors: &[BorrowedFd],
    ) -> Result<()> {
        let bytes = serde_json::to_vec(message)?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut rights = SendAncillaryBuffer::new(&mut space);
        let fits = rights.push(SendAncillaryMessage::ScmRights(descriptors));
        ensure!(fits && bytes.len() <= MAX_MESSAGE, "a control message is too long");
        let (bytes, flags) = ([IoSlice::new(&bytes)], flags | SendFlags::NOSIGNAL);
        retry_on_intr(|| rustix::net::sendmsg(&self.0, &bytes, &mut rights, flags))?;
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
