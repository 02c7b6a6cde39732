//! What a repository's tools run unseen: its hooks, its settings, and whatever points at others.
//!
//! It judges by what is on disk when it is first asked, so ask before anything is written.

use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::rc::Rc;

use crate::links;

/// The names under which tools keep a repository at the top of its files.
const STORES: [&str; 10] =
    [".git", ".hg", ".sl", ".jj", ".bzr", ".svn", "_darcs", ".pijul", ".fslckout", "_FOSSIL_"];
/// Git takes any folder for its own that has `HEAD`, and `commondir` or the other two.
const GIT_MARKS: [&str; 4] = ["HEAD", "commondir", "objects", "refs"];
const GIT_SETTINGS: [&str; 3] = ["config", "config.worktree", "hooks"];
/// What git only reads as data. All else in its folder is held back.
const GIT_DATA: &str = "objects refs reftable logs lfs rr-cache index packed-refs shallow \
                        description gc.log gc.pid auto_merge locked";
const GIT_PATH_SETTINGS: &str = r"^(core\.(hookspath|fsmonitor)|include(if\..*)?\.path)$";

#[derive(Clone, Copy, PartialEq)]
pub enum Change {
    File,
    Folder,
    Link,
    /// A link elsewhere is to point here.
    Target,
    Removal,
}

#[derive(PartialEq)]
pub enum Verdict {
    Free,
    /// A hook or a setting of a new repository that lies in no other.
    New,
    Held,
}

/// What is known of one folder.
struct Facts {
    /// It has one of [`STORES`].
    has_store: bool,
    is_git: bool,
    becomes_git: bool,
    /// The hooks and settings of its repository, wherever they lie, and the links to them. Folded.
    live: Vec<PathBuf>,
}

pub struct Repositories {
    /// The [`GIT_MARKS`] that are coming. Folded.
    marks: HashSet<PathBuf>,
    facts: HashMap<OsString, Rc<Facts>>,
}

impl Repositories {
    /// All paths are absolute. `coming` are those that are to be written.
    pub fn new(coming: impl Iterator<Item = PathBuf>) -> Self {
        let is_mark = |path: &PathBuf| {
            path.file_name().is_some_and(|name| is_among(&fold_name(name), &GIT_MARKS))
        };
        Self { marks: coming.filter(is_mark).map(|path| fold(&path)).collect(), facts: [].into() }
    }

    pub fn judge(&mut self, path: &Path, change: Change) -> Verdict {
        let (names, folded) = (Vec::from_iter(path.iter().map(fold_name)), OnceCell::new());
        let folded = || folded.get_or_init(|| PathBuf::from_iter(&names));
        let (mut folder, mut is_inside, mut is_new, mut is_held) =
            (PathBuf::new(), false, false, false);
        for (depth, name) in path.iter().enumerate() {
            let (facts, rest) = (self.facts(&folder), &names[depth..]);
            folder.push(name);
            let may_redirect = !matches!(change, Change::Folder | Change::Target);
            let touches = |live| {
                folded().starts_with(live) || may_redirect && Path::starts_with(live, folded())
            };
            if facts.live.iter().any(|live| touches(live)) {
                return Verdict::Held;
            }
            // The innermost counts: a submodule's folder lies in git's, and a worktree may too.
            if facts.is_git || facts.has_store {
                (is_inside, is_held) = (true, facts.is_git && !is_git_data(rest, change));
            }
            let is_store = is_among(&rest[0], &STORES);
            let makes_git = facts.becomes_git
                && (is_among(&rest[0], &GIT_MARKS) || is_among(&rest[0], &GIT_SETTINGS));
            is_new |= is_store || makes_git;
            if is_inside && (makes_git || is_store && !self.may_enter(&folder, rest, change)) {
                return Verdict::Held;
            }
        }
        let is_live = |name: &String| name == "hgrc" || GIT_SETTINGS.contains(&name.as_str());
        match is_held {
            true => Verdict::Held,
            false if is_new && !is_inside && names.iter().rev().take(2).any(is_live) => {
                Verdict::New
            }
            false => Verdict::Free,
        }
    }

    /// `names` start with that of `store`.
    fn may_enter(&mut self, store: &Path, names: &[String], change: Change) -> bool {
        match (names[0].as_str(), names.get(1)) {
            (".git", Some(_)) => self.facts(store).is_git,
            (".hg" | ".sl", Some(name)) => {
                is_real_folder(store)
                    && !matches!(change, Change::Link | Change::Target)
                    && !["hgrc", "config", "sharedpath"].iter().any(|live| name.starts_with(live))
            }
            _ => false,
        }
    }

