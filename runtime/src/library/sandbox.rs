//! The library's sandboxes.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use dago_client::Sender;
use dago_client::sandbox::copy::{Copier, Local};
use dago_client::sandbox::{Connection, Piece, Running, Sandboxes};
use dago_common::text::printable;
use dago_host::Home;
use dago_wire::sandbox::{Ask, Start, Stream};

use super::{Error, Jail, MAX_OUTPUT, Output, Report};

/// A sandbox that has yet to be made. It comes from [`Jail::sandbox`].
#[derive(Debug, Clone)]
pub struct NewSandbox {
    jail: Jail,
}

impl NewSandbox {
    pub(super) fn new(jail: Jail) -> Self {
        Self { jail }
    }

    /// What to call it; otherwise it gets a new name.
    pub fn name(&mut self, name: &str) -> &mut Self {
        self.jail.option("name", name);
        self
    }

    /// Ends it after this long with no command; otherwise after 30 minutes.
    pub fn idle(&mut self, time: Duration) -> &mut Self {
        self.jail.option("idle", time.as_secs_f64().to_string());
        self
    }

    /// Makes it on a DAGO host, by a name that `ssh` knows. The limits and grants are then requests.
    pub fn host(&mut self, host: &str) -> &mut Self {
        self.jail.option("host", host);
        self
    }

    /// As [`host`](Self::host), for a machine that has no DAGO and gives you a shell.
    pub fn bootstrap(&mut self, host: &str) -> &mut Self {
        self.jail.options.push("--bootstrap".into());
        self.host(host)
    }

    /// Makes it, with the program `dago`, which must lie beside `dago-run`.
    ///
    /// # Errors
    ///
    /// If DAGO refuses or fails, or the name is taken.
    pub fn create(&self) -> Result<Sandbox, Error> {
        self.try_create().map_err(Error::new)
    }

    fn try_create(&self) -> anyhow::Result<Sandbox> {
        let Jail { program, options, stdin, mistake } = &self.jail;
        mistake.iter().try_for_each(|mistake| bail!("{mistake}"))?;
        let value = |name: &str| {
            let mut words = options.iter().rev().map(|word| word.as_encoded_bytes());
            let value =
                words.find_map(|word| word.strip_prefix(format!("--{name}=").as_bytes()))?;
            Some(PathBuf::from(<OsString as std::os::unix::ffi::OsStringExt>::from_vec(
                value.into(),
            )))
        };
        ensure!(
            stdin.is_empty() && value("out").is_none(),
            "in a sandbox, input belongs to each command, and files leave by Sandbox::copy_out"
        );
        let mut sandbox = Sandbox::at(value("home"), program.clone(), String::new())?;
        let dago = sandbox.dago_run.with_file_name("dago");
        let mut create = Command::new(&dago);
        let options = options.iter().filter(|word| *word != "--allow-hooks");
        let ended = create.args(["sandbox", "create"]).args(options).stdin(Stdio::null()).output();
        let ended = ended.with_context(|| {
            format!("can't start {}, which DAGO's installation brings", dago.display())
        })?;
        let words = String::from_utf8_lossy(&ended.stderr);
        let last = words.lines().rfind(|line| line.starts_with("dago: ")).or(words.lines().next());
        ensure!(
            ended.status.success(),
            printable(last.unwrap_or_default().trim_start_matches("dago: "))
        );
        sandbox.name = String::from_utf8(ended.stdout)?.trim().into();
        sandbox.is_owned = true;
        sandbox.allow_hooks = self.jail.options.iter().any(|word| word == "--allow-hooks");
        Ok(sandbox)
    }
}

/// A jail that lasts: its files and background processes stay between commands.
///
/// ```no_run
#[doc = include_str!("../../examples/sandbox.rs")]
/// ```
///
/// Any number of threads may use one at once. Dropping one that you have made removes it, unless you
/// [`keep`](Self::keep) it.
#[derive(Debug)]
pub struct Sandbox {
    name: String,
    home: Home,
    dago_run: PathBuf,
    allow_hooks: bool,
    is_owned: bool,
}

