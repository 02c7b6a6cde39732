//! The system calls that the supervisor hears of: those that are denied, those that it was told to
//! watch, and `connect` and `bind`, for the record.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::str::FromStr;
use std::sync::Arc;
use std::{fmt, io};

use anyhow::{Context, Error, Result, ensure};
use dago_common::grants::Port;
use dago_sys::{Held, Listener};
use libseccomp::ScmpSyscall;

use super::{DEFAULT, Filter, program};
use crate::{Spec, net};

/// PID 1 needs these to hand us the listener.
const UNWATCHABLE: [&str; 2] = ["sendmsg", "brk"];
/// Further watched calls fail, and further denials go untold.
const MAX_HELD: usize = 1 << 16;
/// From here up, the kernel picks ports for those who don't care which.
const FIRST_EPHEMERAL: u16 = 32768;

/// A system call of this architecture.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Call(u32);

impl Call {
    /// Whether `filter` denies it whatever its arguments are.
    pub fn is_denied_by(self, filter: &Filter) -> bool {
        program::ARCHITECTURE
            .is_some_and(|ours| program::denial(filter, self.0, ours, None).is_some())
    }
}

impl FromStr for Call {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        ensure!(
            !UNWATCHABLE.contains(&name),
            "{name} can't be watched: the jail needs it to start"
        );
        let number =
            ScmpSyscall::from_name(name).ok().and_then(|call| i32::from(call).try_into().ok());
        number.map(Self).with_context(|| format!("this machine has no system call {name}"))
    }
}

impl fmt::Display for Call {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        ScmpSyscall::from(self.0 as i32).get_name().unwrap_or_else(|_| self.0.to_string()).fmt(out)
    }
}

/// Runs in the jail. Where no listener can be had and none is needed, denials go unobserved.
pub(crate) fn load(spec: &Spec) -> Result<Option<OwnedFd>> {
    let observed = [libc::SYS_connect as u32, libc::SYS_bind as u32];
    let watched: Vec<u32> = spec.watched.iter().map(|call| call.0).chain(observed).collect();
    match dago_sys::load_seccomp_with_listener(&program::notifying(&spec.filters, &watched, spec)) {
        Err(_) if spec.watched.is_empty() => {
            dago_sys::load_seccomp(&dago_sys::encode_filter(program::own_rules(spec)))?;
            spec.filters.iter().try_for_each(|filter| dago_sys::load_seccomp(filter))?;
            Ok(None)
        }
        loaded => loaded.map(Some).context(
            "a mechanism watches system calls, which takes a seccomp listener; a container that \
             has its own allows no other",
        ),
    }
}

/// Why a call will fail.
pub enum Denial {
    Profile {
        call: Call,
        default_allows: bool,
    },
    /// The jail has no way there.
    Unreachable(SocketAddr),
    /// A connection to a name that is allowed, at another port.
    Port(Port),
    /// A look-up of a name that is not.
    Name(String),
    /// A connection that only a pattern allows, and that would have led to this address.
    Inner(Port, IpAddr),
    /// One on which TLS named this other server, or none.
    ServerName(Port, Option<String>),
}

/// A call that waits, and goes on when this is dropped. Any thread may do that.
pub struct HeldCall {
    listener: Arc<Listener>,
    held: Held,
    errno: Option<i32>,
    /// Set if it is one of [`Spec::watched`]. It then fails unless it is allowed.
    pub watched: Option<Call>,
    pub denial: Option<Denial>,
    /// Set if it binds a port of the jail's own that was tried before. Those tries were told of as
    /// [`Denial::Unreachable`], but have only come early.
    pub awaited_port: Option<u16>,
}

impl HeldCall {
    pub fn arguments(&self) -> [u64; 6] {
        self.held.arguments
    }

    pub fn allow(&mut self) {
        self.errno.take_if(|_| self.watched.is_some());
    }
}

impl Drop for HeldCall {
    fn drop(&mut self) {
        self.listener.answer(&self.held, self.errno);
    }
}

