//! The sender's side of a hand-over: offer, hear "ready", and commit. Between the two, the caller
//! writes its durable note of the departure.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use dago_agent::Envelope;
use dago_common::units::Time;
use dago_common::wait::{self, Watch};
use dago_transport::{Client, Destination, Fault, FaultKind, Link};
use dago_wire::stream;

use super::protocol::{self, Committed, Decision, Offer, Reply, Request, Rest};
pub use super::settlement::{Offered, Settled};
use crate::spool::{Checksum, Ending};

/// How long we try again while connections are dropped, as sshd does in a crowd.
const RETRY_DROPPED: Duration = Duration::from_secs(30);
/// How long we try again at a closed port or a full queue.
const RETRY_CLOSED: Duration = Duration::from_millis(1500);

pub struct Outgoing<'a> {
    pub envelope: &'a Envelope,
    pub archive: &'a File,
    /// The journey's output so far.
    pub output: Option<Output<'a>>,
    /// Set if the envelope has only the end of the trail.
    pub rest: Option<Rest>,
    /// The ID of the host to which "commit" may have been said, and when that was.
    pub committed: Option<(&'a str, Time)>,
}

#[derive(Clone, Copy)]
pub struct Output<'a> {
    pub file: &'a File,
    /// What is sent is held against it first, since the next host can't tell damage.
    pub checksum: Option<&'a Checksum>,
}

impl<'a> Output<'a> {
    /// The file, standing after what the next host `has`.
    fn after(self, has: Option<Ending>) -> anyhow::Result<&'a File> {
        let (mut file, offset) = (self.file, has.as_ref().map_or(0, |ending| ending.to));
        ensure!(
            has.map_or(Ok(true), |ending| ending.is_in(file))?,
            "the next host has other output"
        );
        let verified = self.checksum.map(|checksum| checksum.verify(file, offset)).transpose();
        verified.context("the journey's output is damaged")?;
        Ok(file.seek(SeekFrom::Start(offset)).map(|_| file)?)
    }
}

fn settled(from: &Destination, reply: Reply) -> Result<Settled, Fault> {
    match reply {
        Reply::Have { host_id, .. } => Ok(Settled::Have { host_id }),
        Reply::Never { why } => Ok(Settled::Never(format!("{from} refused: {why:.2000}"))),
        _ => Err(protocol::out_of_turn(from)),
    }
}

pub fn offer(
    client: &Client,
    to: &Destination,
    outgoing: &Outgoing,
    watch: Watch,
) -> Result<Offered<Link>, Fault> {
    offer_on(protocol::join(client, to, watch)?, outgoing, watch, || ())
}

/// [`offer`] on a new link. `meanwhile` runs while the host checks and syncs what it has got.
pub fn offer_on(
    link: Link,
    outgoing: &Outgoing,
    watch: Watch,
    meanwhile: impl FnOnce(),
) -> Result<Offered<Link>, Fault> {
    let to = &link.to.clone();
    let files = [Some(outgoing.archive), outgoing.output.map(|output| output.file)];
    let offer = Offer {
        envelope: outgoing.envelope.clone(),
        bytes: files
            .iter()
            .flatten()
            .filter_map(|file| file.metadata().ok())
            .map(|file| file.len())
            .sum(),
        committed: outgoing.committed.map(|(host_id, since)| Committed {
            host_id: host_id.to_owned(),
            seconds_ago: since.age().as_secs(),
        }),
        rest: outgoing.rest.clone(),
    };
    let (link, has) =
        match protocol::hear(protocol::put(link, &Request::Offer(offer.into()), watch)?, watch)? {
            (mut link, Reply::Send { takes_rest, has }) => {
                link.takes_rest = takes_rest;
                (link, has)
            }
            (_, reply) => return settled(to, reply).map(Offered::Settled),
        };
    let log = outgoing.output.map(|output| output.after(has)).transpose();
    let log = log.map_err(|why| Fault { kind: FaultKind::Refused, why: format!("{why:#}") })?;
    let (mut output, mut archive) = (link.writer(watch).paced(), outgoing.archive);
    let sent = archive.rewind().and_then(|()| stream::send_file(&mut output, archive));
    let sent = sent.and_then(|()| match log {
        Some(file) => stream::send_file(&mut output, file),
        None => stream::send_file(&mut output, io::empty()),
    });
    // A host that refuses hangs up, but says why first.
    if let Some(error) = sent.err().filter(|error| error.kind() != io::ErrorKind::BrokenPipe) {
        return Err(link.fault(&error));
    }
    meanwhile();
    match protocol::hear(link, watch)? {
        (link, Reply::Ready { id, host_id }) => Ok(Offered::Ready { link, id, host_id }),
        (_, reply) => settled(to, reply).map(Offered::Settled),
    }
}

