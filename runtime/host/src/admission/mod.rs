//! The one admission, for agents that come over SSH and for local runs: whose it is, which terms it
//! gets, and the plan for its jail. `dago_rules` decides; this looks at the disk for it.

mod image;
mod private;
mod reach;
mod shares;

use std::fs::File;
use std::io::Seek;

use anyhow::{Result, ensure};
use dago_agent::signed::{Signed, Signer};
use dago_agent::{Envelope, Key, Metadata, Requests};
use dago_archive::Contents;
use dago_common::grants::Profile;
use dago_common::units::{Size, Span};
use dago_image::Image;
use dago_jail::{Observation, OpenShare, Spec};
use dago_rules::mechanisms::names;
use dago_rules::{Storage, Terms, Tier, Trust};
use dago_supervisor::Plan;

use crate::Host;
use crate::services::keys::HostKey;

/// Who hands an agent in.
#[derive(Clone, Copy)]
pub enum Submitter<'a> {
    /// The holder of a key, over SSH. `host.toml` picks the tier.
    Key(Key),
    /// The account itself, which picks the tier and puts its flags on top.
    Account { tier: &'a str, flags: &'a Requests },
}

/// What one visit gets.
pub struct Admission {
    pub trust: Trust,
    pub terms: Terms,
    pub plan: Plan,
    /// The names of the jail's attachable shares.
    pub attachable: Vec<String>,
    /// It stays in the store as long as this is kept.
    pub image: Option<Image>,
    /// The envelope's, or the image's own. Empty for an agent and a sandbox.
    pub command: Vec<String>,
    /// Each secret's variable, with what the jail gets in place of its value.
    pub stand_ins: Vec<(String, String)>,
}

/// An agent whose archive has been checked.
pub struct Received {
    pub admission: Admission,
    pub metadata: Metadata,
    /// As in [`TrailEntry`](dago_agent::TrailEntry).
    pub came_whole: bool,
}

