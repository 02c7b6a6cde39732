//! Resource limits, scheduling and the caps on shared budgets. Each is set to a value of DAGO's, so
//! that a program behaves the same whoever has started its jail.

use std::fs;

use anyhow::{Context, Result, ensure};
use dago_common::units::Size;
use dago_wire::control::Rlimit;
use nix::sys::resource::Resource::{self, *};
use nix::sys::resource::{RLIM_INFINITY, getrlimit, setrlimit};
use rustix::process::{getpriority_process, setpriority_process};

use crate::commands::{OPEN_FILES_OF_INIT, SPARE_PROCESSES};
use crate::{Machine, Spec};

const USUAL_STACK: u64 = 8 << 20;
/// These would only get in the way of the jail's own limits. Each has its option of `ulimit`.
const UNLIMITED: [(Resource, char); 4] =
    [(RLIMIT_AS, 'v'), (RLIMIT_DATA, 'd'), (RLIMIT_FSIZE, 'f'), (RLIMIT_CPU, 't')];
const NICE: i32 = 10;

/// Counts that the kernel charges to the account too, so that one jail could use them up for all.
const SHARED_BUDGETS: [(&str, u32); 5] = [
    ("max_user_namespaces", 0),
    ("max_inotify_instances", 8),
    ("max_inotify_watches", 2048),
    ("max_fanotify_groups", 0),
    ("max_fanotify_marks", 0),
];

/// Raises the caller's soft limits for DAGO itself, whose relay and shares may need many
/// descriptors, and which keeps a jail's files in memory.
pub fn lift_own_limits() -> Result<()> {
    for resource in UNLIMITED.map(|(resource, _)| resource).into_iter().chain([RLIMIT_NOFILE]) {
        let (_, hard) = getrlimit(resource)?;
        setrlimit(resource, hard, hard)?;
    }
    Ok(())
}

/// Only root can raise a hard limit, so a stack above the caller's can't be had.
pub(super) fn check(spec: &Spec) -> Result<()> {
    let (_, hard) = getrlimit(RLIMIT_STACK)?;
    ensure!(
        spec.stack.is_none_or(|stack| stack.0 <= hard),
        "the stack can't be above {}, the hard limit of whoever started DAGO; raise `ulimit -Hs` there, or ask for less",
        Size(hard)
    );
    Ok(())
}

/// A line for each of the caller's hard limits that will hold in the jail in place of DAGO's.
pub fn inherited_limits(spec: &Spec) -> Vec<String> {
    let own = [
        (RLIMIT_STACK, 's', spec.stack.map_or(USUAL_STACK, |stack| stack.0)),
        (RLIMIT_NOFILE, 'n', spec.open_files.into()),
    ];
    let wanted = UNLIMITED
        .map(|(resource, option)| (resource, option, RLIM_INFINITY))
        .into_iter()
        .chain(own);
    let lower = wanted
        .filter(|&(resource, _, wanted)| getrlimit(resource).is_ok_and(|(_, hard)| hard < wanted));
    let line = |(_, option, _)| {
        format!(
            "DAGO was started under a hard limit (`ulimit -H{option}`) that it can't raise, so that holds in the jail too"
        )
    };
    lower.map(line).collect()
}

/// The two limits of which the PID 1 of a sandbox has more than its commands.
pub(super) fn of_programs(spec: &Spec, has_cgroup: bool) -> [(Rlimit, u64); 2] {
    let within =
        |resource, wanted: u64| getrlimit(resource).map_or(wanted, |(_, hard)| wanted.min(hard));
    // One for PID 1. With a cgroup, one more, so that the cgroup is what refuses, and counts it.
    let processes = u64::from(spec.pids) + 1 + u64::from(has_cgroup);
    [
        (Rlimit::Processes, within(RLIMIT_NPROC, processes)),
        (Rlimit::OpenFiles, within(RLIMIT_NOFILE, spec.open_files.into())),
    ]
}

/// Runs in the jail.
pub(super) fn apply(spec: &Spec, machine: &Machine) -> Result<()> {
    let has_cgroup = machine.cgroup.is_some();
    for (budget, most) in SHARED_BUDGETS.into_iter().filter(|_| machine.has_own_proc()) {
        match fs::write(spec.own(&format!("/proc/sys/user/{budget}")), most.to_string()) {
            // A kernel that lacks the feature has no budget for it.
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
            written => written.with_context(|| format!("can't set {budget}"))?,
        }
    }
    let set = |resource, soft: u64, hard: u64| {
        let hard = hard.min(getrlimit(resource)?.1);
        setrlimit(resource, soft.min(hard), hard).with_context(|| format!("can't set {resource:?}"))
    };
    let [(_, processes), (_, open_files)] = of_programs(spec, has_cgroup);
    let (processes, open_files) = match spec.is_sandbox {
        true => (processes + SPARE_PROCESSES, open_files.max(OPEN_FILES_OF_INIT)),
        false => (processes, open_files),
    };
    if let Some(disk) = spec.disk {
        // One `fallocate` could otherwise take the host's whole disk between two looks.
        let most = disk.0.max(spec.storage.0).saturating_add(1 << 20);
        set(RLIMIT_FSIZE, most, most)?;
    }
    // A limit of 0 doesn't stop the kernel from piping a core to the host's handler; 1 does.
    let piped = fs::read("/proc/sys/kernel/core_pattern").is_ok_and(|to| to.starts_with(b"|"));
    for (resource, most) in [
        (RLIMIT_NPROC, processes),
        (RLIMIT_NOFILE, open_files),
        (RLIMIT_CORE, piped.into()),
        (RLIMIT_SIGPENDING, 1024),
        (RLIMIT_MSGQUEUE, 100 << 10),
        (RLIMIT_MEMLOCK, 64 << 10),
        (RLIMIT_NICE, 0),
        (RLIMIT_RTPRIO, 0),
        // Linux does nothing with these three here, but a program can read them.
        (RLIMIT_RSS, RLIM_INFINITY),
        (RLIMIT_LOCKS, RLIM_INFINITY),
        (RLIMIT_RTTIME, RLIM_INFINITY),
    ] {
        set(resource, most, most)?;
    }
    match spec.stack {
        Some(Size(bytes)) => set(RLIMIT_STACK, bytes, bytes)?,
        None => set(RLIMIT_STACK, USUAL_STACK, RLIM_INFINITY)?,
    }
    dago_sys::reset_personality();
    dago_sys::leave_real_time().context("can't leave the caller's real-time scheduling")?;
    setpriority_process(None, getpriority_process(None)?.max(NICE))?;
    Ok(())
}
