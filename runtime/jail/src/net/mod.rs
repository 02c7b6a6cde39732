//! The jail's network: loopback, and a veth to a gateway that holds only the allowed listeners.

mod relay;
mod veth;

use std::fmt::Write;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4};
use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use dago_common::grants::Port;
use rustix::net::{AddressFamily, SocketType};

pub use relay::Relay;

pub const MAX_PORTS: usize = 100;

/// From the range that RFC 2544 keeps for tests, so that no real destination has them.
const AGENT: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 2);
const GATEWAY: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
const FIRST_NAMED: Ipv4Addr = Ipv4Addr::new(198, 18, 1, 1);

/// The address that stands for `port`'s host inside the jail.
fn address(port: &Port, all: &[Port]) -> Ipv4Addr {
    let Some(host) = &port.host else { return GATEWAY };
    let index = all.iter().take_while(|other| other.host != port.host).count();
    host.parse().unwrap_or(Ipv4Addr::from_bits(FIRST_NAMED.to_bits() + index as u32))
}

/// Each address that the jail can connect to, with where it leads. Those of the gateway come first.
fn endpoints(ports: &[Port]) -> Vec<(SocketAddrV4, &Port)> {
    let named = ports.iter().map(|port| (address(port, ports), port));
    let local =
        ports.iter().filter(|port| port.host.is_none()).map(|port| (Ipv4Addr::LOCALHOST, port));
    let mut all: Vec<_> =
        named.chain(local).map(|(ip, port)| (SocketAddrV4::new(ip, port.number), port)).collect();
    all.sort_by_key(|(endpoint, _)| endpoint.ip().is_loopback());
    all
}

pub(super) fn has_listener(ports: &[Port], to: SocketAddr) -> bool {
    endpoints(ports).iter().any(|(endpoint, _)| SocketAddr::V4(*endpoint) == to)
}

/// Whether `ip` is the jail itself.
pub(super) fn is_own(ip: IpAddr) -> bool {
    ip.is_loopback() || ip.is_unspecified() || ip == AGENT
}

/// The entry of `ports` that would let the jail reach `to`, if any could.
pub fn port_for(ports: &[Port], to: SocketAddr) -> Option<Port> {
    let host = match ports.iter().find(|port| address(port, ports) == to.ip()) {
        _ if is_own(to.ip()) || to.ip() == GATEWAY => None,
        Some(named) => named.host.clone(),
        None => return to.to_string().parse().ok(),
    };
    Some(Port { host, number: to.port() })
}

pub(super) fn hosts_file(hostname: &str, ports: &[Port]) -> String {
    let mut lines = format!("127.0.0.1 localhost\n::1 ip6-localhost\n{GATEWAY} host\n");
    for (index, port) in ports.iter().enumerate() {
        let is_new =
            |name: &&String| !ports[..index].iter().any(|other| other.host.as_ref() == Some(name));
        if let Some(name) =
            port.host.as_ref().filter(is_new).filter(|name| name.parse::<Ipv4Addr>().is_err())
        {
            let _ = writeln!(lines, "{} {name}", address(port, ports));
        }
    }
    if !lines.split_whitespace().any(|name| name.eq_ignore_ascii_case(hostname)) {
        let _ = writeln!(lines, "127.0.0.1 {hostname}");
    }
    lines
}

/// Runs in the jail's network namespace. Returns a listener for each of the [`endpoints`].
pub(super) fn set_up(ports: &[Port]) -> Result<Vec<OwnedFd>> {
    dago_sys::raise_loopback()?;
    let (local, routed): (Vec<_>, Vec<_>) = endpoints(ports)
        .into_iter()
        .map(|(endpoint, _)| endpoint)
        .partition(|at| at.ip().is_loopback());
    let mut listeners = if routed.is_empty() { Vec::new() } else { veth::connect(&routed)? };
    for endpoint in &local {
        listeners.push(listen(endpoint)?);
    }
    Ok(listeners)
}

fn listen(endpoint: &SocketAddrV4) -> Result<OwnedFd> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None)?;
    rustix::net::bind(&socket, endpoint).with_context(|| format!("can't listen on {endpoint}"))?;
    rustix::net::listen(&socket, 4096)?;
    Ok(socket)
}
