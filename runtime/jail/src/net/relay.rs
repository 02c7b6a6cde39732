//! Carries each connection from the jail's listeners to its real destination, without blocking.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs::File;
use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::Result;
use dago_common::grants::Port;
use dago_common::text::is_plain_name;
use dago_wire::dns::{Answer, Question};
use dago_wire::tls::Hello;
use rustix::event::{PollFd, PollFlags};
use rustix::pipe::PipeFlags;

use super::dial::{Dial, Outcome};
use super::flow::{Flow, PIPE_BYTES, reset};
use super::hello::{Opening, Reader, State};
use super::lookups::{Found, Lookups};
use super::names::{Names, Target};
use super::{Reach, Secrets};
use crate::Denial;

/// Further connections wait in the listeners' backlog.
const MAX_CONNECTIONS: usize = 1024;
/// How many destinations are counted apart, and told of when they can't be reached.
const MAX_DESTINATIONS: usize = 1000;
/// How many denials are told of in a second. The rest are denied all the same.
const DENIALS_A_SECOND: u32 = 100;

pub struct Relay {
    reach: Reach,
    names: Names,
    listeners: Vec<TcpListener>,
    /// Connections that wait for [`Self::admit`].
    unjudged: VecDeque<(TcpStream, Target)>,
    lookups: Lookups,
    dials: Vec<Dial>,
    connections: Vec<Connection>,
    reader: Reader,
    secrets: Option<Secrets>,
    /// One for all connections, since pipes come out of the account's budget. Empty between uses.
    pipe: Option<(File, File)>,
    /// Destinations that could not be reached, each once, with the cause.
    failures: Vec<String>,
    failed: BTreeSet<Port>,
    denials: Vec<Denial>,
    /// When the count of denials began, and the count.
    denied: (Instant, u32),
    /// For each destination of a connection that has ended: the bytes sent and received. `None` has
    /// those beyond [`MAX_DESTINATIONS`].
    traffic: BTreeMap<Option<Port>, [u64; 2]>,
}

struct Connection {
    port: Port,
    /// The jail's socket, then the destination's.
    sockets: [TcpStream; 2],
    /// `flows[i]` is what `sockets[i]` sends to the other.
    flows: [Flow; 2],
    carried: [u64; 2],
    /// Until the jail's first bytes may pass.
    opening: Option<Opening>,
}

impl Relay {
    pub(crate) fn new(
        reach: &Reach,
        secrets: Option<Secrets>,
        listeners: impl Iterator<Item = OwnedFd>,
    ) -> Result<Self> {
        let listeners =
            Vec::from_iter(listeners.take(reach.listeners().len()).map(TcpListener::from));
        for listener in &listeners {
            listener.set_nonblocking(true)?;
            // Its connections inherit it.
            rustix::net::sockopt::set_tcp_nodelay(listener, true)?;
        }
        let pipe = (!listeners.is_empty())
            .then(|| rustix::pipe::pipe_with(PipeFlags::CLOEXEC))
            .transpose()?;
        // A smaller pipe is only slower.
        let _ = pipe.as_ref().map(|(_, to)| rustix::pipe::fcntl_setpipe_size(to, PIPE_BYTES));
        Ok(Self {
            // The values of its secrets are for the child alone.
            reach: Reach { secrets: Default::default(), ..reach.clone() },
            names: Names::default(),
            listeners,
            unjudged: VecDeque::new(),
            lookups: Lookups::default(),
            dials: Vec::new(),
            connections: Vec::new(),
            reader: Reader::default(),
            secrets,
            pipe: pipe.map(|(from, to)| (from.into(), to.into())),
            failures: Vec::new(),
            failed: BTreeSet::new(),
            denials: Vec::new(),
            denied: (Instant::now(), 0),
            traffic: BTreeMap::new(),
        })
    }

