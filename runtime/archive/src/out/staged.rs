//! A copy out of a sandbox. It is written to a private folder beside its destination, judged as a
//! whole by the rules of `--out`, and only then moved into place.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::io::{self, BufRead};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use dago_wire::tree::{Entry, Extractor, Place, Problem};
use rustix::io::Errno;
use tempfile::TempDir;

use super::refs;
use super::repositories::{Change, Repositories, Verdict};
use crate::links;
use crate::returned::listed;

/// The copy's name in the private folder.
const COPY: &str = "copy";

#[derive(Debug, Default, Clone, Copy)]
pub struct Options {
    /// Whether to write what the tools of a repository that is there would run.
    pub allow_hooks: bool,
    /// Whether to write links that lead out of the copy.
    pub allow_links: bool,
}

pub struct Staged {
    place: Place,
    folder: TempDir,
    extractor: Extractor,
}

/// Something in the private folder, by its path below the copy.
struct Item {
    path: PathBuf,
    change: Change,
    target: Option<PathBuf>,
}

fn errno(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(match error.kind() {
        io::ErrorKind::NotFound => Errno::NOENT,
        io::ErrorKind::PermissionDenied => Errno::ACCESS,
        io::ErrorKind::ReadOnlyFilesystem => Errno::ROFS,
        _ => Errno::IO,
    })
}

/// `join` would end the top's own path in `/`.
fn below(top: &Path, path: &Path) -> PathBuf {
    if path.as_os_str().is_empty() { top.into() } else { top.join(path) }
}

impl Staged {
    pub fn new(place: Place) -> Result<Self, Errno> {
        let place = Place { folder: place.folder.canonicalize().map_err(errno)?, ..place };
        // A rename would put a file in place of a device.
        let old = place.name.as_ref().and_then(|name| place.folder.join(name).metadata().ok());
        if old.is_some_and(|old| !old.is_file() && !old.is_dir()) {
            return Err(Errno::PERM);
        }
        let mut builder = tempfile::Builder::new();
        builder.prefix(".dago-").permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
        let folder = builder.tempdir_in(&place.folder).map_err(errno)?;
        let extractor =
            Extractor::new(Place { folder: folder.path().into(), name: Some(COPY.into()) })?;
        Ok(Self { place, folder, extractor })
    }

    /// As [`Extractor::add`].
    pub fn add(&mut self, entry: &Entry, input: &mut impl BufRead) -> Result<Option<Problem>> {
        self.extractor.add(entry, input)
    }

    /// For a file that turns out not to have been read whole.
    pub fn discard(&mut self, path: &Path) {
        self.extractor.discard(path);
    }

    /// `warnings` gets a line for each kind of thing that is left out.
    pub fn move_in(self, options: Options, warnings: &mut Vec<String>) -> Result<Vec<Problem>> {
        let from = self.folder.path().join(COPY);
        let to = self.place.path();
        if from.symlink_metadata().is_err() {
            return Ok(Vec::new());
        }
        // What is on disk counts, since a stream may name a path twice.
        let items = list(&from).with_context(|| format!("can't read {}", from.display()))?;
        let [mut held, live, outward] = judge(&items, &to, options);
        // Such as `.git`: what it holds is judged by itself.
        let is_folder = |top: &Path, path: &Path| {
            below(top, path).symlink_metadata().is_ok_and(|one| one.is_dir())
        };
        held.retain(|path| !is_folder(&from, path) || !is_folder(&to, path));
        let left_out: HashSet<&Path> = held.iter().chain(&outward).copied().collect();
        held.retain(|path| !is_same(&below(&from, path), &below(&to, path)));
        let is_kept = |path: &Path| {
            left_out.is_empty() || !path.ancestors().any(|one| left_out.contains(one))
        };
        for item in items.iter().rev().filter(|item| !is_kept(&item.path)) {
            let remove =
                if item.change == Change::Folder { fs::remove_dir } else { fs::remove_file };
            remove(below(&from, &item.path)).context("can't leave out what must be")?;
        }
        let named =
            |paths: Vec<&Path>| {
                Vec::from_iter(paths.into_iter().map(|path| {
                    below(Path::new(self.place.name.as_deref().unwrap_or_default()), path)
                }))
            };
        warnings.extend(super::explain_hooks("cp", &named(held.clone()), &named(live)));
        warnings.extend(listed("link", "", named(outward.clone())).map(|what| {
            format!(
                "cp left out {what} that would lead out of the copy or to a repository's own files; \
                 --allow-links writes those too"
            )
        }));
        let packed = items.iter().filter(|item| item.change == Change::File && is_kept(&item.path));
        let hiding = Vec::from_iter(packed.flat_map(|item| refs::hiding(&from, &to, &item.path)));
        let hiding = listed("file", "", named(hiding.iter().map(|path| &**path).collect()));
        warnings.extend(hiding.map(|what| {
            format!(
                "the copy's packed-refs has other commits than {what} here, and git goes by yours; to \
                 get the copy's, put it in a new folder and `git pull` from there"
            )
        }));
        // One that is there keeps its mode.
        let folders =
            items.iter().filter(|item| item.change == Change::Folder).map(|item| &*item.path);
        let folders: HashSet<&Path> =
            folders.filter(|path| is_kept(path) && !is_folder(&to, path)).collect();
        let mut problems = Vec::new();
        let mut pending = Vec::from_iter(Some(PathBuf::new()).filter(|top| is_kept(top)));
        while let Some(path) = pending.pop() {
            match merge(&below(&from, &path), &below(&to, &path)) {
                Ok(names) => pending.extend(names.into_iter().map(|name| path.join(name))),
                Err(error) => problems.push(Problem::new(&path, errno(error))),
            }
        }
        // Removing it changes the time of the folder that it lies in.
        drop(self.folder);
        let extractor = self.extractor.moved(self.place, |path| folders.contains(path))?;
        Ok(if problems.is_empty() { extractor.finish() } else { problems })
    }
}

