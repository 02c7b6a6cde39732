//! Asking about a journey at the host where it started, be that this one or another.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use dago_agent::{Envelope, Report, sealed};
use dago_archive::{scan, stored};
use dago_common::text::say;
use dago_common::units::{Size, Time};
use dago_common::wait::{self, until_interrupted};
use dago_host::journey::follow::{self, Discard, Sink};
use dago_host::journey::handover::Backoff;
use dago_host::journey::protocol::{self, Payload, Phase, Query, Removal, Reply, Request, Status};
use dago_host::journey::{Caller, removal};
use dago_host::services::keys;
use dago_host::{Home, Host};
use dago_transport::{Client, Destination, Fault, FaultKind};
use dago_wire::frames::{Kind, MAX_FRAME};
use rustix::event::PollFlags;

use super::options::Results;
use super::screen::{self, Screen};

/// The largest archive that a sender packs or takes back. Each host has its own, lower, limit.
pub const MAX_ARCHIVE: Size = Size::mebibytes(64 << 10);
/// How long `wait` goes on while the agent can't be reached: enough for a host to reboot.
const OUT_OF_TOUCH: Duration = Duration::from_secs(300);

pub enum Origin {
    Here(Box<Host>, Caller),
    There(Client, Destination),
}

/// A finished journey, collected.
pub struct End {
    pub status: Status,
    pub report: Report,
    /// The final archive if that was asked for, or else only `agent.result`.
    payload: File,
    is_archive: bool,
    /// Whether the output was made safe for a terminal, and so the result is to be.
    guarded: bool,
    /// The result with its sealed parts in the clear.
    opened: Option<File>,
}

impl End {
    /// Of a run that no spool knows, whose output went to `screen`.
    pub fn of_run(
        report: Report,
        archive: Option<File>,
        is_command: bool,
        screen: &Screen,
    ) -> Result<Self> {
        let (id, name, why) = (report.id.clone(), String::new(), String::new());
        let status = Status::bare(id, name, Phase::Ended, &report.host, Time::now(), why);
        Ok(Self {
            status: Status { is_command, ..status },
            report,
            is_archive: archive.is_some(),
            payload: archive.map_or_else(temporary, Ok)?,
            guarded: screen.is_labelled(),
            opened: None,
        })
    }

    pub fn archive(&self) -> Option<&File> {
        self.is_archive.then_some(&self.payload)
    }

    pub fn print_archive(&self) -> Result<()> {
        let (mut archive, mut stdout) = (self.archive().context("no archive came")?, io::stdout());
        archive.rewind()?;
        io::copy(&mut archive, &mut stdout)?;
        Ok(stdout.flush()?)
    }

    /// Opens sealed results with the key of `home`, which must be that of whoever will see them.
    pub fn unsealed(mut self, home: &Home) -> Result<Self> {
        self.opened = unseal(self.result()?, home)?;
        Ok(self)
    }

    pub fn result(&self) -> Result<io::Take<&File>> {
        if let Some(mut opened) = self.opened.as_ref() {
            opened.rewind()?;
            return Ok(opened.take(u64::MAX));
        }
        (&self.payload).rewind()?;
        match self.archive() {
            _ if self.status.is_command => Ok((&self.payload).take(0)),
            Some(archive) => stored::result(archive),
            None => Ok((&self.payload).take(u64::MAX)),
        }
    }

    /// Writes the files and the report that were asked for, and prints the result.
    pub fn deliver(&self, results: &Results, original: Option<&File>) -> Result<()> {
        let written =
            self.archive().map_or(Ok(()), |archive| results.write_files(archive, original));
        let report = self.report.clone();
        results.write_report(&written.as_ref().err().into_iter().fold(report, Report::failed))?;
        written?;
        screen::print_result(self.result()?, self.guarded)
    }
}

fn temporary() -> Result<File> {
    tempfile::tempfile().context("can't make a temporary file")
}

/// An archive that another machine wrote, after it has passed the scanner.
pub fn checked(received: impl Read) -> Result<File> {
    let archive = temporary()?;
    scan::scan(received, &archive, MAX_ARCHIVE).context("the archive that came back")?;
    Ok(archive)
}

/// `result` with what is sealed for `home` in the clear, unless nothing can be.
pub fn unseal(result: impl Read, home: &Home) -> Result<Option<File>> {
    let Some(identity) = keys::existing_owner_identity(home)? else { return Ok(None) };
    let mut opened = temporary()?;
    let closed =
        sealed::open_all(&identity, io::BufReader::new(result), io::BufWriter::new(&opened))?;
    if closed > 0 {
        say(format_args!(
            "{closed} sealed parts stay closed: they are damaged, or for another key than that in {}",
            home.keys().display()
        ));
    }
    opened.rewind()?;
    Ok(Some(opened))
}

/// Sends output to the screen, and the payload to a file.
struct Collector<'a> {
    screen: &'a mut Screen,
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
            _ => self.screen.show(kind, bytes),
        };
        self.own(outcome)
    }

    fn beat(&mut self) -> io::Result<()> {
        // sshd sends no signal when its client goes. Only the pipe shows it.
        let is_closed = wait::ready(io::stdout(), PollFlags::empty(), Duration::ZERO)?;
        self.own(if is_closed {
            Err(io::ErrorKind::BrokenPipe.into())
        } else {
            until_interrupted()
        })
    }
}

