//! Unpacking the home, which is the working directory, and packing it again.

use std::collections::HashMap;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use dago_wire::control::{Notice, Selection};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use tar::{EntryType, Header};

use crate::mend::{self, Originals};
use crate::{node, program};

const BUFFER: usize = 64 << 10;

/// Differs whenever a file was written or replaced. Unpacked times are whole seconds, so even a
/// write within the same clock tick shows.
#[derive(PartialEq)]
struct Stamp([i64; 6]);

impl Stamp {
    fn of(file: &Metadata) -> Self {
        let (inode, size) = (file.ino() as i64, file.size() as i64);
        Self([inode, size, file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()])
    }
}

#[derive(Default)]
pub struct Home {
    unpacked: HashMap<PathBuf, Stamp>,
    /// Noted while their bytes pass, so that no file is opened again to find them.
    windows_scripts: Vec<PathBuf>,
    originals: Originals,
}

impl Home {
    /// The supervisor's scanner wrote `archive`: its paths are safe, and a folder precedes its files.
    pub fn unpack(archive: impl Read) -> Result<Self> {
        let mut archive = tar::Archive::new(BufReader::with_capacity(BUFFER, archive));
        let mut unpacked = HashMap::new();
        let (mut folders, mut windows_scripts) = (Vec::new(), Vec::new());
        for entry in archive.entries()? {
            let mut entry = entry?;
            let path = entry.path()?.into_owned();
            let head = program::head_of(&mut entry)?;
            if mend::is_windows_script(&path, &head) {
                windows_scripts.push(path.clone());
            }
            let stamp = create(&path, &head, &mut entry)
                .with_context(|| format!("can't unpack {}", path.display()))?;
            if let Some(stamp) = stamp {
                unpacked.insert(path, stamp);
            } else if entry.header().entry_type().is_dir() {
                folders.push((path, entry.header().mode()?));
            }
        }
        // Last, since a folder may be read-only.
        for (path, mode) in folders.into_iter().rev() {
            fs::set_permissions(path, Permissions::from_mode(mode))?;
        }
        Ok(Self { unpacked, windows_scripts, originals: Originals::default() })
    }

    /// Makes an agent's code fit to run.
    pub fn mend(&mut self) -> Result<()> {
        self.originals = Originals::mend(&self.windows_scripts)?;
        // Mending is not a change of the agent's.
        for path in &self.windows_scripts {
            self.unpacked.insert(path.clone(), Stamp::of(&fs::metadata(path)?));
        }
        Ok(())
    }

    /// Writes a tar. A sparse file may be larger than the storage: an agent that `is_over` can't
    /// mend that, so then the file is left behind.
    pub fn pack(&self, selection: Selection, pipe: File, is_over: bool) -> Result<Notice> {
        let storage = rustix::fs::statvfs(dago_wire::HOME)?;
        let root = fs::metadata(dago_wire::HOME)?;
        let mut packer = Packer {
            home: self,
            selection,
            device: root.dev(),
            tar: tar::Builder::new(BufWriter::with_capacity(BUFFER, pipe)),
            inodes: HashMap::new(),
            left_behind: Vec::new(),
            room: storage.f_blocks * storage.f_frsize,
            is_over,
            overflowed: false,
        };
        let result = Path::new(dago_wire::RESULT);
        with_access(Path::new(dago_wire::HOME), &root, 0o500, || match selection {
            Selection::Result if !result.symlink_metadata().is_ok_and(|found| found.is_file()) => {
                Ok(())
            }
            Selection::Result => packer.add(result),
            Selection::All | Selection::Changed => packer.add_contents(Path::new("")),
        })
        // Dropping the builder would write the end marker, and make half an archive look whole.
        .inspect_err(|_| drop(packer.tar.get_mut().write_all(&[0xff; 512])))?;
        packer.tar.into_inner()?.flush()?;
        let warning = packer.left_behind.first().map(|first| {
            let more = match packer.left_behind.len() - 1 {
                0 => String::new(),
                count => format!(" and {count} more"),
            };
            format!(
                "left behind {:.200}{more}: special files, links out of the home and sparse files \
                 beyond the storage limit don't travel",
                first.to_string_lossy()
            )
        });
        Ok(Notice::Done { warning, overflowed: packer.overflowed })
    }
}