/// Each folder comes before what it holds.
fn list(top: &Path) -> io::Result<Vec<Item>> {
    let item = |path: PathBuf, kind: fs::FileType| {
        let target = kind.is_symlink().then(|| below(top, &path).read_link()).transpose()?;
        let change = match &target {
            Some(_) => Change::Link,
            None if kind.is_dir() => Change::Folder,
            None => Change::File,
        };
        io::Result::Ok(Item { path, change, target })
    };
    let (mut items, mut next) =
        (vec![item(PathBuf::new(), top.symlink_metadata()?.file_type())?], 0);
    while let Some(Item { path, change, .. }) = items.get(next) {
        if *change == Change::Folder {
            let path = path.clone();
            for entry in below(top, &path).read_dir()? {
                let entry = entry?;
                items.push(item(path.join(entry.file_name()), entry.file_type()?)?);
            }
        }
        next += 1;
    }
    Ok(items)
}

/// What is held back as a hook, what is a hook of a new repository, and the links that lead out.
fn judge<'a>(items: &'a [Item], to: &Path, options: Options) -> [Vec<&'a Path>; 3] {
    let mut repositories = Repositories::new(items.iter().map(|item| below(to, &item.path)));
    let mut verdict = |path: &Path, change| match options.allow_hooks {
        true => Verdict::Free,
        false => repositories.judge(path, change),
    };
    let [mut held, mut live, mut outward]: [Vec<&Path>; 3] = Default::default();
    let mut planned = HashMap::new();
    for Item { path, change, target } in items {
        match (verdict(&below(to, path), *change), target) {
            (Verdict::Held, _) => held.push(&**path),
            (_, Some(target)) => drop(planned.insert(below(to, path), &**target)),
            (Verdict::New, None) if *change == Change::File => live.push(path),
            _ => {}
        }
    }
    let links = items.iter().filter_map(|item| Some((&*item.path, item.target.as_deref()?)));
    for (path, target) in
        links.filter(|(path, _)| !options.allow_links && planned.contains_key(&below(to, path)))
    {
        let end = links::follow(&below(to, path), &planned).and_then(|mut passed| passed.pop());
        let is_safe = (dago_wire::link_stays_inside(path, target)
            || links::is_system_program(target))
            && end.is_some_and(|end| match end.starts_with(to) {
                true => verdict(&end, Change::Target) != Verdict::Held,
                false => links::is_system_program(&end),
            });
        outward.extend((!is_safe).then_some(path));
    }
    [held, live, outward]
}

/// Whether a small file or a link has come back as it is here, so that leaving it out is no news.
fn is_same(new: &Path, old: &Path) -> bool {
    let content = |path: &Path| match path.symlink_metadata().ok()? {
        found if found.is_symlink() => Some(Err(path.read_link().ok()?)),
        found if found.is_file() && found.len() < 1 << 20 => Some(Ok(fs::read(path).ok()?)),
        _ => None,
    };
    content(new).is_some_and(|new| Some(new) == content(old))
}

/// Moves one thing into place. If both are folders, it returns the names that have yet to be moved.
fn merge(from: &Path, to: &Path) -> io::Result<Vec<std::ffi::OsString>> {
    let is_folder = from.symlink_metadata()?.is_dir();
    match to.symlink_metadata() {
        Ok(old) if old.is_dir() && is_folder => {
            return from.read_dir()?.map(|entry| Ok(entry?.file_name())).collect();
        }
        Ok(old) if old.is_dir() => return Err(Errno::ISDIR.into()),
        Ok(_) if is_folder => return Err(Errno::NOTDIR.into()),
        _ => {}
    }
    fs::rename(from, to).map(|()| Vec::new())
}
