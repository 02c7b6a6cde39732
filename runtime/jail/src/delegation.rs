//! Finds a cgroup under which the account may make its own, with memory and pids enabled, and cpu
//! if that can be had.

use std::fmt::Display;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, statfs};
use nix::unistd::geteuid;

use crate::diagnosis::{Cause, quoted};
use crate::ids::account_name;
use crate::logout;
use crate::systemd::Request;

pub(super) const ROOT: &str = "/sys/fs/cgroup";
const NEEDED: [&str; 2] = ["memory", "pids"];

/// The error says why there is none, and how to get one.
pub(super) fn find() -> Result<PathBuf> {
    require_v2()?;
    let own = cgroup_of("self")?;
    // Slurm finds and limits a job's processes by its cgroup, so we must stay in that.
    ensure!(
        !super::job::is_of_a_job(&own),
        Cause::NoDelegation.told(
            "a Slurm job has no cgroup to hand on",
            "have Slurm's cgroup.conf constrain memory and cores"
        )
    );
    if let Some(parent) = arrangeable_parent(&own)
        && enable_controllers(parent).is_ok()
    {
        return Ok(parent.to_owned());
    }
    let top = if is_delegated(&own) { own } else { ask_systemd()? };
    vacate_and_enable(&top)?;
    Ok(top)
}

/// What [`find`] would come to in `cgroup`. `None` if it would have to ask systemd.
pub(super) fn predict(cgroup: &Path) -> Option<Result<&Path>> {
    let parent = arrangeable_parent(cgroup).filter(|parent| require(parent, &NEEDED).is_ok());
    require_v2().ok()?;
    parent.or(is_delegated(cgroup).then_some(cgroup)).map(|top| require(top, &NEEDED).map(|()| top))
}

/// Fails if the jails under `top` can't be held to a share of the CPUs.
pub(super) fn require_cpu(top: &Path) -> Result<()> {
    require(top, &["cpu"])
}

pub(super) fn require_v2() -> Result<()> {
    ensure!(
        statfs(ROOT).is_ok_and(|found| found.filesystem_type() == CGROUP2_SUPER_MAGIC),
        Cause::CgroupV1.told(
            format!("{ROOT} is not cgroup v2"),
            "boot with systemd.unified_cgroup_hierarchy=1 on the kernel's command line",
        )
    );
    Ok(())
}

/// Where systemd keeps `process`, which is a PID or `self`.
pub(super) fn cgroup_of(process: impl Display) -> Result<PathBuf> {
    let lines = fs::read_to_string(format!("/proc/{process}/cgroup"))?;
    let after = |mark| lines.lines().find_map(|line| Some(line.split_once(mark)?.1));
    let on_v1 = after(":name=systemd:/").filter(|_| require_v2().is_err());
    let path = on_v1.or_else(|| after("0::/"));
    Ok(Path::new(ROOT).join(path.context("the process has no cgroup")?))
}

pub(super) fn has_systemd() -> bool {
    Path::new("/run/systemd/system").exists()
}

/// A slice is systemd's to arrange, even where its files are ours.
fn arrangeable_parent(cgroup: &Path) -> Option<&Path> {
    let parent = cgroup.parent().filter(|parent| parent.starts_with(ROOT) && is_ours(parent))?;
    parent.extension().is_none_or(|kind| kind != "slice").then_some(parent)
}

fn is_ours(cgroup: &Path) -> bool {
    let procs = cgroup.join("cgroup.procs");
    rustix::fs::access(&procs, rustix::fs::Access::WRITE_OK).is_ok()
}

/// Whether `cgroup` was handed to us to arrange, the processes in it included.
fn is_delegated(cgroup: &Path) -> bool {
    let marked = |name| rustix::fs::getxattr(cgroup, name, &mut [0; 8]).is_ok();
    let owner = |path: &Path| fs::metadata(path).map(|found| found.uid()).ok();
    is_ours(cgroup)
        && (marked("user.delegate")
            || marked("trusted.delegate")
            || owner(cgroup) != owner(&cgroup.join(".."))
            || !has_systemd())
}

