//! The certificate with which each key last logged in, kept for visits that start after their
//! connection has gone.

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use dago_agent::{Certificate, Key};
use dago_common::units::Time;
use dago_common::{disk, sha256};
use dago_rules::Certificates;

use crate::Host;

#[derive(Debug)]
pub(crate) struct CertificateFolder(pub PathBuf);

impl CertificateFolder {
    fn path(&self, key: Key) -> PathBuf {
        self.0.join(sha256::of(key.to_string()))
    }

    /// Forgets those that have not been used for `longest`.
    fn keep(&self, key: Key, line: &str, longest: Duration) -> Result<()> {
        let (path, _lock) = (self.path(key), disk::lock_folder(&self.0)?);
        if fs::read(&path).is_ok_and(|kept| kept == line.as_bytes()) {
            return Ok(File::open(path)?.set_modified(SystemTime::now())?);
        }
        // Some authorities certify a new key for each login.
        for entry in fs::read_dir(&self.0)? {
            let entry = entry?;
            if entry.metadata()?.modified()?.elapsed().is_ok_and(|age| age > longest) {
                disk::remove(&entry.path())?;
            }
        }
        disk::store_bytes(&path, line.as_bytes())
    }
}

impl Certificates for CertificateFolder {
    fn last(&self, key: Key) -> Option<Certificate> {
        fs::read_to_string(self.path(key)).ok()?.parse().ok()
    }
}

impl Host {
    /// Checks and notes the certificate, or the lack of one, that sshd has accepted for `key`.
    pub fn note_login(&self, key: Key, certificate: Option<&Certificate>) -> Result<()> {
        let (config, folder) = (&self.config, CertificateFolder(self.home.certificates()));
        certificate.iter().try_for_each(|one| config.check_login(key, one, Time::now()))?;
        let longest = config.spool.retention.0.saturating_add(config.spool.max_wait.0);
        let noted = match certificate {
            _ if config.authority.is_empty() => Ok(()),
            Some(certificate) => folder.keep(key, &certificate.to_string(), longest),
            None => Ok(disk::remove(&folder.path(key))?),
        };
        noted.context("can't keep the caller's certificate")
    }
}
