//! Sandboxes, from the host's side. Each has one process of its own ([`life`]) that listens on a Unix
//! socket. [`open`] takes a client's opening and leads it there.

mod folder;
pub mod life;
mod place;
pub mod relay;

use std::io::{ErrorKind, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use dago_agent::Key;
use dago_common::disk::Damaged;
use dago_common::text;
use dago_wire::sandbox::{
    self as protocol, Ask, Cause, Creation, Decoder, Frame, Opening, Purpose, SANDBOX, Tell,
    VERSION,
};
use rustix::process::{Signal, kill_process};

use self::folder::{Folder, Found};
pub use self::folder::{Record, taken};
use crate::Home;
use crate::spool::Spool;

/// With the folder's descriptor before it, it fits the address of a Unix socket.
const MAX_NAME: usize = 63;
/// How long a sandbox has to end in good order.
const REMOVAL_PATIENCE: Duration = Duration::from_secs(10);

/// Whose sandboxes a client can see.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Owner {
    /// The account's own, from this machine or through a plain login.
    Account,
    Key(Key),
}

pub enum Answer {
    /// The sandbox speaks on from here.
    Connected(UnixStream),
    /// There is no more to say than this.
    Told(Tell),
}

/// An error that has a [`Cause`] of its own.
#[derive(Debug)]
pub struct Refusal(pub Cause, pub String);

impl std::error::Error for Refusal {}

impl std::fmt::Display for Refusal {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.1.fmt(out)
    }
}

fn cause_of(error: &anyhow::Error) -> Cause {
    let usual =
        if error.is::<crate::disclosure::ForOwner>() { Cause::Denied } else { Cause::Failed };
    error.downcast_ref::<Refusal>().map_or(usual, |refusal| refusal.0)
}

pub(crate) fn refusal(error: &anyhow::Error) -> Tell {
    Tell::Refused { cause: cause_of(error), message: format!("{error:#}") }
}

pub fn check_name(name: &str) -> Result<()> {
    ensure!(
        text::is_plain_name(name) && name.len() <= MAX_NAME,
        "{name:.80?} can't be a sandbox's name; use up to {MAX_NAME} letters, digits, `.`, `_` and \
         `-`, with no `.` or `-` first"
    );
    Ok(())
}

pub fn open(home: &Home, owner: Owner, opening: &Opening) -> Answer {
    let folder = Folder::of(home, owner);
    let answer = match &opening.purpose {
        _ if opening.version != VERSION => Err(other_version(opening.version)),
        Purpose::Create(creation) => check_name(&creation.name)
            .and_then(|()| start(home, owner, opening))
            .map(Answer::Connected),
        Purpose::Attach { name } => folder.find(name).map(|found| match found {
            Found::Alive(socket) => Answer::Connected(socket),
            Found::Ended(end) => Answer::Told(Tell::Ended(end)),
        }),
        Purpose::Remove { name } => remove(&folder, name).map(Answer::Told),
        Purpose::Snapshots { remove } => {
            let key = if let Owner::Key(key) = owner { Some(key) } else { None };
            crate::snapshots::remove_and_list(home, key, remove)
                .map(|images| Answer::Told(Tell::Images { images }))
        }
        Purpose::List => folder.records().map(|(records, damaged)| {
            let sandboxes = records.iter().map(Record::listed).collect();
            Answer::Told(Tell::Listing { sandboxes, damaged: damaged.into_keys().collect() })
        }),
    };
    answer.unwrap_or_else(|error| Answer::Told(refusal(&error)))
}

fn other_version(theirs: u32) -> anyhow::Error {
    let words = format!(
        "DAGO is too old here: it speaks version {VERSION} of the sandbox protocol, and the client \
         version {theirs}; upgrade it"
    );
    Refusal(Cause::Version, words).into()
}

/// `dago-run` is the smaller program, and a sandbox keeps it in memory.
pub(crate) fn program() -> PathBuf {
    let Some(own) = std::env::current_exe().ok().filter(|path| path.exists()) else {
        return "/proc/self/exe".into();
    };
    Some(own.with_file_name("dago-run")).filter(|beside| beside.exists()).unwrap_or(own)
}

