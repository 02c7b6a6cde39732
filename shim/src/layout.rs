//! Where the jail's own files are: at the root, unless the jail observes the machine.

use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::LazyLock;
use std::{io, net};

use dago_wire::{OBSERVING_ROOT, OBSERVING_SOCKET, SHIM, SOCKET};

static IS_OBSERVING: LazyLock<bool> = LazyLock::new(|| !Path::new(SHIM).exists());

/// `path` is where it would be in any other jail.
pub fn own(path: &str) -> String {
    [if *IS_OBSERVING { OBSERVING_ROOT } else { "" }, path].concat()
}

/// Where an agent sends its requests.
pub fn socket() -> &'static str {
    if *IS_OBSERVING { OBSERVING_SOCKET } else { SOCKET }
}

pub fn listen() -> io::Result<OwnedFd> {
    match *IS_OBSERVING {
        true => TcpListener::bind(address()?).map(OwnedFd::from),
        false => UnixListener::bind(SOCKET).map(OwnedFd::from),
    }
}

/// Either kind of stream is read, written and shut down by the same calls.
pub fn connect() -> io::Result<UnixStream> {
    match *IS_OBSERVING {
        true => TcpStream::connect(address()?).map(|stream| OwnedFd::from(stream).into()),
        false => UnixStream::connect(SOCKET),
    }
}

fn address() -> io::Result<net::SocketAddr> {
    OBSERVING_SOCKET.parse().map_err(io::Error::other)
}
