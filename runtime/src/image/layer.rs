//! Unpacks one tar, plain or compressed, over what an image has so far.

use std::cell::Cell;
use std::ffi::OsStr;
use std::io::{self, BufReader, Cursor, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use tar::{Entry, EntryType};

use super::digest::Hashing;
use super::tree::Tree;

const BLOCK: u64 = 512;
/// Long names and PAX records are read whole, so what lies between two files is bounded.
const MAX_HEADERS: u64 = 1 << 20;
/// Tar pads the end to its record size.
const MAX_PADDING: u64 = 16 << 20;
const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..opq";

pub(super) struct Unpacked {
    /// Of the tar without its compression: what a configuration calls the diff ID.
    pub digest: String,
    pub has_end_marker: bool,
}

pub(super) fn unpack(input: impl Read, tree: &mut Tree) -> Result<Unpacked> {
    tree.start_layer();
    let left = Cell::new(MAX_HEADERS);
    let mut archive = tar::Archive::new(Hashing::new(Rationed(decompress(input)?, &left)));
    for entry in archive.entries()? {
        let mut entry = entry.context("can't read it as a tar, plain or with gzip or zstd")?;
        let path = entry.path()?.into_owned();
        // The tree bounds the files.
        left.set(u64::MAX);
        add(&mut entry, &path, tree).with_context(|| shortened(&path))?;
        left.set(MAX_HEADERS);
    }
    left.set(MAX_PADDING);
    let mut rest = archive.into_inner();
    let has_end_marker = io::copy(&mut rest, &mut io::sink())? >= BLOCK;
    Ok(Unpacked { digest: rest.finish()?, has_end_marker })
}

fn shortened(path: &Path) -> String {
    path.to_string_lossy().chars().take(200).collect()
}

fn decompress<'a>(mut input: impl Read + 'a) -> Result<Box<dyn Read + 'a>> {
    let mut head = Vec::new();
    input.by_ref().take(6).read_to_end(&mut head)?;
    let whole = BufReader::with_capacity(1 << 16, Cursor::new(head.clone()).chain(input));
    Ok(match head[..] {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(whole)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::with_buffer(whole)?),
        [0xfd, b'7', b'z', b'X', b'Z', 0] => {
            bail!("it is compressed with xz; pipe it through xzcat")
        }
        [b'B', b'Z', b'h', _, b'1', b'A'] => {
            bail!("it is compressed with bzip2; pipe it through bzcat")
        }
        [b'P', b'K', 3, 4, ..] => bail!("it is a zip file, and an image is a tar"),
        _ => Box::new(whole),
    })
}

fn add(entry: &mut Entry<impl Read>, path: &Path, tree: &mut Tree) -> Result<()> {
    let name = path.file_name().unwrap_or_default().as_bytes();
    match name.strip_prefix(WHITEOUT) {
        Some(OPAQUE) => return tree.make_opaque(path),
        Some(b"" | b"." | b"..") => bail!("a whiteout must name a file"),
        Some(hidden) => return tree.white_out(&path.with_file_name(OsStr::from_bytes(hidden))),
        None => {}
    }
    let target = entry.link_name()?.unwrap_or_default().into_owned();
    match entry.header().entry_type() {
        EntryType::Directory if path.iter().all(|part| part == "." || part == "/") => {
            tree.pass_over()
        }
        EntryType::XGlobalHeader => tree.pass_over(),
        EntryType::Directory => tree.add_folder(path, mode(entry.header())?),
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            let mut keys = entry.pax_extensions()?.into_iter().flatten().flatten();
            ensure!(
                !keys.any(|key| key.key_bytes().starts_with(b"GNU.sparse.")),
                "it is a sparse file in PAX format; make the tar without --sparse"
            );
            let (header, size) = (entry.header(), entry.size());
            let (mode, time) = (mode(header)?, header.mtime().unwrap_or(0));
            ensure!(tree.add_file(path, mode, time, entry)? == size, "the tar is cut short");
            Ok(())
        }
        EntryType::Symlink => tree.add_symlink(path, &target),
        EntryType::Link => tree.add_hard_link(path, &target),
        EntryType::Char | EntryType::Block | EntryType::Fifo => tree.leave_out(path),
        other => bail!("it is of the unknown kind {:?}", char::from(other.as_byte())),
    }
}

/// Owners are not kept, so the agent stands in for every user of the image but root.
fn mode(header: &tar::Header) -> Result<u32> {
    let mode = header.mode()?;
    let is_roots = header.uid().unwrap_or(0) == 0;
    Ok(if is_roots { mode } else { mode | (mode >> 6 & 0o5) })
}

/// Fails once it has given as many bytes as the cell allows.
struct Rationed<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(length as u64);
        self.1.set(left.ok_or(io::Error::other("it has too many bytes that belong to no file"))?);
        Ok(length)
    }
}