impl Submitter<'_> {
    /// `envelope` has been checked.
    pub fn tier(self, host: &Host, envelope: &Envelope) -> Result<(Trust, Tier)> {
        match self {
            Self::Key(key) => {
                let trust = trust(host, envelope, key)?;
                let tier = host.config.tier(&trust.tier)?.clone();
                Ok((trust, tier))
            }
            Self::Account { tier, flags } => {
                envelope.signer().iter().try_for_each(|&key| host.config.check_not_revoked(key))?;
                let mut granted = host.config.tier(tier)?.with(flags);
                granted.attach.extend(host.attachable.clone());
                Ok((Trust::local(tier, envelope), granted))
            }
        }
    }

    /// Decided before an archive is read, once it has been, and again when a queued visit starts,
    /// since `host.toml` may have changed.
    pub fn admit(self, host: &Host, envelope: &Envelope, metadata: &Metadata) -> Result<Admission> {
        let (trust, tier) = self.tier(host, envelope)?;
        let requests = metadata.manifest.requests.overlaid(&envelope.requests);
        let output = if matches!(self, Self::Key(_)) { Storage::Spool } else { Storage::None };
        let doubt = demotion(host, envelope, &trust);
        let mut admission = self
            .decide(host, (trust, &tier), requests, output)
            .and_then(|admission| admission.with_command(envelope))
            .map_err(|error| doubt.into_iter().fold(error, anyhow::Error::context))?;
        if envelope.command.is_empty() {
            admission.plan.jail.storage.0 = admission.terms.storage.0.saturating_add(2 * OWN_ROOM);
        }
        let (hop, most) = (envelope.hop, admission.terms.max_hops);
        ensure!(hop <= most, "this would be hop {hop}, and max_hops is {most} here");
        Ok(admission)
    }

    /// As [`Self::admit`]. Returns how many sandboxes the submitter may have too, if that is limited.
    pub fn admit_sandbox(
        self,
        host: &Host,
        envelope: &Envelope,
    ) -> Result<(Admission, Option<u32>)> {
        let (trust, mut tier) = self.tier(host, envelope)?;
        let (most, output) = match self {
            Self::Key(_) => (Some(tier.sandboxes(&trust.tier, host.name())?), Storage::Streamed),
            Self::Account { .. } => (None, Storage::None),
        };
        // Where nobody has set them, `--idle` is what ends it.
        tier.wall_time.get_or_insert(SANDBOX_TIME);
        tier.cpu_time.get_or_insert(SANDBOX_TIME);
        let mut admission = self.decide(host, (trust, &tier), envelope.requests.clone(), output)?;
        // Files count as memory. With all of it taken, no command could start to remove them.
        let terms = &mut admission.terms;
        terms.storage.0 =
            terms.storage.0.min(terms.memory.0 - (terms.memory.0 / 4).min(SANDBOX_RESERVE));
        admission.plan.jail.storage = terms.storage;
        admission.plan.jail.is_sandbox = true;
        Ok((admission, most))
    }

    fn decide(
        self,
        host: &Host,
        (trust, tier): (Trust, &Tier),
        mut asked: Requests,
        output: Storage,
    ) -> Result<Admission> {
        let is_callers_wish = matches!(self, Self::Account { flags, .. } if flags.observe);
        let snapshot = match self {
            Self::Key(key) => image::snapshot_of(host, key, &mut asked)?,
            Self::Account { flags, .. } => {
                // A grant alone does not give these.
                let Requests { disk, root, workdir, observe, image, .. } = flags.clone();
                let image = image.filter(|_| observe);
                asked = Requests { disk, root, workdir, observe, image, ..Requests::default() }
                    .overlaid(&asked);
                None
            }
        };
        let terms = Terms::decide(&host.config, tier, &asked, output)?;
        let stored = host.home.images().stored_name(&terms.image);
        if stored != terms.image && tier.image.as_ref() != Some(&terms.image) {
            // A grant of `*:latest` is none of every image that has no tag.
            let asked = Requests { image: Some(stored), ..asked };
            Terms::decide(&host.config, tier, &asked, output)?;
        }
        let mut admission = Admission::prepare(host, trust, terms, snapshot)?;
        if admission.terms.observe {
            let hidden = private::all_for_observing(host)?;
            admission.plan.jail.observation =
                Some(Observation { hidden, has_accounts_rights: is_callers_wish });
        }
        Ok(admission)
    }

    /// Checks an `archive` that has passed the scanner, and admits its agent. A packed agent has its
    /// signed header inside: `envelope` takes that over, and with it another ID.
    pub fn receive(
        self,
        host: &Host,
        envelope: &mut Envelope,
        mut archive: &File,
        contents: &Contents,
    ) -> Result<Received> {
        let is_agent = envelope.command.is_empty();
        if is_agent
            && envelope.hop == 0
            && envelope.header.is_none()
            && let Some(header) = Signed::detach(archive)?
        {
            envelope.adopt(header);
            if let (Self::Account { .. }, Some(signer)) = (self, envelope.signer()) {
                envelope.owner = signer.to_string();
            }
            envelope.check_form().and_then(|()| envelope.check_signatures())?;
        }
        let came_whole = envelope.check_archive(archive)?;
        let metadata =
            if envelope.command.is_empty() { Metadata::of(archive)? } else { Metadata::default() };
        let admission = self.admit(host, envelope, &metadata)?;
        if let Self::Key(_) = self {
            host.config.check_signed(envelope, &admission.trust)?;
        }
        check_room(&admission.terms, contents, envelope.command.is_empty())?;
        archive.rewind()?;
        Ok(Received { admission, metadata, came_whole })
    }
}

/// An agent's jail has this much beyond its `storage` for the language bindings and the granted
/// commands, and as much again for a shell's copy of `agent.data`.
const OWN_ROOM: u64 = 64 << 10;

/// A sandbox's `wall_time` and `cpu_time`, unless its tier or its maker says otherwise.
pub(crate) const SANDBOX_TIME: Span = Span(std::time::Duration::from_secs(24 * 3600));
/// The most memory that is kept from a sandbox's files.
const SANDBOX_RESERVE: u64 = 32 << 20;

