//! Reads a file or a tree into records. Only the top is followed if it is a link, and nothing is
//! opened in a way that could wait.

use std::collections::hash_map::{self, HashMap};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, Stat};
use rustix::io::Errno;

use super::{Entry, Kind, MAX_PATH, OPAQUE, OPAQUE_ATTRIBUTE, Problem, Record};

const CHUNK: usize = 256 << 10;

/// Whether a path below the top stays behind, given whether it is a folder.
type Skips<'a> = &'a dyn Fn(&Path, bool) -> bool;

/// Writes the records of `source`, up to [`Record::End`]. What can't be read becomes a
/// [`Record::Problem`] and is also given to `noticed`, so only a failed write is an error.
///
/// The holes of sparse files are sent as zeros. A file that would take them past `max_holes` is a problem.
pub fn send(
    source: &Path,
    (max_holes, skips): (u64, Skips),
    output: &mut impl Write,
    noticed: impl FnMut(&Problem),
) -> io::Result<()> {
    send_as(false, source, (max_holes, skips), output, noticed)
}

/// As [`send`], for a layer of an overlay: with its whiteouts, opaque folders and original modes.
pub fn send_layer(source: &Path, output: &mut impl Write) -> io::Result<()> {
    send_as(true, source, (u64::MAX, &|_, _| false), output, |_| {})
}

fn send_as(
    is_layer: bool,
    source: &Path,
    (mut max_holes, skips): (u64, Skips),
    output: &mut impl Write,
    mut noticed: impl FnMut(&Problem),
) -> io::Result<()> {
    let (mut first_names, mut buffer) = (HashMap::new(), vec![0; CHUNK]);
    walk(source, skips, &mut |path, found| {
        let opened = match &found {
            Ok(Found::Folder(folder, _)) if is_layer => Some(*folder),
            Ok(Found::File(file, _)) if is_layer => Some(file.as_fd()),
            _ => None,
        };
        let original = opened.and_then(super::original_mode).map(|[mode, ..]| mode);
        let opaque = if opened.is_some_and(is_opaque) { OPAQUE } else { 0 };
        let entry = |kind, status: &Stat| {
            let time = (status.st_mtime, status.st_mtime_nsec as u32);
            let mode = original.unwrap_or(status.st_mode & 0o7777) | opaque;
            Record::Entry(Entry { path: path.into(), kind, mode, time })
        };
        let error = match found {
            Ok(Found::Folder(_, status)) => return entry(Kind::Folder, &status).write(output),
            Ok(Found::Link(target, status)) => {
                return entry(Kind::Link(target), &status).write(output);
            }
            Ok(Found::File(_, status)) if holes(&status) > max_holes => Some(Errno::FBIG),
            Ok(Found::File(file, status)) => {
                if status.st_nlink > 1 {
                    match first_names.entry((status.st_dev, status.st_ino)) {
                        hash_map::Entry::Occupied(first) => {
                            let first = PathBuf::clone(first.get());
                            return entry(Kind::HardLink(first), &status).write(output);
                        }
                        hash_map::Entry::Vacant(free) => drop(free.insert(path.into())),
                    }
                }
                max_holes -= holes(&status);
                let size = status.st_size as u64;
                entry(Kind::File(size), &status).write(output)?;
                match send_content(file, size, &mut buffer, output)? {
                    None => return Ok(()),
                    error => error,
                }
            }
            Ok(Found::Other(status)) if is_layer && is_whiteout(&status) => {
                return entry(Kind::Whiteout, &status).write(output);
            }
            Ok(Found::Other(_)) => None,
            Err(error) => Some(error),
        };
        let problem = Problem { path: path.into(), error };
        noticed(&problem);
        Record::Problem(problem).write(output)
    })?;
    Record::End.write(output)
}

/// How many bytes the files of `source` have.
pub fn total(source: &Path, skips: Skips) -> u64 {
    let mut total = 0_u64;
    let _: io::Result<()> = walk(source, skips, &mut |_, found| {
        if let Ok(Found::File(_, status)) = found {
            total = total.saturating_add(status.st_size as u64);
        }
        Ok(())
    });
    total
}

/// Writes exactly `size` bytes. If the file has fewer, the rest are zeros and the cause is returned.
fn send_content(
    mut file: File,
    mut size: u64,
    buffer: &mut [u8],
    output: &mut impl Write,
) -> io::Result<Option<Errno>> {
    while size > 0 {
        let wanted = size.min(buffer.len() as u64) as usize;
        let error = match file.read(&mut buffer[..wanted]) {
            Ok(0) => Errno::NODATA,
            Ok(count) => {
                output.write_all(&buffer[..count])?;
                size -= count as u64;
                continue;
            }
            Err(error) => Errno::from_io_error(&error).unwrap_or(Errno::IO),
        };
        io::copy(&mut io::repeat(0).take(size), output)?;
        return Ok(Some(error));
    }
    Ok(None)
}

