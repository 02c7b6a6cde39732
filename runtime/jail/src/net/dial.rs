//! Makes the host's end of one connection: look the name up, check where it leads, and try each address
//! in turn, or the proxy. No step waits.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket};
use std::time::{Duration, Instant};

use dago_common::grants::is_public;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::Reach;
use super::lookups::{Found, Lookups};
use super::names::Target;

/// How long an address has to answer, if there is another to try.
const PATIENCE: Duration = Duration::from_secs(2);
/// How long the proxy has to answer, and then to connect.
const PROXY_PATIENCE: Duration = Duration::from_secs(15);
/// A proxy would look for names that end so in its own network.
const LOCAL_DOMAINS: [&str; 7] =
    ["local", "localdomain", "internal", "lan", "home", "corp", "arpa"];
const MAX_PROXY_HEAD: usize = 8 << 10;

pub struct Dial {
    pub inner: TcpStream,
    pub target: Target,
    stage: Stage,
    /// Those still to try, the last first.
    addresses: Vec<SocketAddr>,
    /// While it goes by the proxy: the name's own addresses, if they may be tried after that.
    direct: Option<Vec<SocketAddr>>,
    /// Why the first try has failed.
    cause: Option<String>,
}

enum Stage {
    /// Waits for the addresses of this name: the target's, and then the proxy's.
    Asking(String),
    Connecting(TcpStream, Instant),
    /// With as much of the proxy's answer as has come.
    Tunnelling(TcpStream, Vec<u8>, Instant),
}

pub enum Outcome {
    Connected(TcpStream),
    Failed(String),
    /// Only a pattern allows the name, and it leads to this address.
    Inner(IpAddr),
}

impl Dial {
    pub fn new(inner: TcpStream, target: Target) -> Self {
        let stage = Stage::Asking(target.port.host.clone().unwrap_or_default());
        Self { inner, target, stage, addresses: Vec::new(), direct: None, cause: None }
    }

    pub fn interest(&self) -> Option<PollFd<'_>> {
        match &self.stage {
            Stage::Asking(_) => None,
            Stage::Connecting(socket, _) => Some(PollFd::new(socket, PollFlags::OUT)),
            Stage::Tunnelling(socket, ..) => Some(PollFd::new(socket, PollFlags::IN)),
        }
    }

    pub fn is_asking(&self) -> bool {
        matches!(self.stage, Stage::Asking(_))
    }

    /// Goes as far as it can. `answers` are those that `lookups` has just given.
    pub fn advance(
        &mut self,
        reach: &Reach,
        lookups: &mut Lookups,
        answers: &[(String, Found)],
        mut is_ready: bool,
    ) -> Option<Outcome> {
        loop {
            let step = match &mut self.stage {
                Stage::Asking(name) => {
                    let loopback = || {
                        name.is_empty().then(|| {
                            Ok(vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()])
                        })
                    };
                    let answer = answers
                        .iter()
                        .find(|(known, _)| known == name)
                        .map(|(_, found)| found.clone());
                    let found = answer.or_else(loopback).or_else(|| lookups.ask(name))?;
                    self.take_addresses(reach, found)
                }
                Stage::Connecting(socket, since) => {
                    let patience = match (self.addresses.is_empty(), &self.direct) {
                        (false, _) => PATIENCE,
                        (true, Some(_)) => PROXY_PATIENCE,
                        (true, None) => Duration::MAX,
                    };
                    match socket.peer_addr().map_err(|_| socket.take_error().ok().flatten()) {
                        // A destination that answered and then reset us is not one to pass over.
                        Err(Some(cause))
                            if !matches!(
                                cause.kind(),
                                ErrorKind::ConnectionReset | ErrorKind::BrokenPipe
                            ) =>
                        {
                            self.try_next(Some(cause.to_string()))
                        }
                        Err(None) if !is_ready && since.elapsed() < patience => {
                            return None;
                        }
                        Err(None) if !is_ready => self.try_next(Some("it does not answer".into())),
                        _ => self.connected(reach),
                    }
                }
                Stage::Tunnelling(.., since) if since.elapsed() > PROXY_PATIENCE => {
                    self.try_next(Some("it does not answer".into()))
                }
                Stage::Tunnelling(..) if !is_ready => return None,
                Stage::Tunnelling(socket, head, _) => match read_head(socket, head) {
                    Ok(None) => return None,
                    Ok(Some(line))
                        if line.split(' ').nth(1).is_some_and(|status| status.starts_with('2')) =>
                    {
                        self.finish()
                    }
                    answer => {
                        self.addresses.clear();
                        let words = answer
                            .map_or_else(|cause| cause.to_string(), Option::unwrap_or_default);
                        let fix = match words.split(' ').nth(1) {
                            Some("407") => "; check the USER:PASSWORD@ in its URL",
                            _ => "",
                        };
                        self.try_next(Some(format!(
                            "it answers {:.100}{fix}",
                            dago_common::text::printable(&words)
                        )))
                    }
                },
            };
            is_ready = false;
            if step.is_some() {
                return step;
            }
        }
    }

    fn take_addresses(&mut self, reach: &Reach, found: Found) -> Option<Outcome> {
        let Target { port, is_guarded } = &self.target;
        let proxy = reach.proxy.as_ref().filter(|proxy| proxy.is_for(port));
        let at = |found: &[IpAddr], number| {
            Vec::from_iter(found.iter().rev().map(|&ip| SocketAddr::new(ip, number)))
        };
        let (mut addresses, cause) =
            found.map_or_else(|cause| (Vec::new(), Some(cause)), |found| (found, None));
        if let Some(proxy) = proxy.filter(|_| self.direct.is_some()) {
            self.addresses = at(&addresses, proxy.number);
            return self.try_next(cause);
        }
        if *is_guarded {
            // A proxy would take these for itself, whether or not the host knows them.
            if port.host.as_ref().is_some_and(|name| {
                name.trim_end_matches('.').rsplit('.').next() == Some("localhost")
            }) {
                addresses = vec![Ipv4Addr::LOCALHOST.into()];
            }
            let inner =
                Vec::from_iter(addresses.extract_if(.., |ip| !may_reach(reach, ip.to_canonical())));
            // The proxy picks among the addresses itself.
            if let Some(&ip) = inner.first().filter(|_| addresses.is_empty() || proxy.is_some()) {
                return Some(Outcome::Inner(ip));
            }
        }
        self.addresses = at(&addresses, port.number);
        // A name that is allowed exactly and leads into the host's own network needs no way out.
        let is_near =
            !is_guarded && !addresses.is_empty() && !addresses.iter().any(|&ip| is_public(ip));
        let may_be_the_proxys_own = |name: &String| {
            name.rsplit_once('.').is_none_or(|(_, last)| LOCAL_DOMAINS.contains(&last))
        };
        let is_doubtful =
            *is_guarded && addresses.is_empty() && port.host.iter().any(may_be_the_proxys_own);
        let Some(proxy) = proxy.filter(|_| !is_near && !is_doubtful) else {
            return self.try_next(cause);
        };
        // A port that is allowed by its name, such as a database's, is often one that the proxy refuses.
        self.direct = Some(
            Some(std::mem::take(&mut self.addresses)).filter(|_| !is_guarded).unwrap_or_default(),
        );
        self.stage = Stage::Asking(proxy.host.clone());
        None
    }

    /// `cause` is why the last try has failed.
    fn try_next(&mut self, mut cause: Option<String>) -> Option<Outcome> {
        loop {
            let way = if self.direct.is_some() { "the proxy fails: " } else { "" };
            self.cause = self.cause.take().or(cause.take().map(|cause| format!("{way}{cause}")));
            match (self.addresses.pop().map(|address| start_connecting(&address)), &self.direct) {
                (Some(Ok(socket)), _) => {
                    self.stage = Stage::Connecting(socket, Instant::now());
                    return None;
                }
                (Some(Err(error)), _) => cause = Some(error.to_string()),
                (None, Some(_)) => self.addresses = self.direct.take().unwrap_or_default(),
                (None, None) => {
                    return Some(Outcome::Failed(self.cause.take().unwrap_or_default()));
                }
            }
        }
    }

    fn connected(&mut self, reach: &Reach) -> Option<Outcome> {
        let Some(proxy) = reach.proxy.as_ref().filter(|_| self.direct.is_some()) else {
            return self.finish();
        };
        let mut socket = self.take_socket()?;
        // A new socket has room for it. If it has failed, reading tells how.
        let _ = socket.write_all(proxy.request(&self.target.port).as_bytes());
        self.stage = Stage::Tunnelling(socket, Vec::new(), Instant::now());
        None
    }

    fn finish(&mut self) -> Option<Outcome> {
        self.take_socket().map(Outcome::Connected)
    }

    fn take_socket(&mut self) -> Option<TcpStream> {
        match std::mem::replace(&mut self.stage, Stage::Asking(String::new())) {
            Stage::Connecting(socket, _) | Stage::Tunnelling(socket, ..) => Some(socket),
            Stage::Asking(_) => None,
        }
    }
}

