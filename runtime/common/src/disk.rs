//! Files that are replaced at one stroke, and that carry a format version.

use std::fmt;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Error, Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The format of every JSON file that is stored through here.
const VERSION: u32 = 1;

#[derive(Serialize)]
struct Versioned<'a, T> {
    version: u32,
    #[serde(flatten)]
    body: &'a T,
}

/// The `version` of a JSON object. DAGO writes it first, so a long one need not be read for it.
pub fn version_of(json: &[u8]) -> serde_json::Result<u32> {
    #[derive(serde::Deserialize)]
    struct Version {
        version: u32,
    }
    match json.strip_prefix(b"{\"version\":") {
        Some([digit @ b'1'..=b'9', b',', ..]) => Ok((digit - b'0').into()),
        _ => serde_json::from_slice(json).map(|Version { version }| version),
    }
}

/// A stored file that is no longer as it was written.
#[derive(Debug)]
pub struct Damaged {
    pub path: PathBuf,
    pub why: String,
    pub fix: &'static str,
}

impl Damaged {
    /// Gives an error that is damage another `fix`.
    pub fn mended_by(fix: &'static str) -> impl Fn(Error) -> Error {
        move |error| {
            error.downcast().map_or_else(|other| other, |found| Self { fix, ..found }.into())
        }
    }
}

impl std::error::Error for Damaged {}

impl fmt::Display for Damaged {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} is damaged ({}); {}", self.path.display(), self.why, self.fix)
    }
}

/// `None` if there is no such file.
pub fn load<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let read = fs::read(path).map(Some).or_else(ignore_absence);
    let Some(bytes) = read.map_err(|error| unreadable(path, error))? else { return Ok(None) };
    let damaged = |why: serde_json::Error| Damaged {
        path: path.to_owned(),
        why: format!("{:.200}", why.to_string()),
        fix: "restore it from a backup, or remove it",
    };
    let (version, shown) = (version_of(&bytes).map_err(damaged)?, path.display());
    ensure!(
        version <= VERSION,
        "{shown} has format {version}, from a later DAGO; upgrade this one"
    );
    Ok(Some(serde_json::from_slice(&bytes).map_err(damaged)?))
}

pub fn unreadable(path: &Path, error: io::Error) -> Error {
    let error = match error.kind() {
        kind @ ErrorKind::PermissionDenied => io::Error::new(
            kind,
            format!("{error}; give it back to the account with chown and chmod"),
        ),
        _ => error,
    };
    Error::new(error).context(format!("can't read {}", path.display()))
}

/// Names `path` in the error of a change to it.
pub fn writing<T>(path: &Path, outcome: io::Result<T>) -> Result<T> {
    let advise = |error: io::Error| match error.kind() {
        kind @ ErrorKind::ReadOnlyFilesystem => {
            io::Error::new(kind, "its file system is read-only; have it mounted writable again")
        }
        _ => error,
    };
    outcome.map_err(advise).with_context(|| format!("can't write {}", path.display()))
}

/// Replaces the file at one stroke, and returns once that is on disk. One writer at a time.
pub fn store(path: &Path, body: &impl Serialize) -> Result<()> {
    store_bytes(path, &serde_json::to_vec(&Versioned { version: VERSION, body })?)
}

/// [`store`] without the wait, for what may be lost.
pub fn replace(path: &Path, body: &impl Serialize) -> Result<()> {
    write(path, &serde_json::to_vec(&Versioned { version: VERSION, body })?, |_| Ok(()))
}

/// [`store`] for bytes as they are.
pub fn store_bytes(path: &Path, bytes: &[u8]) -> Result<()> {
    write(path, bytes, File::sync_all)?;
    writing(path, path.parent().map_or(Ok(()), sync))
}

fn write(path: &Path, bytes: &[u8], settle: fn(&File) -> io::Result<()>) -> Result<()> {
    let new = path.with_extension("new");
    let write = || {
        let mut file = File::create(&new)?;
        file.write_all(bytes)?;
        settle(&file)?;
        fs::rename(&new, path)
    };
    writing(path, write().inspect_err(|_| drop(remove(&new))))
}

pub fn make_private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

pub fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

pub fn remove(path: &Path) -> io::Result<()> {
    fs::remove_file(path).or_else(ignore_absence)
}

pub fn ignore_absence<T: Default>(error: io::Error) -> io::Result<T> {
    if error.kind() == ErrorKind::NotFound { Ok(T::default()) } else { Err(error) }
}

/// The names in a folder; none if it is absent.
pub fn names(folder: &Path) -> io::Result<Vec<String>> {
    let name =
        |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
    fs::read_dir(folder).and_then(|entries| entries.map(name).collect()).or_else(ignore_absence)
}

/// Whether `error` came of a full disk or quota.
pub fn is_disk_full(error: &anyhow::Error) -> bool {
    let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
    causes.any(|cause| matches!(cause.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded))
}

/// Makes the folder if need be. Other processes wait until the file that comes back is dropped.
pub fn lock_folder(path: &Path) -> Result<File> {
    let lock = || -> io::Result<File> {
        if !path.exists() {
            make_private_folder(path)?;
            path.parent().map(sync).transpose()?;
        }
        let folder = File::open(path)?;
        folder.lock().map(|()| folder)
    };
    lock().with_context(|| format!("can't lock {}", path.display()))
}

/// A file with no name, for bytes that are not to be stored.
pub fn in_memory() -> io::Result<File> {
    Ok(rustix::fs::memfd_create("dago", rustix::fs::MemfdFlags::CLOEXEC)?.into())
}

/// A file with no name for a copy of `file`: on its disk, or in memory if that is where it is.
pub fn temporary_beside(file: &File) -> io::Result<File> {
    let path =
        std::fs::read_link(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(file)))?;
    match path.parent().filter(|folder| *folder != Path::new("/") && folder.is_dir()) {
        Some(folder) => tempfile::tempfile_in(folder),
        None => in_memory(),
    }
}

/// What has been accepted is not given up for a full disk: `write` is tried until there is room.
pub fn retry_while_full<T>(mut write: impl FnMut() -> Result<T>) -> Result<T> {
    loop {
        match write() {
            Err(error) if is_disk_full(&error) => {
                crate::wait::sleep(Duration::from_secs(1), &mut crate::wait::until_interrupted)?;
            }
            outcome => return outcome,
        }
    }
}
