//! Reads a tar that someone else wrote, plain or compressed, as a stream. It runs in the confined
//! child that [`crate::scan`] starts.

use std::cell::{Cell, RefCell};
use std::ffi::OsStr;
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use dago_common::confined::Job;
use dago_common::units::Size;
use dago_wire::archive::{MAX_ENTRIES, Note, Timestamp};
use formats::{Bounds, Decoder, Format, Records, Sparse};
use serde::{Deserialize, Serialize};
use tar::EntryType;

use crate::writer::{check_stays_inside, normalise};
use crate::{Contents, Entry, Kind, Writer, formats};

const BLOCK: usize = 512;
/// Long names and PAX records are read whole, so those of one entry are bounded.
const MAX_HEADERS: u64 = 1 << 20;
/// Room for the headers of an ordinary entry, and for its padding.
const USUAL_HEADERS: u64 = 8 << 10;
/// Tar pads the end to its record size.
const MAX_PADDING: u64 = 16 << 20;
/// The window is what `zstd -19` uses, times four.
const COMPRESSION: Bounds = Bounds { window_log: 25, members: 100_000 };
pub(crate) const CUT_SHORT: &str = "the archive is cut short; send it again, whole";
pub(crate) const TOO_LARGE: &str = "it is far larger than the storage limit allows";

/// What a file is, if it is an archive of a kind that is not read.
fn other_format(head: &[u8]) -> Option<&'static str> {
    Some(match head {
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => "a zip file",
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => "compressed with xz",
        [b'B', b'Z', b'h', b'1'..=b'9', b'1', b'A', b'Y', ..] => "compressed with bzip2",
        [0x04, 0x22, 0x4d, 0x18, ..] => "compressed with lz4",
        [b'L', b'Z', b'I', b'P', 1, ..] => "compressed with lzip",
        [0x1f, 0x9d, ..] => "compressed with compress",
        [b'7', b'z', 0xbc, 0xaf, ..] => "a 7z file",
        [b'0', b'7', b'0', b'7', b'0', b'1' | b'2' | b'7', ..] => "a cpio archive",
        _ if head.starts_with(b"Rar!\x1a") => "a RAR file",
        _ if head.starts_with(b"!<arch>\n") => "an ar archive or a Debian package",
        _ if head.starts_with(b"%PDF-") => "a PDF document",
        _ => return None,
    })
}

/// Whether a file that starts with `head` is an archive of any format.
pub(super) fn is_archive(head: &[u8]) -> bool {
    Format::of(head).is_some() || other_format(head).is_some() || is_tar(head)
}

fn is_tar(head: &[u8]) -> bool {
    formats::is_header(head) || head.starts_with(&[0; BLOCK])
}

/// The most that a tar can be whose files fit in `storage`.
pub fn most_bytes(storage: Size) -> u64 {
    storage.0 + (storage.0 / 4096).min(MAX_ENTRIES as u64) * USUAL_HEADERS + MAX_PADDING
}

/// What the child is to do with an archive.
#[derive(Serialize, Deserialize)]
pub struct Scanner {
    /// The most that its files may take when unpacked.
    pub storage: Size,
    /// Whether it is an agent as people pack one, whose extra files from macOS are left out, and
    /// whose links must stay inside.
    pub as_agent: bool,
    /// Only what is in this folder is kept, and moved to the top.
    pub inside: Option<Vec<u8>>,
}

impl Job for Scanner {
    const NAME: &str = "archive";
    type Answer = Contents;

    /// A minute, and a second for each 2 MiB.
    fn cpu_time(&self) -> Duration {
        Duration::from_secs(60 + (most_bytes(self.storage) >> 21))
    }

    fn read(&self, input: &mut dyn Read, output: &mut dyn Write) -> Result<Contents> {
        let mut writer = Writer::to_stream(output, self.storage);
        entries(input, self.storage, |found| match found {
            Found::Entry(entry, body) => {
                self.adapt(entry)?.map_or(Ok(()), |entry| writer.add(&entry, body))
            }
            Found::Note(_) if self.as_agent => Ok(()),
            Found::Note(note) => writer.note(&note),
        })?;
        writer.finish()
    }
}

