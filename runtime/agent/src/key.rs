//! An SSH key, known by its fingerprint.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result};
use ssh_key::public::KeyData;
use ssh_key::{Fingerprint, HashAlg, PublicKey};

use crate::Certificate;

/// Shown as `ssh-keygen -l` shows it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key(Fingerprint);

dago_common::stored_as_text!(Key);

impl From<&KeyData> for Key {
    fn from(key: &KeyData) -> Self {
        Self(key.fingerprint(HashAlg::Sha256))
    }
}

impl FromStr for Key {
    type Err = Error;

    /// A fingerprint, or the line of a `.pub` file. A certificate stands for the key inside.
    fn from_str(text: &str) -> Result<Self> {
        let is_sha256 = |word: &str| word.parse::<Fingerprint>().ok().filter(|one| one.is_sha256());
        let words = text.trim_start_matches('\u{feff}').split_whitespace();
        if let Some(fingerprint) = words.clone().next().and_then(is_sha256) {
            return Ok(Self(fingerprint));
        }
        let line = words.take(2).collect::<Vec<_>>().join(" ");
        (line.parse().ok().as_ref().map(Certificate::key))
            .or_else(|| Some(PublicKey::from_openssh(&line).ok()?.key_data().into()))
            .with_context(|| {
                format!("{line:.30} is not a public key; give the line of a .pub file, or SHA256:…")
            })
    }
}

impl fmt::Display for Key {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(out)
    }
}
