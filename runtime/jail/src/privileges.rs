//! What the jail's first process gives up. Each drop is checked afterwards.

use std::fs;

use anyhow::{Context, Result, ensure};
use caps::CapSet;
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::{Gid, Uid, getgroups, getresgid, getresuid, setgroups, setresgid, setresuid};
use rustix::process::{getpriority_process, setpriority_process};

use crate::ids::Ids;
use crate::{INSIDE_ID, Spec};

const NICE: i32 = 10;

/// Counts that the kernel charges to the account too, so that one jail could use them up for all.
const SHARED_BUDGETS: [(&str, u32); 5] = [
    ("max_user_namespaces", 0),
    ("max_inotify_instances", 8),
    ("max_inotify_watches", 2048),
    ("max_fanotify_groups", 0),
    ("max_fanotify_marks", 0),
];

/// Takes the leased UID and GID. Capabilities stay until [`drop_all`].
pub(super) fn take_identity(spec: &Spec, ids: &Ids) -> Result<()> {
    if !spec.keep_groups && !matches!(ids, Ids::Own) {
        setgroups(&[]).context("can't drop the supplementary groups")?;
        ensure!(getgroups()?.is_empty(), "supplementary groups remain");
    }
    let (uid, gid) = (Uid::from_raw(INSIDE_ID), Gid::from_raw(INSIDE_ID));
    setresgid(gid, gid, gid).context("can't take the agent's GID")?;
    setresuid(uid, uid, uid).context("can't take the agent's UID")?;
    let (uids, gids) = (getresuid()?, getresgid()?);
    ensure!(
        [uids.real, uids.effective, uids.saved] == [uid; 3]
            && [gids.real, gids.effective, gids.saved] == [gid; 3],
        "the account's IDs remain"
    );
    // After the change, so that the keyring counts toward the new UID's quota.
    match dago_sys::join_new_keyring() {
        // The kernel has no keyrings, or an outer filter keeps them from the agent too.
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOSYS | libc::EPERM)) => Ok(()),
        joined => joined.context("can't leave the caller's keyring"),
    }
}

/// Sets the resource limits, the priority, and the caps on shared budgets.
pub(super) fn limit(spec: &Spec, has_cgroup: bool) -> Result<()> {
    for (budget, most) in SHARED_BUDGETS {
        match fs::write(format!("/proc/sys/user/{budget}"), most.to_string()) {
            // A kernel that lacks the feature has no budget for it.
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
            written => written.with_context(|| format!("can't set {budget}"))?,
        }
    }
    // One for PID 1. With a cgroup, one more, so that the cgroup is what refuses, and counts it.
    let processes = u64::from(spec.pids) + 1 + u64::from(has_cgroup);
    // A limit of 0 doesn't stop the kernel from piping a core to the host's handler; 1 does.
    let piped = fs::read("/proc/sys/kernel/core_pattern").is_ok_and(|to| to.starts_with(b"|"));
    for (resource, most) in [
        (Resource::RLIMIT_NPROC, processes),
        (Resource::RLIMIT_NOFILE, spec.open_files.into()),
        (Resource::RLIMIT_CORE, piped.into()),
        (Resource::RLIMIT_SIGPENDING, 1024),
        (Resource::RLIMIT_MSGQUEUE, 100 << 10),
        (Resource::RLIMIT_MEMLOCK, 64 << 10),
        (Resource::RLIMIT_NICE, 0),
        (Resource::RLIMIT_RTPRIO, 0),
    ] {
        let most = most.min(getrlimit(resource)?.1);
        setrlimit(resource, most, most).with_context(|| format!("can't set {resource:?}"))?;
    }
    setpriority_process(None, getpriority_process(None)?.max(NICE))?;
    Ok(())
}

/// Gives up every capability, and every way to gain one.
pub(super) fn drop_all() -> Result<()> {
    // By number, since the kernel may know capabilities that the crate does not.
    let every = || (0..64).map(|bit| rustix::thread::CapabilitySet::from_bits_retain(1 << bit));
    for capability in every() {
        if rustix::thread::remove_capability_from_bounding_set(capability).is_err() {
            break;
        }
    }
    for set in [CapSet::Ambient, CapSet::Inheritable, CapSet::Effective, CapSet::Permitted] {
        caps::clear(None, set)?;
    }
    prctl::set_no_new_privs()?;

    let held = rustix::thread::capabilities(None)?;
    let mut bounding =
        every().map_while(|one| rustix::thread::capability_is_in_bounding_set(one).ok());
    ensure!(
        (held.permitted | held.inheritable).is_empty() && !bounding.any(|has| has),
        "capabilities remain"
    );
    Ok(())
}
