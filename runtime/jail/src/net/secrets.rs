//! The handle on the confined child that puts a jail's secrets into its requests.

use std::io::{Read, Seek, Write};
use std::net::TcpStream;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, anyhow};
use dago_common::disk::in_memory;
use dago_wire::tls::{SECRETS_FLAG, Setup};

use super::hello::Confined;

pub(crate) struct Secrets(Confined);

impl Secrets {
    /// Returns the certificates that the jail is to trust too.
    pub fn start(setup: &Setup) -> Result<(Self, Vec<u8>)> {
        let (child, mut file) = (Confined::start(SECRETS_FLAG)?, in_memory()?);
        file.write_all(&serde_json::to_vec(setup)?)?;
        child.channel.send(&(), &[file.as_fd()])?;
        let (answer, _): (Result<(), String>, _) =
            child.channel.receive()?.context("its process has died")?;
        answer.map_err(|why| anyhow!(why))?;
        let mut certificates = Vec::new();
        file.rewind().and_then(|()| file.read_to_end(&mut certificates))?;
        Ok((Self(child), certificates))
    }

    /// Gives the child the server's end. Returns what takes its place for the relay, which so can still
    /// count, hold and cut the connection.
    pub fn intercept(&self, index: usize, outer: &TcpStream) -> Result<TcpStream> {
        let (ours, theirs) = UnixStream::pair()?;
        [&ours, &theirs].into_iter().try_for_each(|end| end.set_nonblocking(true))?;
        self.0
            .channel
            .send(&index, &[theirs.as_fd(), outer.as_fd()])
            .context("the process for its secrets takes no more")?;
        Ok(OwnedFd::from(ours).into())
    }
}
