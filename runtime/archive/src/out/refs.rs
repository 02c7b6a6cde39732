//! Git keeps a branch in a file of its own or in `packed-refs`, and the file goes first. So a copy that
//! removes nothing can leave a repository with its old head.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

/// Room for some 200,000 branches and tags.
const MAX_PACKED: u64 = 16 << 20;

/// If `file` of the copy in `from` is a `packed-refs`: the files in `to` that will hide what it says.
/// All paths are below those two folders.
pub(super) fn hiding(from: &Path, to: &Path, file: &Path) -> BTreeSet<PathBuf> {
    let Some(git) = file.parent().filter(|_| file.ends_with("packed-refs")) else {
        return BTreeSet::new();
    };
    let packed = read(&from.join(file), MAX_PACKED).unwrap_or_default();
    let hiding = |line: &str| {
        let (commit, name) = line.split_once(' ')?;
        let is_plain = name.starts_with("refs/") && !name.contains("..");
        let path = is_plain.then(|| git.join(name))?;
        let old = read(&to.join(&path), 100)?;
        (old.trim() != commit && from.join(&path).symlink_metadata().is_err()).then_some(path)
    };
    packed.lines().filter_map(hiding).collect()
}

fn read(file: &Path, most: u64) -> Option<String> {
    file.symlink_metadata().ok().filter(|found| found.is_file())?;
    let mut bytes = Vec::new();
    File::open(file).ok()?.take(most).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into())
}
