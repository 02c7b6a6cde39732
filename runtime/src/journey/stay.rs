//! A visit's time in the jail: its requests, above all those to leave.

use std::collections::BTreeSet;
use std::fs::File;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::admission::{self, Parting};
use super::desk::Desk;
use super::handover::{self, Offered, Parcel, Settled};
use super::protocol;
use crate::agent::inventory::{self, Inventory};
use crate::agent::{Address, Limit, returned};
use crate::audit::Kind;
use crate::disk;
use crate::enforce::{Event, names};
use crate::policy::{Host, Plan, Standing};
use crate::spool::{Journey, Part, Record, State};
use crate::ssh::{Client, Destination, Link, Trouble};
use crate::units::{Span, Time};
use crate::visit::{Denied, Request, Selection, Visit};

pub(super) enum Exit {
    /// The journey ends here. The agent may have asked for its result to be mailed.
    Over { mail: Option<Address> },
    /// The record now says `Parked` or `Departing`. A link waits for the commit.
    Left(Option<Link>),
}

pub(super) struct Stay<'a> {
    pub host: &'a Host,
    pub plan: &'a Plan,
    pub standing: &'a Standing,
    pub record: &'a mut Record,
    /// Where a visit that may run again keeps what must not happen twice.
    pub journey: Option<Journey>,
    pub spent_on_children: u32,
    /// Gives the journey's folder. A local run has none until it first tries to leave.
    pub folder: &'a mut dyn FnMut(&mut Record) -> Result<Journey>,
}

