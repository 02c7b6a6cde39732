//! One session with a host.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::Child;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use dago_common::tail::Tail;
use dago_common::units::Span;
use dago_common::wait::{self, Timed, Watch};
use rustix::event::PollFlags;

use crate::master::Session;
use crate::{Client, Destination, Fault, FaultKind, fault};

/// How long a host may say nothing. One that is waiting for an agent sends a beat.
const PATIENCE: Duration = Duration::from_secs(120);
/// How long we wait for the exit status once the output has ended.
const EXIT_PATIENCE: Duration = Duration::from_secs(2);

/// A link that has been idle for longer is not used again. A host waits far longer for it.
const MAX_IDLE: Duration = Duration::from_secs(10);

/// A place for a link between two conversations.
#[derive(Default)]
pub struct IdleLink(Mutex<Option<(Link, Instant)>>);

impl IdleLink {
    pub(super) fn take(&self, to: &Destination) -> Option<Link> {
        let (link, since) = self.0.lock().ok()?.take()?;
        let has_ended = wait::ready(&link.input, PollFlags::IN, Duration::ZERO).ok()?;
        (link.to == *to && since.elapsed() < MAX_IDLE && !has_ended).then_some(link)
    }
}

/// What runs the session.
pub(super) enum Channel {
    Ssh(Child),
    Master(Session),
}

impl Channel {
    fn exit_status(&mut self) -> Option<i32> {
        let ssh = match self {
            Self::Master(session) => return session.exit_status(EXIT_PATIENCE),
            Self::Ssh(ssh) => ssh,
        };
        let mut status = None;
        let _ = wait::sleep(EXIT_PATIENCE, &mut || {
            status = ssh.try_wait()?;
            status.map_or(Ok(()), |_| Err(ErrorKind::Other.into()))
        });
        status?.code()
    }
}

/// A command that runs on a host. Dropping it ends the session.
pub struct Link {
    pub to: Destination,
    /// Whether the host has said that it waits for another conversation after this one.
    pub stays: bool,
    /// Whether it has said that it takes a journey back with only what is new.
    pub takes_rest: bool,
    client: Box<Client>,
    channel: Channel,
    /// A master tells it only once.
    exit_status: Option<i32>,
    input: File,
    output: File,
    /// What ssh and the remote program wrote to standard error.
    log: Tail,
}

impl Link {
    /// `start` gets the command's standard streams.
    pub(super) fn new(
        client: &Client,
        to: &Destination,
        start: impl FnOnce([BorrowedFd; 3]) -> io::Result<Channel>,
    ) -> anyhow::Result<Self> {
        let ((stdin, output), (input, stdout)) = (io::pipe()?, io::pipe()?);
        let (log, stderr) = Tail::new()?;
        let [input, output]: [OwnedFd; 2] = [input.into(), output.into()];
        rustix::io::ioctl_fionbio(&input, true)?;
        rustix::io::ioctl_fionbio(&output, true)?;
        let channel = start([stdin.as_fd(), stdout.as_fd(), stderr.as_fd()])?;
        let (to, client) = (to.clone(), client.clone().into());
        Ok(Self {
            to,
            stays: false,
            takes_rest: false,
            client,
            channel,
            exit_status: None,
            input: input.into(),
            output: output.into(),
            log,
        })
    }

    /// Whether its client has a use for it after this conversation.
    pub fn is_shared(&self) -> bool {
        self.client.idle.strong_count() > 0
    }

    /// For a conversation that has ended in order. Leaves the link for the next, if there can be one.
    pub fn put_aside(self) {
        if let Some(idle) = self.client.idle.upgrade().filter(|_| self.stays)
            && let Ok(mut place) = idle.0.lock()
        {
            *place = Some((self, Instant::now()));
        }
    }

    pub fn reader<'a>(&'a self, watch: Watch<'a>) -> Timed<'a> {
        Timed { file: &self.input, patience: PATIENCE, watch }
    }

    pub fn writer<'a>(&'a self, watch: Watch<'a>) -> Timed<'a> {
        Timed { file: &self.output, patience: PATIENCE, watch }
    }

    /// Its output and its input, as files that block, for a session that may be silent for hours.
    pub fn streams(&self) -> io::Result<(File, File)> {
        [&self.input, &self.output]
            .iter()
            .try_for_each(|file| rustix::io::ioctl_fionbio(file, false))?;
        Ok((self.input.try_clone()?, self.output.try_clone()?))
    }

    /// Whether it ends with an ssh that is our child, and so gets the terminal's Ctrl-C too.
    pub fn has_own_ssh(&self) -> bool {
        matches!(self.channel, Channel::Ssh(_))
    }

    /// Waits for the first byte of an answer to what has been written, if the client has a connect
    /// timeout. A person who is asked for a passphrase may take their time.
    pub fn await_answer(&self, watch: Watch) -> io::Result<()> {
        let Some(limit) = self.client.connect_timeout else { return Ok(()) };
        let (begun, mut since) = (Instant::now(), Instant::now());
        while !wait::ready(&self.input, PollFlags::IN, Duration::from_millis(20))? {
            watch()?;
            // ssh leaves its input unread until it has logged in, which it bounds by itself.
            if rustix::io::ioctl_fionread(&self.output)? > 0 && begun.elapsed() < PATIENCE {
                since = Instant::now();
            }
            if since.elapsed() > limit {
                let why = format!(
                    "it timed out after the login, with no answer in {}; see whether a start-up \
                     file hangs there, or raise --connect-timeout",
                    Span(limit)
                );
                return Err(io::Error::new(ErrorKind::TimedOut, why));
            }
        }
        Ok(())
    }

    /// The command's, or 255 for a failure of ssh's own, if it ends in a moment.
    pub fn exit_status(&mut self) -> Option<i32> {
        self.exit_status = self.exit_status.or_else(|| self.channel.exit_status());
        self.exit_status
    }

    /// The end of the command's standard error, for a link that is done with.
    pub fn log(&mut self) -> String {
        self.log.finish().to_owned()
    }

    /// Explains an `error` of reading or writing by what ssh said.
    pub fn fault(mut self, error: &io::Error) -> Fault {
        let (to, ended) = (
            self.to.clone(),
            matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe),
        );
        if error.kind() == ErrorKind::InvalidData {
            let why = format!(
                "{to} does not answer as DAGO does ({error}); does its login shell print something, \
                 or is it nologin? `dago doctor` there tells"
            );
            return Fault { kind: FaultKind::Unreachable, why };
        }
        if !ended {
            let is_late = error.kind() == ErrorKind::TimedOut;
            let kind = if is_late { FaultKind::Stalled } else { FaultKind::Unreachable };
            return Fault { kind, why: format!("lost {to}: {error}") };
        }
        let (status, log) = (self.exit_status(), self.log());
        let fault = Fault::of_ssh(&to, status, &log);
        let is_early = fault.kind == FaultKind::Dropped && fault::ended_at_once(&log);
        is_early.then(|| self.client.fault_of_proxy(&to)).flatten().unwrap_or(fault)
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if let Channel::Ssh(ssh) = &mut self.channel {
            let _ = ssh.kill();
            let _ = ssh.wait();
        }
    }
}