    /// What to poll. [`Self::advance`] takes the answers in the same order.
    pub fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        let sockets = self.connections.iter().flat_map(|connection| {
            connection.waits().map(|(side, flags)| PollFd::new(&connection.sockets[side], flags))
        });
        let accepts =
            if self.count() < MAX_CONNECTIONS { PollFlags::IN } else { PollFlags::empty() };
        sockets
            .chain(self.reader.awaited().map(|reader| PollFd::new(reader, PollFlags::IN)))
            .chain(
                self.lookups.running.iter().map(|(_, lookup)| PollFd::new(lookup, PollFlags::IN)),
            )
            .chain(self.dials.iter().filter_map(Dial::interest))
            .chain(self.listeners.iter().map(move |listener| PollFd::new(listener, accepts)))
    }

    /// Returns where each new connection wants to go. Nothing is dialled for it before [`Self::admit`].
    pub fn advance(&mut self, mut ready: impl Iterator<Item = bool>) -> Vec<Port> {
        let flows = self.connections.iter().flat_map(|connection| &connection.flows);
        let mut held: usize = flows.map(|flow| flow.held.len()).sum();
        for mut connection in std::mem::take(&mut self.connections) {
            let woken =
                ready.by_ref().take(connection.waits().count()).filter(|&is| is).count() > 0;
            match self
                .pipe
                .as_ref()
                .filter(|_| woken)
                .map_or(Ok(()), |pipe| connection.step(pipe, &mut held))
            {
                Ok(()) if !connection.flows.iter().all(|flow| flow.ended) => {
                    self.connections.push(connection)
                }
                stepped => self.close(connection, stepped.is_err()),
            }
        }
        if self.reader.awaited().is_some() && ready.next() == Some(true) {
            self.take_hello();
        }
        self.ask_reader();
        let answers = self.lookups.advance(&mut ready);
        for dial in std::mem::take(&mut self.dials) {
            let is_ready = dial.interest().is_some() && ready.next() == Some(true);
            self.dial(dial, &answers, is_ready);
        }
        let known = self.unjudged.len();
        ready
            .enumerate()
            .filter(|(_, is_ready)| *is_ready)
            .for_each(|(index, _)| self.accept(index));
        self.unjudged.range(known..).map(|(_, target)| target.port.clone()).collect()
    }

    /// Whether something that the jail sent may still be on its way.
    pub fn has_outgoing(&self) -> bool {
        self.count() > self.connections.len()
            || self.connections.iter().any(|connection| !connection.flows[0].ended)
    }

    /// Resets the connections that still wait for the host's name server.
    pub fn give_up_lookups(&mut self) {
        for dial in Vec::from_iter(self.dials.extract_if(.., |dial| dial.is_asking())) {
            reset(&dial.inner);
            self.note_failure(dial.target.port, "its name server has not answered");
        }
    }

    pub fn take_failures(&mut self) -> Vec<String> {
        std::mem::take(&mut self.failures)
    }

    pub fn take_denials(&mut self) -> Vec<Denial> {
        std::mem::take(&mut self.denials)
    }

    /// For a query that PID 1 has read.
    pub fn answer(&mut self, question: &Question) -> Answer {
        let answer = self.names.answer(&self.reach, question);
        if answer == Answer::NoSuchName && question.wants_address && is_plain_name(&question.name) {
            self.deny(Denial::Name(question.name.clone()));
        }
        answer
    }

    /// What the jail means by an address that its resolver has given.
    pub fn meaning(&self, to: SocketAddr) -> Option<Port> {
        self.names.meaning(to)
    }

    /// The bytes that the jail has sent to each destination and received from it. `None` stands for all
    /// those that came too late to be counted apart.
    pub fn traffic(&self) -> BTreeMap<Option<Port>, [u64; 2]> {
        let mut traffic = self.traffic.clone();
        self.connections.iter().for_each(|connection| connection.add_to(&mut traffic));
        traffic
    }

    /// Puts through the oldest connection that [`Self::advance`] has told of, or resets it.
    pub fn admit(&mut self, may_pass: bool) {
        match self.unjudged.pop_front() {
            Some((inner, target)) if may_pass => self.dial(Dial::new(inner, target), &[], false),
            refused => refused.iter().for_each(|(inner, _)| reset(inner)),
        }
    }

    /// Resets every connection that has been admitted.
    pub fn cut(&mut self) {
        std::mem::take(&mut self.connections)
            .into_iter()
            .for_each(|connection| self.close(connection, true));
        self.dials.drain(..).for_each(|dial| reset(&dial.inner));
    }

    /// Of connections, in any state.
    fn count(&self) -> usize {
        self.connections.len() + self.unjudged.len() + self.dials.len()
    }

    fn accept(&mut self, index: usize) {
        // Those that are denied take no room, so the number of turns is bounded too.
        for _ in self.count()..MAX_CONNECTIONS {
            let flags = rustix::net::SocketFlags::NONBLOCK | rustix::net::SocketFlags::CLOEXEC;
            let Ok(inner) =
                rustix::net::accept_with(&self.listeners[index], flags).map(TcpStream::from)
            else {
                return;
            };
            match inner.local_addr().map_or(Err(None), |to| self.names.target(&self.reach, to)) {
                Ok(target) => self.unjudged.push_back((inner, target)),
                Err(port) => {
                    reset(&inner);
                    port.into_iter().for_each(|port| self.deny(Denial::Port(port)));
                }
            }
        }
    }

    fn dial(&mut self, mut dial: Dial, answers: &[(String, Found)], is_ready: bool) {
        let Some(outcome) = dial.advance(&self.reach, &mut self.lookups, answers, is_ready) else {
            return self.dials.push(dial);
        };
        let Dial { inner, target: Target { port, is_guarded }, .. } = dial;
        let secrets =
            self.secrets.as_ref().zip(self.reach.secret_ports.iter().position(|one| *one == port));
        let outcome = match (outcome, secrets) {
            (Outcome::Connected(outer), Some((secrets, index))) => secrets
                .intercept(index, &outer)
                .map_or_else(|why| Outcome::Failed(format!("{why:#}")), Outcome::Connected),
            (outcome, _) => outcome,
        };
        match outcome {
            Outcome::Connected(outer) => {
                let (flows, opening) = (Default::default(), is_guarded.then(Opening::default));
                return self.connections.push(Connection {
                    port,
                    sockets: [inner, outer],
                    flows,
                    carried: [0; 2],
                    opening,
                });
            }
            Outcome::Inner(address) => self.deny(Denial::Inner(port, address)),
            Outcome::Failed(cause) => self.note_failure(port, &cause),
        }
        reset(&inner);
    }

    fn ask_reader(&mut self) {
        while self.reader.awaited().is_none()
            && let Some((index, opening)) = find_opening(&mut self.connections, State::Due)
            && let Err(why) = self.reader.ask(opening)
        {
            let connection = self.connections.remove(index);
            self.note_failure(connection.port.clone(), &format!("{why:#}"));
            self.close(connection, true);
        }
    }

    fn take_hello(&mut self) {
        let hello = self.reader.answer();
        let Some((index, opening)) = find_opening(&mut self.connections, State::Asked) else {
            return;
        };
        let Hello::Names(name) = hello else { return opening.state = State::Reading };
        let name = name
            .map(|name| name.trim_end_matches('.').to_ascii_lowercase())
            .filter(|name| is_plain_name(name));
        if name == self.connections[index].port.host {
            return self.connections[index].open();
        }
        let connection = self.connections.remove(index);
        self.deny(Denial::ServerName(connection.port.clone(), name));
        self.close(connection, true);
    }

    fn close(&mut self, connection: Connection, has_failed: bool) {
        connection.sockets.iter().filter(|_| has_failed).for_each(reset);
        connection.add_to(&mut self.traffic);
    }

    fn deny(&mut self, denial: Denial) {
        if self.denied.0.elapsed() >= Duration::from_secs(1) {
            self.denied = (Instant::now(), 0);
        }
        self.denied.1 = self.denied.1.saturating_add(1);
        self.denials.extend((self.denied.1 <= DENIALS_A_SECOND).then_some(denial));
    }

    fn note_failure(&mut self, port: Port, cause: &str) {
        if self.failed.len() < MAX_DESTINATIONS && self.failed.insert(port.clone()) {
            self.failures
                .push(format!("port {port} is allowed, but the host can't reach it: {cause}"));
        }
    }
}

