//! The protocol between a sandbox and its clients, over any byte stream. docs/formats.md has the
//! full description.
//!
//! A frame is its kind (1 byte), a channel (4), a length (4) and that many bytes. Channel 0 is
//! about the sandbox. The client picks another number for each command that it starts.

mod messages;

use std::io::{self, Read};

use anyhow::{Context, Result, bail, ensure};
use serde::{Serialize, de::DeserializeOwned};

pub use messages::*;

/// The version that this release speaks.
pub const VERSION: u32 = 1;
/// What a client asks sshd to run.
pub const SSH_COMMAND: &str = "dago-sandbox";
/// The channel that is about the sandbox itself.
pub const SANDBOX: u32 = 0;
/// The longest message. The kernel takes 2 MiB of arguments, and JSON's escapes make them longer.
pub const MAX_MESSAGE: usize = 4 << 20;
/// The most bytes of a stream in one frame.
pub const MAX_DATA: usize = 256 << 10;
/// How much input a client may send to a command before it is granted more.
pub const FIRST_WINDOW: usize = 64 << 10;
const HEADER: usize = 9;
/// How much is read at once from a stream that has not sent much so far.
const FIRST_READ: usize = 4 << 10;

/// One of a command's standard streams.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stream {
    Stdin,
    Stdout,
    Stderr,
}

/// What a frame holds.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Frame<'a> {
    /// An [`Ask`] or a [`Tell`], in JSON.
    Message(&'a [u8]),
    Data(Stream, &'a [u8]),
    /// The other end may send this many more bytes of data on the channel.
    Window(u32),
}

impl Frame<'_> {
    /// Appends the frame to `bytes`.
    pub fn encode(&self, channel: u32, bytes: &mut Vec<u8>) {
        let count;
        let (kind, body) = match *self {
            Self::Message(body) => (b'm', body),
            Self::Data(stream, body) => (kind_of(stream), body),
            Self::Window(more) => {
                count = more.to_be_bytes();
                (b'w', &count[..])
            }
        };
        bytes.extend(header(kind, channel, body.len()));
        bytes.extend_from_slice(body);
    }
}

fn kind_of(stream: Stream) -> u8 {
    match stream {
        Stream::Stdin => b'i',
        Stream::Stdout => b'o',
        Stream::Stderr => b'e',
    }
}

fn header(kind: u8, channel: u32, length: usize) -> [u8; HEADER] {
    let mut header = [kind; HEADER];
    header[1..5].copy_from_slice(&channel.to_be_bytes());
    header[5..].copy_from_slice(&(length as u32).to_be_bytes());
    header
}

/// What goes before `length` bytes of a stream, for a writer that would rather not copy them.
pub fn data_header(stream: Stream, channel: u32, length: usize) -> [u8; HEADER] {
    header(kind_of(stream), channel, length)
}

/// The frame that carries a message.
pub fn encode(channel: u32, message: &impl Serialize) -> Result<Vec<u8>> {
    let body = serde_json::to_vec(message)?;
    ensure!(
        body.len() <= MAX_MESSAGE,
        "the command and its environment are longer than {} MiB: pass the data in a file",
        MAX_MESSAGE >> 20
    );
    let mut bytes = Vec::with_capacity(HEADER + body.len());
    Frame::Message(&body).encode(channel, &mut bytes);
    Ok(bytes)
}

/// The message in a [`Frame::Message`].
pub fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    serde_json::from_slice(body).context("a message of the sandbox protocol is malformed")
}

/// The length of the body after a header, which is checked before any room is made for it.
fn body_length(header: &[u8; HEADER]) -> Result<usize> {
    let length = u32::from_be_bytes([header[5], header[6], header[7], header[8]]) as usize;
    let allowed = match header[0] {
        b'm' => 0..=MAX_MESSAGE,
        b'i' | b'o' | b'e' => 0..=MAX_DATA,
        b'w' => 4..=4,
        _ => {
            bail!("expected a frame of the sandbox protocol, and got \"{}\"", header.escape_ascii())
        }
    };
    ensure!(allowed.contains(&length), "a frame of {length} bytes is outside the protocol's limit");
    Ok(length)
}

/// Reads one frame, header and all, and not a byte more. `None` means that the stream had ended.
pub fn read_one(mut source: impl Read) -> Result<Option<Vec<u8>>> {
    let mut bytes = Vec::new();
    source.by_ref().take(HEADER as u64).read_to_end(&mut bytes)?;
    if bytes.is_empty() {
        return Ok(None);
    }
    let length = body_length(bytes.first_chunk().context("the stream ends inside a frame")?)?;
    source.take(length as u64).read_to_end(&mut bytes)?;
    ensure!(bytes.len() == HEADER + length, "the stream ends inside a frame");
    Ok(Some(bytes))
}

/// Cuts a stream into frames, however its bytes arrive.
#[derive(Default)]
pub struct Decoder {
    buffer: Vec<u8>,
    /// What has been read and not yet taken is `buffer[start..end]`.
    start: usize,
    end: usize,
}

