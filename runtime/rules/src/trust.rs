//! Whose agent it is, as far as this host can tell, and so which tier it gets.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use dago_agent::{Envelope, Key};
use serde::{Deserialize, Deserializer};

use crate::Config;
use crate::authority::Authority;

pub const DEFAULT_TIER: &str = "default";

/// `[keys.NAME]`: a person or a host.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Party {
    #[serde(deserialize_with = "one_or_many")]
    pub key: Vec<Key>,
    pub tier: Option<String>,
    /// Whether it may hand over agents that are under way.
    #[serde(default)]
    pub peer: bool,
    /// Whether an agent keeps its signer's rights in its hands. By default, if it is a peer.
    trusted: Option<bool>,
}

pub(super) fn one_or_many<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Key>, D::Error> {
    let keys = match toml::Value::deserialize(input)? {
        toml::Value::Array(keys) => keys,
        key => vec![key],
    };
    let parse = |key: toml::Value| {
        key.as_str().unwrap_or_default().parse().map_err(serde::de::Error::custom)
    };
    keys.into_iter().map(parse).collect()
}

/// What a host makes of an agent.
#[derive(Debug, Clone, Default)]
pub struct Trust {
    pub tier: String,
    /// Its signer, if only that signer and trusted hosts have had a hand in it.
    pub signer: Option<Key>,
    /// That signer; or else, on the first visit, the key that delivered it.
    pub owner: Option<Key>,
    /// Why a signed agent does not count as its signer's.
    pub doubt: Option<String>,
}

impl Trust {
    /// For a run in front of the account, which picks the tier itself.
    pub fn local(tier: &str, envelope: &Envelope) -> Self {
        let signer = envelope.signer();
        Self { tier: tier.to_owned(), signer, owner: signer, doubt: None }
    }
}

impl Config {
    pub fn party(&self, key: Key) -> Option<(&str, &Party)> {
        let found = self.keys.iter().find(|(_, party)| party.key.contains(&key));
        found.map(|(name, party)| (name.as_str(), party))
    }

    /// The tier of what `key` delivers.
    pub fn tier_of(&self, key: Key) -> &str {
        let tier = match self.party(key) {
            Some((_, party)) => party.tier.as_deref(),
            None => self.authority_of(key).and_then(|authority| authority.tier.as_deref()),
        };
        tier.unwrap_or(DEFAULT_TIER)
    }

    fn is_peer(&self, key: Key) -> bool {
        match self.party(key) {
            Some((_, party)) => party.peer,
            None if self.keys.is_empty() && self.authority.is_empty() => true,
            None => self.authority_of(key).is_some_and(|authority| authority.peer),
        }
    }

    pub fn check_not_revoked(&self, key: Key) -> Result<()> {
        ensure!(!self.revoked.contains(&key), "the key {key} is revoked on {}", self.name);
        Ok(())
    }

    /// `envelope` has been checked. `sender` delivers it, and `own` is this host's key.
    pub fn trust(&self, envelope: &Envelope, sender: Key, own: Key) -> Result<Trust> {
        let hosts: BTreeSet<Key> = envelope.trail.iter().map(|stop| stop.key).collect();
        let involved = [Some(sender), envelope.signer(), envelope.owner.parse().ok()];
        for key in involved.into_iter().flatten().chain(hosts.iter().copied()) {
            self.check_not_revoked(key)?;
        }
        self.check_last_login(sender)?;
        ensure!(
            envelope.hop == 0 || sender == own || self.is_peer(sender),
            "{sender} may not hand over agents; that takes `peer = true` under [keys] in {}'s host.toml",
            self.name
        );
        let doubt = envelope.signer().and_then(|signer| self.doubt(envelope, signer, sender, own));
        let signer = envelope.signer().filter(|_| doubt.is_none());
        let (owner, tier) = match envelope.hop {
            0 => (signer.or(Some(sender)), self.tier_of(sender)),
            _ => (signer, signer.map_or(DEFAULT_TIER, |_| self.tier_of_signer(envelope))),
        };
        Ok(Trust { tier: tier.to_owned(), signer, owner, doubt })
    }

    /// The tier that an agent has while its signer is verified.
    pub fn tier_of_signer(&self, envelope: &Envelope) -> &str {
        match envelope.signer() {
            Some(signer) if envelope.hop == 0 || self.party(signer).is_some() => {
                self.tier_of(signer)
            }
            // Only the certificate that started this journey counts, whatever has logged in since.
            _ => self
                .authority_of_signer(envelope)
                .and_then(|authority| authority.tier.as_deref())
                .unwrap_or(DEFAULT_TIER),
        }
    }

    /// Of a key that has logged in here. `own` is this host's.
    pub fn trusts(&self, key: Key, own: Key) -> bool {
        self.lists_as_trusted(key, own)
            || self.party(key).is_none()
                && self.authority_of(key).is_some_and(Authority::is_trusted)
    }

    pub(super) fn lists_as_trusted(&self, key: Key, own: Key) -> bool {
        key == own || self.party(key).is_some_and(|(_, party)| party.trusted.unwrap_or(party.peer))
    }

    fn doubt(&self, envelope: &Envelope, signer: Key, sender: Key, own: Key) -> Option<String> {
        let certified = self.certified_hosts(envelope, sender, own);
        let trusts = |key| self.lists_as_trusted(key, own) || certified.contains(&key);
        // Whoever starts a journey gets its results, so a copy in other hands must gain nothing.
        let name = |key| self.party(key).map(|(name, _)| name);
        let speaks_for_signer = |first: Key| {
            first == signer || trusts(first) || name(first).is_some() && name(first) == name(signer)
        };
        if !envelope.owner.parse().is_ok_and(speaks_for_signer) {
            return Some(format!(
                "it was first sent by {}, which is not its signer",
                envelope.owner
            ));
        }
        let mut seen = BTreeSet::new();
        if let Some(stop) =
            envelope.trail.iter().find(|stop| seen.insert(stop.key) && !trusts(stop.key))
        {
            return Some(format!(
                "it has been on {:.64}, whose key {} is not trusted here",
                stop.report.host, stop.key
            ));
        }
        let earlier = envelope.trail.iter().filter_map(|stop| stop.doubtful_sender);
        let mut senders = earlier.chain((envelope.hop > 0).then_some(sender));
        if let Some(sender) = senders.find(|&key| seen.insert(key) && !trusts(key)) {
            return Some(format!("it was handed over by {sender}, which is not trusted here"));
        }
        let mut births = envelope.trail.iter().filter_map(|stop| stop.birth.as_ref());
        births
            .any(|birth| !birth.inherits)
            .then(|| "its parent did not run as its signer's".to_owned())
    }

    /// A child's code is signed only by the host where it was sent, which must be trusted then.
    pub fn check_signed(&self, envelope: &Envelope, trust: &Trust) -> Result<()> {
        let is_signed =
            trust.signer.is_some() || envelope.header.is_some() && !envelope.id().is_child();
        ensure!(
            is_signed || !self.require_signature,
            "{} takes only signed agents; use `dago send`, or `dago pack --sign`",
            self.name
        );
        Ok(())
    }
}