/// Opens a regular file of the home. It follows no link, and waits for no FIFO or lease.
pub fn open_regular(path: impl AsRef<Path>, flags: OFlags) -> io::Result<File> {
    let irregular = || io::Error::other("it is a link, or not a regular file; remove it");
    let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = match rustix::fs::open(path.as_ref(), flags, Mode::from_raw_mode(0o666)) {
        Err(Errno::LOOP | Errno::NXIO) => return Err(irregular()),
        opened => File::from(opened?),
    };
    // A folder on the way may have just been replaced by a link.
    let (found, home) = (file.metadata()?, fs::metadata(dago_wire::HOME)?);
    if found.is_file() && found.dev() == home.dev() { Ok(file) } else { Err(irregular()) }
}

/// `head` is what has been read of `entry`.
fn create(path: &Path, head: &[u8], entry: &mut tar::Entry<impl Read>) -> Result<Option<Stamp>> {
    let target = entry.link_name()?.unwrap_or_default().into_owned();
    match entry.header().entry_type() {
        EntryType::Directory => fs::create_dir_all(path)?,
        EntryType::Symlink => std::os::unix::fs::symlink(target, path)?,
        EntryType::Link => fs::hard_link(target, path)?,
        _ => {
            let mut file = BufWriter::with_capacity(BUFFER, File::create_new(path)?);
            file.write_all(head)?;
            io::copy(entry, &mut file)?;
            let file = file.into_inner()?;
            file.set_permissions(Permissions::from_mode(entry.header().mode()?))?;
            file.set_modified(UNIX_EPOCH + Duration::from_secs(entry.header().mtime()?))?;
            return Ok(Some(Stamp::of(&file.metadata()?)));
        }
    }
    Ok(None)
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
    device: u64,
    tar: tar::Builder<BufWriter<File>>,
    /// The first name of each file that has several.
    inodes: HashMap<u64, PathBuf>,
    left_behind: Vec<PathBuf>,
    room: u64,
    is_over: bool,
    overflowed: bool,
}

impl Packer<'_> {
    fn add_contents(&mut self, folder: &Path) -> Result<()> {
        let entries = fs::read_dir(Path::new(".").join(folder))?;
        let mut names = entries.map(|entry| Ok(entry?.file_name())).collect::<Result<Vec<_>>>()?;
        names.sort();
        names.iter().try_for_each(|name| self.add(&folder.join(name)))
    }

    fn add(&mut self, path: &Path) -> Result<()> {
        let file = fs::symlink_metadata(path)?;
        let whole = self.selection == Selection::All;
        if file.dev() != self.device {
            return Ok(()); // A share.
        }
        let mut header = Header::new_gnu();
        header.set_mode(self.home.originals.mode(&file) & 0o777);
        header.set_mtime(file.mtime().max(0) as u64);
        header.set_size(0);
        if file.is_dir() {
            if whole {
                header.set_entry_type(EntryType::Directory);
                self.tar.append_data(&mut header, path, io::empty())?;
            }
            return with_access(path, &file, 0o500, || self.add_contents(path));
        }
        if file.is_file() {
            return self.add_file(path, &file, header);
        }
        match fs::read_link(path) {
            _ if !whole || node::is_link(path) => {}
            Ok(target) if dago_wire::link_stays_inside(path, &target) => {
                header.set_entry_type(EntryType::Symlink);
                self.tar.append_link(&mut header, path, target)?;
            }
            _ => self.left_behind.push(path.to_owned()),
        }
        Ok(())
    }

    fn add_file(&mut self, path: &Path, file: &Metadata, mut header: Header) -> Result<()> {
        if self.selection == Selection::Changed
            && self.home.unpacked.get(path) == Some(&Stamp::of(file))
        {
            return Ok(());
        }
        // The agent's own files always carry their bytes, so that a reader of the stream finds them.
        let is_agents_own = path.as_os_str().as_encoded_bytes().starts_with(b"agent.");
        if self.selection == Selection::All && file.nlink() > 1 && !is_agents_own {
            let first = self.inodes.entry(file.ino()).or_insert_with(|| path.to_owned());
            if first != path {
                header.set_entry_type(EntryType::Link);
                return Ok(self.tar.append_link(&mut header, path, first)?);
            }
        }
        if let Some(text) = self.home.originals.text(path, file) {
            header.set_size(text.len() as u64);
            return Ok(self.tar.append_data(&mut header, path, text)?);
        }
        if file.len() > self.room {
            ensure!(
                self.is_over,
                "{:.200} is larger than the storage limit leaves room for",
                path.to_string_lossy()
            );
            self.inodes.remove(&file.ino());
            self.left_behind.push(path.to_owned());
            self.overflowed = true;
            return Ok(());
        }
        self.room -= file.len();
        header.set_size(file.len());
        with_access(path, file, 0o400, || {
            Ok(self.tar.append_data(
                &mut header,
                path,
                open_regular(path, OFlags::RDONLY)?.take(file.len()),
            )?)
        })
    }
}
