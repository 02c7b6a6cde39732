//! Where the configuration and the state are.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use dago_image::Store;
use dago_transport::Client;

#[derive(Debug, Clone)]
pub struct Home {
    pub config: PathBuf,
    pub state: PathBuf,
}

impl Home {
    /// `--home` holds both. Without it they are in the XDG folders.
    pub fn find(given: Option<&Path>) -> Result<Self> {
        if let Some(folder) = given {
            let folder = std::path::absolute(folder).context("--home")?;
            ensure!(!folder.is_file(), "--home names a folder, and {} is a file", folder.display());
            return Ok(Self { config: folder.clone(), state: folder });
        }
        let xdg = |variable, default| {
            let set = env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
            set.unwrap_or_else(|| {
                dago_common::lookup::home_folder().unwrap_or("/".into()).join(default)
            })
            .join("dago")
        };
        Ok(Self {
            config: xdg("XDG_CONFIG_HOME", ".config"),
            state: xdg("XDG_STATE_HOME", ".local/state"),
        })
    }

    pub fn host_toml(&self) -> PathBuf {
        self.config.join("host.toml")
    }

    pub fn ssh_config(&self) -> PathBuf {
        self.config.join("ssh_config")
    }

    /// For the sshd of `dago host serve`.
    pub fn sshd_config(&self) -> PathBuf {
        self.config.join("sshd_config")
    }

    pub fn authorized_keys(&self) -> PathBuf {
        self.config.join("authorized_keys")
    }

    /// The pinned keys of linked hosts.
    pub fn known_hosts(&self) -> PathBuf {
        self.config.join("known_hosts")
    }

    /// The certificate with which each key last logged in.
    pub fn certificates(&self) -> PathBuf {
        self.state.join("certificates")
    }

    pub fn spool(&self) -> PathBuf {
        self.state.join("spool")
    }

    pub fn sandboxes(&self) -> PathBuf {
        self.state.join("sandboxes")
    }

    /// Where the sandboxes are that were made from here on other machines.
    pub fn remote_sandboxes(&self) -> PathBuf {
        self.state.join("remote-sandboxes")
    }

    pub fn images(&self) -> Store {
        let home = self.clone();
        let guard = move |name: &_| crate::journey::dispatch::require_unwanted(&home, name);
        Store::new(self.state.join("images"), Box::new(guard))
    }

    pub fn keys(&self) -> PathBuf {
        self.state.join("keys")
    }

    pub fn credits(&self) -> PathBuf {
        self.state.join("credits")
    }

    pub fn variables(&self) -> PathBuf {
        self.state.join("variables")
    }

    pub fn audit(&self) -> PathBuf {
        self.state.join("audit")
    }

    /// What ran under review, and what was released.
    pub fn evidence(&self) -> PathBuf {
        self.state.join("evidence")
    }

    /// What the mechanisms remember of each journey.
    pub fn mechanisms(&self) -> PathBuf {
        self.state.join("mechanisms")
    }

    /// The ssh with which this home reaches other hosts.
    pub fn client(&self) -> Client {
        Client::for_host(self.ssh_config(), self.connections())
    }

    /// The sockets of warm SSH connections.
    pub fn connections(&self) -> PathBuf {
        self.state.join("ssh")
    }

    /// The sender's notes of what went where.
    pub fn sent(&self) -> PathBuf {
        self.state.join("sent")
    }
}
