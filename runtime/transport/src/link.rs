//! One session with a host, and what went wrong with it.

use std::fmt;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::Child;
use std::time::Duration;

use dago_common::tail::Tail;
use dago_common::wait::{self, Timed, Watch};

use crate::master::Session;
use crate::{Client, Destination};

/// How long a host may say nothing. One that is waiting for an agent sends a beat.
const PATIENCE: Duration = Duration::from_secs(120);
/// How long we wait for the exit status once the output has ended.
const LAST_WORD: Duration = Duration::from_secs(2);

/// What kind of failure it was, and so whether trying again can help.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum FaultKind {
    /// The connection broke, or sshd turned it away for having too many.
    Dropped,
    /// Nothing listens there, or the host has no room now.
    Closed,
    /// No route, no answer, no such name, or a key that is not accepted.
    Unreachable,
    /// The host is there, but drags the conversation out.
    Stalled,
    /// The host said no, and would again.
    Refused,
    /// The host keeps no such journey for this caller.
    Unknown,
}

#[derive(Debug)]
pub struct Fault {
    pub kind: FaultKind,
    pub why: String,
}

impl Fault {
    /// The kind of `error`, if it is a fault.
    pub fn kind_of(error: &anyhow::Error) -> Option<FaultKind> {
        error.downcast_ref::<Self>().map(|fault| fault.kind)
    }
}

impl std::error::Error for Fault {}

impl fmt::Display for Fault {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.why.fmt(out)
    }
}

pub(super) enum Carrier {
    Ssh(Child),
    Master(Session),
}

impl Carrier {
    fn exit_status(&mut self) -> Option<i32> {
        let ssh = match self {
            Self::Master(session) => return session.exit_status(LAST_WORD),
            Self::Ssh(ssh) => ssh,
        };
        let mut status = None;
        let _ = wait::sleep(LAST_WORD, &mut || {
            status = ssh.try_wait()?;
            status.map_or(Ok(()), |_| Err(ErrorKind::Other.into()))
        });
        status?.code()
    }
}

/// A command that runs on a host. Dropping it ends the session.
pub struct Link {
    pub to: Destination,
    client: Box<Client>,
    carrier: Carrier,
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
        start: impl FnOnce([BorrowedFd; 3]) -> io::Result<Carrier>,
    ) -> anyhow::Result<Self> {
        let ((stdin, output), (input, stdout)) = (io::pipe()?, io::pipe()?);
        let (log, stderr) = Tail::new()?;
        let [input, output]: [OwnedFd; 2] = [input.into(), output.into()];
        rustix::io::ioctl_fionbio(&input, true)?;
        rustix::io::ioctl_fionbio(&output, true)?;
        let carrier = start([stdin.as_fd(), stdout.as_fd(), stderr.as_fd()])?;
        let (to, client) = (to.clone(), client.clone().into());
        Ok(Self { to, client, carrier, input: input.into(), output: output.into(), log })
    }

    pub fn reader<'a>(&'a self, watch: Watch<'a>) -> Timed<'a> {
        Timed { file: &self.input, patience: PATIENCE, watch }
    }

    pub fn writer<'a>(&'a self, watch: Watch<'a>) -> Timed<'a> {
        Timed { file: &self.output, patience: PATIENCE, watch }
    }

    /// The command's, or 255 for a failure of ssh's own, if it ends in a moment.
    pub fn exit_status(&mut self) -> Option<i32> {
        self.carrier.exit_status()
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
        let tells = |line: &&str| !line.is_empty() && !IDLE.iter().any(|idle| line.contains(idle));
        let words: Vec<&str> = log.lines().map(str::trim).filter(tells).collect();
        let words = format!("{:.1000}", words[words.len().saturating_sub(2)..].join("; "));
        let said = |signs: &[&str]| signs.iter().any(|sign| log.contains(sign));
        let (kind, why) = match status {
            Some(127) => (
                FaultKind::Unreachable,
                format!(
                    "{to} is not a DAGO host ({words}); its sshd needs ForceCommand, or use `dago send --bootstrap`"
                ),
            ),
            Some(1) if words.is_empty() => (
                FaultKind::Unreachable,
                format!("{to} ran nothing; is its login shell nologin? `dago doctor` there tells"),
            ),
            Some(1..=127) => (FaultKind::Unreachable, format!("{to} failed: {words}")),
            _ if said(&["Connection refused", "connect failed"]) => {
                (FaultKind::Closed, format!("can't reach {to}: {words}"))
            }
            _ if said(&LASTING) => (FaultKind::Unreachable, format!("can't reach {to}: {words}")),
            _ if words.is_empty() => {
                (FaultKind::Dropped, format!("the connection to {to} was cut"))
            }
            _ => (FaultKind::Dropped, format!("the connection to {to} was cut: {words}")),
        };
        let by_jump = kind == FaultKind::Dropped && said(&[JUMP_CLOSED]);
        by_jump.then(|| self.client.fault_of_jump(&to)).flatten().unwrap_or(Fault { kind, why })
    }
}

const JUMP_CLOSED: &str = "closed by UNKNOWN port";
/// ssh's lines that add nothing to those around them.
const IDLE: [&str; 3] = [JUMP_CLOSED, "kex_exchange_identification", "stdio forwarding failed"];

/// ssh's words for failures that the next moment won't mend.
const LASTING: [&str; 11] = [
    "Permission denied",
    "authentication failures",
    "Host key verification failed",
    "Could not resolve",
    "timed out",
    "not responding",
    "No route to host",
    "is unreachable",
    "Bad ",
    "Can't open user config",
    "Unable to negotiate",
];

impl Drop for Link {
    fn drop(&mut self) {
        if let Carrier::Ssh(ssh) = &mut self.carrier {
            let _ = ssh.kill();
            let _ = ssh.wait();
        }
    }
}
