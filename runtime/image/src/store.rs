//! The images of one home. Each is a folder with `image.json`, which names its layers.
//!
//! An image comes and goes by one rename. A jail holds a shared lock on its folder, and whoever
//! would take it away needs the exclusive one. Work in progress lies in hidden folders, each locked
//! by its maker, so that one without a lock is known to be abandoned.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use dago_common::disk::{self, Damaged, make_private_folder};
use dago_common::grants::ImageName;
use dago_common::sha256;
use tempfile::TempDir;

use crate::layers::Layers;
use crate::{Draft, Layer, Limits, Record, Role, Tree};

pub(crate) const RECORD: &str = "image.json";
/// Holds the files of an image in format 1.
const ROOT: &str = "root";
const WORK: &str = ".work-";
const LAYERS: &str = ".layers";
/// Holds a store of snapshots for each key.
const KEYS: &str = ".keys";

/// A stored image. It stays in the store as long as this value lives.
#[derive(Debug)]
pub struct Image {
    pub name: ImageName,
    pub record: Record,
    folder: PathBuf,
    store: Layers,
    lock: File,
}

impl Image {
    pub fn try_clone(&self) -> std::io::Result<Self> {
        let Self { name, record, folder, store, lock } = self;
        let (name, record, folder, store) =
            (name.clone(), record.clone(), folder.clone(), store.clone());
        Ok(Self { name, record, folder, store, lock: lock.try_clone()? })
    }

    /// The lowest first. The files of an image in format 1 count as one.
    pub fn layers(&self) -> Vec<Layer> {
        let Record { format, added, size_bytes, layers, .. } = &self.record;
        if *format > 1 {
            return layers.clone();
        }
        let inode = self.lock.metadata().map_or(0, |found| found.ino());
        let id = sha256::of(format!("{} {added} {inode}", self.name));
        vec![Layer {
            id,
            role: Role::Files,
            size_bytes: *size_bytes,
            entries: 0,
            is_snapshot: false,
        }]
    }

    pub fn path(&self, layer: &Layer) -> PathBuf {
        if self.record.format > 1 { self.store.path(&layer.id) } else { self.folder.join(ROOT) }
    }
}

/// Fails if an image has to stay although no jail has it now.
pub type Guard = Box<dyn Fn(&ImageName) -> Result<()> + Send + Sync>;

pub struct Store {
    /// That of the home's own images. It holds the layers of all.
    top: PathBuf,
    pub(crate) path: PathBuf,
    guard: Guard,
}

impl Store {
    pub fn new(path: PathBuf, guard: Guard) -> Self {
        Self { top: path.clone(), path, guard }
    }

    /// The snapshots of one key, which `key` names as a folder.
    pub fn of_key(&self, key: &str) -> Self {
        Self {
            top: self.top.clone(),
            path: self.top.join(KEYS).join(key),
            guard: Box::new(|_| Ok(())),
        }
    }

    /// Each key that has had snapshots.
    pub fn keys(&self) -> Result<Vec<String>> {
        Ok(disk::names(&self.top.join(KEYS))?)
    }

    pub(crate) fn layers(&self) -> Layers {
        Layers(self.top.join(LAYERS))
    }

    pub(crate) fn folder(&self, name: &ImageName) -> PathBuf {
        self.path.join(name.as_str())
    }

    /// What the image that `name` means is called here.
    pub fn stored_name(&self, name: &ImageName) -> ImageName {
        let other = name.other_spelling();
        if !self.folder(name).exists() && self.folder(&other).exists() {
            other
        } else {
            name.clone()
        }
    }

    pub fn has(&self, name: &ImageName) -> bool {
        self.folder(&self.stored_name(name)).exists()
    }

    pub fn names(&self) -> Result<Vec<ImageName>> {
        let entries = match fs::read_dir(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            read => read.with_context(|| format!("can't read {}", self.path.display()))?,
        };
        let mut names: Vec<ImageName> =
            entries.flatten().filter_map(|one| one.file_name().to_str()?.parse().ok()).collect();
        names.sort();
        Ok(names)
    }

