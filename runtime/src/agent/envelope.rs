//! What travels beside the archive and never enters a jail.

use std::fmt;
use std::str::FromStr;

use anyhow::{Error, Result, ensure};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{Report, Settings};
use crate::units::Time;

/// A journey's name: 20 hexadecimal digits.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Id(String);

crate::units::stored_as_text!(Id);

impl Id {
    pub const DIGITS: usize = 20;

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Only someone who holds a journey's secret can present its ID, and only with its true owner.
    fn derive(secret: &str, owner: &str) -> Self {
        let digest = Sha256::digest(format!("dago journey\0{secret}\0{owner}"));
        Self(hex::encode(&digest[..Self::DIGITS / 2]))
    }
}

impl FromStr for Id {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_id = text.len() == Self::DIGITS && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        ensure!(is_id, "{text:?} is not a journey's ID");
        Ok(Self(text.to_ascii_lowercase()))
    }
}

impl fmt::Display for Id {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(out)
    }
}

/// 128 bits from the kernel.
pub fn random_hex() -> String {
    let mut bytes = [0; 16];
    let flags = rustix::rand::GetRandomFlags::empty();
    rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes, flags)).expect("getrandom");
    hex::encode(bytes)
}

/// One finished visit, in the trail.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Stop {
    pub arrived: Time,
    pub started: Time,
    pub ended: Time,
    /// 1, unless a crash made the visit run again.
    pub attempt: u32,
    /// Where it went next, as the agent named it.
    pub to: Option<String>,
    #[serde(flatten)]
    pub report: Report,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Envelope {
    /// Known to the sender and to the hosts on the way.
    secret: String,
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
    pub requests: Settings,
    pub trail: Vec<Stop>,
}

impl Envelope {
    pub fn new(owner: &str, name: &str) -> Self {
        Self {
            secret: random_hex(),
            owner: owner.to_owned(),
            sent: Time::now(),
            hop: 0,
            name: name.chars().take(50).collect(),
            command: Vec::new(),
            requests: Settings::default(),
            trail: Vec::new(),
        }
    }

    pub fn id(&self) -> Id {
        Id::derive(&self.secret, &self.owner)
    }

    /// What the next host gets, once this visit is in the trail.
    pub fn onward(&self) -> Self {
        Self { hop: self.hop + 1, ..self.clone() }
    }

    /// Checks one that another machine wrote.
    pub fn check(&self) -> Result<()> {
        ensure!(self.trail.len() == self.hop as usize, "the trail does not match the hop count");
        ensure!(self.secret.len() == 32, "the envelope's secret is malformed");
        ensure!(self.name.len().max(self.owner.len()) <= 200, "a name in the envelope is too long");
        ensure!(!self.command.iter().any(|word| word.contains('\0')), "the command holds a NUL");
        Ok(())
    }
}