fn start(home: &Home, owner: Owner, opening: &Opening) -> Result<UnixStream> {
    let (mut ours, theirs) = UnixStream::pair()?;
    let mut command = Command::new(program());
    command.arg0("dago-run").arg(life::FLAG).arg(&home.config).arg(&home.state);
    // `srun` goes by the caller's environment. The jail sees none of it.
    let is_job = owner == Owner::Account
        && matches!(&opening.purpose, Purpose::Create(Creation { slurm: Some(_), .. }));
    if !is_job {
        command.env_clear().envs(dago_common::environment::fixed());
    }
    let shows_progress = is_job && std::io::IsTerminal::is_terminal(&std::io::stderr());
    command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
    command.stderr(if shows_progress { Stdio::inherit() } else { Stdio::null() });
    if owner == Owner::Account {
        let passed = [
            "HTTPS_PROXY",
            "https_proxy",
            "NO_PROXY",
            "no_proxy",
            "SSL_CERT_FILE",
            dago_transport::slurm::NODE_NAME,
        ];
        command.envs(passed.into_iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
    }
    if let Owner::Key(key) = owner {
        command.arg(key.to_string());
        Spool::at(home.spool()).error_log().map(|log| command.stderr(log)).ok();
    }
    dago_sys::spawn_detached(&mut command).context("can't start the sandbox's supervisor")?;
    drop(command);
    ours.write_all(&protocol::encode(SANDBOX, opening)?)?;
    Ok(ours)
}

fn remove(folder: &Folder, name: &str) -> Result<Tell> {
    let socket = match folder.find(name)? {
        Found::Alive(socket) => socket,
        Found::Ended(end) if end.reason == "removed" => return Err(folder::missing(name)),
        Found::Ended(end) => return Ok(Tell::Ended(end)),
    };
    socket.set_read_timeout(Some(REMOVAL_PATIENCE))?;
    let _ = (&socket).write_all(&protocol::encode(SANDBOX, &Ask::Remove)?);
    let mut decoder = Decoder::default();
    loop {
        while let Some((_, Frame::Message(body))) = decoder.frame()? {
            if let ended @ Tell::Ended(_) = protocol::parse(body)? {
                return Ok(ended);
            }
        }
        match decoder.read(&socket) {
            Ok(1..) => {}
            // Its jail dies with it, and the socket closes.
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                kill_process(rustix::net::sockopt::socket_peercred(&socket)?.pid, Signal::KILL)?;
            }
            Ok(0) | Err(_) => break,
        }
    }
    match folder.find(name)? {
        Found::Ended(end) => Ok(Tell::Ended(end)),
        Found::Alive(_) => anyhow::bail!("another sandbox has taken the name {name} meanwhile"),
    }
}

pub(crate) fn claim_own(
    home: &Home,
    record: &Record,
) -> Result<(folder::Claim, std::os::unix::net::UnixListener)> {
    Folder::of(home, Owner::Account).claim(record)
}

/// Lets the account's own list of endings answer for a sandbox that was on another machine.
pub fn remember_end(home: &Home, name: &str, end: &protocol::End) -> Result<()> {
    Folder::of(home, Owner::Account).remember(name, end)
}

/// Those of every owner, for the administrator.
pub fn all(home: &Home) -> Vec<Record> {
    Folder::all(home).iter().flat_map(|folder| folder.records().unwrap_or_default().0).collect()
}

/// The records that [`all`] has to leave out.
pub(crate) fn damaged(home: &Home) -> Vec<Damaged> {
    let of = |folder: &Folder| folder.records().unwrap_or_default().1.into_values();
    Folder::all(home).iter().flat_map(of).collect()
}

/// Ends the one sandbox whose ID starts with `prefix`, for the administrator. Returns whether there
/// was one. A prefix that is shorter than `dago ps` shows is taken for a journey's.
pub fn kill(home: &Home, prefix: &str) -> Result<bool> {
    let is_meant = |record: &Record| prefix.len() >= 8 && record.id.as_str().starts_with(prefix);
    let Some(record) = all(home).into_iter().find(is_meant) else { return Ok(false) };
    remove(&Folder::of(home, record.key.map_or(Owner::Account, Owner::Key)), &record.name)
        .map(|_| true)
}
