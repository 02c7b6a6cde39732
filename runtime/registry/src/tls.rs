//! A registry's own certificates, from the `certs.d` folders of Podman and Docker.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result};
use dago_common::lookup::home_folder;
use reqwest::{Certificate, ClientBuilder, Identity};

const OWN_FOLDER: &str = ".config/containers/certs.d";
const SYSTEM_FOLDERS: [&str; 2] = ["/etc/containers/certs.d", "/etc/docker/certs.d"];

/// Adds what the first folder for `registry` has: each `.crt` is a root, and a `.cert` with its
/// `.key` is ours to show.
pub fn configure(mut builder: ClientBuilder, registry: &str) -> Result<ClientBuilder> {
    // The other provider is a far larger C library, which every build of DAGO would compile.
    #[allow(deprecated, reason = "ring has no post-quantum key exchange")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let own = home_folder().map(|home| home.join(OWN_FOLDER));
    let mut folders = own.into_iter().chain(SYSTEM_FOLDERS.map(PathBuf::from));
    let entries = folders.find_map(|folder| fs::read_dir(folder.join(registry)).ok());
    for entry in entries.into_iter().flatten() {
        let path = entry?.path();
        let problem = || format!("can't use {}; mend it, or remove it", path.display());
        builder = add(builder, &path).with_context(problem)?;
    }
    Ok(builder)
}

fn add(builder: ClientBuilder, path: &Path) -> Result<ClientBuilder> {
    Ok(match path.extension().and_then(|ending| ending.to_str()) {
        Some("crt") => builder.tls_certs_merge(Certificate::from_pem_bundle(&fs::read(path)?)?),
        Some("cert") => {
            let key = fs::read(path.with_extension("key")).context("can't read its .key")?;
            builder.identity(Identity::from_pem(&[fs::read(path)?, key].join(&b'\n'))?)
        }
        _ => builder,
    })
}

pub fn explain(server: &str, failure: &rustls::Error) -> Error {
    let folder = format!("~/{OWN_FOLDER}/{server}");
    Error::new(failure.clone()).context(match failure {
        rustls::Error::InvalidMessage(_) => {
            format!("{server} does not speak TLS; --plain-http does without it")
        }
        rustls::Error::InvalidCertificate(_) => format!(
            "the certificate of {server} is not trusted; if it has an authority of its own, save \
             that as {folder}/ca.crt"
        ),
        _ => format!(
            "TLS with {server} failed; if it wants a certificate of yours, save that as \
             {folder}/client.cert and client.key"
        ),
    })
}

/// Whether the answer to our greeting was no TLS at all. A bad certificate is another matter.
pub fn is_not_spoken(error: &Error) -> bool {
    matches!(error.downcast_ref(), Some(rustls::Error::InvalidMessage(_)))
}
