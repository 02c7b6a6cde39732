//! A visit's time in the jail: its requests to leave, and what is kept when it ends there.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::handover::{self, Offered, Parcel, Settled};
use crate::agent::archive::{self, Writer};
use crate::agent::{Address, Limit, Report, Settings, scan};
use crate::policy::{Host, Plan};
use crate::spool::{self, Journey, Part, Record, State};
use crate::ssh::{Client, Destination, Link, Trouble};
use crate::units::{Size, Span, Time};
use crate::visit::{Request, Selection, Visit};

pub(super) enum Exit {
    /// The journey ends here. The agent may have asked for its result to be mailed.
    Over { mail: Option<Address> },
    /// The record now says `Parked`; or `Departing`, and the link waits for the commit.
    Left(Option<Link>),
}

pub(super) struct Stay<'a> {
    pub host: &'a Host,
    pub plan: &'a Plan,
    pub record: &'a mut Record,
    /// Gives the journey's folder. A local run has none until it first tries to leave.
    pub folder: &'a mut dyn FnMut(&mut Record) -> Result<Journey>,
}

impl Stay<'_> {
    pub fn conduct(mut self, visit: &mut Visit) -> Exit {
        while let Some(request) = visit.run() {
            let granted = match request {
                Request::Go { host, wait } => {
                    self.go(visit, &host, wait.as_deref()).map(Exit::Left)
                }
                Request::Mail { address } => {
                    self.address(address).map(|to| Exit::Over { mail: Some(to) })
                }
            };
            match granted {
                Ok(exit) => return exit,
                Err(why) => visit.deny(&why),
            }
        }
        Exit::Over { mail: None }
    }

    fn address(&self, given: Option<String>) -> Result<Address> {
        let given = given.map(|address| address.parse()).transpose()?;
        let to = given.or(self.record.papers.contact.clone());
        let to = to.context("the agent came with no agent.contact; give an address")?;
        self.plan.check_mail(&to).map(|()| to)
    }

    /// Any failure here is a clear no: nothing is recorded, and the agent goes on.
    fn go(&mut self, visit: &mut Visit, host: &str, wait: Option<&str>) -> Result<Option<Link>> {
        let (to, wait): (Destination, _) =
            (host.parse()?, wait.map(str::parse::<Span>).transpose()?);
        self.plan.check_go(&to.to_string())?;
        let longest = self.host.config.spool.max_wait;
        ensure!(
            wait.is_none_or(|wait| wait <= longest),
            "an agent may wait {longest} at most (max_wait)"
        );
        if self.record.envelope.hop >= self.plan.max_hops {
            visit.meet(Limit::MaxHops);
            anyhow::bail!("the journey has made its {} hops (max_hops)", self.plan.max_hops);
        }
        let (journey, hop) = ((self.folder)(self.record)?, self.record.envelope.hop);
        visit.pause()?;
        let (archive, output) = (
            journey.open_to_write(hop, Part::Departure)?,
            journey.open_to_write(hop, Part::Output)?,
        );
        let papers = visit.pack(Selection::All, &archive).and_then(|contents| contents.papers());
        papers.context("the home can't travel")?;

        let mut leaving = self.record.clone();
        leaving.set_stop(visit.report(), Some(to.to_string()));
        let envelope = leaving.envelope.onward();
        let parcel = Parcel {
            envelope: &envelope,
            archive: &archive,
            output: Some(&output),
            committed: None,
        };
        let client = Client::for_host(&self.host.home);
        let offered = handover::briefly(&mut || visit.watch(), |watch| {
            handover::offer(&client, &to, &parcel, watch)
        });
        visit.watch()?;
        let link = match (offered, wait) {
            (Ok(Offered::Ready { link, host_id, .. }), _) => {
                super::departure::begin(&mut leaving, &to, host_id);
                Some(link)
            }
            (Ok(Offered::Settled(Settled::Never(why))), _) => anyhow::bail!(why),
            (Ok(Offered::Settled(Settled::Have { .. })), _) => {
                anyhow::bail!("{to} claims a hop that was never made")
            }
            (Err(fault), Some(wait)) if fault.trouble != Trouble::Refused => {
                let until = Time(Time::now().0 + wait.0);
                leaving.state = State::Parked { to: to.to_string(), until, why: fault.why };
                None
            }
            (Err(fault), _) => return Err(fault.into()),
        };
        archive.sync_all()?;
        output.sync_all()?;
        // A record that is in place, though its folder did not sync, is one that recovery acts on.
        if let Err(error) = journey.save(&leaving)
            && journey.load(hop)?.is_none_or(|found| found.state == State::Running)
        {
            return Err(error);
        }
        *self.record = leaving;
        Ok(link)
    }
}

/// Ends the visit, and writes `selection` of its home to `output`.
///
/// If the home can't be packed, `output` gets what came in `arrival`, with the result as it is
/// now if that can be had; and a visit that had ended well is reported as failed.
pub(super) fn conclude(
    mut visit: Visit,
    selection: Option<Selection>,
    arrival: &File,
    output: &File,
) -> Result<Report> {
    visit.stop();
    let packed = selection.map(|selection| patiently(|| visit.pack(selection, output)));
    let Some(Err(why)) = packed else { return Ok(visit.finish()) };
    let why = format!("the files of this visit are lost: {why:#}");
    let result = archive::in_memory()?;
    let result = visit
        .pack(Selection::Result, &result)
        .is_ok_and(|packed| packed.storage > 0)
        .then_some(result);
    let report = visit.finish();
    let arrival = (selection != Some(Selection::Changed)).then_some(arrival);
    patiently(|| merge(arrival, result.as_ref(), output))?;
    Ok(match (report.exit_status, &report.message) {
        (0, _) => report.failed(why),
        (_, None) => Report { message: Some(why), ..report },
        (_, Some(first)) => Report { message: Some(format!("{first}; {why}")), ..report },
    })
}

fn merge(arrival: Option<&File>, result: Option<&File>, output: &File) -> Result<()> {
    let mut writer = Writer::new(output, Size::ANY)?;
    for mut archive in [result, arrival].into_iter().flatten() {
        std::io::Seek::rewind(&mut archive)?;
        scan::entries(archive, Size::ANY, |entry, body| {
            let is_replaced =
                entry.path == Path::new(dago_wire::RESULT) && writer.has(dago_wire::RESULT);
            if is_replaced { Ok(()) } else { writer.add(entry, body) }
        })?;
    }
    writer.finish().map(drop)
}

/// What has been accepted is not given up for a full disk: `write` is tried until there is room.
pub(super) fn patiently<T>(mut write: impl FnMut() -> Result<T>) -> Result<T> {
    loop {
        match write() {
            Err(error) if spool::is_disk_full(&error) => {
                crate::wait::sleep(Duration::from_secs(1), &mut crate::wait::until_interrupted)?;
            }
            outcome => return outcome,
        }
    }
}

/// Whom the end of a journey is mailed to: whom the agent named, or its contact if it failed.
pub(super) fn recipient(
    granted: &Settings,
    record: &Record,
    asked: Option<Address>,
    report: &Report,
) -> Option<Address> {
    let contact = record.papers.contact.clone().filter(|_| report.exit_status != 0);
    asked.or(contact.filter(|contact| Plan::allows_mail(granted, contact)))
}
