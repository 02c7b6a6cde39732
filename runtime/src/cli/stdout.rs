//! Standard output, and `-` in place of a file to write.

use std::fs::File;
use std::io::{self, IsTerminal, Seek, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Result, ensure};
use dago_common::wait;
use rustix::event::PollFlags;

/// What was standard output, once it has been reserved.
static RESERVED: OnceLock<File> = OnceLock::new();

pub fn is_meant(path: &Path) -> bool {
    path.as_os_str() == "-"
}

/// Whether `path` is `-`, or another name of standard output such as /dev/stdout.
pub fn is_reached_by(path: &Path) -> bool {
    let both = rustix::fs::stat(path).ok().zip(rustix::fs::fstat(io::stdout()).ok());
    is_meant(path)
        || both.is_some_and(|(one, own)| (one.st_dev, one.st_ino) == (own.st_dev, own.st_ino))
}

/// Whether standard output is a pipe that nobody reads any more.
pub fn has_lost_its_reader() -> io::Result<bool> {
    wait::ready(io::stdout(), PollFlags::empty(), Duration::ZERO)
}

/// Keeps standard output for an archive. As with tar, all else then goes to standard error.
pub fn reserve() -> Result<()> {
    ensure!(
        !io::stdout().is_terminal(),
        "an archive is not for a terminal; name a file, or redirect standard output"
    );
    if RESERVED.set(io::stdout().as_fd().try_clone_to_owned()?.into()).is_ok() {
        rustix::stdio::dup2_stdout(io::stderr())?;
    }
    Ok(())
}

pub fn write_archive(mut archive: &File) -> Result<()> {
    archive.rewind()?;
    match RESERVED.get() {
        Some(mut output) => io::copy(&mut archive, &mut output)?,
        None => io::copy(&mut archive, &mut io::stdout())?,
    };
    Ok(io::stdout().flush()?)
}
