//! Reads a tar that someone else wrote, plain or compressed, as a stream.

use std::cell::{Cell, RefCell};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tar::EntryType;

use super::archive::{self, Contents, Entry, Kind, MAX_ENTRIES, Writer};
use crate::packed::{self, Bounds, Decoder, Format, Records, Sparse};
use crate::units::Size;

const BLOCK: usize = 512;
/// Long names and PAX records are read whole, so those of one entry are bounded.
const MAX_HEADERS: u64 = 1 << 20;
/// Room for the headers of an ordinary entry, and for its padding.
const USUAL_HEADERS: u64 = 8 << 10;
/// Tar pads the end to its record size.
const MAX_PADDING: u64 = 16 << 20;
/// The window is what `zstd -19` uses, times four.
const COMPRESSION: Bounds = Bounds { window_log: 25, members: 100_000 };
const TOO_LARGE: &str = "it is far larger than the storage limit allows";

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
    packed::is_header(head) || head.starts_with(&[0; BLOCK])
}

/// The most that a tar can be whose files fit in `storage`.
pub fn most_bytes(storage: Size) -> u64 {
    storage.0 + (storage.0 / 4096).min(MAX_ENTRIES as u64) * USUAL_HEADERS + MAX_PADDING
}

/// Checks all of `input` and writes it to `output` in the checked form.
pub fn scan(input: impl Read, output: &File, storage: Size) -> Result<Contents> {
    scan_each(input, output, storage, false, &mut |_| Ok(()))
}

/// [`scan`] for an agent as people pack one: without macOS's extra files, or folders around it.
pub fn scan_agent(input: impl Read, output: &File, storage: Size) -> Result<Contents> {
    scan_each(input, output, storage, true, &mut |_| Ok(()))
}

/// [`scan`] or [`scan_agent`], with a `check` of each entry before it is written.
pub fn scan_each(
    input: impl Read,
    output: &File,
    storage: Size,
    as_agent: bool,
    check: &mut dyn FnMut(&Entry) -> Result<()>,
) -> Result<Contents> {
    let mut writer = Writer::new(output, storage)?;
    entries(input, storage, |entry, body| {
        check(entry)?;
        if !as_agent {
            return writer.add(entry, body);
        }
        match is_from_macos(&archive::normalise(&entry.path).unwrap_or_default()) {
            true => Ok(()),
            // Python's `arcname=""` calls the top folder so.
            false if entry.kind == Kind::Folder && entry.path == Path::new("/") => Ok(()),
            // Python's `TarInfo` gives a folder the mode of a file, with which nobody can enter it.
            false if entry.kind == Kind::Folder && entry.mode & 0o500 == 0o400 => writer.add(
                &Entry { mode: entry.mode | (entry.mode & 0o444) >> 2, ..entry.clone() },
                body,
            ),
            false => writer.add(entry, body),
        }
    })?;
    let contents = writer.finish()?;
    let Some(wrapper) = contents.wrapper.as_ref().filter(|_| as_agent) else { return Ok(contents) };

    let mut wrapped = archive::in_memory()?;
    io::copy(&mut &*output, &mut wrapped)?;
    wrapped.rewind()?;
    let mut writer = Writer::new(output, storage)?;
    entries(wrapped, storage, |entry, body| {
        let Ok(path) = entry.path.strip_prefix(wrapper) else { return Ok(()) };
        let mut entry = Entry { path: path.into(), ..entry.clone() };
        if let Kind::HardLink(target) = &mut entry.kind {
            *target = target.strip_prefix(wrapper)?.into();
        }
        writer.add(&entry, body)
    })?;
    writer.finish()
}

pub(super) fn is_from_macos(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_bytes();
    name.starts_with(b"._") || name == b".DS_Store" || path.iter().any(|part| part == "__MACOSX")
}

/// Calls `each` for every entry, and fails unless the archive is whole.
pub fn entries(
    input: impl Read,
    storage: Size,
    mut each: impl FnMut(&Entry, &mut dyn Read) -> Result<()>,
) -> Result<()> {
    let most = most_bytes(storage);
    let (allowed, ended, headers) = (Cell::new(0), Cell::new(false), RefCell::new(None));
    let stream = decompress(BufReader::with_capacity(128 << 10, input.take(most)))?;
    let metered = Metered { stream, left: most, allowed: &allowed, ended: &ended, copy: &headers };
    let mut archive = tar::Archive::new(metered);
    let mut entries = archive.entries()?;
    let cut = "the archive is cut short; send it again, whole";
    let explain = |error: anyhow::Error| if ended.get() { anyhow::anyhow!(cut) } else { error };
    let mut unpacked = 0u64;
    loop {
        allowed.set(MAX_HEADERS);
        headers.replace(Some(Vec::new()));
        let (item, headers) = (entries.next(), headers.take().unwrap_or_default());
        let Some(item) = item else { break };
        let mut item = item.context("the archive is broken").map_err(explain)?;
        allowed.set(u64::MAX);
        if item.header().entry_type() != EntryType::XGlobalHeader {
            pass_on(&mut item, &headers, &mut each).map_err(explain)?;
        }
        // The holes of a sparse file are not in the stream, and `each` may have passed it over.
        unpacked = unpacked.saturating_add(item.size());
        ensure!(unpacked <= most, TOO_LARGE);
        io::copy(&mut item, &mut io::sink()).map_err(|error| explain(error.into()))?;
    }
    // A dropped connection looks like the end of input, so only the end marker shows a whole tar.
    ensure!(!ended.get(), cut);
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
        return Ok(Box::new(packed::without_label(stream)?));
    }
    let advice = "an agent travels as a tar, plain, gzip or zstd: tar -cf agent.tar -C FOLDER .";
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
        None if head.len() < BLOCK => bail!("the archive is cut short; send it again, whole"),
        None => bail!("this is not a tar; {advice}"),
    }
}

/// Gives `each` one entry. `headers` is what the tar reader took to find it.
fn pass_on(
    item: &mut tar::Entry<impl Read>,
    headers: &[u8],
    each: &mut impl FnMut(&Entry, &mut dyn Read) -> Result<()>,
) -> Result<()> {
    let records = Records::find(headers).context("the archive is broken")?;
    let name = records.get("GNU.sparse.name").or(records.get("path"));
    let path = path_of(name.unwrap_or(&item.path_bytes()));
    let shown = || path.to_string_lossy().chars().take(200).collect::<String>();
    let sparse_size = records.sparse_size().with_context(shown)?;
    let kind = kind(item, &path, &records, sparse_size).with_context(shown)?;
    let header = item.header();
    let mode = header.mode().unwrap_or(0o644);
    let mtime = records.mtime().or(header.mtime().ok()).unwrap_or(0);
    let entry = Entry { path: path.clone(), kind, mode, mtime };
    let Some(size) = sparse_size else { return each(&entry, item) };
    let body = Sparse::open(item, size).context("the map of the sparse file is broken");
    each(&entry, &mut body.with_context(shown)?)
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
        other if other.as_byte() == packed::LISTED_FOLDER => Kind::Folder,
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
