//! The login for an image, from the files that `podman login` and `docker login` write.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs, iter};

use anyhow::{Context, Result, anyhow, bail};
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use dago_common::lookup::home_folder;
use dago_common::paths::is_absent;
use dago_common::text::say;
use dago_image::oci::from_json;
use serde::Deserialize;

use crate::Reference;

/// The names of Docker's own registry. A reference has the first.
const DOCKER_HUB: [&str; 4] =
    ["docker.io", "https://index.docker.io/v1/", "index.docker.io", "registry-1.docker.io"];
/// Docker's oldest file, which has only what the others have under `auths`.
const OLD_FILE: &str = ".dockercfg";

#[derive(Debug, PartialEq)]
pub enum Login {
    Password {
        user: String,
        password: String,
    },
    /// Docker's identity token, which a token server takes in place of a password.
    RefreshToken(String),
    /// What the registry itself takes.
    AccessToken(String),
}

/// [`from_json`] puts all keys in lower case.
#[derive(Default, Deserialize)]
#[serde(default)]
struct AuthFile {
    auths: BTreeMap<String, Entry>,
    credhelpers: BTreeMap<String, String>,
    credsstore: String,
}

/// One of `auths`, or a helper's answer.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry {
    auth: String,
    username: String,
    #[serde(alias = "secret")]
    password: String,
    identitytoken: String,
    registrytoken: String,
}

/// The first login that a file gives, and that file's path. A file or a helper that fails is named
/// and passed over, since the image may need no login.
pub fn find(reference: &Reference) -> Option<(Login, String)> {
    files().into_iter().find_map(|path| {
        let shown = path.display().to_string();
        let complain = |error| say(format_args!("no login is taken from {shown}: {error:#}"));
        let login = read(&path).and_then(|file| file.login(reference));
        Some((login.map_err(complain).ok()??, shown))
    })
}

fn files() -> Vec<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    if let Some(file) = variable("REGISTRY_AUTH_FILE") {
        return vec![file];
    }
    let in_home = |name| home_folder().map(|home| home.join(name));
    let podmans = |folder: PathBuf| folder.join("containers/auth.json");
    let sessionless = format!("/run/containers/{}/auth.json", rustix::process::getuid().as_raw());
    let files = [
        Some(variable("XDG_RUNTIME_DIR").map_or(sessionless.into(), podmans)),
        variable("XDG_CONFIG_HOME").or(in_home(".config")).map(podmans),
        variable("DOCKER_CONFIG").or(in_home(".docker")).map(|folder| folder.join("config.json")),
        in_home(OLD_FILE),
    ];
    // Root's login leaves /run/containers closed to all others.
    let is_closed = |path: &PathBuf| path.starts_with("/run/containers") && !path.exists();
    files.into_iter().flatten().filter(|path| !is_closed(path)).collect()
}

fn read(path: &Path) -> Result<AuthFile> {
    let bytes = match fs::read(path) {
        Err(error) if is_absent(&error) => Vec::new(),
        read => read?,
    };
    let file = match bytes.trim_ascii() {
        [] => Ok(AuthFile::default()),
        json if path.ends_with(OLD_FILE) => {
            from_json(json).map(|auths| AuthFile { auths, ..AuthFile::default() })
        }
        json => from_json(json),
    };
    // The parser's own words could quote a password.
    file.map_err(|_| anyhow!("it is not an auth file in JSON; mend it, or log in anew"))
}

impl AuthFile {
    fn login(&self, reference: &Reference) -> Result<Option<Login>> {
        let registry = reference.registry().to_ascii_lowercase();
        let names = if registry == DOCKER_HUB[0] { &DOCKER_HUB[..] } else { &[registry.as_str()] };
        let helper = names.iter().find_map(|name| self.credhelpers.get(*name));
        if let Some(helper) = helper.filter(|helper| !helper.is_empty())
            && let Some(login) = ask(helper, names)?
        {
            return Ok(Some(login));
        }
        // Podman's keys may name a namespace or an image, and the longest counts.
        let image = format!("{registry}/{}", reference.repository());
        let keys = iter::successors(Some(&*image), |key| Some(key.rsplit_once('/')?.0));
        let exact = keys.filter_map(|key| self.auths.get(key));
        let loose = self.auths.iter().filter(|(key, _)| names.contains(&host_of(key)));
        for entry in exact.chain(loose.map(|(_, entry)| entry)) {
            if let Some(login) = entry.login()? {
                return Ok(Some(login));
            }
        }
        if self.credsstore.is_empty() { Ok(None) } else { ask(&self.credsstore, names) }
    }
}

