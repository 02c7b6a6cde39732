//! The trail: an entry for each visit, signed by its host and chained to the one before.

use std::fs::File;
use std::io::{self, Read};

use anyhow::Result;
use dago_archive::stored;
use dago_common::sha256;
use dago_common::units::Time;
use serde::{Deserialize, Serialize};

use crate::inventory::Baseline;
use crate::signed::Statement;
use crate::{Certificate, Id, Key, Report};

/// One finished visit.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TrailEntry {
    pub arrived: Time,
    pub started: Time,
    pub ended: Time,
    /// 1, unless a crash made the visit run again.
    pub attempt: u32,
    /// Where it went next, as the agent named it.
    pub to: Option<String>,
    #[serde(flatten)]
    pub report: Report,
    /// The host's.
    pub key: Key,
    /// The key that handed it over, unless that was the first sender's or one that the host trusts.
    /// That host may have left its own entry out.
    pub doubtful_sender: Option<Key>,
    /// The certificate with which the key that handed it over logged in, unless this host has put
    /// it in an earlier entry.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sender_certificate: Option<Certificate>,
    /// The digest of the entry before.
    pub previous: String,
    /// The digest of the inventory of what the host sent on.
    pub files: String,
    pub result: Extent,
    /// Whether the host before had left the results that it got as they were.
    pub came_whole: bool,
    /// The agents that this visit sent.
    pub children: Vec<Id>,
    /// How many more this agent may send, with theirs.
    pub children_left: u32,
    /// Set if the trail forks here: what follows is a child's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub birth: Option<Birth>,
}

impl Statement for TrailEntry {
    const NAMESPACE: &str = "dago-trail";

    fn signer(&self) -> Key {
        self.key
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Birth {
    /// How many children the visit had sent before.
    pub number: u32,
    /// Whether the parent ran as its signer's. If not, neither does the child.
    pub inherits: bool,
    #[serde(flatten)]
    pub baseline: Baseline,
}

/// How far `agent.result` had got, and the SHA-256 of that much.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Extent {
    pub bytes: u64,
    pub digest: String,
}

impl Extent {
    pub fn of(archive: &File) -> Result<Self> {
        Self::of_result(stored::result(archive)?)
    }

    pub fn of_result(mut result: impl Read) -> Result<Self> {
        let mut hasher = sha256::Hasher::default();
        let bytes = io::copy(&mut result, &mut hasher)?;
        Ok(Self { bytes, digest: hasher.so_far() })
    }

    /// For each of `extents`, whether the result in `archive` still starts with it.
    pub fn kept_in(archive: &File, extents: &[&Self]) -> Result<Vec<bool>> {
        Self::kept_in_result(stored::result(archive)?, extents)
    }

    pub fn kept_in_result(mut result: impl Read, extents: &[&Self]) -> Result<Vec<bool>> {
        let mut order: Vec<usize> = (0..extents.len()).collect();
        order.sort_by_key(|&index| extents[index].bytes);
        let (mut hasher, mut read) = (sha256::Hasher::default(), 0);
        let mut kept = vec![false; extents.len()];
        for index in order {
            read += io::copy(&mut result.by_ref().take(extents[index].bytes - read), &mut hasher)?;
            kept[index] = hasher.so_far() == extents[index].digest;
        }
        Ok(kept)
    }
}
