//! Which shares a visit gets. None may hold DAGO's keys or other agents' files.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::Home;
use crate::jail::Share;
use crate::jail::diagnosis::{Cause, Diagnosis, quoted};
use crate::lookup::account;

/// Those asked for, or all that are granted if none is; each with a canonical source and a place.
pub(super) fn resolve(home: &Home, granted: &[Share], asked: &[Share]) -> Result<Vec<Share>> {
    let mut chosen = if asked.is_empty() { granted.to_vec() } else { Vec::new() };
    for request in asked {
        // An agent may name a share by where the host keeps it, or by where it appears.
        let names =
            |share: &&Share| share.source == request.source || share.place() == request.source;
        match granted.iter().find(names) {
            Some(share) => {
                chosen.push(Share { place: Some(request.place().into()), ..share.clone() })
            }
            None => ensure!(
                request.optional,
                "the agent asks for the share {request}, which is not granted; that takes --share, \
                 or `shares` in the tier"
            ),
        }
    }
    let mut resolved: Vec<Share> = Vec::new();
    for share in chosen {
        let source = match share.source.canonicalize() {
            Err(error) if share.optional && error.kind() == ErrorKind::NotFound => continue,
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                bail!(closed(&share.source))
            }
            found => found.with_context(|| format!("can't share {}", share.source.display()))?,
        };
        let place =
            match share.place().is_absolute() && share.place().iter().all(|part| part != "..") {
                true => share.place().to_owned(),
                false => source.clone(),
            };
        guard_secrets(home, &source)?;
        Share::check_place(&place)?;
        let share = Share { source, place: Some(place), optional: false };
        if !resolved.contains(&share) {
            let place = share.place();
            ensure!(
                resolved.iter().all(|other| other.place() != place),
                "two shares are at {}",
                place.display()
            );
            resolved.push(share);
        }
    }
    ensure!(
        !home.config.starts_with("/usr") && !home.state.starts_with("/usr"),
        "every jail sees /usr, so DAGO's home can't be in it; move it, to /var/lib say"
    );
    Ok(resolved)
}

/// The account itself can't get to `source`.
fn closed(source: &Path) -> Diagnosis {
    let folder = source.ancestors().find(|folder| folder.exists()).unwrap_or(source);
    Cause::UnreadableShare.told(
        format!("can't share {}: the account may not enter {}", source.display(), folder.display()),
        format!("run `chmod o+x {}`, or move the data", quoted(folder)),
    )
}

fn guard_secrets(home: &Home, source: &Path) -> Result<()> {
    let users = [crate::lookup::home_folder(), account().map(|user| user.dir.clone())];
    let mut closed = vec![
        home.spool(),
        home.connections(),
        home.sent(),
        home.keys(),
        home.credits(),
        home.variables(),
        home.audit(),
        home.mechanisms(),
    ];
    closed.extend(users.iter().flatten().map(|folder| folder.join(".ssh")));
    closed.extend(identity_files(home));
    let refusal = |secret: &Path| {
        format!(
            "can't share {}: DAGO's own keys or spool are in {}; share a folder beside it",
            source.display(),
            secret.display()
        )
    };
    for secret in &closed {
        ensure!(!holds(source, secret) && !holds(secret, source), refusal(secret));
    }
    // A folder of data may lie inside the home, but the home's own files are keys.
    for folder in [&home.config, &home.state] {
        let is_own_file = source.is_file()
            && source.parent().is_some_and(|parent| holds(parent, folder) && holds(folder, parent));
        ensure!(!holds(source, folder) && !is_own_file, refusal(folder));
    }
    Ok(())
}

/// Whether `inner` exists and is `outer` or lies below it. By inode, so a bind mount is no way round.
pub(super) fn holds(outer: &Path, inner: &Path) -> bool {
    let identity = |path: &Path| fs::metadata(path).map(|found| (found.dev(), found.ino())).ok();
    let outer = identity(outer);
    outer.is_some()
        && inner
            .canonicalize()
            .is_ok_and(|inner| inner.ancestors().any(|step| identity(step) == outer))
}

/// The keys that `ssh_config` names.
fn identity_files(home: &Home) -> Vec<PathBuf> {
    let text = fs::read_to_string(home.ssh_config()).unwrap_or_default();
    let key = |line: &str| {
        let (keyword, value) = line.trim().split_once([' ', '\t', '='])?;
        let value = shlex::split(value.trim_start_matches([' ', '\t', '=']))?.into_iter().next()?;
        let in_home = value.strip_prefix("~/").or(value.strip_prefix("%d/"));
        let path = in_home
            .and_then(|rest| Some(account()?.dir.join(rest)))
            .unwrap_or(value.clone().into());
        keyword.eq_ignore_ascii_case("IdentityFile").then_some(path)
    };
    text.lines().filter_map(key).collect()
}
