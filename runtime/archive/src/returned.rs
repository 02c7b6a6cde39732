//! The home as a run left it, made up from the archive that came back and the one that went in.
//!
//! An agent's archive comes back whole. A command's has only what the run made or changed.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io;
use std::mem::discriminant;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use dago_common::sha256;
use dago_common::units::Size;
use dago_wire::archive::{Note, Timestamp};

use crate::stored::{FOREIGN, Index};
use crate::{Entry, Kind, Writer, links};

/// The archives of a run that has ended.
#[derive(Clone, Copy)]
pub struct Run<'a> {
    pub returned: &'a File,
    /// What went in, if that is at hand.
    pub original: Option<&'a File>,
    pub is_command: bool,
    /// Whether an agent made more than one visit. The notes tell only of the last.
    pub has_moved: bool,
}

pub(crate) struct Item {
    /// Never a hard link.
    pub entry: Entry,
    /// Whether the run made or changed it, for all that we know.
    pub is_changed: bool,
    /// Whether its bytes are in the original, and under which name. Hard links share that.
    pub bytes: (bool, PathBuf),
}

pub struct Returned<'a> {
    now: Index<'a>,
    before: Option<Index<'a>>,
    is_command: bool,
    pub(crate) tree: BTreeMap<PathBuf, Item>,
    /// What went in and is no longer there, or is of another type now, with the time that it had.
    pub(crate) gone: BTreeMap<PathBuf, Timestamp>,
    pub(crate) special: Vec<PathBuf>,
    pub(crate) left_behind: BTreeSet<PathBuf>,
    /// By the jail's clock. `None` for an archive with no notes.
    pub(crate) packed: Option<Timestamp>,
    /// Why `gone` can't be known, if so.
    pub(crate) doubt: Option<&'static str>,
}

const NO_NOTES: &str = "the host did not tell what the run removed: it has kept files back, or its \
                        DAGO is too old and needs an upgrade";
const HAS_MOVED: &str = "what went in is not known for an agent that has moved; let `dago send` \
                         itself wait for it";

impl<'a> Returned<'a> {
    pub fn of(run: Run<'a>) -> Result<Self> {
        let (now, before) = (Index::of(run.returned)?, run.original.map(Index::of).transpose()?);
        let (mut tree, mut gone, mut packed) = (BTreeMap::new(), BTreeMap::new(), None);
        let (mut special, mut left_behind) = (Vec::new(), BTreeSet::new());
        for entry in now.entries() {
            tree.insert(entry.path.clone(), item(&now, entry, false)?);
        }
        for note in now.notes.iter().cloned() {
            match note {
                Note::Packed(time) => packed = Some(time),
                Note::Gone(path, time) => drop(gone.insert(path, time)),
                Note::Special(path) => special.push(path),
                Note::LeftBehind(path) => drop(left_behind.insert(path)),
                Note::Link(path, mtime, target) => {
                    let entry = Entry { path, kind: Kind::Symlink(target), mode: 0o777, mtime };
                    tree.insert(entry.path.clone(), item(&now, &entry, false)?);
                }
            }
        }
        let doubt = match packed {
            None => Some(NO_NOTES),
            Some(_) => (run.has_moved && before.is_none()).then_some(HAS_MOVED),
        };
        let is_command = run.is_command;
        let mut home =
            Self { now, before, is_command, tree, gone, special, left_behind, packed, doubt };
        home.compare()?;
        if doubt.is_some() {
            home.gone.clear();
        }
        Ok(home)
    }

    /// Whether `returned` comes from a host that keeps a command's original.
    pub fn has_notes(returned: &File) -> Result<bool> {
        Ok(!Index::of(returned)?.notes.is_empty())
    }

    /// With the original at hand, nothing counts as gone that is not in it.
    fn compare(&mut self) -> Result<()> {
        let Some(before) = &self.before else { return Ok(()) };
        let told = std::mem::take(&mut self.gone);
        for old in before.entries().filter(|old| old.path != Path::new(dago_wire::STDIN)) {
            let (path, old) = (&old.path, item(before, old, true)?);
            let is_there = match self.tree.get(path) {
                Some(new) => {
                    let (is_same, kind) = (self.is_same(&old, new)?, &new.entry.kind);
                    let is_there = discriminant(kind) == discriminant(&old.entry.kind);
                    self.tree.entry(path.clone()).and_modify(|new| new.is_changed = !is_same);
                    is_there
                }
                None => self.is_command && self.doubt.is_none() && !told.contains_key(path),
            };
            if !is_there {
                self.gone.insert(path.clone(), old.entry.mtime);
            } else if !self.left_behind.contains(path) || old.entry.kind == Kind::Folder {
                self.tree.entry(path.clone()).or_insert(old);
            }
        }
        self.gone.retain(|path, _| told.contains_key(path) || !self.left_behind.contains(path));
        Ok(())
    }

