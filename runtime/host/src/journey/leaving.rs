//! `go`: from the agent's request until its departure is on disk.

use std::collections::BTreeSet;
use std::fs::File;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use dago_agent::inventory::{self, Inventory};
use dago_agent::{Limit, Metadata};
use dago_archive::stored;
use dago_common::disk;
use dago_common::units::{Span, Time};
use dago_rules::mechanisms::{Event, names};
use dago_transport::{Client, Destination, FaultKind, Link};

use super::arrival::NoRoom;
use super::handover::{self, Backoff, Outgoing, Output};
use super::protocol::{self, Rest};
use super::requests::Session;
use super::settlement::{Standing, Step};
use super::trail::{self, VisitEnd};
use crate::spool::{Journey, Part, State};
use crate::visit::Selection;

impl Session<'_, '_> {
    /// Whether the agent, or a child of it, may leave for `host`.
    pub fn check_departure(
        &self,
        host: &str,
        wait: Option<&str>,
    ) -> Result<(Destination, Option<Span>)> {
        let (to, wait): (Destination, _) =
            (host.parse()?, wait.map(str::parse::<Span>).transpose()?);
        self.terms.check_go(&to.to_string())?;
        let longest = self.host.config.spool.max_wait;
        ensure!(
            wait.is_none_or(|wait| wait <= longest),
            "an agent may wait {longest} at most (max_wait)"
        );
        if self.record.envelope.hop >= self.terms.max_hops {
            self.visit.meet(Limit::MaxHops);
            anyhow::bail!("the journey has made its {} hops (max_hops)", self.terms.max_hops);
        }
        Ok((to, wait))
    }

    /// Takes out of a signed agent's `archive` what the next host would refuse, and lists the rest.
    fn leave_code_behind(&mut self, archive: &File) -> Result<Inventory> {
        let files = Inventory::of(archive)?;
        let Some(baseline) = self.record.envelope.baseline() else { return Ok(files) };
        baseline.check_numbers(archive)?;
        let new = BTreeSet::from_iter(baseline.check_later(&files)?);
        if new.is_empty() {
            return Ok(files);
        }
        if let Some(path) = new.iter().find(|path| !path.contains("__pycache__")) {
            self.visit.note(&format!(
                "left behind {path:.200} and any like it: a signed agent takes along new files that \
                 could be code only if `state` in agent.toml lists them"
            ));
        }
        stored::rewrite(archive, |path| !new.contains(&inventory::name(path)), &[])?;
        Inventory::of(archive)
    }

    /// Any failure here is a clear no: nothing is recorded, and the agent goes on.
    pub fn go(&mut self, host: &str, wait: Option<&str>) -> Result<Option<Link>> {
        let (to, wait) = self.check_departure(host, wait)?;
        // The next host starts its side while we freeze and pack. A mechanism must allow that first.
        let mut early = if self.terms.rules.watches(names::GO) { None } else { self.join(&to) };
        let _reader = dago_common::confined::prepare();
        let until = wait.map(|wait| Time(Time::now().0 + wait.0));
        let journey = self.with_room(until, |session| {
            session.visit.pause().and_then(|()| (session.folder)(session.record))
        })?;
        // Only now: no event can come between the verdict and the packing.
        self.visit.permit(&Event::new(names::GO, [to.to_string().to_lowercase()]))?;
        self.with_room(until, |session| {
            // Half an archive would hold the room that everything else here waits for.
            let (hop, early) = (session.record.envelope.hop, early.take());
            let early = early.or_else(|| session.join(&to));
            session.leave(&journey, &to, early, until).inspect_err(|_| {
                let _ = journey.discard(hop, &[Part::Departure]);
            })
        })
    }

    fn client(&self) -> Client {
        match self.record.sender {
            Some(_) => self.host.home.client(),
            None => self.host.home.client().in_our_environment(),
        }
    }

    fn join(&mut self, to: &Destination) -> Option<(Link, Instant)> {
        let link = self.client().join(to, protocol::COMMAND, &mut || self.visit.watch());
        Some((link.ok()?, Instant::now()))
    }

