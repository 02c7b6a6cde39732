//! What an archive holds, by digest, and which of it may change on the way.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io::Seek;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use dago_archive::{Kind, stored};
use dago_common::sha256;
use dago_wire::data::{Data, Value};
use dago_wire::{DATA, RESULT};
use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

/// Names and endings that an interpreter or a loader may pick up without being told to.
const CODE_NAMES: [&str; 5] =
    ["__pycache__", "node_modules", "package.json", "tclIndex", "Makefile"];
const CODE_ENDINGS: &str =
    "py pyc pth pl pm pmc tcl tm sh bash rb js mjs cjs node lua php class jar so";

/// Each file's and link's path, with the digest of what it holds. Modes and times don't count.
/// It is BLAKE3, since both ends of every hop read all the files.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Inventory(BTreeMap<String, String>);

impl Inventory {
    pub fn of(archive: &File) -> Result<Self> {
        let mut files: BTreeMap<String, String> = BTreeMap::new();
        stored::entries(archive, |entry, body| {
            let digest = match &entry.kind {
                Kind::Folder => return Ok(()),
                Kind::File { .. } => {
                    blake3::Hasher::new().update_reader(body)?.finalize().to_string()
                }
                Kind::Symlink(target) => format!("-> {}", name(target)),
                Kind::HardLink(target) => files.get(&name(target)).cloned().unwrap_or_default(),
            };
            files.insert(name(&entry.path), digest);
            Ok(())
        })?;
        Ok(Self(files))
    }

    pub fn paths(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub fn digest(&self) -> String {
        sha256::of(serde_json::json!(self.0).to_string())
    }
}

/// A path as text. One that is not UTF-8 is escaped, behind a slash that no other starts with.
pub fn name(path: &Path) -> String {
    let escaped = || format!("/{}", path.as_os_str().as_bytes().escape_ascii());
    path.to_str().map_or_else(escaped, str::to_owned)
}

/// The files that an agent starts with.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Baseline {
    pub files: Inventory,
    /// Patterns of the files and folders that may change.
    pub state: Vec<String>,
    /// The variables of `agent.data` that start as numbers, and have to stay so: a shell's
    /// arithmetic runs what is not one.
    pub numbers: Vec<String>,
}

impl Baseline {
    /// `state` is what the agent's manifest marks. Python would write its caches anew, so they are
    /// taken out of `archive` first.
    pub fn new(archive: &File, state: &[String]) -> Result<Self> {
        let is_cache = |path: &Path| path.iter().any(|part| part == "__pycache__");
        let mut files = Inventory::of(archive)?;
        if files.paths().any(|path| is_cache(path.as_ref())) {
            stored::rewrite(archive, |path| !is_cache(path), &[])?;
            files = Inventory::of(archive)?;
        }
        let data = data(archive)?;
        let numbers = data
            .iter()
            .filter(|(_, value)| is_numeric(value) && !value.items().concat().is_empty());
        let numbers = numbers.map(|(name, _)| name.clone()).collect();
        let marked =
            state.iter().map(|path| path.trim().trim_start_matches("./").trim_end_matches('/'));
        let state = [DATA, RESULT].into_iter().chain(marked).map(str::to_owned).collect();
        Ok(Self { files, state, numbers })
    }

    pub fn check_numbers(&self, archive: &File) -> Result<()> {
        let data = data(archive)?;
        match self
            .numbers
            .iter()
            .find(|name| data.get(name).is_some_and(|value| !is_numeric(value)))
        {
            Some(name) => {
                bail!("{name:.64} was a number when the agent was signed, and has to stay one")
            }
            None => Ok(()),
        }
    }

    /// Before the first visit nothing may differ.
    pub fn check_start(&self, now: &Inventory) -> Result<()> {
        let mut paths = self.files.0.keys().chain(now.0.keys());
        match paths.find(|path| self.files.0.get(*path) != now.0.get(*path)) {
            Some(path) => bail!("{path:.200} is not as it was signed; sign the agent anew"),
            None => Ok(()),
        }
    }

    /// Fails if a signed file differs. Returns the new files that could be taken for code.
    pub fn check_later(&self, now: &Inventory) -> Result<Vec<String>> {
        ensure!(
            self.state.len() <= 102 && self.state.iter().all(|path| path.len() <= 200),
            "`state` has too many patterns, or too long a one"
        );
        let patterns = self.state.iter().flat_map(|path| [path.clone(), format!("{path}/*")]);
        let patterns: Vec<WildMatch> = patterns.map(|pattern| WildMatch::new(&pattern)).collect();
        // No pattern frees the code, or the files that say how it runs and where results go.
        let is_state = |path: &str| {
            [DATA, RESULT].contains(&path)
                || !path.starts_with("agent.") && patterns.iter().any(|one| one.matches(path))
        };
        for (path, signed) in &self.files.0 {
            if now.0.get(path) != Some(signed) && !is_state(path) {
                bail!(
                    "{path:.200} is not as it was signed; to change it, list it under `state` in agent.toml"
                );
            }
        }
        let new = now.0.keys().filter(|path| !self.files.0.contains_key(*path));
        // Node takes `helper` before `helper.js`.
        let stems: HashSet<&str> =
            self.files.paths().filter_map(|path| Some(path.rsplit_once('.')?.0)).collect();
        Ok(new
            .filter(|path| {
                (could_be_code(path) || stems.contains(path.as_str())) && !is_state(path)
            })
            .cloned()
            .collect())
    }

    /// [`Self::check_later`] for what another host has sent.
    pub fn check_sent(&self, now: &Inventory) -> Result<()> {
        match self.check_later(now)?.first() {
            Some(path) => bail!("{path:.200} is not signed, and could be taken for code"),
            None => Ok(()),
        }
    }
}

fn data(mut archive: &File) -> Result<Data> {
    let data = stored::Index::of(archive)?.data()?;
    Ok(archive.rewind().map(|()| data)?)
}

fn is_numeric(value: &Value) -> bool {
    value.items().iter().flatten().all(|byte| b"0123456789+-.".contains(byte))
}

fn could_be_code(path: &str) -> bool {
    let is_suspect = |part: &str| {
        let mut endings = part.split('.').skip(1);
        part.starts_with('.')
            || CODE_NAMES.contains(&part)
            || endings.any(|ending| CODE_ENDINGS.split(' ').any(|code| code == ending))
    };
    path.starts_with("agent.") || path.split('/').any(is_suspect)
}
