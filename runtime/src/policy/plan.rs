//! What one visit may do: what is granted, narrowed by what the agent asks for.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use wildmatch::WildMatch;

use super::{Host, Service, choices, mechanisms, shares};
use crate::agent::{Address, Release, Settings};
use crate::enforce::Rules;
use crate::jail::{self, net::MAX_PORTS};
use crate::units::{Cores, Size, Span};

const DEFAULT_MEMORY: Size = Size::mebibytes(512);
pub(super) const DEFAULT_CPU_TIME: Span = Span::seconds(600);
pub(super) const DEFAULT_WALL_TIME: Span = Span::seconds(3600);
pub(super) const DEFAULT_HOPS: u32 = 1000;
const DEFAULT_STORAGE: Size = Size::mebibytes(256);
const DEFAULT_STORED_OUTPUT: Size = Size::mebibytes(64);
/// The trail of the longest journey has to fit in one frame.
const MOST_HOPS: u32 = 5000;
const MOST_CHILDREN: u32 = 10_000;

/// Whether a visit's output is kept in the spool, or passes straight to the caller.
#[derive(Clone, Copy, PartialEq)]
pub enum Storage {
    Spool,
    None,
}

#[derive(Debug, Clone)]
pub struct Plan {
    pub jail: jail::Spec,
    pub cpu_time: Span,
    pub wall_time: Span,
    pub max_output: Option<Size>,
    pub max_hops: u32,
    pub max_children: u32,
    pub services: BTreeMap<String, Service>,
    pub env: BTreeMap<String, String>,
    pub rules: Arc<Rules>,
    /// The names of the jail's attachable shares.
    pub attachable: Vec<String>,
    /// Whether nothing leaves the host before the steward has released it.
    pub is_reviewed: bool,
    mechanisms: Vec<String>,
    images: Vec<String>,
    /// Lists of patterns: the grant, then any request. Each list must have a match.
    go: Vec<Vec<String>>,
    mail: Vec<Vec<String>>,
}

impl Plan {
    /// The most that an archive may unpack to under `granted`, before its requests are known.
    pub fn storage_limit(granted: &Settings) -> Size {
        granted.storage.unwrap_or(DEFAULT_STORAGE)
    }

    pub fn memory_limit(granted: &Settings) -> Size {
        granted.memory.unwrap_or(DEFAULT_MEMORY)
    }

