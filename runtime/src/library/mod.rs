//! The public interface. It has types of its own, so that those inside stay free to change.
#![deny(missing_docs)]

mod output;
mod sandbox;

use std::ffi::{OsStr, OsString};
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use dago_common::disk::in_memory;
use dago_common::grants::Share;

pub use self::output::{Error, Output, Reason, Report};
pub use self::sandbox::{Exec, NewSandbox, Sandbox};

/// All output is kept in the caller's memory, so it has a limit where `dago-run` has none.
const MAX_OUTPUT: u64 = 64 << 20;

/// The limits and grants of a jail. Each [`run`](Self::run) builds a new one from them.
///
/// With nothing set, a command sees the machine's `/usr` and an empty home, has no network, and gets
/// the default limits of `dago-run`. As there, the account's `host.toml` applies if it has one.
///
/// The supervisor of a jail forks, takes signals and may move to another cgroup. None of that is
/// safe in someone else's process, so each run starts the program `dago-run`, which must be
/// installed. The caller may have any number of threads, and run jails from all of them at once.
#[derive(Debug, Clone, Default)]
pub struct Jail {
    program: Option<PathBuf>,
    options: Vec<OsString>,
    stdin: Vec<u8>,
    /// The first value that `dago-run` would take for something else.
    mistake: Option<String>,
}

impl Jail {
    /// A jail with the default limits and no grants.
    pub fn new() -> Self {
        Self::default()
    }

    /// Bytes for all its processes and files together.
    pub fn memory(&mut self, bytes: u64) -> &mut Self {
        self.option("memory", bytes.to_string())
    }

    /// Its share of the CPUs: 1.0 is one core.
    pub fn cpu(&mut self, cores: f64) -> &mut Self {
        self.option("cpu", cores.to_string())
    }

    /// CPU time, summed over all its processes.
    pub fn cpu_time(&mut self, time: Duration) -> &mut Self {
        self.option("cpu-time", time.as_secs_f64().to_string())
    }

    /// Time from its start to its end.
    pub fn wall_time(&mut self, time: Duration) -> &mut Self {
        self.option("wall-time", time.as_secs_f64().to_string())
    }

    /// Processes and threads at once.
    pub fn pids(&mut self, count: u32) -> &mut Self {
        self.option("pids", count.to_string())
    }

    /// Bytes of stack for each process; otherwise 8 MiB, which a program may raise.
    pub fn stack(&mut self, bytes: u64) -> &mut Self {
        self.option("stack", bytes.to_string())
    }

    /// Bytes in the home, `/tmp` and `/dev/shm` together.
    pub fn storage(&mut self, bytes: u64) -> &mut Self {
        self.option("storage", bytes.to_string())
    }

    /// Puts the home and the temporary folders on disk, where they may take this many bytes.
    pub fn disk(&mut self, bytes: u64) -> &mut Self {
        self.option("disk", bytes.to_string())
    }

    /// Makes the command UID 0 inside, with an [`image`](Self::image) that it can write to.
    pub fn root(&mut self) -> &mut Self {
        self.options.push("--root".into());
        self
    }

    /// Shows the machine itself, read-only, as `--observe` does.
    pub fn observe(&mut self) -> &mut Self {
        self.options.push("--observe".into());
        self
    }

    /// Where a command starts. A relative path starts at the home.
    pub fn workdir(&mut self, folder: &str) -> &mut Self {
        self.option("workdir", folder)
    }

    /// Bytes of standard output and standard error together; 64 MiB unless it is set here.
    pub fn max_output(&mut self, bytes: u64) -> &mut Self {
        self.option("max-output", bytes.to_string())
    }

    /// Sets a variable. It shows in the machine's process list, so pass a secret by
    /// [`stdin`](Self::stdin) or [`copy_in`](Self::copy_in).
    pub fn env(&mut self, name: &str, value: &str) -> &mut Self {
        self.require(!name.contains('='), || format!("the variable's name {name:?} has a ="));
        self.option("env", format!("{name}={value}"))
    }

    /// Shows a folder or a file of the machine at `place`, read-only. The command has a UID of its
    /// own, so others must be allowed to read it.
    pub fn share(&mut self, source: impl AsRef<Path>, place: impl AsRef<Path>) -> &mut Self {
        let place = Some(place.as_ref().to_owned());
        let share = Share { source: source.as_ref().to_owned(), place, optional: false };
        let read = share.to_string().parse::<Share>();
        self.require(read.as_ref().is_ok_and(|read| *read == share), || match read {
            Err(why) => format!("can't share {share}: {why}"),
            Ok(_) => format!(
                "can't share {share}: rename it, to UTF-8 with no : and no ? or space at an end"
            ),
        });
        self.option("share", share.to_string())
    }

