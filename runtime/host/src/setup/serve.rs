//! Runs the stock sshd as the account, and takes up whatever in the spool has lost its worker.

use std::net::TcpListener;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, fs, io};

use anyhow::{Context, Result, bail, ensure};
use dago_common::text::say;
use dago_common::{disk, wait};
use dago_jail::live;
use dago_sys::signals;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::sshd::{self, Effective};
use super::{AS_THE_ACCOUNT, files, settings};
use crate::journey::{dispatch, removal};
use crate::{Home, Host};

const RETRY: Duration = Duration::from_secs(10);

/// Without these, a sender could go round DAGO.
const REQUIRED: [(&str, &str); 5] = [
    ("AuthenticationMethods", "publickey"),
    ("ExposeAuthInfo", "yes"),
    ("DisableForwarding", "yes"),
    ("PermitTTY", "no"),
    ("PermitUserRC", "no"),
];

/// Returns once a signal asks it to.
pub fn serve(home: &Home) -> Result<()> {
    let (host, config) = (settings::load(home)?, home.sshd_config());
    ensure!(!nix::unistd::geteuid().is_root(), "a host does not run as root; {AS_THE_ACCOUNT}");
    ensure!(config.exists(), "there is no {}; `dago host init` writes it", config.display());
    check(home)?;
    // This moves us to a leaf of the delegated cgroup, where sshd and its sessions then start.
    for missing in host.unattended_machine()?.missing {
        say(format_args!("{} is waived: {}", missing.protection, missing.protection.loss()));
    }
    signals::catch_interrupts();
    let mut sshd = start(home)?;
    let ended = watch(home, &mut sshd);
    stop(sshd)?;
    ended
}

fn check(home: &Home) -> Result<()> {
    let config = home.sshd_config();
    let (sshd, shown) = (Effective::of(&config)?, config.display());
    sshd.check_as_own(home).context("sshd's settings are not safe")?;
    for (keyword, value) in REQUIRED {
        ensure!(sshd.get(keyword) == Some(value), "{shown} must have `{keyword} {value}`");
    }
    ensure!(sshd.forces_dago(), "{shown} must have a `ForceCommand` that runs dago-run");
    if let Some(program) = sshd.lost_program() {
        bail!("sshd would run {}, which is gone; {}", program.display(), sshd::renew(home));
    }
    // sshd is content with any one of its addresses.
    for address in sshd.all("ListenAddress") {
        let is_taken = |error: io::Error| error.kind() == io::ErrorKind::AddrInUse;
        ensure!(
            !TcpListener::bind(address).is_err_and(is_taken),
            "{address} is taken; stop what listens there, or change Port in {shown}"
        );
    }
    Ok(())
}

/// Ends sshd and its connections, since one that is open would go on bringing agents.
fn stop(mut sshd: Child) -> Result<()> {
    // The number of one that has been waited for may be another's by now.
    let mut all = Vec::from_iter(sshd.try_wait()?.is_none().then(|| sshd.id()));
    let mut found = Vec::new();
    while let Some(pid) = all.pop() {
        // Stopped, it starts no other.
        found.push(Pid::from_raw(pid as i32));
        let _ = kill(Pid::from_raw(pid as i32), Signal::SIGSTOP);
        let children = live::read(pid, &format!("task/{pid}/children"));
        let children = children.split_whitespace().filter_map(|child| child.parse().ok());
        all.extend(children.filter(|&child| live::read(child, "comm").starts_with("sshd")));
    }
    found.into_iter().for_each(|pid| _ = kill(pid, Signal::SIGKILL));
    Ok(sshd.wait().map(drop)?)
}

/// Returns once sshd listens, which is when it writes its PID file.
fn start(home: &Home) -> Result<Child> {
    let pid_file = home.state.join("sshd.pid");
    let mut command = Command::new(sshd::program()?);
    command.args(["-D", "-e", "-f"]).arg(home.sshd_config());
    command.arg("-o").arg(format!("PidFile={}", files::word(&pid_file)?));
    let certificate = sshd::key_file(home).with_file_name("sshd-cert.pub");
    if certificate.exists() {
        command.arg("-c").arg(certificate);
    }
    // Out of reach of Ctrl-C, after which its connections could not be found.
    command.process_group(0);
    dago_sys::end_with_us(
        command.env_remove("NOTIFY_SOCKET").current_dir("/").stdin(Stdio::null()),
    );
    // After a restart of the machine, an old one could hold the very same number.
    disk::remove(&pid_file)?;
    let mut sshd = command.spawn().context("can't run sshd")?;
    while !fs::read_to_string(&pid_file).is_ok_and(|pid| pid.trim() == sshd.id().to_string()) {
        if sshd.try_wait()?.is_some() {
            bail!("sshd did not start; mend what it says in {}", home.sshd_config().display());
        }
        wait::sleep(Duration::from_millis(20), &mut wait::until_interrupted)?;
    }
    Ok(sshd)
}

fn watch(home: &Home, sshd: &mut Child) -> Result<()> {
    tell_systemd().context("can't tell systemd that the host is ready")?;
    let pid = rustix::process::Pid::from_child(sshd);
    let end = rustix::process::pidfd_open(pid, rustix::process::PidfdFlags::empty())?;
    let mut known = Vec::new();
    while signals::interrupt().is_none() {
        if let Some(status) = sshd.try_wait()? {
            bail!("sshd has ended ({status})");
        }
        let problems = retry(home).unwrap_or_else(|error| vec![format!("{error:#}")]);
        problems.iter().filter(|problem| !known.contains(*problem)).for_each(say);
        known = problems;
        if signals::interrupt().is_none() {
            wait::ready(&end, rustix::event::PollFlags::IN, RETRY)?;
        }
    }
    Ok(())
}

/// Returns why some visits could not be taken up.
fn retry(home: &Home) -> Result<Vec<String>> {
    let host = Host::open(home.clone())?;
    let resumed = dispatch::resume(&host)?;
    if resumed.started > 0 {
        say(format_args!("{} resumed", resumed.started));
    }
    removal::sweep_if_due(&host, true)?;
    Ok(resumed.problems)
}

/// The one message of sd_notify(3) that a unit with `Type=notify` waits for.
fn tell_systemd() -> Result<()> {
    let Some(socket) = env::var_os("NOTIFY_SOCKET") else { return Ok(()) };
    let address = match socket.as_bytes() {
        [b'@', name @ ..] => SocketAddr::from_abstract_name(name)?,
        _ => SocketAddr::from_pathname(&socket)?,
    };
    Ok(UnixDatagram::unbound()?.send_to_addr(b"READY=1", &address).map(drop)?)
}