impl Scanner {
    /// `None` for an entry that is left out.
    fn adapt(&self, mut entry: Entry) -> Result<Option<Entry>> {
        if let Some(folder) = self.inside.as_deref().map(path_of) {
            let Ok(path) = entry.path.strip_prefix(&folder) else { return Ok(None) };
            entry.path = path.into();
            if let Kind::HardLink(target) = &mut entry.kind {
                *target = target.strip_prefix(&folder)?.into();
            }
        }
        if self.as_agent {
            let is_folder = entry.kind == Kind::Folder;
            // Python's `arcname=""` calls the top folder so.
            let is_top = is_folder && entry.path == Path::new("/");
            if is_top || is_from_macos(&normalise(&entry.path).unwrap_or_default()) {
                return Ok(None);
            }
            check_stays_inside(&entry)?;
            // Python's `TarInfo` gives a folder the mode of a file, with which nobody can enter it.
            if is_folder && entry.mode & 0o500 == 0o400 {
                entry.mode |= (entry.mode & 0o444) >> 2;
            }
        }
        Ok(Some(entry))
    }
}

pub(super) fn is_from_macos(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_bytes();
    name.starts_with(b"._") || name == b".DS_Store" || path.iter().any(|part| part == "__MACOSX")
}

enum Found<'a> {
    Entry(Entry, &'a mut dyn Read),
    Note(Note),
}

/// Calls `each` for every entry and note, and fails unless the archive is whole.
fn entries(
    input: impl Read,
    storage: Size,
    mut each: impl FnMut(Found) -> Result<()>,
) -> Result<()> {
    let most = most_bytes(storage);
    let (allowed, ended, headers) = (Cell::new(0), Cell::new(false), RefCell::new(None));
    let stream = decompress(BufReader::with_capacity(128 << 10, input.take(most)))?;
    let metered = Metered { stream, left: most, allowed: &allowed, ended: &ended, copy: &headers };
    let mut archive = tar::Archive::new(metered);
    let mut entries = archive.entries()?;
    let explain =
        |error: anyhow::Error| if ended.get() { anyhow::anyhow!(CUT_SHORT) } else { error };
    let mut unpacked = 0u64;
    loop {
        allowed.set(MAX_HEADERS);
        headers.replace(Some(Vec::new()));
        let (item, headers) = (entries.next(), headers.take().unwrap_or_default());
        let Some(item) = item else { break };
        let mut item = item.context("the archive is broken").map_err(explain)?;
        allowed.set(u64::MAX);
        pass_on(&mut item, &headers, &mut each).map_err(explain)?;
        // The holes of a sparse file are not in the stream, and `each` may have passed it over.
        unpacked = unpacked.saturating_add(item.size());
        ensure!(unpacked <= most, TOO_LARGE);
        io::copy(&mut item, &mut io::sink()).map_err(|error| explain(error.into()))?;
    }
    // A dropped connection looks like the end of input, so only the end marker shows a whole tar.
    ensure!(!ended.get(), CUT_SHORT);
    // Reading on also has a decompressor check its sum.
    allowed.set(MAX_PADDING);
    let mut rest = Vec::new();
    archive.into_inner().read_to_end(&mut rest).context("the archive's end is broken")?;
    ensure!(rest.iter().all(|&byte| byte == 0), "more follows the archive's end; send one tar");
    Ok(())
}

fn peek<'a>(mut input: impl Read + 'a) -> Result<(Vec<u8>, Box<dyn Read + 'a>)> {
    let mut head = Vec::new();
    input.by_ref().take(BLOCK as u64).read_to_end(&mut head).context("can't read the archive")?;
    Ok((head.clone(), Box::new(io::Cursor::new(head).chain(input))))
}

