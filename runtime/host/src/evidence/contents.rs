//! What a steward is shown of an archive: the code that came, and the files that were made or changed.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use dago_agent::sealed;
use dago_archive::Entry;
use dago_archive::stored::{self, Index};
use dago_common::sha256;
use dago_wire::{CODE, DATA, MANIFEST, RESULT, STDIN};
use serde::{Deserialize, Serialize};

/// The most that is read of one file to show it, and of all together.
const MAX_HEAD: u64 = 4 << 20;
const MIN_HEAD: u64 = 2 << 10;
const MAX_HEADS: u64 = 32 << 20;
/// So many of the files that came are shown as code.
const MAX_CODE_FILES: usize = 40;
const CODE_EXTENSIONS: &str = "sh bash py r rmd pl pm tcl rb js mjs ts jl lua php sql do sas m c h cc cpp go rs java awk \
     mk smk nf qmd ipynb stan sps scala kt hs f f90";
const BUILD_FILES: &str =
    "makefile gnumakefile justfile snakefile rakefile cmakelists.txt package.json .rprofile";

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
    /// Whether it has text that is encrypted already, anywhere.
    pub has_armour: bool,
    /// Its first bytes.
    #[serde(skip)]
    pub head: Vec<u8>,
}

impl Shown {
    /// `room` is what is left of [`MAX_HEADS`]. No other file can take the result's, or all of anybody's.
    fn read(path: &Path, body: &mut dyn Read, room: &mut u64) -> io::Result<Self> {
        let most =
            if path == Path::new(RESULT) { MAX_HEAD } else { (*room).clamp(MIN_HEAD, MAX_HEAD) };
        let (mut head, mut hasher, mut window) =
            (Vec::new(), sha256::Hasher::default(), Vec::new());
        let (mut bytes, mut has_armour) = (0, false);
        dago_wire::stream::in_pieces(body, |piece| {
            head.extend(&piece[..piece.len().min(most as usize - head.len())]);
            window.drain(..window.len().saturating_sub(64));
            window.extend(piece);
            has_armour = has_armour || sealed::has_armour(&window);
            bytes += piece.len() as u64;
            hasher.write_all(piece)
        })?;
        *room = room.saturating_sub(head.len() as u64);
        let (path, digest) =
            (path.to_string_lossy().into(), Digest { bytes, sha256: hasher.so_far() });
        Ok(Self { path, digest, existed: false, has_armour, head })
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

/// The files of `arrival` that are most likely what ran, and the names of its others.
pub fn code(arrival: &File, command: &[String]) -> Result<(Vec<Shown>, Vec<String>)> {
    let (index, mut room) = (Index::of(arrival)?, MAX_HEADS);
    let mut mentions = command.join(" ").into_bytes();
    index.open(CODE)?.map(|code| code.take(MAX_HEAD).read_to_end(&mut mentions)).transpose()?;
    let mentions = String::from_utf8_lossy(&mentions);
    let words =
        mentions.split(|letter: char| letter.is_whitespace() || "\"'`;|&<>()=,".contains(letter));
    let (mentioned, mut ranked) = (
        HashSet::from_iter(words.map(|word| word.trim_start_matches("./"))),
        Vec::<(_, PathBuf)>::new(),
    );
    stored::entries(arrival, |entry, _| {
        let order = (rank(entry, &mentioned), entry.path.iter().count());
        ranked.extend(entry.size().map(|_| (order, entry.path.clone())));
        Ok(())
    })?;
    ranked.sort();
    let count = ranked.iter().take(MAX_CODE_FILES).filter(|((rank, _), _)| *rank < NO_CODE).count();
    let mut shown = Vec::new();
    for (_, path) in ranked.drain(..count) {
        shown.extend(
            index
                .open(&path)?
                .map(|mut body| Shown::read(&path, &mut body, &mut room))
                .transpose()?,
        );
    }
    Ok((shown, ranked.iter().map(|(_, path)| path.to_string_lossy().into()).collect()))
}

const NO_CODE: u8 = 5;

/// Lower for what is surer to be code.
fn rank(entry: &Entry, mentioned: &HashSet<&str>) -> u8 {
    let (name, extension) =
        (entry.path.to_string_lossy(), entry.path.extension().unwrap_or_default());
    let is_source = CODE_EXTENSIONS.split(' ').any(|known| extension.eq_ignore_ascii_case(known))
        || BUILD_FILES.split(' ').any(|known| {
            entry.path.file_name().is_some_and(|name| name.eq_ignore_ascii_case(known))
        });
    match &*name {
        CODE => 0,
        MANIFEST | DATA | STDIN => 1,
        name if mentioned.contains(name) => 2,
        _ if is_source => 3,
        _ if entry.mode & 0o100 != 0 => 4,
        _ => NO_CODE,
    }
}
