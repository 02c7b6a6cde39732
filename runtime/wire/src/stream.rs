//! Messages and files as frames on a byte stream.

use std::io::{self, ErrorKind, Read, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::frames::{Frame, Kind, MAX_FRAME, write_frame};

const PIECE: u64 = 256 << 10;

pub fn send(output: impl Write, message: &impl Serialize) -> io::Result<()> {
    let bytes = serde_json::to_vec(message)?;
    if bytes.len() > MAX_FRAME {
        return Err(io::Error::other("a message is over 16MiB"));
    }
    write_frame(output, Kind::Message, &bytes)
}

pub fn receive<T: DeserializeOwned>(input: impl Read) -> io::Result<T> {
    Ok(serde_json::from_slice(&expect(input, Kind::Message)?)?)
}

/// The bytes of the next frame, which must be of `kind`.
pub fn expect(input: impl Read, kind: Kind) -> io::Result<Vec<u8>> {
    match Frame::read(input)? {
        frame if frame.kind == kind => Ok(frame.bytes),
        _ => Err(io::Error::new(ErrorKind::InvalidData, "a frame is out of turn")),
    }
}

/// Calls `each` with the file's pieces, the last of which is empty.
pub fn in_pieces(
    mut file: impl Read,
    mut each: impl FnMut(&[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let mut piece = Vec::new();
    loop {
        piece.clear();
        file.by_ref().take(PIECE).read_to_end(&mut piece)?;
        each(&piece)?;
        if piece.is_empty() {
            return Ok(());
        }
    }
}

pub fn send_file(mut output: impl Write, file: impl Read) -> io::Result<()> {
    in_pieces(file, |piece| write_frame(&mut output, Kind::Data, piece))
}

/// Reads what [`send_file`] wrote. A stream that stops short is an error, not an end.
pub struct IncomingFile<R> {
    input: R,
    piece: io::Cursor<Vec<u8>>,
    ended: bool,
    /// Whether the stream failed. That says nothing against the file.
    pub was_cut: bool,
}

impl<R: Read> IncomingFile<R> {
    pub fn new(input: R) -> Self {
        Self { input, piece: Default::default(), ended: false, was_cut: false }
    }
}

impl<R: Read> Read for IncomingFile<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if !self.ended && self.piece.position() == self.piece.get_ref().len() as u64 {
            let piece = expect(&mut self.input, Kind::Data).inspect_err(|_| self.was_cut = true)?;
            self.ended = piece.is_empty();
            self.piece = io::Cursor::new(piece);
        }
        self.piece.read(buffer)
    }
}
