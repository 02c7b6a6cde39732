//! SHA-256, in hexadecimal. It is ring's, which is quick also where the CPU has no SHA instructions.

use std::io::{self, Read, Write};

use ring::digest::{Context, SHA256};

pub fn of(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(ring::digest::digest(&SHA256, bytes.as_ref()))
}

pub fn of_all(mut input: impl Read) -> io::Result<String> {
    let mut hasher = Hasher::default();
    io::copy(&mut input, &mut hasher).map(|_| hasher.so_far())
}

pub struct Hasher(Context);

impl Hasher {
    pub fn so_far(&self) -> String {
        hex::encode(self.0.clone().finish())
    }
}

impl Default for Hasher {
    fn default() -> Self {
        Self(Context::new(&SHA256))
    }
}

impl Write for Hasher {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
