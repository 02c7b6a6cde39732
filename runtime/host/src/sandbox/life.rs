//! The process of one sandbox, from its admission to its end. Its standard input is the connection of
//! whoever has asked for it.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use dago_agent::{Envelope, Key, Metadata, Requests};
use dago_common::units::Time;
use dago_rules::{DEFAULT_TIER, Terms};
use dago_supervisor::Entrance;
use dago_wire::sandbox::{self as protocol, Cause, Creation, Purpose, SANDBOX, Tell};
use serde_json::json;

use super::folder::{Folder, Record};
use super::{Owner, Refusal, place, refusal, relay};
use crate::admission::{Admission, Submitter};
use crate::audit::{Audit, Kind, Subject};
use crate::disclosure::ForOwner;
use crate::journey::{local, requests};
use crate::visit::{Check, Job, Standing, Visit, Work};
use crate::{Home, Host, spool};

/// The first argument of this process. Then come the home's two folders, and the owner's key, if any.
pub const FLAG: &str = "--internal-sandbox";
/// How well the time of a killed supervisor's end is known.
const SIGN_OF_LIFE: Duration = Duration::from_secs(10);

pub fn main(arguments: &[OsString]) -> Result<()> {
    let [config, state, key @ ..] = arguments else { bail!("{FLAG} is for DAGO's own use") };
    let key: Option<Key> = key.first().map(|key| key.to_string_lossy().parse()).transpose()?;
    let mut maker = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    let Some(Purpose::Create(creation)) = relay::read_opening(&maker)?.map(|one| one.purpose)
    else {
        bail!("{FLAG} is for DAGO's own use");
    };
    let home = Home { config: config.into(), state: state.into() };
    let lived = Host::load(home).and_then(|mut host| {
        host.secret_values
            .0
            .extend(creation.secret_values.clone().into_iter().filter(|_| key.is_none()));
        let lived = live(&host, key, creation, &maker);
        lived
            .inspect_err(|why| key.into_iter().for_each(|key| host.refused(key, None, why)))
            .map_err(|why| if key.is_some() { for_sender(&host, &why) } else { why })
    });
    lived.or_else(|why| Ok(maker.write_all(&protocol::encode(SANDBOX, &refusal(&why))?)?))
}

fn for_sender(host: &Host, error: &anyhow::Error) -> anyhow::Error {
    Refusal(super::cause_of(error), host.for_sender(error)).into()
}

