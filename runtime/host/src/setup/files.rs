//! Writing the files that other programs read.

use std::fs;
use std::io::{ErrorKind, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use dago_common::disk;
use tempfile::NamedTempFile;

/// `path` as text that is itself between double quotes to a shell, to OpenSSH and to systemd.
pub fn literal(path: &Path) -> Result<&str> {
    let is_inert = |c: char| c.is_alphanumeric() || " /._-+,@=:".contains(c);
    let text = path.to_str().with_context(|| format!("{path:?} is not UTF-8; use another path"))?;
    let active: String = text.chars().filter(|&c| !is_inert(c)).collect();
    ensure!(
        active.is_empty(),
        "{text} has {active:?}, which a shell, ssh or systemd could act on; use another path"
    );
    Ok(text)
}

/// [`literal`] in quotes, if it needs them.
pub fn word(path: &Path) -> Result<String> {
    let text = literal(path)?;
    Ok(if text.contains(' ') { format!("\"{text}\"") } else { text.to_owned() })
}

/// Empty if there is no such file.
pub fn read(path: &Path) -> Result<String> {
    let text = fs::read_to_string(path).or_else(disk::ignore_absence);
    let text = text.with_context(|| format!("can't read {} as UTF-8 text", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// Returns false, and leaves it alone, if the file is there already.
pub fn create(path: &Path, text: &str) -> Result<bool> {
    let create = || match draft(path, text)?.persist_noclobber(path) {
        Err(failure) if failure.error.kind() == ErrorKind::AlreadyExists => anyhow::Ok(false),
        persisted => Ok(persisted.map(|_| true)?),
    };
    create().with_context(|| format!("can't write {}", path.display()))
}

/// Replaces the file at one stroke, if `check` passes the draft. Its mode stays, and so does a
/// link that leads to it.
pub fn replace(path: &Path, text: &str, check: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let replace = || {
        let real = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
        let new = draft(&real, text)?;
        if let Ok(old) = fs::metadata(&real) {
            new.as_file().set_permissions(old.permissions())?;
        }
        check(new.path())?;
        new.persist(&real)?;
        anyhow::Ok(real.parent().map(disk::sync).transpose()?)
    };
    replace().map(drop).with_context(|| format!("can't change {}", path.display()))
}

/// Drops the lines of a file that `is_stale` picks, and adds `new` at its end.
pub fn edit_lines(path: &Path, is_stale: impl Fn(&str) -> bool, new: &[String]) -> Result<()> {
    let old = read(path)?;
    let lines = old.lines().filter(|line| !is_stale(line)).chain(new.iter().map(String::as_str));
    replace(path, &lines.flat_map(|line| [line, "\n"]).collect::<String>(), |_| Ok(()))
}

fn draft(path: &Path, text: &str) -> Result<NamedTempFile> {
    let mut new = NamedTempFile::new_in(path.parent().context("it has no folder")?)?;
    new.write_all(text.as_bytes())?;
    new.as_file().sync_all()?;
    Ok(new)
}
