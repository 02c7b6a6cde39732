//! Images from a registry, by the OCI distribution specification.
//!
//! It is a crate of its own so that `dago-run`, which must not speak HTTP or TLS, does not link it.
//! It must give a login to nobody but the registry and the token server that the registry names.

mod authorization;
mod credentials;
mod http;
mod resolver;
mod tls;

use std::fs::File;
use std::io::{Seek, Write};
use std::path::PathBuf;

use anyhow::{Context, Error, Result, anyhow, ensure};
use dago_common::text::say;
use dago_image::oci::{self, Blobs, Descriptor};
use dago_image::{Draft, Origin, digest, progress};
use reqwest::header::{ACCEPT, RANGE};
use reqwest::{RequestBuilder, Response, StatusCode, Url};

use crate::authorization::Authorization;
use crate::http::{Http, Retries, Transient};

pub use oci_spec::distribution::Reference;

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";

/// Fills `draft` from a registry. Only one on loopback may do without TLS, unless `plain_http`.
pub fn pull(reference: &Reference, plain_http: bool, draft: &mut Draft) -> Result<Origin> {
    let mut fill = || -> Result<Origin> {
        let registry = Registry::reach(reference, plain_http, draft.scratch().into())?;
        let name = reference.digest().or(reference.tag()).unwrap_or("latest");
        let document = registry.document(name).context("the manifest")?;
        if let Some(pinned) = reference.digest() {
            digest::verify(&digest::of(&document), pinned).context("the manifest")?;
        }
        oci::unpack(&registry, document, draft)
    };
    let origin = fill().with_context(|| format!("can't pull {reference}"))?;
    Ok(Origin { source: reference.whole(), ..origin })
}

struct Registry<'a> {
    http: Http,
    /// Ends in `/v2/`.
    base: Url,
    reference: &'a Reference,
    authorization: Authorization<'a>,
    scratch: PathBuf,
}

impl<'a> Registry<'a> {
    fn reach(reference: &'a Reference, plain: bool, scratch: PathBuf) -> Result<Self> {
        let (host, scheme) = (reference.resolve_registry(), if plain { "http" } else { "https" });
        let base = |scheme| Url::parse(&format!("{scheme}://{host}/v2/"));
        let mut registry = Self {
            http: Http::new(reference.registry())?,
            base: base(scheme).with_context(|| format!("{host} is not a host and a port"))?,
            reference,
            authorization: Authorization::new(reference),
            scratch,
        };
        let greeting = match registry.greet() {
            Err(error) if http::is_loopback(host) && tls::is_not_spoken(&error) => {
                say(format_args!("{host} does not speak TLS; using plain HTTP on loopback"));
                registry.base = base("http")?;
                registry.greet()
            }
            greeting => greeting,
        };
        // Some registries ask for a login only here, and hide their images from those who have none.
        registry.authorization.renew(&registry.http, &registry.base, &greeting?)?;
        Ok(registry)
    }

    fn greet(&self) -> Result<Response> {
        Retries::default().run(|| self.http.send(self.http.client.get(self.base.clone())))
    }

    /// A successful answer for `path` in the repository. `prepare` adds the request's own headers.
    fn get(
        &self,
        path: &str,
        prepare: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response> {
        let url = self.base.join(&format!("{}/{path}", self.reference.repository()))?;
        let send = || {
            let request = prepare(self.http.client.get(url.clone()));
            self.http.send(self.authorization.add_to(request))
        };
        let mut response = send()?;
        // A token may expire while a layer is fetched.
        if response.status() == StatusCode::UNAUTHORIZED
            && self.authorization.renew(&self.http, &self.base, &response)?
        {
            response = send()?;
        }
        if response.status().is_success() { Ok(response) } else { Err(self.explain(response)) }
    }

    fn explain(&self, response: Response) -> Error {
        let is_own = response.url().origin() == self.base.origin();
        let (status, answer) = (response.status(), self.http.describe(response));
        match status {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN if is_own => {
                self.authorization.refusal(&answer)
            }
            StatusCode::NOT_FOUND if is_own => anyhow!("{answer}; check the image's name and tag"),
            _ => anyhow!("{answer}; try again later, or ask who runs the registry"),
        }
    }

    /// The index or manifest with that tag or digest.
    fn document(&self, name: &str) -> Result<Vec<u8>> {
        let path = format!("manifests/{name}");
        Retries::default().run(|| {
            let response = self.get(&path, |request| request.header(ACCEPT, MANIFEST_TYPES))?;
            let stated = http::header(&response, "docker-content-digest").to_owned();
            let document = self.http.json(response)?;
            oci::check_schema(&document)?;
            if stated.starts_with(digest::PREFIX) {
                digest::verify(&digest::of(&document), &stated)?;
            }
            Ok(document)
        })
    }

    /// Adds what is missing of a blob to `file`, and tells `show` each new length.
    fn fetch(&self, wanted: &Descriptor, mut file: &File, show: impl Fn(u64)) -> Result<()> {
        let mut length = file.stream_position()?;
        let is_begun = length > 0 && length < wanted.size;
        let mut response = self.get(&format!("blobs/{}", wanted.digest), |request| {
            if is_begun { request.header(RANGE, format!("bytes={length}-")) } else { request }
        })?;
        if response.status() != StatusCode::PARTIAL_CONTENT {
            file.set_len(0).and_then(|()| file.rewind())?;
            length = 0;
        }
        let has_length = response.content_length().is_some();
        while let Some(piece) = self.http.piece(&mut response)? {
            length += piece.len() as u64;
            ensure!(length <= wanted.size, "it is longer than its manifest says; push it again");
            let written = file.write_all(&piece);
            written.with_context(|| format!("can't write in {}", self.scratch.display()))?;
            show(length);
        }
        ensure!(has_length || length == wanted.size, Transient::cut_short(&response));
        Ok(())
    }
}

impl Blobs for Registry<'_> {
    fn manifest(&self, wanted: &Descriptor) -> Result<Vec<u8>> {
        self.document(wanted.digest.as_ref())
    }

    /// By digest alone: the addresses that a descriptor may list are not followed.
    fn blob(&self, wanted: &Descriptor, label: &str) -> Result<File> {
        let bar = progress::step(format_args!("fetching {label}"), Some(wanted.size));
        let (mut file, retries) = (tempfile::tempfile_in(&self.scratch)?, Retries::default());
        retries.run(|| {
            self.fetch(wanted, &file, |length| {
                retries.note_progress(length);
                bar.set_position(length);
            })
        })?;
        file.rewind()?;
        Ok(file)
    }
}
