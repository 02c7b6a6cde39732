//! Reads a tar that someone else wrote, plain or compressed, as a stream.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use tar::EntryType;

use super::archive::{self, Contents, Entry, Kind, MAX_ENTRIES, Writer};
use crate::units::Size;

const BLOCK: usize = 512;
/// Long names and PAX records are read whole, so those of one entry are bounded.
const MAX_HEADERS: u64 = 1 << 20;
/// Room for the headers of an ordinary entry, and for its padding.
const USUAL_HEADERS: u64 = 8 << 10;
/// Tar pads the end to its record size.
const MAX_PADDING: u64 = 16 << 20;
/// The largest zstd window, as a power of two: what `zstd -19` uses, times four.
const MAX_WINDOW_LOG: u32 = 25;

const GZIP: &[u8] = b"\x1f\x8b";
const ZSTD: &[u8] = b"\x28\xb5\x2f\xfd";
const OTHER_FORMATS: [(&[u8], &str); 7] = [
    (b"PK\x03\x04", "a zip file"),
    (b"PK\x05\x06", "a zip file"),
    (b"\xfd7zXZ\0", "compressed with xz"),
    (b"BZh91AY", "compressed with bzip2"),
    (b"7z\xbc\xaf", "a 7z file"),
    (b"Rar!\x1a", "a RAR file"),
    (b"%PDF-", "a PDF document"),
];

/// Whether a file that starts with `head` is an archive of any format.
pub(super) fn is_archive(head: &[u8]) -> bool {
    let mut marks = [GZIP, ZSTD].into_iter().chain(OTHER_FORMATS.map(|(mark, _)| mark));
    marks.any(|mark| head.starts_with(mark)) || is_tar(head)
}

fn is_tar(head: &[u8]) -> bool {
    head.get(..BLOCK).is_some_and(|block| {
        let mut summed = tar::Header::from_byte_slice(block).clone();
        let stated = summed.cksum().ok();
        summed.set_cksum();
        stated == summed.cksum().ok() || block.iter().all(|&byte| byte == 0)
    })
}

/// The most that a tar can be whose files fit in `storage`.
pub fn most_bytes(storage: Size) -> u64 {
    storage.0 + (storage.0 / 4096).min(MAX_ENTRIES as u64) * USUAL_HEADERS + MAX_PADDING
}

/// Checks all of `input` and writes it to `output` in the checked form.
pub fn scan(input: impl Read, output: &File, storage: Size) -> Result<Contents> {
    let mut writer = Writer::new(output, storage)?;
    entries(input, storage, |entry, body| writer.add(entry, body))?;
    writer.finish()
}

/// [`scan`] for an agent as people pack one: without macOS's extra files, or a folder around it.
pub fn scan_agent(input: impl Read, output: &File, storage: Size) -> Result<Contents> {
    let mut writer = Writer::new(output, storage)?;
    entries(input, storage, |entry, body| {
        match is_from_macos(&archive::normalise(&entry.path).unwrap_or_default()) {
            true => Ok(()),
            false => writer.add(entry, body),
        }
    })?;
    let contents = writer.finish()?;
    let Some(wrapper) = &contents.wrapper else { return Ok(contents) };

    let mut wrapped = archive::in_memory()?;
    io::copy(&mut &*output, &mut wrapped)?;
    wrapped.rewind()?;
    let mut writer = Writer::new(output, storage)?;
    entries(wrapped, storage, |entry, body| {
        let mut entry = Entry { path: entry.path.strip_prefix(wrapper)?.into(), ..entry.clone() };
        if let Kind::HardLink(target) = &mut entry.kind {
            *target = target.strip_prefix(wrapper)?.into();
        }
        writer.add(&entry, body)
    })?;
    writer.finish()
}

pub(super) fn is_from_macos(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_bytes();
    name.starts_with(b"._") || name == b".DS_Store"
}

