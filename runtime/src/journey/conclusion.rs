//! What is kept of a visit that ends its journey, and who hears of it.

use std::fs::File;
use std::path::Path;

use anyhow::Result;

use super::stay::patiently;
use crate::agent::archive::{self, Writer};
use crate::agent::{Address, Report, Settings, scan};
use crate::policy::Plan;
use crate::spool::Record;
use crate::units::Size;
use crate::visit::{Selection, Visit};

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
