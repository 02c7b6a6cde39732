//! A person's home and ssh, and finding the journeys that were sent with them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use dago_agent::Id;
use dago_agent::trail::Extent;
use dago_common::disk::Damaged;
use dago_common::parallel;
use dago_common::units::Time;
use dago_host::journey::Caller;
use dago_host::journey::protocol::{self, Phase, Status};
use dago_host::{Home, Host};
use dago_transport::{Client, Destination};

use crate::sent::{Sent, SentFolder};
use crate::verify::{self, TrailCheck};
use crate::{Finished, Journeys, Observer};

/// A record that its host knows nothing of is kept this long, since its upload may still be going on.
const UNCONFIRMED: Duration = Duration::from_secs(3600);
/// How many hosts a listing asks at once.
const AT_ONCE: usize = 8;

pub struct Sender {
    pub home: Home,
    pub client: Client,
    /// Whether `client` was given a configuration, which goes before a record's.
    has_own_config: bool,
}

impl Sender {
    /// `ssh_config` takes the place of the home's.
    pub fn new(home: Home, ssh_config: Option<PathBuf>) -> Result<Self> {
        let (mut client, has_own_config) = (home.client().for_person(), ssh_config.is_some());
        client.config = ssh_config.map(std::path::absolute).transpose()?.or(client.config);
        Ok(Self { home, client, has_own_config })
    }

    pub(crate) fn sent(&self) -> SentFolder {
        SentFolder(self.home.sent())
    }

    pub fn at(&self, host: &Destination) -> Journeys {
        Journeys::Remote(self.client.clone(), host.clone())
    }

    /// Follows a journey to its end, checks its trail, records the result that is about to be shown, and opens what
    /// is sealed in it.
    pub fn wait(
        &self,
        journeys: &Journeys,
        id: &Id,
        observer: &mut dyn Observer,
        with_files: bool,
    ) -> Result<Finished> {
        let mut finished = journeys.follow(id, observer, with_files)?;
        let record = self.sent().load(id).inspect_err(|why| observer.warn(&format!("{why:#}")));
        let record = record.unwrap_or_default();
        if let Journeys::Remote(..) = journeys {
            // The host's word for the ID would let it answer with another journey's trail.
            finished.status.id = Some(id.clone());
            let origin = record.as_ref().map(|record| &record.origin);
            finished.trail = Some(verify::check_trail(self, journeys, origin, &finished, observer));
        }
        if let Some(TrailCheck::Altered(why)) = &finished.trail {
            let why = format!(
                "the trail was altered {why}. Trust nothing of it; `dago verify {id}` says more"
            );
            let first = finished.report.message.take().filter(|_| finished.report.exit_status != 0);
            finished.report = finished
                .report
                .failed(first.map_or(why.clone(), |first| format!("{first}. Also, {why}")));
        }
        if let Some(mut record) = record.filter(|_| !finished.status.is_command) {
            let result = Extent::of_result(finished.result()?)?;
            if !record.shown.contains(&result) {
                record.shown.push(result);
                self.sent().store(id, &record)?;
            }
        }
        finished.unsealed(&self.home, observer)
    }

    /// Removes a finished journey from every host, and its record from here.
    pub fn remove(&self, journeys: &Journeys, id: &str) -> Result<()> {
        journeys.remove(id)?;
        id.parse().iter().for_each(|id| self.sent().forget(id));
        Ok(())
    }

    /// Forgets the one journey whose ID starts with `prefix`, if its record here is damaged.
    pub fn forget_damaged(&self, prefix: &str) -> Result<Option<Id>> {
        Ok(match &self.sent().starting_with(prefix)?[..] {
            [(id, Err(why))] if why.is::<Damaged>() && !prefix.trim().is_empty() => {
                self.sent().forget(id);
                Some(id.clone())
            }
            _ => None,
        })
    }

    pub(crate) fn client_for(&self, ssh_config: &Option<PathBuf>) -> Client {
        let mut client = self.client.clone();
        if !self.has_own_config {
            client.config.clone_from(ssh_config);
        }
        client
    }

    pub fn info(&self, host: &Destination) -> Result<serde_json::Value> {
        protocol::ask_info(&self.client, host)
    }

    /// This account's own spool, if it has one.
    fn own_host(&self) -> Result<Option<Host>> {
        self.home.spool().exists().then(|| Host::open(self.home.clone())).transpose()
    }

