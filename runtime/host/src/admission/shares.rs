//! Which shares a visit gets. None may hold DAGO's keys or other agents' files.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use dago_common::grants::Share;
use dago_common::lookup::account;
use dago_jail::OpenShare;
use dago_jail::diagnosis::{Cause, Diagnosis, quoted};
use dago_rules::Tier;

use crate::{Home, Host};

/// Each with a canonical source and a place, less those that may be absent and are.
pub(super) fn open_all(host: &Host, chosen: &[Share]) -> Result<Vec<OpenShare>> {
    let home = &host.home;
    let mut opened: Vec<OpenShare> = Vec::new();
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
        let new = OpenShare::open(Share { source, place: Some(place), optional: false })
            .with_context(|| format!("can't share {}", share.source.display()))?;
        guard_secrets(host, &new)?;
        let place = new.share.place();
        Share::check_place(place)?;
        if opened.iter().all(|other| other.share != new.share) {
            let is_free = opened.iter().all(|other| other.share.place() != place);
            ensure!(is_free, "two shares are at {}", place.display());
            opened.push(new);
        }
    }
    ensure!(
        !home.config.starts_with("/usr") && !home.state.starts_with("/usr"),
        "every jail sees /usr, so DAGO's home can't be in it; move it, to /var/lib say"
    );
    Ok(opened)
}

/// The same for the tier's `attach`. `shown` are the shares that are there anyway.
pub(super) fn open_attachable(
    host: &Host,
    tier: &Tier,
    shown: &[OpenShare],
) -> Result<BTreeMap<String, OpenShare>> {
    let mut all: BTreeMap<String, OpenShare> = BTreeMap::new();
    for (name, share) in &tier.attach {
        let Some(new) = open_all(host, std::slice::from_ref(share))?.pop() else { continue };
        let others =
            shown.iter().chain(all.values()).map(|other| (other.pinned(), &*other.share.source));
        for (other, its_name) in others.chain([("/usr".into(), Path::new("/usr"))]) {
            ensure!(
                !holds(&other, &new.pinned()) && !holds(&new.pinned(), &other),
                "an agent could read {} without `attach {name}`, through {}; keep them apart",
                new.share.source.display(),
                its_name.display()
            );
        }
        all.insert(name.clone(), new);
    }
    Ok(all)
}

/// The account itself can't get to `source`.
fn closed(source: &Path) -> Diagnosis {
    let folder = source.ancestors().find(|folder| folder.exists()).unwrap_or(source);
    Cause::UnreadableShare.told(
        format!("can't share {}: the account may not enter {}", source.display(), folder.display()),
        format!("run `chmod o+x {}`, or move the data", quoted(folder)),
    )
}

fn guard_secrets(host: &Host, opened: &OpenShare) -> Result<()> {
    let home = &host.home;
    let source = &opened.pinned();
    let users = [dago_common::lookup::home_folder(), account().map(|user| user.dir.clone())];
    let mut closed = vec![
        home.spool(),
        home.connections(),
        home.sent(),
        home.keys(),
        home.credits(),
        home.variables(),
        home.audit(),
        home.mechanisms(),
        home.sandboxes(),
        host.scratch(),
    ];
    closed.extend(users.iter().flatten().map(|folder| folder.join(".ssh")));
    closed.extend(identity_files(home));
    let secrets = host.config.tiers().flat_map(|(_, tier)| tier.secrets.values());
    closed.extend(secrets.filter_map(|secret| Some(home.config.join(secret.file.as_ref()?))));
    let refusal = |secret: &Path| {
        format!(
            "can't share {}: DAGO's own keys or spool are in {}; share a folder beside it",
            opened.share.source.display(),
            secret.display()
        )
    };
    for secret in &closed {
        ensure!(!holds(source, secret) && !holds(secret, source), refusal(secret));
    }
    // A folder of data may lie inside the home, but the home's own files are keys.
    for folder in [&home.config, &home.state] {
        let is_own_file = source.is_file()
            && source
                .canonicalize()?
                .parent()
                .is_some_and(|parent| holds(parent, folder) && holds(folder, parent));
        ensure!(!holds(source, folder) && !is_own_file, refusal(folder));
    }
    Ok(())
}

/// Whether `inner` exists and is `outer` or lies below it. By inode, so a bind mount is no way round.
fn holds(outer: &Path, inner: &Path) -> bool {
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
