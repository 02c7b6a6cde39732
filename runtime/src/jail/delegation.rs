//! Finds a cgroup under which the account may make its own, with cpu, memory and pids enabled.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, statfs};
use nix::unistd::geteuid;

use super::ids::account_name;

pub(super) const ROOT: &str = "/sys/fs/cgroup";
const CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];

/// The error says why there is none, and how to get one.
pub(super) fn find() -> Result<PathBuf> {
    ensure!(
        statfs(ROOT).is_ok_and(|found| found.filesystem_type() == CGROUP2_SUPER_MAGIC),
        "{ROOT} is not cgroup v2; boot with systemd.unified_cgroup_hierarchy=1"
    );
    let own = own_cgroup()?;
    // A slice is systemd's to arrange, even where its files are ours.
    if let Some(parent) = own.parent().filter(|parent| parent.starts_with(ROOT) && is_ours(parent))
        && parent.extension().is_none_or(|kind| kind != "slice")
        && enable_controllers(parent).is_ok()
    {
        return Ok(parent.to_owned());
    }
    let top = if is_delegated(&own) { own } else { ask_systemd()? };
    vacate_and_enable(&top)?;
    Ok(top)
}

/// Why our processes would not outlive the account's last login, if they would not.
pub(super) fn ends_at_logout() -> Option<String> {
    let manager = format!("user@{}.service", geteuid());
    own_cgroup().ok()?.iter().find(|part| **part == *manager)?;
    let name = account_name();
    let lingers = Path::new("/var/lib/systemd/linger").join(&name).exists();
    (!lingers).then(|| format!("{name} does not linger; run `loginctl enable-linger {name}`"))
}

fn own_cgroup() -> Result<PathBuf> {
    let lines = fs::read_to_string("/proc/self/cgroup")?;
    let path = lines.lines().find_map(|line| line.strip_prefix("0::/")).context("no cgroup v2")?;
    Ok(Path::new(ROOT).join(path))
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
            || !Path::new("/run/systemd/system").exists())
}

fn enable_controllers(cgroup: &Path) -> std::io::Result<()> {
    let control = cgroup.join("cgroup.subtree_control");
    match lacking(&control)? {
        None => Ok(()),
        // In one write: cpu and pids alone would make a populated cgroup threaded.
        Some(_) => fs::write(control, "+cpu +memory +pids"),
    }
}

fn lacking(list: &Path) -> std::io::Result<Option<&'static str>> {
    let listed = fs::read_to_string(list)?;
    Ok(CONTROLLERS.into_iter().find(|wanted| !listed.split_whitespace().any(|has| has == *wanted)))
}

/// A cgroup with controllers enabled can hold no process, so those in `top` move to a leaf.
fn vacate_and_enable(top: &Path) -> Result<()> {
    if let Some(controller) = lacking(&top.join("cgroup.controllers"))? {
        bail!(
            "the {controller} controller is not delegated to {}; set `Delegate=cpu memory pids` \
             on the unit, or on user@.service",
            top.display()
        );
    }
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
    let (uid, pid) = (geteuid(), std::process::id());
    let scope = format!("dago-{pid}-{:08x}.scope", fastrand::u32(..));
    let advice =
        "run DAGO in a unit with Delegate=yes, or install dbus-user-session and log in anew";
    let output = Command::new("busctl")
        .arg(if uid.is_root() { "--system" } else { "--user" })
        .args(["call", "org.freedesktop.systemd1", "/org/freedesktop/systemd1"])
        .args(["org.freedesktop.systemd1.Manager", "StartTransientUnit", "ssa(sv)a(sa(sv))"])
        .args([&scope, "fail", "3", "PIDs", "au", "1", &pid.to_string(), "Delegate", "b", "true"])
        .args(["CollectMode", "s", "inactive-or-failed", "0"])
        .env("XDG_RUNTIME_DIR", format!("/run/user/{uid}"))
        .env_remove("DBUS_SESSION_BUS_ADDRESS")
        .stdin(Stdio::null())
        .output()
        .with_context(|| format!("no cgroup is delegated; {advice}: can't run busctl"))?;
    let words = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "systemd gave no cgroup ({}); {advice}", words.trim());
    let asked = Instant::now();
    while asked.elapsed() < Duration::from_secs(30) {
        let own = own_cgroup()?;
        if own.ends_with(&scope) {
            return Ok(own);
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    bail!("systemd did not move us to {scope}; {advice}")
}
