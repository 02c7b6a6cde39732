//! Reads hostile input in a child that can do nothing else.
//!
//! The child is this program, started anew, so none of our memory is in it: no key, no setting and
//! no variable. It has two pipes and no other descriptor, and can only read, write, allocate and
//! exit. It runs as the account, and nothing that it says is trusted further than its input.

use std::fs::File;
use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Error, Result, bail, ensure};
use dago_wire::frames::{Frame, Kind, write_frame};
use dago_wire::stream;
use rustix::event::{PollFd, PollFlags};
use rustix::process::{DumpableBehavior, Pid, Resource, Rlimit, getrlimit, prlimit, setrlimit};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use crate::wait::{self, Timed};

/// Either program becomes a reader when this is its first argument. It is not for people.
pub const FLAG: &str = "--internal-reader";

/// Above what the longest list of names and the widest zstd window take together.
const MAX_MEMORY: u64 = 1 << 30;
/// With its header, a frame of this size fits in a pipe.
const PIECE: usize = 60 << 10;
/// How long a reader may stop in the middle of a frame.
const PATIENCE: Duration = Duration::from_secs(60);

/// One kind of reading, with its options. The program's `main` must pass it to [`serve`].
pub trait Job: Serialize + DeserializeOwned {
    const NAME: &str;
    type Answer: Serialize + DeserializeOwned;

    /// More CPU time than any honest input takes.
    fn cpu_time(&self) -> Duration;

    /// Runs in the child.
    fn read(&self, input: &mut dyn Read, output: &mut dyn Write) -> Result<Self::Answer>;
}

/// The reader that [`prepare`] has started.
static SPARE: Mutex<Option<Child>> = Mutex::new(None);

/// Dropping it ends the reader that was prepared, unless [`run`] has used it.
pub struct Prepared(());

impl Drop for Prepared {
    fn drop(&mut self) {
        take_spare().as_mut().map(end);
    }
}

/// Starts the child for the next [`run`] now, so that it gets ready while the caller does other work.
#[must_use]
pub fn prepare() -> Prepared {
    if let Ok(mut spare) = SPARE.lock() {
        *spare = spare.take().or_else(|| start().ok());
    }
    Prepared(())
}

fn take_spare() -> Option<Child> {
    SPARE.lock().ok()?.take()
}

fn start() -> Result<Child> {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("dago-run").arg(FLAG).env_clear();
    // Ctrl-C is for us, and we may still want to keep what the child is reading.
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).process_group(0);
    command.spawn().context("can't start the confined reader")
}

fn end(child: &mut Child) -> io::Result<ExitStatus> {
    let _ = child.kill();
    child.wait()
}

/// Has a child do `job` on `input`. `output` gets the pieces that it writes, and must bound them.
pub fn run<J: Job>(
    job: &J,
    input: impl Read,
    output: impl FnMut(&[u8]) -> Result<()>,
) -> Result<J::Answer> {
    let mut order = Vec::new();
    stream::send(&mut order, &(J::NAME, job))?;
    let mut child = take_spare().map_or_else(start, Ok)?;
    // At its soft limit on time it gets SIGXCPU, which tells that from a kill.
    let most = job.cpu_time().as_secs().min(getrlimit(Resource::Cpu).maximum.unwrap_or(u64::MAX));
    let time = Rlimit { current: Some(most.saturating_sub(1)), maximum: Some(most) };
    let answer = prlimit(Some(Pid::from_child(&child)), Resource::Cpu, time)
        .context("can't confine the reader")
        .and_then(|_| exchange(&mut child, order.as_slice().chain(input), output));
    let status = end(&mut child)?;
    match answer? {
        Some(json) => serde_json::from_slice::<Result<_, String>>(&json)?.map_err(Error::msg),
        // A failure of the machine's, which may pass.
        None if status.signal() == Some(libc::SIGKILL) => {
            Err(io::Error::from_raw_os_error(libc::ECANCELED)).context("its reader was killed")
        }
        None => bail!("reading it took too much memory or time, or crashed its reader ({status})"),
    }
}

