//! The process that owns one visit. It takes the visit's record from state to state until nothing
//! is left to do. It has no tie to any connection, and can be killed at any point.

use std::ffi::OsString;
use std::fmt::Display;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use dago_agent::{Address, Report};
use dago_common::disk::{self, Damaged, retry_while_full};
use dago_common::units::Time;
use dago_common::{text, wait};
use dago_jail::{Killed, Machine, NoFreeUid};
use dago_rules::DEFAULT_TIER;
use dago_wire::frames::{Kind, Log};
use serde_json::json;

use super::follow::{self, Discard};
use super::handover::Backoff;
use super::protocol::Query;
use super::requests::{self, Exit};
use super::{Caller, conclusion, dispatch, removal, review, trail};
use crate::admission::{self, Admission, Submitter};
use crate::evidence::Evidence;
use crate::services::keys::HostKey;
use crate::services::mail;
use crate::spool::{Journey, Part, Record, Stage, State, Ticket};
use crate::visit::{Job, Output, Selection, Visit, Work};
use crate::{Home, Host, audit};

/// Either program becomes a worker when this is its first argument. It is not for people.
pub const FLAG: &str = "--internal-worker";

/// Says that whoever accepts the visit counts its first attempt, which saves a write.
pub(super) const FIRST: &str = "first";

/// `arguments` are the ticket's label, the home's two folders, and perhaps [`FIRST`]. The ticket is
/// standard input.
pub fn main(arguments: &[OsString]) -> Result<()> {
    let [label, config, state, rest @ ..] = arguments else {
        bail!("{FLAG} is for DAGO's own use")
    };
    let label = label.to_string_lossy();
    let work = || {
        let lock = File::from(io::stdin().as_fd().try_clone_to_owned()?);
        rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
        let host = Host::open(Home { config: config.into(), state: state.into() })?;
        let ticket = host.spool.adopt(label.parse()?, lock);
        let is_first = rest == [FIRST];
        let probed = is_first.then(|| host.probe(true).ok()).flatten();
        // Whoever has started us holds this until the record is written.
        drop(host.spool.lock()?);
        match dispatch::record_of(&host, &ticket.label) {
            Ok(Some(record)) => {
                Worker { probed, ..Worker::new(&host, ticket, record) }.work(is_first)?
            }
            Ok(None) => {
                dispatch::withdraw(&host, &host.spool.lock()?, ticket)?;
                dispatch::resume(&host)?;
            }
            // Its place goes to the next in the queue.
            Err(error) => {
                drop(ticket);
                return dispatch::resume(&host).and(Err(error));
            }
        }
        removal::sweep_if_due(&host, true)
    };
    work().with_context(|| format!("{} {label}", Time::now()))
}

pub(super) struct Worker<'a> {
    pub host: &'a Host,
    pub journey: Journey,
    pub record: Record,
    ticket: Ticket,
    has_left: bool,
    /// For the first attempt, from while its record was being synced.
    probed: Option<Machine>,
}

impl<'a> Worker<'a> {
    pub fn new(host: &'a Host, ticket: Ticket, record: Record) -> Self {
        Self {
            host,
            journey: host.spool.journey(&ticket.label.id),
            record,
            ticket,
            has_left: false,
            probed: None,
        }
    }

    fn work(mut self, is_first: bool) -> Result<()> {
        if matches!(self.record.state, State::Queued | State::Running) {
            self.visit(is_first && self.record.state == State::Running)?;
        }
        while !self.is_done() {
            self.give_up_place()?;
            match self.record.state.clone() {
                State::Parked { to, .. } | State::Departing { to, .. } => {
                    self.hand_over(&to.parse()?)?
                }
                State::Ended { kept, mail_due: Some(to) } => self.mail(kept, &to)?,
                state => bail!("a visit that has left the jail is {state:?}"),
            }
        }
        self.retire()
    }

    pub fn is_done(&self) -> bool {
        matches!(
            self.record.state,
            State::Moved(_) | State::Held { .. } | State::Ended { mail_due: None, .. }
        )
    }

