//! What the controller knows of a job.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use dago_common::wait::{self, until_interrupted};
use rustix::event::PollFlags;

/// How long `squeue` may take, where nothing else waits for it.
pub(super) const PATIENCE: Duration = Duration::from_secs(30);
/// See [`Output`].
const SILENCE: Duration = Duration::from_secs(45);

/// What `squeue` prints of the job in `format`.
pub(super) fn ask(id: &str, format: &str, patience: Duration) -> Option<String> {
    let mut squeue = Command::new("squeue");
    squeue.args(["--noheader", "--states=all", "--format", format, "--jobs", id]);
    // Those are filters of the user's.
    for (name, _) in
        std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"SQUEUE_"))
    {
        squeue.env_remove(name);
    }
    squeue.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut squeue = squeue.spawn().ok()?;
    if !wait::ready(squeue.stdout.as_ref()?, PollFlags::IN, patience).unwrap_or(false) {
        let _ = squeue.kill();
    }
    let said = squeue.wait_with_output().ok()?.stdout;
    Some(String::from_utf8_lossy(&said).trim().to_owned()).filter(|said| !said.is_empty())
}

/// The output of a job that says something every few seconds. Slurm misses it if only the job's own
/// daemon dies, so reading fails after two silences in a row, unless the job is suspended.
pub struct Output {
    pub(super) file: File,
    pub(super) id: String,
}

impl Read for Output {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (mut since, mut silences) = (Instant::now(), 0);
        while silences < 2 {
            until_interrupted()?;
            if wait::ready(&self.file, PollFlags::IN, Duration::from_secs(1))? {
                return self.file.read(buffer);
            }
            if since.elapsed() >= SILENCE {
                let state = ask(&self.id, "%T", PATIENCE).unwrap_or_default();
                silences =
                    if matches!(&*state, "SUSPENDED" | "STOPPED") { 0 } else { silences + 1 };
                since = Instant::now();
            }
        }
        Err(ErrorKind::TimedOut.into())
    }
}
