//! The way back. A query goes from the origin along each host's pointer to wherever the agent is,
//! and the answer returns over the same connections.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use dago_agent::{Envelope, Id, Report, TrailEntry};
use dago_archive::stored;
use dago_common::disk::Damaged;
use dago_common::units::Time;
use dago_transport::{Client, Destination, Fault, FaultKind};
use dago_wire::frames::{Frame, Kind, Log};
use dago_wire::stream;

use super::protocol::{self, Beats, Payload, Phase, Query, Reply, Request, Status};
use super::{Caller, dispatch, family, handover};
use crate::Host;
use crate::services::keys::HostKey;
use crate::spool::{Journey, Part, Pointer, Promise, Record, Sender, State};

/// How long `kill` stays to see the journey end.
const KILL_PATIENCE: Duration = Duration::from_secs(10);
/// How long a query waits for a worker to replace a damaged record.
const REPAIR_PATIENCE: Duration = Duration::from_secs(3);
/// How many journeys a listing has, unless all are asked for.
const LISTED: usize = 100;

/// Where a query's output and payload go.
pub trait Sink {
    fn frame(&mut self, kind: Kind, bytes: &[u8]) -> io::Result<()>;

    /// Called often during a wait. Fails once nobody is waiting any more.
    fn beat(&mut self) -> io::Result<()>;
}

/// For a query that asks for neither.
pub struct Discard;

impl Sink for Discard {
    fn frame(&mut self, _: Kind, _: &[u8]) -> io::Result<()> {
        Ok(())
    }

