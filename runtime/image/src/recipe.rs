//! Images from the host's own programs: those that a recipe lists, with their libraries.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use dago_common::paths::trace;
use glob::Pattern;
use serde::Deserialize;

use crate::tree::Tree;
use crate::{Access, Draft, Origin, progress};

const SHIPPED: [(&str, &str); 2] = [
    ("minimal", include_str!("../../../images/minimal.toml")),
    ("python", include_str!("../../../images/python.toml")),
];
/// Not the caller's PATH: the image must not depend on who builds it.
const PROGRAM_FOLDERS: [&str; 6] =
    ["/usr/bin", "/bin", "/usr/sbin", "/sbin", "/usr/local/bin", "/usr/local/sbin"];

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Recipe {
    #[serde(skip)]
    source: String,
    /// A shipped recipe that this one adds to.
    extends: Option<String>,
    programs: Vec<String>,
    /// Patterns of files and folders. One that ends in `?` may match nothing.
    files: Vec<String>,
    exclude: Vec<String>,
    env: BTreeMap<String, String>,
}

impl Recipe {
    /// A shipped recipe by its name, or a file.
    pub fn load(name: &str) -> Result<Self> {
        let text = match SHIPPED.iter().find(|(shipped, _)| *shipped == name) {
            Some((_, text)) => text.to_string(),
            None => fs::read_to_string(name).with_context(|| {
                format!("{name} is neither a shipped recipe (minimal, python) nor a readable file")
            })?,
        };
        let mut recipe: Self =
            toml::from_str(&text).with_context(|| format!("the recipe {name} is not valid"))?;
        if let Some(base) = &recipe.extends {
            let is_shipped = SHIPPED.iter().any(|(shipped, _)| shipped == base);
            ensure!(is_shipped, "{name}: `extends` takes a shipped recipe, minimal or python");
            let base = Self::load(base)?;
            recipe.programs.extend(base.programs);
            recipe.files.extend(base.files);
            recipe.exclude.extend(base.exclude);
            recipe.env = base.env.into_iter().chain(recipe.env).collect();
        }
        Ok(Self { source: format!("recipe {name}"), ..recipe })
    }

    pub fn build(self, draft: &mut Draft) -> Result<Origin> {
        let exclude = self.exclude.iter().map(|text| Pattern::new(text).context(text.clone()));
        let mut collector = Collector {
            tree: &mut draft.tree,
            exclude: exclude.collect::<Result<_>>()?,
            done: HashSet::new(),
            interpreters: HashSet::new(),
            binaries: Vec::new(),
            bar: progress::step(format_args!("collecting the files of the {}", self.source), None),
        };
        // Where /bin is a link into /usr, scripts name programs by either path.
        for folder in PROGRAM_FOLDERS.iter().map(Path::new).filter(|folder| folder.is_symlink()) {
            collector.add_links(folder)?;
        }
        for program in &self.programs {
            collector.add_program(program)?;
        }
        for pattern in &self.files {
            matches(pattern)?.iter().try_for_each(|path| collector.add(path))?;
        }
        for binaries in std::mem::take(&mut collector.binaries).chunks(200) {
            libraries(binaries)?.iter().try_for_each(|library| collector.add(library))?;
        }
        Ok(Origin { source: self.source, env: self.env, ..Origin::default() })
    }
}

fn matches(text: &str) -> Result<Vec<PathBuf>> {
    let (pattern, optional) = text.strip_suffix('?').map_or((text, false), |bare| (bare, true));
    ensure!(pattern.starts_with('/'), "{pattern} in `files` must be an absolute path");
    let found: Vec<_> = glob::glob(pattern).context(text.to_owned())?.flatten().collect();
    ensure!(optional || !found.is_empty(), "nothing matches {pattern}; install it, or end it in ?");
    Ok(found)
}

struct Collector<'a> {
    tree: &'a mut Tree,
    exclude: Vec<Pattern>,
    done: HashSet<PathBuf>,
    interpreters: HashSet<String>,
    binaries: Vec<PathBuf>,
    bar: indicatif::ProgressBar,
}

