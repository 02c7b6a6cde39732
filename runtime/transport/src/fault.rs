//! Why a host could not be talked to, as read from what ssh said.

use std::fmt;

use crate::Destination;
use crate::settings::Proxy;

/// What kind of failure it was, and so whether trying again can help.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum FaultKind {
    /// The connection broke, or sshd turned it away for having too many.
    Dropped,
    /// Nothing listens there, or the host has no room now.
    Closed,
    /// No route, no answer, no such name, or a key that is not accepted.
    Unreachable,
    /// The host is there, but drags the conversation out.
    Stalled,
    /// The host said no, and would again.
    Refused,
    /// The host keeps no such journey for this caller.
    Unknown,
}

#[derive(Debug)]
pub struct Fault {
    pub kind: FaultKind,
    pub why: String,
}

impl Fault {
    /// The kind of `error`, if it is a fault.
    pub fn kind_of(error: &anyhow::Error) -> Option<FaultKind> {
        error.downcast_ref::<Self>().map(|fault| fault.kind)
    }
}

impl std::error::Error for Fault {}

impl fmt::Display for Fault {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.why.fmt(out)
    }
}

impl Fault {
    /// For an ssh that has ended with `status`, and written `log`.
    pub(crate) fn of_ssh(to: &Destination, status: Option<i32>, log: &str) -> Self {
        let words = last_words(log);
        let said = |signs: &[&str]| signs.iter().any(|sign| log.contains(sign));
        let (kind, why) = match status {
            Some(127) => (
                FaultKind::Unreachable,
                format!(
                    "{to} is not a DAGO host ({words}); its sshd needs ForceCommand, or add --bootstrap to use a plain login"
                ),
            ),
            Some(1) if words.is_empty() => (
                FaultKind::Unreachable,
                format!("{to} ran nothing; is its login shell nologin? `dago doctor` there tells"),
            ),
            Some(1..=127) => (FaultKind::Unreachable, format!("{to} failed: {words}")),
            _ if said(&["Connection refused", "connect failed"]) => {
                (FaultKind::Closed, format!("can't reach {to}: {words}"))
            }
            _ if said(&LASTING) => (FaultKind::Unreachable, format!("can't reach {to}: {words}")),
            _ if words.is_empty() => {
                (FaultKind::Dropped, format!("the connection to {to} was cut"))
            }
            _ => (FaultKind::Dropped, format!("the connection to {to} was cut: {words}")),
        };
        Self { kind, why }
    }

    /// For an ssh whose proxy has hung up, and that has written `log` at the level DEBUG1. `None`
    /// if the proxy did reach the host.
    pub(crate) fn of_proxy(to: &Destination, proxy: &Proxy, log: &str) -> Option<Self> {
        let has_banner = matches!(proxy, Proxy::Jump(_)) && log.contains(BANNER);
        if has_banner || FROM_SSHD.iter().any(|sign| log.contains(sign)) {
            return None;
        }
        // What a command prints on its standard output, ssh takes for a banner.
        let lines = log.lines().filter_map(|line| match line.split_once(BANNER) {
            Some((_, numbered)) => Some(numbered.split_once(": ")?.1),
            None => Some(line).filter(|line| !line.starts_with("debug1:")),
        });
        let log = Vec::from_iter(lines).join("\n");
        let (fault, words) = (Self::of_ssh(to, None, &log), last_words(&log));
        // So does a jump host turn away a crowd.
        let is_crowded =
            ["Connection closed by", "Connection reset by"].iter().any(|sign| words.contains(sign));
        let why = match proxy {
            _ if fault.kind != FaultKind::Dropped || is_crowded => return Some(fault),
            Proxy::Jump(_) if words.is_empty() => return Some(fault),
            Proxy::Jump(jump) => format!("its jump host {jump} says: {words}"),
            Proxy::Command(command) if words.is_empty() => {
                format!("its ProxyCommand ends without a word; try `{command}` by itself")
            }
            Proxy::Command(_) => format!("its ProxyCommand says: {words}"),
        };
        Some(Self { kind: FaultKind::Closed, why: format!("can't reach {to}: {why}") })
    }
}

/// Whether `log` tells of a connection that ended before the host had said a word.
pub(crate) fn ended_at_once(log: &str) -> bool {
    ["kex_exchange_identification", "banner exchange", PROXY_CLOSED]
        .iter()
        .any(|sign| log.contains(sign))
}

fn last_words(log: &str) -> String {
    let tells =
        |line: &&str| !line.is_empty() && !UNINFORMATIVE.iter().any(|sign| line.contains(sign));
    let lines: Vec<&str> = log.lines().map(str::trim).filter(tells).collect();
    format!("{:.1000}", lines[lines.len().saturating_sub(2)..].join("; "))
}

const BANNER: &str = "banner line ";
/// Signs that sshd has spoken: its version, or its words to a connection that it turns away.
const FROM_SSHD: [&str; 3] =
    ["Remote protocol version", "Exceeded MaxStartups", "Not allowed at this time"];
const PROXY_CLOSED: &str = "closed by UNKNOWN port";
/// ssh's lines that add nothing to those around them.
const UNINFORMATIVE: [&str; 4] = [
    PROXY_CLOSED,
    "banner exchange: Connection to UNKNOWN",
    "kex_exchange_identification",
    "stdio forwarding failed",
];

/// ssh's words for failures that the next moment won't mend.
const LASTING: [&str; 15] = [
    "Permission denied",
    "authentication failures",
    "Host key verification failed",
    "Could not resolve",
    "timed out",
    "not responding",
    "No route to host",
    "is unreachable",
    "Bad ",
    "bad configuration options",
    "percent_expand",
    "percent_dollar_expand",
    "Cannot assign requested address",
    "Can't open user config",
    "Unable to negotiate",
];
