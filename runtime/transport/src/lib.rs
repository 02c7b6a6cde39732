//! Byte streams to other machines: the system's ssh as a client, a copy of `dago-run` on an account
//! that has none or in a Slurm job, and the scp and SFTP that sshd hands to a forced command.
//!
//! It must not decide who may do what, nor look into what it carries.

pub mod bootstrap;
mod client;
mod fault;
mod link;
mod master;
pub mod scp;
mod settings;
pub mod sftp;
mod signer;
pub mod slurm;

use std::io::Read;

use anyhow::{Context, Result};
use dago_agent::{Certificate, Key};

pub use client::Client;
pub use dago_common::destination::Destination;
pub use fault::{Fault, FaultKind};
pub use link::{IdleLink, Link};
pub use signer::SshKeygen;

/// Takes a file that scp or SFTP uploads: its name and its bytes, which end only if it is whole.
pub type Upload<'a> = &'a mut dyn FnMut(&str, &mut dyn Read) -> Result<()>;

/// The key that sshd accepted. For a certificate it is the key inside, which a renewal keeps.
///
/// Call it first: sshd deletes the file when the connection ends.
pub fn callers_key() -> Result<(Key, Option<Certificate>)> {
    let path = std::env::var_os("SSH_USER_AUTH")
        .context("this host's sshd does not say who is calling; it needs `ExposeAuthInfo yes`")?;
    let methods = std::fs::read_to_string(path).context("can't read SSH_USER_AUTH")?;
    let key = methods.lines().find_map(|line| line.strip_prefix("publickey "));
    let line = key.context("DAGO knows senders by their keys; log in with one")?;
    Ok((line.parse()?, line.parse().ok()))
}
