//! `audit.log`, and the older files `audit.log.1`, `audit.log.2` and so on.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use dago_common::disk::make_private_folder;
use dago_rules::Auditing;

use super::{Line, VERSION};

fn path(folder: &Path, age: u32) -> PathBuf {
    folder.join(if age == 0 { "audit.log".to_owned() } else { format!("audit.log.{age}") })
}

fn if_present<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

pub(super) fn append(folder: &Path, settings: &Auditing, line: &str) -> io::Result<()> {
    make_private_folder(folder)?;
    let lock = File::open(folder)?;
    lock.lock()?;
    let open = || File::options().read(true).append(true).create(true).open(path(folder, 0));
    let mut file = open()?;
    let mut length = file.metadata()?.len();
    if length > 0 && length + line.len() as u64 > settings.max_size.0 {
        for age in (0..settings.keep).rev() {
            if_present(fs::rename(path(folder, age), path(folder, age + 1)))?;
        }
        (file, length) = (open()?, 0);
    }
    // What a crash left of a line must not spoil the next.
    let mut last = [b'\n'];
    file.read_at(&mut last, length.saturating_sub(1))?;
    let start = if last == [b'\n'] { "" } else { "\n" };
    file.write_all([start, line].concat().as_bytes()).inspect_err(|_| drop(file.set_len(length)))
}

/// Reads the log from its oldest line on, and keeps its place through rotations.
pub struct Reader {
    folder: PathBuf,
    /// The one being read, and those after it.
    files: VecDeque<BufReader<File>>,
    partial: Vec<u8>,
    /// How many lines could not be read.
    pub damaged: u64,
}

impl Reader {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, files: VecDeque::new(), partial: Vec::new(), damaged: 0 }
    }

    /// `None` at the end. A later call may find more.
    pub fn next_line(&mut self) -> Result<Option<Line>> {
        self.read().with_context(|| format!("can't read the log in {}", self.folder.display()))
    }

    fn read(&mut self) -> Result<Option<Line>> {
        loop {
            if let Some(file) = self.files.front_mut() {
                file.read_until(b'\n', &mut self.partial)?;
            }
            if self.partial.ends_with(b"\n") {
                let bytes = std::mem::take(&mut self.partial);
                let version = dago_common::disk::version_of(&bytes).unwrap_or(0);
                ensure!(
                    version <= VERSION,
                    "it has format {version}, from a later DAGO; upgrade this one"
                );
                match serde_json::from_slice(&bytes) {
                    Ok(line) => return Ok(Some(line)),
                    Err(_) => self.damaged += 1,
                }
            } else if self.files.len() > 1 {
                self.files.pop_front();
                self.damaged += u64::from(!std::mem::take(&mut self.partial).is_empty());
            } else if !self.open_newer()? {
                return Ok(None);
            }
        }
    }

    /// Returns whether there are any.
    fn open_newer(&mut self) -> io::Result<bool> {
        let Some(lock) = if_present(File::open(&self.folder))? else { return Ok(false) };
        lock.lock_shared()?;
        let own = self.files.back().map(|file| file.get_ref().metadata()).transpose()?;
        let mut newer = Vec::new();
        for age in 0.. {
            match if_present(File::open(path(&self.folder, age)))? {
                Some(file) if Some(file.metadata()?.ino()) == own.as_ref().map(|own| own.ino()) => {
                    break;
                }
                Some(file) => newer.push(BufReader::new(file)),
                None if age > 0 => break,
                None => {}
            }
        }
        let found = !newer.is_empty();
        self.files.extend(newer.into_iter().rev());
        Ok(found)
    }
}
