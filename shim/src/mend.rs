//! Makes code run that lacks its run bit or was saved on Windows.
//!
//! It is mended where it lies, so that a script finds its neighbours. What travels on is the
//! original, unless the agent has changed the file.

use std::collections::HashMap;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use dago_wire::{CODE, unix_text};
use rustix::fs::OFlags;

use crate::home::open_regular;
use crate::program;

const BOM: &[u8] = "\u{feff}".as_bytes();
const RUNNABLE: u32 = 0o500;

/// How the mended files came, by inode.
#[derive(Default)]
pub struct Originals {
    modes: HashMap<u64, u32>,
    /// As it came, and as it was mended.
    texts: HashMap<u64, (Vec<u8>, Vec<u8>)>,
}

impl Originals {
    /// Mends `agent.code`, and the `scripts` that [`is_windows_script`] has picked.
    pub fn mend(&mut self, scripts: &[PathBuf]) -> Result<()> {
        let code = Path::new(CODE);
        self.make_runnable(code).context("can't read agent.code")?;
        if saved_on_windows(&program::head(code)?) {
            self.convert(code).context("can't mend the line ends of agent.code")?;
        }
        for path in scripts {
            (self.make_runnable(path).and_then(|()| self.convert(path)))
                .with_context(|| format!("can't mend the line ends of {}", path.display()))?;
        }
        Ok(())
    }

    fn make_runnable(&mut self, path: &Path) -> io::Result<()> {
        let file = fs::metadata(path)?;
        if file.mode() & RUNNABLE != RUNNABLE {
            self.modes.insert(file.ino(), file.mode());
            fs::set_permissions(path, Permissions::from_mode(file.mode() | RUNNABLE))?;
        }
        Ok(())
    }

    fn convert(&mut self, path: &Path) -> io::Result<()> {
        self.replace(path, unix_text(&fs::read(path)?))
    }

    /// Gives the file at `path` other bytes, for this visit. A second name of it changes nothing.
    pub fn replace(&mut self, path: &Path, mended: Vec<u8>) -> io::Result<()> {
        let (found, text) = (fs::metadata(path)?, fs::read(path)?);
        if self.texts.contains_key(&found.ino()) {
            return Ok(());
        }
        fs::set_permissions(path, Permissions::from_mode(0o600))?;
        let mut file = File::create(path)?;
        file.write_all(&mended)?;
        file.set_modified(found.modified()?)?;
        self.texts.insert(found.ino(), (text, mended));
        file.set_permissions(found.permissions())
    }

    /// The mode that `file` travels with.
    pub fn mode(&self, file: &Metadata) -> u32 {
        let original = self.modes.get(&file.ino()).filter(|&mode| mode | RUNNABLE == file.mode());
        original.copied().unwrap_or(file.mode())
    }

    /// The bytes that travel in place of those at `path`, if any.
    pub fn text(&self, path: &Path, file: &Metadata) -> Option<&[u8]> {
        let (text, mended) = self.texts.get(&file.ino())?;
        let mut now = Vec::new();
        let most = mended.len() as u64 + 1;
        open_regular(path, OFlags::RDONLY).ok()?.take(most).read_to_end(&mut now).ok()?;
        (now == *mended).then_some(text)
    }
}

/// Judged by the first line, and under `#!` by the next that is not empty, so that binary data at
/// the end of a script stays whole.
fn saved_on_windows(head: &[u8]) -> bool {
    let first = program::first_line(head);
    let next = head.split(|&byte| byte == b'\n').skip(1).find(|line| !line.is_empty());
    // Some binary formats open with `#!` too.
    let next = next.filter(|line| head.starts_with(b"#!") && str::from_utf8(line).is_ok());
    let shows =
        |line: &[u8]| !line.contains(&0) && (line.ends_with(b"\r") || line.starts_with(BOM));
    shows(first) || next.is_some_and(shows)
}

/// `head` is how the file at `path` starts.
pub fn is_windows_script(path: &Path, head: &[u8]) -> bool {
    let is_script = head.strip_prefix(BOM).unwrap_or(head).starts_with(b"#!")
        || path.extension().is_some_and(|extension| extension == "sh" || extension == "bash");
    is_script && saved_on_windows(head)
}
