//! What `--in` and `cp` leave behind when they are told to.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use glob::{MatchOptions, Pattern};

#[derive(Debug, Default, Clone)]
pub struct Skip {
    /// As in `.gitignore`: one with a `/` before its end is a path from the top, and any other a name
    /// at any depth. A `/` at the end means only folders. A path may also start with the top's own, as
    /// a shell completes it.
    pub patterns: Vec<String>,
    /// Whether to leave out what git ignores.
    pub gitignore: bool,
}

/// A [`Skip`] for one folder.
pub struct Skipper {
    rules: Vec<Rule>,
    /// The top as it was given and in full, unless it stands for what it holds.
    top: Option<[PathBuf; 2]>,
    /// The top, if git is asked.
    repository: Option<PathBuf>,
    /// It grows with each repository that is met inside.
    ignored: Mutex<HashSet<PathBuf>>,
}

struct Rule {
    pattern: Pattern,
    /// For a whole path: what may stand before the part below the top. `None` for a name.
    starts: Option<Vec<PathBuf>>,
    is_anchored: bool,
    is_for_folders: bool,
}

/// As a pattern has it, with no `/` or `./` in front.
fn plain(path: &Path) -> PathBuf {
    path.iter().filter(|part| *part != "." && *part != "/").collect()
}

impl Rule {
    fn parse(text: &str, top: &Path) -> Result<Self> {
        ensure!(
            !text.replace("[,]", "").contains(','),
            "--exclude {text} is one pattern; give --exclude for each, or write [,] for a comma in a name"
        );
        let bare = text.trim_end_matches('/');
        let pattern = Pattern::new(bare.trim_start_matches("./").trim_start_matches('/'));
        let pattern = pattern.with_context(|| format!("--exclude {text}"))?;
        let full = std::path::absolute(top).unwrap_or_default();
        let tops = match text.starts_with('/') {
            true => vec![Path::new(""), &full],
            false => vec![Path::new(""), top, top.file_name().unwrap_or_default().as_ref()],
        };
        // A `*` must not stand for the top's name, which would shift the whole pattern.
        let starts =
            tops.into_iter().map(plain).filter(|top| Path::new(pattern.as_str()).starts_with(top));
        let starts = bare.contains('/').then(|| starts.collect());
        Ok(Self {
            pattern,
            starts,
            is_anchored: text.starts_with('/'),
            is_for_folders: text.ends_with('/'),
        })
    }

    fn fits(&self, part: &Path, is_folder: bool) -> bool {
        let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
        (is_folder || !self.is_for_folders)
            && self.pattern.matches_with(&part.to_string_lossy(), options)
    }

    /// `path` is below the top.
    fn matches(&self, path: &Path, is_folder: bool) -> bool {
        match &self.starts {
            None => self.fits(path.file_name().unwrap_or_default().as_ref(), is_folder),
            Some(starts) => starts.iter().any(|start| self.fits(&start.join(path), is_folder)),
        }
    }

    fn matches_top(&self, [given, full]: &[PathBuf; 2], is_folder: bool) -> bool {
        match (&self.starts, self.is_anchored) {
            (None, _) => self.matches(given, is_folder),
            (_, true) => self.fits(full, is_folder),
            (_, false) => self.fits(given, is_folder),
        }
    }
}

impl Skip {
    pub fn in_folder(&self, top: &Path) -> Result<Skipper> {
        let repository = (self.gitignore && top.is_dir()).then(|| top.to_owned());
        let ignored = repository.as_deref().map(ignored_by_git).transpose()?.unwrap_or_default();
        let rules =
            self.patterns.iter().map(|text| Rule::parse(text, top)).collect::<Result<_>>()?;
        let full = std::path::absolute(top).unwrap_or_default();
        let top = dago_wire::tree::name_of(top).map(|_| [top, &full].map(plain));
        Ok(Skipper { rules, top, repository, ignored: ignored.into() })
    }
}

