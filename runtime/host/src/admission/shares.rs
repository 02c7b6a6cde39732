//! Which shares a visit gets. None may hold DAGO's keys or other agents' files.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use dago_common::grants::Share;
use dago_common::paths::in_home;
use dago_jail::OpenShare;
use dago_jail::diagnosis::{Cause, Diagnosis, quoted};
use dago_rules::Tier;

use crate::Host;
use crate::disclosure::ForOwner;

/// Each with a canonical source and a place, less those that may be absent and are.
pub(super) fn open_all(host: &Host, chosen: &[Share]) -> Result<Vec<OpenShare>> {
    let home = &host.home;
    let mut opened: Vec<OpenShare> = Vec::new();
    for share in chosen {
        let Some(new) = open(host, share).map_err(ForOwner::about_share)? else { continue };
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

fn open(host: &Host, share: &Share) -> Result<Option<OpenShare>> {
    let (named, place) = (in_home(&share.source), in_home(share.place()));
    let failure = || format!("can't share {}", named.display());
    let source = match named.canonicalize() {
        Err(error) if share.optional && error.kind() == ErrorKind::NotFound => return Ok(None),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => bail!(closed(&named)),
        found => found.with_context(failure)?,
    };
    let is_plain = place.is_absolute() && place.iter().all(|part| part != "..");
    let place = Some(if is_plain { place } else { source.clone() });
    let opened = OpenShare::open(Share { source, place, optional: false }).with_context(failure)?;
    guard_secrets(host, &opened).map(|()| Some(opened))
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
            if holds(&other, &new.pinned()) || holds(&new.pinned(), &other) {
                return Err(ForOwner::about_share(anyhow!(
                    "an agent could read {} without `attach {name}`, through {}; keep them apart",
                    new.share.source.display(),
                    its_name.display()
                )));
            }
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
        format!(
            "let a group of the account enter it, as with `chmod g+x {}`, or move the data",
            quoted(folder)
        ),
    )
}

fn guard_secrets(host: &Host, opened: &OpenShare) -> Result<()> {
    let home = &host.home;
    let source = &opened.pinned();
    let refusal = |secret: &Path| {
        format!(
            "can't share {}: DAGO's own keys or spool are in {}; share a folder beside it",
            opened.share.source.display(),
            secret.display()
        )
    };
    for secret in &super::private::places(host) {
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
