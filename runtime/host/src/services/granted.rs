//! Runs a granted command: a program of the host's, outside the jail, under the account's UID.
//! What the agent gives it is only ever an argument or its standard input.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use dago_agent::Envelope;
use dago_common::disk::in_memory;
use dago_common::wait;
use dago_rules::{Service, Trust};
use rustix::event::PollFlags;
use rustix::process::{Pid, PidfdFlags, Signal};

use super::keys;
use crate::{Home, Host};

/// Returns when one of the descriptors is ready, or soon anyway. An error ends the command.
pub type Attend<'a> = &'a mut dyn FnMut(&[BorrowedFd]) -> io::Result<()>;

pub struct Call<'a> {
    pub arguments: &'a [&'a [u8]],
    pub input: &'a [u8],
    /// Who is calling, and from where.
    pub environment: Vec<(&'static str, String)>,
}

#[derive(Default)]
pub struct Reply {
    pub status: u8,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

/// The command, with all that it starts in its process group.
struct Group(Child);

impl Group {
    fn end(&mut self) -> io::Result<std::process::ExitStatus> {
        let _ = rustix::process::kill_process_group(Pid::from_child(&self.0), Signal::KILL);
        self.0.wait()
    }
}

pub fn run(home: &Home, service: &Service, call: Call, attend: Attend) -> Result<Reply> {
    let mut input = in_memory()?;
    input.write_all(if service.stdin { call.input } else { &[] })?;
    input.rewind()?;
    let mut command = Command::new(&service.command[0]);
    command
        .args(&service.command[1..])
        .args(call.arguments.iter().map(|word| OsStr::from_bytes(word)));
    command.env_clear().envs(surroundings(home)).envs(call.environment).current_dir(&home.config);
    command.stdin(input).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
    dago_sys::end_with_us(&mut command);
    let mut group =
        Group(command.spawn().context("the host can't start it; tell the host's owner")?);
    let collected = collect(&mut group.0, service, attend);
    let status = group.end()?;
    let [stdout, stderr] = collected?;
    let status = status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8;
    Ok(Reply { status, stdout, stderr })
}

fn collect(child: &mut Child, service: &Service, attend: Attend) -> Result<[Vec<u8>; 2]> {
    let process = rustix::process::pidfd_open(Pid::from_child(child), PidfdFlags::empty())?;
    let ends = [child.stdout.take().map(OwnedFd::from), child.stderr.take().map(OwnedFd::from)];
    ends.iter().flatten().try_for_each(|end| rustix::io::ioctl_fionbio(end, true))?;
    let (mut pipes, mut output) = (ends.map(|end| end.map(File::from)), [Vec::new(), Vec::new()]);
    let start = Instant::now();
    loop {
        // First, so that all that it wrote before its end is read.
        let has_ended = wait::ready(&process, PollFlags::IN, Duration::ZERO)?;
        for (slot, bytes) in pipes.iter_mut().zip(&mut output) {
            let room = (service.max_output.0 + 1).saturating_sub(bytes.len() as u64);
            match slot.as_ref().map(|pipe| pipe.take(room).read_to_end(bytes)) {
                Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => {}
                _ => *slot = None,
            }
        }
        let (length, most) = (output[0].len() + output[1].len(), service.max_output);
        ensure!(length as u64 <= most.0, "it was stopped at its output limit of {most}");
        if has_ended {
            return Ok(output);
        }
        ensure!(
            start.elapsed() < service.time.0,
            "it was stopped at its time limit of {}",
            service.time
        );
        let open = pipes.iter().flatten().map(File::as_fd);
        attend(&open.chain([process.as_fd()]).collect::<Vec<_>>())?;
    }
}

/// Only what this host has checked for itself.
pub fn identity(
    host: &Host,
    trust: &Trust,
    envelope: &Envelope,
    attempt: u32,
) -> Vec<(&'static str, String)> {
    let config = &host.config;
    let name = trust.owner.and_then(|key| config.party(key)).map(|(name, _)| name.to_owned());
    let variables = [
        ("DAGO_HOST", Some(config.name.clone())),
        (
            "DAGO_RECIPIENT",
            keys::host_identity(&host.home).ok().map(|own| own.to_public().to_string()),
        ),
        ("DAGO_ID", Some(envelope.id().to_string())),
        ("DAGO_HOP", Some(envelope.hop.to_string())),
        ("DAGO_ATTEMPT", Some(attempt.to_string())),
        ("DAGO_TIER", Some(trust.tier.clone())),
        ("DAGO_SIGNER", trust.signer.map(|key| key.to_string())),
        ("DAGO_OWNER", trust.owner.map(|key| key.to_string())),
        ("DAGO_OWNER_NAME", name),
    ];
    variables.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}

/// Enough for it to run `dago` on this host's home.
fn surroundings(home: &Home) -> Vec<(&'static str, OsString)> {
    let mut path = OsString::from("/usr/local/bin:/usr/bin:/bin");
    if let Some(ours) = std::env::current_exe().ok().as_deref().and_then(Path::parent) {
        path = [ours.as_os_str(), &path].join(":".as_ref());
    }
    let mut variables = vec![("PATH", path), ("LANG", "C.UTF-8".into())];
    variables.extend(dago_common::lookup::home_folder().map(|folder| ("HOME", folder.into())));
    let parent = |folder: &Path| folder.parent().unwrap_or(folder).into();
    match home.config == home.state {
        true => variables.push(("DAGO_HOME", home.config.clone().into())),
        false => variables.extend([
            ("XDG_CONFIG_HOME", parent(&home.config)),
            ("XDG_STATE_HOME", parent(&home.state)),
        ]),
    }
    variables
}
