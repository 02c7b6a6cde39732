//! The login for a registry, from the files that `podman login` and `docker login` write.

use std::env;
use std::fs::File;
use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use docker_credential::{CredentialRetrievalError as Failure, DockerCredential};
use oci_client::secrets::RegistryAuth;

/// What Docker's credential helpers call its own registry.
const DOCKER_HUB: (&str, &str) = ("index.docker.io", "https://index.docker.io/v1/");

/// From the first file that has one for `registry`.
pub(super) fn find(registry: &str) -> Result<RegistryAuth> {
    let keys = if registry == DOCKER_HUB.0 { vec![registry, DOCKER_HUB.1] } else { vec![registry] };
    for (path, key) in files().iter().flat_map(|path| keys.iter().map(move |key| (path, key))) {
        let shown = path.display();
        let file = match File::open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            opened => opened.with_context(|| format!("can't read {shown}"))?,
        };
        match docker_credential::get_credential_from_reader(file, key) {
            Ok(DockerCredential::UsernamePassword(user, password)) => {
                return Ok(RegistryAuth::Basic(user, password));
            }
            Ok(DockerCredential::IdentityToken(_)) => {
                bail!("{shown} has an identity token for {registry}; log in with a password")
            }
            Err(Failure::NoCredentialConfigured) => {}
            Err(Failure::HelperFailure { stdout, .. }) if stdout.contains("not found") => {}
            Err(failure) => bail!("can't take the login for {registry} from {shown}: {failure}"),
        }
    }
    Ok(RegistryAuth::Anonymous)
}

fn files() -> Vec<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    if let Some(file) = variable("REGISTRY_AUTH_FILE") {
        return vec![file];
    }
    let in_home = |folder| dago_common::lookup::home_folder().map(|home| home.join(folder));
    let podman = [variable("XDG_RUNTIME_DIR"), variable("XDG_CONFIG_HOME").or(in_home(".config"))];
    let docker = variable("DOCKER_CONFIG").or(in_home(".docker"));
    let podman = podman.into_iter().flatten().map(|folder| folder.join("containers/auth.json"));
    podman.chain(docker.map(|folder| folder.join("config.json"))).collect()
}