    /// Refuses `requests` that go beyond `granted`.
    pub fn decide(
        host: &Host,
        granted: &Settings,
        requests: &Settings,
        output: Storage,
    ) -> Result<Self> {
        let (seccomp, filters) = choices::seccomp(granted, requests)?;
        ensure!(granted.keep_groups || !requests.keep_groups, "keep_groups is not granted here");
        ensure!(
            requests.attach.is_empty()
                && requests.mechanisms.is_empty()
                && requests.release.is_none(),
            "`attach`, `mechanisms` and `release` are keys of tiers; an agent can't ask for them"
        );
        let is_reviewed = granted.release == Some(Release::Review);
        ensure!(
            !is_reviewed || output == Storage::Spool,
            "the tier has release = \"review\", and a local run can't be held; use `dago send`, or \
             another --tier"
        );
        let rules = host.config.rules(granted)?;
        let shares = shares::resolve(&host.home, &granted.shares, &requests.shares)?;
        let attachable = mechanisms::attachable(&host.home, granted, &shares)?;
        let jail = jail::Spec {
            hostname: host.config.name.clone(),
            memory: limit("memory", granted.memory, requests.memory, DEFAULT_MEMORY)?,
            cpu: limit("cpu", granted.cpu, requests.cpu, Cores(1.0))?,
            pids: limit("pids", granted.pids, requests.pids, 256)?,
            storage: limit("storage", granted.storage, requests.storage, DEFAULT_STORAGE)?,
            open_files: limit("open_files", granted.open_files, requests.open_files, 1024)?,
            ports: ports(granted, requests)?,
            shares,
            attachable: attachable.values().cloned().collect(),
            keep_groups: granted.keep_groups,
            image: choices::image(&host.home, granted, requests)?,
            seccomp,
            filters,
            watched: rules.terms().iter().filter_map(mechanisms::call).collect(),
        };
        let stored = (output == Storage::Spool).then_some(DEFAULT_STORED_OUTPUT);
        let patterns = |granted: &Vec<String>, asked: &Vec<String>| {
            std::iter::once(granted)
                .chain(Some(asked).filter(|asked| !asked.is_empty()))
                .cloned()
                .collect()
        };
        let plan = Self {
            jail,
            cpu_time: limit("cpu_time", granted.cpu_time, requests.cpu_time, DEFAULT_CPU_TIME)?,
            wall_time: limit(
                "wall_time",
                granted.wall_time,
                requests.wall_time,
                DEFAULT_WALL_TIME,
            )?,
            max_output: match granted.max_output.or(stored) {
                Some(most) => Some(limit("max_output", None, requests.max_output, most)?),
                None => requests.max_output,
            },
            max_hops: limit("max_hops", granted.max_hops, requests.max_hops, DEFAULT_HOPS)?,
            max_children: limit("max_children", granted.max_children, requests.max_children, 16)?,
            services: services(host, granted, requests)?,
            env: requests.env.iter().chain(&granted.env).cloned().collect(),
            rules: rules.into(),
            attachable: attachable.into_keys().collect(),
            is_reviewed,
            mechanisms: granted.mechanisms.clone(),
            images: granted.images.clone(),
            go: patterns(&granted.go, &requests.go),
            mail: patterns(&granted.mail, &requests.mail),
        };
        plan.check().map(|()| plan)
    }

    fn check(&self) -> Result<()> {
        let jail = &self.jail;
        at_least("memory", jail.memory, Size::mebibytes(4))?;
        at_least("storage", jail.storage, Size(64 << 10))?;
        at_least("pids", jail.pids, 1)?;
        at_least("open_files", jail.open_files, 16)?;
        ensure!(jail.pids < 1 << 22, "pids = {} is more than Linux has", jail.pids);
        ensure!(self.max_hops <= MOST_HOPS, "max_hops may be {MOST_HOPS} at most");
        ensure!(self.max_children <= MOST_CHILDREN, "max_children may be {MOST_CHILDREN} at most");
        ensure!(self.services.len() <= 100, "a tier may have 100 services at most");
        ensure!(jail.ports.len() <= MAX_PORTS, "a jail may have {MAX_PORTS} ports at most");
        ensure!(
            jail.ports.is_empty() || !jail.shares.iter().any(|share| share.place() == "/etc"),
            "a share at /etc would hide the names of allowed ports; share it as /etc:/host/etc"
        );
        Ok(())
    }

    /// The limits and grants in force, as a tier would state them.
    pub fn as_settings(&self) -> Settings {
        let jail = &self.jail;
        Settings {
            memory: Some(jail.memory),
            cpu: Some(jail.cpu),
            cpu_time: Some(self.cpu_time),
            wall_time: Some(self.wall_time),
            pids: Some(jail.pids),
            storage: Some(jail.storage),
            max_output: self.max_output,
            open_files: Some(jail.open_files),
            max_hops: Some(self.max_hops),
            max_children: Some(self.max_children),
            services: self.services.keys().cloned().collect(),
            env: Vec::new(),
            ports: jail.ports.clone(),
            go: self.go.last().cloned().unwrap_or_default(),
            mail: self.mail.last().cloned().unwrap_or_default(),
            shares: jail.shares.clone(),
            keep_groups: jail.keep_groups,
            image: Some(jail.image_name()),
            attach: self.attachable.iter().cloned().zip(jail.attachable.clone()).collect(),
            mechanisms: self.mechanisms.clone(),
            release: self.is_reviewed.then_some(Release::Review),
            images: self.images.clone(),
            seccomp: Some(jail.seccomp.clone()),
        }
    }

