//! Files that are replaced at one stroke, and that carry a format version.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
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

/// `None` if there is no such file.
pub fn load<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let read = || -> Result<Option<T>> {
        let bytes = match fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            bytes => bytes?,
        };
        let version = version_of(&bytes)?;
        ensure!(version <= VERSION, "it has format {version}, from a later DAGO; upgrade this one");
        Ok(serde_json::from_slice(&bytes)?)
    };
    read().with_context(|| format!("can't read {}", path.display()))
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
    path.parent().map(sync).transpose()?;
    Ok(())
}

fn write(path: &Path, bytes: &[u8], settle: fn(&File) -> io::Result<()>) -> Result<()> {
    let new = path.with_extension("new");
    let write = || {
        let mut file = File::create(&new)?;
        file.write_all(bytes)?;
        settle(&file)?;
        fs::rename(&new, path)
    };
    write()
        .inspect_err(|_| drop(remove(&new)))
        .with_context(|| format!("can't write {}", path.display()))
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
