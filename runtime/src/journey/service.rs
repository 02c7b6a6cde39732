//! An agent's call of a granted command. One that charges, or is a transaction, takes effect once:
//! its reply is kept, and a visit that runs again gets that.

use anyhow::{Context, Result, ensure};

use super::desk::{Desk, leading};
use super::stay::Stay;
use crate::agent::Envelope;
use crate::enforce::Event;
use crate::policy::{Home, Service};
use crate::services::credits::Ledger;
use crate::services::granted::{self, Call, Reply};
use crate::sha256;
use crate::spool::{Journey, Record};
use crate::visit::Visit;

const MAX_ARGUMENTS: usize = 10_000;
/// What the kept replies of one visit may take.
const MAX_KEPT: u64 = 64 << 20;

pub(super) fn call(
    desk: &mut Desk,
    stay: &Stay,
    visit: &mut Visit,
    request: &[u8],
) -> Result<Vec<u8>> {
    let ([name, count], rest) = leading(request)?;
    let (tier, ledger) = (&stay.standing.tier, Ledger::of(&stay.host.home));
    let service = stay.plan.services.get(name);
    let service = service
        .with_context(|| format!("the tier {tier} is not granted the command {name:.64}"))?;
    let count = count.parse().ok().filter(|&count| count <= MAX_ARGUMENTS);
    let count: usize =
        count.with_context(|| format!("a command takes {MAX_ARGUMENTS} arguments at most"))?;
    let mut arguments: Vec<&[u8]> = rest.splitn(count + 1, |&byte| byte == 0).collect();
    let input = if arguments.len() > count { arguments.remove(count) } else { &[] };
    ensure!(
        desk.kept < MAX_KEPT,
        "this visit's transactions have used up their 64MiB of the spool"
    );

    let words = arguments.iter().map(|word| String::from_utf8_lossy(word));
    if let Some(other) = visit.permit_command(&Event::new(name, words))? {
        return Ok(encode(&other));
    }

    // The same call has the same name in every attempt, whatever else the agent does meanwhile.
    let (envelope, what) = (&stay.record.envelope, sha256::of(request));
    let earlier = desk.calls.get(&what).copied().unwrap_or(0);
    let id = &(stem(envelope) + &sha256::of(format!("{what} {earlier}"))[..16]);
    let close =
        |has_failed| stay.standing.owner.map_or(Ok(()), |key| ledger.close(key, id, has_failed));
    let kept = stay.journey.as_ref().map(|journey| journey.reply(envelope.hop, id)).transpose()?;
    let answer = match kept.flatten() {
        Some(answer) => answer,
        None => {
            let mut environment =
                granted::identity(stay.host, stay.standing, envelope, stay.record.attempts);
            environment.push(("DAGO_CALL", id.to_owned()));
            let call = Call { arguments: &arguments, input, environment };
            let reply = run(stay, visit, service, call, id);
            let answer = encode(&reply);
            if reply.status != 0 {
                return close(true).map(|()| answer);
            }
            let has_charged =
                stay.standing.owner.map(|key| ledger.has_charged(key, id)).transpose()?;
            if !service.transaction && has_charged != Some(true) {
                return Ok(answer);
            }
            let keep = |journey: &Journey| journey.keep_reply(envelope.hop, id, &answer);
            if stay.journey.as_ref().is_some_and(|journey| keep(journey).is_err()) {
                // The charge stays open, and that keeps a repeat from paying twice.
                desk.calls.insert(what, earlier + 1);
                desk.unkept.push(id.clone());
                return Ok(answer);
            }
            answer
        }
    };
    desk.calls.insert(what, earlier + 1);
    desk.kept += (answer.len() as u64).next_multiple_of(4096);
    let _ = close(false);
    Ok(answer)
}

/// What the names of a visit's calls start with.
fn stem(envelope: &Envelope) -> String {
    sha256::of(format!("{} {}", envelope.id(), envelope.hop))[..16].to_owned()
}

/// Lets the charges stand whose replies the agent has had, though they could not be kept.
pub(super) fn settle(desk: &Desk, stay: &Stay) {
    for (key, call) in
        stay.standing.owner.iter().flat_map(|key| desk.unkept.iter().map(move |call| (key, call)))
    {
        let _ = Ledger::of(&stay.host.home).close(*key, call, false);
    }
}

/// Gives back what a visit that is over paid for calls that a crash cut short for good.
pub(super) fn refund_unanswered(home: &Home, record: &Record) -> Result<()> {
    let mut payers = record.envelope.signer().into_iter().chain(record.sender);
    payers.try_for_each(|key| Ledger::of(home).close(key, &stem(&record.envelope), true))
}

/// Whatever goes wrong is the command's failure, so that a transaction answers `false`.
fn run(stay: &Stay, visit: &mut Visit, service: &Service, call: Call, id: &str) -> Reply {
    let asks_syntax = service.transaction && call.arguments == [b"-syntax"];
    let attempt = || {
        if service.cost > 0 && !asks_syntax {
            let payer = stay.standing.owner.with_context(|| stay.unverified("pay"))?;
            Ledger::of(&stay.host.home).charge(payer, id, service.cost)?;
        }
        granted::run(&stay.host.home, service, call, &mut |files| visit.attend(files))
    };
    let failure = |why: anyhow::Error| Reply {
        status: 125,
        stderr: format!("dago: {why:#}\n").into(),
        ..Reply::default()
    };
    let reply = attempt().unwrap_or_else(failure);
    match reply.stdout.trim_ascii() {
        words if service.transaction && (reply.status != 0 || matches!(words, b"" | b"false")) => {
            Reply { status: reply.status.max(1), stdout: b"false\n".into(), ..reply }
        }
        _ => reply,
    }
}

fn encode(Reply { status, stdout, stderr }: &Reply) -> Vec<u8> {
    let stderr: Vec<u8> = stderr.iter().copied().filter(|&byte| byte != 0).collect();
    [status.to_string().as_bytes(), &stderr, stdout].join(&0)
}
