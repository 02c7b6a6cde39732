//! SHA-256 digests, as OCI writes them.

use std::io::{self, Read, Write};

use anyhow::{Result, ensure};
use dago_common::sha256;

pub const PREFIX: &str = "sha256:";

pub fn of(bytes: &[u8]) -> String {
    written(sha256::of(bytes))
}

fn written(hash: String) -> String {
    format!("{PREFIX}{hash}")
}

pub fn verify(found: &str, stated: &str) -> Result<()> {
    ensure!(
        stated.starts_with(PREFIX),
        "the digest {stated:.200} is not SHA-256, the one DAGO checks; make the image anew with that"
    );
    ensure!(
        found == stated,
        "its digest is {found}, not {stated:.200}; it is damaged or was changed, so get it again"
    );
    Ok(())
}

/// Hashes all that is read through it.
pub struct Hashing<R>(R, sha256::Hasher);

impl<R: Read> Hashing<R> {
    pub fn new(input: R) -> Self {
        Self(input, sha256::Hasher::default())
    }

    /// Reads the rest, and gives the digest of the whole.
    pub fn finish(mut self) -> io::Result<String> {
        io::copy(&mut self, &mut io::sink())?;
        Ok(written(self.1.so_far()))
    }
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        dago_common::wait::until_interrupted()?;
        let length = self.0.read(buffer)?;
        self.1.write_all(&buffer[..length])?;
        Ok(length)
    }
}
