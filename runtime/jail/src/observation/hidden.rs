//! Every path by which a hidden file can be reached.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::mount_table::{self, Mount};

/// Those of `paths` that exist, and their other places in bind mounts. None lies inside another.
pub(super) fn with_aliases(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mounts = mount_table::read()?;
    let real = paths.iter().filter_map(|path| path.canonicalize().ok());
    let all = BTreeSet::from_iter(real.flat_map(|path| aliases(&mounts, path)));
    let is_inside = |path: &&PathBuf| path.ancestors().skip(1).any(|outer| all.contains(outer));
    Ok(all.iter().filter(|path| !is_inside(path)).cloned().collect())
}

fn aliases(mounts: &[Mount], path: PathBuf) -> Vec<PathBuf> {
    let Some((home, within)) = locate(mounts, &path) else { return vec![path] };
    let same = mounts.iter().filter(|mount| mount.device == home.device);
    let places = same.filter_map(|mount| match within.strip_prefix(&mount.root) {
        Ok(rest) => Some(mount.point.join(rest).components().collect::<PathBuf>()),
        Err(_) => mount.root.starts_with(&within).then(|| mount.point.clone()),
    });
    // Another mount may lie over such a place.
    let leads_there = |place: &PathBuf| {
        locate(mounts, place)
            .is_some_and(|(mount, its)| mount.device == home.device && its.starts_with(&within))
    };
    places.filter(leads_there).chain([path]).collect()
}

/// The mount that has `path`, and the path within its file system.
fn locate<'a>(mounts: &'a [Mount], path: &Path) -> Option<(&'a Mount, PathBuf)> {
    let above = mounts.iter().filter(|mount| path.starts_with(&mount.point));
    let mount = above.max_by_key(|mount| mount.point.as_os_str().len())?;
    Some((mount, mount.root.join(path.strip_prefix(&mount.point).ok()?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_is_found_in_each_bind_of_it_or_of_a_part_of_it() {
        let mounts = mount_table::parse(
            b"1 0 8:1 / / rw - ext4 a rw\n2 1 8:2 / /data rw - ext4 b rw\n\
              3 1 8:2 /home /home rw - ext4 b rw\n4 1 8:2 /home/a/.ssh/id /the\\040key rw - ext4 b rw\n\
              5 1 8:2 /home/b /b rw - ext4 b rw\n6 1 8:2 / /old rw - ext4 b rw\n\
              7 6 8:3 / /old/home rw - ext4 c rw\n",
        );
        let found = BTreeSet::from_iter(aliases(&mounts, "/home/a/.ssh".into()));
        assert_eq!(
            found,
            ["/data/home/a/.ssh", "/home/a/.ssh", "/the key"].map(PathBuf::from).into()
        );
    }
}
