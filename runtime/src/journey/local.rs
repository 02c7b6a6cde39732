//! A visit that runs in front of its caller. It touches the spool only if it leaves something to do.

use std::fs::File;
use std::io::{self, Seek};

use anyhow::{Result, ensure};

use super::stay::{Exit, Stay};
use super::worker::Worker;
use super::{Site, admission, arrival, conclusion, dispatch};
use crate::agent::archive::{Papers, in_memory};
use crate::agent::{Address, Envelope, Report, Settings};
use crate::jail::Machine;
use crate::policy::{Host, Plan, Standing};
use crate::services::mail;
use crate::spool::{Journey, Part, Record, State, Ticket};
use crate::visit::{Job, Output, Selection, Visit};

/// The owner of journeys that start with a local run. No key has this fingerprint.
pub const OWNER: &str = "local";

pub struct Run<'a> {
    pub host: &'a Host,
    pub granted: &'a Settings,
    pub plan: &'a Plan,
    pub standing: &'a Standing,
    pub machine: &'a Machine,
    pub archive: &'a File,
    /// What to bring back from the home, if the journey ends here.
    pub selection: Option<Selection>,
    pub quiet: bool,
}

pub enum Outcome {
    Ended {
        report: Report,
        archive: File,
    },
    /// The agent has left, and can be followed from the site.
    Left(Box<Site>),
}

/// A local run's place in the spool, made when it is first needed.
struct Berth<'a> {
    host: &'a Host,
    taken: Option<(Site, Ticket)>,
}

impl Berth<'_> {
    fn folder(&mut self, record: &mut Record) -> Result<Journey> {
        let (site, ticket) = match &self.taken {
            Some(taken) => taken,
            None => {
                let site = Site::open(self.host.clone())?;
                let earlier =
                    arrival::earlier_answer(&site, &site.spool.lock()?, &record.envelope)?;
                ensure!(earlier.is_none(), arrival::Replayed(record.envelope.id()));
                let ticket = arrival::reserve(&site, &record.envelope, 0)?;
                self.taken.insert((site, ticket))
            }
        };
        ticket.sync()?;
        record.ticket = ticket.label.stamp;
        let journey = site.spool.journey(&ticket.label.id);
        Ok(journey.create().map(|()| journey)?)
    }
}

impl Run<'_> {
    pub fn run(&self, envelope: Envelope, papers: Papers) -> Result<Outcome> {
        let job = Job {
            host: self.host,
            standing: self.standing,
            sender: None,
            envelope: &envelope,
            papers: &papers,
            archive: self.archive,
            attempt: 1,
            kill_mark: None,
        };
        let mut visit =
            Visit::start(self.plan, self.machine, job, Output::Direct { quiet: self.quiet })?;
        let mut record =
            Record { state: State::Running, attempts: 1, ..Record::new(envelope, papers, 0) };
        let mut berth = Berth { host: self.host, taken: None };
        let folder = &mut |record: &mut Record| berth.folder(record);
        let exit = Stay {
            host: self.host,
            plan: self.plan,
            standing: self.standing,
            record: &mut record,
            journey: None,
            spent_on_children: 0,
            folder,
        }
        .conduct(&mut visit);
        match (exit, berth.taken.take()) {
            (Exit::Left(link), Some((site, ticket))) => {
                let mut worker = Worker::new(&site, ticket, record);
                worker.see_off(visit, link)?;
                if worker.is_done() {
                    worker.retire()?;
                } else {
                    // A worker goes on with it, whatever becomes of us.
                    drop(worker);
                    dispatch::resume(&site)?;
                }
                Ok(Outcome::Left(site.into()))
            }
            (exit, unused) => {
                if let Some((site, ticket)) = unused {
                    dispatch::withdraw(&site, &site.spool.lock()?, ticket)?;
                }
                let archive = in_memory()?;
                let report = conclusion::conclude(
                    visit,
                    self.selection,
                    self.archive,
                    &archive,
                    &mut record,
                )?;
                let asked = if let Exit::Over { mail } = exit { mail } else { None };
                if let Some(to) = conclusion::recipient(self.granted, &record, asked, &report) {
                    self.mail(berth, record, to, &report, &archive)?;
                }
                Ok(Outcome::Ended { report, archive })
            }
        }
    }

    /// Mail that can't go out now waits in the spool.
    fn mail(
        &self,
        mut berth: Berth,
        mut record: Record,
        to: Address,
        report: &Report,
        mut archive: &File,
    ) -> Result<()> {
        let Err(why) = mail::send(&self.host.config.sendmail, &to, record.name(), report, archive)
        else {
            return Ok(());
        };
        crate::text::say(format_args!("the mail to {to} waits, and will be tried again: {why:#}"));
        let journey = berth.folder(&mut record)?;
        journey.open_to_write(0, Part::Output)?;
        let mut kept = journey.open_to_write(0, Part::Departure)?;
        archive.rewind()?;
        io::copy(&mut archive, &mut kept)?;
        kept.sync_all()?;
        admission::sign_end(self.host, &mut record, report.clone(), archive)?;
        record.state = State::Ended { kept: Part::Departure, mail_due: Some(to) };
        journey.save(&record)?;
        let site = berth.taken.map(|(site, _ticket)| site);
        site.iter().try_for_each(|site| dispatch::resume(site).map(drop))
    }
}
