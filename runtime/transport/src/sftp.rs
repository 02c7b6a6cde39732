//! Just enough of SFTP version 3 to take uploads. The client sees one folder, which holds the
//! names of what it has uploaded in this session.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};

use anyhow::Result;

use crate::Upload;

const MAX_PACKET: usize = 1 << 20;
/// So many uploads are listed, with names of this length at most, which fits in one packet.
const MAX_LISTED: usize = 100;
const MAX_NAME: usize = 255;

const FILE_HANDLE: &[u8] = b"agent";
const FOLDER_HANDLE: &[u8] = b"folder";

const INIT: u8 = 1;
const VERSION: u8 = 2;
const OPEN: u8 = 3;
const CLOSE: u8 = 4;
const WRITE: u8 = 6;
const LSTAT: u8 = 7;
const SETSTAT: u8 = 9;
const FSETSTAT: u8 = 10;
const OPENDIR: u8 = 11;
const READDIR: u8 = 12;
const REALPATH: u8 = 16;
const STAT: u8 = 17;
const STATUS: u8 = 101;
const HANDLE: u8 = 102;
const NAME: u8 = 104;
const ATTRS: u8 = 105;

const OK: u32 = 0;
const END_OF_FILE: u32 = 1;
const NO_SUCH_FILE: u32 = 2;
const PERMISSION_DENIED: u32 = 3;
const FAILURE: u32 = 4;

const OPEN_FOR_WRITING: u32 = 2;
const HAS_SIZE_AND_MODE: u32 = 1 | 4;

pub fn serve(input: impl Read, output: impl Write, upload: Upload) -> Result<()> {
    let mut session = Session { input, output, taken: VecDeque::new(), is_listed: false };
    loop {
        let mut packet = match session.next() {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(()),
            packet => packet?,
        };
        if packet.kind != OPEN {
            session.answer_other(packet)?;
            continue;
        }
        let name = packet.file_name()?;
        match packet.number()? & OPEN_FOR_WRITING {
            0 => session.status(packet.id, PERMISSION_DENIED, "use `ssh HOST fetch ID`")?,
            _ => session.take_file(packet.id, name, upload)?,
        }
    }
}

struct Packet {
    kind: u8,
    id: u32,
    bytes: Vec<u8>,
    at: usize,
}

impl Packet {
    fn take(&mut self, count: usize) -> io::Result<&[u8]> {
        let field = self.bytes[self.at..].get(..count).ok_or(ErrorKind::InvalidData)?;
        self.at += count;
        Ok(field)
    }

    fn number(&mut self) -> io::Result<u32> {
        Ok(self.take(4)?.iter().fold(0, |number, &byte| number << 8 | u32::from(byte)))
    }

    fn string(&mut self) -> io::Result<&[u8]> {
        let length = self.number()?;
        self.take(length as usize)
    }

    /// The last part of a path. It is empty for the folder.
    fn file_name(&mut self) -> io::Result<String> {
        let path = self.string()?;
        let is_folder = path.iter().all(|byte| b"./~".contains(byte));
        let last =
            path.rsplit(|&byte| byte == b'/').next().filter(|_| !is_folder).unwrap_or_default();
        Ok(String::from_utf8_lossy(&last[..last.len().min(MAX_NAME)]).into_owned())
    }

    fn closes_the_file(&self) -> bool {
        self.kind == CLOSE && self.bytes[self.at..] != string(FOLDER_HANDLE)
    }
}

