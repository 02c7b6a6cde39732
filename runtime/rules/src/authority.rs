//! Callers whom a certificate authority vouches for.
//!
//! A visit starts after its connection has gone, so the certificate with which each key last
//! logged in is kept. It is judged anew each time, by the `host.toml` of that moment.

use std::fmt::Debug;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, ensure};
use dago_agent::Key;
use dago_common::units::Time;
use serde::Deserialize;
use ssh_key::Certificate;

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
}

impl Authority {
    fn signed(&self, certificate: &Certificate) -> bool {
        self.key.contains(&certificate.signature_key().into())
    }

    fn covers(&self, certificate: &Certificate) -> bool {
        let named = certificate.valid_principals();
        self.signed(certificate) && self.principals.iter().any(|one| named.contains(one))
    }
}

impl Config {
    /// Checks the certificate that sshd has accepted for `key`. A warm connection outlives both a
    /// revocation and an expiry, so each request comes through here.
    pub fn check_login(&self, key: Key, certificate: &Certificate, now: Time) -> Result<()> {
        ensure!(
            now.since(Time(UNIX_EPOCH)).as_secs() < certificate.valid_before(),
            "the certificate of this connection has expired; renew it, and connect anew"
        );
        self.check_certificate(key, certificate)
    }

    /// The first authority, by name, that covers the certificate of `key`'s last login.
    pub(super) fn authority_of(&self, key: Key) -> Option<&Authority> {
        let certificate = (!self.authority.is_empty()).then(|| self.last_certificate(key))??;
        self.authority.values().find(|authority| authority.covers(&certificate))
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
        self.check_not_revoked(certificate.signature_key().into())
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
