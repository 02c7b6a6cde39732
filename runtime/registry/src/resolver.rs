//! Finds a server's addresses as the rest of DAGO does, since a static program's C library would pass
//! over mDNS, LDAP and the like.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;

use dago_common::lookup::Lookup;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use tokio::net::unix::pipe::Receiver;

/// For `localhost`. `getent` leaves out a family in which the machine has no other address.
pub const LOOPBACK: [SocketAddr; 2] = [
    SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 0),
    SocketAddr::new(IpAddr::V6(Ipv6Addr::LOCALHOST), 0),
];

pub struct Resolver;

impl Resolve for Resolver {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(async move { Ok(addresses(name.as_str()).await?) })
    }
}

async fn addresses(name: &str) -> io::Result<Addrs> {
    let mut lookup = Lookup::start(name)?;
    let output = Receiver::from_owned_fd(lookup.as_fd().try_clone_to_owned()?)?;
    loop {
        output.readable().await?;
        if let Ok(found) = output.try_io(|| lookup.advance().ok_or(ErrorKind::WouldBlock.into())) {
            // The caller puts in the port.
            return Ok(Box::new(found?.into_iter().map(|ip| SocketAddr::new(ip, 0))));
        }
    }
}
