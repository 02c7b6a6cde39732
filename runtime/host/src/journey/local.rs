//! A visit that runs in front of its caller. It touches the spool only if it leaves something to do.

use std::fs::File;
use std::io::{self, Seek};

use anyhow::{Context, Result, ensure};
use dago_agent::{Address, Envelope, Id, NeverStarted, Report, Requests};
use dago_archive::Contents;
use dago_common::disk::in_memory;
use dago_common::text;
use dago_common::units::Size;
use dago_jail::Machine;
use dago_sys::signals;

use super::requests::{self, Exit};
use super::worker::Worker;
use super::{arrival, conclusion, dispatch, trail};
use crate::Host;
use crate::admission::{Received, Submitter};
use crate::services::mail;
use crate::spool::{Journey, Part, Record, State, Ticket};
use crate::visit::{Job, Output, Selection, Visit, Work};

/// The owner of journeys that start with a local run. No key has this fingerprint.
pub const OWNER: &str = "local";

pub struct LocalRun<'a> {
    pub host: &'a Host,
    pub tier: &'a str,
    /// They go on top of the tier.
    pub flags: &'a Requests,
    /// Whether to leave out DAGO's own words.
    pub quiet: bool,
    /// Whether to say which protections are missing. The report has them in any case.
    pub warns: bool,
    /// Whether the caller wants the home's files, and not only an agent's result.
    pub wants_files: bool,
}

pub struct Ran {
    pub id: Id,
    /// The archive as it went in.
    pub original: File,
    pub is_signed: bool,
    /// The report and the final archive. `None` if the agent has left, and is to be followed.
    pub end: Option<(Report, File)>,
}

/// The ticket of a local run, which it gets when it first needs the spool.
struct SpoolEntry<'a> {
    host: &'a Host,
    ticket: Option<Ticket>,
}

impl SpoolEntry<'_> {
    fn folder(&mut self, record: &mut Record) -> Result<Journey> {
        let host = self.host;
        let ticket = match &self.ticket {
            Some(ticket) => ticket,
            None => {
                let earlier = arrival::earlier_answer(host, &host.spool.lock()?, &record.envelope)?;
                ensure!(earlier.is_none(), arrival::Replayed(record.envelope.id()));
                self.ticket.insert(arrival::reserve(host, &record.envelope, 0)?)
            }
        };
        ticket.sync()?;
        record.ticket = ticket.label.stamp;
        let journey = host.spool.journey(&ticket.label.id);
        journey.create().map(|()| journey)
    }
}

impl LocalRun<'_> {
    /// Makes the first visit. `pack` writes its archive, within the size that it is given.
    pub fn run(
        &self,
        mut envelope: Envelope,
        pack: impl FnOnce(&File, Size) -> Result<Contents>,
    ) -> Result<Ran> {
        let (original, Received { admission, metadata, .. }, machine) =
            self.admit(&mut envelope, pack).map_err(NeverStarted::mark)?;
        signals::catch_interrupts();
        let (id, mut record) = (envelope.id(), Record::new(envelope, metadata, 0));
        record.begin_attempt();
        let output = Output::Direct { quiet: self.quiet };
        let job = Job { record: &record, work: Work::Archive(&original, output), kill_mark: None };
        let visit =
            Visit::start(self.host, &admission, &machine, job).map_err(NeverStarted::mark)?;
        let end = self.conduct(visit, record, &original)?;
        Ok(Ran { id, original, is_signed: admission.trust.signer.is_some(), end })
    }

    fn admit(
        &self,
        envelope: &mut Envelope,
        pack: impl FnOnce(&File, Size) -> Result<Contents>,
    ) -> Result<(File, Received, Machine)> {
        let (host, submitter) =
            (self.host, Submitter::Account { tier: self.tier, flags: self.flags });
        dago_jail::lift_own_limits()?;
        // The reader that our caller has prepared gets ready meanwhile.
        let (probed, original) = (host.probe(false)?, self.new_archive()?);
        let contents = pack(&original, submitter.tier(host, envelope)?.1.room())?;
        let received = submitter.receive(host, envelope, &original, &contents)?;
        let machine = host.machine_for(probed, &received.admission.plan.jail, true)?;
        host.warning_about(&machine).into_iter().filter(|_| self.warns).for_each(text::say);
        Ok((original, received, machine))
    }

    /// What goes to a disk may not fit in memory.
    fn new_archive(&self) -> Result<File> {
        if self.flags.disk.is_none() {
            return Ok(in_memory()?);
        }
        let scratch = self.host.scratch();
        let file =
            dago_jail::scratch::prepare(&scratch).and_then(|()| tempfile::tempfile_in(&scratch));
        file.with_context(|| {
            format!(
                "can't write in {}; name another folder as `scratch` in host.toml",
                scratch.display()
            )
        })
    }

    fn conduct(
        &self,
        mut visit: Visit,
        mut record: Record,
        original: &File,
    ) -> Result<Option<(Report, File)>> {
        let (host, tier) = (self.host, &visit.admission.terms.tier);
        let mut entry = SpoolEntry { host, ticket: None };
        let exit = requests::serve(&mut visit, &mut record, &mut |record| entry.folder(record));
        let asked = match (exit, entry.ticket.take()) {
            (Exit::Left(link), ticket) => {
                let mut worker =
                    Worker::new(host, ticket.context("it left with no ticket")?, record);
                worker.finish_departure(visit, link)?;
                if worker.is_done() {
                    worker.retire()?;
                } else {
                    // A worker goes on with it, whatever becomes of us.
                    drop(worker);
                    dispatch::resume(host)?;
                }
                return Ok(None);
            }
            (Exit::Over { mail }, unused) => {
                unused
                    .map(|ticket| dispatch::withdraw(host, &host.spool.lock()?, ticket))
                    .transpose()?;
                mail
            }
        };
        let selection = match (record.envelope.command.is_empty(), self.wants_files) {
            (true, true) => Some(Selection::All),
            (true, false) => Some(Selection::Result),
            (false, files) => files.then_some(Selection::Changed),
        };
        let archive = self.new_archive()?;
        let report = conclusion::conclude(visit, selection, original, &archive, &mut record)?;
        if let Some(to) = conclusion::recipient(tier, &record, asked, &report) {
            self.mail(entry, record, to, &report, &archive)?;
        }
        Ok(Some((report, archive)))
    }

    /// Mail that can't go out now waits in the spool.
    fn mail(
        &self,
        mut entry: SpoolEntry,
        mut record: Record,
        to: Address,
        report: &Report,
        mut archive: &File,
    ) -> Result<()> {
        let Err(why) = mail::send(&self.host.config.sendmail, &to, record.name(), report, archive)
        else {
            return Ok(());
        };
        text::say(format_args!("the mail to {to} waits, and will be tried again: {why:#}"));
        let journey = entry.folder(&mut record)?;
        journey.open_to_write(0, Part::Output)?;
        let mut kept = journey.open_to_write(0, Part::Departure)?;
        archive.rewind()?;
        io::copy(&mut archive, &mut kept)?;
        kept.sync_all()?;
        trail::sign_end(self.host, &mut record, report.clone(), archive)?;
        record.state = State::Ended { kept: Part::Departure, mail_due: Some(to) };
        journey.save(&record)?;
        drop(entry);
        dispatch::resume(self.host).map(drop)
    }
}
