//! Carries each connection from the jail's listeners to its real destination, without blocking.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use anyhow::Result;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::pipe::{PipeFlags, SpliceFlags, splice};

use super::Port;

/// Further connections wait in the listeners' backlog.
const MAX_CONNECTIONS: usize = 1024;
const PIPE_BYTES: usize = 256 << 10;
/// With this much held for slow readers, we move small pieces only, so memory stays bounded.
const MAX_HELD: usize = 8 << 20;
const SMALL_PIECE: usize = 4 << 10;

pub struct Relay {
    entrances: Vec<Entrance>,
    connections: Vec<Connection>,
    /// One for all connections, since pipes come out of the account's budget. Empty between uses.
    pipe: Option<(File, File)>,
    /// Destinations that could not be reached, each once, with the cause.
    failures: Vec<String>,
    /// Connections that wait for [`Self::admit`], with their entrances.
    knocking: VecDeque<(usize, TcpStream)>,
    /// The bytes that the jail has sent, and those that it has received.
    pub carried: [u64; 2],
}

struct Entrance {
    listener: TcpListener,
    port: Port,
    /// Looked up at the first connection, and kept.
    destinations: Option<Vec<SocketAddr>>,
    has_failed: bool,
}

struct Connection {
    /// The jail's socket, then the destination's.
    sockets: [TcpStream; 2],
    /// `flows[i]` is what `sockets[i]` sends to the other.
    flows: [Flow; 2],
    /// Until the destination answers: the entrance, and which of its addresses is being tried.
    connecting: Option<(usize, usize)>,
}

#[derive(Default)]
struct Flow {
    /// Read, but not yet taken by the other side.
    held: Vec<u8>,
    ended: bool,
}

impl Relay {
    pub(in crate::jail) fn new(
        ports: &[Port],
        listeners: impl Iterator<Item = OwnedFd>,
    ) -> Result<Self> {
        let mut entrances = Vec::new();
        for ((_, port), listener) in super::entrances(ports).into_iter().zip(listeners) {
            let (listener, port) = (TcpListener::from(listener), port.clone());
            listener.set_nonblocking(true)?;
            entrances.push(Entrance { listener, port, destinations: None, has_failed: false });
        }
        let mut pipe = None;
        if !entrances.is_empty() {
            let (from, to) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
            // A smaller pipe is only slower.
            let _ = rustix::pipe::fcntl_setpipe_size(&to, PIPE_BYTES);
            pipe = Some((from.into(), to.into()));
        }
        Ok(Self {
            entrances,
            connections: Vec::new(),
            pipe,
            failures: Vec::new(),
            knocking: VecDeque::new(),
            carried: [0; 2],
        })
    }

    /// What to poll. [`Self::advance`] takes the answers in the same order.
    pub fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        let accepting = self.connections.len() < MAX_CONNECTIONS;
        let listeners = self.entrances.iter().filter(move |_| accepting);
        let listeners = listeners.map(|entrance| PollFd::new(&entrance.listener, PollFlags::IN));
        let sockets = self.connections.iter().flat_map(|connection| {
            connection.waits().map(|(side, flags)| PollFd::new(&connection.sockets[side], flags))
        });
        sockets.chain(listeners)
    }

    pub fn advance(&mut self, mut ready: impl Iterator<Item = bool>) {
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
        for (entrance, _) in ready.enumerate().filter(|(_, is_ready)| *is_ready) {
            self.accept(entrance);
        }
    }

    /// Whether something that the jail sent may still be on its way.
    pub fn has_outgoing(&self) -> bool {
        self.connections.iter().any(|connection| !connection.flows[0].ended)
    }

    pub fn take_failures(&mut self) -> Vec<String> {
        std::mem::take(&mut self.failures)
    }

    /// Where the next connection that waits wants to go. Nothing has been dialled for it.
    pub fn knocking(&self) -> Option<&Port> {
        self.knocking.front().map(|(entrance, _)| &self.entrances[*entrance].port)
    }

    /// Puts that connection through, or resets it.
    pub fn admit(&mut self, may_pass: bool) {
        let Some((entrance, inner)) = self.knocking.pop_front() else { return };
        if !may_pass {
            return reset(&inner);
        }
        let prepared = inner.set_nonblocking(true).and_then(|()| inner.set_nodelay(true));
        match prepared.and_then(|()| self.dial(entrance, 0, ErrorKind::NotFound.into())) {
            Ok((outer, tried)) => self.connections.push(Connection {
                sockets: [inner, outer],
                flows: Default::default(),
                connecting: Some((entrance, tried)),
            }),
            Err(_) => reset(&inner),
        }
    }

    /// Resets every connection that has been put through.
    pub fn cut(&mut self) {
        self.connections.drain(..).for_each(|connection| connection.sockets.iter().for_each(reset));
    }

    fn accept(&mut self, entrance: usize) {
        while self.connections.len() + self.knocking.len() < MAX_CONNECTIONS
            && let Ok((inner, _)) = self.entrances[entrance].listener.accept()
        {
            self.knocking.push_back((entrance, inner));
        }
    }

    /// Starts to connect to the entrance's addresses from the `first` on. `cause` is why the one
    /// before it failed.
    fn dial(
        &mut self,
        index: usize,
        first: usize,
        mut cause: io::Error,
    ) -> io::Result<(TcpStream, usize)> {
        let Entrance { port, destinations, has_failed, .. } = &mut self.entrances[index];
        let destinations = destinations.get_or_insert_with(|| {
            resolve(port).unwrap_or_else(|error| {
                cause = error;
                Vec::new()
            })
        });
        for (tried, destination) in destinations.iter().enumerate().skip(first) {
            match start_connecting(destination) {
                Ok(socket) => return Ok((socket, tried)),
                Err(error) if tried == 0 => cause = error,
                Err(_) => {}
            }
        }
        if !std::mem::replace(has_failed, true) {
            self.failures
                .push(format!("port {port} is allowed, but the host can't reach it: {cause}"));
        }
        Err(cause)
    }

    fn step(&mut self, connection: &mut Connection, held: &mut usize) -> io::Result<()> {
        if let Some((entrance, tried)) = connection.connecting.take()
            && let Some(cause) = connection.sockets[1].take_error()?
            // A destination that answered and then reset us is not one to pass over.
            && !matches!(cause.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe)
        {
            let (outer, tried) = self.dial(entrance, tried + 1, cause)?;
            (connection.sockets[1], connection.connecting) = (outer, Some((entrance, tried)));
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

fn resolve(port: &Port) -> io::Result<Vec<SocketAddr>> {
    let addresses = match &port.host {
        Some(host) => crate::lookup::addresses(host)?,
        None => vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()],
    };
    Ok(addresses.into_iter().map(|address| (address, port.number).into()).collect())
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
