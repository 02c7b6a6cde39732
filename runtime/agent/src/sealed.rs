//! Text that only one holder of a key can read: age, in its armour.

use std::io::{BufRead, Read, Write};

use anyhow::{Context, Result};

// The crate would have us use its post-quantum keys, which only age 1.3 and later can open.
pub use age::x25519::Identity;
#[allow(deprecated)]
pub type Recipient = age::x25519::Recipient;

const BEGIN: &[u8] = b"-----BEGIN AGE ENCRYPTED FILE-----";
const END: &[u8] = b"-----END AGE ENCRYPTED FILE-----";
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
    let lines: Vec<&[u8]> = armour
        .trim_ascii()
        .split(|&byte| byte == b'\n')
        .map(<[u8]>::trim_ascii)
        .filter(|line| !line.is_empty())
        .collect();
    Ok(age::decrypt(identity, &lines.join(&b'\n'))?)
}

/// Copies `input` with each block that `identity` opens in the clear, whatever blanks and line ends
/// it has gained on its way. Returns how many it could not open.
pub fn open_all(
    identity: &Identity,
    mut input: impl BufRead,
    mut output: impl Write,
) -> Result<usize> {
    let (mut line, mut block, mut closed) = (Vec::new(), Vec::new(), 0);
    while input.by_ref().take(MAX_BLOCK as u64).read_until(b'\n', &mut line)? > 0 {
        if let Some(at) = line.windows(BEGIN.len()).rposition(|bytes| bytes == BEGIN) {
            // A block counts as closed until it has been opened.
            closed += 1;
            output.write_all(&block)?;
            output.write_all(&line[..at])?;
            block = line[at..].to_vec();
        } else if block.is_empty() {
            output.write_all(&line)?;
        } else {
            block.extend(&line);
            if line.trim_ascii_end().ends_with(END) || block.len() > MAX_BLOCK {
                let block = std::mem::take(&mut block);
                output
                    .write_all(&open(identity, &block).inspect(|_| closed -= 1).unwrap_or(block))?;
            }
        }
        line.clear();
    }
    output.write_all(&block)?;
    output.flush()?;
    Ok(closed)
}
