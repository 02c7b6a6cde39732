//! What `dago` and hosts say to a host. docs/formats.md describes the conversations.

use std::io::{self, Read};

use anyhow::{Context, Result, ensure};
use dago_agent::{Envelope, Id, Key, Report, TrailEntry};
use dago_common::units::Time;
use dago_common::wait::Watch;
use dago_transport::{Client, Destination, Fault, FaultKind, Link};
use dago_wire::frames::Kind;
use dago_wire::stream;
use serde::{Deserialize, Serialize};

use crate::spool::Ending;

/// The SSH command under which a host speaks this protocol.
pub const COMMAND: &str = "dago-protocol";
const VERSION: u32 = 1;
/// How many beats may come before a reply, except in a wait: five minutes' worth.
const MAX_BEATS: u32 = 60;
/// The longest host ID that is taken from a peer. Ours have 32 characters.
const MAX_HOST_ID: usize = 64;
/// The most that is kept of a peer's word on a journey.
const MAX_SUMMARY: usize = 16 << 10;

/// The first message of a conversation.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "ask", rename_all = "snake_case")]
pub enum Request {
    Offer(Box<Offer>),
    Follow(Query),
    List {
        prefix: String,
        all: bool,
    },
    Remove(Removal),
    /// Which key did we log in with?
    Key,
    Info,
    /// Is this child there, or beyond? `visited` has the IDs of the hosts that have been asked.
    Locate {
        id: Id,
        visited: Vec<String>,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Offer {
    pub envelope: Envelope,
    /// The archive and the output together.
    pub bytes: u64,
    /// Set if the sender may have said "commit" before.
    pub committed: Option<Committed>,
    /// Set if the envelope has only the end of the trail.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rest: Option<Rest>,
}

/// Of a journey that the host has had before.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Rest {
    pub id: Id,
    /// The hop of the first entry that comes.
    pub first: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Committed {
    /// A name may lead to several hosts, and only this one can settle the hop.
    pub host_id: String,
    pub seconds_ago: u64,
}

/// The sender's second word in a hand-over.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "ask", rename_all = "snake_case")]
pub enum Decision {
    Commit,
}

/// A question that is passed on to wherever the agent is.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct Query {
    /// An ID, or the start of one.
    pub id: String,
    pub kill: bool,
    /// Send the output from this offset on, until the journey ends.
    pub wait_from: Option<u64>,
    /// What to send if it has ended.
    pub fetch: Option<Payload>,
    /// The IDs of the hosts that have passed this on.
    pub via: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Payload {
    Result,
    Archive,
    Envelope,
    /// What went in to a command. Only a host whose final archive has notes knows this word.
    Original,
}

/// One pass over all the hosts of a finished journey.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Removal {
    pub id: String,
    /// `None` from the owner: make both passes.
    pub pass: Option<Pass>,
    /// The IDs of the hosts that this pass has reached.
    pub visited: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Pass {
    Check,
    Remove,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "say", rename_all = "snake_case")]
pub enum Reply {
    /// Go on with the archive and the output.
    Send {
        /// Whether a later offer of this journey may have a [`Rest`].
        #[serde(default)]
        takes_rest: bool,
        /// Only for an offer with one: the host has the output up to here.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        has: Option<Ending>,
    },
    /// It is on disk, and will run if the sender commits.
    Ready {
        id: Id,
        host_id: String,
    },
    /// It is accepted, now or earlier.
    Have {
        id: Id,
        host_id: String,
    },
    /// It was never accepted here and never will be.
    Never {
        why: String,
    },
    /// Not this time. `passing` says that the cause may go away.
    Refused {
        why: String,
        passing: bool,
    },
    /// The caller has no such journey here, or at a host further on.
    Unknown {
        why: String,
    },
    Status(Box<Status>),
    /// The agent has returned to a host that the query came through.
    Back {
        host_id: String,
    },
    Listing {
        journeys: Vec<Status>,
        more: usize,
    },
    Visited {
        hosts: Vec<String>,
    },
    Located {
        found: bool,
        hosts: Vec<String>,
    },
    Key {
        key: Key,
    },
    Info {
        info: serde_json::Value,
    },
    /// Still waiting.
    Beat,
    /// Comes before the reply, if the request has `stay`: another may follow on this session.
    Staying,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Queued,
    Running,
    Parked,
    Departing,
    /// It waits for the host's steward.
    Held,
    Ended,
    /// It has moved to a host that can't be asked now.
    Unreachable,
    /// An upload that never became a journey.
    Refused,
}

/// Where a journey stands: the JSON of `status` and `ls`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Status {
    pub id: Option<Id>,
    pub name: String,
    pub state: Phase,
    pub host: String,
    pub hop: u32,
    pub sent: Time,
    pub is_command: bool,
    /// What it waits for, or why it failed.
    pub detail: Option<String>,
    /// Of the last visit, once the journey has ended.
    pub report: Option<Report>,
    /// The finished visits. Listings leave them out.
    pub trail: Vec<TrailEntry>,
}

impl Status {
    /// As it is shown, and no longer passed on.
    pub fn joined(mut self) -> Self {
        let in_trail = self.trail.iter_mut().map(|stop| &mut stop.report);
        in_trail.chain(&mut self.report).for_each(Report::join_missing);
        self
    }

