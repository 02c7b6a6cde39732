//! What no jail may see: keys, and other agents' files.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use dago_common::disk::{make_private_folder, writing};
use dago_common::lookup::{account, home_folder};

use crate::{Home, Host};

/// Where other programs keep an account's keys and tokens, below its home.
const CREDENTIALS: &str = ".gnupg .aws .azure .kube .docker .config/gcloud .config/gh .netrc .pgpass \
    .git-credentials .vault-token .local/share/keyrings";

fn homes() -> impl Iterator<Item = PathBuf> {
    [home_folder(), account().map(|user| user.dir.clone())].into_iter().flatten()
}

/// No share may hold one of these, or lie in one.
pub(super) fn places(host: &Host) -> Vec<PathBuf> {
    let home = &host.home;
    let mut closed = vec![
        home.spool(),
        home.connections(),
        home.sent(),
        home.keys(),
        home.credits(),
        home.variables(),
        home.audit(),
        home.evidence(),
        home.mechanisms(),
        home.sandboxes(),
        host.scratch(),
    ];
    closed.extend(homes().map(|folder| folder.join(".ssh")));
    closed.extend(identity_files(&home.ssh_config()));
    let secrets = host.config.tiers().flat_map(|(_, tier)| tier.secrets.values());
    closed.extend(secrets.filter_map(|secret| Some(home.config.join(secret.file.as_ref()?))));
    closed
}

/// A share is chosen by somebody. A view of everything has to leave out more.
pub(super) fn all_for_observing(host: &Host) -> Result<Vec<PathBuf>> {
    // What is made later could not be hidden.
    writing(&host.home.state, make_private_folder(&host.home.state))?;
    let mut closed = places(host);
    closed.extend(
        [host.home.clone(), Home::find(None)?]
            .into_iter()
            .flat_map(|home| [home.config, home.state]),
    );
    for folder in homes() {
        let names = CREDENTIALS.split_whitespace().chain([".config/dago", ".local/state/dago"]);
        closed.extend(names.map(|name| folder.join(name)));
        // A key there may be a link to another place.
        closed.extend(entries(&folder.join(".ssh")).filter(|path| path.is_file()));
        closed.extend(identity_files(&folder.join(".ssh/config")));
    }
    let is_host_key = |path: &PathBuf| path.to_string_lossy().ends_with("_key");
    closed.extend(entries(Path::new("/etc/ssh")).filter(is_host_key));
    closed.extend(identity_files(Path::new("/etc/ssh/ssh_config")));
    // Tickets of Kerberos.
    closed.push(format!("/tmp/krb5cc_{}", nix::unistd::geteuid()).into());
    closed.extend(
        std::env::var("KRB5CCNAME")
            .iter()
            .filter_map(|name| Some(name.strip_prefix("FILE:")?.into())),
    );
    Ok(closed)
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// The keys that a configuration of ssh's names, or one that it includes.
fn identity_files(config: &Path) -> Vec<PathBuf> {
    let (mut due, mut seen, mut keys) = (vec![config.to_owned()], BTreeSet::new(), Vec::new());
    while let Some(file) = due.pop() {
        let is_new = file.is_file() && file.canonicalize().is_ok_and(|file| seen.insert(file));
        let text =
            if is_new { dago_common::lookup::table(&file.to_string_lossy()) } else { continue };
        for (keyword, values) in
            text.lines().filter_map(|line| line.trim().split_once([' ', '\t', '=']))
        {
            let values =
                || shlex::split(values.trim_start_matches([' ', '\t', '='])).into_iter().flatten();
            match &*keyword.to_ascii_lowercase() {
                "identityfile" => keys.extend(values().flat_map(|value| matches(&value, config))),
                "include" => due.extend(values().flat_map(|value| matches(&value, config))),
                _ => {}
            }
        }
    }
    // `IdentityFile /dev/null` is a way to name none.
    keys.retain(|path| path.is_file());
    keys
}

/// The files that `value` may stand for in `config`, whatever host or user its tokens become.
fn matches(value: &str, config: &Path) -> Vec<PathBuf> {
    let in_home = ["~/", "%d/", "${HOME}/"].iter().find_map(|home| value.strip_prefix(home));
    let mut pieces = in_home.unwrap_or(value).split('%');
    let first = pieces.next().unwrap_or_default().to_owned();
    let pattern = pieces.fold(first, |pattern, piece| {
        pattern.trim_end_matches('*').to_owned() + "*" + piece.get(1..).unwrap_or_default()
    });
    let folders = homes().chain(config.parent().map(Path::to_owned).filter(|_| in_home.is_none()));
    let patterns = folders
        .map(|folder| Path::new(&glob::Pattern::escape(&folder.to_string_lossy())).join(&pattern));
    patterns
        .filter_map(|pattern| glob::glob(&pattern.to_string_lossy()).ok())
        .flatten()
        .flatten()
        .collect()
}