/// Returns the child's last message, or `None` if it died.
fn exchange(
    child: &mut Child,
    mut input: impl Read,
    mut output: impl FnMut(&[u8]) -> Result<()>,
) -> Result<Option<Vec<u8>>> {
    let mut to = child.stdin.take().map(|pipe| File::from(OwnedFd::from(pipe)));
    let from = File::from(OwnedFd::from(child.stdout.take().context("no pipe")?));
    to.iter().try_for_each(|pipe| rustix::io::ioctl_fionbio(pipe, true))?;
    let (mut buffer, mut unsent) = (vec![0; PIECE], 0..0);
    loop {
        let mut interests = vec![PollFd::new(&from, PollFlags::IN)];
        interests.extend(to.iter().map(|pipe| PollFd::new(pipe, PollFlags::OUT)));
        wait::poll(&mut interests, PATIENCE)?;
        if !interests[0].revents().is_empty() {
            match Frame::read(Timed { file: &from, patience: PATIENCE, watch: &mut || Ok(()) }) {
                Ok(Frame { kind: Kind::Data, bytes }) => output(&bytes)?,
                Ok(Frame { kind: Kind::Message, bytes }) => return Ok(Some(bytes)),
                _ => return Ok(None),
            }
        } else if let Some(mut pipe) = to.as_ref() {
            if unsent.is_empty() {
                unsent = 0..input.read(&mut buffer).map_err(InputFailed::error)?;
            }
            match pipe.write(&buffer[unsent.clone()]) {
                Ok(count @ 1..) => unsent.start += count,
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                // The input has ended, or the child has heard enough.
                _ => to = None,
            }
        }
    }
}

/// The context of an error that says nothing against the input's bytes.
#[derive(Debug)]
pub struct InputFailed;

impl InputFailed {
    fn error(cause: io::Error) -> Error {
        Error::from(cause).context(Self)
    }
}

impl std::fmt::Display for InputFailed {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("can't read the archive")
    }
}

/// The child's side of [`run`], for a program that has these two jobs.
pub fn serve<A: Job, B: Job>() -> Result<()> {
    let confined = confine().context("can't confine the reader");
    let (name, options): (String, Box<RawValue>) = stream::receive(io::stdin().lock())?;
    match name == A::NAME {
        true => answer::<A>(confined, options.get()),
        false => answer::<B>(confined, options.get()),
    }
}

fn answer<J: Job>(confined: Result<()>, options: &str) -> Result<()> {
    let job: J = serde_json::from_str(options)?;
    let answer = confined.and_then(|()| {
        let mut output = BufWriter::with_capacity(PIECE, Pieces);
        let answer = job.read(&mut io::stdin().lock(), &mut output)?;
        output.flush().map(|()| answer).map_err(Error::from)
    });
    Ok(stream::send(RawOutput, &answer.map_err(|why| format!("{:.2000}", format!("{why:#}"))))?)
}

fn confine() -> Result<()> {
    for (resource, most) in [
        (Resource::As, MAX_MEMORY),
        (Resource::Core, 0),
        (Resource::Fsize, 0),
        (Resource::Nofile, 0),
        (Resource::Nproc, 0),
    ] {
        let most = most.min(getrlimit(resource).maximum.unwrap_or(u64::MAX));
        setrlimit(resource, Rlimit { current: Some(most), maximum: Some(most) })?;
    }
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    rustix::thread::set_no_new_privs(true)?;
    dago_sys::allow_only_memory_and_pipes()?;
    let is_denied = rustix::fs::stat("/").is_err_and(|errno| errno == rustix::io::Errno::PERM);
    ensure!(is_denied, "its seccomp filter does not hold");
    Ok(())
}

/// Standard output, without the standard library's buffer for lines.
struct RawOutput;

impl Write for RawOutput {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(rustix::io::write(rustix::stdio::stdout(), bytes)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Puts what it is given into frames.
struct Pieces;

impl Write for Pieces {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(PIECE)];
        write_frame(RawOutput, Kind::Data, piece).map(|()| piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
