//! What travels beside the archive and never enters a jail.

use std::fmt;
use std::fs::File;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};
use dago_common::random::random_hex;
use dago_common::sha256;
use dago_common::units::Time;
use serde::{Deserialize, Serialize};

use crate::inventory::{Baseline, Inventory};
use crate::signed::Signed;
use crate::trail::Extent;
use crate::{Header, Key, Requests, TrailEntry};

const DIGITS: usize = 20;
const FAMILY_DIGITS: usize = 8;

/// A journey's name: 20 hexadecimal digits. A child's has the first 8 of its forebear's after them.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Id(String);

dago_common::stored_as_text!(Id);

impl Id {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    fn derive(from: String) -> Self {
        Self(sha256::of(from)[..DIGITS].to_owned())
    }

    pub fn is_child(&self) -> bool {
        self.0.len() > DIGITS
    }

    /// What a journey and all its descendants have in common.
    pub fn family(&self) -> &str {
        if self.is_child() { &self.0[DIGITS..] } else { &self.0[..FAMILY_DIGITS] }
    }

    /// The same in every attempt at the visit, so no child is sent twice.
    pub fn child(&self, hop: u32, number: u32) -> Self {
        Self(Self::derive(format!("dago child\0{self}\0{hop}\0{number}")).0 + self.family())
    }
}

impl FromStr for Id {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_long_enough = [DIGITS, DIGITS + FAMILY_DIGITS].contains(&text.len());
        ensure!(
            is_long_enough && text.bytes().all(|byte| byte.is_ascii_hexdigit()),
            "{text:?} is not a journey's ID"
        );
        Ok(Self(text.to_ascii_lowercase()))
    }
}

impl fmt::Display for Id {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(out)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Envelope {
    /// Known to the sender and to the hosts on the way.
    pub(crate) secret: String,
    pub header: Option<Signed<Header>>,
    /// The fingerprint of the first sender's key.
    pub owner: String,
    /// When the origin accepted it.
    pub sent: Time,
    /// Moves so far: 0 on the first visit.
    pub hop: u32,
    /// What to call it if `agent.toml` has no name.
    pub name: String,
    /// What to run in place of `agent.code`, if anything.
    pub command: Vec<String>,
    /// The sender's options, which every host takes as requests.
    pub requests: Requests,
    pub trail: Vec<Signed<TrailEntry>>,
    /// In a host's own copy that is [abridged](Self::abridge): the hops of the first entries of `trail`.
    /// The entries between those are left out. It never travels.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) excerpt: Vec<u32>,
}

impl Envelope {
    /// As `command`, it stands for the entry point and the command of the image.
    pub const IMAGES_OWN_COMMAND: [&str; 1] = [""];

    pub fn new(owner: &str, name: &str) -> Self {
        Self {
            secret: random_hex(),
            header: None,
            owner: owner.to_owned(),
            sent: Time::now(),
            hop: 0,
            name: name.chars().take(50).collect(),
            command: Vec::new(),
            requests: Requests::default(),
            trail: Vec::new(),
            excerpt: Vec::new(),
        }
    }

    pub fn adopt(&mut self, header: Signed<Header>) {
        (self.command, self.requests) = (header.command.clone(), header.requests.clone());
        self.header = Some(header);
    }

    pub fn signer(&self) -> Option<Key> {
        self.header.as_ref().map(|header| header.signer)
    }

    /// A signed journey has one ID whoever sends it. Only someone who holds an unsigned one's secret
    /// can present its ID, and only with its true owner.
    pub fn first_id(&self) -> Id {
        Id::derive(match &self.header {
            Some(header) => format!("dago signed\0{}", header.digest()),
            None => format!("dago journey\0{}\0{}", self.secret, self.owner),
        })
    }

    pub fn id(&self) -> Id {
        let births = self.entries().filter_map(|(hop, stop)| Some((hop, stop.birth.as_ref()?)));
        births.fold(self.first_id(), |parent, (hop, birth)| parent.child(hop, birth.number))
    }

    /// What the entry for `hop` has to name as its `previous`.
    pub fn link_before(&self, hop: usize) -> String {
        match hop.checked_sub(1) {
            Some(before) => self.trail[self.position(before as u32)].digest().to_owned(),
            None => sha256::of(format!("{}\0{}", self.first_id(), self.owner)),
        }
    }

    /// The files that a signed agent, or its child, started with.
    pub fn baseline(&self) -> Option<&Baseline> {
        let header = self.header.as_ref()?;
        let birth = self.trail.iter().rev().find_map(|stop| stop.birth.as_ref());
        Some(birth.map_or(&header.baseline, |birth| &birth.baseline))
    }

    /// What the next host gets, once this visit is in the trail.
    pub fn onward(&self) -> Self {
        Self { hop: self.hop + 1, ..self.clone() }
    }

    /// Checks the form of one that another machine wrote.
    pub fn check_form(&self) -> Result<()> {
        ensure!(
            self.excerpt.is_empty() && self.trail.len() == self.hop as usize,
            "the trail does not match the hop count"
        );
        self.check_fields()
    }

    pub(crate) fn check_fields(&self) -> Result<()> {
        ensure!(self.secret.len() == 32, "the envelope's secret is malformed");
        ensure!(self.name.len().max(self.owner.len()) <= 200, "a name in the envelope is too long");
        ensure!(!self.command.iter().any(|word| word.contains('\0')), "the command holds a NUL");
        Ok(())
    }

    pub fn check_header(&self) -> Result<()> {
        let Some(header) = &self.header else { return Ok(()) };
        header.verify().context("the agent's signature is bad")?;
        ensure!(
            (&self.command, &self.requests) == (&header.command, &header.requests),
            "the agent's command or options are not those that were signed"
        );
        Ok(())
    }

    /// Checks the signatures of one that arrives.
    ///
    /// Of the trail's, only the last: each host has checked the one before its own, and a trail
    /// that has a host which can't be trusted to do so gives no rights anyway.
    pub fn check_signatures(&self) -> Result<()> {
        self.check_header()?;
        self.header.iter().try_for_each(Signed::check_bounds)?;
        for (hop, stop) in self.entries().skip(self.excerpt.len()) {
            let link = self.link_before(hop as usize);
            ensure!(stop.previous == link, "the trail is broken before hop {hop}");
        }
        self.trail.last().map_or(Ok(()), Signed::verify).context("the last host's signature is bad")
    }

    /// Checks that `archive` is what was signed. Returns [`TrailEntry::came_whole`].
    pub fn check_archive(&self, archive: &File) -> Result<bool> {
        let Some((last, earlier)) = self.trail.split_last() else {
            let check = |baseline: &Baseline| baseline.check_start(&Inventory::of(archive)?);
            return self.baseline().map_or(Ok(()), check).map(|()| true);
        };
        let files = Inventory::of(archive)?;
        if let Some(baseline) = self.baseline() {
            baseline.check_sent(&files)?;
            baseline.check_numbers(archive)?;
        }
        ensure!(files.digest() == last.files, "the files are not those that the last host signed");
        match earlier.last().filter(|_| last.birth.is_none()) {
            Some(before) => Ok(Extent::kept_in(archive, &[&before.result])?[0]),
            None => Ok(true),
        }
    }
}
