//! Where symbolic links on this machine lead.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::Access;

/// As many as the kernel follows.
const MAX_LINKS: usize = 40;

/// The links on the way to the absolute `path`, and then its end, which need not exist. Those in
/// `planned` count as made. `None` for a loop.
pub fn follow(path: &Path, planned: &HashMap<PathBuf, &Path>) -> Option<Vec<PathBuf>> {
    let (mut passed, mut at, mut rest) = (Vec::new(), PathBuf::new(), path.to_owned());
    while let Some(part) = rest.components().next() {
        let mut after: PathBuf = rest.components().skip(1).collect();
        match part {
            Component::ParentDir => drop(at.pop()),
            Component::CurDir => {}
            _ => at.push(part),
        }
        if let Some(target) = planned.get(&at).map(PathBuf::from).or(fs::read_link(&at).ok()) {
            (passed.len() < MAX_LINKS).then(|| passed.push(at.clone()))?;
            at.pop();
            after = target.join(after);
        }
        rest = after;
    }
    passed.push(at);
    Some(passed)
}

/// Whether `path` is an installed program that this user can't write, such as the Python that a
/// virtual environment links to. Nothing can be written through a link to one.
pub fn is_system_program(path: &Path) -> bool {
    (path.starts_with("/usr") || path.starts_with("/bin"))
        && !path.components().any(|part| part == Component::ParentDir)
        && fs::metadata(path).is_ok_and(|found| found.is_file() && found.mode() & 0o001 > 0)
        && rustix::fs::access(path, Access::WRITE_OK).is_err()
}
