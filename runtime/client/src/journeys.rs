//! Asking a host about journeys, be that this one or another.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use dago_agent::{Envelope, Id};
use dago_archive::returned::Returned;
use dago_common::wait::until_interrupted;
use dago_host::Host;
use dago_host::journey::follow::{self, Discard, Sink};
use dago_host::journey::handover::Backoff;
use dago_host::journey::protocol::{self, Payload, Phase, Query, Removal, Reply, Request, Status};
use dago_host::journey::{Caller, removal};
use dago_transport::{Client, Destination, Fault, FaultKind};
use dago_wire::frames::{Kind, MAX_FRAME};

use crate::finished::{Finished, scanned};
use crate::{MAX_ARCHIVE, Observer, temporary_file};

/// How long `wait` goes on while the agent can't be reached: enough for a host to reboot.
const MAX_UNREACHABLE: Duration = Duration::from_secs(300);

/// The journeys that one host keeps for one caller. That host passes a question on to wherever
/// the agent is.
pub enum Journeys {
    Local(Box<Host>, Caller),
    Remote(Client, Destination),
}

/// Sends output to the observer, and the payload to a file.
struct Collector<'a> {
    observer: &'a mut dyn Observer,
    payload: File,
    /// Set if the fault is at our own end, where trying again won't help.
    failure: Option<io::Error>,
}

impl Collector<'_> {
    fn own(&mut self, outcome: io::Result<()>) -> io::Result<()> {
        outcome.map_err(|error| io::Error::other(self.failure.insert(error).to_string()))
    }
}

impl Sink for Collector<'_> {
    fn frame(&mut self, kind: Kind, bytes: &[u8]) -> io::Result<()> {
        let outcome = match kind {
            Kind::Data if self.payload.stream_position()? > MAX_ARCHIVE.0 => {
                Err(io::ErrorKind::FileTooLarge.into())
            }
            Kind::Data => self.payload.write_all(bytes),
            _ => self.observer.output(kind, bytes),
        };
        self.own(outcome)
    }

    fn beat(&mut self) -> io::Result<()> {
        self.own(self.observer.check_open().and_then(|()| until_interrupted()))
    }
}

impl Journeys {
    /// All that this account's own spool has.
    pub fn own(host: Host) -> Self {
        Self::Local(host.into(), Caller::Account)
    }

    fn ask(&self, query: &mut Query, sink: &mut dyn Sink) -> Result<Status> {
        let reply = match self {
            Self::Local(host, caller) => follow::here(host, caller, query, sink)?,
            Self::Remote(client, to) => follow::there(client, to, query, sink)?,
        };
        let Reply::Status(status) = reply else { bail!("the way to the agent runs in a circle") };
        Ok(status.joined())
    }

    pub fn status(&self, id: &str) -> Result<Status> {
        self.ask(&mut Query { id: id.to_owned(), ..Query::default() }, &mut Discard)
    }

    pub fn kill(&self, id: &str) -> Result<Status> {
        self.ask(&mut Query { id: id.to_owned(), kill: true, ..Query::default() }, &mut Discard)
    }

    /// Shows all of the journey's output, and waits for its end. A cut connection is made anew,
    /// and the output goes on from where it was.
    pub fn wait(
        &self,
        id: &str,
        observer: &mut dyn Observer,
        with_files: bool,
    ) -> Result<Finished> {
        let mut last_reached = Instant::now();
        let fetch = Some(if with_files { Payload::Archive } else { Payload::Result });
        let mut query = Query { id: id.to_owned(), wait_from: Some(0), fetch, ..Query::default() };
        let (mut pauses, mut has_said) = (Backoff::up_to(Duration::from_secs(5)), false);
        loop {
            let (asked, offset) = (Instant::now(), query.wait_from);
            let why = match self.collect(&mut query, observer) {
                Ok(Ok(end)) => return Ok(end),
                Ok(Err(status)) => status.detail.unwrap_or_default(),
                Err(error) => match Fault::kind_of(&error) {
                    None | Some(FaultKind::Refused | FaultKind::Unknown) => return Err(error),
                    Some(_) => error.to_string(),
                },
            };
            if query.wait_from != offset || asked.elapsed() > MAX_UNREACHABLE / 4 {
                (last_reached, has_said) = (Instant::now(), false);
            }
            until_interrupted()?;
            ensure!(last_reached.elapsed() < MAX_UNREACHABLE, why);
            if !std::mem::replace(&mut has_said, true) {
                observer.note(&format!("{why}; trying again"));
            }
            pauses.wait(&mut until_interrupted)?;
        }
    }