    /// Without the trail. `None` if a peer has made even that too long to keep.
    pub fn summary(&self) -> Option<Self> {
        let summary = Self { trail: Vec::new(), ..self.clone() };
        (serde_json::to_vec(&summary).ok()?.len() <= MAX_SUMMARY).then_some(summary)
    }

    /// For a journey of which no more is known than why.
    pub fn bare(
        id: Option<Id>,
        name: String,
        state: Phase,
        host: &str,
        sent: Time,
        why: String,
    ) -> Self {
        let (host, detail) = (host.to_owned(), Some(why));
        Self {
            id,
            name,
            state,
            host,
            hop: 0,
            sent,
            is_command: false,
            detail,
            report: None,
            trail: Vec::new(),
        }
    }
}

#[derive(Serialize)]
struct Opening<'a> {
    version: u32,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    stay: bool,
    #[serde(flatten)]
    request: &'a Request,
}

/// Connects, and makes the request.
pub fn open(
    client: &Client,
    to: &Destination,
    request: &Request,
    watch: Watch,
) -> Result<Link, Fault> {
    put(join(client, to, watch)?, request, watch)
}

/// A link that is ready for a request.
pub fn join(client: &Client, to: &Destination, watch: Watch) -> Result<Link, Fault> {
    client.take_idle(to).map_or_else(|| client.join(to, COMMAND, watch), Ok)
}

/// Makes the request on a link that runs [`COMMAND`].
pub fn put(link: Link, request: &Request, watch: Watch) -> Result<Link, Fault> {
    let opening = Opening { version: VERSION, stay: link.is_shared(), request };
    match stream::send(link.writer(watch).paced(), &opening) {
        // The host may have said why it hung up.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(link.fault(&error)),
        // The others may have to wait for an agent, or for hosts further on.
        _ if matches!(request, Request::Key | Request::Info | Request::Offer(_)) => {
            match link.await_answer(watch) {
                Ok(()) => Ok(link),
                Err(error) => Err(link.fault(&error)),
            }
        }
        _ => Ok(link),
    }
}

/// A conversation of one request and one reply, tried again through passing faults.
pub fn ask(client: &Client, to: &Destination, request: &Request) -> Result<Reply, Fault> {
    super::handover::briefly(client, &mut dago_common::wait::until_interrupted, |watch| {
        let (link, reply) = hear(open(client, to, request, watch)?, watch)?;
        link.put_aside();
        Ok(reply)
    })
}

/// What the caller would get at `to`.
pub fn ask_info(client: &Client, to: &Destination) -> Result<serde_json::Value> {
    match ask(client, to, &Request::Info)? {
        Reply::Info { info } => Ok(info),
        _ => Err(out_of_turn(to).into()),
    }
}

/// The next reply that says something. A refusal is a fault.
pub fn hear(mut link: Link, watch: Watch) -> Result<(Link, Reply), Fault> {
    let (mut input, mut beats, mut stays) =
        (link.reader(watch).paced(), Beats::default(), link.stays);
    let mut next = || loop {
        match stream::receive(&mut input)? {
            Reply::Beat => beats.count()?,
            Reply::Staying => beats.count().map(|()| stays = true)?,
            reply => return Ok(reply),
        }
    };
    let heard = next();
    link.stays = stays;
    match heard {
        Ok(Reply::Ready { host_id, .. } | Reply::Have { host_id, .. })
            if host_id.len() > MAX_HOST_ID =>
        {
            Err(out_of_turn(&link.to))
        }
        Ok(reply) => reply.unless_refusal(&link.to).map(|reply| (link, reply)),
        Err(error) => Err(link.fault(&error)),
    }
}

/// Keeps a host's beats from holding a link for ever.
#[derive(Default)]
pub(super) struct Beats(u32);

impl Beats {
    pub fn count(&mut self) -> io::Result<()> {
        self.0 += 1;
        let endless = || io::Error::new(io::ErrorKind::TimedOut, "it keeps putting off its answer");
        if self.0 > MAX_BEATS { Err(endless()) } else { Ok(()) }
    }
}

/// Also returns whether the caller asks us to stay for another.
pub fn read_request(input: impl Read) -> Result<(Request, bool)> {
    #[derive(Deserialize)]
    struct Heard {
        #[serde(default)]
        stay: bool,
        #[serde(flatten)]
        request: Request,
    }
    let bytes = stream::expect(input, Kind::Message)?;
    let version = dago_common::disk::version_of(&bytes).context("the request has no version")?;
    ensure!(
        version == VERSION,
        "this host speaks protocol {VERSION}, not {version}; upgrade the older DAGO"
    );
    let Heard { stay, request } = serde_json::from_slice(&bytes)?;
    Ok((request, stay))
}

impl Reply {
    pub fn unless_refusal(self, from: &Destination) -> Result<Self, Fault> {
        let (kind, why) = match self {
            Self::Refused { why, passing: true } => {
                (FaultKind::Closed, format!("{from} refused: {why}"))
            }
            Self::Refused { why, passing: false } => {
                (FaultKind::Refused, format!("{from} refused: {why}"))
            }
            Self::Unknown { why } => (FaultKind::Unknown, why),
            other => return Ok(other),
        };
        Err(Fault { kind, why: why.chars().take(2000).collect() })
    }
}

/// For a reply that has no place in the conversation.
pub fn out_of_turn(from: &Destination) -> Fault {
    Fault { kind: FaultKind::Unreachable, why: format!("{from} answered out of turn") }
}