fn string(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

fn attributes(size: u64, mode: u32) -> Vec<u8> {
    [&HAS_SIZE_AND_MODE.to_be_bytes()[..], &size.to_be_bytes(), &mode.to_be_bytes()].concat()
}

struct Session<R, W> {
    input: R,
    output: W,
    /// Names and sizes. Some clients learn whether an upload worked only by asking for its size.
    taken: VecDeque<(String, u64)>,
    /// Whether the folder has been read since it was opened.
    is_listed: bool,
}

impl<R: Read, W: Write> Session<R, W> {
    fn next(&mut self) -> io::Result<Packet> {
        let mut length = [0; 4];
        self.input.read_exact(&mut length)?;
        let length = u32::from_be_bytes(length) as usize;
        if length > MAX_PACKET {
            return Err(io::Error::other("an SFTP packet is over 1MiB"));
        }
        let mut packet = Packet { kind: 0, id: 0, bytes: vec![0; length], at: 0 };
        self.input.read_exact(&mut packet.bytes)?;
        (packet.kind, packet.id) = (packet.take(1)?[0], packet.number()?);
        Ok(packet)
    }

    fn reply(&mut self, kind: u8, id: u32, body: &[u8]) -> io::Result<()> {
        self.output.write_all(&string(&[&[kind][..], &id.to_be_bytes(), body].concat()))?;
        self.output.flush()
    }

    fn status(&mut self, id: u32, code: u32, words: &str) -> io::Result<()> {
        self.reply(
            STATUS,
            id,
            &[&code.to_be_bytes()[..], &string(words.as_bytes()), &string(b"en")].concat(),
        )
    }

    fn answer_other(&mut self, mut packet: Packet) -> io::Result<()> {
        let id = packet.id;
        match packet.kind {
            // The version stands where other packets have their ID.
            INIT => self.reply(VERSION, 3, &[]),
            REALPATH => {
                let one_name = [&1u32.to_be_bytes()[..], &string(b"/"), &string(b"/"), &[0; 4]];
                self.reply(NAME, id, &one_name.concat())
            }
            STAT | LSTAT | OPENDIR => {
                let name = packet.file_name()?;
                match self.taken.iter().find(|(taken, _)| *taken == name) {
                    _ if name.is_empty() && packet.kind == OPENDIR => {
                        self.is_listed = false;
                        self.reply(HANDLE, id, &string(FOLDER_HANDLE))
                    }
                    _ if name.is_empty() => {
                        self.reply(ATTRS, id, &attributes(0, libc::S_IFDIR | 0o700))
                    }
                    Some(&(_, size)) if packet.kind != OPENDIR => {
                        self.reply(ATTRS, id, &attributes(size, libc::S_IFREG | 0o600))
                    }
                    _ => self.status(id, NO_SUCH_FILE, "no such file; `ssh HOST ls` lists uploads"),
                }
            }
            READDIR if self.is_listed || self.taken.is_empty() => self.status(id, END_OF_FILE, ""),
            READDIR => {
                let mut names = (self.taken.len() as u32).to_be_bytes().to_vec();
                for (name, size) in &self.taken {
                    let line = format!("-rw------- 1 dago dago {size:8} Jan  1  1970 {name}");
                    names.extend(
                        [
                            string(name.as_bytes()),
                            string(line.as_bytes()),
                            attributes(*size, libc::S_IFREG | 0o600),
                        ]
                        .concat(),
                    );
                }
                self.is_listed = true;
                self.reply(NAME, id, &names)
            }
            SETSTAT | FSETSTAT | CLOSE => self.status(id, OK, ""),
            _ => self.status(
                id,
                PERMISSION_DENIED,
                "this host only takes agents' archives, one at a time",
            ),
        }
    }

    fn take_file(&mut self, id: u32, name: String, upload: Upload) -> io::Result<()> {
        self.reply(HANDLE, id, &string(FILE_HANDLE))?;
        let mut body = Body { session: self, piece: Default::default(), size: 0, close: None };
        let outcome = upload(&name, &mut body);
        let (size, mut close) = (body.size, body.close);
        self.taken.retain(|(earlier, _)| *earlier != name);
        if outcome.is_ok() {
            self.taken.truncate(MAX_LISTED - 1);
            self.taken.push_front((name, size));
        }
        let (code, words) =
            outcome.map_or_else(|why| (FAILURE, format!("{why:#}")), |()| (OK, String::new()));
        while close.is_none() {
            let packet = self.next()?;
            match packet.kind {
                _ if packet.closes_the_file() => close = Some(packet.id),
                WRITE => self.status(packet.id, FAILURE, &words)?,
                _ => self.answer_other(packet)?,
            }
        }
        close.map_or(Ok(()), |id| self.status(id, code, &words))
    }
}

/// The bytes of the open file. They end at the client's CLOSE, and nowhere else.
struct Body<'a, R, W> {
    session: &'a mut Session<R, W>,
    piece: io::Cursor<Vec<u8>>,
    size: u64,
    /// The ID of the CLOSE, which gets the verdict.
    close: Option<u32>,
}

impl<R: Read, W: Write> Read for Body<'_, R, W> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.close.is_none() && self.piece.position() == self.piece.get_ref().len() as u64 {
            let mut packet = self.session.next()?;
            match packet.kind {
                _ if packet.closes_the_file() => self.close = Some(packet.id),
                WRITE => {
                    packet.string()?;
                    let offset = u64::from(packet.number()?) << 32 | u64::from(packet.number()?);
                    if offset != self.size {
                        let why = "the client writes out of order; turn off its parallel or resumed uploads";
                        self.session.status(packet.id, FAILURE, why)?;
                        return Err(io::Error::other(why));
                    }
                    self.piece = io::Cursor::new(packet.string()?.to_vec());
                    self.size += self.piece.get_ref().len() as u64;
                    self.session.status(packet.id, OK, "")?;
                }
                _ => self.session.answer_other(packet)?,
            }
        }
        self.piece.read(buffer)
    }
}
