//! What a steward is shown of an archive: the code that came, and the files that were made or changed.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::Result;
use dago_archive::Entry;
use dago_archive::stored::{self, Index};
use dago_common::sha256;
use dago_wire::{CODE, MANIFEST, STDIN};
use serde::{Deserialize, Serialize};

/// The most that is read of one file to show it, and of all together.
const MAX_HEAD: u64 = 4 << 20;
const MAX_HEADS: u64 = 32 << 20;
/// So many of the files that came are shown as code.
const MAX_CODE_FILES: usize = 40;
const CODE_EXTENSIONS: &str =
    "sh bash py r rmd pl pm tcl rb js mjs ts jl lua php sql do sas m c h cc cpp go rs java awk";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Digest {
    pub bytes: u64,
    pub sha256: String,
}

impl Digest {
    pub fn of(mut input: impl Read) -> io::Result<Self> {
        let mut hasher = sha256::Hasher::default();
        Ok(Self { bytes: io::copy(&mut input, &mut hasher)?, sha256: hasher.so_far() })
    }
}

/// One regular file.
#[derive(Serialize)]
pub struct Shown {
    pub path: String,
    #[serde(flatten)]
    pub digest: Digest,
    /// Whether a file of that name came in.
    pub existed: bool,
    /// Its first bytes.
    #[serde(skip)]
    pub head: Vec<u8>,
}

impl Shown {
    fn read(path: &Path, body: &mut dyn Read, room: &mut u64) -> io::Result<Self> {
        let mut head = Vec::new();
        *room -= body.take(MAX_HEAD.min(*room)).read_to_end(&mut head)? as u64;
        let digest = Digest::of(head.as_slice().chain(body))?;
        Ok(Self { path: path.to_string_lossy().into(), digest, existed: false, head })
    }
}

/// The regular files of `after` that are not in `before` as they are now, by name.
pub fn changes(before: Option<&File>, after: &File) -> Result<Vec<Shown>> {
    let (before, mut room, mut changed) =
        (before.map(Index::of).transpose()?, MAX_HEADS, Vec::new());
    stored::entries(after, |entry, body| {
        let Some(size) = entry.size() else { return Ok(()) };
        let old = before.as_ref().map(|before| before.open(&entry.path)).transpose()?.flatten();
        let mut left = room;
        let shown = Shown { existed: old.is_some(), ..Shown::read(&entry.path, body, &mut left)? };
        let old = old.filter(|old| old.limit() == size).map(Digest::of).transpose()?;
        if old.as_ref() != Some(&shown.digest) {
            room = left;
            changed.push(shown);
        }
        Ok(())
    })?;
    changed.sort_by(|one, other| one.path.cmp(&other.path));
    Ok(changed)
}

/// The files of `arrival` that are most likely what ran, and how many others it has.
pub fn code(arrival: &File, command: &[String]) -> Result<(Vec<Shown>, usize)> {
    let (mut ranked, mut count) = (Vec::<(_, PathBuf)>::new(), 0);
    stored::entries(arrival, |entry, _| {
        count += usize::from(entry.size().is_some());
        let depth = entry.path.iter().count();
        ranked.extend(rank(entry, command).map(|rank| ((rank, depth), entry.path.clone())));
        Ok(())
    })?;
    ranked.sort();
    let (index, mut room, mut shown) = (Index::of(arrival)?, MAX_HEADS, Vec::new());
    for (_, path) in ranked.iter().take(MAX_CODE_FILES) {
        let body = index.open(path)?;
        shown.extend(body.map(|mut body| Shown::read(path, &mut body, &mut room)).transpose()?);
    }
    let others = count - shown.len();
    Ok((shown, others))
}

/// Lower for what is surer to be code. `None` for what seems to be data.
fn rank(entry: &Entry, command: &[String]) -> Option<u8> {
    entry.size()?;
    let (name, extension) =
        (entry.path.to_string_lossy(), entry.path.extension().unwrap_or_default());
    let is_named = || {
        command
            .iter()
            .flat_map(|word| word.split_whitespace())
            .any(|word| word.trim_start_matches("./") == name)
    };
    match &*name {
        CODE => Some(0),
        MANIFEST | STDIN => Some(1),
        _ if is_named() => Some(0),
        _ if CODE_EXTENSIONS.split(' ').any(|known| extension.eq_ignore_ascii_case(known)) => {
            Some(2)
        }
        _ => (entry.mode & 0o100 != 0).then_some(3),
    }
}
