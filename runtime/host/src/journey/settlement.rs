//! What each side of a hand-over does next, given what it has on disk and what it has heard.
//!
//! Nothing here does I/O, so the tests can put both sides through any order of messages and crashes.

#[cfg(test)]
mod properties;

use std::time::Duration;

use dago_transport::{Fault, FaultKind};

use super::protocol::Committed;

/// The answer to an offer. `L` is the connection.
pub enum Offered<L> {
    /// The host waits for the commit. Dropping the link withdraws the offer.
    Ready {
        link: L,
        id: dago_agent::Id,
        host_id: String,
    },
    Settled(Settled),
}

/// The two answers that end a hand-over.
#[derive(Debug, Clone, PartialEq)]
pub enum Settled {
    Have { host_id: String },
    Never(String),
}

/// Where the sender stands.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Standing {
    /// The agent is in its jail, and has asked to go.
    Running {
        may_wait: bool,
    },
    Parked {
        is_killed: bool,
        is_overdue: bool,
    },
    /// The departure record is on disk, so "commit" may have been said.
    Departing {
        is_killed: bool,
        is_overdue: bool,
    },
}

/// What the sender does next.
#[derive(Debug, PartialEq)]
pub enum Step<L> {
    /// Puts the departure record on disk, and only then commits.
    Depart {
        link: L,
        host_id: String,
    },
    Commit(L),
    /// Keeps only a pointer.
    Moved {
        host_id: String,
    },
    /// Offers it again later.
    Wait(String),
    /// The receiver does not have it, and will not get it: `go` returns, or the journey fails.
    Keep(String),
    /// The same, for a journey that was killed.
    Kill,
    /// Ends the journey here, and says that the receiver may have it.
    Abandon(String),
}

impl Standing {
    /// `to` names the receiver.
    pub fn step<L>(self, to: &str, heard: Result<Offered<L>, Fault>) -> Step<L> {
        use Offered::{Ready, Settled as Final};
        match (self, heard) {
            (Self::Running { .. }, Ok(Final(Settled::Have { .. }))) => {
                Step::Keep(format!("{to} claims a hop that was never made"))
            }
            (_, Ok(Final(Settled::Have { host_id }))) => Step::Moved { host_id },
            (Self::Parked { is_killed: true, .. }, _)
            | (Self::Departing { is_killed: true, .. }, Ok(Final(Settled::Never(_)))) => Step::Kill,
            (_, Ok(Final(Settled::Never(why)))) => Step::Keep(why),

            // An earlier commit may still be on its way, so no refusal but "never" is safe to act on.
            (Self::Departing { .. }, Ok(Ready { link, .. })) => Step::Commit(link),
            (Self::Departing { is_killed, is_overdue }, Err(fault)) => {
                // A host that is down gets the kill when it is back. One that stalls would not.
                match is_overdue || is_killed && fault.kind == FaultKind::Stalled {
                    true => Step::Abandon(fault.why),
                    false => Step::Wait(fault.why),
                }
            }

            (_, Ok(Ready { link, host_id, .. })) => Step::Depart { link, host_id },
            (_, Err(fault)) if fault.kind == FaultKind::Refused => Step::Keep(fault.why),
            (Self::Running { may_wait: false }, Err(fault)) => Step::Keep(fault.why),
            (Self::Parked { is_overdue: true, .. }, Err(fault)) => {
                Step::Keep(format!("the wait for {to} is over: {fault}"))
            }
            (_, Err(fault)) => Step::Wait(fault.why),
        }
    }
}

/// What the receiver has on disk about a journey.
#[derive(Debug, Default, Clone)]
pub struct History {
    /// Why it has promised never to take the hop in question.
    pub promise: Option<String>,
    /// The last hop that it has accepted.
    pub last_visit: Option<u32>,
}

impl History {
    /// The answer that has been given for `hop`, if one has. No policy can change it.
    pub fn answer(self, hop: u32, own_id: &str) -> Option<Settled> {
        // A later visit could only have come of this one.
        let has_it = self.last_visit >= Some(hop);
        let have = has_it.then(|| Settled::Have { host_id: own_id.to_owned() });
        self.promise.map(Settled::Never).or(have)
    }
}

/// What the receiver makes of an offer, before it reads the archive.
#[derive(Debug, PartialEq)]
pub enum Reception {
    /// The hop was committed to another host of the same name, and only that one can settle it.
    Misdirected,
    Repeat(Settled),
    /// It may have run here, and have been forgotten since.
    TooOld,
    Receive,
}

impl Reception {
    pub fn of(
        committed: Option<&Committed>,
        earlier: Option<Settled>,
        own_id: &str,
        retention: Duration,
    ) -> Self {
        match (committed, earlier) {
            (Some(committed), _) if committed.host_id != own_id => Self::Misdirected,
            (_, Some(answer)) => Self::Repeat(answer),
            (Some(committed), None) if committed.seconds_ago > retention.as_secs() => Self::TooOld,
            _ => Self::Receive,
        }
    }
}

/// How the receiver turns down for good a hop that may have been committed.
#[derive(Debug, PartialEq)]
pub enum Denial {
    Repeat(Settled),
    /// Puts "never" on disk, where a commit that is still on its way finds it, and then says it.
    Promise,
    /// Says "never", and stores nothing: no connection is left on which a commit could come.
    Tell,
    /// Says to ask again.
    Postpone,
}

impl Denial {
    /// `may_store` says that the caller has been checked and has room. `is_arriving` says that
    /// another connection is offering the same hop.
    pub fn of(earlier: Option<Settled>, may_store: bool, is_arriving: bool) -> Self {
        match earlier {
            Some(answer) => Self::Repeat(answer),
            None if may_store => Self::Promise,
            None if is_arriving => Self::Postpone,
            None => Self::Tell,
        }
    }
}
