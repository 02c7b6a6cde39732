//! What a host keeps of a reviewed visit, whatever its sender does afterwards: the archive that ran,
//! the steward's decision, and in the clear what that let out. docs/formats.md has the layout.

pub mod contents;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use dago_agent::{Id, Report};
use dago_common::disk::{self, Damaged, writing};
use dago_common::units::Time;
use serde::{Deserialize, Serialize};
use serde_json::json;

use self::contents::Digest;
use crate::Host;
use crate::audit::Kind;
use crate::spool::{Part, Record, Sender};

const FACTS: &str = "facts.json";
const CODE: &str = "code.tar";
const RELEASED: &str = "released.tar";
const STREAMS: [&str; 2] = ["stdout", "stderr"];

#[derive(Clone, Serialize, Deserialize)]
pub struct Facts {
    pub id: Id,
    pub name: String,
    /// The fingerprint of the first sender's key.
    pub owner: String,
    /// That key's name in `host.toml`, if it had one.
    pub sender: Option<String>,
    /// The name or the fingerprint of whoever signed the code.
    pub signer: Option<String>,
    pub arrived: Time,
    pub command: Vec<String>,
    /// Those that the sender has set. They may well be the study itself, as a query is.
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    #[serde(default)]
    pub workdir: Option<String>,
    /// Of the whole archive that ran.
    pub code: Digest,
    pub decision: Option<Decided>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Decided {
    pub at: Time,
    /// The account of whoever decided, from before any `sudo`.
    pub steward: String,
    pub is_release: bool,
    pub reason: Option<String>,
    /// Whether the sender was told how it ended.
    pub status: bool,
    /// How it ended.
    pub report: Report,
}

pub struct Evidence {
    pub facts: Facts,
    folder: PathBuf,
}

impl Evidence {
    /// Keeps the code of a visit, before that runs. A second call finds the first one's.
    pub(crate) fn keep(host: &Host, record: &Record) -> Result<Self> {
        let (envelope, root) = (&record.envelope, host.home.evidence());
        // A sender can use an ID again once the spool has forgotten it.
        let payer = format!(".{}", Sender::of(&envelope.owner));
        let folder = root.join(format!("{}.{}{payer}", envelope.id(), record.number()));
        let _lock = disk::lock_folder(&root)?;
        if let Some(kept) = Self::load(folder.clone())? {
            return Ok(kept);
        }
        let arrival = host.spool.journey(&envelope.id()).path(envelope.hop, Part::Arrival);
        let code = Digest::of(File::open(&arrival)?)?;
        // What has run already is kept in any case.
        if !matches!(record.state, crate::spool::State::Held { .. }) {
            check_room(host, &payer, code.bytes)?;
        }
        let place = folder.join(CODE);
        let link = || {
            disk::make_private_folder(&folder).and_then(|()| disk::remove(&place))?;
            fs::hard_link(&arrival, &place).or_else(|_| fs::copy(&arrival, &place).map(drop))?;
            disk::sync(&place).and_then(|()| disk::sync(&root))
        };
        writing(&folder, link())?;
        let name_of = |key| host.config.party(key).map(|(name, _)| name.to_owned());
        let asked = record.metadata.manifest.requests.overlaid(&envelope.requests);
        let facts = Facts {
            id: envelope.id(),
            name: record.name().into(),
            owner: envelope.owner.clone(),
            sender: envelope.owner.parse().ok().and_then(name_of),
            signer: envelope.signer().map(|key| name_of(key).unwrap_or(key.to_string())),
            arrived: record.arrived,
            command: envelope.command.clone(),
            env: asked.env.0,
            workdir: asked.workdir,
            code,
            decision: None,
        };
        let detail = json!({"code": facts.code, "command": facts.command});
        host.audit(envelope, record.sender).require(Kind::Evidence, detail)?;
        disk::store(&folder.join(FACTS), &facts).map(|()| Self { facts, folder })
    }

    fn load(folder: PathBuf) -> Result<Option<Self>> {
        let facts = disk::load(&folder.join(FACTS))
            .map_err(Damaged::mended_by("restore it from a backup"))?;
        Ok(facts.map(|facts| Self { facts, folder }))
    }