fn holes(status: &Stat) -> u64 {
    (status.st_size as u64).saturating_sub(status.st_blocks as u64 * 512)
}

fn is_opaque(folder: BorrowedFd) -> bool {
    let mut value = [0];
    rustix::fs::fgetxattr(folder, OPAQUE_ATTRIBUTE, &mut value[..]).is_ok() && value == *b"y"
}

fn is_whiteout(status: &Stat) -> bool {
    FileType::from_raw_mode(status.st_mode) == FileType::CharacterDevice && status.st_rdev == 0
}

enum Found<Folder> {
    Folder(Folder, Stat),
    File(File, Stat),
    Link(PathBuf, Stat),
    Other(Stat),
}

/// A folder whose entries are being visited.
struct Level {
    folder: OwnedFd,
    path: PathBuf,
    /// Those still to visit, the last first.
    entries: Vec<(OsString, FileType)>,
}

type Visitor<'a> = dyn FnMut(&Path, Result<Found<BorrowedFd>, Errno>) -> io::Result<()> + 'a;

fn walk(source: &Path, skips: Skips, visit: &mut Visitor) -> io::Result<()> {
    let mut levels: Vec<Level> = Vec::new();
    let top = rustix::fs::stat(source).and_then(|status| {
        open(CWD, source.as_os_str(), FileType::from_raw_mode(status.st_mode), OFlags::empty())
    });
    let mut next = (PathBuf::new(), top);
    loop {
        let (path, opened) = next;
        let found = match opened {
            Ok(Found::Folder(folder, status)) => match list(&folder) {
                Ok(entries) => {
                    levels.push(Level { entries, folder, path: path.clone() });
                    Ok(Found::Folder(levels[levels.len() - 1].folder.as_fd(), status))
                }
                Err(error) => Err(error),
            },
            Ok(Found::File(file, status)) => Ok(Found::File(file, status)),
            Ok(Found::Link(target, status)) => Ok(Found::Link(target, status)),
            Ok(Found::Other(status)) => Ok(Found::Other(status)),
            Err(error) => Err(error),
        };
        visit(&path, found)?;
        next = loop {
            let Some(level) = levels.last_mut() else { return Ok(()) };
            let Some((name, kind)) = level.entries.pop() else {
                levels.pop();
                continue;
            };
            let path = level.path.join(&name);
            if skips(&path, kind.is_dir()) {
                continue;
            } else if path.as_os_str().len() > MAX_PATH {
                break (level.path.clone(), Err(Errno::NAMETOOLONG));
            }
            break (path, open(level.folder.as_fd(), &name, kind, OFlags::NOFOLLOW));
        };
    }
}

/// `kind` is what it was a moment ago. What counts is what has been opened.
fn open(
    folder: BorrowedFd,
    name: &OsStr,
    kind: FileType,
    flags: OFlags,
) -> Result<Found<OwnedFd>, Errno> {
    let status = || rustix::fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW);
    let kind = match kind {
        FileType::Unknown => FileType::from_raw_mode(status()?.st_mode),
        known => known,
    };
    match kind {
        FileType::Symlink => {
            let target = rustix::fs::readlinkat(folder, name, Vec::new())?;
            Ok(Found::Link(OsString::from_vec(target.into_bytes()).into(), status()?))
        }
        FileType::Directory | FileType::RegularFile => {
            let flags =
                flags | OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
            let opened = rustix::fs::openat(folder, name, flags, Mode::empty())?;
            let status = rustix::fs::fstat(&opened)?;
            Ok(match FileType::from_raw_mode(status.st_mode) {
                FileType::Directory => Found::Folder(opened, status),
                FileType::RegularFile => Found::File(opened.into(), status),
                _ => Found::Other(status),
            })
        }
        _ => status().map(Found::Other),
    }
}

fn list(folder: &OwnedFd) -> Result<Vec<(OsString, FileType)>, Errno> {
    let mut entries = Vec::new();
    for entry in Dir::read_from(folder)? {
        let entry = entry?;
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        if super::is_name(name) {
            entries.push((name.to_owned(), entry.file_type()));
        }
    }
    entries.sort_unstable_by(|one, other| other.0.cmp(&one.0));
    Ok(entries)
}