/// What is accepted has to fit when it is unpacked.
fn check_room(terms: &Terms, contents: &Contents, is_agent: bool) -> Result<()> {
    let (Terms { storage, memory, .. }, files) = (terms, Size(contents.storage));
    if let Some(disk) = terms.disk {
        ensure!(
            files <= disk,
            "the files don't fit in the {disk} of disk asked for; bring less, or raise `disk`"
        );
        return Ok(());
    }
    let copy = if is_agent { contents.data.saturating_sub(OWN_ROOM) } else { 0 };
    ensure!(
        files.0.saturating_add(copy) <= storage.0,
        "the files don't fit in the {storage} of storage asked for{}; bring less, or raise `storage`, or ask for `disk`",
        if copy > 0 { ", where agent.data counts twice" } else { "" }
    );
    ensure!(
        files < *memory,
        "the files take {} and count as memory, whose limit is {memory}; bring less, or raise `memory`",
        files.rounded()
    );
    Ok(())
}

impl Admission {
    /// What an agent that asks for nothing would get in `tier`, and that its jail can be planned.
    pub fn of_tier(host: &Host, tier: &Tier) -> Result<Self> {
        let terms = Terms::decide(&host.config, tier, &Requests::default(), Storage::Spool)?;
        Self::prepare(host, Trust::default(), terms, None)
    }

    /// Opens what the terms name.
    fn prepare(
        host: &Host,
        trust: Trust,
        mut terms: Terms,
        snapshot: Option<Image>,
    ) -> Result<Self> {
        let shown = shares::open_all(host, &terms.shares)?;
        ensure!(
            terms.ports.is_empty() || !shown.iter().any(|one| one.share.place() == "/etc"),
            "a share at /etc would hide the names of allowed ports; share it as /etc:/host/etc"
        );
        let (attachable, hidden) =
            shares::open_attachable(host, &terms.tier, &shown)?.into_iter().unzip();
        let image = image::open(host, &mut terms, snapshot)?;
        let (layers, home_layers) = image::layers(image.as_ref(), &terms)?;
        let (reach, stand_ins) = reach::of(host, &terms)?;
        let jail = Spec {
            hostname: terms.host.clone(),
            memory: terms.memory,
            cpu: terms.cpu,
            pids: terms.pids,
            storage: terms.storage,
            open_files: terms.open_files,
            stack: terms.stack,
            reach,
            shares: shown,
            attachable: hidden,
            keep_groups: terms.tier.keep_groups,
            layers,
            home_layers,
            is_root: terms.root,
            disk: terms.disk,
            scratch: host.scratch(),
            seccomp: terms.seccomp.last().cloned().unwrap_or(Profile::Default),
            filters: terms.seccomp.iter().map(dago_jail::filter_of).collect::<Result<_>>()?,
            watched: terms.watched_calls(),
            is_sandbox: false,
            observation: None,
        };
        let (cpu_time, wall_time, max_output) = (terms.cpu_time, terms.wall_time, terms.max_output);
        let plan = Plan {
            jail,
            cpu_time,
            wall_time,
            max_output,
            judges_output: terms.rules.watches(names::OUTPUT),
            judges_connections: terms.rules.watches(names::CONNECT),
            judges_files: terms.rules.watches(names::FILES),
        };
        Ok(Self { trust, terms, plan, attachable, image, command: Vec::new(), stand_ins })
    }

    /// The limits and grants in force, as a tier would state them.
    pub fn as_tier(&self) -> Tier {
        let shares = |all: &[OpenShare]| Vec::from_iter(all.iter().map(|one| one.share.clone()));
        let attach =
            self.attachable.iter().cloned().zip(shares(&self.plan.jail.attachable)).collect();
        Tier { shares: shares(&self.plan.jail.shares), attach, ..self.terms.as_tier() }
    }
}

pub fn trust(host: &Host, envelope: &Envelope, sender: Key) -> Result<Trust> {
    host.config.trust(envelope, sender, HostKey::of(&host.home)?.key())
}

/// Why the agent does not have its signer's tier, if that would be another.
pub(crate) fn demotion(host: &Host, envelope: &Envelope, trust: &Trust) -> Option<String> {
    let (doubt, tier) = (trust.doubt.as_ref()?, &trust.tier);
    (host.config.tier_of_signer(envelope) != tier)
        .then(|| format!("the agent has the tier {tier} and not its signer's, since {doubt}"))
}
