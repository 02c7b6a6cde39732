//! A home's own keys. Each is made when it is first needed, and none enters a jail.

use std::fs;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use age::secrecy::ExposeSecret;
use anyhow::{Context, Result, ensure};
use dago_agent::Key;
use dago_agent::sealed::{self, Identity};
use dago_agent::signed::Signer;
use dago_common::disk::{self, Damaged};
use dago_common::random::random_bytes;
use ssh_key::private::Ed25519Keypair;
use ssh_key::{LineEnding, PrivateKey};

use crate::Home;

/// Signs this host's entries in trails.
pub struct HostKey(PrivateKey);

impl HostKey {
    pub fn of(home: &Home) -> Result<Self> {
        let path = home.keys().join("host");
        let key = PrivateKey::from_openssh(read_or_make(&path, new_ssh_key)?);
        Ok(key.map(Self).map_err(|_| damaged(&path))?)
    }

    /// As in a `.pub` file, with `name` as the comment.
    pub fn line(&self, name: &str) -> Result<String> {
        Ok(ssh_key::PublicKey::new(self.0.public_key().key_data().clone(), name).to_openssh()?)
    }
}

impl Signer for HostKey {
    fn key(&self) -> Key {
        self.0.key()
    }

    fn sign(&self, namespace: &str, text: &str) -> Result<String> {
        Signer::sign(&self.0, namespace, text)
    }
}

/// A private key, as OpenSSH stores it.
pub fn new_ssh_key() -> Result<String> {
    let key = PrivateKey::from(Ed25519Keypair::from_seed(&random_bytes()));
    Ok(key.to_openssh(LineEnding::LF)?.to_string())
}

/// Opens what is wound for this host.
pub fn host_identity(home: &Home) -> Result<Identity> {
    identity(home.keys().join("host.age"))
}

/// Opens the sealed results of agents that are signed here.
pub fn owner_identity(home: &Home) -> Result<Identity> {
    identity(home.keys().join("owner.age"))
}

/// [`owner_identity`], if anything has been signed here.
pub fn existing_owner_identity(home: &Home) -> Result<Option<Identity>> {
    home.keys().join("owner.age").exists().then(|| owner_identity(home)).transpose()
}

fn identity(path: PathBuf) -> Result<Identity> {
    let text = read_or_make(&path, || {
        Ok(format!("{}\n", sealed::new_identity().to_string().expose_secret()))
    })?;
    let identity = text.lines().find_map(|line| line.trim().parse().ok());
    Ok(identity.ok_or_else(|| damaged(&path))?)
}

fn damaged(path: &Path) -> Damaged {
    let fix = match path.extension().and_then(|kind| kind.to_str()) {
        Some("age") => {
            "restore it from a backup. If you remove it instead, a new one is made, which \
                        opens nothing that was sealed or wound for the old"
        }
        Some(_) => "remove it, and run `dago host init`",
        None => {
            "restore it from a backup. Or remove it, run `dago host init`, and give the new key \
                 to those who knew the old"
        }
    };
    Damaged { path: path.to_owned(), why: "it holds no whole key".into(), fix }
}

/// Of a file in the home's folder of keys. One that is not DAGO's passes.
pub fn check(path: &Path) -> Result<()> {
    let is_whole = match path.file_name().and_then(|name| name.to_str()).unwrap_or_default() {
        "host.age" | "owner.age" => return identity(path.to_owned()).map(drop),
        "host" => PrivateKey::from_openssh(read(path)?).is_ok(),
        "host.pub" => ssh_key::PublicKey::from_openssh(read(path)?.trim()).is_ok(),
        // sshd reads more formats than we do.
        "sshd" => read(path).map(|pem| {
            pem.starts_with("-----BEGIN")
                && pem.trim_end().ends_with("KEY-----")
                && !pem.contains('\0')
        })?,
        _ => true,
    };
    ensure!(is_whole, damaged(path));
    Ok(())
}

fn read(path: &Path) -> Result<String> {
    let bytes = fs::read(path).map_err(|error| disk::unreadable(path, error))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

fn read_or_make(path: &Path, make: impl FnOnce() -> Result<String>) -> Result<String> {
    let create = || -> Result<()> {
        let folder = path.parent().context("no folder")?;
        disk::make_private_folder(folder)?;
        let mut new = tempfile::NamedTempFile::new_in(folder)?;
        new.write_all(make()?.as_bytes())?;
        new.as_file().sync_all()?;
        match new.persist_noclobber(path) {
            // Another process was first, and its key stands.
            Err(failure) if failure.error.kind() == ErrorKind::AlreadyExists => {}
            persisted => drop(persisted?),
        }
        Ok(disk::sync(folder)?)
    };
    if !path.exists() {
        create().with_context(|| format!("can't make {}", path.display()))?;
    }
    read(path)
}
