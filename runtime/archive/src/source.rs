//! Makes an archive from what a person names: an archive, a folder or a script, and `--in` files.

use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use dago_common::confined;
use dago_common::units::Size;
use dago_wire::archive::Timestamp;
use dago_wire::data::{Data, Value};
use dago_wire::{CODE, DATA, MANIFEST, STDIN};

use crate::skip::Skip;
use crate::stored::{self, Index};
use crate::{Contents, Entry, Kind, Writer, scan, scanner};

const INTERPRETERS: [(&str, &str); 9] = [
    ("py", "python3"),
    ("pl", "perl"),
    ("tcl", "tclsh"),
    ("rb", "ruby"),
    ("js", "node"),
    ("cjs", "node"),
    ("mjs", "node --input-type=module"),
    ("lua", "lua"),
    ("php", "php"),
];
const ARCHIVE_EXTENSIONS: [&str; 5] = ["tar", "tgz", "gz", "zst", "tzst"];

#[derive(Default)]
pub struct Source<'a> {
    /// `None` for a command. `-` is an archive on standard input.
    pub agent: Option<&'a Path>,
    /// Files and folders to put in the home, each under its own name.
    pub inputs: &'a [PathBuf],
    /// What stays behind of those.
    pub skip: Skip,
    /// Values for `agent.data`.
    pub set: &'a [(String, String)],
    /// The standard input of a command that runs elsewhere.
    pub stdin: Option<&'a File>,
}

impl Source<'_> {
    /// What to call it in listings.
    pub fn name(&self) -> String {
        let path = self.agent.and_then(|path| path.canonicalize().ok()).unwrap_or_default();
        path.file_name().unwrap_or("agent".as_ref()).to_string_lossy().into_owned()
    }

    /// Starts the reader that [`Self::pack`] will need, if the name shows that it will.
    pub fn prepare(&self) -> Option<confined::Prepared> {
        let extension = self.agent?.extension()?.to_str()?;
        ARCHIVE_EXTENSIONS.contains(&extension).then(confined::prepare)
    }

    pub fn pack(&self, output: &File, storage: Size) -> Result<Contents> {
        let Some(agent) = self.agent else {
            return self.add_extras(Writer::new(output, storage)?);
        };
        let pack_alone =
            |into| pack_agent(agent, into, storage).with_context(|| agent.display().to_string());
        if self.inputs.is_empty() && self.set.is_empty() {
            return pack_alone(output);
        }
        let alone = dago_common::disk::in_memory()?;
        pack_alone(&alone)?;
        let mut data = Index::of(&alone)?.data()?;
        let mut writer = Writer::new(output, storage)?;
        stored::entries(&alone, |entry, body| {
            match entry.path == Path::new(DATA) && !self.set.is_empty() {
                true => Ok(()),
                false => writer.add(entry, body),
            }
        })?;
        if !self.set.is_empty() {
            add_data(&mut writer, &mut data, self.set)?;
        }
        self.add_extras(writer)
    }

    fn add_extras(&self, mut writer: Writer) -> Result<Contents> {
        for input in self.inputs {
            add_input(&mut writer, input, &self.skip)
                .with_context(|| format!("--in {}", input.display()))?;
        }
        if let Some(stdin) = self.stdin {
            writer
                .add(&Entry::file(STDIN, stdin.metadata()?.len()), stdin)
                .context("standard input")?;
        }
        writer.finish()
    }
}

fn add_data(writer: &mut Writer, data: &mut Data, set: &[(String, String)]) -> Result<()> {
    for (name, value) in set {
        data.set(name, Value::Text(value.clone().into())).context("--set")?;
    }
    add_text(writer, DATA, &data.render()?)
}

fn add_text(writer: &mut Writer, name: &str, text: &str) -> Result<()> {
    writer.add(&Entry::file(name, text.len() as u64), text.as_bytes())
}

fn pack_agent(path: &Path, output: &File, storage: Size) -> Result<Contents> {
    if path == Path::new("-") {
        return scan::scan_agent(io::stdin().lock(), output, storage);
    }
    let file = File::open(path).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => {
            anyhow::anyhow!("no such agent; to run a command, put -- before it")
        }
        _ => error.into(),
    })?;
    let found = file.metadata()?;
    if found.is_dir() {
        let mut writer = Writer::new(output, storage)?;
        ensure!(path.join(CODE).exists(), "the folder has no agent.code, the agent's program");
        // The archive that is being written, and the files of git and macOS.
        let archive = output.metadata()?;
        add_contents(&mut writer, path, Path::new(""), &|_, inside, found| {
            (archive.dev(), archive.ino()) == (found.dev(), found.ino())
                || inside.ends_with(".git")
                || scanner::is_from_macos(inside)
        })?;
        return writer.finish();
    }
    pack_stream(file, path, Timestamp::of(&found), output, storage)
}

