//! `dago send --each`: one journey for each of many hosts.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use dago_agent::{Id, Report};
use dago_common::text::say;
use dago_common::wait::until_interrupted;
use dago_sys::signals;
use dago_transport::{Destination, Fault, FaultKind};
use dago_wire::frames::Kind;

use super::options::Results;
use super::screen::Screen;
use super::send::{Shipment, Unsettled};
use super::table::{brief, row, table};
use super::{json, print};

const MAX_HOSTS_FILE: u64 = 4 << 20;

/// One line of the table.
#[derive(serde::Serialize)]
struct Line {
    host: Destination,
    id: Option<Id>,
    ok: bool,
    outcome: String,
    seconds: f64,
    detail: Option<String>,
    report: Option<Report>,
}

impl Line {
    /// Whether the host has, or may have, a journey that we did not see end.
    fn is_unfinished(&self) -> bool {
        !self.ok && self.id.is_some() && self.report.is_none()
    }

    fn may_be_sent_again(&self) -> bool {
        !self.ok
            && !self.is_unfinished()
            && self.report.as_ref().is_none_or(|report| report.exit_status != 0)
    }
}

/// One host a line. Blank lines, `#` comments and repeats are passed over.
pub fn read_hosts(path: &Path) -> Result<Vec<Destination>> {
    let shown = path.display();
    let text = File::open(path).and_then(|file| io::read_to_string(file.take(MAX_HOSTS_FILE + 1)));
    let text = text.with_context(|| format!("can't read {shown}"))?;
    ensure!(
        text.len() as u64 <= MAX_HOSTS_FILE,
        "{shown} is over 4MiB, too long for a list of hosts"
    );
    let (mut hosts, mut seen) = (Vec::new(), BTreeSet::new());
    for (index, line) in text.trim_start_matches('\u{feff}').lines().enumerate() {
        let host = line.split('#').next().unwrap_or_default().trim();
        if !host.is_empty() && seen.insert(host.to_ascii_lowercase()) {
            hosts.push(host.parse().with_context(|| format!("{shown}, line {}", index + 1))?);
        }
    }
    ensure!(!hosts.is_empty(), "{shown} names no host; write one a line");
    Ok(hosts)
}

/// `work` for every item, on `jobs` threads at most. The answers are in the items' order.
pub fn in_parallel<T: Sync, A: Send>(
    items: &[T],
    jobs: usize,
    work: impl Fn(&T) -> A + Sync,
) -> Vec<A> {
    let next = AtomicUsize::new(0);
    let take_turns = || {
        let turns = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        turns.map_while(|index| Some((index, work(items.get(index)?)))).collect::<Vec<_>>()
    };
    let mut answers: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..jobs.min(items.len())).map(|_| scope.spawn(take_turns)).collect();
        threads.into_iter().flat_map(|thread| thread.join().expect("a thread panicked")).collect()
    });
    answers.sort_by_key(|(index, _)| *index);
    answers.into_iter().map(|(_, answer)| answer).collect()
}

pub fn send(shipment: &Shipment, hosts: &[Destination]) -> Result<u8> {
    let arguments = shipment.arguments;
    let lines = in_parallel(hosts, arguments.jobs.into(), |host| attend(shipment, host));
    let failed: Vec<_> = lines.iter().filter(|line| !line.ok).collect();
    let rows = lines.iter().map(|line| {
        let (id, time) = (
            line.id.as_ref().map_or("-", Id::as_str),
            brief(Duration::from_secs_f64(line.seconds)),
        );
        row([&line.host, &line.outcome, &time, &id, &line.detail.as_deref().unwrap_or_default()])
    });
    let heading = row([&"HOST", &"OUTCOME", &"TIME", &"ID", &"DETAIL"]);
    print(if arguments.json {
        json(&lines)?
    } else {
        table(std::iter::once(heading).chain(rows))
    })?;

    let mut advice = String::new();
    if let Some(folder) = &arguments.work.results.out {
        let list = folder.join("failed.txt");
        let again = lines.iter().filter(|line| line.may_be_sent_again());
        fs::write(&list, again.map(|line| format!("{}\n", line.host)).collect::<String>())?;
        let unfinished = lines.iter().filter(|line| line.is_unfinished()).flat_map(|line| &line.id);
        fs::write(
            folder.join("unfinished.txt"),
            unfinished.map(|id| format!("{id}\n")).collect::<String>(),
        )?;
        advice =
            format!("; --each {} tries again those that have no journey going on", list.display());
    }
    if let Some(signal) = signals::interrupt() {
        if !arguments.bootstrap {
            say(
                "the journeys that have an ID go on; `dago wait ID` comes back to one, and `dago kill ID` ends it",
            );
        }
        return Ok(128 + signal as u8);
    }
    if !failed.is_empty() {
        say(format_args!("{} of {} hosts failed{advice}", failed.len(), hosts.len()));
    }
    Ok(u8::from(!failed.is_empty()))
}