impl Collector<'_> {
    fn add_program(&mut self, name: &str) -> Result<()> {
        let mut places = PROGRAM_FOLDERS.iter().map(|folder| Path::new(folder).join(name));
        let program = places.find(|place| place.is_file()).with_context(|| {
            format!("this machine has no program {name}; install it, or take it out of the recipe")
        })?;
        self.add(&program)?;
        let head = head(&File::open(&program)?)?;
        let line = head.strip_prefix(b"#!").and_then(|rest| rest.split(|&b| b == b'\n').next());
        let line = String::from_utf8_lossy(line.unwrap_or_default());
        let words: Vec<_> = line.split_whitespace().filter(|word| !word.starts_with('-')).collect();
        let needed = if words.first().is_some_and(|first| first.ends_with("/env")) { 2 } else { 1 };
        for interpreter in words.into_iter().take(needed) {
            if self.interpreters.insert(interpreter.into()) {
                self.add_program(interpreter)?;
            }
        }
        Ok(())
    }

    /// Copies the links on the way to `path`, and returns where they lead.
    fn add_links(&mut self, path: &Path) -> Result<PathBuf> {
        let host = Path::new("/");
        let (real, links) = trace(host, path)?;
        for link in links.iter().map(|link| host.join(link)) {
            if self.done.insert(link.clone()) {
                self.tree.add_symlink(&link, &fs::read_link(&link)?)?;
            }
        }
        Ok(host.join(real))
    }

    fn add(&mut self, path: &Path) -> Result<()> {
        if self.exclude.iter().any(|pattern| pattern.matches_path(path)) {
            return Ok(());
        }
        let real = self.add_links(path)?;
        // A link may lead nowhere on the host too.
        let Ok(found) = fs::metadata(&real) else { return Ok(()) };
        if !self.done.insert(real.clone()) {
            return Ok(());
        }
        ensure!(
            found.mode() & 0o004 != 0,
            "not every user may read {}, so no agent could; list it under `exclude`",
            real.display()
        );
        for folder in real.ancestors().skip(1) {
            ensure!(
                fs::metadata(folder)?.mode() & 0o001 != 0,
                "not every user may enter {}, so no agent could read {}; list it under `exclude`",
                folder.display(),
                path.display()
            );
        }
        let failed = || format!("can't copy {}", real.display());
        if found.is_dir() {
            self.tree.add_folder(&real, Access::Kept(found.mode())).with_context(failed)?;
            for entry in fs::read_dir(&real).with_context(failed)? {
                let path = entry?.path();
                // A link to a folder is kept as a link, or one could bring in the whole machine.
                match path.is_symlink() && path.is_dir() {
                    true => drop(self.add_links(&path)?),
                    false => self.add(&path)?,
                }
            }
        } else if found.is_file() {
            let file = File::open(&real).with_context(failed)?;
            if head(&file)?.starts_with(b"\x7fELF") {
                self.binaries.push(real.clone());
            }
            let (time, body) = (found.modified()?, self.bar.wrap_read(file));
            self.tree
                .add_file(&real, Access::Kept(found.mode()), time, body)
                .with_context(failed)?;
        }
        Ok(())
    }
}

fn head(file: &File) -> Result<Vec<u8>> {
    let mut head = vec![0; 256];
    let length = file.read_at(&mut head, 0)?;
    head.truncate(length);
    Ok(head)
}

/// All that the host's loader would load for `binaries`, itself too.
fn libraries(binaries: &[PathBuf]) -> Result<Vec<PathBuf>> {
    // It fails for a static program, which is no error here.
    let listing = Command::new("ldd")
        .args(binaries)
        .env_clear()
        .env("PATH", PROGRAM_FOLDERS.join(":"))
        .output()
        .context("can't run ldd, which finds the libraries; install the package libc-bin")?;
    let (mut user, mut found) = (binaries[0].display().to_string(), Vec::new());
    for line in String::from_utf8_lossy(&listing.stdout).lines() {
        let Some(line) = line.strip_prefix('\t') else {
            user = line.trim_end_matches(':').to_owned();
            continue;
        };
        if let Some(library) = line.strip_suffix(" => not found") {
            bail!("{user} needs {library}, which this machine lacks; install it, or use `exclude`");
        }
        let names = line.rsplit_once(" (").map_or(line, |(names, _)| names).split(" => ");
        found.extend(names.filter(|name| name.starts_with('/')).map(PathBuf::from));
    }
    Ok(found)
}
