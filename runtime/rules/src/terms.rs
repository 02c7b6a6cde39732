//! What one visit may do: what is granted, narrowed by what the agent asks for.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use dago_agent::{Address, Requests, Variables};
use dago_common::destination::Destination;
use dago_common::grants::{ImageName, Network, Port, Profile, Secret, Share};
use dago_common::paths::in_home;
use dago_common::units::{Cores, Size, Span};
use dago_jail::{MAX_ATTACHABLE, MAX_PORTS};
use wildmatch::WildMatch;

use crate::mechanisms::Rules;
use crate::{Config, Grantor, Service, Tier};

const DEFAULT_STORED_OUTPUT: Size = Size::mebibytes(64);
/// The trail of the longest journey has to fit in one frame.
const MOST_HOPS: u32 = 5000;
const MOST_CHILDREN: u32 = 10_000;

/// Whether a visit's output is kept in the spool, or passes straight to the caller.
#[derive(Clone, Copy, PartialEq)]
pub enum Storage {
    Spool,
    None,
    /// A host's sandbox, whose output goes straight to its client.
    Streamed,
}

/// All that has been decided for one visit. No path in it has been looked at yet.
#[derive(Debug, Clone)]
pub struct Terms {
    pub host: String,
    pub grantor: Grantor,
    pub memory: Size,
    pub cpu: Cores,
    pub cpu_time: Span,
    pub wall_time: Span,
    pub pids: u32,
    pub storage: Size,
    pub max_output: Option<Size>,
    pub open_files: u32,
    pub stack: Option<Size>,
    pub max_hops: u32,
    pub max_children: u32,
    pub env: Variables,
    /// With the servers of its secrets.
    pub ports: Vec<Port>,
    pub networks: Vec<Network>,
    pub secrets: Vec<Secret>,
    pub services: BTreeMap<String, Service>,
    pub shares: Vec<Share>,
    pub image: ImageName,
    /// Like `root`, it is only for those who ask.
    pub disk: Option<Size>,
    pub root: bool,
    pub observe: bool,
    pub workdir: Option<String>,
    /// A call must pass them all. The last is the one that messages name.
    pub seccomp: Vec<Profile>,
    pub rules: Arc<Rules>,
    /// For what no request can narrow.
    pub tier: Tier,
    /// Lists of patterns: the grant, then any request. Each list must have a match.
    go: Vec<Vec<String>>,
    mail: Vec<Vec<String>>,
}

