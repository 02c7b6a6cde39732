//! What the shim's tars and the scanner's have in common: bounds, times and notes.

use std::ffi::OsStr;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use rustix::fs::{Timespec, Timestamps, UTIME_OMIT};
use tar::{Builder, EntryType, Header};

/// Files, folders and links, with the folders that names only imply.
pub const MAX_ENTRIES: usize = 250_000;
/// Of a path, and of a link's target.
pub const MAX_PATH: usize = 1024;
pub const MAX_DEPTH: usize = 64;

const BILLION: i128 = 1_000_000_000;

/// When a file was last written, in nanoseconds since 1970.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp(i128);

impl Timestamp {
    pub fn new(seconds: i64, nanoseconds: i64) -> Self {
        Self(i128::from(seconds) * BILLION + i128::from(nanoseconds))
    }

    /// Its seconds and nanoseconds.
    pub fn parts(self) -> (i64, u32) {
        (self.0.div_euclid(BILLION) as i64, self.0.rem_euclid(BILLION) as u32)
    }

    pub fn now() -> Self {
        Self(UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as i128)
    }

    pub fn of(file: &impl MetadataExt) -> Self {
        Self::new(file.mtime(), file.mtime_nsec())
    }

    /// `record` is the entry's PAX record `mtime`.
    pub fn of_header(header: &Header, record: Option<&[u8]>) -> Self {
        let whole = || Self::new(header.mtime().unwrap_or(0).try_into().unwrap_or(0), 0);
        record.and_then(Self::parse).unwrap_or_else(whole)
    }

    /// Of an entry that [`append`] wrote.
    pub fn of_entry(entry: &mut tar::Entry<impl Read>) -> io::Result<Self> {
        let record = entry.pax_extensions()?.and_then(|mut records| records.next()).transpose()?;
        let record = record.map(|record| record.value_bytes().to_owned());
        Ok(Self::of_header(entry.header(), record.as_deref()))
    }

    fn parse(text: &[u8]) -> Option<Self> {
        let text = str::from_utf8(text).ok()?;
        let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
        let sign = if whole.starts_with('-') { -1 } else { 1 };
        let nanoseconds: u32 = format!("{fraction:0<9.9}").parse().ok()?;
        let seconds = whole.parse::<i64>().ok()?.max(i64::MIN + 1);
        Some(Self::new(seconds, sign * i64::from(nanoseconds)))
    }

    fn text(self) -> String {
        let (sign, size) = (if self.0 < 0 { "-" } else { "" }, self.0.abs());
        format!("{sign}{}.{:09}", size / BILLION, size % BILLION)
    }

    fn seconds(self) -> i64 {
        self.0.div_euclid(BILLION) as i64
    }

    /// What a tar header holds of it, and so all that the first release passes on.
    pub fn coarse(self) -> Self {
        Self::new(self.seconds().clamp(0, u32::MAX.into()), 0)
    }

    /// For `utimensat`.
    pub fn as_mtime(self) -> Timestamps {
        let (tv_sec, tv_nsec) = (self.seconds(), self.0.rem_euclid(BILLION) as _);
        Timestamps {
            last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
            last_modification: Timespec { tv_sec, tv_nsec },
        }
    }
}

/// A header for [`append`], with no size.
pub fn header(kind: EntryType, mode: u32) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode & 0o777);
    header.set_uid(0);
    header.set_gid(0);
    header.set_size(0);
    header
}

/// Writes one entry, after a PAX record if its header can't hold the time.
pub fn append(
    tar: &mut Builder<impl Write>,
    (mut header, mtime): (Header, Timestamp),
    path: &Path,
    target: Option<&Path>,
    body: impl Read,
) -> io::Result<()> {
    if mtime != mtime.coarse() {
        tar.append_pax_extensions([("mtime", mtime.text().as_bytes())])?;
    }
    header.set_mtime(mtime.coarse().seconds() as u64);
    match target {
        Some(target) => tar.append_link(&mut header, path, target),
        None => tar.append_data(&mut header, path, body),
    }
}