/// A fault here leaves it open whether the host has the agent. Only another offer can tell.
pub fn commit(link: Link, watch: Watch) -> Result<Settled, Fault> {
    commit_and(link, watch, || ())
}

/// [`commit`]. `meanwhile` runs while the host accepts, and also if it can't be told to.
pub fn commit_and(link: Link, watch: Watch, meanwhile: impl FnOnce()) -> Result<Settled, Fault> {
    let said = stream::send(link.writer(watch), &Decision::Commit);
    meanwhile();
    if let Err(error) = said {
        return Err(link.fault(&error));
    }
    let (link, reply) = protocol::hear(link, watch)?;
    let answer = settled(&link.to, reply)?;
    if matches!(answer, Settled::Have { .. }) {
        link.put_aside();
    }
    Ok(answer)
}

/// Offers again what has been committed, and commits again if the host turns out not to have it.
pub fn repeat(
    client: &Client,
    to: &Destination,
    outgoing: &Outgoing,
    watch: Watch,
) -> Result<Settled, Fault> {
    match offer(client, to, outgoing, watch)? {
        Offered::Ready { link, .. } => commit(link, watch),
        Offered::Settled(settled) => Ok(settled),
    }
}

/// Runs `attempt` again, for a short while, if its fault may pass.
pub fn briefly<T>(
    client: &Client,
    watch: Watch,
    mut attempt: impl FnMut(Watch) -> Result<T, Fault>,
) -> Result<T, Fault> {
    let (start, mut pauses) = (Instant::now(), Backoff::up_to(Duration::from_secs(2)));
    let (mut on_retry, mut has_reconnected) = (Some(client.on_retry), false);
    loop {
        let fault = match attempt(watch) {
            Err(fault) => fault,
            done => return done,
        };
        // A warm connection keeps the certificate that it was opened with.
        if fault.why.contains(dago_rules::EXPIRED) && !std::mem::replace(&mut has_reconnected, true)
        {
            client.release_all();
            continue;
        }
        let patience = match fault.kind {
            FaultKind::Dropped => client.connect_timeout.unwrap_or(RETRY_DROPPED),
            FaultKind::Closed => RETRY_CLOSED,
            _ => Duration::ZERO,
        };
        if start.elapsed() >= patience || pauses.wait(watch).is_err() {
            return Err(fault);
        }
        if let Some(tell) =
            on_retry.take_if(|_| fault.kind == FaultKind::Dropped && start.elapsed() > RETRY_CLOSED)
        {
            tell(&fault);
        }
    }
}

/// Pauses that grow, and differ, so that many senders don't all come back at once.
pub struct Backoff {
    next: Duration,
    longest: Duration,
}

impl Backoff {
    pub fn up_to(longest: Duration) -> Self {
        Self { next: Duration::from_millis(200), longest }
    }

    pub fn wait(&mut self, watch: Watch) -> io::Result<()> {
        let pause = self.next.mul_f64(0.5 + fastrand::f64() / 2.0);
        self.next = self.next.mul_f64(1.5).min(self.longest);
        wait::sleep(pause, watch)
    }
}
