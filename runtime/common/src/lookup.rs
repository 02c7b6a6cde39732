//! The machine's accounts and host names.
//!
//! DAGO is linked statically, so it can't load the C library's modules for LDAP, mDNS and the like.
//! `getent` asks them on its behalf.

use std::ffi::CString;
use std::io::{self, ErrorKind, Read};
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use nix::unistd::{Gid, User, geteuid};

/// `getent` fails alike for an unknown name and a silent name server. Only the second takes this long.
const SLOW: Duration = Duration::from_secs(3);

fn system_program(name: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(name);
    command.env("PATH", "/usr/bin:/bin:/run/current-system/sw/bin").args(arguments);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    command
}

fn getent(database: &str, key: &str) -> Command {
    system_program("getent", &[database, key])
}

/// The text of a file such as /etc/passwd. It is empty if there is none.
pub fn table(path: &str) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned()
}

/// Where /etc/nsswitch.conf says that `database` is looked up.
pub fn sources(database: &str) -> Vec<String> {
    let lines = table("/etc/nsswitch.conf");
    let listed = lines
        .lines()
        .find_map(|line| line.trim().strip_prefix(database)?.trim_start().strip_prefix(':'));
    let words =
        listed.and_then(|rest| rest.split('#').next()).unwrap_or_default().split_whitespace();
    words.filter(|word| !word.contains(['[', ']', '='])).map(str::to_owned).collect()
}

/// What the program of that name prints, or nothing if it fails.
pub fn getsubids(arguments: &[&str]) -> String {
    let output = system_program("getsubids", arguments).output();
    String::from_utf8_lossy(&output.map(|output| output.stdout).unwrap_or_default()).into_owned()
}

/// Whether `uid` is an account's in a directory such as LDAP, where the machine has one.
pub fn is_in_directory(uid: u32) -> io::Result<bool> {
    // The accounts that systemd makes for people and services all have low numbers.
    let is_local = |source: &String| source == "files" || source == "systemd" && uid > 0xffff;
    if sources("passwd").iter().all(is_local) {
        return Ok(false);
    }
    let output = getent("passwd", &uid.to_string()).output();
    Ok(output
        .map_err(|error| io::Error::other(format!("can't run getent: {error}")))?
        .status
        .success())
}

fn own_entry(table: &str) -> Option<User> {
    let own = geteuid();
    table.lines().find_map(|line| {
        let [name, _, uid, gid, _, dir, shell] = line.split(':').collect::<Vec<_>>()[..] else {
            return None;
        };
        (uid.parse() == Ok(own.as_raw())).then_some(User {
            name: name.to_owned(),
            passwd: CString::default(),
            uid: own,
            gid: Gid::from_raw(gid.parse().ok()?),
            gecos: CString::default(),
            dir: dir.into(),
            shell: shell.into(),
        })
    })
}

/// The account that we run as, if the machine has an entry for it.
pub fn account() -> Option<&'static User> {
    static ACCOUNT: OnceLock<Option<User>> = OnceLock::new();
    let local = || own_entry(&table("/etc/passwd"));
    let elsewhere = || {
        let output = getent("passwd", &geteuid().to_string()).output().ok()?;
        own_entry(&String::from_utf8_lossy(&output.stdout))
    };
    ACCOUNT.get_or_init(|| local().or_else(elsewhere)).as_ref()
}

/// `$HOME`, or else the account's.
pub fn home_folder() -> Option<PathBuf> {
    let set = std::env::var_os("HOME").filter(|folder| !folder.is_empty());
    set.map(PathBuf::from).or_else(|| Some(account()?.dir.clone()))
}

/// A search for a host's addresses that is under way. Dropping it ends the search.
pub struct Lookup {
    getent: Child,
    output: ChildStdout,
    lines: Vec<u8>,
    started: Instant,
}

impl Lookup {
    pub fn start(host: &str) -> io::Result<Self> {
        // `getent` would take it for an option.
        if host.starts_with('-') {
            return Err(io::Error::new(ErrorKind::NotFound, "no host's name starts with a hyphen"));
        }
        let started = getent("ahosts", host).spawn();
        let mut getent =
            started.map_err(|error| io::Error::other(format!("can't run getent: {error}")))?;
        let output = getent.stdout.take().ok_or(ErrorKind::NotFound)?;
        rustix::io::ioctl_fionbio(&output, true)?;
        Ok(Self { getent, output, lines: Vec::new(), started: Instant::now() })
    }

    /// Call it when this polls as readable; it never blocks. The best address comes first.
    pub fn advance(&mut self) -> Option<io::Result<Vec<IpAddr>>> {
        match self.output.read_to_end(&mut self.lines) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
            Err(error) => return Some(Err(error)),
            Ok(_) => {}
        }
        let lines = String::from_utf8_lossy(&self.lines);
        let mut found: Vec<IpAddr> =
            lines.lines().filter_map(|line| line.split_whitespace().next()?.parse().ok()).collect();
        found.dedup();
        let why = match self.started.elapsed() < SLOW {
            true => "no address is known for that name",
            false => "no address came for that name; see whether the host's name server answers",
        };
        Some(match found.is_empty() {
            true => Err(io::Error::new(ErrorKind::NotFound, why)),
            false => Ok(found),
        })
    }
}

impl AsFd for Lookup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.output.as_fd()
    }
}

impl Drop for Lookup {
    fn drop(&mut self) {
        let _ = self.getent.kill();
        let _ = self.getent.wait();
    }
}
