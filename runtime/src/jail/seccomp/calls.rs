//! The system calls that the supervisor hears of: those that are denied, those that it was told to
//! watch, and `connect` and `bind`, for the record.

use std::collections::BTreeSet;
use std::fmt;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};
use libseccomp::{ScmpArch, ScmpSyscall};

use super::{DEFAULT, Filter, program};
use crate::jail::{Spec, net};
use crate::sys::{self, Held, Listener};

/// PID 1 needs these to hand us the listener.
const UNWATCHABLE: [&str; 2] = ["sendmsg", "brk"];
/// From here up, the kernel picks ports for those who don't care which.
const FIRST_EPHEMERAL: u16 = 32768;

/// A system call of this architecture.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Call(u32);

impl Call {
    /// Whether `filter` denies it whatever its arguments are.
    pub fn is_denied_by(self, filter: &Filter) -> bool {
        let architecture = match ScmpArch::native() {
            ScmpArch::X8664 => 0xc000_003e,
            ScmpArch::Aarch64 => 0xc000_00b7,
            _ => return false,
        };
        program::denial(filter, self.0, architecture, None).is_some()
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
pub(in crate::jail) fn load(spec: &Spec) -> Result<Option<OwnedFd>> {
    let observed = [libc::SYS_connect as u32, libc::SYS_bind as u32];
    let watched: Vec<u32> = spec.watched.iter().map(|call| call.0).chain(observed).collect();
    match sys::load_seccomp_with_listener(&program::notifying(&spec.filters, &watched)) {
        Err(_) if spec.watched.is_empty() => {
            spec.filters.iter().try_for_each(|filter| sys::load_seccomp(filter))?;
            Ok(None)
        }
        loaded => loaded.map(Some).context(
            "a mechanism watches system calls, which takes a seccomp listener; a container that \
             has its own allows no other",
        ),
    }
}

pub enum Heard {
    /// The profile has denied it.
    Denied { call: Call, default_allows: bool },
    /// The jail has no way there.
    Unreachable(SocketAddr),
    /// It waits for [`Calls::answer`].
    Watched(Call, Held),
}

pub struct Calls {
    listener: Listener,
    filters: Vec<Filter>,
    watched: Vec<Call>,
    init: i32,
    ports: Vec<net::Port>,
    /// The ports that the program has bound, and so may well connect to.
    bound: BTreeSet<u16>,
}

impl Calls {
    pub(in crate::jail) fn new(listener: OwnedFd, spec: &Spec, init: i32) -> Self {
        Self {
            listener: Listener::new(listener),
            filters: spec.filters.clone(),
            watched: spec.watched.clone(),
            init,
            ports: spec.ports.clone(),
            bound: BTreeSet::new(),
        }
    }

    /// Takes one call, once the listener polls as readable. Only a watched one is left waiting.
    pub fn take(&mut self) -> io::Result<Option<Heard>> {
        let Some(held) = self.listener.receive()? else { return Ok(None) };
        let (call, is_init) = (Call(held.number), held.pid == self.init);
        let denial = |filter: &[u8]| {
            program::denial(filter, held.number, held.architecture, Some(&held.arguments))
        };
        if let Some(errno) = self.filters.iter().find_map(|filter| denial(filter)) {
            self.listener.answer(&held, Some(errno));
            let default_allows = denial(DEFAULT).is_none();
            return Ok((!is_init).then_some(Heard::Denied { call, default_allows }));
        }
        Ok(match self.watched.contains(&call) && !is_init {
            true => Some(Heard::Watched(call, held)),
            false => self.answer(&held, true),
        })
    }

    /// Lets a call go ahead, or makes it fail with EPERM.
    pub fn answer(&mut self, held: &Held, may_proceed: bool) -> Option<Heard> {
        let heard = if may_proceed { self.observe(held) } else { None };
        self.listener.answer(held, (!may_proceed).then_some(libc::EPERM));
        heard
    }

    fn observe(&mut self, held: &Held) -> Option<Heard> {
        match held.number.into() {
            libc::SYS_bind => {
                self.bound.insert(address(held)?.port());
                None
            }
            libc::SYS_connect => {
                let to = address(held)?;
                let is_bound = self.bound.contains(&to.port())
                    || to.port() >= FIRST_EPHEMERAL && self.bound.contains(&0);
                // The C library connects to port 0 to learn its routes.
                let is_fine = to.port() == 0
                    || is_bound && net::is_own(to.ip())
                    || net::is_entrance(&self.ports, to);
                (!is_fine).then_some(Heard::Unreachable(to))
            }
            _ => None,
        }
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
