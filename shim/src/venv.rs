//! Makes a Python virtual environment work where it was unpacked.
//!
//! Its scripts name the folder in which it was made: in their `#!` lines, and as `VIRTUAL_ENV`.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;

use crate::home::open_regular;

const MAX_SCRIPT: u64 = 1 << 20;

/// The environment that a file at `path` marks, if any.
pub fn marked_by(path: &Path) -> Option<&Path> {
    path.parent().filter(|_| path.ends_with("pyvenv.cfg"))
}

/// The scripts of the environment in `folder` that have to change, with their new text.
pub fn relocated(folder: &Path) -> Vec<(PathBuf, Vec<u8>)> {
    let (bin, here) =
        (folder.join("bin"), Path::new(&crate::layout::own(dago_wire::HOME)).join(folder));
    let activate = bin.symlink_metadata().ok().filter(|found| found.is_dir());
    let activate = activate.and_then(|_| read(&bin.join("activate"))).unwrap_or_default();
    let (Some(old), Some(new)) = (birthplace(&activate), here.to_str()) else { return Vec::new() };
    let (python, new) = (format!("{old}/bin/python"), new.trim_end_matches('/'));
    let relocate = |line: &str| match line.contains("VIRTUAL_ENV") || line.contains(&python) {
        true => line.replace(old, new),
        false => line.to_owned(),
    };
    let scripts = fs::read_dir(&bin).into_iter().flatten().flatten().filter_map(|item| {
        let text = read(&item.path())?;
        let moved: String = text.split_inclusive('\n').map(relocate).collect();
        (moved != text).then(|| (item.path(), moved.into_bytes()))
    });
    scripts.collect()
}

fn read(script: &Path) -> Option<String> {
    let (mut file, mut text) = (open_regular(script, OFlags::RDONLY).ok()?, String::new());
    (file.metadata().ok()?.len() <= MAX_SCRIPT).then(|| file.read_to_string(&mut text).ok())??;
    Some(text)
}

fn birthplace(activate: &str) -> Option<&str> {
    let values = activate.lines().filter_map(|line| Some(line.split_once("VIRTUAL_ENV=")?.1));
    values.map(|value| value.trim_matches(['"', '\''])).find(|path| path.starts_with('/'))
}
