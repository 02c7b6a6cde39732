//! Unpacks one tar, plain or compressed, over what an image has so far.

use std::cell::{Cell, RefCell};
use std::ffi::OsStr;
use std::io::{self, BufReader, Cursor, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, bail, ensure};
use dago_archive::formats::{Bounds, Decoder, Format, LISTED_FOLDER, Records, Sparse};
use tar::{Entry, EntryType};

use crate::digest::Hashing;
use crate::tree::{Access, Tree};

const BLOCK: u64 = 512;
/// Long names and PAX records are read whole, so what lies between two files is bounded.
const MAX_HEADERS: u64 = 1 << 20;
/// Tar pads the end to its record size.
const MAX_PADDING: u64 = 16 << 20;
/// The window is zstd's own limit. Layers made for lazy pulls have a member or two for each file.
const COMPRESSION: Bounds = Bounds { window_log: 27, members: 4_000_000 };
const NO_TAR: &str = "can't read it as a tar, plain or with gzip or zstd";
const STRAY_BYTES: &str = "it has too many bytes that belong to no file";
pub(crate) const CUT_SHORT: &str = "the tar is cut short; get it again, whole";
const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..opq";

pub struct Unpacked {
    /// Of the tar without its compression: what a configuration calls the diff ID.
    pub digest: String,
    pub has_end_marker: bool,
}

pub fn unpack(input: impl Read, tree: &mut Tree) -> Result<Unpacked> {
    tree.start_layer();
    let (left, copy) = (Cell::new(MAX_HEADERS), RefCell::new(None));
    let stream =
        dago_archive::formats::without_label(Hashing::new(decompress(input)?)).context(NO_TAR)?;
    let mut archive = tar::Archive::new(Rationed { stream, left: &left, copy: &copy });
    let mut entries = archive.entries()?;
    loop {
        copy.replace(Some(Vec::new()));
        let (entry, headers) = (entries.next(), copy.take().unwrap_or_default());
        let Some(entry) = entry else { break };
        let mut entry = entry.context(NO_TAR)?;
        let records = Records::find(&headers).context(NO_TAR)?;
        let name = records.get("GNU.sparse.name").or(records.get("path"));
        let path = path_of(name.unwrap_or(&entry.path_bytes()));
        // The tree bounds the files.
        left.set(u64::MAX);
        add(&mut entry, &path, &records, tree).with_context(|| shortened(&path))?;
        // What is left of it must not be taken for the next one's headers.
        let unread = io::copy(&mut entry.take(MAX_HEADERS), &mut io::sink())?;
        ensure!(unread < MAX_HEADERS, STRAY_BYTES);
        left.set(MAX_HEADERS - unread);
    }
    left.set(MAX_PADDING);
    let mut rest = archive.into_inner();
    let has_end_marker = io::copy(&mut rest, &mut io::sink())? >= BLOCK;
    Ok(Unpacked { digest: rest.stream.into_inner().1.finish()?, has_end_marker })
}

fn path_of(bytes: &[u8]) -> PathBuf {
    OsStr::from_bytes(bytes).into()
}

fn shortened(path: &Path) -> String {
    path.to_string_lossy().chars().take(200).collect()
}

fn decompress<'a>(mut input: impl Read + 'a) -> Result<Box<dyn Read + 'a>> {
    let mut head = Vec::new();
    input.by_ref().take(6).read_to_end(&mut head)?;
    let whole = BufReader::with_capacity(1 << 16, Cursor::new(head.clone()).chain(input));
    if let Some(format) = Format::of(&head) {
        return Ok(Box::new(Decoder::new(format, COMPRESSION, whole)?));
    }
    Ok(match head[..] {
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

fn add(
    entry: &mut Entry<impl Read>,
    path: &Path,
    records: &Records,
    tree: &mut Tree,
) -> Result<()> {
    let name = path.file_name().unwrap_or_default().as_bytes();
    match name.strip_prefix(WHITEOUT) {
        Some(OPAQUE) => return tree.make_opaque(path),
        Some(b"" | b"." | b"..") => bail!("a whiteout must name a file"),
        Some(hidden) => return tree.white_out(&path.with_file_name(OsStr::from_bytes(hidden))),
        None => {}
    }
    let target =
        path_of(records.get("linkpath").unwrap_or(&entry.link_name_bytes().unwrap_or_default()));
    let kind = match entry.header().entry_type() {
        // Old tars mark a folder only by its slash.
        EntryType::Regular if path.as_os_str().as_bytes().ends_with(b"/") => EntryType::Directory,
        kind if kind.as_byte() == LISTED_FOLDER => EntryType::Directory,
        kind => kind,
    };
    match kind {
        EntryType::Directory if path.iter().all(|part| part == "." || part == "/") => {
            tree.pass_over()
        }
        EntryType::XGlobalHeader => tree.pass_over(),
        EntryType::Directory => tree.add_folder(path, access(entry.header())),
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            let (header, sparse_size) = (entry.header(), records.sparse_size()?);
            let (mode, time) = (access(header), header.mtime().unwrap_or(0).min(u32::MAX.into()));
            let time = UNIX_EPOCH + Duration::from_secs(time);
            let size = sparse_size.unwrap_or(entry.size());
            let written = if sparse_size.is_some() {
                let body =
                    Sparse::open(entry, size).context("the map of the sparse file is broken")?;
                tree.add_file(path, mode, time, body)?
            } else {
                tree.add_file(path, mode, time, entry)?
            };
            ensure!(written == size, CUT_SHORT);
            Ok(())
        }
        EntryType::Symlink => tree.add_symlink(path, &target),
        EntryType::Link => tree.add_hard_link(path, &target),
        EntryType::Char | EntryType::Block | EntryType::Fifo => tree.leave_out(path),
        other => bail!("it is of the unknown kind {:?}", char::from(other.as_byte())),
    }
}

fn access(header: &tar::Header) -> Access {
    let [uid, gid] = [header.uid(), header.gid()].map(|id| id.unwrap_or(0) as u32);
    Access::Opened { mode: header.mode().unwrap_or(0o755), uid, gid }
}

/// Fails once it has given as many bytes as `left` allows.
struct Rationed<'a, R> {
    stream: R,
    left: &'a Cell<u64>,
    /// While there is one, it gets all that is read.
    copy: &'a RefCell<Option<Vec<u8>>>,
}

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.stream.read(buffer)?;
        let left = self.left.get().checked_sub(length as u64);
        self.left.set(left.ok_or_else(|| io::Error::other(STRAY_BYTES))?);
        self.copy.borrow_mut().iter_mut().for_each(|copy| copy.extend(&buffer[..length]));
        Ok(length)
    }
}
