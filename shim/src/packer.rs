//! Packing the home. What is beyond an archive's bounds stays behind alone, and is named.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use dago_wire::archive::{self, MAX_DEPTH, MAX_ENTRIES, MAX_PATH, Note, Timestamp};
use dago_wire::control::{Notice, Selection};
use dago_wire::{CODE, CONTACT, DATA, HOME, MANIFEST, RESULT};
use rustix::fs::OFlags;
use tar::{EntryType, Header};

use crate::home::{BUFFER, Home, Stamp, open_regular};
use crate::node;

/// There is always an entry left for each of these.
const OWN_FILES: [&str; 5] = [CODE, CONTACT, DATA, MANIFEST, RESULT];
/// How many of the paths that stay behind get a note.
const MAX_NAMED: usize = 100;

/// Writes a tar. An agent that `is_over` can't make room any more, so what does not fit is then
/// left behind, where before it is an error.
pub fn pack(home: &Home, selection: Selection, pipe: File, is_over: bool) -> Result<Notice> {
    let place = &crate::layout::own(HOME);
    let (storage, root) = (rustix::fs::statvfs(place)?, fs::metadata(place)?);
    let has_notes = is_over && selection != Selection::Result;
    let mut packer = Packer {
        home,
        selection,
        is_over,
        device: root.dev(),
        tar: tar::Builder::new(BufWriter::with_capacity(BUFFER, pipe)),
        first_note: has_notes.then(|| Note::Packed(Timestamp::now())),
        folders: Vec::new(),
        unseen: BTreeMap::new(),
        inodes: HashMap::new(),
        entries: 0,
        room: storage.f_blocks * storage.f_frsize,
        left_behind: None,
        named: 0,
        overflowed: false,
    };
    if has_notes {
        packer.unseen.extend(home.unpacked.iter().map(|(path, stamp)| (&**path, stamp)));
    }
    with_access(Path::new(place), &root, 0o500, || packer.add_all())
        // Dropping the builder would write the end marker, and make half an archive look whole.
        .inspect_err(|_| drop(packer.tar.get_mut().write_all(&[0xff; 512])))?;
    packer.tar.into_inner()?.flush()?;
    let warning = packer.left_behind.map(|(first, why, count)| {
        let more = if count > 1 { format!(" and {} more", count - 1) } else { String::new() };
        format!("left behind {:.200}{more}: {why}", first.to_string_lossy())
    });
    Ok(Notice::Done { warning, overflowed: packer.overflowed })
}

/// Runs `work` with the `needed` permission bits set on a file that the agent closed to itself.
fn with_access(
    path: &Path,
    file: &Metadata,
    needed: u32,
    work: impl FnOnce() -> Result<()>,
) -> Result<()> {
    if file.mode() & needed == needed {
        return work();
    }
    fs::set_permissions(path, Permissions::from_mode(file.mode() | needed))?;
    let outcome = work();
    fs::set_permissions(path, file.permissions())?;
    outcome
}

struct Packer<'a> {
    home: &'a Home,
    selection: Selection,
    is_over: bool,
    device: u64,
    tar: tar::Builder<BufWriter<File>>,
    /// Waits for something to follow it, since an empty tar needs no scanner.
    first_note: Option<Note>,
    /// The unchanged folders that we are in, which wait for something in them to be written.
    folders: Vec<(PathBuf, (Header, Timestamp))>,
    /// What came in, and has not been met yet.
    unseen: BTreeMap<&'a Path, &'a Stamp>,
    /// The first name of each file that has several.
    inodes: HashMap<u64, PathBuf>,
    entries: usize,
    room: u64,
    /// The first that stays, why, and how many do.
    left_behind: Option<(PathBuf, String, usize)>,
    named: usize,
    overflowed: bool,
}