/// What the archive of a visit's end says besides its files.
///
/// Each is a comment in a PAX global header, which the first release passes over and no signature
/// covers.
#[derive(Debug, Clone, PartialEq)]
pub enum Note {
    /// Comes first, with the jail's clock. Only an archive that has it has the other notes.
    Packed(Timestamp),
    /// It went in with this time, and is no longer there, or is of another type now.
    Gone(PathBuf, Timestamp),
    /// A link that the run made, and that may point out of the home.
    Link(PathBuf, Timestamp, PathBuf),
    /// A socket or a FIFO.
    Special(PathBuf),
    /// This, or something in it, is beyond an archive's bounds.
    LeftBehind(PathBuf),
}

impl Note {
    /// `None` if `entry`, a global header, is no note. The path is not checked.
    pub fn read(entry: impl Read) -> io::Result<Option<Self>> {
        let mut record = Vec::new();
        entry.take(3 * MAX_PATH as u64).read_to_end(&mut record)?;
        let fields: Vec<&[u8]> = record.split(|&byte| byte == 0).collect();
        let [_, tag, time, path, target, b"\n"] = fields[..] else { return Ok(None) };
        let [path, target] = [path, target].map(|bytes| OsStr::from_bytes(bytes).into());
        Ok(Timestamp::parse(time).and_then(|time| match tag {
            b"packed" => Some(Self::Packed(time)),
            b"gone" => Some(Self::Gone(path, time)),
            b"link" => Some(Self::Link(path, time, target)),
            b"special" => Some(Self::Special(path)),
            b"left" => Some(Self::LeftBehind(path)),
            _ => None,
        }))
    }

    pub fn path(&self) -> Option<&Path> {
        match self {
            Self::Packed(_) => None,
            Self::Gone(path, _) | Self::Link(path, ..) => Some(path),
            Self::Special(path) | Self::LeftBehind(path) => Some(path),
        }
    }

    pub fn write(&self, tar: &mut Builder<impl Write>) -> io::Result<()> {
        let (tag, time, target) = match self {
            Self::Packed(time) => ("packed", *time, None),
            Self::Gone(_, time) => ("gone", *time, None),
            Self::Link(_, time, target) => ("link", *time, Some(&**target)),
            Self::Special(_) => ("special", Timestamp(0), None),
            Self::LeftBehind(_) => ("left", Timestamp(0), None),
        };
        let [path, target] =
            [self.path(), target].map(|path| path.map_or(&[][..], |to| to.as_os_str().as_bytes()));
        let start = format!(" comment=dago\0{tag}\0{}", time.text());
        let rest = [start.as_bytes(), path, target, b"\n"].join(&0);
        // A record starts with its length, which counts its own digits.
        let digits = |number: usize| number.to_string().len();
        let length = rest.len() + digits(rest.len() + digits(rest.len()));
        let mut header = header(EntryType::XGlobalHeader, 0);
        header.set_size(length as u64);
        tar.append_data(&mut header, "note", length.to_string().as_bytes().chain(&rest[..]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_read_as_pax_writes_it() {
        for (text, time) in [
            ("1.5", Timestamp::new(1, 500_000_000)),
            ("7", Timestamp::new(7, 0)),
            ("-0.25", Timestamp::new(-1, 750_000_000)),
            ("9999999999.0123456789", Timestamp::new(9_999_999_999, 12_345_678)),
        ] {
            assert_eq!(Timestamp::parse(text.as_bytes()), Some(time));
            assert_eq!(Timestamp::parse(time.text().as_bytes()), Some(time));
        }
        for text in ["", "1.-5", "1e3", "99999999999999999999"] {
            assert_eq!(Timestamp::parse(text.as_bytes()), None);
        }
    }
}