impl Terms {
    /// Refuses what is `asked` beyond `tier`.
    pub fn decide(config: &Config, tier: &Tier, asked: &Requests, output: Storage) -> Result<Self> {
        let grantor = &match output {
            Storage::Spool | Storage::Streamed => Grantor::Host(config.name.clone()),
            Storage::None => Grantor::Caller,
        };
        ensure!(
            tier.keep_groups || !asked.keep_groups,
            "keep_groups is not granted here; that takes {}",
            grantor.remedy("--keep-groups", "`keep_groups`")
        );
        ensure!(
            !tier.is_reviewed() || output == Storage::Spool,
            "the tier has release = \"review\", and a local run can't be held; use `dago send`, or \
             another --tier"
        );
        ensure!(
            tier.root || !asked.root,
            "root is not granted here; that takes {}",
            grantor.remedy("--root", "`root = true`")
        );
        ensure!(
            tier.disk.is_some() || asked.disk.is_none(),
            "disk is not granted here; that takes {}",
            grantor.remedy("--disk SIZE", "`disk`")
        );
        asked.observe.then(|| check_observing(tier, asked, grantor)).transpose()?;
        let patterns = |granted: &Vec<String>, asked: &Vec<String>| {
            [granted]
                .into_iter()
                .chain(Some(asked).filter(|asked| !asked.is_empty()))
                .cloned()
                .collect()
        };
        let remedy = &grantor.remedy("--allow-port", "`ports`");
        let (granted, covers) = (tier.all_ports(), Port::covers);
        let mut ports = narrowed_by(covers, &granted, &asked.ports, "port", remedy)?;
        let remedy = &grantor.remedy("--secret", "`secrets`");
        let mut secrets = narrowed(&tier.stored_secrets()?, &asked.secrets, "the secret", remedy)?;
        // Asking for fewer ports gives up the secrets of the others, unless those are asked for too.
        secrets.retain(|secret| {
            !asked.secrets.is_empty() || ports.iter().any(|port| port.covers(&secret.server))
        });
        ports.extend(secrets.iter().map(|secret| secret.server.clone()));
        let (remedy, holds) =
            (&grantor.remedy("--allow-network", "`networks`"), |one: &Network, other: &Network| {
                one.0.contains(&other.0)
            });
        let networks = narrowed_by(holds, &tier.networks, &asked.networks, "the network", remedy)?;
        ports.sort();
        ports.dedup();
        let remedy = &grantor.remedy("--allow-service", "`services`");
        let services = narrowed(&tier.services, &asked.services, "the command", remedy)?;
        let services =
            services.into_iter().map(|name| Ok((name.clone(), config.service(&name)?.clone())));
        let stored = (output == Storage::Spool).then_some(DEFAULT_STORED_OUTPUT);
        let terms = Self {
            host: config.name.clone(),
            grantor: grantor.clone(),
            memory: limit("memory", tier.memory(), asked.memory)?,
            cpu: limit("cpu", tier.cpu.unwrap_or(Cores(1.0)), asked.cpu)?,
            cpu_time: limit("cpu_time", tier.cpu_time(), asked.cpu_time)?,
            wall_time: limit("wall_time", tier.wall_time(), asked.wall_time)?,
            pids: limit("pids", tier.pids.unwrap_or(256), asked.pids)?,
            storage: limit("storage", tier.storage(), asked.storage)?,
            max_output: optional_limit("max_output", tier.max_output.or(stored), asked.max_output)?,
            stack: optional_limit("stack", tier.stack, asked.stack)?,
            open_files: limit("open_files", tier.open_files.unwrap_or(1024), asked.open_files)?,
            max_hops: limit("max_hops", tier.max_hops(), asked.max_hops)?,
            max_children: limit(
                "max_children",
                tier.max_children.unwrap_or(16),
                asked.max_children,
            )?,
            env: asked.env.overlaid(&tier.env),
            ports,
            networks,
            secrets,
            services: services.collect::<Result<_>>()?,
            shares: shares(&tier.shares, &asked.shares, grantor)?,
            image: image(tier, asked, grantor)?,
            disk: asked.disk.map_or(Ok(None), |_| optional_limit("disk", tier.disk, asked.disk))?,
            root: asked.root,
            observe: asked.observe,
            workdir: asked.workdir.clone(),
            seccomp: seccomp(tier, asked, grantor)?,
            rules: config.rules(tier)?.into(),
            tier: tier.clone(),
            go: patterns(&tier.go, &asked.go),
            mail: patterns(&tier.mail, &asked.mail),
        };
        terms.check().map(|()| terms)
    }

    fn check(&self) -> Result<()> {
        at_least("memory", self.memory, Size::mebibytes(4))?;
        at_least("storage", self.storage, Size(64 << 10))?;
        self.disk.iter().try_for_each(|&disk| at_least("disk", disk, Size::mebibytes(1)))?;
        at_least("pids", self.pids, 1)?;
        at_least("open_files", self.open_files, 16)?;
        self.stack.iter().try_for_each(|&stack| at_least("stack", stack, Size(256 << 10)))?;
        ensure!(self.pids < 1 << 22, "pids = {} is more than Linux has", self.pids);
        ensure!(self.max_hops <= MOST_HOPS, "max_hops may be {MOST_HOPS} at most");
        ensure!(self.max_children <= MOST_CHILDREN, "max_children may be {MOST_CHILDREN} at most");
        ensure!(self.services.len() <= 100, "a tier may have 100 services at most");
        ensure!(self.networks.len() <= MAX_PORTS, "a jail may have {MAX_PORTS} networks at most");
        ensure!(
            !self.seccomp.contains(&Profile::Strict) || !self.ports.iter().any(Port::is_pattern),
            "a pattern takes DNS, and the seccomp profile strict allows no UDP; name each host, or use \
             the profile default"
        );
        ensure!(self.ports.len() <= MAX_PORTS, "a jail may have {MAX_PORTS} ports at most");
        ensure!(
            self.tier.attach.len() <= MAX_ATTACHABLE,
            "`attach` may have {MAX_ATTACHABLE} shares at most"
        );
        Ok(())
    }

    /// The limits and grants in force, as a tier would state them, but for the variables.
    pub fn as_tier(&self) -> Tier {
        Tier {
            memory: Some(self.memory),
            cpu: Some(self.cpu),
            cpu_time: Some(self.cpu_time),
            wall_time: Some(self.wall_time),
            pids: Some(self.pids),
            storage: Some(self.storage),
            max_output: self.max_output,
            open_files: Some(self.open_files),
            stack: self.stack,
            max_hops: Some(self.max_hops),
            max_children: Some(self.max_children),
            services: self.services.keys().cloned().collect(),
            env: Variables::default(),
            ports: self.ports.clone(),
            networks: self.networks.clone(),
            go: self.go.last().filter(|_| self.may_leave()).cloned().unwrap_or_default(),
            mail: self.mail.last().filter(|_| self.may_mail()).cloned().unwrap_or_default(),
            sandboxes: self.tier.sandboxes.filter(|_| !self.is_reviewed()),
            shares: self.shares.clone(),
            image: Some(self.image.clone()),
            seccomp: self.seccomp.last().cloned(),
            release: self.tier.release.filter(|_| self.is_reviewed()),
            ..self.tier.clone()
        }
    }

