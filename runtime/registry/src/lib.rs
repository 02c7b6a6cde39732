//! Images from a registry. Only `dago` calls this, so `dago-run` is linked without HTTP and TLS.
//!
//! It is a crate of its own so that `dago-run`, which must not speak HTTP or TLS, does not link it.

mod credentials;

use std::fs::File;
use std::io::{Seek, Write};
use std::net::IpAddr;
use std::path::PathBuf;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, ensure};
use dago_common::text::say;
use dago_image::oci::{self, Blobs};
use dago_image::{Draft, Origin, digest, progress};
use futures_util::TryStreamExt;
use oci_client::client::{Client, ClientConfig, ClientProtocol};
use oci_client::errors::OciDistributionError as Failure;
use oci_client::manifest;
use oci_client::secrets::RegistryAuth;
use oci_spec::image::Descriptor;
use tokio::runtime::Runtime;

pub use oci_client::Reference;

const PATIENCE: Duration = Duration::from_secs(60);
/// How often a wait looks for Ctrl-C.
const BEAT: Duration = Duration::from_millis(100);
const ACCEPTED: [&str; 4] = [
    manifest::OCI_IMAGE_INDEX_MEDIA_TYPE,
    manifest::OCI_IMAGE_MEDIA_TYPE,
    manifest::IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    manifest::IMAGE_MANIFEST_MEDIA_TYPE,
];

/// Fills `draft` from a registry. Only one on loopback may do without TLS, unless `plain_http`.
pub fn pull(reference: &Reference, plain_http: bool, draft: &mut Draft) -> Result<Origin> {
    let mut fill = || -> Result<Origin> {
        let (registry, document) = Registry::reach(reference, plain_http, draft.scratch().into())?;
        if let Some(pinned) = reference.digest() {
            digest::verify(&digest::of(&document), pinned).context("the manifest")?;
        }
        oci::unpack(&registry, document, &mut draft.tree)
    };
    let origin = fill().with_context(|| format!("can't pull {reference}"))?;
    Ok(Origin { source: reference.whole(), ..origin })
}

struct Registry<'a> {
    runtime: Runtime,
    client: Client,
    reference: &'a Reference,
    login: RegistryAuth,
    scratch: PathBuf,
}

impl<'a> Registry<'a> {
    /// Also returns the index or manifest that `reference` names.
    fn reach(reference: &'a Reference, plain: bool, scratch: PathBuf) -> Result<(Self, Vec<u8>)> {
        // The other provider is a far larger C library, which every build of DAGO would compile.
        #[allow(deprecated, reason = "ring has no post-quantum key exchange")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let host = reference.resolve_registry();
        let mut registry = Self {
            runtime: tokio::runtime::Builder::new_current_thread().enable_all().build()?,
            client: client(host, plain)?,
            reference,
            login: credentials::find(host)?,
            scratch,
        };
        let document = match registry.document(reference) {
            Err(error) if !plain && is_loopback(host) && speaks_no_tls(&error) => {
                say(format_args!("{host} does not speak TLS; using plain HTTP on loopback"));
                registry.client = client(host, true)?;
                registry.document(reference)
            }
            answer => answer,
        };
        Ok((registry, document?))
    }

    fn document(&self, reference: &Reference) -> Result<Vec<u8>> {
        let request = self.client.pull_manifest_raw(reference, &self.login, &ACCEPTED);
        Ok(self.wait(request)?.map_err(|failure| self.explain(failure))?.0.into())
    }

    fn wait<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        let mut work = pin!(work);
        loop {
            dago_common::wait::until_interrupted()?;
            let turn = async { tokio::time::timeout(BEAT, &mut work).await };
            if let Ok(outcome) = self.runtime.block_on(turn) {
                return Ok(outcome);
            }
        }
    }

    fn explain(&self, failure: Failure) -> Error {
        let host = self.reference.registry();
        match failure {
            Failure::UnauthorizedError { .. } | Failure::AuthenticationFailure(_) => {
                let who = match &self.login {
                    RegistryAuth::Basic(user, _) => format!("the login of {user}"),
                    _ => "a pull without a login".into(),
                };
                anyhow!(
                    "{host} refuses {who}; check the image's name, and run `docker login {host}` \
                     or `podman login {host}`"
                )
            }
            other => other.into(),
        }
    }
}

impl Blobs for Registry<'_> {
    fn manifest(&self, wanted: &Descriptor) -> Result<Vec<u8>> {
        self.document(&self.reference.clone_with_digest(wanted.digest().to_string()))
    }

    /// By digest alone: the addresses that a descriptor may list are not followed.
    fn blob(&self, wanted: &Descriptor, label: &str) -> Result<File> {
        let bar = progress::step(format_args!("fetching {label}"), Some(wanted.size()));
        let digest: &str = wanted.digest().as_ref();
        let request = self.client.pull_blob_stream(self.reference, digest);
        let mut stream = self.wait(request)?.map_err(|failure| self.explain(failure))?;
        let (mut file, mut length) = (tempfile::tempfile_in(&self.scratch)?, 0);
        while let Some(piece) = self.wait(stream.try_next())?? {
            length += piece.len() as u64;
            ensure!(length <= wanted.size(), "it is longer than its manifest says");
            file.write_all(&piece)?;
            bar.set_position(length);
        }
        file.rewind()?;
        Ok(file)
    }
}

fn client(host: &str, plain: bool) -> Result<Client> {
    let mut config = ClientConfig {
        protocol: if plain { ClientProtocol::Http } else { ClientProtocol::Https },
        connect_timeout: Some(PATIENCE),
        read_timeout: Some(PATIENCE),
        user_agent: concat!("dago/", env!("CARGO_PKG_VERSION")),
        ..ClientConfig::default()
    };
    if is_loopback(host) {
        // A proxy that serves no host is the one way to turn off those of the environment.
        config.http_proxy = Some(format!("http://{host}"));
        config.no_proxy = Some("*,0.0.0.0/0,::/0".into());
    }
    Client::try_from(config).context("can't set up TLS; install the package ca-certificates")
}

fn is_loopback(host: &str) -> bool {
    let name = host.rsplit_once(':').map_or(host, |(name, _)| name);
    name == "localhost" || name.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

/// Whether the answer to our greeting was no TLS at all. A bad certificate is another matter.
fn speaks_no_tls(error: &Error) -> bool {
    error.chain().any(|mut cause| {
        while let Some(inner) = cause.downcast_ref::<std::io::Error>().and_then(|io| io.get_ref()) {
            cause = inner;
        }
        matches!(cause.downcast_ref(), Some(rustls::Error::InvalidMessage(_)))
    })
}

#[cfg(test)]
mod tests {
    use super::is_loopback;

    #[test]
    fn only_loopback_counts_as_loopback() {
        assert!(["localhost", "localhost:5000", "127.0.0.2:5000"].into_iter().all(is_loopback));
        let others = ["localhost.example.org", "127.0.0.1.example.org:80", "192.0.2.1:5000"];
        assert!(!others.into_iter().any(is_loopback));
    }
}