pub struct Calls {
    listener: Arc<Listener>,
    filters: Vec<Filter>,
    watched: Vec<Call>,
    init: i32,
    reach: net::Reach,
    /// The ports that the program has bound, and so may well connect to.
    bound: BTreeSet<u16>,
    /// The other ports of its own that it has tried.
    tried: BTreeSet<u16>,
}

impl Calls {
    pub(crate) fn new(listener: OwnedFd, spec: &Spec, init: i32) -> Self {
        Self {
            listener: Listener::new(listener).into(),
            filters: spec.filters.clone(),
            watched: spec.watched.clone(),
            init,
            reach: net::Reach { secrets: Default::default(), ..spec.reach.clone() },
            bound: BTreeSet::new(),
            tried: BTreeSet::new(),
        }
    }

    /// Takes one call, once the listener polls as readable. Those of PID 1 are answered at once, and
    /// so are those of which there is nothing to tell.
    pub fn take(&mut self) -> io::Result<Option<HeldCall>> {
        let Some(held) = self.listener.receive()? else { return Ok(None) };
        let (call, is_init) = (Call(held.number), held.pid == self.init);
        let errno_of = |filter: &[u8]| {
            program::denial(filter, held.number, held.architecture, Some(&held.arguments))
        };
        let errno = self.filters.iter().find_map(|filter| errno_of(filter));
        let mut taken = HeldCall {
            listener: self.listener.clone(),
            held,
            errno,
            watched: None,
            denial: None,
            awaited_port: None,
        };
        match held.number.into() {
            _ if errno.is_some() => {
                let default_allows = errno_of(DEFAULT).is_none();
                taken.denial = Some(Denial::Profile { call, default_allows });
            }
            libc::SYS_bind => {
                taken.awaited_port = address(&held).and_then(|at| self.bind(at.port()))
            }
            libc::SYS_connect => taken.denial = address(&held).and_then(|to| self.connect(to)),
            _ => {}
        }
        if errno.is_none() && self.watched.contains(&call) && !is_init {
            (taken.errno, taken.watched) = (Some(libc::EPERM), Some(call));
        }
        // Callers that are killed while they wait leave their calls behind.
        let has_room = Arc::strong_count(&self.listener) <= MAX_HELD;
        let has_news =
            taken.watched.is_some() || taken.denial.is_some() || taken.awaited_port.is_some();
        Ok((!is_init && has_room && has_news).then_some(taken))
    }

    fn bind(&mut self, port: u16) -> Option<u16> {
        self.bound.insert(port);
        self.tried.take(&port)
    }

    fn connect(&mut self, to: SocketAddr) -> Option<Denial> {
        let is_own = net::is_own(to.ip());
        let is_bound = self.bound.contains(&to.port())
            || to.port() >= FIRST_EPHEMERAL && self.bound.contains(&0);
        // The C library connects to port 0 to learn its routes.
        if to.port() == 0 || is_bound && is_own || self.reach.has_listener(to) {
            return None;
        }
        if is_own {
            self.tried.insert(to.port());
        }
        Some(Denial::Unreachable(to))
    }
}

impl AsFd for Calls {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }
}

/// The IP address that a call's second argument points to.
fn address(held: &Held) -> Option<SocketAddr> {
    let mut bytes = [0; 24];
    let length = bytes.len().min(held.arguments[2] as u32 as usize);
    held.peek(held.arguments[1], &mut bytes[..length]).ok()?;
    let ip = match u16::from_ne_bytes([bytes[0], bytes[1]]).into() {
        libc::AF_INET => IpAddr::from(*bytes[4..].first_chunk::<4>()?),
        libc::AF_INET6 => IpAddr::from(*bytes[8..].first_chunk::<16>()?),
        _ => return None,
    };
    Some(SocketAddr::new(ip.to_canonical(), u16::from_be_bytes([bytes[2], bytes[3]])))
}
