//! The sender's notes of where each journey started, so that its ID alone finds it again.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use dago_agent::Id;
use dago_agent::trail::Extent;
use dago_common::disk;
use dago_common::units::Time;
use dago_host::journey::Caller;
use dago_host::journey::protocol::{self, Phase, Status};
use dago_host::{Home, Host};
use dago_transport::{Client, Destination};
use serde::{Deserialize, Serialize};

use super::origin::{End, Origin};

/// A note that its host knows nothing of is kept this long, since its upload may still be going on.
const UNCONFIRMED: Duration = Duration::from_secs(3600);
/// How many hosts a listing asks at once.
const AT_ONCE: usize = 8;

#[derive(Serialize, Deserialize)]
struct Note {
    origin: Destination,
    /// The `-F` file that it was sent with.
    ssh_config: Option<PathBuf>,
    name: String,
    sent: Time,
    /// Each different result that has been shown, for `dago verify`.
    shown: Vec<Extent>,
}

pub struct Notebook {
    pub home: Home,
    pub client: Client,
    /// Whether `client` has a configuration from the command line, which goes before a note's.
    pub has_own_config: bool,
}

impl Notebook {
    fn path(&self, id: &Id) -> PathBuf {
        self.home.sent().join(format!("{id}.json"))
    }

    pub fn add(&self, id: &Id, origin: &Destination, name: &str) -> Result<()> {
        let (origin, ssh_config) = (origin.clone(), self.client.config.clone());
        let note = Note {
            origin,
            ssh_config,
            name: name.to_owned(),
            sent: Time::now(),
            shown: Vec::new(),
        };
        let folder = self.home.sent();
        disk::make_private_folder(&folder)
            .with_context(|| format!("can't make {}; pass --home", folder.display()))?;
        disk::store(&self.path(id), &note)
    }

    /// Notes the result that is about to be shown, and opens what is sealed in it.
    pub fn receive(&self, id: &Id, end: End) -> Result<End> {
        if let Some(mut note) =
            disk::load::<Note>(&self.path(id))?.filter(|_| !end.status.is_command)
        {
            let result = Extent::of_result(end.result()?)?;
            if !note.shown.contains(&result) {
                note.shown.push(result);
                disk::store(&self.path(id), &note)?;
            }
        }
        end.unsealed(&self.home)
    }

    pub fn shown(&self, id: &Id) -> Result<Vec<Extent>> {
        Ok(disk::load(&self.path(id))?.map_or(Vec::new(), |note: Note| note.shown))
    }

    pub fn forget(&self, id: &Id) {
        let _ = std::fs::remove_file(self.path(id));
    }

    fn notes(&self, prefix: &str) -> Result<Vec<(Id, Note)>> {
        let (prefix, mut notes) = (prefix.trim().to_ascii_lowercase(), Vec::new());
        for name in disk::names(&self.home.sent())?.iter().filter(|name| name.starts_with(&prefix))
        {
            if let Some(id) = name.strip_suffix(".json").and_then(|id| id.parse().ok()) {
                notes.extend(disk::load(&self.path(&id))?.map(|note| (id, note)));
            }
        }
        Ok(notes)
    }

    fn client_for(&self, ssh_config: &Option<PathBuf>) -> Client {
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
    fn own_site(&self) -> Result<Option<Host>> {
        self.home.spool().exists().then(|| Host::open(self.home.clone())).transpose()
    }

    /// Where to ask about the journey whose ID starts with `prefix`, and as much of its ID as is known.
    pub fn find(&self, prefix: &str, host: Option<&Destination>) -> Result<(Origin, String)> {
        if let Some(host) = host {
            return Ok((Origin::There(self.client.clone(), host.clone()), prefix.to_owned()));
        }
        // A child is asked for where its family started.
        let child = prefix.parse().ok().filter(Id::is_child);
        match &self.notes(child.as_ref().map_or(prefix, Id::family))?[..] {
            [(id, note)] if !prefix.trim().is_empty() => {
                return Ok((
                    Origin::There(self.client_for(&note.ssh_config), note.origin.clone()),
                    child.as_ref().unwrap_or(id).to_string(),
                ));
            }
            [] | [_] => {}
            many => bail!("{} journeys start with {prefix:?}; give more of the ID", many.len()),
        }
        match self.own_site()? {
            Some(host)
                if child.is_some() || !host.matching(&Caller::Account, prefix)?.is_empty() =>
            {
                Ok((Origin::Here(host.into(), Caller::Account), prefix.to_owned()))
            }
            _ => bail!(
                "no journey {prefix} was sent from here; if it was sent another way, add --host HOST"
            ),
        }
    }

    /// The journeys in our own spool and at every host that we have sent to, newest first.
    pub fn list(&self, prefix: &str, all: bool) -> Result<(Vec<Status>, usize)> {
        let mut by_host: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (id, note) in self.notes(prefix)? {
            by_host
                .entry((note.origin.clone(), note.ssh_config.clone()))
                .or_default()
                .push((id, note));
        }
        let by_host: Vec<_> = by_host.into_iter().collect();
        let mut listings =
            super::fanout::in_parallel(&by_host, AT_ONCE, |((host, config), notes)| {
                let mut client = self.client_for(config);
                client.may_ask &= by_host.len() == 1;
                self.reconcile(Origin::There(client, host.clone()).list(prefix, all), notes)
            });
        if let Some(host) = self.own_site()? {
            listings.push(Origin::Here(host.into(), Caller::Account).list(prefix, all)?);
        }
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

    /// Shows the notes of a host that can't be asked, and drops those that a host has forgotten.
    fn reconcile(
        &self,
        listing: Result<(Vec<Status>, usize)>,
        notes: &[(Id, Note)],
    ) -> (Vec<Status>, usize) {
        let (journeys, more) = match listing {
            Ok(listing) => listing,
            Err(why) => {
                let unreachable = |(id, note): &(Id, Note)| {
                    let (host, why) = (note.origin.to_string(), format!("{why:#}"));
                    Status::bare(
                        Some(id.clone()),
                        note.name.clone(),
                        Phase::Unreachable,
                        &host,
                        note.sent,
                        why,
                    )
                };
                return (notes.iter().map(unreachable).collect(), 0);
            }
        };
        let listed: std::collections::BTreeSet<_> =
            journeys.iter().filter_map(|one| one.id.as_ref()).collect();
        for (id, note) in notes {
            if more == 0
                && !self.has_own_config
                && !listed.contains(id)
                && note.sent.age() > UNCONFIRMED
            {
                self.forget(id);
            }
        }
        (journeys, more)
    }
}
