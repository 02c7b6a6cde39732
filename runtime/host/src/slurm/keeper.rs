//! A sandbox in a Slurm job, from the login node's side. This process holds `srun`, and stands where a
//! sandbox's supervisor would: it has the name and the socket, and carries each client to the node.

use std::fs::File;
use std::io::{self, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use dago_agent::{Envelope, Report, Requests};
use dago_common::units::Time;
use dago_common::wait;
use dago_rules::DEFAULT_TIER;
use dago_transport::bootstrap;
use dago_transport::slurm::{Fate, Job, Output};
use dago_wire::sandbox::{
    self as protocol, Ask, Creation, End, Opening, Purpose, SANDBOX, Slurm, Start, Tell, VERSION,
};
use rustix::event::PollFlags;
use serde_json::json;

use super::streams::{OWN, Packet, Streams, message};
use crate::Host;
use crate::admission::SANDBOX_TIME;
use crate::sandbox::{Record, Refusal, claim_own};

/// The connection of whoever has asked for the sandbox.
const MAKER: u32 = 1;

pub fn live(host: &Host, creation: Creation, slurm: &Slurm, maker: &UnixStream) -> Result<()> {
    let tier = creation.tier.clone().unwrap_or(DEFAULT_TIER.into());
    let mut requests: Requests = serde_json::from_value(creation.requests.clone().into())
        .context("the limits and grants are not valid")?;
    let mut granted = host.config.tier(&tier)?.with(&requests);
    granted.wall_time.get_or_insert(SANDBOX_TIME);
    let record = Record::of(&creation, Envelope::new("", "").id(), tier, granted.memory().0);
    let (claim, listener) = claim_own(&host.home, &record)?;

    let mut waiting = Vec::new();
    let served = super::submit(&granted, slurm, bootstrap::SANDBOX).and_then(|mut job| {
        let note = |text: &str| drop(tell(maker, &Tell::Note { text: text.into() }));
        let watch = &mut || attend(&listener, maker, &mut waiting);
        if let Err(fate) = super::start(host, &mut job, (&granted, &mut requests), &note, watch)? {
            bail!(fate.message);
        }
        // It is only for `ls`, and not worth a job that has waited for hours.
        let _ = claim.update(&Record { is_pending: false, ..record });
        // It may be the maker's terminal, for the progress of an image.
        rustix::stdio::dup2_stderr(File::create("/dev/null")?)?;
        let requests = serde_json::from_value(json!(requests))?;
        let (input, streams) = create(&mut job, Creation { requests, ..creation }, maker)?;
        let clients = [maker.try_clone()?].into_iter().chain(waiting.drain(..));
        admit(&streams, clients.collect(), listener);
        Ok((carry(&mut job, input, &streams), streams))
    });
    // The job is gone, and whoever hears of the end finds the name free.
    claim.release(served.as_ref().ok().map(|(end, _)| end))?;
    let (end, streams) = served.inspect_err(|_| {
        waiting.iter().for_each(|client| drop(tell(client, &Tell::Ended(removed()))))
    })?;
    streams.dismiss(&protocol::encode(SANDBOX, &Tell::Ended(end))?);
    Ok(())
}

fn tell(mut client: &UnixStream, message: &Tell) -> Result<()> {
    Ok(client.write_all(&protocol::encode(SANDBOX, message)?)?)
}

fn removed() -> End {
    End {
        reason: "removed".into(),
        message: "it was removed".into(),
        time: Time::now().to_string(),
    }
}

fn ended(Fate { reason, message, .. }: Fate) -> End {
    End {
        reason: json!(reason).as_str().unwrap_or_default().into(),
        message,
        time: Time::now().to_string(),
    }
}

/// While the job is pending, clients wait. Only one that removes the sandbox speaks before it is ready.
fn attend(
    listener: &UnixListener,
    maker: &UnixStream,
    waiting: &mut Vec<UnixStream>,
) -> io::Result<()> {
    let is_ready = |socket, flags| wait::ready(socket, flags, Duration::ZERO).unwrap_or(true);
    while wait::ready(listener, PollFlags::IN, Duration::ZERO)? {
        let client = listener.accept()?.0;
        let _ = tell(&client, &Tell::Note { text: "the sandbox waits for its Slurm job".into() });
        waiting.push(client);
    }
    let has_spoken =
        |client: &UnixStream| rustix::io::ioctl_fionread(client).is_ok_and(|bytes| bytes > 0);
    if is_ready(maker, PollFlags::RDHUP) || waiting.iter().any(has_spoken) {
        return Err(io::Error::other("the sandbox was removed before its job had started"));
    }
    waiting.retain(|client| !wait::ready(client, PollFlags::RDHUP, Duration::ZERO).unwrap_or(true));
    Ok(())
}

/// Returns once the sandbox stands.
fn create(
    job: &mut Job,
    creation: Creation,
    maker: &UnixStream,
) -> Result<(BufReader<Output>, Streams)> {
    let (input, mut output) = job.take_streams()?;
    [&input, &output].into_iter().try_for_each(|pipe| rustix::io::ioctl_fionbio(pipe, false))?;
    let opening = Opening {
        version: VERSION,
        purpose: Purpose::Create(Creation { slurm: None, ..creation }),
    };
    let _ = output.write_all(&protocol::encode(SANDBOX, &opening)?);
    let mut input = BufReader::with_capacity(1 << 16, job.watched(input));
    loop {
        let frame = match Packet::read(&mut input) {
            Ok(Packet::Frame(OWN, frame)) => frame,
            Ok(Packet::Nothing) => continue,
            _ => break,
        };
        match message(&frame) {
            Some((_, Tell::Ready { .. })) => return Ok((input, Streams::new(output))),
            Some((_, Tell::Refused { cause, message })) => {
                bail!(Refusal(cause, format!("{}: {message}", job.node)))
            }
            Some((_, note @ Tell::Note { .. })) => tell(maker, &note)?,
            _ => break,
        }
    }
    drop(output);
    bail!(job.loss().message)
}

/// Carries the `first` clients, of which the maker is the very first, and all that come later.
fn admit(streams: &Streams, first: Vec<UnixStream>, listener: UnixListener) {
    let streams = streams.clone();
    std::thread::spawn(move || {
        let later = listener.incoming().filter_map(|client| {
            client.inspect_err(|_| std::thread::sleep(Duration::from_millis(100))).ok()
        });
        for (number, client) in (MAKER..).zip(first.into_iter().chain(later)) {
            let ((opened, is_open), own) = (std::sync::mpsc::channel::<()>(), streams.clone());
            let mut is_kept = number != MAKER;
            streams.add(number, client, move |frame| {
                // Its answers must find it, and its frames must not overtake its opening.
                let _ = is_open.recv();
                match frame {
                    Some(frame) => !answer_here(&own, number, frame, &mut is_kept),
                    None => (!is_kept).then(|| own.hang_up()).is_some(),
                }
            });
            streams.send(Packet::Open(number));
            drop(opened);
        }
    });
}

/// Returns whether `frame` was one that the node must not see.
fn answer_here(streams: &Streams, number: u32, frame: &[u8], is_kept: &mut bool) -> bool {
    let (channel, answer) = match message(frame) {
        Some((channel, Ask::Keep)) => {
            *is_kept = true;
            (channel, Tell::Kept)
        }
        Some((channel, Ask::Start(Start { snapshot: Some(_), .. }))) => {
            let why = "a snapshot would stay on this one node; make the image in a sandbox without --slurm";
            (channel, Tell::Finished { report: json!(Report::refusal(None, "", why)) })
        }
        _ => return false,
    };
    protocol::encode(channel, &answer).into_iter().for_each(|frame| streams.deliver(number, frame));
    true
}

/// Takes the node's packets to the clients, until the sandbox has ended and the job with it.
fn carry(job: &mut Job, mut input: BufReader<Output>, streams: &Streams) -> End {
    let end = loop {
        match Packet::read(&mut input) {
            Err(_) | Ok(Packet::Close(OWN)) => break None,
            Ok(Packet::Open(_) | Packet::Nothing) => {}
            Ok(Packet::Close(number)) => streams.close(number),
            Ok(Packet::Frame(number, frame)) => match message(&frame) {
                Some((_, Tell::Ended(end))) => break Some(end),
                Some((_, Tell::Finished { report }))
                    if let Some(fate) = fate_behind(job, &report) =>
                {
                    break Some(ended(fate));
                }
                Some(_) => streams.deliver(number, frame),
                // More follows a command's output.
                None => {
                    streams.deliver(number, frame);
                    input.buffer().is_empty().then(|| streams.send(Packet::Nothing));
                }
            },
        }
    };
    let was_dropped = streams.has_hung_up();
    streams.hang_up();
    match end {
        Some(end) if end.reason == "killed" || end.reason == "supervisor_killed" => {
            job.fate().map_or(end, ended)
        }
        None if !was_dropped => ended(job.loss()),
        end => {
            job.finish();
            end.unwrap_or_else(removed)
        }
    }
}

fn fate_behind(job: &mut Job, report: &serde_json::Value) -> Option<Fate> {
    let report: Report = serde_json::from_value(report.clone()).ok()?;
    // All clients wait meanwhile.
    let patience = Duration::from_secs(2);
    super::may_be_slurms_doing(&report).then(|| job.fate_so_far(patience)).flatten()
}
