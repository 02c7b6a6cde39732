//! The images of one home. Each is a folder with `image.json` and `root/`.
//!
//! An image comes and goes by one rename. A jail holds a shared lock on its folder, and whoever
//! would take it away needs the exclusive one. Work in progress lies in hidden folders, each locked
//! by its maker, so that one without a lock is known to be abandoned.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use dago_common::disk::{Damaged, make_private_folder};
use dago_common::grants::ImageName;
use rustix::fs::{CWD, RenameFlags};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::tree::{Limits, Tree};

const FORMAT: u64 = 1;
const RECORD: &str = "image.json";
const ROOT: &str = "root";
const WORK: &str = ".work-";

/// What its source says of an image.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Origin {
    pub source: String,
    /// That of its manifest, or else of its configuration or its archive. A recipe has none.
    pub digest: Option<String>,
    pub env: BTreeMap<String, String>,
}

/// `image.json`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Record {
    pub format: u64,
    pub added: String,
    pub size_bytes: u64,
    #[serde(flatten)]
    pub origin: Origin,
}

/// A stored image. It stays in the store as long as this value lives.
#[derive(Debug)]
pub struct Image {
    pub name: ImageName,
    pub root: PathBuf,
    pub record: Record,
    _lock: File,
}

/// Fails if an image has to stay although no jail has it now.
pub type Guard = Box<dyn Fn(&ImageName) -> Result<()> + Send + Sync>;

pub struct Store(pub PathBuf, pub Guard);

impl Store {
    fn folder(&self, name: &ImageName) -> PathBuf {
        self.0.join(name.as_str())
    }

    pub fn names(&self) -> Result<Vec<ImageName>> {
        let entries = match fs::read_dir(&self.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            read => read.with_context(|| format!("can't read {}", self.0.display()))?,
        };
        let mut names: Vec<ImageName> =
            entries.flatten().filter_map(|one| one.file_name().to_str()?.parse().ok()).collect();
        names.sort();
        Ok(names)
    }

    pub fn open(&self, name: &ImageName) -> Result<Image> {
        let lock = self.lock(name, |folder| Ok(folder.lock_shared()?))?.with_context(|| {
            format!(
                "there is no image \"{name}\" here; add it with `dago image build`, `import` or `pull`"
            )
        })?;
        let folder = self.folder(name);
        let record =
            read_record(&folder.join(RECORD)).map_err(|error| match error.is::<Damaged>() {
                true => error,
                false => error
                    .context(format!("can't use the image \"{name}\"; remove it and add it again")),
            })?;
        Ok(Image { name: name.clone(), root: folder.join(ROOT), record, _lock: lock })
    }

    /// The image's folder, locked by `take`, if there is one.
    fn lock(&self, name: &ImageName, take: impl Fn(&File) -> Result<()>) -> Result<Option<File>> {
        let path = self.folder(name);
        loop {
            let folder = match File::open(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
                opened => opened.with_context(|| format!("can't open {}", path.display()))?,
            };
            take(&folder)?;
            // It may have been replaced or removed while we waited.
            let locked = folder.metadata()?.ino();
            if fs::metadata(&path).is_ok_and(|now| now.ino() == locked) {
                return Ok(Some(folder));
            }
        }
    }

    fn lock_unused(&self, name: &ImageName) -> Result<Option<File>> {
        ensure!(
            !name.is_host(),
            "\"host\" is the host's own /usr, and can't be removed or replaced"
        );
        self.lock(name, |folder| match folder.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!("the image \"{name}\" is in use; try again when its agents have ended")
            }
            locked => locked.map_err(Into::into).and_then(|()| self.1(name)),
        })
    }

    pub fn remove(&self, name: &ImageName) -> Result<()> {
        let work = self.start_work()?;
        let lock = self
            .lock_unused(name)?
            .with_context(|| format!("there is no image \"{name}\" here; see `dago image list`"))?;
        fs::rename(self.folder(name), work.folder.path().join("old"))?;
        // The name must be gone from the disk before any of its files is.
        File::open(&self.0)?.sync_all()?;
        drop(lock);
        work.folder.close().with_context(|| format!("can't delete all files of \"{name}\""))
    }

    /// Starts an empty image that will be called `name`.
    pub fn draft(&self, name: &ImageName, limits: Limits) -> Result<Draft<'_>> {
        // Better to hear of it now than after a long download.
        self.lock_unused(name)?;
        let work = self.start_work()?;
        fs::create_dir(work.image())?;
        let tree = Tree::create(work.image().join(ROOT), limits)?;
        Ok(Draft { store: self, name: name.clone(), tree, work })
    }

    /// Also deletes what killed commands have left.
    fn start_work(&self) -> Result<Work> {
        let made = make_private_folder(&self.0);
        made.with_context(|| format!("can't make {}", self.0.display()))?;
        // Held so that no other command meets our folder before it is locked.
        let store = File::open(&self.0)?;
        store.lock()?;
        for entry in fs::read_dir(&self.0)?.flatten() {
            if entry.file_name().as_encoded_bytes().starts_with(WORK.as_bytes())
                && File::open(entry.path()).is_ok_and(|folder| folder.try_lock().is_ok())
            {
                let _ = fs::remove_dir_all(entry.path());
            }
        }
        let folder = TempDir::with_prefix_in(WORK, &self.0)?;
        let lock = File::open(folder.path())?;
        lock.lock()?;
        Ok(Work { folder, lock })
    }
}

fn read_record(path: &Path) -> Result<Record> {
    let fix = "remove the image, and add it again";
    let damaged = |why: serde_json::Error| Damaged { path: path.into(), why: why.to_string(), fix };
    let bytes = fs::read(path).map_err(|error| dago_common::disk::unreadable(path, error))?;
    let record: serde_json::Value = serde_json::from_slice(&bytes).map_err(damaged)?;
    let format = &record["format"];
    ensure!(format == FORMAT, "it is stored in format {format}, and this DAGO reads {FORMAT}");
    Ok(serde_json::from_value(record)?)
}

struct Work {
    folder: TempDir,
    lock: File,
}

impl Work {
    fn image(&self) -> PathBuf {
        self.folder.path().join("image")
    }
}

/// An image in the making. Dropping it leaves the store as it was.
pub struct Draft<'a> {
    store: &'a Store,
    name: ImageName,
    pub tree: Tree,
    work: Work,
}

impl Draft<'_> {
    /// A folder for files that are not to be part of the image.
    pub fn scratch(&self) -> &Path {
        self.work.folder.path()
    }

    /// Puts it in the store, in place of any image of its name.
    pub fn publish(self, origin: Origin) -> Result<Record> {
        self.tree.mention_left_out();
        let record = Record {
            format: FORMAT,
            added: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            size_bytes: self.tree.size()?,
            origin,
        };
        fs::write(self.work.image().join(RECORD), serde_json::to_vec_pretty(&record)?)?;
        rustix::fs::syncfs(&self.work.lock).context("can't write the image to the disk")?;
        dago_common::wait::until_interrupted()?;

        let old = self.store.lock_unused(&self.name)?;
        let how = if old.is_some() { RenameFlags::EXCHANGE } else { RenameFlags::empty() };
        rustix::fs::renameat_with(CWD, self.work.image(), CWD, self.store.folder(&self.name), how)
            .with_context(|| format!("can't store \"{}\"; remove the old one first", self.name))?;
        File::open(&self.store.0)?.sync_all()?;
        Ok(record)
    }
}
