//! Carries each connection from the jail's listeners to its real destination, without blocking.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use anyhow::Result;
use dago_common::grants::Port;
use dago_common::lookup::Lookup;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::pipe::{PipeFlags, SpliceFlags, splice};

/// Further connections wait in the listeners' backlog.
const MAX_CONNECTIONS: usize = 1024;
const PIPE_BYTES: usize = 256 << 10;
/// With this much held for slow readers, we move small pieces only, so memory stays bounded.
const MAX_HELD: usize = 8 << 20;
const SMALL_PIECE: usize = 4 << 10;
/// How long a failed look-up stands, so that a jail can't keep the host busy with them.
const LOOKUP_PAUSE: Duration = Duration::from_secs(1);

pub struct Relay {
    endpoints: Vec<Endpoint>,
    connections: Vec<Connection>,
    /// One for all connections, since pipes come out of the account's budget. Empty between uses.
    pipe: Option<(File, File)>,
    /// Destinations that could not be reached, each once, with the cause.
    failures: Vec<String>,
    /// Connections that wait for [`Self::admit`], with their endpoints.
    unjudged: VecDeque<(usize, TcpStream)>,
    /// The bytes that the jail has sent, and those that it has received.
    pub carried: [u64; 2],
}

struct Endpoint {
    listener: TcpListener,
    port: Port,
    addresses: Addresses,
    has_failed: bool,
}

/// Of a destination. They are looked up at the first connection, and kept.
enum Addresses {
    Known(Vec<IpAddr>),
    /// With the connections that wait for them.
    Asked(Lookup, Vec<TcpStream>),
    Unknown {
        ask_from: Instant,
    },
}

struct Connection {
    /// The jail's socket, then the destination's.
    sockets: [TcpStream; 2],
    /// `flows[i]` is what `sockets[i]` sends to the other.
    flows: [Flow; 2],
    /// Until the destination answers: the endpoint, and which of its addresses is being tried.
    connecting: Option<(usize, usize)>,
}

#[derive(Default)]
struct Flow {
    /// Read, but not yet taken by the other side.
    held: Vec<u8>,
    ended: bool,
}

