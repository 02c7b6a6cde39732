//! The machine's accounts and host names.
//!
//! `dago-run` is linked statically, so it can't load the C library's modules for LDAP, mDNS and the
//! like. `getent` asks them on its behalf.

use std::ffi::CString;
use std::io::{self, ErrorKind, Read};
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::OnceLock;

use nix::unistd::{Gid, User, geteuid};

fn getent(database: &str, key: &str) -> Command {
    let mut command = Command::new("getent");
    command.env("PATH", "/usr/bin:/bin:/run/current-system/sw/bin").args([database, key]);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    command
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
    let local = || own_entry(&String::from_utf8_lossy(&std::fs::read("/etc/passwd").ok()?));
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
}

impl Lookup {
    /// `host` is a name that can't be taken for an option.
    pub fn start(host: &str) -> io::Result<Self> {
        let started = getent("ahosts", host).spawn();
        let mut getent =
            started.map_err(|error| io::Error::other(format!("can't run getent: {error}")))?;
        let output = getent.stdout.take().ok_or(ErrorKind::NotFound)?;
        rustix::io::ioctl_fionbio(&output, true)?;
        Ok(Self { getent, output, lines: Vec::new() })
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
        Some(match found.is_empty() {
            true => Err(io::Error::new(ErrorKind::NotFound, "no address is known for that name")),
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