fn enable_controllers(cgroup: &Path) -> std::io::Result<()> {
    let has_cpu = lacking(&cgroup.join("cgroup.controllers"), &["cpu"])?.is_none();
    let wanted = Vec::from_iter(NEEDED.into_iter().chain(has_cpu.then_some("cpu")));
    let control = cgroup.join("cgroup.subtree_control");
    match lacking(&control, &wanted)? {
        None => Ok(()),
        // In one write: cpu and pids alone would make a populated cgroup threaded.
        Some(_) => fs::write(control, format!("+{}", wanted.join(" +"))),
    }
}

fn lacking<'a>(list: &Path, wanted: &[&'a str]) -> std::io::Result<Option<&'a str>> {
    let listed = fs::read_to_string(list)?;
    Ok(wanted.iter().copied().find(|wanted| !listed.split_whitespace().any(|has| has == *wanted)))
}

fn require(top: &Path, controllers: &[&str]) -> Result<()> {
    let Some(controller) = lacking(&top.join("cgroup.controllers"), controllers)? else {
        return Ok(());
    };
    let mut units = top.iter().filter_map(|unit| unit.to_str());
    // The outermost counts: an account's own systemd can pass on only what it was given.
    let fix = match units.find(|unit| unit.ends_with(".service")) {
        Some(unit) => format!(
            "as root, run `systemctl edit {}`, put `Delegate=cpu memory pids` under [Service], and \
             restart that unit",
            quoted(unit)
        ),
        None => "have `+cpu +memory +pids` written to cgroup.subtree_control above it".to_owned(),
    };
    let what = format!("the {controller} controller is not delegated to {}", top.display());
    bail!(Cause::ControllerNotDelegated.told(what, fix))
}

/// A cgroup with controllers enabled can hold no process, so those in `top` move to a leaf.
fn vacate_and_enable(top: &Path) -> Result<()> {
    require(top, &NEEDED)?;
    let leaf = top.join("main");
    for _ in 0..100 {
        match enable_controllers(top) {
            Err(error) if error.kind() == ErrorKind::ResourceBusy => {}
            done => return done.with_context(|| format!("can't set up {}", top.display())),
        }
        fs::create_dir_all(&leaf)?;
        for pid in fs::read_to_string(top.join("cgroup.procs"))?.lines() {
            // It may have ended since.
            let _ = fs::write(leaf.join("cgroup.procs"), pid);
        }
    }
    bail!("can't move the processes of {} to a leaf", top.display())
}

/// From a login's scope an account can reach no other cgroup, but systemd can move it to one.
fn ask_systemd() -> Result<PathBuf> {
    let scope = format!("dago-{}-{:08x}.scope", std::process::id(), fastrand::u32(..));
    let undelegated = |why: &str| {
        Cause::NoDelegation.told(format!("no cgroup is delegated: {why}"), way_to_delegation())
    };
    ensure!(has_systemd(), undelegated("there is no systemd to ask for one"));
    // A scope ends with the account's last login unless that lingers, and a host that has no bus may
    // have waived the one protection and not the other.
    let has_bus =
        geteuid().is_root() || Path::new(&format!("/run/user/{}/bus", geteuid())).exists();
    ensure!(
        has_bus || logout::ends_the_manager().is_none(),
        undelegated("the account has no session bus, and does not linger")
    );
    let refused = |why: anyhow::Error| undelegated(&format!("systemd gave none ({why:#})"));
    let mut request = Request::scope(&scope).map_err(refused)?;
    let asked = Instant::now();
    while asked.elapsed() < Duration::from_secs(30) {
        let own = cgroup_of("self")?;
        if own.ends_with(&scope) {
            return Ok(own);
        }
        request.wait().map_err(refused)?;
    }
    bail!(undelegated(&format!("systemd did not move us to {scope}")))
}

fn way_to_delegation() -> String {
    match has_systemd() {
        true => format!(
            "run DAGO in a unit with Delegate=yes, or run `loginctl enable-linger {}`",
            quoted(account_name())
        ),
        false => "start DAGO in a cgroup that the account may write to".to_owned(),
    }
}