    /// Tries `attempt` again while this host has no room, if the agent would wait `until` some time.
    pub fn with_room<T>(
        &mut self,
        until: Option<Time>,
        mut attempt: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let mut pauses = Backoff::up_to(Duration::from_secs(5));
        loop {
            match attempt(self) {
                Err(error)
                    if (disk::is_disk_full(&error) || error.is::<NoRoom>())
                        && until.is_some_and(|until| Time::now() < until) =>
                {
                    pauses.wait(&mut || self.visit.watch())?
                }
                outcome => return outcome,
            }
        }
    }

    fn leave(
        &mut self,
        journey: &Journey,
        to: &Destination,
        early: Option<(Link, Instant)>,
        until: Option<Time>,
    ) -> Result<Option<Link>> {
        let (hop, client) = (self.record.envelope.hop, self.client());
        let (archive, output) = (
            journey.open_to_write(hop, Part::Departure)?,
            journey.open_to_write(hop, Part::Output)?,
        );
        let metadata =
            self.visit.pack(Selection::All, &archive).and_then(|_| Metadata::of(&archive));
        let files = metadata.and_then(|_| self.leave_code_behind(&archive));
        let files = &files.context("the home can't travel")?;

        let mut leaving = self.record.clone();
        leaving.keep_login();
        super::conclusion::note_permissions(self.visit, &mut leaving);
        let end = VisitEnd {
            report: self.visit.report(),
            to: Some(to.to_string()),
            archive: &archive,
            files,
            birth: None,
        };
        trail::sign_entry(self.host, &mut leaving, end)?;
        let (signed, mut first) = (leaving.clone(), leaving.handed.get(&to.to_string()).copied());
        let checksum = self.record.checksums.get(&Part::Output);
        // A host does not wait for ever for the first word.
        let early = early.filter(|(_, joined)| joined.elapsed() < Duration::from_secs(60));
        let mut early = early.map(|(link, _)| link);
        let mut sync = || journey.commit_parts(&mut leaving, &[Part::Departure, Part::Output]);
        let mut synced = None;
        let offered = loop {
            let outgoing = Outgoing {
                envelope: &journey.since(&signed, first.unwrap_or(0))?.onward(),
                archive: &archive,
                output: Some(Output { file: &output, checksum }),
                rest: first.map(|first| Rest { id: signed.envelope.id(), first }),
                committed: None,
            };
            let offered = handover::briefly(&client, &mut || self.visit.watch(), |watch| {
                let link =
                    early.take().map_or_else(|| client.join(to, protocol::COMMAND, watch), Ok)?;
                let meanwhile = || _ = synced.get_or_insert_with(&mut sync);
                handover::offer_on(link, &outgoing, watch, meanwhile)
            });
            // The host may no longer have what it was handed.
            let is_refused = offered.as_ref().is_err_and(|fault| fault.kind == FaultKind::Refused);
            if first.take().is_none() || !is_refused {
                break offered;
            }
        };
        self.visit.watch()?;
        synced.unwrap_or_else(sync)?;
        let standing = Standing::Running { may_wait: until.is_some() };
        let mut link = match (standing.step(&to.to_string(), offered), until) {
            (Step::Depart { link, host_id }, _) => {
                super::departure::begin(&mut leaving, &link, host_id);
                Some(link)
            }
            (Step::Wait(why), Some(until)) => {
                leaving.state = State::Parked { to: to.to_string(), until, why };
                None
            }
            (Step::Keep(why), _) => anyhow::bail!(why),
            _ => anyhow::bail!(protocol::out_of_turn(to)),
        };
        if let Err(error) = journey.save(&leaving) {
            let found = journey.load(hop);
            if found.is_ok_and(|found| found.is_none_or(|found| found.state == State::Running)) {
                return Err(error);
            }
            // It is in place, so recovery acts on it. Only its folder did not sync.
            link.take_if(|_| journey.sync().is_err());
        }
        *self.record = leaving;
        Ok(link)
    }
}
