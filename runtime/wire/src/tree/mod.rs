//! A file or a tree as a stream of records, for copies into and out of a sandbox.
//!
//! A record is its kind (1 byte), a mode (4), a time in seconds (8) and nanoseconds (4), the length
//! of its path (4) and of its content (8), then the path and the content. Unlike tar it has one way
//! to say each thing, so it needs no confined reader, and it can tell of a file that was unreadable.

mod extract;
mod walk;

use std::ffi::{OsStr, OsString};
use std::io::{self, BufRead, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::io::Errno;

pub use extract::{Extractor, Place};
pub use walk::{send, send_layer, total};

/// The longest path, link target or text of a problem.
pub const MAX_PATH: usize = 4096;
/// In the mode of a layer's folder: it hides what lower layers have there.
pub const OPAQUE: u32 = 1 << 16;
/// The extended attribute by which overlayfs knows such a folder.
pub const OPAQUE_ATTRIBUTE: &str = "user.overlay.opaque";
/// In a stored layer, holds `MODE UID GID` of what has been opened to all. The mode is in octal.
pub const MODE_ATTRIBUTE: &str = "user.dago.mode";
const HEADER: usize = 29;

/// One record. A file's content follows it in the stream.
#[derive(Debug, Clone, PartialEq)]
pub enum Record {
    Entry(Entry),
    Problem(Problem),
    /// How many bytes of files will follow.
    Total(u64),
    /// Without it, the stream was cut short.
    End,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Entry {
    /// Below what is copied, which itself has the empty path.
    pub path: PathBuf,
    pub kind: Kind,
    pub mode: u32,
    /// When it was last changed: seconds since 1970, and nanoseconds.
    pub time: (i64, u32),
}

#[derive(Debug, Clone, PartialEq)]
pub enum Kind {
    Folder,
    /// With its size.
    File(u64),
    /// With its target.
    Link(PathBuf),
    /// One more name for the file at this earlier path.
    HardLink(PathBuf),
    /// Only in a layer: it hides what lower layers have at this path.
    Whiteout,
}

/// Why something was not copied.
#[derive(Debug, Clone, PartialEq)]
pub struct Problem {
    pub path: PathBuf,
    /// `None` for what is left out by design, such as a socket.
    pub error: Option<Errno>,
}

impl Problem {
    pub fn new(path: &Path, error: Errno) -> Self {
        Self { path: path.into(), error: Some(error) }
    }

    pub fn is_for_want_of_room(&self) -> bool {
        matches!(self.error, Some(Errno::NOSPC | Errno::DQUOT))
    }
}

/// What an error says about a path, in words that follow the path.
pub fn cause(error: Errno) -> String {
    match error {
        Errno::NOENT => "is not there".into(),
        Errno::ISDIR => "is a folder".into(),
        Errno::NOTDIR => "is not a folder, or lies below a file".into(),
        Errno::ACCESS | Errno::PERM => "is out of reach: no permission".into(),
        Errno::ROFS => "is out of reach: no permission to write on a read-only file system".into(),
        Errno::NOSPC | Errno::DQUOT => {
            "does not fit: the disk, or the sandbox's --storage, is full".into()
        }
        Errno::FBIG => "is too large, or is sparse and larger than the sandbox's storage".into(),
        Errno::NODATA => "got shorter while it was read".into(),
        other => format!("has a problem: {}", io::Error::from(other)),
    }
}

impl Record {
    pub fn write(&self, output: &mut impl Write) -> io::Result<()> {
        let nothing = Path::new("");
        let (kind, mode, time, path, size, content) = match self {
            Self::Entry(Entry { path, kind, mode, time }) => {
                let length = |target: &Path| target.as_os_str().len() as u64;
                let (kind, size, content) = match kind {
                    Kind::Folder => (b'd', 0, nothing),
                    Kind::Whiteout => (b'w', 0, nothing),
                    Kind::File(size) => (b'f', *size, nothing),
                    Kind::Link(target) => (b'l', length(target), target.as_path()),
                    Kind::HardLink(first) => (b'h', length(first), first.as_path()),
                };
                (kind, *mode, *time, path.as_path(), size, content)
            }
            Self::Problem(Problem { path, error }) => {
                let number = error.map_or(0, |error| error.raw_os_error() as u32);
                (b'!', number, (0, 0), path.as_path(), 0, nothing)
            }
            Self::Total(size) => (b't', 0, (0, 0), nothing, *size, nothing),
            Self::End => (b'.', 0, (0, 0), nothing, 0, nothing),
        };
        let path = path.as_os_str().as_bytes();
        let parts: [&[u8]; 8] = [
            &[kind],
            &mode.to_be_bytes(),
            &time.0.to_be_bytes(),
            &time.1.to_be_bytes(),
            &(path.len() as u32).to_be_bytes(),
            &size.to_be_bytes(),
            path,
            content.as_os_str().as_bytes(),
        ];
        parts.iter().try_for_each(|part| output.write_all(part))
    }

    /// Reads a record whose paths are sure to stay below what is copied.
    pub fn read(input: &mut impl Read) -> Result<Self> {
        let mut header = [0; HEADER];
        input.read_exact(&mut header).context("the copy was cut short")?;
        let number = |range: std::ops::Range<usize>| {
            header[range].iter().fold(0, |number, byte| number << 8 | u64::from(*byte))
        };
        let (mode, size) = (number(1..5) as u32, number(21..29));
        let time = (number(5..13) as i64, number(13..17) as u32);
        let path = below(read_path(input, number(17..21))?)?;
        let kind = match header[0] {
            b'd' => Kind::Folder,
            b'w' => Kind::Whiteout,
            b'f' => Kind::File(size),
            b'l' => Kind::Link(read_path(input, size)?),
            b'h' => Kind::HardLink(below(read_path(input, size)?)?),
            b'!' if mode < 4096 => {
                let error = (mode != 0).then(|| Errno::from_raw_os_error(mode as i32));
                return Ok(Self::Problem(Problem { path, error }));
            }
            b't' => return Ok(Self::Total(size)),
            b'.' => return Ok(Self::End),
            _ => bail!("the copy holds a record of an unknown kind"),
        };
        ensure!(time.1 < 1_000_000_000, "the copy holds a time that is not one");
        Ok(Self::Entry(Entry { path, kind, mode, time }))
    }
}

fn read_path(input: &mut impl Read, length: u64) -> Result<PathBuf> {
    ensure!(length <= MAX_PATH as u64, "the copy holds a path of more than {MAX_PATH} bytes");
    let mut bytes = vec![0; length as usize];
    input.read_exact(&mut bytes).context("the copy was cut short")?;
    Ok(OsString::from_vec(bytes).into())
}

/// Whether this is the name of one thing in a folder.
pub fn is_name(name: &OsStr) -> bool {
    let name = name.as_bytes();
    !matches!(name, b"" | b"." | b"..") && !name.contains(&b'/') && !name.contains(&0)
}

fn below(path: PathBuf) -> Result<PathBuf> {
    let bytes = path.as_os_str().as_bytes();
    let mut names = bytes.split(|byte| *byte == b'/').map(OsStr::from_bytes);
    ensure!(
        bytes.is_empty() || names.all(is_name),
        "the copy holds the path \"{}\", which is not below what is copied",
        bytes.escape_ascii()
    );
    Ok(path)
}

/// Hands the next `size` bytes to `take`, straight from the reader's buffer.
pub fn read_content(
    input: &mut impl BufRead,
    mut size: u64,
    mut take: impl FnMut(&[u8]) -> io::Result<()>,
) -> Result<()> {
    while size > 0 {
        let bytes = input.fill_buf()?;
        ensure!(!bytes.is_empty(), "the copy was cut short");
        let count = size.min(bytes.len() as u64) as usize;
        take(&bytes[..count])?;
        input.consume(count);
        size -= count as u64;
    }
    Ok(())
}

/// What [`MODE_ATTRIBUTE`] says.
pub fn original_mode(file: impl AsFd) -> Option<[u32; 3]> {
    let mut text = [0; 40];
    let length = rustix::fs::fgetxattr(file, MODE_ATTRIBUTE, &mut text[..]).ok()?;
    let mut words = str::from_utf8(&text[..length]).ok()?.split(' ');
    let mode = u32::from_str_radix(words.next()?, 8).ok()? & 0o7777;
    Some([mode, words.next()?.parse().ok()?, words.next()?.parse().ok()?])
}

/// Any user may make one.
pub fn make_whiteout(folder: impl AsFd, name: impl rustix::path::Arg) -> Result<(), Errno> {
    rustix::fs::mknodat(folder, name, rustix::fs::FileType::CharacterDevice, 0.into(), 0)
}

/// The name that a copy of `source` gets inside a folder. `None` stands for what a folder holds,
/// as in `project/.`.
pub fn name_of(source: &Path) -> Option<&OsStr> {
    let mut parts = source.as_os_str().as_bytes().rsplit(|byte| *byte == b'/');
    parts.find(|part| !part.is_empty()).map(OsStr::from_bytes).filter(|name| is_name(name))
}

#[cfg(test)]
mod tests;
