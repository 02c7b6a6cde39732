//! The certificates on both sides: an authority for one jail, and the roots that real servers need.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};

const DAY: Duration = Duration::from_secs(86_400);
const PROTOCOL: &[u8] = b"http/1.1";

pub struct Certificates {
    /// For each host, in order.
    pub servers: Vec<Arc<ServerConfig>>,
    pub client: Arc<ClientConfig>,
    /// The authority and the real roots, as PEM.
    pub bundle: String,
}

/// The authority's key ends with this call, so it never signs for another name.
pub fn make<'a>(
    hosts: impl Iterator<Item = &'a str>,
    roots_file: Option<&Path>,
) -> Result<Certificates> {
    #[allow(deprecated, reason = "the other provider is a far larger C library")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let roots = match roots_file {
        Some(file) => rustls_native_certs::load_certs_from_paths(Some(file), None),
        None => rustls_native_certs::load_native_certs(),
    };
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(roots.certs.iter().cloned());
    ensure!(
        !store.is_empty(),
        "no root certificate was found{}; install ca-certificates, or name a file in SSL_CERT_FILE",
        roots.errors.first().map(|why| format!(" ({why})")).unwrap_or_default()
    );
    #[allow(deprecated, reason = "ring has no post-quantum key exchange")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let client = ClientConfig::builder_with_provider(provider.clone());
    let mut client = client
        .with_safe_default_protocol_versions()?
        .with_root_certificates(store)
        .with_no_client_auth();
    client.alpn_protocols = vec![PROTOCOL.into()];

    let mut own = parameters("DAGO, for one jail", Vec::new())?;
    own.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    own.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    let authority = CertifiedIssuer::self_signed(own, KeyPair::generate()?)?;
    let server = |host: &str| {
        let (mut leaf, key) =
            (parameters("DAGO, for a secret's server", vec![host.into()])?, KeyPair::generate()?);
        leaf.use_authority_key_identifier_extension = true;
        leaf.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let chain = vec![leaf.signed_by(&key, &authority)?.der().clone()];
        let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
        let mut config = ServerConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key)?;
        config.alpn_protocols = vec![PROTOCOL.into()];
        Ok(Arc::new(config))
    };
    let bundle = [authority.der()].into_iter().chain(&roots.certs).map(pem).collect();
    Ok(Certificates {
        servers: hosts.map(server).collect::<Result<_>>()?,
        client: client.into(),
        bundle,
    })
}

fn parameters(subject: &str, names: Vec<String>) -> Result<CertificateParams> {
    let mut parameters = CertificateParams::new(names)?;
    parameters.distinguished_name.push(DnType::CommonName, subject);
    let now = rcgen::date_time_ymd(1970, 1, 1) + std::time::UNIX_EPOCH.elapsed()?;
    (parameters.not_before, parameters.not_after) = (now - DAY, now + 365 * DAY);
    Ok(parameters)
}

fn pem(certificate: &CertificateDer) -> String {
    let lines: String =
        certificate.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
    format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
}