    /// Drops the files that nobody can ask for any more, and the ticket.
    pub fn retire(self) -> Result<()> {
        let is_command = !self.record.envelope.command.is_empty();
        let unneeded: &[Part] = match self.record.state {
            // A command's departure has only its changes, so the whole home takes both.
            State::Ended { kept: Part::Departure, .. } if is_command => &[],
            State::Ended { kept: Part::Departure, .. } => &[Part::Arrival],
            State::Ended { .. } => &[Part::Departure],
            State::Held { .. } => &[],
            _ => &Part::ALL,
        };
        self.journey.sync()?;
        self.host.spool.leave_output(&self.record);
        self.journey.discard(self.record.envelope.hop, unneeded)?;
        // A damaged balance has lost its open charges anyway.
        let refunded = super::service::refund_unanswered(&self.host.home, &self.record);
        refunded.or_else(|error| error.downcast::<Damaged>().map(text::say))?;
        self.journey.discard_replies(self.record.envelope.hop)?;
        let must_chase =
            matches!(self.record.state, State::Moved(_)) && self.journey.kill_mark().exists();
        dispatch::retire(self.host, self.ticket)?;
        if must_chase {
            // The kill came while the hop was open, so it is ours to pass on.
            let mut query =
                Query { id: self.record.envelope.id().to_string(), kill: true, ..Query::default() };
            follow::here(self.host, &Caller::Account, &mut query, &mut Discard)?;
        }
        Ok(())
    }

    /// What remains may take long, and needs no jail.
    fn give_up_place(&mut self) -> Result<()> {
        self.journey.sync()?;
        if self.kept() != Part::Arrival {
            self.journey.discard(self.record.envelope.hop, &[Part::Arrival])?;
        }
        let lock = self.host.spool.lock()?;
        self.ticket.relabel(&lock, Stage::Sending, self.journey.size())?;
        dispatch::advance(self.host, &lock)
    }

    /// The archive that has the latest of the agent's state that its owner may see.
    fn kept(&self) -> Part {
        match self.record.state {
            State::Queued | State::Running | State::Held { .. } => Part::Arrival,
            State::Ended { kept, .. } => kept,
            _ if self.record.withholds_files => Part::Arrival,
            _ => Part::Departure,
        }
    }

    pub fn save(&self) -> Result<()> {
        retry_while_full(|| self.journey.save(&self.record))
    }

    fn log(&self) -> Result<Log> {
        let file = self.journey.open_to_write(self.record.envelope.hop, Part::Output)?;
        Ok(Log::for_appending(file, self.record.known_frame())?)
    }

    fn has_attempts_left(&self) -> bool {
        self.record.attempts < self.host.config.spool.max_attempts
    }

    /// `is_counted` says that the record has this attempt already.
    fn visit(&mut self, is_counted: bool) -> Result<()> {
        if !is_counted {
            // No visit can end without this key, so none spends an attempt while it is damaged.
            HostKey::of(&self.host.home)?;
            if let Err(error) = self.journey.check(&self.record) {
                return self.fail(error.downcast::<Damaged>()?);
            }
            // This drops what a crash has left of a frame.
            self.log()?;
        }
        if self.journey.kill_mark().exists() {
            return self.kill();
        }
        if is_counted {
            retry_while_full(|| self.journey.sync_arrival(self.record.envelope.hop))?;
        } else if self.has_attempts_left() {
            self.record.begin_attempt();
            self.save()?;
        } else {
            let attempts = self.record.attempts;
            return self
                .fail(format!("crashes cut the visit short {attempts} times (max_attempts)"));
        }
        match self.run_in_jail() {
            // Once it has left, only the next host can settle what becomes of it.
            Err(error) if self.has_left => Err(error),
            Err(_) if self.journey.kill_mark().exists() => self.kill(),
            Err(error) if error.is::<Killed>() && self.has_attempts_left() => self.visit(false),
            Err(error) => {
                self.record_line(audit::Kind::Refusal, json!({"why": format!("{error:#}")}));
                self.end_early(self.report_so_far().failed(self.host.for_sender(&error)))
            }
            Ok(()) => Ok(()),
        }
    }

