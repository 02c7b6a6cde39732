//! Where sshd hands a connection to DAGO: `dago-run` as its forced command.
//!
//! It runs as the account, for anyone whose key sshd has accepted. It learns that key, refuses a
//! revoked one, and then serves a protocol, scp or SFTP, or lets one of [`VERBS`] through. No
//! request ever reaches a shell.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Error, Result, anyhow};
use dago_agent::{Certificate, Id, Key};
use dago_archive::scan;
use dago_common::text::say;
use dago_common::wait::{Paced, Timed};
use dago_transport::{scp, sftp};

use crate::journey::{arrival, protocol, serve};
use crate::{Home, Host, sandbox};

/// All that a person can ask with stock ssh. The first is meant if no command is given.
pub const VERBS: [&str; 10] =
    ["run", "submit", "status", "wait", "fetch", "kill", "rm", "trail", "ls", "info"];

/// How long an upload may stall or trickle while it holds a place in the queue.
const PATIENCE: Duration = Duration::from_secs(300);

/// Reads and answers what a person has typed. Both return the exit status.
pub trait Verbs {
    /// The first of `words` is one of [`VERBS`].
    fn answer(&self, words: &[&str], session: Session) -> Result<u8>;

    /// It is not, so they get only words of help.
    fn explain(&self, words: &[&str]) -> u8;
}

/// A caller whose key is known and not revoked.
pub struct Session<'a> {
    pub host: &'a Host,
    pub key: Key,
    input: &'a mut dyn Read,
}

impl Session<'_> {
    /// Takes the archive that the caller sends.
    pub fn submit(self) -> Result<Id> {
        arrival::submit(self.host, self.key, "agent", self.input)
    }
}

/// Serves the request that sshd has put in the environment, and returns the exit status.
pub fn serve(home: Home, load: impl Fn(Home) -> Result<Host>, verbs: &dyn Verbs) -> Result<u8> {
    let login = dago_transport::callers_key();
    let command =
        std::env::var_os("SSH_ORIGINAL_COMMAND").unwrap_or_default().to_string_lossy().into_owned();
    let stdin = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let watch = &mut || Ok(());
    let mut input = BufReader::with_capacity(
        64 << 10,
        Timed { file: &stdin, patience: PATIENCE, watch }.paced(),
    );
    // Each conversation reads the settings anew, so a session that stays outlasts no revocation.
    loop {
        let (host, caller) = identify(&home, &load, &login);
        let explain = |error: Error| match error.downcast_ref::<io::Error>() {
            Some(cause) if cause.kind() == io::ErrorKind::BrokenPipe => error,
            _ => anyhow!(host.for_sender(&error)),
        };
        if command != protocol::COMMAND {
            return answer(&host, caller, &command, (input, stdout), verbs).map_err(explain);
        }
        let stays = serve::converse(&host, caller, &mut input, &stdout).map_err(explain)?;
        if !stays || !input.fill_buf().is_ok_and(|next| !next.is_empty()) {
            return Ok(0);
        }
    }
}

/// The host as it is set now, and the caller's key or why it can't be served.
fn identify(
    home: &Home,
    load: impl Fn(Home) -> Result<Host>,
    login: &Result<(Key, Option<Certificate>)>,
) -> (Host, Result<Key>) {
    let (host, loaded) = load(home.clone())
        .map_or_else(|why| (Host::unconfigured(home.clone()), Err(why)), |host| (host, Ok(())));
    let caller = login.as_ref().map_err(|why| anyhow!("{why:#}")).and_then(|(key, certificate)| {
        loaded?;
        host.spool.host_id()?;
        let noted = host.note_login(*key, certificate.as_ref());
        noted.inspect_err(|why| host.refused(*key, None, why)).map(|()| *key)
    });
    (host, caller)
}

fn answer(
    host: &Host,
    caller: Result<Key>,
    command: &str,
    (mut input, stdout): (BufReader<Paced>, File),
    verbs: &dyn Verbs,
) -> Result<u8> {
    let caller = caller.and_then(|key| {
        host.config
            .check_not_revoked(key)
            .inspect_err(|why| host.refused(key, None, why))
            .map(|()| key)
    });
    if command == dago_wire::sandbox::SSH_COMMAND {
        let caller = caller.map(|key| (host.home.clone(), sandbox::Owner::Key(key)));
        return sandbox::relay::serve(caller.map_err(|why| anyhow!(host.for_sender(&why))))
            .map(|()| 0);
    }
    let key = caller?;
    if scp::is_upload(command) {
        let most = scan::most_bytes(host.storage_limit(key)?);
        let upload = &mut |name: &str, body: &mut dyn Read| {
            arrival::submit(host, key, name, body)
                .map(|id| say(format_args!("{name} is journey {id}")))
        };
        return Ok(u8::from(!scp::serve(input, stdout, most, upload)?));
    }
    if is_sftp(command) {
        let upload =
            &mut |name: &str, body: &mut dyn Read| arrival::submit(host, key, name, body).map(drop);
        return sftp::serve(input, stdout, upload).map(|()| 0);
    }
    let words: Vec<&str> = command.split_whitespace().collect();
    let words = if words.is_empty() { &VERBS[..1] } else { &words };
    if VERBS.contains(&words[0]) {
        return verbs.answer(words, Session { host, key, input: &mut input });
    }
    if !words[0].starts_with('-') {
        host.refused(key, None, &anyhow!("no such verb: {command}"));
    }
    Ok(verbs.explain(words))
}

/// sshd passes on whatever its `Subsystem sftp` line says, such as `/usr/lib/openssh/sftp-server`.
fn is_sftp(command: &str) -> bool {
    command.split_whitespace().next().is_some_and(|program| program.contains("sftp"))
}
