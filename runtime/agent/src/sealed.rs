//! Text that only one holder of a key can read: age, in its armour.

use std::io::{BufRead, Read, Write};

use anyhow::{Context, Result};

// The crate would have us use its post-quantum keys, which only age 1.3 and later can open.
pub use age::x25519::Identity;
#[allow(deprecated)]
pub type Recipient = age::x25519::Recipient;

const BEGIN: &[u8] = b"-----BEGIN AGE ENCRYPTED FILE-----\n";
const END: &[u8] = b"-----END AGE ENCRYPTED FILE-----\n";
/// Above the armour of the longest request.
const MAX_BLOCK: usize = 24 << 20;

#[allow(deprecated)]
pub fn new_identity() -> Identity {
    Identity::generate()
}

pub fn recipient(text: &str) -> Result<Recipient> {
    let parsed = text.trim().parse().ok();
    parsed.with_context(|| format!("{text:.70} is not an age recipient, which starts with age1"))
}

pub fn seal(recipient: &Recipient, bytes: &[u8]) -> Result<String> {
    Ok(age::encrypt_and_armor(recipient, bytes)?)
}

/// The armour may have been indented, as in a script.
pub fn open(identity: &Identity, armour: &[u8]) -> Result<Vec<u8>> {
    let lines: Vec<&[u8]> =
        armour.trim_ascii().split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii).collect();
    Ok(age::decrypt(identity, &lines.join(&b'\n'))?)
}

/// Copies `input` with each block that `identity` opens in the clear. Returns how many it could not.
pub fn open_all(
    identity: &Identity,
    mut input: impl BufRead,
    mut output: impl Write,
) -> Result<usize> {
    let (mut held, mut start, mut closed) = (Vec::new(), None, 0);
    while input.by_ref().take(MAX_BLOCK as u64).read_until(b'\n', &mut held)? > 0 {
        if held.ends_with(BEGIN) {
            start = Some(held.len() - BEGIN.len());
        }
        match start {
            Some(at) if held.ends_with(END) => match open(identity, &held[at..]) {
                Ok(clear) => drop(held.splice(at.., clear)),
                Err(_) => closed += 1,
            },
            Some(_) if held.len() < MAX_BLOCK => continue,
            _ => {}
        }
        output.write_all(&held)?;
        held.clear();
        start = None;
    }
    output.write_all(&held)?;
    output.flush()?;
    Ok(closed)
}
