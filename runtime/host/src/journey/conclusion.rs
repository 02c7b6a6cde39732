//! What is kept of a visit that ends its journey, and who hears of it.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::PathBuf;

use anyhow::{Error, Result};
use dago_agent::{Address, Reason, Report};
use dago_archive::{Entry, Kind, Writer, stored};
use dago_common::disk::retry_while_full;
use dago_common::units::Size;
use dago_rules::Tier;
use dago_rules::mechanisms::{Event, names};

use crate::spool::Record;
use crate::visit::{Denied, Selection, Visit};

/// Ends the visit, and writes `selection` of its home to `output`, as far as the mechanisms let
/// that out. If they let no mail go to the record's contact, it has none afterwards.
pub(super) fn conclude(
    mut visit: Visit,
    selection: Option<Selection>,
    arrival: &File,
    output: &File,
    record: &mut Record,
) -> Result<Report> {
    visit.stop();
    let loss = selection
        .map(|selection| keep(&mut visit, selection, arrival, output))
        .transpose()?
        .flatten();
    let status = visit.report().exit_status;
    let secrecy = visit.permit(&Event::new(names::EXIT, [status])).err();
    let has_failed = status != 0 || loss.is_some() || secrecy.is_some();
    record.metadata.contact.take_if(|to| {
        let event = Event::new(names::MAIL, [to.as_str().to_lowercase()]);
        !has_failed
            || visit.admission.terms.check_mail(to).and_then(|()| visit.permit(&event)).is_err()
    });
    let report = visit.finish();
    Ok(match (secrecy, loss, &report.message) {
        (Some(why), ..) => report.withheld(format!("how it ended is withheld: {why}")),
        (_, None, _) => report,
        (_, Some(why), _) if why.is::<Denied>() && status == 0 => {
            Report { reason: Reason::Policy, ..report.failed(why) }
        }
        (_, Some(why), _) if status == 0 => report.failed(why),
        (_, Some(why), None) => Report { message: Some(format!("{why:#}")), ..report },
        (_, Some(why), Some(first)) => {
            Report { message: Some(format!("{first}; {why:#}")), ..report }
        }
    })
}

/// For an agent or a child that leaves the jail. If its hop fails, its journey ends where no
/// mechanism is asked, so `record` takes along what they would say to that end now.
pub(super) fn note_permissions(visit: &mut Visit, record: &mut Record) {
    record.withholds_files = !visit.would_permit(&Event::bare(names::FILES));
    let mail = |to: &Address| Event::new(names::MAIL, [to.as_str().to_lowercase()]);
    record.metadata.contact.take_if(|to| !visit.would_permit(&mail(to)));
}

/// If the home can't or may not be packed, `output` gets what came in `arrival`, with the result
/// as it is now if that can be had. Returns why.
fn keep(
    visit: &mut Visit,
    selection: Selection,
    arrival: &File,
    output: &File,
) -> Result<Option<Error>> {
    let (why, result) = match visit.permit(&Event::bare(names::FILES)) {
        Err(why) => (why.context("the files of this visit are withheld"), None),
        Ok(()) => {
            let Err(why) = retry_while_full(|| visit.pack(selection, output)) else {
                return Ok(None);
            };
            let result = dago_common::disk::in_memory()?;
            let has_result =
                visit.pack(Selection::Result, &result).is_ok_and(|packed| packed.storage > 0);
            (why.context("the files of this visit are lost"), has_result.then_some(result))
        }
    };
    let arrival = (selection != Selection::Changed).then_some(arrival);
    retry_while_full(|| merge(arrival, result.as_ref(), &|entry| Some(entry.clone()), output))?;
    // A program that never started has made nothing.
    Ok(Some(why).filter(|_| !visit.report().never_started))
}

/// Writes what `choose` makes of the entries of `new`, and those of `arrival` that have room.
pub(super) fn merge(
    arrival: Option<&File>,
    new: Option<&File>,
    choose: &dyn Fn(&Entry) -> Option<Entry>,
    output: &File,
) -> Result<()> {
    let (mut writer, mut taken) = (Writer::new(output, Size::ANY)?, BTreeSet::<PathBuf>::new());
    if let Some(new) = new {
        stored::entries(new, |entry, body| {
            let Some(entry) = choose(entry) else { return Ok(()) };
            taken.insert(entry.path.clone());
            writer.add(&entry, body)
        })?;
    }
    if let Some(arrival) = arrival {
        stored::entries(arrival, |entry, body| {
            let next = taken.range(entry.path.clone()..).next();
            let clashes = entry.path.ancestors().any(|path| taken.contains(path))
                || entry.kind != Kind::Folder
                    && next.is_some_and(|path| path.starts_with(&entry.path));
            if clashes { Ok(()) } else { writer.add(entry, body) }
        })?;
    }
    writer.finish().map(drop)
}

/// Whom the end of a journey is mailed to: whom the agent named, or its contact if it failed.
pub(super) fn recipient(
    granted: &Tier,
    record: &Record,
    asked: Option<Address>,
    report: &Report,
) -> Option<Address> {
    let contact = record.metadata.contact.clone().filter(|_| report.exit_status != 0);
    asked.or(contact.filter(|contact| granted.allows_mail(contact)))
}
