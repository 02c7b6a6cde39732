//! Starts this program anew, as a child that holds no key and has only a channel to us.

use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use anyhow::Result;
use dago_wire::control::Channel;

/// `flag` is its only argument, and the channel is its standard input.
pub(crate) fn start(flag: &str) -> Result<(Child, Channel)> {
    let (channel, theirs) = Channel::pair()?;
    let mut command = Command::new("/proc/self/exe");
    // In a group of its own, so that Ctrl-C leaves it to finish its work.
    command.arg0("dago-run").arg(flag).env_clear().process_group(0);
    command.stdin(theirs.as_fd().try_clone_to_owned()?).stdout(Stdio::null()).stderr(Stdio::null());
    Ok((command.spawn()?, channel))
}
