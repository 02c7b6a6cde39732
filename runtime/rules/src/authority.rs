//! Callers whom a certificate authority vouches for.
//!
//! A visit starts after its connection has gone, so the certificate with which each key last
//! logged in is kept. It is judged anew each time, by the `host.toml` of that moment.
//!
//! Each host also puts that certificate in its entry of the trail. So a later host knows the signer
//! and the hosts in between, though they have never logged in there.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, ensure};
use dago_agent::{Certificate, Envelope, Key};
use dago_common::units::Time;
use serde::Deserialize;

use crate::Config;

/// Where a host keeps the certificate with which each key last logged in.
pub trait Certificates: Debug + Send + Sync {
    fn last(&self, key: Key) -> Option<Certificate>;
}

/// `[authority.NAME]`: the holders of some certificates.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Authority {
    #[serde(deserialize_with = "super::trust::one_or_many")]
    pub key: Vec<Key>,
    /// A certificate must name one of these.
    pub principals: Vec<String>,
    pub tier: Option<String>,
    #[serde(default)]
    pub peer: bool,
    /// As in [`Party`](crate::trust::Party), but `peer` does not imply it: the first release trusted no
    /// authority's hosts, and a `host.toml` from then must not come to mean more.
    #[serde(default)]
    trusted: bool,
}

impl Authority {
    pub(super) fn is_trusted(&self) -> bool {
        self.trusted
    }

    fn signed(&self, certificate: &Certificate) -> bool {
        self.key.contains(&certificate.authority())
    }

    fn covers(&self, certificate: &Certificate) -> bool {
        self.signed(certificate) && self.principals.iter().any(|one| certificate.names(one))
    }
}

/// Senders know this refusal by its words.
pub const EXPIRED: &str = "the certificate of this connection has expired";

impl Config {
    /// Checks the certificate that sshd has accepted for `key`. A warm connection outlives both a
    /// revocation and an expiry, so each request comes through here.
    pub fn check_login(&self, key: Key, certificate: &Certificate, now: Time) -> Result<()> {
        ensure!(
            now.since(Time(UNIX_EPOCH)).as_secs() < certificate.valid_before(),
            "{EXPIRED}; renew it, and connect anew"
        );
        self.check_certificate(key, certificate)
    }

    /// The first authority, by name, that covers the certificate of `key`'s last login.
    pub(super) fn authority_of(&self, key: Key) -> Option<&Authority> {
        let certificate = (!self.authority.is_empty()).then(|| self.last_certificate(key))??;
        self.authority.values().find(|authority| authority.covers(&certificate))
    }

    /// For this host's entry of the trail, about the visit that `sender` has handed over.
    pub fn certificate_to_pass_on(
        &self,
        envelope: &Envelope,
        sender: Key,
        own: Key,
    ) -> Option<Certificate> {
        let certificate = (!self.authority.is_empty()).then(|| self.last_certificate(sender))??;
        let mut earlier = envelope.trail.iter().take(envelope.position(envelope.hop));
        let is_there = earlier
            .any(|stop| stop.key == own && stop.sender_certificate.as_ref() == Some(&certificate));
        (!is_there).then_some(certificate)
    }

    /// The authority that covers the certificate with which the signer started the journey.
    pub(super) fn authority_of_signer(&self, envelope: &Envelope) -> Option<&Authority> {
        let certificate = envelope.trail.first()?.sender_certificate.as_ref()?;
        (envelope.signer() == Some(certificate.key()))
            .then(|| self.authority_of_passed_on(certificate))?
    }

    /// The keys that are trusted by a certificate, in this journey: `sender` by its login here, and
    /// then whoever a trusted host has signed that it got the agent from. A host that is trusted so
    /// may sign its entry with another key than it logs in with, so that one counts too.
    pub(super) fn certified_hosts(
        &self,
        envelope: &Envelope,
        sender: Key,
        own: Key,
    ) -> BTreeSet<Key> {
        let trail = &envelope.trail;
        let keys_of = |login: Key, position: usize| {
            let signing = position.checked_sub(1).and_then(|before| Some(trail.get(before)?.key));
            let keys = self.party(login).is_none().then_some([Some(login), signing]);
            keys.into_iter().flatten().flatten().filter(|&key| self.party(key).is_none())
        };
        let mut certified = BTreeSet::new();
        if self.authority_of(sender).is_some_and(Authority::is_trusted) {
            certified.extend(keys_of(sender, envelope.position(envelope.hop)));
        }
        let mut by_host: BTreeMap<Key, Vec<_>> = BTreeMap::new();
        for (position, stop) in trail.iter().enumerate() {
            if let Some(certificate) = &stop.sender_certificate {
                by_host.entry(stop.key).or_default().push((position, certificate));
            }
        }
        let is_trusted = |key: &&Key| certified.contains(*key) || self.lists_as_trusted(**key, own);
        let mut trusted: Vec<Key> = by_host.keys().filter(is_trusted).copied().collect();
        while let Some(host) = trusted.pop() {
            for (position, certificate) in by_host.remove(&host).unwrap_or_default() {
                // An earlier host may have made this entry up, to speak for itself.
                if trail[position].verify().is_err() {
                    return certified;
                }
                if self.authority_of_passed_on(certificate).is_some_and(Authority::is_trusted) {
                    trusted.extend(
                        keys_of(certificate.key(), position).filter(|&key| certified.insert(key)),
                    );
                }
            }
        }
        certified
    }

    /// Another host's sshd has found it valid at its time, but not whether we accept it.
    fn authority_of_passed_on(&self, certificate: &Certificate) -> Option<&Authority> {
        let keys = [certificate.key(), certificate.authority()];
        let authority = self.authority.values().find(|authority| authority.covers(certificate))?;
        let is_revoked = keys.iter().any(|key| self.revoked.contains(key));
        (!is_revoked && certificate.is_genuine()).then_some(authority)
    }

    /// For an agent that `key` delivered earlier.
    pub(super) fn check_last_login(&self, key: Key) -> Result<()> {
        let may_matter = !self.authority.is_empty() || !self.revoked.is_empty();
        let certificate = may_matter.then(|| self.last_certificate(key)).flatten();
        certificate.iter().try_for_each(|certificate| self.check_certificate(key, certificate))
    }

    fn check_certificate(&self, key: Key, certificate: &Certificate) -> Result<()> {
        if self.party(key).is_some() {
            return Ok(());
        }
        self.check_not_revoked(certificate.authority())
            .context("the certificate's authority is no longer trusted")?;
        let authorities = || self.authority.values();
        ensure!(
            !authorities().any(|authority| authority.signed(certificate))
                || authorities().any(|authority| authority.covers(certificate)),
            "the certificate names no principal that {} allows",
            self.name
        );
        Ok(())
    }

    fn last_certificate(&self, key: Key) -> Option<Certificate> {
        self.certificates.as_ref()?.last(key)
    }
}