fn decompress<'a>(input: impl Read + 'a) -> Result<Box<dyn Read + 'a>> {
    let (mut head, mut stream) = peek(input)?;
    if let Some(format) = Format::of(&head) {
        let decoder =
            Decoder::new(format, COMPRESSION, BufReader::with_capacity(32 << 10, stream))?;
        (head, stream) = peek(BufReader::new(decoder)).with_context(|| match format {
            Format::Gzip => "the gzip data is broken",
            Format::Zstd => "the zstd data is broken, or needs a window over 32MiB (no --long)",
        })?;
    }
    if is_tar(&head) {
        return Ok(Box::new(formats::without_label(stream)?));
    }
    let advice = "DAGO takes a tar, plain, gzip or zstd, as from `tar -cf FILE.tar -C FOLDER .`";
    let is_text = !head.contains(&0);
    match other_format(&head) {
        Some(format) => bail!("this is {format}; {advice}"),
        None if Format::of(&head).is_some() => {
            bail!("this is compressed twice; {advice}")
        }
        None if head.is_empty() => bail!("the archive is empty; {advice}"),
        None if head.starts_with(b"\x7fELF") => {
            bail!("this is a program, not an archive; {advice}")
        }
        None if is_text => bail!("this is text, not an archive; {advice}"),
        None if head.len() < BLOCK => bail!(CUT_SHORT),
        None => bail!("this is not a tar; {advice}"),
    }
}

/// Gives `each` one entry. `headers` is what the tar reader took to find it.
fn pass_on(
    item: &mut tar::Entry<impl Read>,
    headers: &[u8],
    each: &mut impl FnMut(Found) -> Result<()>,
) -> Result<()> {
    if item.header().entry_type() == EntryType::XGlobalHeader {
        return Note::read(item)?.map_or(Ok(()), |note| each(Found::Note(note)));
    }
    let records = Records::find(headers).context("the archive is broken")?;
    let name = records.get("GNU.sparse.name").or(records.get("path"));
    let path = path_of(name.unwrap_or(&item.path_bytes()));
    let mtime = Timestamp::of_header(item.header(), records.get("mtime"));
    let shown = || path.to_string_lossy().chars().take(200).collect::<String>();
    let sparse_size = records.sparse_size().with_context(shown)?;
    let kind = kind(item, &path, &records, sparse_size).with_context(shown)?;
    let mode = item.header().mode().unwrap_or(0o644);
    let entry = Entry { path: path.clone(), kind, mode, mtime };
    let Some(size) = sparse_size else { return each(Found::Entry(entry, item)) };
    let body = Sparse::open(item, size).context("the map of the sparse file is broken");
    each(Found::Entry(entry, &mut body.with_context(shown)?))
}

fn path_of(bytes: &[u8]) -> PathBuf {
    OsStr::from_bytes(bytes).into()
}

fn kind(
    item: &tar::Entry<impl Read>,
    path: &Path,
    records: &Records,
    sparse_size: Option<u64>,
) -> Result<Kind> {
    let target =
        || path_of(records.get("linkpath").unwrap_or(&item.link_name_bytes().unwrap_or_default()));
    Ok(match item.header().entry_type() {
        EntryType::Directory => Kind::Folder,
        // Old tars mark a folder only by its slash.
        EntryType::Regular if path.as_os_str().as_bytes().ends_with(b"/") => Kind::Folder,
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            Kind::File { size: sparse_size.unwrap_or(item.size()) }
        }
        EntryType::Symlink => Kind::Symlink(target()),
        EntryType::Link => Kind::HardLink(target()),
        EntryType::Char | EntryType::Block => bail!("a device file can't travel; leave it out"),
        EntryType::Fifo => bail!("a FIFO can't travel; leave it out"),
        other if other.as_byte() == formats::LISTED_FOLDER => Kind::Folder,
        other => bail!("entries of type {:?} are not known", char::from(other.as_byte())),
    })
}

/// Bounds what the tar reader gets, in all and for the part that it is at.
struct Metered<'a, R> {
    stream: R,
    left: u64,
    allowed: &'a Cell<u64>,
    ended: &'a Cell<bool>,
    /// While there is one, it gets all that is read.
    copy: &'a RefCell<Option<Vec<u8>>>,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.left == 0 {
            return Err(io::Error::other(TOO_LARGE));
        }
        if self.allowed.get() == 0 {
            return Err(io::Error::other(
                "it has over 1MiB of headers for an entry, or 16MiB of padding",
            ));
        }
        let outcome = self.stream.by_ref().take(self.left.min(self.allowed.get())).read(buffer);
        match &outcome {
            Ok(0) if !buffer.is_empty() => self.ended.set(true),
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => self.ended.set(true),
            _ => {}
        }
        let count = outcome?;
        self.copy.borrow_mut().iter_mut().for_each(|copy| copy.extend(&buffer[..count]));
        self.left -= count as u64;
        self.allowed.set(self.allowed.get() - count as u64);
        Ok(count)
    }
}
