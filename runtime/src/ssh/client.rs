//! Runs the system's ssh.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use sha2::{Digest, Sha256};

use super::Destination;
use crate::agent::archive::in_memory;
use crate::disk::make_private_folder;
use crate::policy::Home;
use crate::wait::{self, Timed, Watch};

/// ssh adds a suffix of its own, and the whole must fit a socket's address.
const MAX_CONTROL_PATH: usize = 90;
/// How long a host may say nothing. One that is waiting for an agent sends a beat.
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Debug, Clone)]
pub struct Client {
    /// For `-F`. Without one, ssh reads the user's own.
    pub config: Option<PathBuf>,
    pub connect_timeout: Duration,
    connections: PathBuf,
    /// A person's settings decide on host keys; between hosts they are always strict.
    for_person: bool,
    /// Whether ssh may ask for a passphrase or about a new host key.
    pub may_ask: bool,
    keeps_warm: bool,
}

/// What kind of failure it was, and so whether trying again can help.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Trouble {
    /// The connection broke, or sshd turned it away for having too many.
    Dropped,
    /// Nothing listens there, or the host has no room now.
    Closed,
    /// No route, no answer, no such name, or a key that is not accepted.
    Unreachable,
    /// The host said no, and would again.
    Refused,
    /// The host keeps no such journey for this caller.
    Unknown,
}

#[derive(Debug)]
pub struct Fault {
    pub trouble: Trouble,
    pub why: String,
}

impl Fault {
    /// The trouble of `error`, if it is a fault.
    pub fn trouble_of(error: &anyhow::Error) -> Option<Trouble> {
        error.downcast_ref::<Self>().map(|fault| fault.trouble)
    }
}

impl std::error::Error for Fault {}

impl fmt::Display for Fault {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.why.fmt(out)
    }
}

impl Client {
    pub fn for_host(home: &Home) -> Self {
        Self {
            config: Some(home.ssh_config()).filter(|path| path.exists()),
            connect_timeout: Duration::from_secs(10),
            connections: home.connections(),
            for_person: false,
            may_ask: false,
            keeps_warm: true,
        }
    }

    pub fn for_person(home: &Home) -> Self {
        Self { for_person: true, may_ask: true, ..Self::for_host(home) }
    }

    fn ssh(&self, to: &Destination) -> Command {
        let mut ssh = Command::new("ssh");
        if let Some(config) = &self.config {
            ssh.arg("-F").arg(config);
        }
        if let Some(port) = to.port {
            ssh.arg("-p").arg(port.to_string());
        }
        ssh
    }

    /// What `ssh -G` prints.
    pub(super) fn settings(&self, to: &Destination) -> Option<Vec<u8>> {
        Some(self.ssh(to).args(["-G", "--", &to.login]).stdin(Stdio::null()).output().ok()?.stdout)
    }

    /// Starts `command` on `to`.
    pub fn connect(&self, to: &Destination, command: &str) -> Result<Link, Fault> {
        self.start(to, command).map_err(|error| Fault {
            trouble: Trouble::Unreachable,
            why: format!("can't run ssh: {error:#}; install OpenSSH's client"),
        })
    }

