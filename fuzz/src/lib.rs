//! What the targets share.

use std::fmt::{Debug, Display};
use std::str::FromStr;

/// If `text` is a `T`, checks that the way it is shown reads as the same, and returns that.
pub fn survives_showing<T>(text: &str) -> Option<String>
where
    T: FromStr<Err = anyhow::Error> + Display + Debug + PartialEq,
{
    let value: T = text.parse().ok()?;
    let shown = value.to_string();
    assert_eq!(shown.parse::<T>().unwrap(), value);
    Some(shown)
}

/// Otherwise nearly every mutation of a header would stop at its checksum.
pub fn with_right_sums(input: &[u8]) -> Vec<u8> {
    let mut input = input.to_vec();
    for block in input.chunks_exact_mut(512).filter(|block| block[257..].starts_with(b"ustar")) {
        let mut header = tar::Header::from_byte_slice(block).clone();
        header.set_cksum();
        block.copy_from_slice(header.as_bytes());
    }
    input
}