impl Sandbox {
    /// One that is there already, by the name that `dago sandbox ls` shows. Dropping it leaves it be.
    ///
    /// # Errors
    ///
    /// If there is none of that name. If it has ended, the error says why and when.
    pub fn open(name: &str) -> Result<Self, Error> {
        Self::open_at(None, name)
    }

    /// As [`open`](Self::open), with the folder of [`Jail::dago_home`].
    ///
    /// # Errors
    ///
    /// As for `open`.
    pub fn open_in(dago_home: impl AsRef<Path>, name: &str) -> Result<Self, Error> {
        Self::open_at(Some(dago_home.as_ref().into()), name)
    }

    fn open_at(home: Option<PathBuf>, name: &str) -> Result<Self, Error> {
        let sandbox = Self::at(home, None, name.into()).map_err(Error::new)?;
        sandbox.with(|_| Ok(()))?;
        Ok(sandbox)
    }

    fn at(home: Option<PathBuf>, program: Option<PathBuf>, name: String) -> anyhow::Result<Self> {
        let home =
            Home::find(home.or_else(|| std::env::var_os("DAGO_HOME").map(Into::into)).as_deref())?;
        let on_path = || {
            let path = std::env::var_os("PATH")?;
            std::env::split_paths(&path)
                .map(|folder| folder.join("dago-run"))
                .find(|one| one.is_file())
        };
        let dago_run = program.or_else(on_path).unwrap_or("dago-run".into());
        Ok(Self { name, home, dago_run, allow_hooks: false, is_owned: false })
    }

    /// Its name, by which `dago sandbox` and [`open`](Self::open) find it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Lets it outlast this value and this process. It still ends when it is idle.
    pub fn keep(&mut self) -> &mut Self {
        self.is_owned = false;
        self
    }

    /// A command to run in it: a program and its arguments.
    pub fn exec(&self, command: impl IntoIterator<Item: Into<String>>) -> Exec<'_> {
        let start =
            Start { command: command.into_iter().map(Into::into).collect(), ..Start::default() };
        Exec { sandbox: self, start, stdin: Vec::new() }
    }

    /// Copies a file or a folder into it, as `dago sandbox cp` does. A relative `to` starts at its
    /// home. Returns a line for each kind of thing that was left out.
    ///
    /// # Errors
    ///
    /// If anything could not be read or written.
    pub fn copy_in(
        &self,
        from: impl AsRef<Path>,
        to: impl AsRef<Path>,
    ) -> Result<Vec<String>, Error> {
        let mut copier = Copier::default();
        self.with(|connection| {
            copier.copy_in(connection, Local::<io::Empty>::Path(from.as_ref()), to.as_ref())
        })?;
        Ok(copier.warnings)
    }

    /// As [`copy_in`](Self::copy_in), the other way. It leaves out links that lead out of the copy
    /// and, without [`Jail::allow_hooks`], changes to a repository's hooks and configuration.
    ///
    /// # Errors
    ///
    /// If anything could not be read or written.
    pub fn copy_out(
        &self,
        from: impl AsRef<Path>,
        to: impl AsRef<Path>,
    ) -> Result<Vec<String>, Error> {
        let mut copier = Copier::default();
        copier.options.allow_hooks = self.allow_hooks;
        self.with(|connection| {
            copier.copy_out(connection, from.as_ref(), Local::<io::Sink>::Path(to.as_ref()))
        })?;
        Ok(copier.warnings)
    }

    /// Stores its files as an image on its machine, for [`Jail::image`]. It keeps running.
    ///
    /// # Errors
    ///
    /// If there is no room, or a jail has an image of that name.
    pub fn snapshot(&self, image: &str) -> Result<(), Error> {
        self.sandboxes()
            .and_then(|all| all.snapshot(&self.name, image))
            .map(drop)
            .map_err(Error::new)
    }

    /// Ends it, with all its processes and files.
    ///
    /// # Errors
    ///
    /// If its host can't be reached, or somebody else has removed it.
    pub fn remove(mut self) -> Result<(), Error> {
        self.keep().end().map_err(Error::new)
    }

    fn end(&self) -> anyhow::Result<()> {
        self.sandboxes()?.remove(&self.name, false).map(drop)
    }

    fn sandboxes(&self) -> anyhow::Result<Sandboxes> {
        let sender = Sender::new(self.home.clone(), None)?;
        Ok(Sandboxes { sender, given: None, dago_run: self.dago_run.clone(), on_note: |_| () })
    }

    fn with<T>(&self, work: impl FnOnce(&mut Connection) -> anyhow::Result<T>) -> Result<T, Error> {
        self.sandboxes().and_then(|sandboxes| sandboxes.with(&self.name, work)).map_err(Error::new)
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        if self.is_owned {
            let _ = self.end();
        }
    }
}