impl Skipper {
    /// Whether the top itself stays behind, as one of the many that a shell's `*` has named.
    pub fn skips_top(&self, is_folder: bool) -> bool {
        self.top.iter().any(|top| self.rules.iter().any(|rule| rule.matches_top(top, is_folder)))
    }

    /// `path` starts at the top.
    pub fn skips(&self, path: &Path, is_folder: bool) -> bool {
        let matches = |rule: &Rule| rule.matches(path, is_folder);
        let mut ignored = self.ignored.lock().unwrap_or_else(PoisonError::into_inner);
        if ignored.contains(path) || self.rules.iter().any(matches) {
            return true;
        }
        let inner = self.repository.as_ref().filter(|_| is_folder).map(|top| top.join(path));
        if let Some(inner) = inner.filter(|folder| folder.join(".git").exists()) {
            // What only looks like a repository is an ordinary folder.
            ignored.extend(ignored_by_git(&inner).into_iter().flatten().map(|one| path.join(one)));
        }
        false
    }
}

/// Git knows of the user's own lists too, and that a tracked file is never ignored.
fn ignored_by_git(top: &Path) -> Result<HashSet<PathBuf>> {
    let mut git = Command::new("git");
    git.arg("-C").arg(top).args(["-c", "core.fsmonitor=false", "ls-files", "-z"]);
    git.args(["--others", "--ignored", "--exclude-standard", "--directory"]).stdin(Stdio::null());
    let answer = git.output().context("--gitignore needs git; install it, or use --exclude")?;
    ensure!(
        answer.status.success(),
        "--gitignore needs a git repository, and git says: {}",
        String::from_utf8_lossy(&answer.stderr).trim()
    );
    let mut paths: Vec<&Path> = answer
        .stdout
        .split(|byte| *byte == 0)
        .map(|path| Path::new(OsStr::from_bytes(path)))
        .collect();
    paths.retain(|path| !path.as_os_str().is_empty());
    Ok(paths.into_iter().map(|path| path.iter().collect()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_may_start_with_the_folder_that_is_copied() {
        let skipper = |pattern: &str, top: &str| {
            Skip { patterns: vec![pattern.into()], gitignore: false }.in_folder(Path::new(top))
        };
        let skips =
            |pattern: &str, top| skipper(pattern, top).unwrap().skips(Path::new("key"), false);
        let full = std::path::absolute("work/app/key").unwrap();
        for pattern in ["work/app/key", "./work/app/k*", "app/key", full.to_str().unwrap()] {
            assert!(skips(pattern, "work/app") && skips(pattern, "./work/app/."), "{pattern}");
        }
        assert!(skips("../app/key", "../app") && !skips("/app/key", "app"));
        let skips_top = |pattern: &str, top| skipper(pattern, top).unwrap().skips_top(false);
        assert!(
            ["app/key", "k*", "./app/key", "app/k*", "**/key"]
                .iter()
                .all(|pattern| skips_top(pattern, "app/key"))
        );
        assert!(
            !skips_top("/*", "app") && !skips_top("app/*", "app") && !skips_top("app", "app/.")
        );
        assert!(!skips("*/key", "app") && !skips("other/key", "app") && !skips("app", "app"));
        assert!(skipper("*.{o,c}", "app").is_err() && skipper("a[,]b", "app").is_ok());
    }

    #[test]
    fn a_pattern_means_what_it_would_in_gitignore() {
        let skips = |pattern: &str, path: &str| {
            let skip = Skip { patterns: vec![pattern.into()], gitignore: false };
            skip.in_folder(Path::new("")).unwrap().skips(Path::new(path), path.ends_with('/'))
        };
        assert!(skips("*.o", "a/b.o") && skips("build", "a/build/") && skips("build/", "a/build/"));
        assert!(
            skips("/a", "a")
                && skips("./a", "a")
                && skips("a/*.c", "a/b.c")
                && skips("a/**/c", "a/b/b/c")
        );
        assert!(
            !skips("/a", "b/a")
                && !skips("a/*.c", "a/b/c.c")
                && !skips("build/", "build")
                && !skips("*.o", "o")
        );
    }
}
