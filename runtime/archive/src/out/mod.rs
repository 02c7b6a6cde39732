//! Writes what a run has left into a folder of the user's.
//!
//! It writes and removes nothing outside that folder, and follows no link in it. One path that
//! fails costs no other, and whatever is left out is named.

mod folder;
mod plan;
mod refs;
mod repositories;
pub mod staged;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Error, Result, bail};
use dago_wire::archive::Timestamp;
use rustix::time::{ClockId, clock_gettime};

use self::folder::Folder;
use self::plan::Plan;
use crate::Kind;
use crate::returned::{Item, Returned, joined, listed};

#[derive(Debug, Default, Clone, Copy)]
pub struct Options {
    /// Whether to bring the whole tree, with its links, empty folders and deletions.
    pub mirror: bool,
    /// Whether to write what the tools of a repository that is there would run.
    pub allow_hooks: bool,
    /// Whether to write the caches that programs have made. A mirror always does.
    pub keep_caches: bool,
}

/// `warnings` gets a line for each kind of thing that is left out, even if this fails.
pub fn write(
    home: &Returned,
    path: &Path,
    options: Options,
    warnings: &mut Vec<String>,
) -> Result<()> {
    let folder = Folder::create(path)?;
    let plan = plan::plan(home, &folder, options);
    let (first_names, written, touched, failures) = Default::default();
    let (mirror, now, newest) = (options.mirror, Timestamp::now(), Timestamp::default());
    let mut copier =
        Copier { home, folder, mirror, now, newest, first_names, written, touched, failures };
    copier.carry_out(&plan);
    warnings.extend(explain(home, &plan, options));

    let more = match copier.failures.len() {
        0 | 1 => String::new(),
        count => format!(" and {} more", count - 1),
    };
    if let Some((first, why)) = copier.failures.into_iter().next() {
        return Err(why.context(format!("can't write {}{more}", path.join(first).display())));
    }
    let beyond = listed("path", "", &home.left_behind).map(|what| {
        format!("{what} could not be packed; put large trees into a tar, or raise `storage`")
    });
    match home.doubt.map(str::to_owned).or(beyond).filter(|_| mirror) {
        Some(why) => bail!("--mirror wrote the files that came, but removed none: {why}"),
        None => Ok(()),
    }
}

fn explain(home: &Returned, plan: &Plan, options: Options) -> impl Iterator<Item = String> {
    let for_mirror = [
        listed("deletion", "", home.gone.keys().filter(|_| !options.mirror)),
        listed("link", "", &plan.links),
        listed("empty folder", "", &plan.empty_folders),
    ];
    let never = [
        listed(
            "link",
            " that would lead out of the folder or to a repository's own files",
            &plan.unsafe_links,
        ),
        listed("special file", "", &home.special),
        listed("path", " beyond an archive's bounds", &home.left_behind),
    ];
    let doubt = home.doubt.filter(|_| !options.mirror && home.had_files());
    let lines = [
        joined(for_mirror).map(|what| format!("--out left out {what}; --mirror brings those too")),
        joined(never).map(|what| format!("--out left out {what}")),
        listed("cache", "", &plan.caches)
            .map(|what| format!("--out left out {what}; --keep-caches brings those too")),
        doubt.map(|why| format!("--out has only regular files, and {why}")),
        listed("path", "", &plan.kept).map(|what| {
            format!("--mirror kept {what} that the run removed: what is here is not what went in")
        }),
    ];
    lines.into_iter().flatten().chain(explain_hooks("--out", &plan.held, &plan.live))
}

/// `held` were left out, and `live` are those of a new repository.
fn explain_hooks<P: AsRef<Path>>(who: &str, held: &[P], live: &[P]) -> Vec<String> {
    let held = listed("change", "", held).map(|what| {
        format!(
            "{who} left out {what} to a repository's hooks and configuration, which its tools \
             would run outside the jail; --allow-hooks writes those too"
        )
    });
    let live = listed("path", "", live).map(|what| {
        format!(
            "{who} wrote a new repository with its hooks and configuration; read {what} before \
             any tool works there"
        )
    });
    held.into_iter().chain(live).collect()
}

