//! Writes the files of an image. Whatever its links say, nothing lands outside its folder.
//!
//! Every path goes through [`resolve`], which leaves no link in it, and its last part is made
//! anew, never opened. Nobody else can change the folder meanwhile.

use std::collections::{BTreeSet, HashSet};
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Result, anyhow, bail, ensure};
use dago_common::paths::{is_absent, resolve};
use dago_common::text::say;
use dago_common::units::Size;
use dago_wire::tree::{MODE_ATTRIBUTE, OPAQUE_ATTRIBUTE, make_whiteout, original_mode};
use rustix::fs::{CWD, XattrFlags};

const MAX_DEPTH: usize = 128;

/// The most that all the layers of one image may unpack to.
#[derive(Clone, Copy)]
pub struct Limits {
    /// Of its files together.
    pub max_size: Size,
    /// Files, folders and links.
    pub max_entries: u64,
}

impl Limits {
    pub const NONE: Self = Self { max_size: Size(u64::MAX / 2), max_entries: u64::MAX };
}

/// Who may read a file or a folder in a jail whose UID does not own it.
#[derive(Clone, Copy)]
pub enum Access {
    /// As this mode says of others.
    Kept(u32),
    /// Anybody. What it was like is noted beside it, for a jail that is root and for an export.
    Opened { mode: u32, uid: u32, gid: u32 },
}

impl Access {
    fn apply(self, file: &File, is_folder: bool) -> io::Result<()> {
        let stored = match self {
            Self::Kept(mode) => mode & 0o755 | if is_folder { 0o700 } else { 0o400 },
            Self::Opened { mode, uid, gid } => {
                let runs = is_folder || mode & 0o111 != 0;
                let stored =
                    if is_folder { 0o755 } else { mode & 0o200 | if runs { 0o555 } else { 0o444 } };
                // A file system with no extended attributes has only the stored mode.
                let note = format!("{:o} {uid} {gid}", mode & 0o1777);
                let _ = match stored == mode & 0o1777 && (uid, gid) == (0, 0) {
                    true if !is_folder => Ok(()),
                    true => rustix::fs::fremovexattr(file, MODE_ATTRIBUTE),
                    false => rustix::fs::fsetxattr(
                        file,
                        MODE_ATTRIBUTE,
                        note.as_bytes(),
                        XattrFlags::empty(),
                    ),
                };
                stored
            }
        };
        file.set_permissions(Permissions::from_mode(stored))
    }

    fn of_folder(folder: &Path) -> io::Result<Self> {
        let folder = File::open(folder)?;
        let kept = Self::Kept(folder.metadata()?.mode());
        Ok(original_mode(&folder).map_or(kept, |[mode, uid, gid]| Self::Opened { mode, uid, gid }))
    }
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
    /// What has been written since [`Self::take_changes`], with the folders above it.
    written: BTreeSet<PathBuf>,
    /// Where something has been removed since then.
    removed: BTreeSet<PathBuf>,
    /// Until the first layer has been taken or applied.
    is_lowest: bool,
}