/// Docker's keys may be addresses, of which only the host counts.
fn host_of(key: &str) -> &str {
    key.split_once("://").and_then(|(_, rest)| rest.split('/').next()).unwrap_or(key)
}

impl Entry {
    fn login(&self) -> Result<Option<Login>> {
        let pair = STANDARD_NO_PAD.decode(self.auth.replace(['=', '\n', '\r', ' '], ""));
        let pair = pair.ok().context("an `auth` is not base64; log in anew")?;
        let pair = String::from_utf8_lossy(&pair);
        let (user, password) = pair.split_once(':').unwrap_or((&self.username, &self.password));
        Ok(Some(match (user, password.trim_matches('\0')) {
            _ if !self.registrytoken.is_empty() => Login::AccessToken(self.registrytoken.clone()),
            _ if !self.identitytoken.is_empty() => Login::RefreshToken(self.identitytoken.clone()),
            ("", "") => return Ok(None),
            ("<token>", token) => Login::RefreshToken(token.into()),
            (user, password) => Login::Password { user: user.into(), password: password.into() },
        }))
    }
}

/// Asks a credential helper for each of a registry's `names` in turn.
fn ask(helper: &str, names: &[&str]) -> Result<Option<Login>> {
    let program = format!("docker-credential-{helper}");
    names.iter().find_map(|name| run_helper(&program, name).transpose()).transpose()
}

fn run_helper(program: &str, registry: &str) -> Result<Option<Login>> {
    let mut command = Command::new(program);
    command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = match command.spawn() {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            bail!("{program} is not installed; install it, or take it out of the file")
        }
        started => started.with_context(|| format!("can't run {program}"))?,
    };
    // A helper may answer without reading the question.
    let _ = child.stdin.take().map(|mut input| input.write_all(registry.as_bytes()));
    let output = child.wait_with_output()?;
    if output.status.success() {
        let entry: Option<Entry> = from_json(&output.stdout).ok();
        return entry
            .with_context(|| format!("{program} answers with no JSON; upgrade it"))?
            .login();
    }
    let words = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    if words.contains("credentials not found") {
        return Ok(None);
    }
    bail!(
        "{program} failed with {:.300}; see to that, or log in anew",
        format!("{:?}", words.trim())
    )
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn login(auths: &Value, image: &str) -> Option<Login> {
        let file: AuthFile = from_json(json!({"auths": auths}).to_string().as_bytes()).unwrap();
        file.login(&image.parse().unwrap()).unwrap()
    }

    #[test]
    fn the_longest_key_that_covers_an_image_gives_its_login() {
        let keys = "r.lab r.lab/team r.lab/team/tool https://old.lab/v2/ only.lab/team Caps.lab \
                    https://index.docker.io/v1/ docker.io/team";
        let entry = |key| (key, json!({"username": key, "password": "x"}));
        let auths: Value = keys.split_whitespace().map(entry).collect();
        for (image, key) in [
            ("r.lab/team/tool:1", Some("r.lab/team/tool")),
            ("r.lab/team/other", Some("r.lab/team")),
            ("r.lab/teams/tool", Some("r.lab")),
            ("r.lab:5000/team/tool", None),
            ("only.lab/other/tool", None),
            ("old.lab/tool", Some("https://old.lab/v2/")),
            ("caps.LAB/tool", Some("Caps.lab")),
            ("alpine", Some("https://index.docker.io/v1/")),
            ("index.docker.io/team/tool", Some("docker.io/team")),
        ] {
            let wanted = key.map(|key| Login::Password { user: key.into(), password: "x".into() });
            assert_eq!(login(&auths, image), wanted, "{image}");
        }
    }

    #[test]
    fn each_form_of_an_entry_is_read() {
        let ada = || Some(Login::Password { user: "ada".into(), password: "a:b".into() });
        for (entry, wanted) in [
            (json!({"auth": "YWRhOmE6Yg==", "email": null}), ada()),
            (json!({"auth": "YWRh\nOmE6Yg"}), ada()),
            (json!({"auth": "", "username": "ada", "password": "a:b", "identitytoken": ""}), ada()),
            (
                json!({"auth": "YWRhOg==", "identitytoken": "t"}),
                Some(Login::RefreshToken("t".into())),
            ),
            (json!({"registrytoken": "t"}), Some(Login::AccessToken("t".into()))),
            (json!({"auth": "Og=="}), None),
            (json!({"auth": "YWRh"}), None),
            (json!({}), None),
            (json!(null), None),
        ] {
            assert_eq!(login(&json!({"r.lab": entry}), "r.lab/tool"), wanted, "{entry}");
        }
    }
}