    /// [`Self::wait`], with an error that says how to take the wait up again.
    pub fn follow(
        &self,
        id: &Id,
        observer: &mut dyn Observer,
        with_files: bool,
    ) -> Result<Finished> {
        self.wait(id.as_str(), observer, with_files).map_err(|error| {
            anyhow!(
                "{error:#}. The journey goes on: `dago wait {id}` comes back to it, and `dago kill {id}` ends it"
            )
        })
    }

    /// The final archive of a journey that has ended.
    pub fn fetch(&self, id: &str, observer: &mut dyn Observer) -> Result<Finished> {
        let mut query =
            Query { id: id.to_owned(), fetch: Some(Payload::Archive), ..Query::default() };
        let status = match self.collect(&mut query, observer)? {
            Ok(finished) if finished.archive().is_some() => return Ok(finished),
            Ok(Finished { status, .. }) | Err(status) => status,
        };
        match status.state {
            Phase::Unreachable | Phase::Ended => bail!(status.detail.unwrap_or_default()),
            _ => bail!("the journey has not ended yet; `wait` for it first"),
        }
    }

    /// Adds what went in to a command, since its final archive has only the changes.
    pub fn with_original(
        &self,
        mut end: Finished,
        observer: &mut dyn Observer,
    ) -> Result<Finished> {
        if let (Some(id), Some(archive)) = (&end.status.id, end.archive())
            && end.status.is_command
            && Returned::has_notes(archive)?
        {
            let mut query =
                Query { id: id.to_string(), fetch: Some(Payload::Original), ..Query::default() };
            let original = self.collect(&mut query, observer)?;
            let original = original.map_err(|status| anyhow!(status.detail.unwrap_or_default()))?;
            end.original = Some(original.payload);
        }
        Ok(end)
    }

    /// The inner error is the status of a journey that has not ended, or can't be reached.
    fn collect(
        &self,
        query: &mut Query,
        observer: &mut dyn Observer,
    ) -> Result<Result<Finished, Status>> {
        let mut collector = Collector { observer, payload: temporary_file()?, failure: None };
        let status = self.ask(query, &mut collector);
        let Collector { observer, mut payload, failure } = collector;
        let status = failure.map_or(status, |failure| Err(failure.into()))?;
        let Some(report) = status.report.clone() else { return Ok(Err(status)) };
        observer.end_of_output()?;
        // A host sends no archive that is damaged, and its report says so.
        let is_lost = payload.stream_position()? == 0 && report.exit_status != 0;
        let is_archive =
            matches!(query.fetch, Some(Payload::Archive | Payload::Original)) && !is_lost;
        if is_archive {
            payload.rewind()?;
            payload = scanned(payload)?;
        }
        Ok(Ok(Finished::new(status, report, payload, is_archive)))
    }

    /// The caller's journeys whose ID starts with `prefix`, and how many more there are.
    pub fn list(&self, prefix: &str, all: bool) -> Result<(Vec<Status>, usize)> {
        let (journeys, more) = match self {
            Self::Local(host, caller) => follow::list(host, caller, prefix, all)?,
            Self::Remote(client, to) => {
                match protocol::ask(client, to, &Request::List { prefix: prefix.to_owned(), all })?
                {
                    Reply::Listing { journeys, more } => (journeys, more),
                    _ => bail!(protocol::out_of_turn(to)),
                }
            }
        };
        Ok((journeys.into_iter().map(Status::joined).collect(), more))
    }

    /// Of a journey that has ended.
    pub fn envelope(&self, id: &str, observer: &mut dyn Observer) -> Result<Envelope> {
        let mut query =
            Query { id: id.to_owned(), fetch: Some(Payload::Envelope), ..Query::default() };
        let end = self.collect(&mut query, observer)?;
        let mut payload = end.map_err(|status| anyhow!(status.detail.unwrap_or_default()))?.payload;
        payload.rewind()?;
        let text = io::BufReader::new(payload.take(2 * MAX_FRAME as u64));
        serde_json::from_reader(text).context("the envelope that came back is broken")
    }

    pub fn remove(&self, id: &str) -> Result<()> {
        let request = Removal { id: id.to_owned(), pass: None, visited: Vec::new() };
        match self {
            Self::Local(host, caller) => removal::remove(host, caller, request)?,
            Self::Remote(client, to) => removal::remove_there(client, to, request)?,
        };
        Ok(())
    }
}