impl Origin {
    fn ask(&self, query: &mut Query, sink: &mut dyn Sink) -> Result<Status> {
        let reply = match self {
            Self::Here(host, caller) => follow::here(host, caller, query, sink)?,
            Self::There(client, to) => follow::there(client, to, query, sink)?,
        };
        let Reply::Status(status) = reply else { bail!("the way to the agent runs in a circle") };
        Ok(*status)
    }

    pub fn status(&self, id: &str) -> Result<Status> {
        self.ask(&mut Query { id: id.to_owned(), ..Query::default() }, &mut Discard)
    }

    pub fn kill(&self, id: &str) -> Result<Status> {
        self.ask(&mut Query { id: id.to_owned(), kill: true, ..Query::default() }, &mut Discard)
    }

    /// Shows all of the journey's output, and waits for its end. A cut connection is made anew,
    /// and the output goes on from where it was.
    pub fn wait(&self, id: &str, screen: &mut Screen, with_files: bool) -> Result<End> {
        let mut in_touch = Instant::now();
        let fetch = Some(if with_files { Payload::Archive } else { Payload::Result });
        let mut query = Query { id: id.to_owned(), wait_from: Some(0), fetch, ..Query::default() };
        let (mut pauses, mut has_said) = (Backoff::up_to(Duration::from_secs(5)), false);
        loop {
            let (asked, offset) = (Instant::now(), query.wait_from);
            let why = match self.collect(&mut query, screen) {
                Ok(Ok(end)) => return Ok(end),
                Ok(Err(status)) => status.detail.unwrap_or_default(),
                Err(error) => match Fault::kind_of(&error) {
                    None | Some(FaultKind::Refused | FaultKind::Unknown) => return Err(error),
                    Some(_) => error.to_string(),
                },
            };
            if query.wait_from != offset || asked.elapsed() > OUT_OF_TOUCH / 4 {
                (in_touch, has_said) = (Instant::now(), false);
            }
            until_interrupted()?;
            ensure!(in_touch.elapsed() < OUT_OF_TOUCH, why);
            if !std::mem::replace(&mut has_said, true) {
                screen.note(format_args!("{why}; trying again"));
            }
            pauses.wait(&mut until_interrupted)?;
        }
    }

    /// The final archive of a journey that has ended.
    pub fn fetch(&self, id: &str) -> Result<End> {
        let mut query =
            Query { id: id.to_owned(), fetch: Some(Payload::Archive), ..Query::default() };
        self.collect(&mut query, &mut Screen::plain(true))?.or_else(|status| match status.state {
            Phase::Unreachable => bail!(status.detail.unwrap_or_default()),
            _ => bail!("the journey has not ended yet; `wait` for it first"),
        })
    }

    /// The inner error is the status of a journey that has not ended, or can't be reached.
    fn collect(&self, query: &mut Query, screen: &mut Screen) -> Result<Result<End, Status>> {
        let mut collector = Collector { screen, payload: temporary()?, failure: None };
        let status = self.ask(query, &mut collector);
        let Collector { screen, mut payload, failure } = collector;
        let status = failure.map_or(status, |failure| Err(failure.into()))?;
        let Some(report) = status.report.clone() else { return Ok(Err(status)) };
        screen.finish_lines()?;
        let is_archive = query.fetch == Some(Payload::Archive);
        if is_archive {
            payload.rewind()?;
            payload = checked(payload)?;
        }
        Ok(Ok(End {
            status,
            report,
            payload,
            is_archive,
            guarded: screen.is_labelled(),
            opened: None,
        }))
    }

    /// The caller's journeys whose ID starts with `prefix`, and how many more there are.
    pub fn list(&self, prefix: &str, all: bool) -> Result<(Vec<Status>, usize)> {
        let (client, to) = match self {
            Self::Here(host, caller) => return follow::list(host, caller, prefix, all),
            Self::There(client, to) => (client, to),
        };
        match protocol::ask(client, to, &Request::List { prefix: prefix.to_owned(), all })? {
            Reply::Listing { journeys, more } => Ok((journeys, more)),
            _ => bail!(protocol::out_of_turn(to)),
        }
    }

    /// Of a journey that has ended.
    pub fn envelope(&self, id: &str) -> Result<Envelope> {
        let mut query =
            Query { id: id.to_owned(), fetch: Some(Payload::Envelope), ..Query::default() };
        let end = self.collect(&mut query, &mut Screen::plain(true))?;
        let mut payload =
            end.map_err(|status| anyhow::anyhow!(status.detail.unwrap_or_default()))?.payload;
        payload.rewind()?;
        let text = io::BufReader::new(payload.take(2 * MAX_FRAME as u64));
        serde_json::from_reader(text).context("the envelope that came back is broken")
    }

    pub fn remove(&self, id: &str) -> Result<()> {
        let request = Removal { id: id.to_owned(), pass: None, visited: Vec::new() };
        match self {
            Self::Here(host, caller) => removal::remove(host, caller, request)?,
            Self::There(client, to) => removal::remove_there(client, to, request)?,
        };
        Ok(())
    }
}