fn live(host: &Host, key: Option<Key>, creation: Creation, maker: &UnixStream) -> Result<()> {
    if let Some(slurm) = &creation.slurm.clone() {
        ensure!(
            key.is_none(),
            "a host runs its sandboxes itself; --slurm takes a login with a shell"
        );
        return crate::slurm::keeper::live(host, creation, slurm, maker);
    }
    let Creation { name, requests, tier, .. } = &creation;
    let requests: Requests = serde_json::from_value(requests.clone().into())
        .context("the limits and grants are not valid")?;
    let asked_storage = requests.storage;
    let mut envelope = Envelope::new(&key.map_or(local::OWNER.into(), |key| key.to_string()), name);
    let submitter = match key {
        Some(_) if tier.is_some() => bail!("a host picks the tier by the key; leave out --tier"),
        Some(key) => {
            envelope.requests = requests;
            envelope.check_form()?;
            Submitter::Key(key)
        }
        None => {
            Submitter::Account { tier: tier.as_deref().unwrap_or(DEFAULT_TIER), flags: &requests }
        }
    };
    let (admission, most) = submitter.admit_sandbox(host, &envelope).map_err(|why| {
        if why.is::<ForOwner>() { why } else { Refusal(Cause::Denied, format!("{why:#}")).into() }
    })?;
    // It must keep no folder busy, now that relative paths have been followed.
    std::env::set_current_dir("/")?;
    let machine = host.machine_for(host.probe(true)?, &admission.plan.jail, key.is_none())?;
    let (tier, memory) = (admission.trust.tier.clone(), admission.terms.memory.0);
    let record = Record {
        key,
        cgroup: machine.cgroup.clone(),
        ..Record::of(&creation, envelope.id(), tier, memory)
    };
    let idle = Duration::from_millis(record.idle_ms);
    let folder = Folder::of(&host.home, key.map_or(Owner::Account, Owner::Key));
    let (claim, listener) = folder.claim(&record)?;

    let mut ticket = None;
    let serve = || {
        ticket = most.map(|most| place::take(host, &envelope, most)).transpose()?;
        if key.is_some() {
            let subject = Subject::of(&envelope, key, Some(&admission.trust));
            let detail = json!({"name": record.name, "sandbox": true});
            Audit::new(host, subject).require(Kind::Arrival, detail)?;
        }
        let Terms { storage, memory, .. } = &admission.terms;
        let cut = asked_storage.filter(|asked| asked > storage).map(|_| {
            format!("it has only {storage} of storage, since files count toward its {memory} of memory; raise --memory, or add --disk")
        });
        for text in host.warning_about(&machine).into_iter().chain(cut) {
            (&*maker).write_all(&protocol::encode(SANDBOX, &Tell::Note { text })?)?;
        }
        dago_sys::signals::catch_interrupts();
        let check = check(host, key, &envelope, &admission, claim.sign_of_life()?);
        let mut record = spool::Record::new(envelope, Metadata::default(), 0);
        record.sender = key;
        record.begin_attempt();
        let missing = machine
            .missing
            .iter()
            .map(|one| (one.protection.to_string(), one.protection.loss().into()))
            .collect();
        let work =
            Work::Sandbox(Entrance { listener, maker: maker.try_clone()?, idle, missing }, check);
        let job = Job { record: &record, work, kill_mark: None };
        let mut visit = Visit::start(host, &admission, &machine, job)?;
        requests::serve(&mut visit, &mut record, &mut |_| bail!("a sandbox does not travel"));
        anyhow::Ok(visit.finish_sandbox())
    };
    let served = serve();
    // Whoever hears of the end finds the place and the name free.
    let freed = ticket.map_or(Ok(()), |ticket| place::free(host, ticket));
    let released = claim.release(served.as_ref().ok().map(|(end, _)| end));
    drop(admission);
    let (end, clients) = served?;
    clients.into_iter().for_each(|clients| clients.dismiss(end.clone()));
    if let Err(error) = freed.and(released) {
        dago_common::text::say(format_args!("{} {}: {error:#}", Time::now(), record.id));
    }
    Ok(())
}

/// Reads `host.toml` again whenever it has changed.
fn check(
    host: &Host,
    key: Option<Key>,
    envelope: &Envelope,
    admission: &Admission,
    sign_of_life: impl Fn() + 'static,
) -> Check {
    let (home, envelope, tier) =
        (host.home.clone(), envelope.clone(), admission.trust.tier.clone());
    let (mut seen, mut standing, mut last_sign) = (None, Standing::Good, Instant::now());
    Box::new(move || {
        if last_sign.elapsed() >= SIGN_OF_LIFE {
            last_sign = Instant::now();
            sign_of_life();
        }
        let Some(key) = key else { return Standing::Good };
        let file = home.host_toml().metadata().ok();
        let version = file.map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec()));
        // An editor may leave the file absent or empty for a moment.
        if version.is_none_or(|(_, length, ..)| length == 0) {
            return Standing::Unknown("the host's host.toml is missing or empty".into());
        }
        if std::mem::replace(&mut seen, version) != version {
            standing = match Host::load(home.clone()) {
                Err(_) => Standing::Unknown("the host's host.toml has an error".into()),
                Ok(host) => still_granted(&host, key, &envelope, &tier)
                    .map_or_else(|why| Standing::Lost(format!("{why:#}")), |()| Standing::Good),
            };
        }
        standing.clone()
    })
}

fn still_granted(host: &Host, key: Key, envelope: &Envelope, admitted: &str) -> Result<()> {
    let (trust, tier) = Submitter::Key(key).tier(host, envelope)?;
    anyhow::ensure!(trust.tier == admitted, "its key has left the tier {admitted}");
    tier.sandboxes(admitted, host.name()).map(drop)
}