/// A command that has yet to run in a [`Sandbox`].
#[derive(Debug, Clone)]
pub struct Exec<'a> {
    sandbox: &'a Sandbox,
    start: Start,
    stdin: Vec<u8>,
}

impl Exec<'_> {
    /// Where it starts. A relative path starts at the home.
    pub fn cwd(&mut self, folder: &str) -> &mut Self {
        self.start.cwd = Some(folder.into());
        self
    }

    /// Sets a variable for this command.
    pub fn env(&mut self, name: &str, value: &str) -> &mut Self {
        self.start.env.insert(name.into(), value.into());
        self
    }

    /// Kills it and its descendants after this long, with [`Reason::WallTime`](crate::Reason::WallTime).
    pub fn timeout(&mut self, time: Duration) -> &mut Self {
        self.start.timeout_ms = Some(time.as_millis().try_into().unwrap_or(u64::MAX));
        self
    }

    /// All of its standard input for [`output`](Self::output), which is otherwise empty.
    pub fn stdin(&mut self, bytes: impl Into<Vec<u8>>) -> &mut Self {
        self.stdin = bytes.into();
        self
    }

    /// Runs it until its own process ends, and returns what it wrote.
    ///
    /// # Errors
    ///
    /// If DAGO refuses or fails, the sandbox has ended, or the command writes more than 64 MiB to one
    /// stream. A command that fails or meets a limit gives an [`Output`], whose report says so.
    pub fn output(&self) -> Result<Output, Error> {
        let [mut stdout, mut stderr] = [(); 2].map(|()| Kept(Vec::new()));
        let report = self.stream(&self.stdin[..], &mut stdout, &mut stderr)?;
        Ok(Output { stdout: stdout.0, stderr: stderr.0, report })
    }

    /// As [`output`](Self::output), but the bytes pass as they come, with no limit. A read of `stdin`
    /// that has begun is waited for, even if the command has ended.
    ///
    /// # Errors
    ///
    /// As for `output`, or if one of the three streams fails. The command is then killed.
    pub fn stream(
        &self,
        mut stdin: impl Read + Send,
        mut stdout: impl Write,
        mut stderr: impl Write,
    ) -> Result<Report, Error> {
        self.sandbox.with(|connection| {
            ensure!(!self.start.command.is_empty(), "the command is empty; name a program");
            let running = connection.start(Start { input: true, ..self.start.clone() })?;
            let mut control = running.control();
            std::thread::scope(|scope| {
                let feeding = scope.spawn(move || match io::copy(&mut stdin, &mut control) {
                    Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                        control.send(&Ask::Kill);
                        Err(error).context("can't read the command's input")
                    }
                    _ => {
                        control.close(Stream::Stdin);
                        Ok(())
                    }
                });
                let report = pass_output(running, &mut stdout, &mut stderr);
                feeding.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(report)
            })
        })
    }
}

fn pass_output(
    mut running: Running,
    stdout: &mut dyn Write,
    stderr: &mut dyn Write,
) -> anyhow::Result<Report> {
    let mut notes = Vec::new();
    loop {
        match running.piece()? {
            Piece::Output(Stream::Stdout, bytes) => stdout.write_all(bytes)?,
            Piece::Output(_, bytes) => stderr.write_all(bytes)?,
            Piece::Note(text) if notes.len() < 200 => notes.push(text),
            Piece::Finished(report) => {
                return Ok(Report { warnings: notes, ..Report::of(&report)? });
            }
            Piece::Note(_) | Piece::Other => {}
        }
    }
}

/// Output in memory, up to its limit.
struct Kept(Vec<u8>);

impl Write for Kept {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if (self.0.len() + bytes.len()) as u64 > MAX_OUTPUT {
            return Err(io::Error::other("the command wrote more than 64 MiB; use Exec::stream"));
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