    pub fn open(&self, name: &ImageName) -> Result<Image> {
        let name = &self.stored_name(name);
        let lock = self.lock(name, |folder| Ok(folder.lock_shared()?))?.with_context(|| {
            format!(
                "there is no image \"{name}\" here; add it with `dago image build`, `import` or `pull`"
            )
        })?;
        let folder = self.folder(name);
        let record =
            Record::read(&folder.join(RECORD)).map_err(|error| match error.is::<Damaged>() {
                true => error,
                false => error
                    .context(format!("can't use the image \"{name}\"; remove it and add it again")),
            })?;
        let image = Image { name: name.clone(), record, folder, store: self.layers(), lock };
        if let Some(path) =
            image.layers().iter().map(|layer| image.path(layer)).find(|path| !path.is_dir())
        {
            bail!(Damaged {
                path,
                why: "it is missing".into(),
                fix: "remove the image, and add it again"
            });
        }
        Ok(image)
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

    pub(crate) fn lock_unused(&self, name: &ImageName) -> Result<Option<File>> {
        ensure!(
            !name.is_host(),
            "\"host\" is the host's own /usr, and can't be removed or replaced"
        );
        self.lock(name, |folder| match folder.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!("the image \"{name}\" is in use; try again when the jails that have it have ended")
            }
            locked => locked.map_err(Into::into).and_then(|()| (self.guard)(name)),
        })
    }

    pub fn remove(&self, name: &ImageName) -> Result<()> {
        let work = self.start_work()?;
        let lock = self
            .lock_unused(name)?
            .with_context(|| format!("there is no image \"{name}\" here; see `dago image list`"))?;
        fs::rename(self.folder(name), work.folder.path().join("old"))?;
        // The name must be gone from the disk before any of its files is.
        File::open(&self.path)?.sync_all()?;
        drop(lock);
        self.collect_into(&work);
        work.folder.close().with_context(|| format!("can't delete all files of \"{name}\""))
    }

    /// Deletes the layers that no image has. Returns how many bytes their files had.
    pub fn prune(&self) -> Result<u64> {
        let work = self.start_work()?;
        ensure!(
            self.layers().collect(|| self.used_layers(), work.folder.path())?,
            "an image is being made; try again when that is over"
        );
        let size = crate::tree::measure(work.folder.path())?.0;
        work.folder.close().context("can't delete all unused layers").map(|()| size)
    }

    /// Those of every image of the home. It fails if one can't be read.
    fn used_layers(&self) -> Result<BTreeSet<String>> {
        let own = Self::new(self.top.clone(), Box::new(|_| Ok(())));
        let mut used = BTreeSet::new();
        for store in self.keys()?.iter().map(|key| self.of_key(key)).chain([own]) {
            for name in store.names()? {
                let folder = store.folder(&name);
                let (record, lock) = (Record::read(&folder.join(RECORD))?, File::open(&folder)?);
                let image = Image { name, record, folder, store: self.layers(), lock };
                used.extend(image.layers().into_iter().map(|layer| layer.id));
            }
        }
        Ok(used)
    }

    /// Starts an empty image that will be called `name`.
    pub fn draft(&self, name: &ImageName, limits: Limits) -> Result<Draft<'_>> {
        // Better to hear of it now than after a long download.
        self.lock_unused(name)?;
        let work = self.start_work()?;
        let tree = Tree::create(work.folder.path().join("tree"), limits)?;
        Draft::new(self, name.clone(), tree, work)
    }

    /// Also deletes what killed commands have left.
    pub(crate) fn start_work(&self) -> Result<Work> {
        let made = make_private_folder(&self.path);
        made.with_context(|| format!("can't make {}", self.path.display()))?;
        // Held so that no other command meets our folder before it is locked.
        let store = File::open(&self.top)?;
        store.lock()?;
        let own = format!("{WORK}{}@", dago_common::sharing::machine());
        for entry in fs::read_dir(&self.top)?.flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            // The lock of another machine that shares the store does not show here.
            if (name.starts_with(&own) || name.starts_with(WORK) && !name.contains('@'))
                && File::open(entry.path()).is_ok_and(|folder| folder.try_lock().is_ok())
            {
                let _ = fs::remove_dir_all(entry.path());
            }
        }
        let folder = TempDir::with_prefix_in(own, &self.top)
            .with_context(|| format!("can't write in {}", self.top.display()))?;
        let lock = File::open(folder.path())?;
        lock.lock()?;
        Ok(Work { folder, lock })
    }

    /// Lets unused layers go with `work`. Whatever stands in the way is for [`Self::prune`] to name.
    pub(crate) fn collect_into(&self, work: &Work) {
        let _ = self.layers().collect(|| self.used_layers(), work.folder.path());
    }
}

pub(crate) struct Work {
    pub folder: TempDir,
    pub lock: File,
}