fn find_opening(connections: &mut [Connection], state: State) -> Option<(usize, &mut Opening)> {
    let mut openings = connections
        .iter_mut()
        .enumerate()
        .filter_map(|(index, one)| Some((index, one.opening.as_mut()?)));
    openings.find(|(_, opening)| opening.state == state)
}

impl Connection {
    /// Which sockets to poll, and for what.
    fn waits(&self) -> impl Iterator<Item = (usize, PollFlags)> {
        let is_judged =
            self.opening.as_ref().is_some_and(|opening| opening.state != State::Reading);
        (0..2).filter_map(move |side| {
            let (mut flags, flow) = (PollFlags::empty(), &self.flows[side]);
            flags.set(
                PollFlags::IN,
                !flow.ended && flow.held.is_empty() && !(side == 0 && is_judged),
            );
            flags.set(PollFlags::OUT, !self.flows[1 - side].held.is_empty());
            (!flags.is_empty()).then_some((side, flags))
        })
    }

    fn step(&mut self, pipe: &(File, File), held: &mut usize) -> io::Result<()> {
        let [inner, outer] = &self.sockets;
        // What the destination said comes first: it may have said why it takes no more.
        self.carried[1] += self.flows[1].carry(outer, inner, pipe, held)? as u64;
        match &mut self.opening {
            None => {
                let sent = self.flows[0].carry(inner, outer, pipe, held);
                if sent.is_err() {
                    // Or it has said so only just now.
                    self.carried[1] += self.flows[1].carry(outer, inner, pipe, held)? as u64;
                }
                self.carried[0] += sent? as u64;
            }
            Some(opening) if opening.state == State::Reading => {
                if opening.read(inner)? {
                    self.open();
                }
            }
            Some(_) => {}
        }
        Ok(())
    }

    /// Lets the first bytes pass, and all after them.
    fn open(&mut self) {
        self.flows[0].held = self.opening.take().unwrap_or_default().bytes;
        self.carried[0] += self.flows[0].held.len() as u64;
    }

    fn add_to(&self, traffic: &mut BTreeMap<Option<Port>, [u64; 2]>) {
        let port = Some(self.port.clone());
        let port = if traffic.len() < MAX_DESTINATIONS || traffic.contains_key(&port) {
            port
        } else {
            None
        };
        traffic
            .entry(port)
            .or_default()
            .iter_mut()
            .zip(self.carried)
            .for_each(|(sum, count)| *sum += count);
    }
}
