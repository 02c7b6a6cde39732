//! A process that works on a leased UID's files. It is this program started anew, so it holds no key.
//! It enters a user namespace that maps only that UID, where it may read and delete all of its files.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::Child;

use anyhow::{Context, Result, anyhow, bail};
use dago_wire::control::Channel;
use dago_wire::tree::{self, Extractor, Place, Problem, Record};
use nix::sched::CloneFlags;
use rustix::process::{Gid, Pid, Uid};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use super::{disk, walks};
use crate::ids::Ids;

/// Its only argument.
pub const FLAG: &str = "--internal-scratch";
/// What [`Task::Copy`] calls the copy.
pub(super) const COPY: &str = "layer";

/// Each comes with the folder to work in.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Task {
    /// Copies a layer there, as the files of the UID and GID that the namespace calls `id`.
    Copy { from: PathBuf, id: u32 },
    /// Deletes all that it holds.
    Empty,
    /// Writes one of its folders to the pipe that comes too.
    Send { part: String },
    /// Counts it whenever it is asked, and empties it once its supervisor has gone.
    Watch,
}

pub(super) struct Helper {
    child: Child,
    pub channel: Channel,
}

impl Helper {
    fn spawn() -> Result<Self> {
        let (child, channel) = crate::anew::start(FLAG).context("can't start a helper")?;
        Ok(Self { child, channel })
    }

    /// In a jail's user namespace.
    pub fn start(namespace: &OwnedFd, task: &Task, files: &[BorrowedFd]) -> Result<Self> {
        let helper = Self::spawn()?;
        helper.channel.send(&(), &[namespace.as_fd()])?;
        helper.channel.send(task, files).map(|()| helper)
    }

    /// In a new namespace, for a UID and a GID that no jail has now.
    pub fn start_as(
        ids: &Ids,
        owner: (u32, u32),
        task: &Task,
        files: &[BorrowedFd],
    ) -> Result<Self> {
        let helper = Self::spawn()?;
        helper.channel.send(&(), &[])?;
        helper.answer::<()>()?;
        ids.start_mapping(Pid::from_child(&helper.child), Some(0), owner)?.wait()?;
        helper.channel.send(task, files).map(|()| helper)
    }

    pub fn answer<T: serde::de::DeserializeOwned>(&self) -> Result<T> {
        let (answer, _): (Result<T, String>, _) =
            self.channel.receive()?.context("a helper has died")?;
        answer.map_err(|why| anyhow!(why))
    }

    pub fn finish(self) -> Result<()> {
        self.answer()
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.channel, rustix::net::Shutdown::Both);
        let _ = self.child.wait();
    }
}

pub fn main() -> Result<()> {
    let channel = Channel::from(io::stdin().as_fd().try_clone_to_owned()?);
    channel.send(&serve(&channel).map_err(|why| format!("{why:#}")), &[])
}

fn serve(channel: &Channel) -> Result<()> {
    crate::lift_own_limits()?;
    let ((), namespace) = channel.receive()?.context("nothing was asked")?;
    match namespace.first() {
        Some(namespace) => nix::sched::setns(namespace, CloneFlags::CLONE_NEWUSER)?,
        None => {
            nix::sched::unshare(CloneFlags::CLONE_NEWUSER)?;
            channel.send(&Ok::<(), String>(()), &[])?;
        }
    }
    let (task, files) = channel.receive()?.context("nothing was asked")?;
    let [folder, rest @ ..] = &files[..] else { bail!("no folder came") };
    rustix::process::fchdir(folder)?;
    match (task, rest) {
        (Task::Copy { from, id }, _) => {
            walks::empty(folder)?;
            copy(&from, id).inspect_err(|_| drop(walks::empty(folder)))
        }
        (Task::Empty, _) => walks::empty(folder),
        (Task::Send { part }, [pipe]) => {
            let mut output = BufWriter::with_capacity(1 << 17, File::from(pipe.try_clone()?));
            Ok(tree::send_layer(part.as_ref(), &mut output).and_then(|()| output.flush())?)
        }
        (Task::Send { .. }, _) => bail!("no pipe came"),
        (Task::Watch, _) => disk::watch(channel, folder),
    }
}

/// One thread reads as the account. The other becomes the leased UID, for which there is no way back.
fn copy(from: &Path, id: u32) -> Result<()> {
    let (reader, writer) = io::pipe()?;
    let _ = rustix::pipe::fcntl_setpipe_size(&writer, 1 << 20);
    let write = move || {
        let (uid, gid) = (Uid::from_raw(id), Gid::from_raw(id));
        rustix::thread::set_thread_res_gid(gid, gid, gid)?;
        rustix::thread::set_thread_res_uid(uid, uid, uid)?;
        let mut extractor = Extractor::new(Place { folder: ".".into(), name: Some(COPY.into()) })?;
        extractor.is_layer = true;
        let mut input = BufReader::with_capacity(1 << 18, reader);
        let problem = loop {
            match Record::read(&mut input)? {
                Record::Entry(entry) => match extractor.add(&entry, &mut input)? {
                    None => {}
                    problem => break problem,
                },
                Record::Problem(problem) if problem.error.is_some() => break Some(problem),
                Record::Problem(_) | Record::Total(_) => {}
                Record::End => break extractor.finish().pop(),
            }
        };
        problem.map_or(Ok(()), |Problem { path, error }| {
            bail!(
                "/{}: {}",
                path.display(),
                error.map_or(io::ErrorKind::Other.into(), io::Error::from)
            )
        })
    };
    std::thread::scope(|scope| {
        let writing = scope.spawn(write);
        // If this fails, the other has the cause.
        let _ = tree::send_layer(from, &mut BufWriter::with_capacity(1 << 17, writer));
        writing.join().expect("it does not panic")
    })?;
    // The shim knows an image's files by their being older than the jail, on a clock that ticks.
    let done = clock_gettime(ClockId::Realtime);
    while clock_gettime(ClockId::RealtimeCoarse) <= done {
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    Ok(())
}