    fn beat(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Answers `query` from this host on, with `Status` or `Back`. Its offset follows the output.
pub fn here(host: &Host, caller: &Caller, query: &mut Query, sink: &mut dyn Sink) -> Result<Reply> {
    Ok(match (answer(host, caller, query, sink)?, caller) {
        (Reply::Status(status), Caller::Key(_)) => {
            Reply::Status(host.status_for_sender(*status).into())
        }
        (reply, _) => reply,
    })
}

fn answer(host: &Host, caller: &Caller, query: &mut Query, sink: &mut dyn Sink) -> Result<Reply> {
    let id = match host.find(caller, &query.id) {
        Ok(id) => id,
        Err(unknown) => match through_family(host, caller, query, sink)? {
            Some(Reply::Back { host_id }) if host_id == *host.spool.host_id()? => {
                host.find(caller, &query.id)?
            }
            reply => return reply.ok_or(unknown),
        },
    };
    query.id = id.to_string();
    let journey = host.spool.journey(&id);
    if query.kill {
        journey.mark_killed()?;
        dispatch::expedite(host, &id)?;
    }
    // A kill that could not be passed on at the time goes with any later query.
    query.kill |= journey.kill_mark().exists();
    let mut left_at = None;
    loop {
        let record = match watch(host, &id, query, sink) {
            Ok(record) => record,
            Err(error) => return Ok(Reply::Status(damaged(host, &id, error.downcast()?).into())),
        };
        let State::Moved(pointer) = &record.state else {
            return Ok(Reply::Status(deliver(host, record, query.fetch, sink)?.into()));
        };
        if query.via.contains(&pointer.host_id) {
            return Ok(Reply::Back { host_id: pointer.host_id.clone() });
        }
        ensure!(
            left_at.replace(record.envelope.hop) != Some(record.envelope.hop),
            "the way to the agent runs in a circle"
        );
        // A local run's agent is followed as it was sent, unless its user is here with an ssh-agent.
        let client = match caller {
            Caller::Account if std::env::var_os("SSH_AUTH_SOCK").is_none() => {
                caller.client(host).with_variables(&record.ssh_variables)
            }
            _ => caller.client(host),
        };
        match pass_on(host, &client, pointer, query, sink) {
            Ok(Reply::Back { host_id }) if host_id == *host.spool.host_id()? => {}
            Ok(Reply::Status(status)) if status.state == Phase::Ended => {
                let note = |end| dispatch::change_files(host, &record, || journey.note_end(&end));
                let _ = status.summary().map(note);
                host.spool.drop_left_output(&id);
                return Ok(Reply::Status(status));
            }
            Ok(reply) => return Ok(reply),
            Err(fault) if fault.kind == FaultKind::Unknown => bail!(fault),
            Err(fault) => {
                let (detail, trail) = (Some(fault.why), trail(&journey.whole(&record)));
                return Ok(Reply::Status(Status { detail, trail, ..status(host, record) }.into()));
            }
        }
    }
}

/// Sends what was asked for, if the journey has ended here and that is whole.
fn deliver(
    host: &Host,
    record: Record,
    fetch: Option<Payload>,
    sink: &mut dyn Sink,
) -> Result<Status> {
    let journey = host.spool.journey(&record.envelope.id());
    let envelope = journey.whole(&record);
    let State::Ended { kept, .. } = record.state else {
        return Ok(Status { trail: trail(&envelope), ..status(host, record) });
    };
    let [archive, log] = [kept, Part::Output].map(|part| journey.open_whole(&record, part));
    let body: Option<Box<dyn Read>> = match (fetch, &archive) {
        (Some(Payload::Envelope), _) => match &envelope {
            Ok(envelope) => Some(Box::new(io::Cursor::new(serde_json::to_vec(envelope)?))),
            Err(_) => None,
        },
        (Some(Payload::Result), Ok(archive)) => Some(Box::new(stored::result(archive)?)),
        (Some(Payload::Archive), Ok(archive)) => Some(Box::new(archive)),
        (Some(Payload::Original), _) if !record.envelope.command.is_empty() => {
            Some(Box::new(journey.open_whole(&record, Part::Arrival)?))
        }
        _ => None,
    };
    body.map(|body| stream::in_pieces(body, |piece| sink.frame(Kind::Data, piece))).transpose()?;
    let mut status = Status { trail: trail(&envelope), ..status(host, record) };
    if let Some(error) = archive.err().or(log.err()).or(envelope.err()) {
        let damage = error.downcast()?;
        status.report = status.report.map(|report| with_damage(report, &damage));
        status.detail = Some(damage.to_string());
    }
    Ok(status)
}

/// None if it is damaged.
fn trail(whole: &Result<Envelope>) -> Vec<TrailEntry> {
    whole.iter().flat_map(|envelope| &envelope.trail).map(|stop| TrailEntry::clone(stop)).collect()
}

/// A journey whose files are damaged has failed, however well it ran.
pub(super) fn with_damage(report: Report, damage: &Damaged) -> Report {
    let words = match report.message.as_ref().filter(|_| report.exit_status != 0) {
        Some(first)
            if first.contains(&format!(
                "{} is damaged",
                damage.path.file_name().unwrap_or_default().display()
            )) =>
        {
            return report;
        }
        Some(first) => format!("{first}. Also, {damage}"),
        None => damage.to_string(),
    };
    if report.exit_status == 0 {
        report.failed(words)
    } else {
        Report { message: Some(words), ..report }
    }
}

/// Of a journey that can't go on from what is stored. It has ended, unless a worker still has it.
fn damaged(host: &Host, id: &Id, damage: Damaged) -> Status {
    let journey = host.spool.journey(id);
    let has_ended = !dispatch::has_worker(host, id).unwrap_or(false);
    let phase = if has_ended { Phase::Ended } else { Phase::Unreachable };
    let (sent, why) = (journey.changed().unwrap_or(Time::now()), damage.to_string());
    Status {
        hop: journey.hops().unwrap_or_default().pop().unwrap_or(0),
        report: has_ended.then(|| Report::refusal(Some(id), host.name(), &why)),
        ..Status::bare(Some(id.clone()), "-".into(), phase, host.name(), sent, why)
    }
}

/// Passes on a query for a child that has not been here.
fn through_family(
    host: &Host,
    caller: &Caller,
    query: &mut Query,
    sink: &mut dyn Sink,
) -> Result<Option<Reply>> {
    let Some(child) = query.id.parse().ok().filter(Id::is_child) else { return Ok(None) };
    let Some(to) = family::next_host(host, caller, &child, &mut query.via.clone())? else {
        return Ok(None);
    };
    Ok(Some(pass_on(
        host,
        &caller.client(host),
        &Pointer { to, host_id: String::new() },
        query,
        sink,
    )?))
}

fn pass_on(
    host: &Host,
    client: &Client,
    pointer: &Pointer,
    query: &mut Query,
    sink: &mut dyn Sink,
) -> Result<Reply, Fault> {
    let own = host.spool.host_id().cloned();
    let own =
        own.map_err(|error| Fault { kind: FaultKind::Unreachable, why: format!("{error:#}") })?;
    if pointer.host_id == own {
        return Ok(Reply::Back { host_id: own });
    }
    let to = pointer
        .to
        .parse()
        .map_err(|error| Fault { kind: FaultKind::Refused, why: format!("{error}") })?;
    query.via.push(own);
    let reply = there(client, &to, query, sink);
    query.via.pop();
    reply
}

/// The last visit here. If the query waits, that is once the visit has ended or moved on.
fn watch(host: &Host, id: &Id, query: &mut Query, sink: &mut dyn Sink) -> Result<Record> {
    let (start, mut active, mut recovered) = (Instant::now(), Instant::now(), Instant::now());
    let mut log: Option<(u32, Log)> = None;
    let journey = host.spool.journey(id);
    let read = || read(host, id, &journey);
    let (mut edition, mut record) = (journey.edition(), read()?);
    // The record comes first in each turn: if it says that the visit is over, the log is whole.
    loop {
        let hop = record.envelope.hop;
        if let Some(offset) = &mut query.wait_from {
            if log.as_ref().is_none_or(|(open, _)| *open != hop) {
                // It is gone if the agent is; the next host has all of it.
                let file = journey.open(hop, Part::Output).ok();
                let open = |file| Log::from_known(file, record.known_frame(), *offset);
                log = file.map(open).transpose()?.map(|log| (hop, log));
            }
            while let Some(frame) = log.as_mut().and_then(|(_, log)| log.next_frame()) {
                sink.frame(frame.kind, &frame.bytes)?;
                *offset += frame.size();
                active = Instant::now();
            }
        }
        let stays = query.wait_from.is_some()
            || query.kill
                && start.elapsed() < KILL_PATIENCE
                && !matches!(record.state, State::Held { .. });
        if !stays || matches!(record.state, State::Moved(_) | State::Ended { .. }) {
            return Ok(record);
        }
        if recovered.elapsed() > Duration::from_secs(1) {
            dispatch::resume_if_due(host)?;
            if hindrance(host, &record).is_some() {
                return Ok(record);
            }
            recovered = Instant::now();
        }
        sink.beat()?;
        std::thread::sleep(
            (active.elapsed() / 8).clamp(Duration::from_millis(1), Duration::from_millis(100)),
        );
        let now = journey.edition();
        if now.as_ref().zip(edition.as_ref()).is_none_or(|(now, last)| now.0 != last.0) {
            (edition, record) = (now, read()?);
        }
    }
}

fn read(host: &Host, id: &Id, journey: &Journey) -> Result<Record> {
    let start = Instant::now();
    let record = loop {
        let has_worker = || dispatch::has_worker(host, id).unwrap_or(false);
        match journey.latest() {
            Err(_) if start.elapsed() < REPAIR_PATIENCE && has_worker() => {
                std::thread::sleep(Duration::from_millis(50))
            }
            read => {
                break read
                    .or_else(|_| journey.latest())?
                    .context("the journey has been removed")?;
            }
        }
    };
    // No worker will come to these files, and a steward can decide nothing on damaged ones.
    matches!(record.state, State::Held { .. }).then(|| journey.check(&record)).transpose()?;
    Ok(record)
}

/// What keeps a visit from going on, until a person has done something about it.
fn hindrance(host: &Host, record: &Record) -> Option<String> {
    let usage = || host.spool.usage(&host.spool.lock()?);
    let sender = Sender::of(&record.envelope.owner);
    let closed = || host.spool.journey(&record.envelope.id()).closed_file(record);
    let since = |why: anyhow::Error| format!("it waits, since {why:#}");
    match record.state {
        State::Queued if usage().is_ok_and(|usage| !dispatch::has_room(host, &usage, &sender)) => {
            Some("it waits for room in the spool; remove finished journeys with `rm ID`".into())
        }
        State::Queued | State::Running => HostKey::of(&host.home).err().or_else(closed).map(since),
        State::Parked { .. } | State::Departing { .. } => closed().map(since),
        _ => None,
    }
}

/// Without the trail.
fn status(host: &Host, record: Record) -> Status {
    let report = record
        .trail_entry()
        .map(|stop| stop.report.clone())
        .filter(|_| matches!(record.state, State::Ended { .. }));
    let (state, detail) = match &record.state {
        State::Queued => (Phase::Queued, hindrance(host, &record)),
        State::Running => {
            let repeat = (record.attempts > 1).then(|| format!("attempt {}", record.attempts));
            (Phase::Running, hindrance(host, &record).or(repeat))
        }
        State::Parked { to, until, why } => {
            let waits = format!("waits for {to} until {until}: {why}");
            (Phase::Parked, hindrance(host, &record).or(Some(waits)))
        }
        State::Departing { to, why, .. } => {
            let why = why.as_ref().map(|why| format!(": {why}")).unwrap_or_default();
            let waits = format!("waits for {to} to confirm{why}");
            (Phase::Departing, hindrance(host, &record).or(Some(waits)))
        }
        State::Held { .. } => (Phase::Held, Some(super::review::HELD.to_owned())),
        State::Moved(pointer) => (Phase::Unreachable, Some(format!("moved to {}", pointer.to))),
        State::Ended { mail_due: Some(to), .. } => {
            (Phase::Ended, Some(format!("the mail to {to} has not gone out yet")))
        }
        State::Ended { .. } => {
            (Phase::Ended, report.as_ref().and_then(|report| report.message.clone()))
        }
    };
    Status {
        id: Some(record.envelope.id()),
        name: record.name().to_owned(),
        state,
        host: host.name().to_owned(),
        hop: record.envelope.hop,
        sent: record.envelope.sent,
        is_command: !record.envelope.command.is_empty(),
        detail,
        report,
        trail: Vec::new(),
    }
}

/// Puts `query` to another host. Its offset follows the output.
pub fn there(
    client: &Client,
    to: &Destination,
    query: &mut Query,
    sink: &mut dyn Sink,
) -> Result<Reply, Fault> {
    let mut has_payload = false;
    let sink = std::cell::RefCell::new(sink);
    handover::briefly(client, &mut || sink.borrow_mut().beat(), |watch| {
        let mut link = protocol::open(client, to, &Request::Follow(query.clone()), watch)?;
        let (mut input, mut beats) = (link.reader(watch).paced(), Beats::default());
        let (waits, mut expects_payload) = (query.wait_from.is_some(), query.fetch.is_some());
        let mut stays = link.stays;
        let mut next = || -> io::Result<Option<Reply>> {
            let frame = Frame::read(&mut input)?;
            match frame.kind {
                Kind::Message => match serde_json::from_slice(&frame.bytes)? {
                    Reply::Beat => {
                        input.renew();
                        return if waits { Ok(None) } else { beats.count().map(|()| None) };
                    }
                    Reply::Staying => {
                        stays = true;
                        return beats.count().map(|()| None);
                    }
                    reply => return Ok(Some(reply)),
                },
                Kind::Data if expects_payload => {
                    (has_payload, expects_payload) = (true, !frame.bytes.is_empty())
                }
                kind if kind.is_output() && waits => input.renew(),
                _ => return Err(io::Error::other("it sends what was not asked for")),
            }
            sink.borrow_mut().frame(frame.kind, &frame.bytes)?;
            if let Some(offset) = query.wait_from.as_mut().filter(|_| frame.kind.is_output()) {
                *offset += frame.size();
            }
            Ok(None)
        };
        loop {
            match next() {
                Ok(None) => {}
                Ok(Some(reply @ (Reply::Status(_) | Reply::Back { .. }))) => {
                    link.stays = stays;
                    link.put_aside();
                    return Ok(reply);
                }
                Ok(Some(reply)) => {
                    return reply.unless_refusal(to).and(Err(protocol::out_of_turn(to)));
                }
                // Half a payload can't be taken back from here: whoever asked must start anew.
                Err(error) if has_payload => {
                    return Err(Fault { kind: FaultKind::Unreachable, ..link.fault(&error) });
                }
                Err(error) => return Err(link.fault(&error)),
            }
        }
    })
}

/// The caller's journeys and refused uploads, newest first, and how many more there are.
pub fn list(host: &Host, caller: &Caller, prefix: &str, all: bool) -> Result<(Vec<Status>, usize)> {
    let (mut records, mut listed) = (Vec::new(), Vec::new());
    for (id, found) in host.entries(caller, prefix)? {
        match found {
            Ok(record) => records.push(record),
            Err(damage) => listed.push(damaged(host, &id, damage)),
        }
    }
    records.sort_by_key(|record| std::cmp::Reverse(record.envelope.sent));
    let more = leave_out(&mut records, all);
    // A host that is down is asked once.
    let mut down: BTreeMap<String, Option<String>> = BTreeMap::new();
    for record in records {
        let (id, state) = (record.envelope.id(), record.state.clone());
        let mut found = status(host, record);
        if let State::Moved(Pointer { to, .. }) = state {
            if let Some(end) = host.spool.journey(&id).known_end() {
                found = end;
            } else if let Some(why) = down.get(&to) {
                found.detail = why.clone();
            } else {
                match here(
                    host,
                    caller,
                    &mut Query { id: id.to_string(), ..Query::default() },
                    &mut Discard,
                ) {
                    Ok(Reply::Status(answer)) => match answer.summary() {
                        Some(further) if further.hop != found.hop => found = further,
                        Some(same) => found.detail = down.entry(to).or_insert(same.detail).clone(),
                        None => {}
                    },
                    Ok(_) => {}
                    Err(error) => found.detail = Some(format!("{error:#}")),
                }
            }
        }
        listed.push(found);
    }
    if let (Caller::Key(key), "") = (caller, prefix) {
        for refusal in host.spool.refusals(&Sender::of(&key.to_string())) {
            listed.push(Status::bare(
                None,
                refusal.name,
                Phase::Refused,
                host.name(),
                refusal.at,
                refusal.why,
            ));
        }
    }
    let mut promises = host.promises(caller, prefix)?;
    promises.sort_by_key(|(_, promise)| std::cmp::Reverse(promise.made));
    let more = more + leave_out(&mut promises, all);
    listed.extend(promises.into_iter().map(|(id, Promise { hop, why, made, .. })| Status {
        hop,
        ..Status::bare(Some(id), "-".into(), Phase::Refused, host.name(), made, why)
    }));
    listed.sort_by_key(|status| std::cmp::Reverse(status.sent));
    if let Caller::Key(_) = caller {
        listed = listed.into_iter().map(|status| host.status_for_sender(status)).collect();
    }
    Ok((listed, more))
}

/// Cuts a list to what a listing shows, and returns how many that has cost.
fn leave_out<T>(list: &mut Vec<T>, all: bool) -> usize {
    if all { 0 } else { list.drain(LISTED.min(list.len())..).count() }
}
