//! Transport only: the system's ssh as a client, and what sshd hands to a forced command.

mod client;
mod destination;
pub mod scp;
pub mod sftp;
pub mod stream;

use std::io::Read;

use anyhow::{Context, Result};
use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};
use sha2::{Digest, Sha256};

pub use client::{Client, Fault, Link, Trouble};
pub use destination::Destination;

/// Takes a file that scp or SFTP uploads: its name and its bytes, which end only if it is whole.
pub type Upload<'a> = &'a mut dyn FnMut(&str, &mut dyn Read) -> Result<()>;

/// The fingerprint of the key that sshd accepted, as `ssh-keygen -l` prints it.
///
/// Call it first: sshd deletes the file when the connection ends.
pub fn callers_key() -> Result<String> {
    let path = std::env::var_os("SSH_USER_AUTH")
        .context("this host's sshd does not say who is calling; it needs `ExposeAuthInfo yes`")?;
    let methods = std::fs::read_to_string(path).context("can't read SSH_USER_AUTH")?;
    let key = methods.lines().find_map(|line| line.strip_prefix("publickey ")?.split(' ').nth(1));
    let key = BASE64_STANDARD
        .decode(key.context("DAGO knows senders by their keys; log in with one")?)?;
    Ok(format!("SHA256:{}", BASE64_STANDARD_NO_PAD.encode(Sha256::digest(key))))
}
