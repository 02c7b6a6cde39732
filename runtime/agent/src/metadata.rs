//! What an agent's own files say about it.

use std::fs::File;
use std::io::Seek;

use anyhow::{Context, Result, ensure};
use dago_archive::Kind;
use dago_archive::stored::Index;
use dago_common::units::Size;
use dago_wire::{CODE, CONTACT, MANIFEST, RESULT};
use serde::{Deserialize, Serialize};

use crate::{Address, Manifest};

/// The most that `agent.toml` or `agent.contact` may hold.
const MAX_SETTINGS: Size = Size(64 << 10);

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct Metadata {
    pub manifest: Manifest,
    pub contact: Option<Address>,
}

impl Metadata {
    /// Checks that `archive` is an agent that can run, and leaves its position at its start.
    pub fn of(mut archive: &File) -> Result<Self> {
        let index = Index::of(archive)?;
        ensure!(
            index.entry(CODE).is_some_and(|code| code.kind != Kind::Folder),
            "there is no agent.code, the agent's program, at the top; pack with tar -C FOLDER ."
        );
        index.data()?;
        ensure!(
            index.entry(RESULT).is_none_or(|result| result.size().is_some()),
            "{RESULT} must be a regular file, not a link or a folder"
        );
        let contact = String::from_utf8(index.small_file(CONTACT, MAX_SETTINGS)?);
        let contact = contact.ok().context("agent.contact is not UTF-8; save it so")?;
        let contact =
            Some(contact.trim_start_matches('\u{feff}').trim()).filter(|text| !text.is_empty());
        let manifest = Manifest::read(&index.small_file(MANIFEST, MAX_SETTINGS)?)?;
        archive.rewind()?;
        Ok(Self { manifest, contact: contact.map(str::parse).transpose().context(CONTACT)? })
    }
}
