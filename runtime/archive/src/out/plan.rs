//! Decides what is to be written and removed, before anything is.

use std::collections::{BTreeSet, HashMap};
use std::fs::Metadata;
use std::ops::Bound;
use std::path::{Path, PathBuf};

use dago_common::sha256;
use dago_wire::archive::Timestamp;

use super::Options;
use super::folder::Folder;
use super::repositories::{Change, Repositories, Verdict};
use crate::returned::{Item, Returned};
use crate::{Kind, links};

#[derive(Default)]
pub struct Plan<'a> {
    /// A folder comes before what is in it, in both.
    pub writes: Vec<&'a Item>,
    pub removals: Vec<&'a Path>,
    /// What only a mirror makes.
    pub links: Vec<&'a Path>,
    pub empty_folders: Vec<&'a Path>,
    /// Links that would lead out of the folder, or to what is held back.
    pub unsafe_links: Vec<&'a Path>,
    /// Gone in the jail, but not the same here as what went in.
    pub kept: Vec<&'a Path>,
    pub held: Vec<&'a Path>,
    /// Hooks and settings of new repositories.
    pub live: Vec<&'a Path>,
    /// The folders that are left out as caches.
    pub caches: BTreeSet<&'a Path>,
}

struct Planner<'a, 'b> {
    home: &'a Returned<'a>,
    folder: &'b Folder,
    options: Options,
    /// `None` if hooks are allowed.
    repositories: Option<Repositories>,
    plan: Plan<'a>,
}

pub fn plan<'a>(home: &'a Returned, folder: &Folder, options: Options) -> Plan<'a> {
    let mut planner = Planner { home, folder, options, repositories: None, plan: Plan::default() };
    let mut due: Vec<&Item> = home.tree.values().filter(|item| planner.is_due(item)).collect();
    due.retain(|item| {
        let cache = cache_around(&item.entry.path).filter(|cache| {
            let is_folder = *cache != item.entry.path || item.entry.kind == Kind::Folder;
            is_folder && !options.keep_caches && !options.mirror && home.original(cache).is_none()
        });
        planner.plan.caches.extend(cache);
        cache.is_none()
    });
    let coming = due.iter().map(|item| folder.path.join(&item.entry.path));
    planner.repositories = (!options.allow_hooks).then(|| Repositories::new(coming));
    due.into_iter().for_each(|item| planner.add(item));
    planner.drop_unsafe_links();
    if options.mirror && home.left_behind.is_empty() {
        home.gone.iter().for_each(|(path, &time)| planner.add_removal(path, time));
    }
    planner.plan
}

/// The folder above `path` that programs fill by themselves, if any.
fn cache_around(path: &Path) -> Option<&Path> {
    const IN_HOME: [&str; 9] = [
        ".cache",
        ".npm",
        ".cargo/registry",
        ".cargo/git",
        ".m2/repository",
        ".gradle/caches",
        ".ccache",
        "go/pkg/mod",
        ".nv",
    ];
    const ANYWHERE: [&str; 4] = ["__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache"];
    let is_cache = |folder: &&Path| {
        IN_HOME.iter().any(|cache| folder.as_os_str() == *cache)
            || ANYWHERE.iter().any(|name| folder.ends_with(name))
    };
    path.ancestors().filter(is_cache).last()
}

