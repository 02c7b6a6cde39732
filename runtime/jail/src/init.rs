//! The jail's first process, from `clone` until it becomes the shim.
//!
//! It starts with the account's UID and every capability over the new namespaces. It must not
//! look at anything that a program brings, and must reach `exec` with none of either.

use std::convert::Infallible;
use std::ffi::CString;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use dago_wire::control::{self, Channel, Notice, Order};
use nix::sched::CloneFlags;
use nix::sys::prctl;
use nix::sys::signal::Signal;
use rustix::event::PollFlags;

use crate::host_image::HostImage;
use crate::observation::Facts;
use crate::scratch::Places;
use crate::{Machine, Spec, landlock, mounts, net, privileges, rlimits, seccomp, shares};

/// Those that it makes itself. It starts in new user and PID namespaces.
pub(super) const NAMESPACES: CloneFlags = CloneFlags::CLONE_NEWNS
    .union(CloneFlags::CLONE_NEWIPC)
    .union(CloneFlags::CLONE_NEWUTS)
    .union(CloneFlags::CLONE_NEWCGROUP)
    .union(CloneFlags::CLONE_NEWNET);

/// What the supervisor has made ready.
#[derive(Clone, Copy)]
pub(super) struct Prepared<'a> {
    pub places: &'a Places,
    /// Only a jail with secrets has them.
    pub certificates: Option<&'a [u8]>,
    /// Only a jail that observes has them.
    pub facts: Option<&'a Facts>,
    /// The UID and GID to take.
    pub ids: (u32, u32),
}

pub(super) fn run(spec: &Spec, machine: &Machine, prepared: Prepared, channel: &Channel) {
    let Err(error) = become_shim(spec, machine, prepared, channel);
    let _ = channel.send(&Notice::Failed(format!("{error:#}")), &[]);
}

fn become_shim(
    spec: &Spec,
    machine: &Machine,
    Prepared { places, certificates, facts, ids }: Prepared,
    channel: &Channel,
) -> Result<Infallible> {
    facts.map(Facts::carry_over).transpose()?;
    // These need no ID map, so they overlap with its writing.
    nix::sched::unshare(NAMESPACES).context("can't make namespaces")?;
    nix::unistd::setsid()?;
    dago_sys::signals::reset();
    mounts::detach_from_host()?;
    let view = facts.map(Facts::open).transpose().context("can't show the machine")?;
    if view.is_none() {
        nix::unistd::sethostname(&spec.hostname[..spec.hostname.len().min(64)])?;
    }
    let listeners = net::set_up(&spec.reach).context("can't set up the network")?;
    // With the account's UID still: a share may lie inside one of its private folders, and an
    // image does.
    let sources = shares::Sources::open(&spec.shares)?;
    let attachable = spec.attachable.chunks(1).map(shares::Sources::open).collect::<Result<_>>()?;
    let host_image = (spec.layers.is_empty() && view.is_none())
        .then(HostImage::find)
        .transpose()
        .context("can't read the host's /etc")?;
    // A bind would show as one more mount of the machine's disk.
    let shim = machine.shim.as_deref().filter(|_| view.is_none()).and_then(super::shim::open);
    let Some((Order::Build, _)) = channel.receive()? else { bail!("the supervisor is gone") };
    // The copies are made by now.
    let folders = places.open()?;

    privileges::take_identity(spec, &machine.ids, ids)?;
    // Only now, since a change of UID clears it. The socket shows if the signal came too late.
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    ensure!(
        !dago_common::wait::ready(channel, PollFlags::RDHUP, Duration::ZERO)?,
        "the supervisor is gone"
    );

    let parts =
        mounts::Parts { shim, host_image, folders, certificates, sources, attachable, view };
    let root = mounts::build_and_enter(spec, machine, parts)?;
    replace_standard_streams()?;
    rlimits::apply(spec, machine)?;
    if spec.is_root && machine.has_own_proc() {
        // In its own network namespace, as in a container's.
        std::fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")?;
        // Some limits of the IPC namespace are open to its UID 0, with no capability.
        mounts::bind_read_only("/proc/sys", "/proc/sys")?;
    }
    privileges::drop_all(spec, &machine.ids)?;
    landlock::restrict(spec, &root).context("can't apply Landlock")?;
    let calls = seccomp::load(spec).context("can't load the seccomp filter")?;

    let outer = [&root.proc, &root.storage, &root.terminals].into_iter().chain(&root.copies);
    let outer = outer.chain(&root.attachments).chain(&listeners).chain(&calls);
    channel.send(&Notice::Built, &outer.map(AsFd::as_fd).collect::<Vec<BorrowedFd>>())?;
    dago_sys::keep_across_exec(channel, control::DESCRIPTOR)?;
    nix::unistd::execve(&CString::new(spec.own(dago_wire::SHIM))?, &[c"dago-shim"], &[c""; 0])
        .context("can't start the shim")
}

/// Each program gets streams of its own, and the caller's must not reach the jail.
fn replace_standard_streams() -> Result<()> {
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    Ok(rustix::stdio::dup2_stderr(&null)?)
}