    /// Whether only a pattern allows it. Naming one of its hosts in a request must not lift what holds
    /// for the pattern.
    pub fn is_guarded(&self, port: &Port) -> bool {
        port.is_pattern() || !self.tier.all_ports().contains(port)
    }

    /// What the home may hold.
    pub fn room(&self) -> Size {
        self.disk.unwrap_or(self.storage)
    }

    /// Whether nothing leaves the host before the steward has released it.
    pub fn is_reviewed(&self) -> bool {
        self.tier.is_reviewed()
    }

    pub fn may_leave(&self) -> bool {
        !self.go[0].is_empty() && !self.is_reviewed()
    }

    pub fn may_mail(&self) -> bool {
        !self.mail[0].is_empty() && !self.is_reviewed()
    }

    /// For whatever would take something of the agent's past the steward.
    pub fn check_unreviewed(&self) -> Result<()> {
        let host = &self.host;
        ensure!(!self.is_reviewed(), "nothing leaves {host} before review (`release` in its tier)");
        Ok(())
    }

    pub fn check_go(&self, host: &str) -> Result<()> {
        self.check_unreviewed()?;
        ensure!(
            all_match(&self.go, host),
            "{} does not allow going to {host}; that takes {}",
            self.host,
            self.grantor.remedy("--allow-go", "`go`")
        );
        Ok(())
    }

    pub fn check_mail(&self, address: &Address) -> Result<()> {
        self.check_unreviewed()?;
        ensure!(
            all_match(&self.mail, address.as_str()),
            "{} does not allow mail to {address}; that takes {}",
            self.host,
            self.grantor.remedy("--allow-mail", "`mail`")
        );
        Ok(())
    }
}

fn check_observing(tier: &Tier, asked: &Requests, grantor: &Grantor) -> Result<()> {
    ensure!(
        tier.observe,
        "observe is not granted here; that takes {}",
        grantor.remedy("--observe", "`observe = true`")
    );
    let has_image = asked.image.as_ref().is_some_and(|image| *image != ImageName::host());
    for (clashes, flag) in
        [(has_image, "--image"), (asked.root, "--root"), (asked.disk.is_some(), "--disk")]
    {
        ensure!(!clashes, "--observe shows the machine's own files, read-only; leave out {flag}");
    }
    ensure!(
        tier.attach.is_empty(),
        "--observe would show the shares of `attach` before they are attached; grant the two in separate tiers"
    );
    Ok(())
}

fn limit<T: PartialOrd + Display>(key: &str, granted: T, asked: Option<T>) -> Result<T> {
    match asked {
        Some(asked) if asked > granted => {
            bail!(
                "the agent asks for {key} = {asked}, and {granted} is granted; ask for less, or raise `{key}`"
            )
        }
        asked => Ok(asked.unwrap_or(granted)),
    }
}

/// Where nothing is granted, there is no limit to narrow.
fn optional_limit(key: &str, granted: Option<Size>, asked: Option<Size>) -> Result<Option<Size>> {
    granted.map_or(Ok(asked), |granted| limit(key, granted, asked).map(Some))
}

fn at_least<T: PartialOrd + Display>(key: &str, value: T, least: T) -> Result<()> {
    ensure!(value >= least, "{key} = {value} is too little for a jail; the least is {least}");
    Ok(())
}

/// Those asked for, or all that are granted if none is.
fn narrowed<T: Clone + PartialEq + Display>(
    granted: &[T],
    asked: &[T],
    kind: &str,
    remedy: &str,
) -> Result<Vec<T>> {
    narrowed_by(T::eq, granted, asked, kind, remedy)
}

fn narrowed_by<T: Clone + Display>(
    covers: impl Fn(&T, &T) -> bool,
    granted: &[T],
    asked: &[T],
    kind: &str,
    remedy: &str,
) -> Result<Vec<T>> {
    if let Some(one) = asked.iter().find(|one| !granted.iter().any(|grant| covers(grant, one))) {
        bail!("the agent asks for {kind} {one}, which is not granted; that takes {remedy}");
    }
    Ok(if asked.is_empty() { granted } else { asked }.to_vec())
}

