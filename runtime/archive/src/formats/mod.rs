//! What real tools write and the crates do not read, for the tars of both agents and images.

mod compressed;
mod pax;

use std::io::{self, Chain, Cursor, Read};

pub use compressed::{Bounds, Decoder, Format};
pub use pax::{Records, Sparse};

const BLOCK: usize = 512;
/// The type that `tar -g` gives a folder. Its body lists the names inside.
pub const LISTED_FOLDER: u8 = b'D';
const LABEL: u8 = b'V';

/// Drops the header that `tar -V` puts first, whose blank size the tar crate refuses.
pub fn without_label<R: Read>(mut tar: R) -> io::Result<Chain<Cursor<Vec<u8>>, R>> {
    let mut head = Vec::new();
    tar.by_ref().take(BLOCK as u64).read_to_end(&mut head)?;
    if is_header(&head) && tar::Header::from_byte_slice(&head).entry_type().as_byte() == LABEL {
        head.clear();
    }
    Ok(Cursor::new(head).chain(tar))
}

/// Whether `head` opens with a tar header whose checksum is right.
pub fn is_header(head: &[u8]) -> bool {
    head.get(..BLOCK).is_some_and(|block| {
        let mut summed = tar::Header::from_byte_slice(block).clone();
        let stated = summed.cksum().ok();
        summed.set_cksum();
        stated == summed.cksum().ok()
    })
}
