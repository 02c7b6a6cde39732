//! JSON with a signature in OpenSSH's format, which `ssh-keygen -Y verify` can check too.

use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};
use dago_common::{disk, sha256};
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::{RawValue, to_raw_value};
use ssh_key::{HashAlg, LineEnding, PrivateKey, PublicKey, SshSig};

use crate::Key;

const VERSION: u32 = 1;

pub trait Statement: Serialize + DeserializeOwned {
    /// Keeps a signature over one kind of statement from passing for another.
    const NAMESPACE: &str;

    /// Who it says has signed it.
    fn signer(&self) -> Key;
}

pub trait Signer {
    fn key(&self) -> Key;

    /// Returns the signature as PEM.
    fn sign(&self, namespace: &str, text: &str) -> Result<String>;
}

impl Signer for PrivateKey {
    fn key(&self) -> Key {
        self.public_key().key_data().into()
    }

    fn sign(&self, namespace: &str, text: &str) -> Result<String> {
        let signature = PrivateKey::sign(self, namespace, HashAlg::Sha512, text.as_bytes())?;
        Ok(signature.to_pem(LineEnding::LF)?)
    }
}

/// It travels as the very text that was signed. Only [`Self::verify`] checks the signature.
/// Copies share one value, since a long trail is copied several times in a hop.
#[derive(Debug, Clone, PartialEq)]
pub struct Signed<T>(Arc<Parsed<T>>);

#[derive(Debug)]
struct Parsed<T> {
    parts: Parts,
    body: T,
    digest: OnceLock<String>,
    /// `parts` as JSON.
    written: OnceLock<Box<RawValue>>,
}

impl<T> PartialEq for Parsed<T> {
    fn eq(&self, other: &Self) -> bool {
        self.parts == other.parts
    }
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Parts {
    text: String,
    signature: String,
}

#[derive(Serialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    body: T,
}

impl<T: Statement> Signed<T> {
    pub fn new(body: &T, signer: &dyn Signer) -> Result<Self> {
        let text = serde_json::to_string(&Versioned { version: VERSION, body })?;
        let signature = signer.sign(T::NAMESPACE, &text)?;
        Self::parse(text, signature)
    }

    pub fn parse(text: String, signature: String) -> Result<Self> {
        let version = disk::version_of(text.as_bytes())?;
        ensure!(version == VERSION, "it is signed in format {version}; upgrade the older DAGO");
        let (body, (digest, written)) = (serde_json::from_str(&text)?, Default::default());
        Ok(Self(Arc::new(Parsed { parts: Parts { text, signature }, body, digest, written })))
    }

    pub fn verify(&self) -> Result<()> {
        let [text, signature] = self.parts();
        let signature = SshSig::from_pem(signature).ok().context("it is malformed")?;
        let key = signature.public_key();
        ensure!(Key::from(key) == self.signer(), "it is not by {}, whom it names", self.signer());
        let verdict =
            PublicKey::from(key.clone()).verify(T::NAMESPACE, text.as_bytes(), &signature);
        verdict.ok().context("it does not match what was signed")
    }

    /// The text, then the signature.
    pub fn parts(&self) -> [&str; 2] {
        [&self.0.parts.text, &self.0.parts.signature]
    }

    /// Of the text.
    pub fn digest(&self) -> &str {
        self.0.digest.get_or_init(|| sha256::of(&self.0.parts.text))
    }
}

impl<T> Deref for Signed<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0.body
    }
}

impl<T> Serialize for Signed<T> {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        let write = || to_raw_value(&self.0.parts).expect("two strings are JSON");
        self.0.written.get_or_init(write).serialize(output)
    }
}

impl<'de, T: Statement> Deserialize<'de> for Signed<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let Parts { text, signature } = Parts::deserialize(input)?;
        Self::parse(text, signature).map_err(D::Error::custom)
    }
}