    /// Those whose journey's ID starts with `prefix`, the oldest first.
    pub fn find(host: &Host, prefix: &str) -> Result<Vec<Result<Self>>> {
        let (root, prefix) = (host.home.evidence(), prefix.trim().to_ascii_lowercase());
        let names = disk::names(&root)?.into_iter().filter(|name| name.starts_with(&prefix));
        let mut all =
            Vec::from_iter(names.filter_map(|name| Self::load(root.join(name)).transpose()));
        all.sort_by_key(|one| one.as_ref().ok().map(|one| one.facts.arrived));
        Ok(all)
    }

    /// The journey's ID, and then what tells two visits with one ID apart.
    pub fn name(&self) -> String {
        self.folder.file_stem().unwrap_or_default().to_string_lossy().into()
    }

    /// The archive that ran, once its digest has been checked.
    pub fn code(&self) -> Result<File> {
        let (path, fix) = (self.folder.join(CODE), "restore it from a backup");
        let file = File::open(&path).map_err(|error| disk::unreadable(&path, error))?;
        ensure!(
            Digest::of(&file)? == self.facts.code,
            Damaged { path, why: "its bytes have changed".into(), fix }
        );
        Ok(file)
    }

    /// The released files, and standard output and standard error. `None` unless there was a release.
    pub fn released(&self) -> Result<Option<(File, [Vec<u8>; 2])>> {
        if self.facts.decision.as_ref().is_none_or(|decision| !decision.is_release) {
            return Ok(None);
        }
        let read = || {
            let [stdout, stderr] = STREAMS.map(|name| fs::read(self.folder.join(name)));
            Ok(Some((File::open(self.folder.join(RELEASED))?, [stdout?, stderr?])))
        };
        read().map_err(|error| disk::unreadable(&self.folder, error))
    }

    /// Stores what is about to leave. `write` puts the files into the archive that it is given.
    pub(crate) fn keep_released(
        &self,
        streams: &[Vec<u8>; 2],
        write: impl FnOnce(&File) -> Result<()>,
    ) -> Result<File> {
        let create = |name| {
            let path = self.folder.join(name);
            writing(
                &path,
                File::options().read(true).write(true).create(true).truncate(true).open(&path),
            )
        };
        for (name, bytes) in STREAMS.into_iter().zip(streams) {
            let mut file = create(name)?;
            writing(&self.folder, file.write_all(bytes).and_then(|()| file.sync_all()))?;
        }
        let archive = create(RELEASED)?;
        write(&archive)?;
        writing(&self.folder, archive.sync_all()).map(|()| archive)
    }

    pub(crate) fn note(&mut self, decision: Decided) -> Result<()> {
        self.facts.decision = Some(decision);
        disk::store(&self.folder.join(FACTS), &self.facts)
    }

    /// Removes what has not changed for the retention, unless its journey is still in the spool.
    pub(crate) fn expire(host: &Host) -> Result<()> {
        let root = host.home.evidence();
        for name in disk::names(&root)? {
            let id = name.split('.').next().and_then(|id| id.parse().ok());
            let (folder, is_live) =
                (root.join(&name), id.is_some_and(|id| host.spool.journey(&id).changed().is_ok()));
            if !is_live
                && Time(folder.metadata()?.modified()?).age()
                    > host.config.audit.evidence_retention.0
            {
                writing(&folder, fs::remove_dir_all(&folder))?;
            }
        }
        Ok(())
    }
}

/// `payer` ends the names of one sender's folders.
fn check_room(host: &Host, payer: &str, bytes: u64) -> Result<()> {
    let (root, most) = (host.home.evidence(), host.config.audit.evidence_max_size);
    let (mut all, mut own) = (bytes, bytes);
    for name in disk::names(&root).context("can't read the evidence")? {
        let size = size_of(&root.join(&name));
        all += size;
        own += if name.ends_with(payer) { size } else { 0 };
    }
    ensure!(
        all <= most.0 && own <= most.0 / 4,
        "the host has no room to keep this code as evidence, so it was not run; its owner can raise \
         audit.evidence_max_size ({most}, a quarter for each sender)"
    );
    Ok(())
}

fn size_of(folder: &Path) -> u64 {
    let files = fs::read_dir(folder).into_iter().flatten().flatten();
    files
        .filter_map(|file| Some(file.metadata().ok()?.len().next_multiple_of(crate::spool::BLOCK)))
        .sum()
}
