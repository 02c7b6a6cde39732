//! Writes the files of an image. Whatever its links say, nothing lands outside its folder.
//!
//! Every path goes through [`resolve`], which leaves no link in it, and its last part is made
//! anew, never opened. Nobody else can change the folder meanwhile.

use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Result, anyhow, bail, ensure};
use dago_common::paths::{is_absent, resolve};
use dago_common::text::say;
use dago_common::units::Size;

const MAX_DEPTH: usize = 128;

/// The most that all the layers of one image may unpack to.
#[derive(Clone, Copy)]
pub struct Limits {
    /// Of its files together.
    pub max_size: Size,
    /// Files, folders and links.
    pub max_entries: u64,
}

pub struct Tree {
    root: PathBuf,
    pub limits: Limits,
    bytes: u64,
    entries: u64,
    /// The devices and FIFOs.
    left_out: HashSet<PathBuf>,
    /// What the current layer has written, which its own whiteouts spare.
    fresh: HashSet<PathBuf>,
    /// The folders in which nothing of a lower layer is left.
    pruned: HashSet<PathBuf>,
}

impl Tree {
    pub fn create(root: PathBuf, limits: Limits) -> Result<Self> {
        make_folder(&root)?;
        let (left_out, fresh, pruned) = Default::default();
        Ok(Self { root, limits, bytes: 0, entries: 0, left_out, fresh, pruned })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Moves all that was written to `place`, and starts again.
    pub fn set_aside(&mut self, place: &Path) -> Result<()> {
        fs::rename(&self.root, place)?;
        *self = Self::create(self.root.clone(), self.limits)?;
        Ok(())
    }

    pub fn start_layer(&mut self) {
        self.fresh.clear();
        self.pruned.clear();
    }

    fn count(&mut self) -> Result<()> {
        self.entries += 1;
        let most = self.limits.max_entries;
        ensure!(self.entries <= most, "the image has over {most} entries; raise --max-entries");
        Ok(dago_common::wait::until_interrupted()?)
    }

    /// `path` with no link in it, but for its last part.
    fn locate(&self, path: &Path) -> Result<PathBuf> {
        ensure!(
            !path.components().any(|part| part == Component::ParentDir),
            "a path in an image must not have .. in it"
        );
        let (Some(folder), Some(name)) = (path.parent(), path.file_name()) else {
            bail!("the root of an image must be a folder");
        };
        let real = resolve(&self.root, folder)?.join(name);
        ensure!(real.iter().count() <= MAX_DEPTH, "it lies over {MAX_DEPTH} folders deep");
        Ok(real)
    }

    /// Makes the folders above `path`, and returns where it is on the disk.
    fn prepare(&mut self, path: &Path) -> Result<PathBuf> {
        self.count()?;
        let real = self.locate(path)?;
        let above = real.ancestors().skip(1);
        let missing: Vec<_> = above.take_while(|above| !self.root.join(above).is_dir()).collect();
        for folder in missing.iter().rev() {
            self.count()?;
            remove(&self.root.join(folder))?;
            make_folder(&self.root.join(folder))?;
        }
        self.fresh.extend(real.ancestors().map(Path::to_owned));
        Ok(self.root.join(real))
    }

    pub fn add_folder(&mut self, path: &Path, mode: u32) -> Result<()> {
        let place = self.prepare(path)?;
        if !is_folder(&place) {
            remove(&place)?;
            fs::create_dir(&place)?;
        }
        Ok(fs::set_permissions(place, Permissions::from_mode(mode & 0o755 | 0o700))?)
    }

    pub fn add_file(&mut self, path: &Path, mode: u32, time: u64, body: impl Read) -> Result<u64> {
        let place = self.prepare(path)?;
        remove(&place)?;
        let mut file = File::create_new(place)?;
        let most = self.limits.max_size;
        let length = io::copy(&mut body.take(most.0 - self.bytes + 1), &mut file)?;
        self.bytes += length;
        ensure!(self.bytes <= most.0, "the image is larger than {most}; raise --max-size");
        file.set_permissions(Permissions::from_mode(mode & 0o755 | 0o400))?;
        // Python's compiled files are valid only beside sources of the same time.
        file.set_modified(UNIX_EPOCH + Duration::from_secs(time.min(u32::MAX.into())))?;
        Ok(length)
    }

    pub fn add_symlink(&mut self, path: &Path, target: &Path) -> Result<()> {
        let place = self.prepare(path)?;
        remove(&place)?;
        Ok(symlink(target, place)?)
    }

    pub fn add_hard_link(&mut self, path: &Path, target: &Path) -> Result<()> {
        let original = self.root.join(self.locate(target)?);
        let is_there = original.symlink_metadata().is_ok();
        if !is_there && self.left_out.contains(&original) {
            return self.leave_out(path);
        }
        let place = self.prepare(path)?;
        // Tar writes a file that it meets twice as a link to itself.
        if is_there && original == place {
            return Ok(());
        }
        remove(&place)?;
        // Anew, since the removal may have changed where the target leads.
        let original = self.root.join(self.locate(target)?);
        fs::hard_link(original, place).map_err(|error| {
            anyhow!(
                "it links to {}, no file of the image; make the layer anew ({error})",
                target.display()
            )
        })
    }

    /// An entry that makes nothing. It counts, so that a tar can't be endless.
    pub fn pass_over(&mut self) -> Result<()> {
        self.count()
    }

    /// A device or a FIFO. It still replaces what a lower layer has there.
    pub fn leave_out(&mut self, path: &Path) -> Result<()> {
        let place = self.prepare(path)?;
        remove(&place)?;
        self.left_out.insert(place);
        Ok(())
    }

    pub fn mention_left_out(&self) {
        if !self.left_out.is_empty() {
            say(format_args!("left out {} devices and FIFOs", self.left_out.len()));
        }
    }

    /// Removes what lower layers have put at `path`.
    pub fn white_out(&mut self, path: &Path) -> Result<()> {
        self.count()?;
        self.prune(&self.locate(path)?)
    }

    /// Removes what lower layers have put beside `marker`.
    pub fn make_opaque(&mut self, marker: &Path) -> Result<()> {
        self.prepare(marker)?;
        self.prune(self.locate(marker)?.parent().unwrap_or(Path::new("")))
    }

    fn prune(&mut self, real: &Path) -> Result<()> {
        let place = self.root.join(real);
        if !self.fresh.contains(real) {
            return Ok(remove(&place)?);
        }
        if is_folder(&place) && self.pruned.insert(real.to_owned()) {
            for entry in fs::read_dir(place)? {
                self.prune(&real.join(entry?.file_name()))?;
            }
        }
        Ok(())
    }

    /// The bytes in its files, each counted once.
    pub fn size(&self) -> Result<u64> {
        let (mut folders, mut seen, mut size) = (vec![self.root.clone()], HashSet::new(), 0);
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(folder)? {
                let entry = entry?;
                let found = entry.metadata()?;
                if found.is_dir() {
                    folders.push(entry.path());
                } else if found.is_file() && seen.insert(found.ino()) {
                    size += found.len();
                }
            }
        }
        Ok(size)
    }
}

/// Open to the agent's UID, whatever the umask.
fn make_folder(place: &Path) -> io::Result<()> {
    fs::create_dir(place)?;
    fs::set_permissions(place, Permissions::from_mode(0o755))
}

fn is_folder(place: &Path) -> bool {
    fs::symlink_metadata(place).is_ok_and(|found| found.is_dir())
}

fn remove(place: &Path) -> io::Result<()> {
    match if is_folder(place) { fs::remove_dir_all(place) } else { fs::remove_file(place) } {
        Err(error) if is_absent(&error) => Ok(()),
        removed => removed,
    }
}
