//! The folder of layers, which all images of a home share. A layer is a folder as overlayfs takes it,
//! and never changes.
//!
//! Whoever is about to name a layer in a new record holds a shared lock on the folder. Layers that no
//! record names are deleted under the exclusive one.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use dago_common::disk::{make_private_folder, names};

#[derive(Debug, Clone)]
pub struct Layers(pub PathBuf);

impl Layers {
    pub fn path(&self, id: &str) -> PathBuf {
        self.0.join(id)
    }

    pub fn hold(&self) -> Result<File> {
        make_private_folder(&self.0).with_context(|| format!("can't make {}", self.0.display()))?;
        let folder = File::open(&self.0)?;
        folder.lock_shared()?;
        Ok(folder)
    }

    /// `folder` must be on the disk already. If the layer is there, that one stays.
    pub fn add(&self, folder: &Path, id: &str) -> Result<()> {
        match fs::rename(folder, self.path(id)) {
            Err(_) if self.path(id).is_dir() => Ok(()),
            renamed => renamed.context("can't store a layer"),
        }
    }

    /// Moves those that are not `used` into `bin`. It does nothing while an image is being made, and
    /// returns whether it could look.
    pub fn collect(
        &self,
        used: impl FnOnce() -> Result<BTreeSet<String>>,
        bin: &Path,
    ) -> Result<bool> {
        let Ok(folder) = File::open(&self.0) else { return Ok(true) };
        if folder.try_lock().is_err() {
            return Ok(false);
        }
        let used = used()?;
        for id in names(&self.0)?.into_iter().filter(|id| !used.contains(id)) {
            fs::rename(self.path(&id), bin.join(&id))?;
        }
        // The name must be gone from the disk before any of its files is.
        folder.sync_all()?;
        Ok(true)
    }
}