impl Packer<'_> {
    fn add_all(&mut self) -> Result<()> {
        if self.selection == Selection::Result {
            let is_file = fs::symlink_metadata(RESULT).is_ok_and(|found| found.is_file());
            return if is_file { self.add(Path::new(RESULT)) } else { Ok(()) };
        }
        self.entries = OWN_FILES.iter().filter(|name| fs::symlink_metadata(name).is_ok()).count();
        self.add_contents(Path::new(""))?;
        let mut gone = std::mem::take(&mut self.unseen).into_iter();
        gone.try_for_each(|(path, stamp)| self.note(Note::Gone(path.into(), stamp.mtime)))
    }

    fn add_contents(&mut self, folder: &Path) -> Result<()> {
        let entries = fs::read_dir(Path::new(".").join(folder))?;
        let mut names = entries.map(|entry| Ok(entry?.file_name())).collect::<Result<Vec<_>>>()?;
        names.sort();
        for path in names.iter().map(|name| folder.join(name)) {
            if path.as_os_str().len() <= MAX_PATH && path.iter().count() <= MAX_DEPTH {
                self.add(&path)?;
            } else {
                let why = format!("a path may have {MAX_PATH} bytes and {MAX_DEPTH} levels");
                self.leave(&path, folder, why + "; put such files into a tar")?;
            }
        }
        Ok(())
    }

    fn add(&mut self, path: &Path) -> Result<()> {
        let (file, stamp) = (fs::symlink_metadata(path)?, self.home.unpacked.get(path));
        if stamp.is_some_and(|stamp| stamp.kind == file.file_type()) {
            self.unseen.remove(path);
        }
        let is_share = file.dev() != self.device;
        let is_needless = self.selection == Selection::Changed
            && (stamp.is_some_and(|stamp| stamp.fits(&file))
                || self.home.is_from_image(path, &file));
        if is_share || is_needless && !file.is_dir() || file.is_symlink() && node::is_link(path) {
            return Ok(());
        }
        if !is_needless && !is_own(path) && self.entries + self.folders.len() >= MAX_ENTRIES {
            let why = format!("an archive may have {MAX_ENTRIES} entries; put many files into one");
            ensure!(self.is_over, why);
            return self.leave(path, path, why);
        }
        let (mode, mtime) = (self.home.originals.mode(&file), Timestamp::of(&file));
        let header = |kind| (archive::header(kind, mode), mtime);
        if file.is_dir() {
            self.folders.push((path.into(), header(EntryType::Directory)));
            if !is_needless {
                self.write_folders()?;
            }
            with_access(path, &file, 0o500, || self.add_contents(path))?;
            self.folders.pop();
            return Ok(());
        }
        if file.is_file() {
            return self.add_file(path, &file, header(EntryType::Regular));
        }
        let Ok(target) = fs::read_link(path) else {
            return self.describe(path, Note::Special(path.into()));
        };
        let came_in = stamp.is_some_and(|stamp| stamp.is_of_link(&file));
        if target.as_os_str().len() > MAX_PATH {
            self.leave(path, path, format!("a link's target may have {MAX_PATH} bytes"))
        } else if came_in || dago_wire::link_stays_inside(path, &target) {
            self.write(header(EntryType::Symlink), path, Some(&target), io::empty())
        } else {
            // As an entry, it would have the first release refuse the whole archive.
            self.describe(path, Note::Link(path.into(), mtime, target))
        }
    }

    fn add_file(
        &mut self,
        path: &Path,
        file: &Metadata,
        (mut header, mtime): (Header, Timestamp),
    ) -> Result<()> {
        // The agent's own files always carry their bytes, so that a reader of the stream finds them.
        let is_agents_own = path.as_os_str().as_encoded_bytes().starts_with(b"agent.");
        if file.nlink() > 1 && !is_agents_own && self.selection == Selection::All {
            let first = self.inodes.entry(file.ino()).or_insert_with(|| path.to_owned()).clone();
            if first != path {
                header.set_entry_type(EntryType::Link);
                return self.write((header, mtime), path, Some(&first), io::empty());
            }
        }
        if let Some(text) = self.home.originals.text(path, file) {
            header.set_size(text.len() as u64);
            return self.write((header, mtime), path, None, text);
        }
        if file.len() > self.room {
            let why = "is larger than the storage limit leaves room for";
            ensure!(self.is_over, "{:.200} {why}", path.to_string_lossy());
            self.inodes.remove(&file.ino());
            self.overflowed = true;
            return self.leave(path, path, format!("it {why}; raise `storage`"));
        }
        self.room -= file.len();
        header.set_size(file.len());
        with_access(path, file, 0o400, || {
            let body = open_regular(path, OFlags::RDONLY)?.take(file.len());
            self.write((header, mtime), path, None, body)
        })
    }

    fn write(
        &mut self,
        header: (Header, Timestamp),
        path: &Path,
        target: Option<&Path>,
        body: impl Read,
    ) -> Result<()> {
        self.write_folders()?;
        self.entries += usize::from(!is_own(path));
        Ok(archive::append(&mut self.tar, header, path, target, body)?)
    }

    fn write_folders(&mut self) -> Result<()> {
        self.first_note.take().iter().try_for_each(|note| note.write(&mut self.tar))?;
        for (path, header) in self.folders.drain(..) {
            self.entries += usize::from(!is_own(&path));
            archive::append(&mut self.tar, header, &path, None, io::empty())?;
        }
        Ok(())
    }

    fn note(&mut self, note: Note) -> Result<()> {
        let notes = self.first_note.take().into_iter().chain(self.is_over.then_some(note));
        Ok(notes.into_iter().try_for_each(|note| note.write(&mut self.tar))?)
    }

    /// For what gets a note in place of an entry.
    fn describe(&mut self, path: &Path, note: Note) -> Result<()> {
        self.entries += usize::from(!is_own(path));
        if self.selection == Selection::All {
            self.warn(path, "special files and new links out of the home don't travel".into());
        }
        self.note(note)
    }

    /// `named` is `path`, or its folder if no archive can hold that.
    fn leave(&mut self, path: &Path, named: &Path, why: String) -> Result<()> {
        self.warn(path, why);
        if self.named == MAX_NAMED {
            return Ok(());
        }
        self.named += 1;
        self.note(Note::LeftBehind(named.into()))
    }

    fn warn(&mut self, path: &Path, why: String) {
        self.left_behind.get_or_insert((path.into(), why, 0)).2 += 1;
    }
}

fn is_own(path: &Path) -> bool {
    OWN_FILES.iter().any(|name| path == Path::new(name))
}