    fn run_in_jail(&mut self) -> Result<()> {
        let (journey, hop) = (self.journey.clone(), self.record.envelope.hop);
        let Record { envelope, metadata, sender, .. } = &self.record;
        let submitter = Submitter::Key(sender.context("no key delivered it")?);
        let admission = submitter.admit(self.host, envelope, metadata)?;
        self.host.config.check_signed(envelope, &admission.trust)?;
        let arrival = journey.open(hop, Part::Arrival)?;
        if admission.terms.is_reviewed() {
            retry_while_full(|| Evidence::keep(self.host, &self.record))?;
        }
        let mut visit = self.start(&admission, &arrival)?;
        let exit = requests::serve(&mut visit, &mut self.record, &mut |_| Ok(journey.clone()));
        let is_cut_short = matches!(exit, Exit::Over { .. }) && visit.was_cut_short();
        match exit {
            Exit::Left(link) => {
                self.has_left = true;
                self.finish_departure(visit, link)
            }
            Exit::Over { .. } if is_cut_short && self.has_attempts_left() => bail!(Killed),
            Exit::Over { mail } => {
                let archive = retry_while_full(|| journey.open_to_write(hop, Part::Departure))?;
                let selection = if self.record.envelope.command.is_empty() {
                    Selection::All
                } else {
                    Selection::Changed
                };
                let report = conclusion::conclude(
                    visit,
                    Some(selection),
                    &arrival,
                    &archive,
                    &mut self.record,
                )?;
                journey.commit_parts(&mut self.record, &[Part::Departure])?;
                if admission.terms.is_reviewed() {
                    self.hold(report)
                } else {
                    self.end(Part::Departure, &archive, report, mail)
                }
            }
        }
    }

