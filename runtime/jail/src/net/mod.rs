//! The jail's network: loopback, and a veth to a gateway that holds only the allowed listeners.

mod dial;
mod flow;
mod hello;
mod lookups;
mod names;
mod proxy;
mod relay;
mod secrets;
mod veth;

use std::collections::BTreeSet;
use std::fmt::Write;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4, UdpSocket};
use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use dago_common::grants::{Network, Port};
use dago_wire::{dns, tls};
use rustix::net::{AddressFamily, SocketType};

pub use proxy::Proxy;
pub use relay::Relay;
pub(super) use secrets::Secrets;

pub const MAX_PORTS: usize = 100;

/// From the range that RFC 2544 keeps for tests, so that no real destination has them.
const AGENT: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 2);
const GATEWAY: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
const FIRST_NAMED: Ipv4Addr = Ipv4Addr::new(198, 18, 1, 1);
/// The names that a pattern allows get theirs from this /16, as they are asked for.
const FIRST_ASKED: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 0);

/// Where a jail's connections may go, and by which way.
#[derive(Debug, Default, Clone)]
pub struct Reach {
    /// Each leads wherever its name does.
    pub ports: Vec<Port>,
    /// Patterns, and names that only a pattern has allowed. They lead to public addresses.
    pub patterns: Vec<Port>,
    /// Where those may lead besides.
    pub networks: Vec<Network>,
    pub proxy: Option<Proxy>,
    /// Those of `ports` that get secrets, in the order of `secrets.servers`.
    pub secret_ports: Vec<Port>,
    pub secrets: tls::Setup,
    /// Without one, only /etc/hosts answers.
    pub has_resolver: bool,
}

impl Reach {
    fn pattern_numbers(&self) -> BTreeSet<u16> {
        self.patterns.iter().map(|pattern| pattern.number).collect()
    }

    /// Where the relay listens: in the gateway, and then on the jail's loopback. At a pattern's port,
    /// one listener takes all of the gateway's addresses.
    fn listeners(&self) -> Vec<SocketAddrV4> {
        let (wide, mut own) = (
            self.pattern_numbers(),
            Vec::from_iter(endpoints(&self.ports).into_iter().map(|one| one.0)),
        );
        own.retain(|at| at.ip().is_loopback() || !wide.contains(&at.port()));
        wide.into_iter()
            .map(|number| SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, number))
            .chain(own)
            .collect()
    }

    /// Whether the relay or the resolver gets what is sent to `to`.
    pub(super) fn has_listener(&self, to: SocketAddr) -> bool {
        let stands_for_name = matches!(to.ip(), IpAddr::V4(ip) if ip >= FIRST_NAMED && ip.octets()[..2] <= FIRST_ASKED.octets()[..2]);
        endpoints(&self.ports).iter().any(|(endpoint, _)| SocketAddr::V4(*endpoint) == to)
            || stands_for_name && self.patterns.iter().any(|pattern| pattern.number == to.port())
            || self.has_resolver && to == (dns::SERVER, 53).into()
    }
}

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

/// Whether `ip` is the jail itself.
pub fn is_own(ip: IpAddr) -> bool {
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

/// Runs in the jail's network namespace. Returns the resolver's socket, if any, and then the listeners.
pub(super) fn set_up(reach: &Reach) -> Result<Vec<OwnedFd>> {
    dago_sys::raise_loopback()?;
    let resolver = reach.has_resolver.then(|| UdpSocket::bind((dns::SERVER, 53))).transpose()?;
    let mut sockets = Vec::from_iter(resolver.map(OwnedFd::from));
    let (local, routed): (Vec<_>, Vec<_>) =
        reach.listeners().into_iter().partition(|at| at.ip().is_loopback());
    if !routed.is_empty() {
        let named = endpoints(&reach.ports)
            .into_iter()
            .map(|one| one.0)
            .filter(|at| !at.ip().is_loopback());
        sockets.extend(veth::connect(&routed, &Vec::from_iter(named), &reach.pattern_numbers())?);
    }
    for endpoint in &local {
        sockets.push(listen(endpoint)?);
    }
    Ok(sockets)
}

fn listen(endpoint: &SocketAddrV4) -> Result<OwnedFd> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None)?;
    rustix::net::bind(&socket, endpoint).with_context(|| format!("can't listen on {endpoint}"))?;
    rustix::net::listen(&socket, 4096)?;
    Ok(socket)
}