impl Stay<'_> {
    pub fn conduct(mut self, visit: &mut Visit) -> Exit {
        let inherited = self.record.envelope.trail.last().map(|stop| stop.children_left);
        (self.record.children, self.record.children_left) =
            (Vec::new(), inherited.unwrap_or(self.plan.max_children));
        if let Some(why) = admission::demotion(self.host, &self.record.envelope, self.standing) {
            visit.note(&why);
        }
        let mut desk = Desk::default();
        let exit = self.serve(&mut desk, visit);
        super::service::settle(&desk, &self);
        exit
    }

    fn serve(&mut self, desk: &mut Desk, visit: &mut Visit) -> Exit {
        while let Some(request) = visit.run() {
            let granted = match request {
                Request::Call => {
                    let answer = visit.call().and_then(|call| desk.answer(self, visit, &call));
                    answer.as_ref().err().inspect(|why| record_refusal(visit, why));
                    visit.answer(answer);
                    continue;
                }
                Request::Go { host, wait } => {
                    record_request(visit, names::GO, &[&host]);
                    self.go(visit, &host, wait.as_deref()).map(Exit::Left)
                }
                Request::Mail { address } => {
                    record_request(visit, names::MAIL, &Vec::from_iter(address.as_deref()));
                    self.address(visit, address).map(|to| Exit::Over { mail: Some(to) })
                }
            };
            match granted {
                Ok(exit) => return exit,
                Err(why) => {
                    record_refusal(visit, &why);
                    visit.deny(&why);
                }
            }
        }
        Exit::Over { mail: None }
    }

    fn address(&self, visit: &mut Visit, given: Option<String>) -> Result<Address> {
        let given = given.map(|address| address.parse()).transpose()?;
        let to = given.or(self.record.papers.contact.clone());
        let to = to.context("the agent came with no agent.contact; give an address")?;
        self.plan.check_mail(&to)?;
        visit.permit(&Event::new(names::MAIL, [to.as_str().to_lowercase()])).map(|()| to)
    }

    /// Why the agent can't `act` in an owner's name.
    pub fn unverified(&self, act: &str) -> String {
        let why = self.standing.doubt.as_deref().unwrap_or("it is not signed");
        format!("the agent has no verified owner to {act} for, since {why}")
    }

    /// Whether the agent, or a child of it, may leave for `host`.
    pub fn check_departure(
        &self,
        visit: &mut Visit,
        host: &str,
        wait: Option<&str>,
    ) -> Result<(Destination, Option<Span>)> {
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
        Ok((to, wait))
    }

    /// Takes out of a signed agent's `archive` what the next host would refuse, and lists the rest.
    fn leave_code_behind(&self, visit: &mut Visit, archive: &File) -> Result<Inventory> {
        let files = Inventory::of(archive)?;
        let Some(baseline) = self.record.envelope.baseline() else { return Ok(files) };
        baseline.check_numbers(archive)?;
        let new = BTreeSet::from_iter(baseline.check_later(&files)?);
        if new.is_empty() {
            return Ok(files);
        }
        if let Some(path) = new.iter().find(|path| !path.contains("__pycache__")) {
            visit.note(&format!(
                "left behind {path:.200} and any like it: a signed agent takes along new files that \
                 could be code only if `state` in agent.toml lists them"
            ));
        }
        returned::rewrite(archive, |path| !new.contains(&inventory::name(path)), &[])?;
        Inventory::of(archive)
    }

    /// Any failure here is a clear no: nothing is recorded, and the agent goes on.
    fn go(&mut self, visit: &mut Visit, host: &str, wait: Option<&str>) -> Result<Option<Link>> {
        let (to, wait) = self.check_departure(visit, host, wait)?;
        let (journey, hop) = ((self.folder)(self.record)?, self.record.envelope.hop);
        visit.pause()?;
        // Only now: no event can come between the verdict and the packing.
        visit.permit(&Event::new(names::GO, [to.to_string().to_lowercase()]))?;
        // The next host starts its side while we pack.
        let client = Client::for_host(&self.host.home);
        let mut early = client.join(&to, protocol::COMMAND, &mut || visit.watch()).ok();
        let joined = Instant::now();
        let (archive, output) = (
            journey.open_to_write(hop, Part::Departure)?,
            journey.open_to_write(hop, Part::Output)?,
        );
        let papers = visit.pack(Selection::All, &archive).and_then(|contents| contents.papers());
        let files = papers.and_then(|_| self.leave_code_behind(visit, &archive));
        let files = &files.context("the home can't travel")?;

        let mut leaving = self.record.clone();
        super::conclusion::foresee(visit, &mut leaving);
        let parting = Parting {
            report: visit.report(),
            to: Some(to.to_string()),
            archive: &archive,
            files,
            birth: None,
        };
        admission::sign_stop(self.host, &mut leaving, parting)?;
        let envelope = leaving.envelope.onward();
        let parcel = Parcel {
            envelope: &envelope,
            archive: &archive,
            output: Some(&output),
            committed: None,
        };
        // A host does not wait for ever for the first word.
        early.take_if(|_| joined.elapsed() > Duration::from_secs(60));
        let (sync, mut synced) = (|| archive.sync_all().and_then(|()| output.sync_all()), None);
        let offered = handover::briefly(&mut || visit.watch(), |watch| {
            let link =
                early.take().map_or_else(|| client.join(&to, protocol::COMMAND, watch), Ok)?;
            handover::offer_on(link, &parcel, watch, || _ = synced.get_or_insert_with(sync))
        });
        visit.watch()?;
        let mut link = match (offered, wait) {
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
        synced.unwrap_or_else(sync)?;
        if let Err(error) = journey.save(&leaving) {
            if journey.load(hop)?.is_none_or(|found| found.state == State::Running) {
                return Err(error);
            }
            // It is in place, so recovery acts on it. Only its folder did not sync.
            link.take_if(|_| journey.sync().is_err());
        }
        *self.record = leaving;
        Ok(link)
    }
}

pub(super) fn record_request(visit: &mut Visit, name: &str, arguments: &[&str]) {
    let plan = visit.plan();
    let is_known = dago_wire::COMMANDS.contains(&name)
        || [names::MAIL, names::VAR_GET, names::VAR_SET].contains(&name)
        || plan.services.contains_key(name);
    let topic = match arguments {
        [share] if name == names::ATTACH && plan.attachable.iter().any(|one| one == share) => {
            &format!("{name}:{share}")
        }
        _ if is_known => name,
        _ => "",
    };
    let detail = || json!({"request": name, "arguments": arguments});
    visit.guard.audit.sample(Kind::Request, topic, detail);
}

/// A mechanism's denial is on record already.
fn record_refusal(visit: &mut Visit, why: &anyhow::Error) {
    if !why.is::<Denied>() {
        let detail = || json!({"what": "request", "why": format!("{why:#}")});
        visit.guard.audit.sample(Kind::Denial, "request", detail);
    }
}

/// What has been accepted is not given up for a full disk: `write` is tried until there is room.
pub(super) fn patiently<T>(mut write: impl FnMut() -> Result<T>) -> Result<T> {
    loop {
        match write() {
            Err(error) if disk::is_disk_full(&error) => {
                crate::wait::sleep(Duration::from_secs(1), &mut crate::wait::until_interrupted)?;
            }
            outcome => return outcome,
        }
    }
}