/// An archive or a script. Only the extension of its `path` counts.
pub fn pack_stream(
    mut input: impl Read,
    path: &Path,
    mtime: Timestamp,
    output: &File,
    storage: Size,
) -> Result<Contents> {
    let mut head = Vec::new();
    input.by_ref().take(512).read_to_end(&mut head)?;
    let whole = head.as_slice().chain(input);
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
    if scanner::is_archive(&head) || ARCHIVE_EXTENSIONS.contains(&extension.as_str()) {
        return scan::scan_agent(whole, output, storage);
    }
    ensure!(
        head.starts_with(b"\x7fELF") || head.starts_with(b"#!") || !head.contains(&0),
        "this is not an archive, a script in UTF-8 or a Linux program"
    );
    // Read whole, since it may come from a pipe.
    let mut code = Vec::new();
    whole.take(storage.0 + 1).read_to_end(&mut code)?;
    let mut writer = Writer::new(output, storage)?;
    let entry = Entry { mode: 0o755, mtime, ..Entry::file(CODE, code.len() as u64) };
    writer.add(&entry, code.as_slice())?;
    if let Some((_, interpreter)) = INTERPRETERS.iter().find(|(known, _)| *known == extension) {
        add_text(&mut writer, MANIFEST, &format!("interpreter = \"{interpreter}\"\n"))?;
    }
    writer.finish()
}

/// `.` puts the folder's contents in the home; any other path keeps its last name.
fn add_input(writer: &mut Writer, input: &Path, skip: &Skip) -> Result<()> {
    let (found, skipper) = (fs::metadata(input)?, skip.in_folder(input)?);
    if skipper.skips_top(found.is_dir()) {
        dago_common::text::say(format_args!("left out {}, which --exclude names", input.display()));
        return Ok(());
    }
    let stays = &|path: &Path, _: &Path, found: &Metadata| {
        skipper.skips(path.strip_prefix(input).unwrap_or(path), found.is_dir())
    };
    match input.file_name().filter(|_| !input.as_os_str().as_encoded_bytes().ends_with(b"/.")) {
        Some(name) => {
            ensure!(
                !writer.has(&name.to_string_lossy()),
                "the home already has a {}; leave one out",
                name.display()
            );
            add(writer, input, Path::new(name), &found, stays)
        }
        None => {
            for item in fs::read_dir(input)? {
                let item = item?;
                let (name, found) = (item.file_name(), item.metadata()?);
                ensure!(
                    !writer.has(&name.to_string_lossy())
                        || stays(&item.path(), name.as_ref(), &found),
                    "the home already has a {}; leave one out, or name the folder without /.",
                    name.display()
                );
            }
            add_contents(writer, input, Path::new(""), stays)
        }
    }
}

/// Whether something stays behind, by its path here, its path in the home, and what it is.
type Stays<'a> = &'a dyn Fn(&Path, &Path, &Metadata) -> bool;

fn add_contents(writer: &mut Writer, folder: &Path, inside: &Path, stays: Stays) -> Result<()> {
    let unreadable = || format!("can't read {}", folder.display());
    let mut items =
        fs::read_dir(folder).with_context(unreadable)?.collect::<io::Result<Vec<_>>>()?;
    items.sort_by_key(fs::DirEntry::file_name);
    for item in items {
        let (inside, found) =
            (inside.join(item.file_name()), item.metadata().with_context(unreadable)?);
        if !stays(&item.path(), &inside, &found) {
            add(writer, &item.path(), &inside, &found, stays)?;
        }
    }
    Ok(())
}

fn add(
    writer: &mut Writer,
    path: &Path,
    inside: &Path,
    found: &Metadata,
    stays: Stays,
) -> Result<()> {
    let entry = |kind| Entry {
        path: inside.to_owned(),
        kind,
        mode: found.mode(),
        mtime: Timestamp::of(found),
    };
    if found.is_dir() {
        writer.add(&entry(Kind::Folder), io::empty())?;
        add_contents(writer, path, inside, stays)
    } else if found.is_symlink() {
        writer.add(&entry(Kind::Symlink(fs::read_link(path)?)), io::empty())
    } else if found.is_file() {
        let file = File::open(path).with_context(|| format!("can't read {}", path.display()))?;
        writer.add(&entry(Kind::File { size: found.len() }), file)
    } else {
        bail!(
            "{} is not a file, a folder or a link, so it can't travel; move it away",
            path.display()
        )
    }
}