    /// Waits for a UID if other homes of the account have leased them all.
    fn start<'v>(&mut self, admission: &'v Admission, archive: &File) -> Result<Visit<'v>>
    where
        'a: 'v,
    {
        let probed = self.probed.take().map_or_else(|| self.host.probe(true), Ok)?;
        let (machine, attempt) =
            (self.host.machine_for(probed, &admission.plan.jail, false)?, self.record.attempts);
        retry_while_full(|| Ok(self.log()?.append(Kind::Host, self.host.name().as_bytes())?))?;
        if attempt > 1 {
            let words = format!("the visit was cut short, and runs again (attempt {attempt})");
            retry_while_full(|| Ok(self.log()?.append(Kind::Note, words.as_bytes())?))?;
        }
        let (mut pauses, kill_mark) =
            (Backoff::up_to(Duration::from_secs(1)), self.journey.kill_mark());
        loop {
            let (record, kill_file) = (&self.record, Some(kill_mark.clone()));
            let withheld = || self.journey.open_to_write(record.envelope.hop, Part::Withheld);
            let log = match admission.terms.is_reviewed() {
                true => Log::for_appending(withheld()?, 0)?,
                false => self.log()?,
            };
            let job = Job {
                record,
                work: Work::Archive(archive, Output::Log(log)),
                kill_mark: kill_file,
            };
            match Visit::start(self.host, admission, &machine, job) {
                // There is no room for the audit's line.
                Err(error) if disk::is_disk_full(&error) && !kill_mark.exists() => {
                    pauses.wait(&mut || Ok(()))?
                }
                Err(error) if error.is::<NoFreeUid>() && !kill_mark.exists() => {
                    pauses.wait(&mut || Ok(()))?
                }
                started => return started,
            }
        }
    }

    /// The report of the visit as far as it got.
    fn report_so_far(&self) -> Report {
        let blank = || Report::refusal(Some(&self.record.envelope.id()), self.host.name(), "");
        self.record.trail_entry().map_or_else(blank, |stop| stop.report.clone())
    }

    pub fn record_line(&self, kind: audit::Kind, detail: serde_json::Value) {
        let mut audit = self.host.audit(&self.record.envelope, self.record.sender);
        audit.subject.uid = self.record.trail_entry().and_then(|stop| stop.report.uid);
        audit.record(kind, detail);
    }

    fn hold(&mut self, report: Report) -> Result<()> {
        retry_while_full(|| Ok(self.log()?.append(Kind::Note, review::HELD.as_bytes())?))?;
        self.journey.commit_parts(&mut self.record, &[Part::Withheld, Part::Output])?;
        self.record.state = State::Held { report };
        self.save()
    }

    pub fn fail(&mut self, why: impl Display) -> Result<()> {
        self.record_line(audit::Kind::Refusal, json!({"why": format!("{why:#}")}));
        self.end_early(self.report_so_far().failed(self.host.without_paths(&format!("{why:#}"))))
    }

    pub fn kill(&mut self) -> Result<()> {
        self.kill_saying("killed on request".to_owned())
    }

    pub fn kill_saying(&mut self, why: String) -> Result<()> {
        self.record_line(audit::Kind::Refusal, json!({"why": why}));
        self.end_early(Report { message: Some(why), ..self.report_so_far().killed() })
    }

    /// Ends the journey with an archive that has been stored earlier.
    fn end_early(&mut self, mut report: Report) -> Result<()> {
        let (kept, hop) = (self.kept(), self.record.envelope.hop);
        if self.record.withholds_files {
            report.message.iter_mut().for_each(|why| *why += "; a mechanism withholds its files");
            // A child has not arrived, and nor has a local run.
            let archive = self.journey.open_to_write(hop, kept)?;
            if !self.record.checksums.contains_key(&kept) && archive.metadata()?.len() == 0 {
                retry_while_full(|| conclusion::merge(None, None, &|_| None, &archive))?;
                self.journey.commit_parts(&mut self.record, &[kept])?;
            }
        }
        let (archive, report) = self.open_or_empty(kept, report)?;
        self.end(kept, &archive, report, None)
    }

    /// An empty archive stands in for one that is damaged, and the report then says so.
    fn open_or_empty(&self, part: Part, report: Report) -> Result<(File, Report)> {
        self.journey.open_whole(&self.record, part).map(|file| (file, report.clone())).or_else(
            |error| {
                let empty = disk::in_memory()?;
                conclusion::merge(None, None, &|_| None, &empty)?;
                Ok((empty, follow::with_damage(report, &error.downcast()?)))
            },
        )
    }

    fn end(
        &mut self,
        kept: Part,
        archive: &File,
        report: Report,
        asked: Option<Address>,
    ) -> Result<()> {
        let host = self.host;
        let trust = self
            .record
            .sender
            .and_then(|sender| admission::trust(host, &self.record.envelope, sender).ok());
        let tier = host.config.tier(trust.as_ref().map_or(DEFAULT_TIER, |trust| &trust.tier))?;
        let mail_due = conclusion::recipient(tier, &self.record, asked, &report);
        self.journey.commit_parts(&mut self.record, &[Part::Output])?;
        trail::sign_end(host, &mut self.record, report, archive)?;
        self.record.state = State::Ended { kept, mail_due };
        self.save()
    }

    /// Tries until sendmail takes it, or until the journey is due to be removed.
    fn mail(&mut self, kept: Part, to: &Address) -> Result<()> {
        let (config, mut pauses) = (&self.host.config, Backoff::up_to(Duration::from_secs(600)));
        let stop = self.record.trail_entry().context("the visit is not in its trail")?;
        let mut last_words = String::new();
        loop {
            let (archive, report) = self.open_or_empty(kept, stop.report.clone())?;
            let Err(error) =
                mail::send(&config.sendmail, to, self.record.name(), &report, &archive)
            else {
                break;
            };
            let words = format!("{error:#}");
            if words != last_words {
                text::say(format_args!(
                    "{} {}: mail to {to} waits: {words}",
                    Time::now(),
                    self.ticket.label.id
                ));
                last_words = words;
            }
            if stop.ended.age() > config.spool.retention.0 {
                break;
            }
            pauses.wait(&mut wait::until_interrupted)?;
        }
        self.record.state = State::Ended { kept, mail_due: None };
        self.save()
    }
}
