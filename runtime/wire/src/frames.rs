//! Frames: the format of a journey's kept output, and of all that DAGO says over SSH.
//!
//! A frame is a kind (one byte), a length (four, big-endian) and that many bytes.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::FileExt;

const HEADER: usize = 5;
/// The longest frame, which an envelope with the longest trail has to fit.
pub const MAX_FRAME: usize = 16 << 20;
/// The most output that a journey carries, whatever its hosts allow.
pub const MAX_LOG: u64 = 1 << 30;

#[derive(Debug, Clone, Copy, PartialEq)]
#[repr(u8)]
pub enum Kind {
    Stdout = b'o',
    Stderr = b'e',
    /// A visit starts. The bytes are the host's name.
    Host = b'h',
    /// DAGO's own words.
    Note = b'n',
    /// JSON. Over SSH only.
    Message = b'm',
    /// A piece of a file; an empty one ends it. Over SSH only.
    Data = b'd',
}

impl Kind {
    pub fn is_output(self) -> bool {
        !matches!(self, Self::Message | Self::Data)
    }
}

#[derive(Debug)]
pub struct Frame {
    pub kind: Kind,
    pub bytes: Vec<u8>,
}

impl Frame {
    pub fn read(mut input: impl Read) -> io::Result<Self> {
        let mut header = [0; HEADER];
        input.read_exact(&mut header)?;
        let (kind, length) = parse(header)?;
        let mut bytes = vec![0; length];
        input.read_exact(&mut bytes)?;
        Ok(Self { kind, bytes })
    }

    /// The room that it takes in a log.
    pub fn size(&self) -> u64 {
        (HEADER + self.bytes.len()) as u64
    }
}

fn parse([kind, length @ ..]: [u8; HEADER]) -> io::Result<(Kind, usize)> {
    let kinds = [Kind::Stdout, Kind::Stderr, Kind::Host, Kind::Note, Kind::Message, Kind::Data];
    let length = u32::from_be_bytes(length) as usize;
    match kinds.into_iter().find(|known| *known as u8 == kind) {
        Some(kind) if length <= MAX_FRAME => Ok((kind, length)),
        _ => Err(io::Error::new(ErrorKind::InvalidData, "these are not DAGO's frames")),
    }
}

fn encode(kind: Kind, bytes: &[u8]) -> Vec<u8> {
    [&[kind as u8][..], &(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

pub fn write_frame(mut output: impl Write, kind: Kind, bytes: &[u8]) -> io::Result<()> {
    output.write_all(&encode(kind, bytes))
}

/// A file of output frames with a position in it. One process appends while others read.
pub struct Log {
    file: File,
    at: u64,
}

impl Log {
    /// Stands at the first frame that starts at `offset` or later, or after the last whole one.
    pub fn from(file: File, offset: u64) -> io::Result<Self> {
        Self::from_known(file, 0, offset)
    }

    /// The same, where a frame is `known` to start at some offset. What comes before that is not read.
    pub fn from_known(file: File, known: u64, offset: u64) -> io::Result<Self> {
        let length = file.metadata()?.len();
        let mut reader = io::BufReader::new(&file);
        let (mut at, mut header) =
            (if known <= offset.min(length) { known } else { 0 }, [0; HEADER]);
        io::Seek::seek(&mut reader, io::SeekFrom::Start(at))?;
        while at < offset
            && reader.read_exact(&mut header).is_ok()
            && let Ok((kind, size)) = parse(header)
            && kind.is_output()
            && at + (HEADER + size) as u64 <= length
        {
            reader.seek_relative(size as i64)?;
            at += (HEADER + size) as u64;
        }
        Ok(Self { file, at })
    }

    /// Stands at the end, without what a crash may have left of a last frame.
    pub fn for_appending(file: File, known: u64) -> io::Result<Self> {
        let log = Self::from_known(file, known, u64::MAX)?;
        log.file.set_len(log.at)?;
        Ok(log)
    }

    pub fn position(&self) -> u64 {
        self.at
    }

    /// Appends all of the frame, or none of it.
    pub fn append(&mut self, kind: Kind, bytes: &[u8]) -> io::Result<()> {
        let frame = encode(kind, bytes);
        self.file
            .write_all_at(&frame, self.at)
            .inspect_err(|_| drop(self.file.set_len(self.at)))?;
        self.at += frame.len() as u64;
        Ok(())
    }

    /// The next frame, if it is whole yet.
    pub fn next_frame(&mut self) -> Option<Frame> {
        let mut header = [0; HEADER];
        self.file.read_exact_at(&mut header, self.at).ok()?;
        let (kind, length) = parse(header).ok().filter(|(kind, _)| kind.is_output())?;
        let mut frame = Frame { kind, bytes: vec![0; length] };
        self.file.read_exact_at(&mut frame.bytes, self.at + HEADER as u64).ok()?;
        self.at += frame.size();
        Some(frame)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_torn_last_frame_is_not_read_and_is_written_over() {
        let file = tempfile::tempfile().unwrap();
        let open = || file.try_clone().unwrap();
        write_frame(&file, Kind::Stdout, b"one").unwrap();
        (&file).write_all(&encode(Kind::Stdout, b"a long second frame")[..12]).unwrap();

        let mut reader = Log::from(open(), 0).unwrap();
        assert_eq!(reader.next_frame().unwrap().bytes, b"one");
        assert!(reader.next_frame().is_none());
        Log::for_appending(open(), 0).unwrap().append(Kind::Stderr, b"2").unwrap();
        assert_eq!(reader.next_frame().unwrap().bytes, b"2");
        assert_eq!(Log::from(open(), 1).unwrap().next_frame().unwrap().bytes, b"2");
    }
}
