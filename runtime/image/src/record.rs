//! `image.json`.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use dago_common::disk::Damaged;
use dago_common::grants::ImageName;
use serde::{Deserialize, Serialize};

/// In format 1 an image has no layers, but all its files in `root/`.
pub const FORMAT: u64 = 2;

/// What its source says of an image.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Origin {
    pub source: String,
    /// That of its manifest, or else of its configuration or its archive. A recipe has none.
    pub digest: Option<String>,
    pub env: BTreeMap<String, String>,
    #[serde(flatten)]
    pub process: Process,
}

/// How its author meant it to be run.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct Process {
    pub entrypoint: Vec<String>,
    pub command: Vec<String>,
    pub workdir: Option<String>,
    pub user: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    pub format: u64,
    pub added: String,
    pub size_bytes: u64,
    #[serde(flatten)]
    pub origin: Origin,
    /// The lowest first.
    #[serde(default)]
    pub layers: Vec<Layer>,
    /// For a snapshot: the image that is no snapshot, from which it descends.
    #[serde(default)]
    pub base: Option<ImageName>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Layer {
    /// Names its folder in the store.
    pub id: String,
    pub role: Role,
    pub size_bytes: u64,
    pub entries: u64,
    /// Whether a snapshot has made it.
    pub is_snapshot: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Files,
    /// Covers what the image's own user may not read, for a jail that is not root.
    Closed,
    /// What the home starts with.
    Home,
}

impl Layer {
    /// About what it takes on a disk.
    pub fn room(&self) -> u64 {
        self.size_bytes + 4096 * self.entries
    }
}

impl Record {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let damaged = |why: String| Damaged {
            path: path.into(),
            why,
            fix: "remove the image, and add it again",
        };
        let bytes = fs::read(path).map_err(|error| dago_common::disk::unreadable(path, error))?;
        let record: serde_json::Value =
            serde_json::from_slice(&bytes).map_err(|why| damaged(why.to_string()))?;
        let format = &record["format"];
        ensure!(
            format.as_u64().is_some_and(|format| (1..=FORMAT).contains(&format)),
            "it is stored in format {format}, and this DAGO reads 1 and {FORMAT}"
        );
        let record: Self = serde_json::from_value(record)?;
        let is_hex = |layer: &Layer| {
            !layer.id.is_empty() && layer.id.bytes().all(|one| one.is_ascii_hexdigit())
        };
        // With none, a jail would get the host's own programs.
        let has_files = record.format == 1 || record.base.is_some() || !record.layers.is_empty();
        ensure!(
            has_files && record.layers.iter().all(is_hex),
            damaged("its layers are not named".into())
        );
        Ok(record)
    }
}
