//! What no jail may see: keys, and other agents' files.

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

/// The keys that a configuration of ssh's names.
fn identity_files(config: &Path) -> Vec<PathBuf> {
    let text = fs::read_to_string(config).unwrap_or_default();
    let key = |line: &str| {
        let (keyword, value) = line.trim().split_once([' ', '\t', '='])?;
        let value = shlex::split(value.trim_start_matches([' ', '\t', '=']))?.into_iter().next()?;
        let in_home = value.strip_prefix("~/").or(value.strip_prefix("%d/"));
        let path = in_home
            .and_then(|rest| Some(account()?.dir.join(rest)))
            .unwrap_or(value.clone().into());
        keyword.eq_ignore_ascii_case("IdentityFile").then_some(path)
    };
    // `IdentityFile /dev/null` is a way to name none.
    text.lines().filter_map(key).filter(|path| !path.starts_with("/dev")).collect()
}