impl Tree {
    pub fn create(root: PathBuf, limits: Limits) -> Result<Self> {
        make_folder(&root)?;
        let (left_out, fresh, pruned, written, removed) = Default::default();
        Ok(Self {
            root,
            limits,
            bytes: 0,
            entries: 0,
            left_out,
            fresh,
            pruned,
            written,
            removed,
            is_lowest: true,
        })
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
            self.remove(&self.root.join(folder))?;
            make_folder(&self.root.join(folder))?;
        }
        self.fresh.extend(real.ancestors().map(Path::to_owned));
        self.note_written(&real);
        Ok(self.root.join(real))
    }

    fn note_written(&mut self, real: &Path) {
        for path in real.ancestors() {
            if !self.written.insert(path.into()) {
                break;
            }
        }
    }

    fn remove(&mut self, place: &Path) -> io::Result<()> {
        match if is_folder(place) { fs::remove_dir_all(place) } else { fs::remove_file(place) } {
            Err(error) if is_absent(&error) => return Ok(()),
            removed => removed?,
        }
        let real = place.strip_prefix(&self.root).unwrap_or(place).to_owned();
        self.note_written(&real);
        self.removed.insert(real);
        Ok(())
    }

    pub fn add_folder(&mut self, path: &Path, access: Access) -> Result<()> {
        let place = self.prepare(path)?;
        if !is_folder(&place) {
            self.remove(&place)?;
            fs::create_dir(&place)?;
        }
        Ok(access.apply(&File::open(place)?, true)?)
    }

    pub fn add_file(
        &mut self,
        path: &Path,
        access: Access,
        time: SystemTime,
        body: impl Read,
    ) -> Result<u64> {
        let place = self.prepare(path)?;
        self.remove(&place)?;
        let mut file = File::create_new(place)?;
        let most = self.limits.max_size;
        let length = io::copy(&mut body.take(most.0 - self.bytes + 1), &mut file)?;
        self.bytes += length;
        ensure!(self.bytes <= most.0, "the image is larger than {most}; raise --max-size");
        access.apply(&file, false)?;
        // Python's compiled files are valid only beside sources of the same time.
        file.set_modified(time)?;
        Ok(length)
    }

    pub fn add_symlink(&mut self, path: &Path, target: &Path) -> Result<()> {
        let place = self.prepare(path)?;
        self.remove(&place)?;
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
        self.remove(&place)?;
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
        self.remove(&place)?;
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
            return Ok(self.remove(&place)?);
        }
        if is_folder(&place) && self.pruned.insert(real.to_owned()) {
            for entry in fs::read_dir(place)? {
                self.prune(&real.join(entry?.file_name()))?;
            }
        }
        Ok(())
    }

    /// For a tree that is itself one layer: hides what lower ones have at `path`.
    pub fn add_whiteout(&mut self, path: &Path) -> Result<()> {
        Ok(make_whiteout(CWD, self.prepare(path)?)?)
    }

    /// The same for all that they have in a folder.
    pub fn add_opaque_mark(&mut self, path: &Path) -> Result<()> {
        Ok(mark_opaque(&self.root.join(self.locate(path)?))?)
    }

    /// Makes `layer` a folder that, laid over the tree as it was at the last call, shows the tree as it is.
    pub fn take_changes(&mut self, layer: &Path) -> Result<()> {
        let (written, removed) =
            (std::mem::take(&mut self.written), std::mem::take(&mut self.removed));
        make_folder(layer)?;
        // Those that lower layers show through. The lowest has none below it.
        let mut merged = HashSet::<&Path>::from_iter(
            (!std::mem::replace(&mut self.is_lowest, false)).then_some(Path::new("")),
        );
        let mut folders = HashSet::from([Path::new("")]);
        for path in written.iter().filter(|path| !path.as_os_str().is_empty()) {
            let parent = path.parent().unwrap_or(path);
            if !folders.contains(parent) {
                continue;
            }
            let (from, to, hides) = (
                self.root.join(path),
                layer.join(path),
                merged.contains(parent) && removed.contains(path),
            );
            match from.symlink_metadata() {
                Ok(found) if found.is_dir() => {
                    fs::create_dir(&to)?;
                    Access::of_folder(&from)?.apply(&File::open(&to)?, true)?;
                    hides.then(|| mark_opaque(&to)).transpose()?;
                    merged.extend((merged.contains(parent) && !hides).then_some(&**path));
                    folders.insert(path);
                }
                Ok(_) => fs::hard_link(from, to)?,
                Err(_) if hides => make_whiteout(CWD, to)?,
                Err(_) => {}
            }
        }
        Ok(())
    }

    /// Lays a stored layer over the tree. Its files are not copied, but get second names.
    pub fn apply(&mut self, layer: &Path) -> Result<()> {
        let (mut pending, mut seen) = (vec![PathBuf::new()], HashSet::new());
        while let Some(inside) = pending.pop() {
            for entry in fs::read_dir(layer.join(&inside))? {
                let entry = entry?;
                let (found, path) = (entry.metadata()?, inside.join(entry.file_name()));
                let place = self.root.join(&path);
                self.count()?;
                let is_opaque = || {
                    rustix::fs::getxattr(entry.path(), OPAQUE_ATTRIBUTE, &mut [0; 1][..]).is_ok()
                };
                if !found.is_dir() || !is_folder(&place) || is_opaque() {
                    self.remove(&place)?;
                }
                if found.is_dir() {
                    fs::create_dir_all(&place)?;
                    let folder = File::open(&place)?;
                    let _ = rustix::fs::fremovexattr(&folder, MODE_ATTRIBUTE);
                    Access::of_folder(&entry.path())?.apply(&folder, true)?;
                    pending.push(path);
                } else if !found.file_type().is_char_device() {
                    fs::hard_link(entry.path(), place)?;
                    self.bytes +=
                        if found.is_file() && seen.insert(found.ino()) { found.len() } else { 0 };
                }
            }
        }
        (self.written, self.removed, self.is_lowest) = Default::default();
        let most = self.limits.max_size;
        ensure!(self.bytes <= most.0, "the image is larger than {most}; raise --max-size");
        Ok(())
    }

    /// The bytes in its files, each counted once.
    pub fn size(&self) -> Result<u64> {
        Ok(measure(&self.root)?.0)
    }
}

/// The bytes in the files of a folder, each counted once, and the number of its entries.
pub fn measure(top: &Path) -> Result<(u64, u64)> {
    let (mut folders, mut seen, mut size, mut entries) =
        (vec![top.to_owned()], HashSet::new(), 0, 0);
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let found = entry.metadata()?;
            entries += 1;
            if found.is_dir() {
                folders.push(entry.path());
            } else if found.is_file() && seen.insert(found.ino()) {
                size += found.len();
            }
        }
    }
    Ok((size, entries))
}

fn mark_opaque(folder: &Path) -> io::Result<()> {
    Ok(rustix::fs::lsetxattr(folder, OPAQUE_ATTRIBUTE, b"y", XattrFlags::empty())?)
}

/// Open to the agent's UID, whatever the umask.
fn make_folder(place: &Path) -> io::Result<()> {
    fs::create_dir(place)?;
    fs::set_permissions(place, Permissions::from_mode(0o755))
}

fn is_folder(place: &Path) -> bool {
    fs::symlink_metadata(place).is_ok_and(|found| found.is_dir())
}