impl<'a> Planner<'a, '_> {
    /// A mirror also gets what the run left alone, unless that would undo an edit made meanwhile.
    fn is_due(&self, Item { entry, is_changed, .. }: &Item) -> bool {
        let is_older = |here: Metadata| match entry.kind {
            Kind::Folder => false,
            // `--in` has followed it.
            Kind::File { .. } if here.is_symlink() => false,
            _ => Timestamp::of(&here) < entry.mtime,
        };
        *is_changed || self.options.mirror && self.folder.find(&entry.path).is_none_or(is_older)
    }

    fn add(&mut self, item: &'a Item) {
        let path = &*item.entry.path;
        let change = match (&item.entry.kind, self.options.mirror) {
            (Kind::Symlink(_), _) if self.is_here(item) => return,
            (Kind::Folder, true) if self.is_here(item) => return self.plan.writes.push(item),
            (Kind::Symlink(_), false) => return self.plan.links.push(path),
            (Kind::Folder, false) => {
                let mut later =
                    self.home.tree.range::<Path, _>((Bound::Excluded(path), Bound::Unbounded));
                if !later.next().is_some_and(|(next, _)| next.starts_with(path))
                    && !self.is_here(item)
                {
                    self.plan.empty_folders.push(path);
                }
                return;
            }
            (Kind::Symlink(_), true) => Change::Link,
            (Kind::Folder, true) => Change::Folder,
            _ => Change::File,
        };
        match self.judge(path, change) {
            Verdict::Held if self.is_here(item) => {}
            Verdict::Held => self.plan.held.push(path),
            verdict => {
                self.plan.live.extend((verdict == Verdict::New && item.is_changed).then_some(path));
                self.plan.writes.push(item);
            }
        }
    }

    /// Whoever writes to a link later, DAGO or another program, must stay among the same files.
    fn drop_unsafe_links(&mut self) {
        let (top, writes) = (&self.folder.path, std::mem::take(&mut self.plan.writes));
        let plausible = writes.iter().filter_map(|Item { entry, .. }| {
            let Kind::Symlink(target) = &entry.kind else { return None };
            (dago_wire::link_stays_inside(&entry.path, target) || links::is_system_program(target))
                .then(|| (top.join(&entry.path), &**target))
        });
        let planned: HashMap<PathBuf, &Path> = plausible.collect();
        for item in writes {
            let link = top.join(&item.entry.path);
            let mut is_safe = || {
                let end = links::follow(&link, &planned).and_then(|mut passed| passed.pop());
                end.is_some_and(|end| match end.strip_prefix(top) {
                    Ok(inside) => self.judge(inside, Change::Target) != Verdict::Held,
                    Err(_) => links::is_system_program(&end),
                })
            };
            match !matches!(item.entry.kind, Kind::Symlink(_))
                || planned.contains_key(&link) && is_safe()
            {
                true => self.plan.writes.push(item),
                false => self.plan.unsafe_links.push(&item.entry.path),
            }
        }
    }

    /// `time` is that with which it went in.
    fn add_removal(&mut self, path: &'a Path, time: Timestamp) {
        let Some(here) = self.folder.find(path) else { return };
        let is_done = self.home.tree.get(path).is_some_and(|new| self.is_here(new));
        let went_in = match self.home.original(path) {
            Some(original) => self.is_here(&original),
            None => here.is_dir() || Timestamp::of(&here) == time,
        };
        match went_in {
            _ if is_done => {}
            false => self.plan.kept.push(path),
            true if self.judge(path, Change::Removal) == Verdict::Held => self.plan.held.push(path),
            true => self.plan.removals.push(path),
        }
    }

    fn judge(&mut self, path: &Path, change: Change) -> Verdict {
        let path = self.folder.path.join(path);
        self.repositories.as_mut().map_or(Verdict::Free, |all| all.judge(&path, change))
    }

    /// Whether the folder has the same bytes, the same link or a folder in its place.
    fn is_here(&self, item: &Item) -> bool {
        let path = &item.entry.path;
        let has_its_bytes = || -> anyhow::Result<bool> {
            Ok(sha256::of_all(self.folder.read(path)?)? == sha256::of_all(self.home.open(item)?)?)
        };
        self.folder.find(path).is_some_and(|here| match &item.entry.kind {
            Kind::Folder => here.is_dir(),
            Kind::Symlink(target) => self.folder.target(path).as_ref() == Some(target),
            _ => {
                here.is_file()
                    && item.entry.size() == Some(here.len())
                    && has_its_bytes().unwrap_or(false)
            }
        })
    }
}