    fn start(&self, to: &Destination, command: &str) -> anyhow::Result<Link> {
        let mut options = vec![
            format!("ConnectTimeout={}", self.connect_timeout.as_secs_f64().ceil()),
            "ServerAliveInterval=5".into(),
            "ServerAliveCountMax=3".into(),
            "ClearAllForwardings=yes".into(),
            "RemoteCommand=none".into(),
            "LogLevel=INFO".into(),
        ];
        options.extend((!self.may_ask).then(|| "BatchMode=yes".into()));
        options.extend((!self.for_person).then(|| "StrictHostKeyChecking=yes".into()));
        if !self.keeps_warm {
            options.push("ControlPath=none".into());
        } else if let Some(socket) = self.control_path(to) {
            let path = format!("ControlPath=\"{socket}\"");
            options.extend([path, "ControlMaster=auto".into(), "ControlPersist=60".into()]);
        }
        let log = in_memory()?;
        let mut ssh = self.ssh(to);
        ssh.args(["-T", "-a", "-x"]).args(options.iter().flat_map(|option| ["-o", option]));
        ssh.args(["--", &to.login, command]);
        let mut child =
            ssh.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log.try_clone()?).spawn()?;
        let pipe = |end: Option<OwnedFd>| -> io::Result<File> {
            let end = end.ok_or(ErrorKind::BrokenPipe)?;
            rustix::io::ioctl_fionbio(&end, true)?;
            Ok(end.into())
        };
        let (input, output) =
            (pipe(child.stdout.take().map(Into::into))?, pipe(child.stdin.take().map(Into::into))?);
        Ok(Link { to: to.clone(), client: self.clone(), child, input, output, log })
    }

    /// ssh silences a jump host when it is to keep the connection. One that it won't keep shows why
    /// the jump fails, if it still does.
    fn fault_of_jump(&self, to: &Destination) -> Option<Fault> {
        let once = Self { keeps_warm: false, may_ask: false, ..self.clone() };
        let link = self.keeps_warm.then(|| once.start(to, "info"))?.ok()?;
        let error = link.reader(&mut wait::until_interrupted).read_exact(&mut [0]).err()?;
        Some(link.fault(&error))
    }

    /// The socket of a connection to keep warm. Its name depends on the settings, so an edit of
    /// them takes effect at once. `None` leaves the matter to those settings.
    fn control_path(&self, to: &Destination) -> Option<String> {
        let settings = match &self.config {
            Some(config) if !self.for_person => fs::read(config).ok()?,
            _ => self.settings(to)?,
        };
        if settings.split(|&byte| byte == b'\n').any(|line| line.starts_with(b"controlpath ")) {
            return None;
        }
        let digest =
            Sha256::new_with_prefix(settings).chain_update(format!("{to} {}", self.for_person));
        let path = self.connections.join(hex::encode(&digest.finalize()[..8]));
        let usable =
            |path: &&str| path.len() <= MAX_CONTROL_PATH && !path.contains(['%', '"', '$', '\\']);
        let path = path.to_str().filter(usable)?;
        make_private_folder(Path::new(path).parent()?).ok()?;
        Some(path.to_owned())
    }
}

/// A running ssh. Dropping it ends it.
pub struct Link {
    pub to: Destination,
    client: Client,
    child: Child,
    input: File,
    output: File,
    /// What ssh and the remote program wrote to standard error.
    log: File,
}

impl Link {
    pub fn reader<'a>(&'a self, watch: Watch<'a>) -> Timed<'a> {
        Timed { file: &self.input, patience: PATIENCE, watch }
    }

    pub fn writer<'a>(&'a self, watch: Watch<'a>) -> Timed<'a> {
        Timed { file: &self.output, patience: PATIENCE, watch }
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
            return Fault { trouble: Trouble::Unreachable, why };
        }
        if !ended {
            return Fault { trouble: Trouble::Unreachable, why: format!("lost {to}: {error}") };
        }
        let mut status = None;
        let _ = wait::sleep(Duration::from_secs(2), &mut || {
            status = self.child.try_wait()?;
            status.map_or(Ok(()), |_| Err(ErrorKind::Other.into()))
        });
        let mut log = Vec::new();
        let _ = self.log.rewind().and_then(|()| (&self.log).take(1 << 20).read_to_end(&mut log));
        let log = String::from_utf8_lossy(&log);
        let tells = |line: &&str| !line.is_empty() && !IDLE.iter().any(|idle| line.contains(idle));
        let words: Vec<&str> = log.lines().map(str::trim).filter(tells).collect();
        let words = words[words.len().saturating_sub(2)..].join("; ");
        let said = |signs: &[&str]| signs.iter().any(|sign| log.contains(sign));
        let (trouble, why) = match status.and_then(|status| status.code()) {
            Some(127) => (
                Trouble::Unreachable,
                format!("{to} is not a DAGO host ({words}); its sshd needs ForceCommand"),
            ),
            Some(1) if words.is_empty() => (
                Trouble::Unreachable,
                format!("{to} ran nothing; is its login shell nologin? `dago doctor` there tells"),
            ),
            Some(1..=127) => (Trouble::Unreachable, format!("{to} failed: {words}")),
            _ if said(&["Connection refused", "connect failed"]) => {
                (Trouble::Closed, format!("can't reach {to}: {words}"))
            }
            _ if said(&LASTING) => (Trouble::Unreachable, format!("can't reach {to}: {words}")),
            _ if words.is_empty() => (Trouble::Dropped, format!("the connection to {to} was cut")),
            _ => (Trouble::Dropped, format!("the connection to {to} was cut: {words}")),
        };
        let by_jump = trouble == Trouble::Dropped && said(&[JUMP_CLOSED]);
        by_jump.then(|| self.client.fault_of_jump(&to)).flatten().unwrap_or(Fault { trouble, why })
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
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