    fn facts(&mut self, folder: &Path) -> Rc<Facts> {
        if let Some(known) = self.facts.get(folder.as_os_str()) {
            return known.clone();
        }
        let learn = || {
            let is_there = folder.is_absolute() && folder.symlink_metadata().is_ok();
            let has = |name: &str| is_there && folder.join(name).symlink_metadata().is_ok();
            let comes = |name: &str| {
                !self.marks.is_empty() && self.marks.contains(&fold(&folder.join(name)))
            };
            let is_git = is_marked(GIT_MARKS.map(has)) && is_real_folder(folder);
            let git =
                if is_git { Some(folder.into()) } else { has(".git").then(|| folder.join(".git")) };
            Rc::new(Facts {
                has_store: STORES.into_iter().any(has),
                is_git,
                becomes_git: !is_git && is_marked(GIT_MARKS.map(|name| has(name) || comes(name))),
                live: git.map(|git| live_paths(folder, &git)).unwrap_or_default(),
            })
        };
        self.facts.entry(folder.into()).or_insert_with(learn).clone()
    }
}

fn is_marked([head, common, objects, refs]: [bool; 4]) -> bool {
    head && (common || objects && refs)
}

fn is_real_folder(path: &Path) -> bool {
    path.is_dir() && path.canonicalize().is_ok_and(|real| real == path)
}

/// `names` are those below git's folder.
fn is_git_data(names: &[String], change: Change) -> bool {
    let names: Vec<&str> = names.iter().map(String::as_str).collect();
    match (change, &names[..]) {
        (Change::Link | Change::Target, _) => false,
        // Without them, the next run would not find a repository here.
        (Change::Removal, ["head" | "objects" | "refs"]) => false,
        (_, ["objects", "info", name, ..]) => !name.ends_with("alternates"),
        (Change::Folder, ["info" | "branches"]) => true,
        (_, ["info", "exclude" | "refs" | "sparse-checkout"]) => true,
        (_, [name, ..]) => {
            GIT_DATA.split(' ').any(|data| data == *name)
                || ["head", "msg"].iter().any(|end| name.ends_with(end))
                || ["merge_", "bisect_", "sharedindex."].iter().any(|start| name.starts_with(start))
        }
        (_, []) => false,
    }
}

/// Hooks and settings may lie among the files, by a link or by a setting. Git is asked for its
/// settings, which runs none of them. Where there is no git, nothing runs them either.
fn live_paths(folder: &Path, git: &Path) -> Vec<PathBuf> {
    let mut ask = Command::new("git");
    ask.arg("-C").arg(folder).env_remove("GIT_DIR").env_remove("GIT_CONFIG").stdin(Stdio::null());
    ask.args(["config", "-z", "--show-origin", "--path", "--get-regexp", GIT_PATH_SETTINGS]);
    let answer = ask.output().map(|output| output.stdout).unwrap_or_default();
    let fields: Vec<&[u8]> = answer.split(|&byte| byte == 0).collect();
    let named = fields.chunks_exact(2).filter_map(|pair| {
        let (key, value) = pair[1].split_at(pair[1].iter().position(|&byte| byte == b'\n')?);
        let file = folder.join(OsStr::from_bytes(pair[0].strip_prefix(b"file:").unwrap_or(b"")));
        let base = if key.starts_with(b"include") { file.parent()? } else { folder };
        let path = base.join(OsStr::from_bytes(Some(&value[1..]).filter(|to| !to.is_empty())?));
        // Husky's hooks only call those in the folder above.
        Some(if path.ends_with(".husky/_") { path.parent()?.into() } else { path })
    });
    let mut paths: Vec<PathBuf> = named.chain(GIT_SETTINGS.map(|name| git.join(name))).collect();
    let hooks = paths.iter().flat_map(fs::read_dir).flatten().flatten().map(|hook| hook.path());
    paths.extend(Vec::from_iter(hooks.filter(|hook| hook.is_symlink())));
    let passed = paths.iter().filter_map(|path| links::follow(path, &HashMap::new()));
    passed.flatten().map(|path| fold(&path)).collect()
}

fn is_among(folded: &str, names: &[&str]) -> bool {
    names.iter().any(|name| name.eq_ignore_ascii_case(folded))
}

fn fold(path: &Path) -> PathBuf {
    path.iter().map(fold_name).collect()
}

/// The same for all names that one of the file systems of Linux, macOS or Windows takes for one.
fn fold_name(name: impl AsRef<OsStr>) -> String {
    let is_ignored = |c| matches!(c, '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2060}'..='\u{206f}' | '\u{feff}');
    let name = name.as_ref().to_string_lossy();
    let name = match name.is_ascii() {
        true => name.to_ascii_lowercase(),
        false => name.to_uppercase().to_lowercase().replace(is_ignored, ""),
    };
    match name.split(':').next().unwrap_or_default().trim_end_matches(['.', ' ']) {
        "" => name,
        "git~1" => ".git".into(),
        "hg~1" => ".hg".into(),
        plain if plain.len() < name.len() => plain.into(),
        _ => name,
    }
}
