//! `dago sandbox cp`.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use dago::cli::options::Skipping;
use dago_archive::out::staged::Options;
use dago_client::Sender;
use dago_client::sandbox::copy::{Copier, Local};
use dago_common::text::{is_plain_name, say};
use dago_sys::signals;

use super::Machine;
use crate::progress::Progress;

#[derive(clap::Args)]
#[command(after_help = "\
One side is NAME:PATH, where a relative PATH starts at the sandbox's home. As with `docker cp`, a
copy goes into DEST if that is a folder, and otherwise becomes DEST; SRC/. stands for what SRC holds.
In place of the other side, - is a tar on standard input or output.")]
pub struct Arguments {
    #[arg(value_name = "SRC")]
    source: PathBuf,
    #[arg(value_name = "DEST")]
    destination: PathBuf,
    /// Also write a repository's hooks and configuration, which then run outside the jail
    #[arg(long)]
    allow_hooks: bool,
    /// Also write links that lead out of what is copied out
    #[arg(long)]
    allow_links: bool,
    #[command(flatten)]
    skipping: Skipping,
    /// Show no progress and no warnings
    #[arg(long, short)]
    quiet: bool,
    #[command(flatten)]
    machine: Machine,
}

/// The sandbox and the path in it. As in Docker, `./a:b` is a file here.
fn split(side: &Path) -> Option<(&str, &Path)> {
    let bytes = side.as_os_str().as_bytes();
    let colon = bytes.iter().position(|byte| *byte == b':')?;
    let name = str::from_utf8(&bytes[..colon]).ok().filter(|name| is_plain_name(name))?;
    Some((name, Path::new(OsStr::from_bytes(&bytes[colon + 1..]))))
}

fn local(side: &Path, stream: impl AsFd) -> Result<Local<'_, File>> {
    if side.as_os_str() != "-" {
        return Ok(Local::Path(side));
    }
    ensure!(
        !stream.as_fd().is_terminal(),
        "- stands for a tar, and that is a terminal; use a pipe or a file"
    );
    Ok(Local::Tar(stream.as_fd().try_clone_to_owned()?.into()))
}

pub fn main(arguments: Arguments, sender: Sender) -> Result<u8> {
    let Arguments { source, destination, allow_hooks, allow_links, skipping, quiet, machine } =
        arguments;
    let (sandboxes, mut progress) = (machine.sandboxes(sender)?, Progress::new(quiet));
    let (is_shown, show) = (progress.is_shown, &mut |done, total| progress.show(done, total));
    let mut copier = Copier {
        options: Options { allow_hooks, allow_links },
        skip: skipping.skip(),
        ..Copier::default()
    };
    if is_shown {
        copier.progress = Some(show);
    }
    let copied = match (split(&source), split(&destination)) {
        (None, Some((name, to))) => {
            let from = local(&source, io::stdin())?;
            sandboxes.with(name, |connection| copier.copy_in(connection, from, to))
        }
        (Some((name, from)), None) => {
            ensure!(
                copier.skip.patterns.is_empty() && !copier.skip.gitignore,
                "--exclude and --gitignore are for a copy in"
            );
            let to = local(&destination, io::stdout())?;
            // So that half a copy is cleared away.
            matches!(to, Local::Path(_)).then(signals::catch_interrupts);
            sandboxes.with(name, |connection| copier.copy_out(connection, from, to))
        }
        (None, None) => bail!("one side has to be in a sandbox, as in NAME:PATH"),
        (Some(_), Some(_)) => bail!(
            "both sides name a sandbox; write ./ before a file here that has a colon, or join two \
             copies with `cp A:PATH - | dago sandbox cp - B:FOLDER`"
        ),
    };
    let warnings = copier.warnings;
    progress.clear();
    warnings.into_iter().filter(|_| !quiet).for_each(say);
    copied.map(|()| 0)
}
