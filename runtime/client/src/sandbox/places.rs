//! The home's notes of where its sandboxes on other machines are, so that a name is enough.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::Result;
use dago_common::disk::{self, Damaged, writing};
use dago_transport::Destination;
use serde::{Deserialize, Serialize};

/// Another machine, and how it is reached.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Remote {
    pub host: Destination,
    /// Through a plain login, and not a host's forced command.
    pub bootstrap: bool,
    pub ssh_config: Option<PathBuf>,
    /// As `Client::known_socket`.
    pub socket: Option<String>,
}

pub(super) struct Places(pub PathBuf);

impl Places {
    fn path(&self, name: &str) -> PathBuf {
        self.0.join(format!("{name}.json"))
    }

    pub fn load(&self, name: &str) -> Result<Option<Remote>> {
        disk::load(&self.path(name))
            .map_err(Damaged::mended_by("`dago sandbox rm --force` forgets it"))
    }

    pub fn store(&self, name: &str, remote: &Remote) -> Result<()> {
        disk::store(&self.path(name), remote)
    }

    pub fn forget(&self, name: &str) {
        let _ = fs::remove_file(self.path(name));
    }

    pub fn names(&self) -> Vec<String> {
        let files = disk::names(&self.0).unwrap_or_default();
        files.iter().filter_map(|file| Some(file.strip_suffix(".json")?.to_owned())).collect()
    }

    /// Of two that make a sandbox of one name, even on different machines, the second waits here.
    pub fn lock(&self, name: &str) -> Result<Lock> {
        let path = self.0.join(format!("{name}.lock"));
        writing(&self.0, disk::make_private_folder(&self.0))?;
        loop {
            let file = writing(&path, File::create(&path))?;
            writing(&path, file.lock())?;
            // The first has removed the file that we waited for.
            if file.metadata()?.nlink() > 0 {
                return Ok(Lock { path, _file: file });
            }
        }
    }
}

pub(super) struct Lock {
    path: PathBuf,
    _file: File,
}

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
