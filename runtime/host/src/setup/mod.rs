//! Setting a host up: the files of DAGO, OpenSSH and systemd, and the sshd that the account runs.

pub mod access;
mod files;
pub mod init;
mod keys;
pub mod link;
pub mod serve;
mod settings;
pub mod sshd;

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use dago_common::text::is_plain_name;

use crate::Home;

pub use keys::PublicKeys;

/// The port of a host's own sshd, unless it is told another.
pub const DEFAULT_PORT: u16 = 2222;

pub const AS_THE_ACCOUNT: &str = "run this as the host's account, as in `sudo -u dago dago …`";

/// Root would see another machine than the account does, and leave files that it can't change.
pub fn refuse_root_in_others(home: &Home) -> Result<()> {
    let is_others = |path: &Path| path.metadata().is_ok_and(|found| found.uid() != 0);
    ensure!(
        !nix::unistd::geteuid().is_root() || !is_others(&home.config) && !is_others(&home.spool()),
        "{} is another account's; {AS_THE_ACCOUNT}",
        home.config.display()
    );
    Ok(())
}

/// The login name of the host.
fn account_name() -> Result<&'static str> {
    let name =
        &dago_common::lookup::account().context("this UID has no account, which sshd needs")?.name;
    ensure!(is_plain_name(name), "the account {name:?} can't be named in sshd_config; use another");
    Ok(name)
}

/// A name that is one word, and no pattern, to ssh, sshd and a shell.
pub fn plain_name(text: &str) -> Result<String> {
    ensure!(is_plain_name(text.trim()), "use only letters, digits, -, _ and .");
    Ok(text.trim().to_owned())
}