    /// Where to ask about the journey whose ID starts with `prefix`, and as much of its ID as is known.
    pub fn find(&self, prefix: &str, host: Option<&Destination>) -> Result<(Journeys, String)> {
        if let Some(host) = host {
            return Ok((self.at(host), prefix.to_owned()));
        }
        // A child is asked for where its family started.
        let child = prefix.parse().ok().filter(Id::is_child);
        match &self.sent().starting_with(child.as_ref().map_or(prefix, Id::family))?[..] {
            [(id, record)] if !prefix.trim().is_empty() => {
                let record = record.as_ref().map_err(|why| anyhow!("{why:#}"))?;
                return Ok((
                    Journeys::Remote(self.client_for(&record.ssh_config), record.origin.clone()),
                    child.as_ref().unwrap_or(id).to_string(),
                ));
            }
            [] | [_] => {}
            many => bail!("{} journeys start with {prefix:?}; give more of the ID", many.len()),
        }
        match self.own_host()? {
            Some(host) if child.is_some() || host.knows(&Caller::Account, prefix)? => {
                Ok((Journeys::own(host), prefix.to_owned()))
            }
            _ => bail!(
                "no journey {prefix} was sent from here; if it was sent another way, add --host HOST"
            ),
        }
    }

    /// The journeys in our own spool and at every host that we have sent to, newest first.
    pub fn list(&self, prefix: &str, all: bool) -> Result<(Vec<Status>, usize)> {
        let mut by_host: BTreeMap<_, Vec<_>> = BTreeMap::new();
        let mut unreadable = Vec::new();
        for (id, record) in self.sent().starting_with(prefix)? {
            let Ok(record) = record.inspect_err(|why| {
                let (id, why) = (Some(id.clone()), format!("{why:#}"));
                unreadable.push(Status::bare(
                    id,
                    "-".into(),
                    Phase::Unreachable,
                    "-",
                    Time::now(),
                    why,
                ))
            }) else {
                continue;
            };
            by_host
                .entry((record.origin.clone(), record.ssh_config.clone()))
                .or_default()
                .push((id, record));
        }
        let by_host: Vec<_> = by_host.into_iter().collect();
        let mut listings = parallel::map(&by_host, AT_ONCE, |((host, config), records)| {
            let mut client = self.client_for(config);
            client.may_ask &= by_host.len() == 1;
            self.reconcile(Journeys::Remote(client, host.clone()).list(prefix, all), records)
        });
        if let Some(host) = self.own_host()? {
            listings.push(Journeys::own(host).list(prefix, all)?);
        }
        listings.push((unreadable, 0));
        let more = listings.iter().map(|(_, more)| more).sum();
        let mut journeys: Vec<Status> =
            listings.into_iter().flat_map(|(journeys, _)| journeys).collect();
        // A tour shows at each of its hosts. The answer that got furthest is kept.
        journeys.sort_by_key(|one| {
            (
                std::cmp::Reverse((one.sent, one.id.clone(), one.hop)),
                one.state == Phase::Unreachable,
            )
        });
        journeys.dedup_by(|one, other| one.id.is_some() && one.id == other.id);
        Ok((journeys, more))
    }

    /// Shows the records of a host that can't be asked, and drops those that a host has forgotten.
    fn reconcile(
        &self,
        listing: Result<(Vec<Status>, usize)>,
        records: &[(Id, Sent)],
    ) -> (Vec<Status>, usize) {
        let (journeys, more) = match listing {
            Ok(listing) => listing,
            Err(why) => {
                let unreachable = |(id, record): &(Id, Sent)| {
                    let (host, why) = (record.origin.to_string(), format!("{why:#}"));
                    Status::bare(
                        Some(id.clone()),
                        record.name.clone(),
                        Phase::Unreachable,
                        &host,
                        record.sent,
                        why,
                    )
                };
                return (records.iter().map(unreachable).collect(), 0);
            }
        };
        let listed: std::collections::BTreeSet<_> =
            journeys.iter().filter_map(|one| one.id.as_ref()).collect();
        for (id, record) in records {
            if more == 0
                && !self.has_own_config
                && !listed.contains(id)
                && record.sent.age() > UNCONFIRMED
            {
                self.sent().forget(id);
            }
        }
        (journeys, more)
    }
}
