//! The mounts that this process sees.

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

pub(crate) struct Mount {
    pub device: PathBuf,
    /// The folder of the file system that it shows.
    pub root: PathBuf,
    pub point: PathBuf,
}

pub(crate) fn read() -> io::Result<Vec<Mount>> {
    std::fs::read("/proc/self/mountinfo").map(|table| parse(&table))
}

pub(crate) fn parse(table: &[u8]) -> Vec<Mount> {
    let mount = |line: &[u8]| {
        let mut fields = line.split(|&byte| byte == b' ').skip(2).map(unescape);
        Some(Mount { device: fields.next()?, root: fields.next()?, point: fields.next()? })
    };
    table.split(|&byte| byte == b'\n').filter_map(mount).collect()
}

/// The kernel writes a space, a tab, a line feed or a backslash as `\` and three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut pieces = field.split(|&byte| byte == b'\\');
    let mut bytes = pieces.next().unwrap_or_default().to_vec();
    for (digits, rest) in pieces.filter_map(|piece| piece.split_at_checked(3)) {
        bytes.push(digits.iter().fold(0, |byte, digit| byte << 3 | (digit & 7)));
        bytes.extend(rest);
    }
    OsString::from_vec(bytes).into()
}