impl Relay {
    pub(crate) fn new(ports: &[Port], listeners: impl Iterator<Item = OwnedFd>) -> Result<Self> {
        let mut endpoints = Vec::new();
        for ((_, port), listener) in super::endpoints(ports).into_iter().zip(listeners) {
            let (listener, port) = (TcpListener::from(listener), port.clone());
            listener.set_nonblocking(true)?;
            let addresses = match port.host.as_ref().map(|host| host.parse()) {
                None => {
                    Addresses::Known(vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()])
                }
                Some(Ok(address)) => Addresses::Known(vec![address]),
                Some(Err(_)) => Addresses::Unknown { ask_from: Instant::now() },
            };
            endpoints.push(Endpoint { listener, port, addresses, has_failed: false });
        }
        let mut pipe = None;
        if !endpoints.is_empty() {
            let (from, to) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
            // A smaller pipe is only slower.
            let _ = rustix::pipe::fcntl_setpipe_size(&to, PIPE_BYTES);
            pipe = Some((from.into(), to.into()));
        }
        Ok(Self {
            endpoints,
            connections: Vec::new(),
            pipe,
            failures: Vec::new(),
            unjudged: VecDeque::new(),
            carried: [0; 2],
        })
    }

    /// What to poll. [`Self::advance`] takes the answers in the same order.
    pub fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        let sockets = self.connections.iter().flat_map(|connection| {
            connection.waits().map(|(side, flags)| PollFd::new(&connection.sockets[side], flags))
        });
        let accepts =
            if self.count() < MAX_CONNECTIONS { PollFlags::IN } else { PollFlags::empty() };
        // An endpoint takes no more connections until it knows where they go.
        sockets.chain(self.endpoints.iter().map(move |endpoint| match &endpoint.addresses {
            Addresses::Asked(lookup, _) => PollFd::new(lookup, PollFlags::IN),
            _ => PollFd::new(&endpoint.listener, accepts),
        }))
    }

    /// Returns where each new connection wants to go. Nothing is dialled for it before [`Self::admit`].
    pub fn advance(&mut self, mut ready: impl Iterator<Item = bool>) -> Vec<Port> {
        let flows = self.connections.iter().flat_map(|connection| &connection.flows);
        let mut held: usize = flows.map(|flow| flow.held.len()).sum();
        for mut connection in std::mem::take(&mut self.connections) {
            let woken =
                ready.by_ref().take(connection.waits().count()).filter(|&is| is).count() > 0;
            match if woken { self.step(&mut connection, &mut held) } else { Ok(()) } {
                Ok(()) if connection.flows.iter().all(|flow| flow.ended) => {}
                Ok(()) => self.connections.push(connection),
                Err(_) => connection.sockets.iter().for_each(reset),
            }
        }
        let known = self.unjudged.len();
        for (index, _) in ready.enumerate().filter(|(_, is_ready)| *is_ready) {
            match &mut self.endpoints[index].addresses {
                Addresses::Asked(lookup, _) => {
                    if let Some(found) = lookup.advance() {
                        self.resolved(index, found);
                    }
                }
                _ => self.accept(index),
            }
        }
        self.unjudged.range(known..).map(|(index, _)| self.endpoints[*index].port.clone()).collect()
    }

    /// Whether something that the jail sent may still be on its way.
    pub fn has_outgoing(&self) -> bool {
        self.count() > self.connections.len()
            || self.connections.iter().any(|connection| !connection.flows[0].ended)
    }

    pub fn take_failures(&mut self) -> Vec<String> {
        std::mem::take(&mut self.failures)
    }

    /// Puts through the oldest connection that [`Self::advance`] has told of, or resets it.
    pub fn admit(&mut self, may_pass: bool) {
        let Some((index, inner)) = self.unjudged.pop_front() else { return };
        let Endpoint { port, addresses, .. } = &mut self.endpoints[index];
        match addresses {
            Addresses::Known(_) if may_pass => self.connect(index, inner),
            Addresses::Asked(_, waiting) if may_pass => waiting.push(inner),
            Addresses::Unknown { ask_from } if may_pass && *ask_from <= Instant::now() => {
                match Lookup::start(port.host.as_deref().unwrap_or_default()) {
                    Ok(lookup) => *addresses = Addresses::Asked(lookup, vec![inner]),
                    Err(cause) => {
                        reset(&inner);
                        self.resolved(index, Err(cause));
                    }
                }
            }
            _ => reset(&inner),
        }
    }

    /// Resets every connection that has been admitted.
    pub fn cut(&mut self) {
        self.connections.drain(..).for_each(|connection| connection.sockets.iter().for_each(reset));
        for endpoint in &mut self.endpoints {
            if let Addresses::Asked(_, waiting) = &mut endpoint.addresses {
                waiting.drain(..).for_each(|inner| reset(&inner));
            }
        }
    }

    /// Of connections, in any state.
    fn count(&self) -> usize {
        let waiting = self.endpoints.iter().map(|endpoint| match &endpoint.addresses {
            Addresses::Asked(_, waiting) => waiting.len(),
            _ => 0,
        });
        self.connections.len() + self.unjudged.len() + waiting.sum::<usize>()
    }

    fn accept(&mut self, index: usize) {
        while self.count() < MAX_CONNECTIONS
            && let Ok((inner, _)) = self.endpoints[index].listener.accept()
        {
            self.unjudged.push_back((index, inner));
        }
    }

    fn resolved(&mut self, index: usize, found: io::Result<Vec<IpAddr>>) {
        let is_known = found.is_ok();
        let addresses = found.map(Addresses::Known).unwrap_or_else(|cause| {
            self.note_failure(index, &cause);
            Addresses::Unknown { ask_from: Instant::now() + LOOKUP_PAUSE }
        });
        if let Addresses::Asked(_, waiting) =
            std::mem::replace(&mut self.endpoints[index].addresses, addresses)
        {
            for inner in waiting {
                if is_known { self.connect(index, inner) } else { reset(&inner) }
            }
        }
    }

    fn connect(&mut self, index: usize, inner: TcpStream) {
        let prepared = inner.set_nonblocking(true).and_then(|()| inner.set_nodelay(true));
        match prepared.and_then(|()| self.dial(index, 0, ErrorKind::NotFound.into())) {
            Ok((outer, tried)) => self.connections.push(Connection {
                sockets: [inner, outer],
                flows: Default::default(),
                connecting: Some((index, tried)),
            }),
            Err(_) => reset(&inner),
        }
    }

    /// Starts to connect to the endpoint's addresses from the `first` on. `cause` is why the one
    /// before it failed.
    fn dial(
        &mut self,
        index: usize,
        first: usize,
        mut cause: io::Error,
    ) -> io::Result<(TcpStream, usize)> {
        if let Endpoint { port, addresses: Addresses::Known(addresses), .. } =
            &self.endpoints[index]
        {
            for (tried, &address) in addresses.iter().enumerate().skip(first) {
                match start_connecting(&(address, port.number).into()) {
                    Ok(socket) => return Ok((socket, tried)),
                    Err(error) if tried == 0 => cause = error,
                    Err(_) => {}
                }
            }
        }
        self.note_failure(index, &cause);
        Err(cause)
    }

    fn note_failure(&mut self, index: usize, cause: &io::Error) {
        let Endpoint { port, has_failed, .. } = &mut self.endpoints[index];
        if !std::mem::replace(has_failed, true) {
            self.failures
                .push(format!("port {port} is allowed, but the host can't reach it: {cause}"));
        }
    }

    fn step(&mut self, connection: &mut Connection, held: &mut usize) -> io::Result<()> {
        if let Some((endpoint, tried)) = connection.connecting.take()
            && let Some(cause) = connection.sockets[1].take_error()?
            // A destination that answered and then reset us is not one to pass over.
            && !matches!(cause.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe)
        {
            let (outer, tried) = self.dial(endpoint, tried + 1, cause)?;
            (connection.sockets[1], connection.connecting) = (outer, Some((endpoint, tried)));
            return Ok(());
        }
        let pipe = self.pipe.as_ref().ok_or(ErrorKind::NotFound)?;
        let [inner, outer] = &connection.sockets;
        let [outgoing, incoming] = &mut connection.flows;
        // What the destination said comes first: it may have said why it takes no more.
        self.carried[1] += incoming.carry(outer, inner, pipe, held)? as u64;
        self.carried[0] += outgoing.carry(inner, outer, pipe, held)? as u64;
        Ok(())
    }
}

