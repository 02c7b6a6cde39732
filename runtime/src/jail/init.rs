//! The jail's first process, from `clone` until it becomes the shim.
//!
//! It starts with the account's UID and every capability over the new namespaces. It must not
//! look at anything that the agent brought, and must reach `exec` with none of either.

use std::convert::Infallible;
use std::ffi::CString;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use dago_wire::control::{self, Channel, Notice, Order};
use nix::sched::CloneFlags;
use nix::sys::{prctl, signal::Signal};
use rustix::event::PollFlags;
use rustix::pipe::{PipeFlags, pipe_with};

use super::{Machine, Program, Spec, landlock, mounts, net, privileges, seccomp, shares};
use crate::sys;

/// Those that it makes itself. It starts in new user and PID namespaces.
pub(super) const NAMESPACES: CloneFlags = CloneFlags::CLONE_NEWNS
    .union(CloneFlags::CLONE_NEWIPC)
    .union(CloneFlags::CLONE_NEWUTS)
    .union(CloneFlags::CLONE_NEWCGROUP)
    .union(CloneFlags::CLONE_NEWNET);

pub(super) fn run(spec: &Spec, machine: &Machine, program: &Program, channel: &Channel) {
    let Err(error) = become_shim(spec, machine, program, channel);
    let _ = channel.send(&Notice::Failed(format!("{error:#}")), &[]);
}

fn become_shim(
    spec: &Spec,
    machine: &Machine,
    program: &Program,
    channel: &Channel,
) -> Result<Infallible> {
    // These need no ID map, so they overlap with its writing.
    nix::sched::unshare(NAMESPACES).context("can't make namespaces")?;
    nix::unistd::setsid()?;
    sys::signals::reset();
    mounts::detach_from_host()?;
    nix::unistd::sethostname(&spec.hostname[..spec.hostname.len().min(64)])?;
    let listeners = net::set_up(&spec.ports).context("can't set up the network")?;
    // With the account's UID still: a share may lie inside one of its private folders, and an
    // image does.
    let sources = shares::Sources::open(&spec.shares)?;
    let attachable = spec.attachable.chunks(1).map(shares::Sources::open).collect::<Result<_>>()?;
    let image = spec.image.as_ref().map(|image| File::open(&image.root)).transpose();
    let image = image.context("can't open the image; remove it and add it again")?;
    let shim = machine.shim.as_deref().and_then(super::shim::open);
    let Some((Order::Build, _)) = channel.receive()? else { bail!("the supervisor is gone") };

    privileges::take_identity(spec, &machine.ids)?;
    // Only now, since a change of UID clears it. The socket shows if the signal came too late.
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    ensure!(
        !crate::wait::ready(channel, PollFlags::RDHUP, Duration::ZERO)?,
        "the supervisor is gone"
    );

    let root = mounts::build_and_enter(
        spec,
        machine,
        shim,
        image.map(OwnedFd::from),
        sources,
        attachable,
    )?;
    // Made under the new UID, or the program could not open /dev/stdout.
    let pipes = replace_standard_streams(program.one_output)?;
    privileges::limit(spec, machine.cgroup.is_some())?;
    privileges::drop_all()?;
    landlock::restrict(&root).context("can't apply Landlock")?;
    let calls = seccomp::load(spec).context("can't load the seccomp filter")?;

    let outer = pipes.iter().chain([&root.proc, &root.storage]).chain(&root.shelf);
    let outer = outer.chain(&listeners).chain(&calls);
    channel.send(&Notice::Built, &outer.map(AsFd::as_fd).collect::<Vec<BorrowedFd>>())?;
    let strings =
        |texts: &[String]| texts.iter().cloned().map(CString::new).collect::<Result<Vec<_>, _>>();
    let arguments = strings(&[&["dago-shim".to_owned()], program.command].concat())?;
    let environment = strings(&program.environment)?;
    sys::keep_across_exec(channel, control::DESCRIPTOR)?;
    nix::unistd::execve(&CString::new(dago_wire::SHIM)?, &arguments, &environment)
        .context("can't start the shim")
}

/// Returns the outer ends.
fn replace_standard_streams(one_output: bool) -> Result<[OwnedFd; 3]> {
    let (stdin, to_stdin) = pipe_with(PipeFlags::CLOEXEC)?;
    let (from_stdout, stdout) = pipe_with(PipeFlags::CLOEXEC)?;
    let (from_stderr, stderr) = pipe_with(PipeFlags::CLOEXEC)?;
    rustix::stdio::dup2_stdin(&stdin)?;
    rustix::stdio::dup2_stdout(&stdout)?;
    rustix::stdio::dup2_stderr(if one_output { &stdout } else { &stderr })?;
    Ok([to_stdin, from_stdout, from_stderr])
}