struct Copier<'a> {
    home: &'a Returned<'a>,
    folder: Folder,
    mirror: bool,
    now: Timestamp,
    /// The latest time that was set, of those that are not in the future.
    newest: Timestamp,
    /// Where each file's bytes have been written, for its hard links.
    first_names: HashMap<&'a (bool, PathBuf), &'a Path>,
    /// By inode. Where letter case does not count, a name that is gone may now be one of these.
    written: HashSet<u64>,
    /// The folders whose times are to be set.
    touched: BTreeSet<&'a Path>,
    failures: Vec<(&'a Path, Error)>,
}

impl<'a> Copier<'a> {
    fn carry_out(&mut self, plan: &Plan<'a>) {
        // What is in the way goes first. The rest goes only once all that replaces it is there.
        let (in_the_way, rest): (Vec<_>, Vec<_>) = plan.removals.iter().rev().partition(|path| {
            let nearest = path.ancestors().find_map(|path| self.home.tree.get(path));
            nearest.is_some_and(|Item { entry, .. }| {
                entry.path == **path || entry.kind != Kind::Folder
            })
        });
        in_the_way.into_iter().for_each(|path| self.attempt(path, |this| this.remove(path)));
        plan.writes.iter().for_each(|item| self.attempt(&item.entry.path, |this| this.write(item)));
        if self.failures.is_empty() {
            rest.into_iter().for_each(|path| self.attempt(path, |this| this.remove(path)));
        }
        for path in std::mem::take(&mut self.touched) {
            let folder = self.home.tree.get(path).filter(|item| item.entry.kind == Kind::Folder);
            // Only its owner may, and it may be another's.
            let _ = folder.map(|item| self.set_time(item));
        }
        await_tick_after(self.newest);
    }

    fn attempt(&mut self, path: &'a Path, step: impl FnOnce(&mut Self) -> Result<()>) {
        match step(self) {
            Ok(()) => self.touched.extend(path.ancestors().skip(1)),
            Err(why) => self.failures.push((path, why)),
        }
    }

    fn write(&mut self, item: &'a Item) -> Result<()> {
        let (path, mode) = (&*item.entry.path, item.entry.mode);
        match &item.entry.kind {
            Kind::Folder => {
                let old = self.folder.find(path).filter(|old| old.is_dir());
                self.folder.make_folder(path, mode & 0o777 | 0o700)?;
                self.touched.insert(path);
                let was = self.home.original(path).map(|original| original.entry.mode);
                if old.is_some_and(|old| old.mode() & 0o777 != mode) && was != Some(mode) {
                    self.folder.set_folder_mode(path, mode)?;
                }
                return Ok(());
            }
            Kind::Symlink(target) => self.folder.symlink(path, target)?,
            _ => match self.first_names.get(&item.bytes) {
                Some(first) => self.folder.hard_link(path, first)?,
                None => {
                    let own = if self.mirror { 0o400 } else { 0o600 };
                    self.folder.write(path, mode | own, self.home.open(item)?)?;
                    self.first_names.insert(&item.bytes, path);
                }
            },
        }
        if !self.home.gone.is_empty() {
            self.written.extend(self.folder.find(path).map(|new| new.ino()));
        }
        self.set_time(item)
    }

    fn remove(&mut self, path: &Path) -> Result<()> {
        let found = self.folder.find(path).filter(|found| !self.written.contains(&found.ino()));
        match found.map_or(Ok(()), |found| self.folder.remove(path, found.is_dir())) {
            // What is left in it did not go in, or has been named as kept.
            Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => Ok(()),
            removed => Ok(removed?),
        }
    }

    /// An archive with no notes has cut its times, so the present is nearer the truth. A clock that
    /// is ahead of ours would make the files look newer than the user's next edit.
    fn set_time(&mut self, Item { entry, .. }: &Item) -> Result<()> {
        let Some(packed) = self.home.packed else { return Ok(()) };
        let time = if entry.mtime <= packed { entry.mtime.min(self.now) } else { entry.mtime };
        self.newest = self.newest.max(if time <= self.now { time } else { self.newest });
        Ok(self.folder.set_time(&entry.path, time)?)
    }
}

/// Files get their times from a clock that ticks every few milliseconds. The user's next edit has to
/// be later than all that was written, and not as old.
fn await_tick_after(time: Timestamp) {
    for _ in 0..20 {
        let tick = clock_gettime(ClockId::RealtimeCoarse);
        if Timestamp::new(tick.tv_sec, tick.tv_nsec as _) > time {
            return;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}
