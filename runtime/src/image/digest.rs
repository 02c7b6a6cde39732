//! SHA-256 digests, as OCI writes them.

use std::io::{self, Read};

use anyhow::{Result, ensure};
use sha2::{Digest, Sha256};

const PREFIX: &str = "sha256:";

pub(super) fn of(bytes: &[u8]) -> String {
    written(Sha256::new_with_prefix(bytes))
}

fn written(hash: Sha256) -> String {
    format!("{PREFIX}{}", hex::encode(hash.finalize()))
}

pub(super) fn verify(found: &str, stated: &str) -> Result<()> {
    ensure!(stated.starts_with(PREFIX), "the digest {stated} is not SHA-256, the one DAGO checks");
    ensure!(
        found == stated,
        "its digest is {found}, not {stated}; it is damaged or was changed, so get it again"
    );
    Ok(())
}

/// Hashes all that is read through it.
pub(super) struct Hashing<R>(R, Sha256);

impl<R: Read> Hashing<R> {
    pub fn new(input: R) -> Self {
        Self(input, Sha256::new())
    }

    /// Reads the rest, and gives the digest of the whole.
    pub fn finish(mut self) -> io::Result<String> {
        io::copy(&mut self, &mut io::sink())?;
        Ok(written(self.1))
    }
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        crate::wait::until_interrupted()?;
        let length = self.0.read(buffer)?;
        self.1.update(&buffer[..length]);
        Ok(length)
    }
}
