//! Text that only one holder of a key can read: age, in its armour.

use std::io::{BufRead, Read, Write};

use anyhow::{Context, Result, ensure};

// The crate would have us use its post-quantum keys, which only age 1.3 and later can open.
pub use age::x25519::Identity;
#[allow(deprecated)]
pub type Recipient = age::x25519::Recipient;

const BEGIN: &[u8] = b"-----BEGIN AGE ENCRYPTED FILE-----";
const END: &[u8] = b"-----END AGE ENCRYPTED FILE-----";
/// Around what is still in the clear, for a steward to read.
const BEGIN_MARKED: &[u8] = b"-----BEGIN SEALED ON RELEASE-----\n";
const END_MARKED: &[u8] = b"-----END SEALED ON RELEASE-----\n";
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

/// `bytes` in the clear, between lines that have [`seal_marked`] seal them later.
pub fn mark(bytes: &[u8]) -> Result<Vec<u8>> {
    let has_end = bytes.windows(END_MARKED.len()).any(|window| window == END_MARKED);
    ensure!(!has_end, "what is to be sealed can't hold the line that ends a sealed part");
    Ok([BEGIN_MARKED, bytes, END_MARKED].concat())
}

/// Copies `input` with each marked part sealed, and one that has no end sealed to the last byte.
pub fn seal_marked(
    recipient: &Recipient,
    mut input: impl BufRead,
    mut output: impl Write,
) -> Result<()> {
    let (mut line, mut part) = (Vec::new(), None::<Vec<u8>>);
    while input.by_ref().take(MAX_BLOCK as u64).read_until(b'\n', &mut line)? > 0 {
        match (&mut part, line.strip_suffix(BEGIN_MARKED), line.strip_suffix(END_MARKED)) {
            (None, Some(before), _) => {
                part = output.write_all(before).map(|()| Some(Vec::new()))?
            }
            (None, None, _) => output.write_all(&line)?,
            (Some(clear), _, last) => {
                clear.extend(last.unwrap_or(&line));
                if last.is_some() || clear.len() > MAX_BLOCK / 2 {
                    seal_in_blocks(recipient, &std::mem::take(clear), &mut output)?;
                }
                part.take_if(|_| last.is_some());
            }
        }
        line.clear();
    }
    seal_in_blocks(recipient, &part.unwrap_or_default(), &mut output)?;
    Ok(output.flush()?)
}

fn seal_in_blocks(recipient: &Recipient, clear: &[u8], output: &mut impl Write) -> Result<()> {
    let write = |block| Ok(output.write_all(seal(recipient, block)?.as_bytes())?);
    clear.chunks(MAX_BLOCK / 2).try_for_each(write)
}

/// Whether `bytes` have the start of something that is sealed already.
pub fn has_armour(bytes: &[u8]) -> bool {
    bytes.windows(BEGIN.len()).any(|window| window == BEGIN)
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
            // One that has lost its first line, or has been saved as UTF-16.
            let letters = Vec::from_iter(line.iter().copied().filter(|&byte| byte != 0));
            closed += usize::from(letters.trim_ascii_end().ends_with(END));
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_marked_is_sealed_and_opens_byte_for_byte() {
        let (identity, mut random) = (new_identity(), fastrand::Rng::with_seed(17));
        for _ in 0..50 {
            let (mut marked, mut clear) = (Vec::new(), Vec::new());
            for _ in 0..random.usize(..5) {
                let is_secret = random.bool();
                let letters: &[u8] = if is_secret { b"\n\0\xff#" } else { b"\nab" };
                let piece = Vec::from_iter(
                    (0..random.usize(..9)).filter_map(|_| random.choice(letters).copied()),
                );
                marked.extend(if is_secret { mark(&piece).unwrap() } else { piece.clone() });
                clear.extend(piece);
            }
            let (mut sealed, mut opened) = (Vec::new(), Vec::new());
            seal_marked(&identity.to_public(), &*marked, &mut sealed).unwrap();
            assert!(!sealed.contains(&b'#'));
            assert_eq!(open_all(&identity, &*sealed, &mut opened).unwrap(), 0);
            assert_eq!(opened, clear);
        }
    }
}