/// Calls `each` for every entry, and fails unless the archive is whole.
pub fn entries(
    input: impl Read,
    storage: Size,
    mut each: impl FnMut(&Entry, &mut dyn Read) -> Result<()>,
) -> Result<()> {
    let most = most_bytes(storage);
    let (allowed, ended) = (Cell::new(0), Cell::new(false));
    let stream = decompress(BufReader::with_capacity(128 << 10, input.take(most)))?;
    let mut archive =
        tar::Archive::new(Metered { stream, left: most, allowed: &allowed, ended: &ended });
    let mut entries = archive.entries()?;
    let cut = "the archive is cut short; send it again, whole";
    let explain = |error: anyhow::Error| if ended.get() { anyhow::anyhow!(cut) } else { error };
    loop {
        allowed.set(MAX_HEADERS);
        let Some(item) = entries.next() else { break };
        let mut item = item.context("the archive is broken").map_err(explain)?;
        allowed.set(u64::MAX);
        if let Some(entry) = describe(&mut item)? {
            each(&entry, &mut item).map_err(explain)?;
        }
        io::copy(&mut item, &mut io::sink())?;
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
    if head.starts_with(GZIP) {
        (head, stream) = peek(BufReader::new(flate2::read::MultiGzDecoder::new(stream)))?;
    } else if head.starts_with(ZSTD) {
        let mut decoder = zstd::Decoder::new(stream)?;
        decoder.window_log_max(MAX_WINDOW_LOG)?;
        (head, stream) = peek(BufReader::new(decoder))?;
    }
    if is_tar(&head) {
        return Ok(stream);
    }
    let advice = "an agent travels as a tar, plain, gzip or zstd: tar -cf agent.tar -C FOLDER .";
    let is_text = !head.contains(&0);
    match OTHER_FORMATS.iter().find(|(mark, _)| head.starts_with(mark)) {
        Some((_, format)) => bail!("this is {format}; {advice}"),
        None if head.is_empty() => bail!("the archive is empty; {advice}"),
        None if head.starts_with(b"\x7fELF") => {
            bail!("this is a program, not an archive; {advice}")
        }
        None if is_text => bail!("this is text, not an archive; {advice}"),
        None if head.len() < BLOCK => bail!("the archive is cut short; send it again, whole"),
        None => bail!("this is not a tar; {advice}"),
    }
}

/// `None` for what only describes the archive.
fn describe(item: &mut tar::Entry<impl Read>) -> Result<Option<Entry>> {
    if item.header().entry_type() == EntryType::XGlobalHeader {
        return Ok(None);
    }
    let path = item.path()?.into_owned();
    let shown: String = path.to_string_lossy().chars().take(200).collect();
    let target = item.link_name()?.unwrap_or_default().into_owned();
    let mut keys =
        item.pax_extensions()?.into_iter().flatten().flatten().map(|record| record.key_bytes());
    ensure!(
        !keys.any(|key| key.starts_with(b"GNU.sparse.")),
        "{shown}: sparse files in PAX's format are not read; pack it without tar's -S"
    );
    let kind = match item.header().entry_type() {
        EntryType::Directory => Kind::Folder,
        // Old tars mark a folder only by its slash.
        EntryType::Regular if item.path_bytes().ends_with(b"/") => Kind::Folder,
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            Kind::File { size: item.size() }
        }
        EntryType::Symlink => Kind::Symlink(target),
        EntryType::Link => Kind::HardLink(target),
        EntryType::Char | EntryType::Block => {
            bail!("{shown}: a device file can't travel; leave it out")
        }
        EntryType::Fifo => bail!("{shown}: a FIFO can't travel; leave it out"),
        other => bail!("{shown}: entries of type {:?} are not known", char::from(other.as_byte())),
    };
    let header = item.header();
    Ok(Some(Entry {
        path,
        kind,
        mode: header.mode().unwrap_or(0o644),
        mtime: header.mtime().unwrap_or(0),
    }))
}

/// Bounds what the tar reader gets, in all and for the part that it is at.
struct Metered<'a, R> {
    stream: R,
    left: u64,
    allowed: &'a Cell<u64>,
    ended: &'a Cell<bool>,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.left == 0 {
            return Err(io::Error::other("it is far larger than the storage limit allows"));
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
        self.left -= count as u64;
        self.allowed.set(self.allowed.get() - count as u64);
        Ok(count)
    }
}
