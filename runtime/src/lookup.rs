//! The machine's accounts and host names.
//!
//! `dago-run` is linked statically, so it can't load the C library's modules for LDAP, mDNS and the
//! like. `getent` asks them on its behalf.

use std::ffi::CString;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use nix::unistd::{Gid, User, geteuid};

fn getent(database: &str, key: &str) -> io::Result<String> {
    let mut command = Command::new("getent");
    command.env("PATH", "/usr/bin:/bin:/run/current-system/sw/bin").args([database, key]);
    let output = command.stdin(Stdio::null()).output();
    let output = output.map_err(|error| io::Error::other(format!("can't run getent: {error}")))?;
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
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
    let elsewhere = || own_entry(&getent("passwd", &geteuid().to_string()).ok()?);
    ACCOUNT.get_or_init(|| local().or_else(elsewhere)).as_ref()
}

/// `$HOME`, or else the account's.
pub fn home_folder() -> Option<PathBuf> {
    let set = std::env::var_os("HOME").filter(|folder| !folder.is_empty());
    set.map(PathBuf::from).or_else(|| Some(account()?.dir.clone()))
}

/// `host` is an address, or a name that can't be taken for an option. The best comes first.
pub fn addresses(host: &str) -> io::Result<Vec<IpAddr>> {
    if let Ok(address) = host.parse() {
        return Ok(vec![address]);
    }
    let lines = getent("ahosts", host)?;
    let mut found: Vec<IpAddr> =
        lines.lines().filter_map(|line| line.split_whitespace().next()?.parse().ok()).collect();
    found.dedup();
    match found.is_empty() {
        true => Err(io::Error::new(ErrorKind::NotFound, "no address is known for that name")),
        false => Ok(found),
    }
}
