//! An entry's PAX records, and the sparse files that they describe.
//!
//! The tar crate splits records at newlines, and so misreads a name or an attribute that holds one.

use std::collections::VecDeque;
use std::io::{self, Read};

use anyhow::{Context, Result, ensure};
use tar::{EntryType, Header};

use super::BLOCK;

/// Of one sparse file.
const MAX_PIECES: u64 = 100_000;

#[derive(Default)]
pub struct Records<'a>(Vec<(&'a [u8], &'a [u8])>);

impl<'a> Records<'a> {
    /// `headers` is all that stands between the bytes of one entry and those of the next.
    pub fn find(headers: &'a [u8]) -> Result<Self> {
        let mut rest = &headers[headers.len() % BLOCK..];
        while let Some((block, after)) = rest.split_at_checked(BLOCK) {
            let header = Header::from_byte_slice(block);
            let Some(body) = after.get(..header.entry_size().unwrap_or(0) as usize) else { break };
            match header.entry_type() {
                EntryType::XHeader => return Self::parse(body).context("a PAX record is broken"),
                EntryType::GNULongName | EntryType::GNULongLink => {}
                _ => break,
            }
            rest = &after[body.len().next_multiple_of(BLOCK)..];
        }
        Ok(Self::default())
    }

    /// Each is `LENGTH KEY=VALUE\n`, and the length counts all of that.
    fn parse(mut text: &'a [u8]) -> Option<Self> {
        let mut records = Vec::new();
        while text.first().is_some_and(|&byte| byte != 0) {
            let length = number(split(text, b' ')?.0)?;
            let (record, rest) = text.split_at_checked(length.try_into().ok()?)?;
            records.push(split(split(record.strip_suffix(b"\n")?, b' ')?.1, b'=')?);
            text = rest;
        }
        Some(Self(records))
    }

    pub fn get(&self, key: &str) -> Option<&'a [u8]> {
        let record = self.0.iter().rfind(|(known, _)| *known == key.as_bytes());
        record.map(|(_, value)| *value).filter(|value| !value.is_empty())
    }

    /// The size with its holes, if this is a sparse file.
    pub fn sparse_size(&self) -> Result<Option<u64>> {
        if !self.0.iter().any(|(key, _)| key.starts_with(b"GNU.sparse.")) {
            return Ok(None);
        }
        let size = self.get("GNU.sparse.realsize").and_then(number);
        ensure!(
            self.get("GNU.sparse.major") == Some(b"1") && size.is_some(),
            "only version 1.0 of PAX's sparse files is read; pack it without --sparse-version"
        );
        Ok(size)
    }
}

fn split(text: &[u8], mark: u8) -> Option<(&[u8], &[u8])> {
    text.iter().position(|&byte| byte == mark).map(|at| (&text[..at], &text[at + 1..]))
}

fn number(digits: &[u8]) -> Option<u64> {
    str::from_utf8(digits).ok()?.parse().ok()
}

/// A sparse file, with zeros in its holes.
pub struct Sparse<R> {
    stored: R,
    /// Where each stored piece that is still to come starts and ends.
    pieces: VecDeque<(u64, u64)>,
    at: u64,
}

impl<R: Read> Sparse<R> {
    /// `stored` opens with a map, a number a line: the count, then each piece's start and length.
    pub fn open(mut stored: R, size: u64) -> Result<Self> {
        let mut map = VecDeque::new();
        let mut next = || -> Result<u64> {
            if !map.contains(&b'\n') {
                let mut block = [0; BLOCK];
                stored.read_exact(&mut block)?;
                map.extend(block);
            }
            let mut line = Vec::new();
            io::BufRead::read_until(&mut map, b'\n', &mut line)?;
            line.strip_suffix(b"\n").and_then(number).context("a line is not a number")
        };
        let count = next()?;
        ensure!(count <= MAX_PIECES, "it has over {MAX_PIECES} pieces");
        let (mut pieces, mut end) = (VecDeque::new(), 0);
        for _ in 0..count {
            let (start, length) = (next()?, next()?);
            ensure!(
                end <= start && start <= size && length <= size - start,
                "pieces are misplaced"
            );
            end = start + length;
            pieces.push_back((start, end));
        }
        pieces.push_back((size, size));
        Ok(Self { stored, pieces, at: 0 })
    }
}

impl<R: Read> Read for Sparse<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.pieces.front().is_some_and(|&(_, end)| end <= self.at) {
            self.pieces.pop_front();
        }
        let count = match self.pieces.front() {
            None => 0,
            Some(&(start, _)) if self.at < start => {
                io::repeat(0).take(start - self.at).read(buffer)?
            }
            Some(&(_, end)) => self.stored.by_ref().take(end - self.at).read(buffer)?,
        };
        self.at += count as u64;
        Ok(count)
    }
}