impl From<Vec<u8>> for Decoder {
    /// One that has read these bytes.
    fn from(buffer: Vec<u8>) -> Self {
        Self { start: 0, end: buffer.len(), buffer }
    }
}

impl Decoder {
    /// Reads once, when [`Self::frame`] has no more to give. 0 means that the stream has ended.
    pub fn read(&mut self, mut source: impl Read) -> io::Result<usize> {
        let was_full = self.end == self.buffer.len();
        self.buffer.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        // It grows with what really arrives, never with what a header claims.
        if was_full && (self.buffer.len() < 2 * MAX_DATA || self.end == self.buffer.len()) {
            self.buffer.resize((2 * self.buffer.len()).max(FIRST_READ), 0);
        }
        let count = source.read(&mut self.buffer[self.end..])?;
        self.end += count;
        Ok(count)
    }

    /// Whether [`Self::frame`] would give a frame or an error.
    pub fn has_frame(&self) -> bool {
        !matches!(self.whole(), Ok(None))
    }

    /// The length of the next frame's body, if all of it is here.
    fn whole(&self) -> Result<Option<usize>> {
        let waiting = &self.buffer[self.start..self.end];
        let length = waiting.first_chunk().map(body_length).transpose()?;
        Ok(length.filter(|length| HEADER + length <= waiting.len()))
    }

    /// Takes the next frame, with its channel, if all of it is here.
    pub fn frame(&mut self) -> Result<Option<(u32, Frame<'_>)>> {
        let Some(length) = self.whole()? else { return Ok(None) };
        let (header, body) = self.buffer[self.start..][..HEADER + length].split_at(HEADER);
        self.start += HEADER + length;
        let number = |bytes: &[u8]| u32::from_be_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]);
        let frame = match header[0] {
            b'm' => Frame::Message(body),
            b'i' => Frame::Data(Stream::Stdin, body),
            b'o' => Frame::Data(Stream::Stdout, body),
            b'e' => Frame::Data(Stream::Stderr, body),
            _ => Frame::Window(number(body)),
        };
        Ok(Some((number(&header[1..]), frame)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Gives its bytes in pieces of random sizes.
    struct Pieces<'a>(&'a [u8], fastrand::Rng);

    impl Read for Pieces<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            let most = if self.1.bool() { 12 } else { 1 << 20 };
            let count = self.1.usize(1..most).min(buffer.len());
            self.0.read(&mut buffer[..count])
        }
    }

    #[test]
    fn frames_come_out_as_they_went_in_however_the_stream_is_cut() {
        for seed in 0..40 {
            let mut random = fastrand::Rng::with_seed(seed);
            let content: Vec<u8> = (0..MAX_DATA * 3).map(|at| (at % 251) as u8).collect();
            let sent: Vec<(u32, Frame)> = (0..20)
                .map(|_| {
                    let frame = match random.u8(..4) {
                        0 => Frame::Message(&content[..random.usize(..content.len())]),
                        1 => Frame::Data(Stream::Stdout, &content[..random.usize(..=MAX_DATA)]),
                        2 => Frame::Data(Stream::Stdin, &content[..random.usize(..3)]),
                        _ => Frame::Window(random.u32(..)),
                    };
                    (random.u32(..), frame)
                })
                .collect();
            let mut bytes = Vec::new();
            sent.iter().for_each(|(channel, frame)| frame.encode(*channel, &mut bytes));
            let (mut source, mut decoder) = (Pieces(&bytes, random), Decoder::default());
            let mut expected = sent.iter();
            while decoder.read(&mut source).unwrap() > 0 {
                while let Some(frame) = decoder.frame().unwrap() {
                    assert!(Some(&frame) == expected.next(), "seed {seed}");
                }
            }
            assert_eq!(expected.count(), 0, "seed {seed}");
        }
    }

    #[test]
    fn a_frame_past_its_limit_is_refused_by_its_header() {
        for (kind, length) in [(b'm', MAX_MESSAGE + 1), (b'o', MAX_DATA + 1), (b'w', 3), (b'?', 0)]
        {
            let bytes = header(kind, 1, length);
            assert!(Decoder::from(bytes.to_vec()).frame().is_err());
            assert!(read_one(&bytes[..]).is_err());
        }
    }

    #[test]
    fn a_header_alone_takes_no_memory() {
        let mut decoder = Decoder::default();
        let bytes = header(b'm', 0, MAX_MESSAGE);
        bytes.chunks(1).for_each(|byte| assert_eq!(decoder.read(byte).unwrap(), 1));
        assert_eq!((decoder.has_frame(), decoder.buffer.len()), (false, FIRST_READ));
    }

    #[test]
    fn reading_one_frame_leaves_the_rest() {
        let first = encode(0, &Ask::Keep).unwrap();
        let mut source = &[&first[..], b"rest"].concat()[..];
        assert_eq!(read_one(&mut source).unwrap(), Some(first));
        assert_eq!(source, b"rest");
    }
}