    fn is_same(&self, old: &Item, new: &Item) -> Result<bool> {
        let (was, is) = (&old.entry, &new.entry);
        if matches!(was.kind, Kind::Symlink(_)) || was.kind != is.kind {
            return Ok(was.kind == is.kind);
        }
        let digest = |item| anyhow::Ok(sha256::of_all(self.open(item)?)?);
        Ok(was.mode == is.mode
            && [was.mtime, was.mtime.coarse()].contains(&is.mtime)
            && (was.kind == Kind::Folder || digest(old)? == digest(new)?))
    }

    /// The bytes of a regular file.
    pub(crate) fn open(&self, item: &Item) -> Result<io::Take<&'a File>> {
        let (is_original, name) = &item.bytes;
        let index = self.before.as_ref().filter(|_| *is_original).unwrap_or(&self.now);
        index.open(name)?.context(FOREIGN)
    }

    /// What went in at `path`, if the original is at hand.
    pub(crate) fn original(&self, path: &Path) -> Option<Item> {
        let before = self.before.as_ref()?;
        item(before, before.entry(path)?, true).ok()
    }

    /// Whether anything is known to have gone in.
    pub(crate) fn had_files(&self) -> bool {
        let mut entries = self.before.iter().flat_map(Index::entries);
        entries.any(|entry| entry.path != Path::new(dago_wire::STDIN))
    }

    /// Writes the home as a tar that is safe to unpack, and tells `warnings` what that lacks.
    pub fn write_archive(&self, output: &File, warnings: &mut Vec<String>) -> Result<()> {
        if self.is_command && self.packed.is_none() && (self.before.is_none() || self.had_files()) {
            warnings.push(format!("the archive has only the changed files, since {NO_NOTES}"));
        }
        let may_lead_out = |item: &Item| matches!(&item.entry.kind, Kind::Symlink(target) if !dago_wire::link_stays_inside(&item.entry.path, target));
        if self.packed.is_none() && self.before.is_none() && !self.tree.values().any(may_lead_out) {
            // With nothing to add or to leave out, it keeps the bytes that it has always had.
            return self.now.copy_to(output);
        }
        let (mut writer, mut first_names) = (Writer::new(output, Size::ANY)?, HashMap::new());
        let mut outward = Vec::new();
        for (path, item) in &self.tree {
            let mut entry = item.entry.clone();
            match &entry.kind {
                Kind::File { .. } => {
                    let first = *first_names.entry(&item.bytes).or_insert(path);
                    if first == path || *path == item.bytes.1 {
                        writer.add(&entry, self.open(item)?)?;
                        continue;
                    }
                    entry.kind = Kind::HardLink(first.clone());
                }
                // An agent's archive has to be fit to be handed in again.
                Kind::Symlink(target)
                    if !(dago_wire::link_stays_inside(path, target)
                        || self.is_command && links::is_system_program(target)) =>
                {
                    outward.push(path.clone());
                    continue;
                }
                _ => {}
            }
            writer.add(&entry, io::empty())?;
        }
        let lacking = [
            listed("link", " that may point out of the home", &outward),
            listed("special file", "", &self.special),
            listed("path", " beyond an archive's bounds", &self.left_behind),
        ];
        warnings.extend(joined(lacking).map(|what| format!("the archive lacks {what}")));
        writer.finish().map(drop)
    }
}

fn item(index: &Index, entry: &Entry, is_original: bool) -> Result<Item> {
    let first = match &entry.kind {
        Kind::HardLink(target) => index.entry(target).filter(|first| first.size().is_some()),
        _ => Some(entry),
    };
    let first = first.context(FOREIGN)?;
    Ok(Item {
        entry: Entry { path: entry.path.clone(), ..first.clone() },
        is_changed: !is_original,
        bytes: (is_original, first.path.clone()),
    })
}

/// As in `4 links (a, b, c, …)`. `None` for no paths.
pub fn listed(
    noun: &str,
    detail: &str,
    paths: impl IntoIterator<Item: AsRef<Path>>,
) -> Option<String> {
    let paths = Vec::from_iter(paths);
    let shown =
        paths.iter().take(3).map(|path| format!("{:.100}", path.as_ref().to_string_lossy()));
    let names: Vec<_> = shown.chain((paths.len() > 3).then(|| "…".into())).collect();
    let (count, plural) = (paths.len(), if paths.len() > 1 { "s" } else { "" });
    (count > 0).then(|| format!("{count} {noun}{plural}{detail} ({})", names.join(", ")))
}

pub(crate) fn joined<const N: usize>(lists: [Option<String>; N]) -> Option<String> {
    lists.into_iter().flatten().reduce(|all, next| format!("{all}, {next}"))
}
