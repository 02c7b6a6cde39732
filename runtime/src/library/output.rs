//! What a run gives back.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, bail};
use serde::Deserialize;

/// What a command wrote, and how it ended.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Output {
    /// Its standard output, byte for byte.
    pub stdout: Vec<u8>,
    /// Its standard error, byte for byte.
    pub stderr: Vec<u8>,
    /// The supervisor's account of it.
    pub report: Report,
}

/// How a command ended, and what it used.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Report {
    /// What ended it. A command can exit with any status, so only this tells of a limit.
    pub reason: Reason,
    /// Its own; 128+N for signal N; 124 for a time limit; 126 or 127 if it could not be started.
    pub exit_status: i32,
    /// The cause in words, where the status doesn't tell it.
    pub message: Option<String>,
    /// Of all its processes together.
    pub cpu_time: Duration,
    /// From its start to its end.
    pub wall_time: Duration,
    /// In bytes, of all its processes together.
    pub peak_memory: u64,
    /// The protections that this machine lacks, such as `cgroup` or `subuid`. To refuse such a
    /// run beforehand, give it a [home](crate::Jail::dago_home) with a `host.toml`, even an empty one.
    pub missing: Vec<String>,
    /// What was not copied out, a sentence for each kind of thing.
    pub warnings: Vec<String>,
}

impl Report {
    /// Whether it exited by itself, with status 0.
    pub fn success(&self) -> bool {
        self.reason == Reason::Exit && self.exit_status == 0
    }
}

/// What ended a command.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// It exited.
    Exit,
    /// A signal ended it.
    Signal,
    /// It met its limit on memory.
    Memory,
    /// It met its limit on CPU time.
    CpuTime,
    /// It met its limit on wall time.
    WallTime,
    /// It met its limit on output.
    Output,
    /// Something else ended it, such as a mechanism of `host.toml`. The message says what.
    Other,
    /// Its files on disk passed their limit, or the machine's disk was nearly full.
    Disk,
}

/// DAGO refused to run a command, or failed. Its text names the cause and the fix.
#[derive(Debug)]
pub struct Error(String);

impl Error {
    pub(super) fn new(error: anyhow::Error) -> Self {
        Self(format!("{error:#}"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(out)
    }
}

impl std::error::Error for Error {}

/// The JSON of `--report`, which a later `dago-run` may have written.
#[derive(Deserialize)]
struct Written {
    reason: String,
    exit_status: i32,
    message: Option<String>,
    cpu_seconds: f64,
    wall_seconds: f64,
    peak_memory_bytes: u64,
    missing: Vec<String>,
    #[serde(default)]
    warnings: Vec<String>,
}

impl Output {
    pub(super) fn new(ended: std::process::Output, report: &[u8]) -> anyhow::Result<Self> {
        let std::process::Output { status, stdout, stderr } = ended;
        let written: Written = serde_json::from_slice(report).ok().with_context(|| {
            let words = String::from_utf8_lossy(&stderr);
            let first = words.lines().next().unwrap_or_default();
            format!("dago-run gave no report ({status}): {}", dago_common::text::printable(first))
        })?;
        Ok(Self { stdout, stderr, report: Report::new(written)? })
    }
}

impl Report {
    pub(super) fn of(report: &dago_agent::Report) -> anyhow::Result<Self> {
        Self::new(serde_json::from_value(serde_json::to_value(report)?)?)
    }

    fn new(written: Written) -> anyhow::Result<Self> {
        let reason = match &*written.reason {
            "refused" => bail!(written.message.unwrap_or_default()),
            "exit" => Reason::Exit,
            "signal" => Reason::Signal,
            "memory" => Reason::Memory,
            "cpu_time" => Reason::CpuTime,
            "wall_time" => Reason::WallTime,
            "output" => Reason::Output,
            "disk" => Reason::Disk,
            _ => Reason::Other,
        };
        Ok(Self {
            reason,
            exit_status: written.exit_status,
            message: written.message,
            cpu_time: Duration::try_from_secs_f64(written.cpu_seconds)?,
            wall_time: Duration::try_from_secs_f64(written.wall_seconds)?,
            peak_memory: written.peak_memory_bytes,
            missing: written.missing,
            warnings: written.warnings,
        })
    }
}