fn attend(shipment: &Shipment, host: &Destination) -> Line {
    let (start, arguments) = (Instant::now(), shipment.arguments);
    let folder = arguments.work.results.out.as_ref().map(|out| out.join(host.to_string()));
    let outcome = "sent".to_owned();
    let mut line = Line {
        host: host.clone(),
        id: None,
        ok: true,
        outcome,
        seconds: 0.0,
        detail: None,
        report: None,
    };
    if let Err(error) = journey(shipment, folder.as_deref(), &mut line) {
        line.id = line.id.or(error.downcast_ref().map(|Unsettled(id)| id.clone()));
        let outcome = match Fault::kind_of(&error) {
            _ if line.id.is_some() && line.report.is_none() => "unfinished",
            _ if signals::interrupt().is_some() => "interrupted",
            Some(FaultKind::Refused) => "refused",
            Some(_) => "unreachable",
            None => "failed",
        };
        (line.ok, line.outcome, line.detail) =
            (false, outcome.to_owned(), Some(format!("{error:#}")));
        if let Some(folder) = folder.filter(|_| line.id.is_none()) {
            let _ =
                results_in(&folder).write_report(&Report::refusal(None, &host.to_string(), error));
        }
    }
    Line { seconds: start.elapsed().as_millis() as f64 / 1e3, ..line }
}

fn results_in(folder: &Path) -> Results {
    Results {
        out: Some(folder.join("files")),
        save: None,
        report: Some(folder.join("report.json")),
    }
}

fn journey(shipment: &Shipment, folder: Option<&Path>, line: &mut Line) -> Result<()> {
    let (host, arguments) = (line.host.clone(), shipment.arguments);
    let mut screen = Screen::among_many(host.to_string(), arguments.json || arguments.work.quiet);
    until_interrupted().context("nothing was sent")?;
    let mut result_file = None;
    if let Some(folder) = folder {
        // What an earlier try left must not mix with this one's.
        let _ =
            (fs::remove_dir_all(folder.join("files")), fs::remove_file(folder.join("report.json")));
        fs::create_dir_all(folder)?;
        screen.copy =
            Some([File::create(folder.join("stdout"))?, File::create(folder.join("stderr"))?]);
        result_file = Some(File::create(folder.join("result"))?);
    }
    let end = match shipment.program() {
        Some(program) => shipment.bootstrap(program, &host, &mut screen)?,
        None => {
            let id = line.id.insert(shipment.hand_in(&host, &mut |_, _| {})?);
            if arguments.detach {
                return Ok(());
            }
            shipment.wait(&host, id, &mut screen)?
        }
    };
    let report = &end.report;
    (line.ok, line.outcome, line.report) =
        (report.exit_status == 0, report.outcome(), Some(report.clone()));
    line.detail = report.message.as_ref().map(|message| format!("{}: {message}", report.host));

    if let (Some(folder), Some(archive), Some(mut file)) = (folder, end.archive(), result_file) {
        let results = results_in(folder);
        results.write_report(report)?;
        results.write_files(archive, Some(&shipment.archive()?))?;
        io::copy(&mut end.result()?, &mut file)?;
    }
    screen.copy = None;
    dago_wire::stream::in_pieces(end.result()?, |piece| screen.show(Kind::Stdout, piece))?;
    screen.finish_lines()?;
    line.id.iter().try_for_each(|id| shipment.clean_up(&host, id))
}
