//! The sender's record of where each journey started, so that its ID alone finds it again.

use std::path::PathBuf;

use anyhow::{Context, Result};
use dago_agent::Id;
use dago_agent::trail::Extent;
use dago_common::disk::{self, Damaged};
use dago_common::units::Time;
use dago_transport::Destination;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Sent {
    pub origin: Destination,
    /// The `-F` file that it was sent with.
    pub ssh_config: Option<PathBuf>,
    pub name: String,
    pub sent: Time,
    /// Each different result that has been shown, for `dago verify`.
    pub shown: Vec<Extent>,
}

pub struct SentFolder(pub PathBuf);

impl SentFolder {
    fn path(&self, id: &Id) -> PathBuf {
        self.0.join(format!("{id}.json"))
    }

    pub fn load(&self, id: &Id) -> Result<Option<Sent>> {
        let fix = "add --host HOST to ask about the journey, or forget it with `dago rm ID`";
        disk::load(&self.path(id)).map_err(Damaged::mended_by(fix))
    }

    pub fn store(&self, id: &Id, record: &Sent) -> Result<()> {
        disk::make_private_folder(&self.0)
            .with_context(|| format!("can't make {}; pass --home", self.0.display()))?;
        disk::store(&self.path(id), record)
    }

    pub fn forget(&self, id: &Id) {
        let _ = std::fs::remove_file(self.path(id));
    }

    pub fn starting_with(&self, prefix: &str) -> Result<Vec<(Id, Result<Sent>)>> {
        let (prefix, mut records) = (prefix.trim().to_ascii_lowercase(), Vec::new());
        for name in disk::names(&self.0)?.iter().filter(|name| name.starts_with(&prefix)) {
            if let Some(id) = name.strip_suffix(".json").and_then(|id| id.parse().ok()) {
                records.extend(self.load(&id).transpose().map(|record| (id, record)));
            }
        }
        Ok(records)
    }
}