/// Returns the first line once the head is whole. A byte at a time, since the server's own may follow.
fn read_head(socket: &mut TcpStream, head: &mut Vec<u8>) -> io::Result<Option<String>> {
    while !head.ends_with(b"\n\r\n") && !head.ends_with(b"\n\n") {
        let mut byte = [0];
        match socket.read(&mut byte) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
            Ok(1) if head.len() < MAX_PROXY_HEAD => head.extend(byte),
            read => return Err(read.err().unwrap_or(io::Error::other("with no HTTP"))),
        }
    }
    Ok(String::from_utf8_lossy(head).lines().next().map(Into::into))
}

fn may_reach(reach: &Reach, ip: IpAddr) -> bool {
    reach.networks.iter().any(|network| network.0.contains(&ip))
        || is_public(ip) && !is_the_hosts(ip)
}

/// If that can't be told, it is taken to be.
fn is_the_hosts(ip: IpAddr) -> bool {
    let is_on_a_link = nix::ifaddrs::getifaddrs().map_or(true, |links| {
        links.filter_map(|link| link.address).any(|address| {
            address.as_sockaddr_in().is_some_and(|own| own.ip() == ip)
                || address.as_sockaddr_in6().is_some_and(|own| own.ip() == ip)
        })
    });
    // A route can make a whole range local. Connecting a UDP socket sends nothing.
    let any: IpAddr =
        if ip.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let source = || {
        UdpSocket::bind((any, 0))
            .and_then(|probe| probe.connect((ip, 9)).and_then(|()| probe.local_addr()))
    };
    is_on_a_link || source().is_ok_and(|source| source.ip() == ip)
}

fn start_connecting(destination: &SocketAddr) -> io::Result<TcpStream> {
    let family = if destination.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket =
        TcpStream::from(rustix::net::socket_with(family, SocketType::STREAM, flags, None)?);
    socket.set_nodelay(true)?;
    match rustix::net::connect(&socket, destination) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
        Err(errno) => Err(errno.into()),
    }
}
