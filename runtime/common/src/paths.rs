//! Paths inside another root than the machine's.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Component, Path, PathBuf};

use anyhow::{Result, ensure};

const MAX_LINKS: usize = 40;

/// `path` with the account's home in place of a leading `~`.
pub fn in_home(path: &Path) -> PathBuf {
    let expand = || Some(crate::lookup::home_folder()?.join(path.strip_prefix("~").ok()?));
    path.starts_with("~").then(expand).flatten().unwrap_or_else(|| path.to_owned())
}

/// Where `path` leads if `root` is taken for `/`: a relative path that holds no link and no `..`.
/// It need not exist.
pub fn resolve(root: &Path, path: &Path) -> Result<PathBuf> {
    trace(root, path).map(|(real, _)| real)
}

/// [`resolve`], and the links on the way.
pub fn trace(root: &Path, path: &Path) -> Result<(PathBuf, Vec<PathBuf>)> {
    let (mut real, mut rest, mut links) = (PathBuf::new(), path.to_owned(), Vec::new());
    loop {
        let mut parts = rest.components();
        let Some(part) = parts.next() else { return Ok((real, links)) };
        let mut next = parts.as_path().to_owned();
        match part {
            Component::RootDir => real.clear(),
            Component::ParentDir => drop(real.pop()),
            Component::Normal(name) => match fs::read_link(root.join(&real).join(name)) {
                Ok(target) => {
                    ensure!(links.len() < MAX_LINKS, "its links go round in a circle");
                    links.push(real.join(name));
                    next = target.join(next);
                }
                Err(error) if is_absent(&error) || error.kind() == ErrorKind::InvalidInput => {
                    real.push(name);
                }
                Err(error) => return Err(error.into()),
            },
            Component::CurDir | Component::Prefix(_) => {}
        }
        rest = next;
    }
}

pub fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}