    /// Allows TCP to that port of a host name or an IPv4 address. `localhost` is the machine's own
    /// loopback.
    pub fn allow_port(&mut self, host: &str, port: u16) -> &mut Self {
        self.require(!host.contains(','), || format!("{host:?} is not a host name"));
        self.option("allow-port", format!("{host}:{port}"))
    }

    /// Lets the names that a pattern such as `*.example.org` allows lead to these addresses too, as in
    /// `10.1.0.0/16`. Otherwise they lead only to public ones.
    pub fn allow_network(&mut self, range: &str) -> &mut Self {
        self.option("allow-network", range)
    }

    /// Puts a stand-in in the variable `name`. In the headers of HTTPS requests to `host`, that becomes
    /// the value that the variable has in this process.
    pub fn secret(&mut self, name: &str, host: &str) -> &mut Self {
        self.option("secret", format!("{name}={host}"))
    }

    /// Another root file system than the machine's programs, by its name in `dago image list`.
    pub fn image(&mut self, name: &str) -> &mut Self {
        self.option("image", name)
    }

    /// Copies a file or a folder into the home, which is the working directory.
    pub fn copy_in(&mut self, path: impl AsRef<Path>) -> &mut Self {
        self.option("in", path.as_ref())
    }

    /// Puts the regular files that the run made or changed in this folder.
    /// [`Report::warnings`] names what that leaves out.
    pub fn copy_out(&mut self, folder: impl AsRef<Path>) -> &mut Self {
        // So that `-` is a name like any other.
        self.option("out", Path::new(".").join(folder))
    }

    /// As [`copy_out`](Self::copy_out), but the folder gets the whole home, with its links and empty
    /// folders, and loses what was copied in and the run removed.
    pub fn mirror_out(&mut self, folder: impl AsRef<Path>) -> &mut Self {
        self.options.push("--mirror".into());
        self.copy_out(folder)
    }

    /// Lets what is copied out change a repository's hooks and configuration, which its tools then
    /// run outside the jail.
    pub fn allow_hooks(&mut self) -> &mut Self {
        self.options.push("--allow-hooks".into());
        self
    }

    /// All of its standard input, which is otherwise empty.
    pub fn stdin(&mut self, bytes: impl Into<Vec<u8>>) -> &mut Self {
        self.stdin = bytes.into();
        self
    }

    /// The folder with `host.toml` and the images, in place of `DAGO_HOME` or the XDG folders.
    pub fn dago_home(&mut self, folder: impl AsRef<Path>) -> &mut Self {
        self.option("home", folder.as_ref())
    }

    /// Where `dago-run` is, if it is not on the `PATH`.
    pub fn dago_run(&mut self, program: impl AsRef<Path>) -> &mut Self {
        self.program = Some(program.as_ref().to_owned());
        self
    }

    /// Runs a program with its arguments, and waits until it and all that it started have ended.
    /// The jail also ends if the caller's process does.
    ///
    /// # Errors
    ///
    /// Only if DAGO refuses or fails. A command that fails, is not found or meets a limit gives an
    /// [`Output`], whose report says so.
    pub fn run(&self, command: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<Output, Error> {
        let command: Vec<OsString> = command.into_iter().map(|word| word.as_ref().into()).collect();
        self.try_run(&command).map_err(Error::new)
    }

    /// Goes on to a [`Sandbox`] that has these limits and grants, and what is to be copied in.
    pub fn sandbox(&self) -> NewSandbox {
        NewSandbox::new(self.clone())
    }

    fn try_run(&self, command: &[OsString]) -> anyhow::Result<Output> {
        if let Some(mistake) = &self.mistake {
            bail!("{mistake}");
        }
        ensure!(!command.is_empty(), "the command is empty; name a program");
        let report = tempfile::NamedTempFile::new().context("can't make a temporary file")?;
        let mut stdin = in_memory()?;
        stdin.write_all(&self.stdin)?;
        stdin.rewind()?;
        let program = self.program.as_deref().unwrap_or("dago-run".as_ref());
        let mut supervisor = Command::new(program);
        supervisor.args(["--quiet", &format!("--max-output={MAX_OUTPUT}")]).args(&self.options);
        supervisor.arg("--report").arg(report.path());
        dago_sys::end_with_us(supervisor.arg("--").args(command).stdin(stdin));
        let ended = supervisor.output().with_context(|| {
            format!("can't start {}, which DAGO's installation brings", program.display())
        })?;
        Output::new(ended, &std::fs::read(&report)?)
    }

    /// In one word with its value, which so can't pass for an option.
    fn option(&mut self, name: &str, value: impl AsRef<OsStr>) -> &mut Self {
        let mut word = OsString::from(format!("--{name}="));
        word.push(value);
        self.options.push(word);
        self
    }

    fn require(&mut self, holds: bool, mistake: impl FnOnce() -> String) {
        if !holds {
            self.mistake.get_or_insert_with(mistake);
        }
    }
}
