//! In the store every file of an image is open to all, since a jail's UID owns none of them. For an
//! image whose user is not root, one more layer covers those of root's that this user may not read.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use dago_common::paths::resolve;
use dago_wire::tree::original_mode;

/// Makes that layer in `folder`. Returns whether there is anything to cover.
pub fn cover(root: &Path, user: Option<&str>, folder: &Path) -> Result<bool> {
    let table = |file: &str| {
        let place = resolve(root, Path::new(file)).ok().map(|path| root.join(path));
        let place = place.filter(|place| place.metadata().is_ok_and(|found| found.len() < 1 << 20));
        place.and_then(|place| fs::read_to_string(place).ok()).unwrap_or_default()
    };
    let Some(groups) =
        groups_of(user.unwrap_or_default(), &table("etc/passwd"), &table("etc/group"))
    else {
        return Ok(false);
    };
    let mut pending = vec![PathBuf::new()];
    while let Some(inside) = pending.pop() {
        for entry in fs::read_dir(root.join(&inside))? {
            let entry = entry?;
            let (kind, path) = (entry.file_type()?, inside.join(entry.file_name()));
            let original =
                if kind.is_symlink() { None } else { original_mode(File::open(entry.path())?) };
            let needed = if kind.is_dir() { 0o1 } else { 0o4 };
            let is_closed = original.is_some_and(|[mode, uid, gid]| {
                uid == 0 && mode >> (if groups.contains(&gid) { 3 } else { 0 }) & needed == 0
            });
            if !is_closed {
                pending.extend(kind.is_dir().then_some(path));
                continue;
            }
            for above in inside.ancestors().collect::<Vec<_>>().into_iter().rev() {
                fs::create_dir_all(folder.join(above))?;
                fs::set_permissions(folder.join(above), Permissions::from_mode(0o755))?;
            }
            let cover = folder.join(path);
            if kind.is_dir() {
                fs::create_dir(&cover)?
            } else {
                drop(File::create(&cover)?)
            }
            fs::set_permissions(
                cover,
                Permissions::from_mode(if kind.is_dir() { 0o700 } else { 0o600 }),
            )?;
        }
    }
    Ok(folder.exists())
}

/// The groups that Docker gives `USER[:GROUP]`. `None` for root.
fn groups_of(user: &str, passwd: &str, group: &str) -> Option<Vec<u32>> {
    fn rows(table: &str) -> impl Iterator<Item = Vec<&str>> {
        table.lines().map(|line| Vec::from_iter(line.split(':'))).filter(|row| row.len() >= 4)
    }
    let (user, stated) =
        user.split_once(':').map_or((user, None), |(user, group)| (user, Some(group)));
    let account = rows(passwd).find(|row| row[0] == user || row[2] == user);
    if ["", "root", "0"].contains(&user) || account.as_ref().is_some_and(|row| row[2] == "0") {
        return None;
    }
    let numbers = match (stated, account) {
        (Some(stated), _) => {
            vec![rows(group).find(|row| row[0] == stated).map_or(stated, |row| row[2])]
        }
        (None, None) => vec!["0"],
        (None, Some(account)) => {
            let others =
                rows(group).filter(|row| row[3].split(',').any(|member| member == account[0]));
            others.map(|row| row[2]).chain([account[3]]).collect()
        }
    };
    Some(numbers.into_iter().filter_map(|number| number.parse().ok()).collect())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_user_has_the_groups_that_docker_gives() {
        let groups = |user| {
            super::groups_of(
                user,
                "toor:x:0:0\napp:x:1000:100::/:\n",
                "staff:x:50:ada,app\nother:x:60:\n",
            )
        };
        assert_eq!(["", "root", "0:5", "toor"].map(groups), [None, None, None, None]);
        assert_eq!(["app", "1000"].map(groups), [Some(vec![50, 100]), Some(vec![50, 100])]);
        assert_eq!(["1001", "app:other", "7:8"].map(groups), [0, 60, 8].map(|gid| Some(vec![gid])));
    }
}