impl Connection {
    /// Which sockets to poll, and for what.
    fn waits(&self) -> impl Iterator<Item = (usize, PollFlags)> {
        (0..2).filter_map(|side| {
            let mut flags = PollFlags::empty();
            if self.connecting.is_some() {
                flags.set(PollFlags::OUT, side == 1);
            } else {
                flags.set(
                    PollFlags::IN,
                    !self.flows[side].ended && self.flows[side].held.is_empty(),
                );
                flags.set(PollFlags::OUT, !self.flows[1 - side].held.is_empty());
            }
            (!flags.is_empty()).then_some((side, flags))
        })
    }
}

impl Flow {
    /// Moves one piece, and returns how much it has read. `held` is the sum that all flows hold.
    fn carry(
        &mut self,
        from: &TcpStream,
        mut to: &TcpStream,
        (pipe_out, pipe_in): &(File, File),
        held: &mut usize,
    ) -> io::Result<usize> {
        if !self.held.is_empty() {
            let sent = or_nothing(to.write(&self.held))?;
            self.held = self.held.split_off(sent);
            return Ok(0);
        }
        if self.ended {
            return Ok(0);
        }
        let piece = if *held < MAX_HELD { PIPE_BYTES } else { SMALL_PIECE };
        let count = match splice_now(from, pipe_in, piece) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(0),
            count => count?,
        };
        if count == 0 {
            self.ended = true;
            return to.shutdown(Shutdown::Write).map(|()| 0);
        }
        let sent = or_nothing(splice_now(pipe_out, to, count));
        self.held = vec![0; count - sent.as_ref().unwrap_or(&0)];
        *held += self.held.len();
        (&*pipe_out).read_exact(&mut self.held)?;
        sent.map(|_| count)
    }
}

fn splice_now(from: impl AsFd, to: impl AsFd, most: usize) -> io::Result<usize> {
    Ok(splice(from, None, to, None, most, SpliceFlags::NONBLOCK)?)
}

fn or_nothing(sent: io::Result<usize>) -> io::Result<usize> {
    sent.or_else(|error| if error.kind() == ErrorKind::WouldBlock { Ok(0) } else { Err(error) })
}

/// Makes the close that follows a reset, so that a failure does not look like a clean end.
fn reset(socket: &TcpStream) {
    let _ = rustix::net::sockopt::set_socket_linger(socket, Some(Duration::ZERO));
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
