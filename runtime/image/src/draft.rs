//! An image in the making. Its files are written to one tree, so that a layer's links and whiteouts
//! meet what lower layers have made. What each layer has changed is then linked into a folder of its own.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use dago_common::grants::ImageName;
use dago_common::paths::resolve;
use dago_common::random::random_hex;
use dago_common::text::say;
use dago_wire::tree::{OPAQUE_ATTRIBUTE, make_whiteout};
use rustix::fs::{CWD, RenameFlags, XattrFlags};

use crate::record::FORMAT;
use rustix::io::Errno;

use crate::oci::layer_id;
use crate::store::{RECORD, Work};
use crate::{Access, Layer, Origin, Record, Role, Store, Tree, closed, tree};

/// Dropping it leaves the store as it was.
pub struct Draft<'a> {
    pub(crate) store: &'a Store,
    name: ImageName,
    pub tree: Tree,
    /// Each with its folder, if the store does not have it yet.
    pub(crate) layers: Vec<(Layer, Option<PathBuf>)>,
    pub(crate) base: Option<ImageName>,
    /// Whether the file system can hold a layer that hides something.
    pub(crate) can_hide: bool,
    held: File,
    work: Work,
}

impl<'a> Draft<'a> {
    pub(crate) fn new(store: &'a Store, name: ImageName, tree: Tree, work: Work) -> Result<Self> {
        let trial = work.folder.path();
        let can_hide = make_whiteout(CWD, trial.join("whiteout")).is_ok()
            && rustix::fs::setxattr(trial, OPAQUE_ATTRIBUTE, b"y", XattrFlags::empty()).is_ok();
        let held = store.layers().hold()?;
        Ok(Self { store, name, tree, layers: Vec::new(), base: None, can_hide, held, work })
    }

    /// A folder for files that are not to be part of the image.
    pub fn scratch(&self) -> &Path {
        self.work.folder.path()
    }

    pub(crate) fn new_folder(&self) -> PathBuf {
        self.scratch().join(format!("layer-{}", self.layers.len()))
    }

    pub(crate) fn push(&mut self, id: &str, role: Role, new: Option<PathBuf>) -> Result<()> {
        let (size_bytes, entries) =
            tree::measure(new.as_ref().unwrap_or(&self.store.layers().path(id)))?;
        let is_snapshot = self.base.is_some();
        self.layers.push((Layer { id: id.into(), role, size_bytes, entries, is_snapshot }, new));
        Ok(())
    }

    /// Takes the layer from the store, if that has it.
    pub(crate) fn reuse(&mut self, id: &str) -> Result<bool> {
        let stored = self.store.layers().path(id);
        if !stored.is_dir() {
            return Ok(false);
        }
        self.tree.apply(&stored)?;
        self.push(id, Role::Files, None).map(|()| true)
    }

    /// Makes a layer of what has been written since the last.
    pub(crate) fn seal(&mut self, id: &str) -> Result<()> {
        let folder = self.new_folder();
        self.tree.take_changes(&folder).context("can't make a layer")?;
        self.push(id, Role::Files, Some(folder))
    }

    /// Makes a layer with `folder`, unless something is in its place or in its way. `top` is the ID of
    /// the last layer.
    pub(crate) fn add_missing_folder(&mut self, top: &str, folder: &str) -> Result<()> {
        let Ok(path) = resolve(self.tree.root(), Path::new(folder)) else { return Ok(()) };
        let found = self.tree.root().join(&path).symlink_metadata();
        if !found.is_err_and(|error| error.kind() == ErrorKind::NotFound) {
            return Ok(());
        }
        self.tree.add_folder(&path, Access::Kept(0o755)).context("the working folder")?;
        self.seal(&layer_id(top, folder))
    }

    /// Makes a layer for the jail's home of what the image has in that place.
    pub(crate) fn add_home(&mut self, top: &str) -> Result<()> {
        let home = self.tree.root().join(resolve(self.tree.root(), Path::new(dago_wire::HOME))?);
        if !home.is_dir() {
            return Ok(());
        }
        say(format_args!(
            "it has a snapshot's label, so jails start with the files of its {} in their home",
            dago_wire::HOME
        ));
        let folder = self.new_folder();
        Tree::create(folder.clone(), self.tree.limits)?.apply(&home).context("the home")?;
        self.push(&layer_id(top, "home"), Role::Home, Some(folder))
    }

    /// Puts it in the store, in place of any image of its name.
    pub fn publish(mut self, origin: Origin) -> Result<Record> {
        self.tree.mention_left_out();
        if self.layers.is_empty() && self.base.is_none() {
            self.seal(&random_hex())?;
        }
        let folder = self.new_folder();
        if self.base.is_none()
            && closed::cover(self.tree.root(), origin.process.user.as_deref(), &folder)?
        {
            self.push(&random_hex(), Role::Closed, Some(folder))?;
        }
        let size_bytes = match self.base {
            Some(_) => self.layers.iter().map(|(layer, _)| layer.size_bytes).sum(),
            None => self.tree.size()?,
        };
        // Now, so that no file of a layer has a second name that a jail could count.
        fs::remove_dir_all(self.tree.root())?;
        let record = Record {
            format: FORMAT,
            added: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            size_bytes,
            origin,
            layers: self.layers.iter().map(|(layer, _)| layer.clone()).collect(),
            base: self.base.clone(),
        };
        self.store_as(record)
    }

    /// `record` names its layers.
    pub(crate) fn store_as(self, record: Record) -> Result<Record> {
        let (store, image) = (self.store, self.scratch().join("image"));
        let write = || {
            fs::create_dir(&image)?;
            fs::write(image.join(RECORD), serde_json::to_vec_pretty(&record)?)?;
            anyhow::Ok(rustix::fs::syncfs(&self.work.lock)?)
        };
        write().context("can't write the image to the disk")?;
        dago_common::wait::until_interrupted()?;

        let old = store.lock_unused(&self.name)?;
        for (layer, new) in &self.layers {
            new.iter().try_for_each(|folder| store.layers().add(folder, &layer.id))?;
        }
        self.held.sync_all()?;
        let place = store.folder(&self.name);
        let stored = match old {
            Some(_) => replace(&image, &place, &self.work.folder.path().join("old")),
            None => fs::rename(&image, place),
        };
        stored.with_context(|| format!("can't store \"{}\"", self.name))?;
        File::open(&store.path)?.sync_all()?;
        drop(self.held);
        store.collect_into(&self.work);
        Ok(record)
    }
}

/// At one stroke where the file system can. NFS can't, so there the name is free for a moment.
fn replace(new: &Path, place: &Path, aside: &Path) -> std::io::Result<()> {
    match rustix::fs::renameat_with(CWD, new, CWD, place, RenameFlags::EXCHANGE) {
        Err(Errno::INVAL | Errno::NOSYS | Errno::NOTSUP) => fs::rename(place, aside)?,
        done => return Ok(done?),
    }
    fs::rename(new, place).inspect_err(|_| drop(fs::rename(aside, place)))
}