/// The same for shares, each at the place that was asked for.
fn shares(granted: &[Share], asked: &[Share], grantor: &Grantor) -> Result<Vec<Share>> {
    let mut chosen = if asked.is_empty() { granted.to_vec() } else { Vec::new() };
    for request in asked {
        // An agent may name a share by where the host keeps it, or by where it appears.
        let names = |share: &&Share| {
            [&share.source, share.place()].map(in_home).contains(&in_home(&request.source))
        };
        match granted.iter().find(names) {
            Some(share) => {
                chosen.push(Share { place: Some(request.place().into()), ..share.clone() })
            }
            None => ensure!(
                request.optional,
                "the agent asks for the share {request}, which is not granted; that takes {}",
                grantor.remedy("--share", "`shares`")
            ),
        }
    }
    Ok(chosen)
}

/// The store is not looked at, so a refusal does not tell what it holds.
fn image(tier: &Tier, asked: &Requests, grantor: &Grantor) -> Result<ImageName> {
    if asked.observe {
        return Ok(ImageName::host());
    }
    let usual = tier.image.clone().unwrap_or_else(ImageName::host);
    let name = asked.image.as_ref().unwrap_or(&usual);
    let listed = |pattern: &String| WildMatch::new(pattern).matches(name.as_str());
    ensure!(
        *name == usual || tier.images.iter().any(listed),
        "the agent asks for the image \"{name}\", which is not granted; that takes {}",
        grantor.remedy("--image", "`images`")
    );
    Ok(name.clone())
}

/// A request can only narrow what is granted, and never names a file.
fn seccomp(tier: &Tier, asked: &Requests, grantor: &Grantor) -> Result<Vec<Profile>> {
    Ok(match (tier.seccomp.clone().unwrap_or(Profile::Default), asked.seccomp.clone()) {
        (granted, None) => vec![granted],
        (_, Some(Profile::File(_))) => bail!(
            "an agent may ask for the seccomp profile default or strict, but not for a file; that takes {}",
            grantor.remedy("--seccomp", "`seccomp`")
        ),
        (Profile::Strict, Some(Profile::Default)) => bail!(
            "the agent asks for seccomp = default, and strict is granted; ask for strict, or change \
             `seccomp`"
        ),
        // Nobody can say which is stricter, so both hold. Ours lets another be loaded after it.
        (granted @ Profile::File(_), Some(shipped)) => vec![shipped, granted],
        (_, Some(shipped)) => vec![shipped],
    })
}

/// A wildcard never stands for the `@` or `:` of a user or a port: a pattern must spell those. The
/// colons of an IPv6 address are within its brackets, and don't count.
pub(super) fn all_match(lists: &[Vec<String>], text: &str) -> bool {
    let marks = |text: &str| -> String {
        text.split(['[', ']']).step_by(2).flat_map(|outside| outside.matches(['@', ':'])).collect()
    };
    let matches = |pattern: &String| {
        let address = pattern.parse::<Destination>().ok().filter(|to| to.host().contains(':'));
        let pattern = address.map_or(pattern.trim().to_owned(), |to| to.to_string());
        (pattern == "*" && !marks(text).contains(':') || marks(&pattern) == marks(text))
            && WildMatch::new_case_insensitive(&pattern).matches(text)
    };
    lists.iter().all(|patterns| patterns.iter().any(matches))
}

#[cfg(test)]
mod tests {
    use super::all_match;

    #[test]
    fn a_pattern_must_spell_a_user_or_a_port() {
        let allows = |pattern: &str, text| all_match(&[vec![pattern.to_owned()]], text);
        assert!(allows("*.lab", "DB.Lab") && allows("agent@*.lab", "agent@db.lab"));
        assert!(allows("*.lab:*", "db.lab:22") && allows("*", "ada@example.org"));
        assert!(!allows("*.lab", "db.lab.example.org") && !allows("*.lab", "root@db.lab"));
        assert!(
            !allows("db*", "db:23") && !allows("db*", "db@example.org") && !allows("*", "db:23")
        );
        assert!(
            allows("*", "[::1]")
                && allows("0::1", "[::1]")
                && allows("[fd00::*]:*", "[fd00::2]:22")
        );
        assert!(
            !allows("*", "[::1]:22")
                && !allows("[fd00::*", "[fd00::2]:22")
                && !allows("*:22", "[::22]")
        );
        assert!(allows("ada@corp@*", "ada@corp@db") && !allows("ada@*", "ada@corp@db"));
    }
}