    pub fn may_leave(&self) -> bool {
        !self.go[0].is_empty() && !self.is_reviewed
    }

    pub fn may_mail(&self) -> bool {
        !self.mail[0].is_empty() && !self.is_reviewed
    }

    /// For whatever would take something of the agent's past the steward.
    pub fn check_unreviewed(&self) -> Result<()> {
        let host = &self.jail.hostname;
        ensure!(!self.is_reviewed, "nothing leaves {host} before review (`release` in its tier)");
        Ok(())
    }

    pub fn check_go(&self, host: &str) -> Result<()> {
        self.check_unreviewed()?;
        ensure!(
            all_match(&self.go, host),
            "{} does not allow going to {host}; that takes --allow-go, or `go` in its tier",
            self.jail.hostname
        );
        Ok(())
    }

    /// For the mail about a failure, which may be that no plan could be made.
    pub fn allows_mail(granted: &Settings, address: &Address) -> bool {
        granted.release != Some(Release::Review)
            && all_match(std::slice::from_ref(&granted.mail), address.as_str())
    }

    pub fn check_mail(&self, address: &Address) -> Result<()> {
        self.check_unreviewed()?;
        ensure!(
            all_match(&self.mail, address.as_str()),
            "{} does not allow mail to {address}; that takes --allow-mail, or `mail` in its tier",
            self.jail.hostname
        );
        Ok(())
    }
}

fn limit<T: PartialOrd + Display>(
    key: &str,
    granted: Option<T>,
    asked: Option<T>,
    default: T,
) -> Result<T> {
    let granted = granted.unwrap_or(default);
    match asked {
        Some(asked) if asked > granted => {
            bail!(
                "the agent asks for {key} = {asked}, and {granted} is granted; ask for less, or raise `{key}`"
            )
        }
        asked => Ok(asked.unwrap_or(granted)),
    }
}

fn at_least<T: PartialOrd + Display>(key: &str, value: T, least: T) -> Result<()> {
    ensure!(value >= least, "{key} = {value} is too little for a jail; the least is {least}");
    Ok(())
}

/// Those asked for, or all that are granted if none is.
fn ports(granted: &Settings, requests: &Settings) -> Result<Vec<jail::net::Port>> {
    if let Some(port) = requests.ports.iter().find(|port| !granted.ports.contains(port)) {
        bail!(
            "the agent asks for port {port}, which is not granted; that takes --allow-port, or `ports` in the tier"
        );
    }
    let mut ports =
        if requests.ports.is_empty() { &granted.ports } else { &requests.ports }.clone();
    ports.sort();
    ports.dedup();
    Ok(ports)
}

/// Those asked for, or all that are granted if none is.
fn services(
    host: &Host,
    granted: &Settings,
    requests: &Settings,
) -> Result<BTreeMap<String, Service>> {
    if let Some(name) = requests.services.iter().find(|name| !granted.services.contains(name)) {
        bail!(
            "the agent asks for the command {name}, which is not granted; that takes --allow-service, or `services` in the tier"
        );
    }
    let names = if requests.services.is_empty() { &granted.services } else { &requests.services };
    names.iter().map(|name| Ok((name.clone(), host.config.service(name)?.clone()))).collect()
}

/// A wildcard never stands for the `@` or `:` of a user or a port: a pattern must spell those.
pub(super) fn all_match(lists: &[Vec<String>], text: &str) -> bool {
    let marks = |text: &str| text.matches(['@', ':']).collect::<String>();
    let matches = |pattern: &String| {
        let pattern = pattern.trim();
        (pattern == "*" && !text.contains(':') || marks(pattern) == marks(text))
            && WildMatch::new_case_insensitive(pattern).matches(text)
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
    }
}
