//! The sshd through which the host is reached: the account's own, or else the system's.

use std::fs;
use std::io::Write;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};

use super::{PublicKeys, account_name, settings};
use crate::Home;
use crate::services::keys::{HostKey, new_ssh_key};

const SYSTEMS_KEY: &str = "/etc/ssh/ssh_host_ed25519_key.pub";

/// sshd must be started by its full path, and an ordinary account's PATH seldom leads to it.
pub fn program() -> Result<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let usual = ["/usr/sbin", "/usr/local/sbin"].map(PathBuf::from);
    let folders = std::env::split_paths(&path).chain(usual).filter(|folder| folder.is_absolute());
    let found = folders.map(|folder| folder.join("sshd")).find(|program| program.is_file());
    found.context("there is no sshd here; install openssh-server")
}

/// The private half of the key by which the account's own sshd is known.
pub(super) fn key_file(home: &Home) -> PathBuf {
    home.keys().join("sshd")
}

/// The fix for an `sshd_config` that has been copied or moved.
pub(super) fn renew(home: &Home) -> String {
    format!("remove {}, and run `dago host init` again", home.sshd_config().display())
}

/// What sshd makes of a file.
pub struct Effective(String);

impl Effective {
    pub fn of(config: &Path) -> Result<Self> {
        Self::ask(Command::new(program()?), config)
    }

    /// What a login of `account` gets, also where the host keys are root's.
    pub fn for_login(config: &Path, account: &str) -> Result<Self> {
        // sshd says nothing without a host key that it can read.
        let mut key = tempfile::NamedTempFile::new()?;
        key.write_all(new_ssh_key()?.as_bytes())?;
        // An address for examples, so that a `Match` for loopback does not count.
        let login = format!("user={account},host=sender,addr=192.0.2.1,laddr=192.0.2.2,lport=22");
        let mut sshd = Command::new(program()?);
        sshd.args(["-C", &login, "-h"]).arg(key.path());
        Self::ask(sshd, config)
    }

    fn ask(mut sshd: Command, config: &Path) -> Result<Self> {
        let output = sshd.arg("-T").arg("-f").arg(config).stdin(Stdio::null()).output();
        let output = output.context("can't run sshd")?;
        let words = String::from_utf8_lossy(&output.stderr);
        let words = words.lines().map(str::trim).take(3).collect::<Vec<_>>().join("; ");
        ensure!(output.status.success(), "sshd rejects {}: {words}", config.display());
        Ok(Self(String::from_utf8_lossy(&output.stdout).into_owned()))
    }

    pub fn all(&self, keyword: &str) -> impl Iterator<Item = &str> {
        let pairs = self.0.lines().filter_map(|line| line.split_once(' '));
        pairs.filter_map(move |(name, value)| name.eq_ignore_ascii_case(keyword).then_some(value))
    }

    /// The first value of `keyword`.
    pub fn get(&self, keyword: &str) -> Option<&str> {
        self.all(keyword).next()
    }

    fn forced_words(&self) -> impl Iterator<Item = String> {
        self.get("ForceCommand").and_then(shlex::split).into_iter().flatten()
    }

    pub fn forces_dago(&self) -> bool {
        self.get("ForceCommand").is_some_and(|command| command.contains("dago-run"))
    }

    /// The forced `dago-run`, if it is not there.
    pub fn lost_program(&self) -> Option<PathBuf> {
        let program = self.forced_words().map(PathBuf::from).find(|one| one.ends_with("dago-run"));
        program.filter(|program| program.is_absolute() && !program.exists())
    }

    /// The folder of the settings that logins get, if that is not `home`'s.
    pub fn other_home(&self, home: &Home) -> Option<PathBuf> {
        let set = |name: &str| self.all("SetEnv").find_map(|one| one.strip_prefix(name));
        let usual = || Some(dago_common::lookup::account()?.dir.join(".config/dago"));
        let mut words = self.forced_words().skip_while(|word| !word.starts_with("--home"));
        let given = words.next().and_then(|word| match word.strip_prefix("--home=") {
            Some(folder) => Some(folder.into()),
            None => words.next(),
        });
        let served = (given.as_deref().or(set("DAGO_HOME=")).map(PathBuf::from))
            .or_else(|| Some(Path::new(set("XDG_CONFIG_HOME=")?).join("dago")))
            .or_else(usual)?;
        let is_other = served.canonicalize().ok() != home.config.canonicalize().ok();
        (is_other && self.forces_dago()).then_some(served)
    }

    /// What is wrong with the settings of `home`'s own sshd in particular.
    pub fn check_as_own(&self, home: &Home) -> Result<()> {
        let path = home.sshd_config();
        // `sshd -T` tells of one login only, and these could give another a shell.
        for (number, line) in (1..).zip(String::from_utf8_lossy(&fs::read(&path)?).lines()) {
            let mut words = line.split([' ', '\t', '=', '"']).filter(|word| !word.is_empty());
            let keyword = words.next().unwrap_or_default().to_ascii_lowercase();
            ensure!(
                keyword != "match" && keyword != "include",
                "a `Match` or an `Include` could lead senders past the jail; remove line {number} \
                 of {}, and limit a key with `from=` in authorized_keys",
                path.display()
            );
        }
        if let Some(other) = self.other_home(home) {
            bail!("it leads to another home, {}; {}", other.display(), renew(home));
        }
        Ok(())
    }
}

/// What others need to reach this host, and to know it.
pub struct Endpoint {
    pub name: String,
    pub user: &'static str,
    pub address: String,
    pub port: u16,
    pub host_key: String,
    /// With which it logs in at other hosts, and signs trails.
    pub login_key: String,
}

impl Endpoint {
    pub fn of(home: &Home) -> Result<Self> {
        let name = settings::load(home)?.config.name;
        let (mut port, mut address, mut key) = (22, None, PathBuf::from(SYSTEMS_KEY));
        if home.sshd_config().exists() {
            let sshd = Effective::of(&home.sshd_config())?;
            let listens = sshd.get("ListenAddress").and_then(|text| text.parse().ok());
            let listens: SocketAddr = listens.context("sshd_config has no address to listen on")?;
            port = listens.port();
            address = Some(listens.ip()).filter(|ip| !ip.is_unspecified()).map(|ip| ip.to_string());
            key = format!("{}.pub", sshd.get("HostKey").context("sshd has no HostKey")?).into();
        }
        let text = fs::read_to_string(&key);
        let text = text.with_context(|| format!("can't read sshd's key {}", key.display()))?;
        let machine = nix::unistd::gethostname()?.into_string().unwrap_or_default();
        Ok(Self {
            user: account_name()?,
            address: address.or(super::plain_name(&machine).ok()).unwrap_or(name.clone()),
            name,
            port,
            host_key: text.parse::<PublicKeys>()?.lines()?.remove(0),
            login_key: HostKey::of(home)?.line("")?,
        })
    }

    /// Its line in a sender's `known_hosts`.
    pub fn pin(&self) -> String {
        let Self { port, host_key, .. } = self;
        match self.address.to_ascii_lowercase() {
            address if *port == 22 => format!("{address} {host_key}"),
            address => format!("[{address}]:{port} {host_key}"),
        }
    }
}
