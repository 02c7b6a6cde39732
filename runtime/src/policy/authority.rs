//! Callers whom a certificate authority vouches for.
//!
//! A visit starts after its connection has gone, so the certificate with which each key last
//! logged in is kept. It is judged anew each time, by the `host.toml` of that moment.

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use ssh_key::Certificate;

use super::Config;
use crate::agent::Key;
use crate::disk;
use crate::sha256;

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
    /// Takes note of the certificate, or the lack of one, that sshd has accepted for `key`. A warm
    /// connection outlives both a revocation and an expiry, so each request comes through here.
    pub fn note_login(&self, key: Key, certificate: Option<&Certificate>) -> Result<()> {
        if let Some(certificate) = certificate {
            ensure!(
                SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs()
                    < certificate.valid_before(),
                "the certificate of this connection has expired; renew it, and connect anew"
            );
            self.check_certificate(key, certificate)?;
        }
        if self.authority.is_empty() {
            return Ok(());
        }
        let noted = match certificate {
            Some(certificate) => self.keep(key, &certificate.to_openssh()?),
            None => Ok(disk::remove(&self.certificate_file(key))?),
        };
        noted.context("can't keep the caller's certificate")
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

    fn certificate_file(&self, key: Key) -> PathBuf {
        self.certificates.join(sha256::of(key.to_string()))
    }

    fn last_certificate(&self, key: Key) -> Option<Certificate> {
        Certificate::from_openssh(&fs::read_to_string(self.certificate_file(key)).ok()?).ok()
    }

    fn keep(&self, key: Key, line: &str) -> Result<()> {
        let (path, _lock) = (self.certificate_file(key), disk::lock_folder(&self.certificates)?);
        if fs::read(&path).is_ok_and(|kept| kept == line.as_bytes()) {
            return Ok(File::open(path)?.set_modified(SystemTime::now())?);
        }
        // Some authorities certify a new key for each login.
        let longest = self.spool.retention.0.saturating_add(self.spool.max_wait.0);
        for entry in fs::read_dir(&self.certificates)? {
            let entry = entry?;
            if entry.metadata()?.modified()?.elapsed().is_ok_and(|age| age > longest) {
                disk::remove(&entry.path())?;
            }
        }
        disk::store_bytes(&path, line.as_bytes())
    }
}
