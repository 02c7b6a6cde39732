//! The options that `dago-run` and `dago send` share: what goes in, and what is to come out.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Read, Seek};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use dago_agent::{Envelope, Id, NeverStarted, Reason, Report};
use dago_archive::out;
use dago_archive::returned::{Returned, Run};
use dago_archive::skip::Skip;
use dago_archive::source::Source;
use dago_client::{Job, MAX_ARCHIVE, temporary_file};
use dago_common::text::say;
use dago_common::wait::Timed;
use dago_host::Host;

use super::flags::{Flags, SlurmFlags};
use super::printer::Printer;
use super::{machine_questions, stdout};

#[derive(clap::Args)]
pub struct Work {
    /// A tar file (plain, gzip or zstd), a folder or a script; - reads a tar from standard input
    #[arg(conflicts_with = "command")]
    pub agent: Option<PathBuf>,

    /// A command to run in place of an agent
    #[arg(last = true)]
    pub command: Vec<String>,

    /// Copy a file or a folder into the home
    #[arg(long = "in", value_name = "PATH")]
    pub inputs: Vec<PathBuf>,

    #[command(flatten)]
    pub skipping: Skipping,

    /// Run this program in place of the image's own, with COMMAND as its arguments
    #[arg(long, value_name = "PROGRAM", conflicts_with = "agent")]
    entrypoint: Option<String>,

    /// Set a variable of agent.data
    #[arg(long, value_name = "NAME=VALUE", value_parser = assignment, conflicts_with = "command")]
    pub set: Vec<(String, String)>,

    #[command(flatten)]
    pub results: Results,

    /// Leave out DAGO's own words, but for errors
    #[arg(long, short)]
    pub quiet: bool,

    #[command(flatten)]
    pub flags: Flags,

    #[command(flatten)]
    pub slurm: SlurmFlags,
}

pub fn assignment(text: &str) -> Result<(String, String)> {
    let (name, value) = text.split_once('=').context("write NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

impl Work {
    /// Works out the command from the options that stand for one. Call it first.
    pub fn complete(&mut self) {
        let is_cleared = self.entrypoint.take_if(|program| program.is_empty()).is_some();
        self.command.splice(..0, self.entrypoint.take());
        if self.is_empty() && !is_cleared && self.flags.requests().image.is_some() {
            self.command = Envelope::IMAGES_OWN_COMMAND.map(String::from).into();
        }
    }

    pub fn is_empty(&self) -> bool {
        self.agent.is_none() && self.command.is_empty()
    }

    pub fn source(&self) -> Source<'_> {
        Source {
            agent: self.agent.as_deref(),
            inputs: &self.inputs,
            skip: self.skipping.skip(),
            set: &self.set,
            stdin: None,
        }
    }

    /// Says so, if the command `has_run` and asked about a machine that it could not see.
    pub fn note_if_jail_was_asked(&self, has_run: bool) {
        let requests = self.flags.requests();
        let shared = Vec::from_iter(
            requests.shares.iter().map(|share| share.place.as_deref().unwrap_or(&share.source)),
        );
        let note = machine_questions::note(&self.command, requests.observe, &shared);
        note.into_iter()
            .filter(|_| has_run && !self.quiet && requests.image.is_none())
            .for_each(say);
    }

    /// For another machine. Only the caller's own login `gets_secrets`.
    pub fn job(&self, gets_secrets: bool) -> Job {
        Job {
            name: self.envelope("").name,
            command: self.command.clone(),
            requests: self.flags.requests(),
            quiet: self.quiet,
            warns: !self.quiet,
            wants_files: self.results.wants_files(),
            secret_values: if gets_secrets {
                self.flags.secret_values()
            } else {
                Default::default()
            },
            tier: None,
            slurm: self.slurm.job(),
        }
    }

    /// What a command that runs elsewhere takes along as its input.
    pub fn read_stdin(&self) -> Result<Option<File>> {
        (!self.command.is_empty() && !io::stdin().is_terminal()).then(read_stdin).transpose()
    }

    /// Runs it in a job of this machine's Slurm.
    pub fn run_by_slurm(
        &self,
        host: &Host,
        tier: Option<String>,
        stdin: Option<File>,
    ) -> Result<Report> {
        let archive = temporary_file()?;
        Source { stdin: stdin.as_ref(), ..self.source() }.pack(&archive, MAX_ARCHIVE)?;
        (&archive).rewind()?;
        let mut printer = Printer::plain(self.quiet);
        let end =
            dago_client::slurm::run(host, Job { tier, ..self.job(true) }, &archive, &mut printer)?;
        // The report is written once, by our caller.
        let results = Results { report: None, ..self.results.clone() };
        printer.deliver(&end.unsealed(&host.home, &printer)?, &results, Some(&archive), self.quiet)
    }

    /// The report of a run on the machine `name` that has ended with `error` in place of one.
    pub fn report_of(&self, error: &anyhow::Error, id: Option<&Id>, name: &str) -> Report {
        let never_started = error.is::<NeverStarted>();
        let refusal = Report { never_started, ..Report::refusal(id, name, error) };
        let ended_by = |signal| Report {
            reason: Reason::Killed,
            exit_status: 128 + signal as u8,
            signal: Some(signal),
            ..refusal.clone()
        };
        if super::is_closed_pipe(error) && stdout::has_lost_its_reader().unwrap_or(false) {
            return Report { message: None, ..ended_by(libc::SIGPIPE) };
        }
        let interrupt = dago_sys::signals::interrupt().filter(|_| self.slurm.job().is_some());
        interrupt.map(ended_by).unwrap_or(refusal)
    }

    /// Says how a run that started on the machine `name` has ended, and returns its exit status.
    pub fn conclude(&self, outcome: Result<Report>, id: &Id, name: &str) -> Result<u8> {
        let report = outcome.unwrap_or_else(|error| self.report_of(&error, Some(id), name));
        if let Some(message) = report.message_to_show(self.quiet) {
            let place =
                if report.host == name { String::new() } else { format!("{}: ", report.host) };
            say(format_args!("{place}{message}"));
        }
        self.note_if_jail_was_asked(report.has_run());
        match self.results.write_report(&report) {
            // It has been refused for that very reason.
            Err(error) if report.message == Some(format!("{error:#}")) => Ok(report.exit_status),
            written => written.map(|()| report.exit_status),
        }
    }

    /// For a new journey.
    pub fn envelope(&self, owner: &str) -> Envelope {
        let name = match self.flags.requests().image {
            _ if self.command.is_empty() => self.source().name(),
            Some(image) if self.command == Envelope::IMAGES_OWN_COMMAND => image.to_string(),
            _ => self.command.join(" "),
        };
        let mut envelope = Envelope::new(owner, &name);
        envelope.command = self.command.clone();
        envelope
    }
}

/// All of it, since the command may wait in a queue, or run again after a crash.
fn read_stdin() -> Result<File> {
    let stdin = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (mut copy, mut hint) = (temporary_file()?, Some(Instant::now() + Duration::from_secs(3)));
    let watch = &mut || {
        if hint.take_if(|due| Instant::now() > *due).is_some() {
            say(
                "reading standard input to its end, to send it along; if there is none, add -n to `dago send`, or </dev/null",
            );
        }
        Ok(())
    };
    io::copy(
        &mut Timed { file: &stdin, patience: Duration::MAX, watch }.take(MAX_ARCHIVE.0 + 1),
        &mut copy,
    )?;
    copy.rewind()?;
    Ok(copy)
}

#[derive(Clone, Default, clap::Args)]
pub struct Results {
    /// Put the regular files that the run made or changed in this folder
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,

    #[command(flatten)]
    pub copying: Copying,

    /// Write the final archive to this file; - is standard output, and moves all else to standard error
    #[arg(long, value_name = "FILE")]
    pub save: Option<PathBuf>,

    /// Write how it ended and what it used to this file, as JSON; - is standard output
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,
}

#[derive(Clone, Copy, Default, clap::Args)]
pub struct Copying {
    /// With --out: bring the whole home, with links and empty folders, and remove what the run removed
    #[arg(long, requires = "out")]
    mirror: bool,

    /// With --out: also write a repository's hooks and configuration, which then run outside the jail
    #[arg(long, requires = "out")]
    allow_hooks: bool,

    /// With --out: also write the caches that programs have made, such as .cache and __pycache__
    #[arg(long, requires = "out")]
    keep_caches: bool,
}

#[derive(Clone, Default, clap::Args)]
pub struct Skipping {
    /// Of what is copied in, leave out the names or paths that match, as in '*.o' or 'build/'
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<String>,

    /// Of what is copied in, leave out what git ignores
    #[arg(long)]
    gitignore: bool,
}

impl Skipping {
    pub fn skip(&self) -> Skip {
        Skip { patterns: self.exclude.clone(), gitignore: self.gitignore }
    }
}

impl Results {
    /// Whether the files that the run left alone are needed too.
    pub fn wants_whole_home(&self) -> bool {
        self.copying.mirror || self.save.is_some()
    }

    pub fn wants_files(&self) -> bool {
        self.out.is_some() || self.save.is_some()
    }

    /// Fails now, and not after the run, if there will be nowhere to write.
    pub fn prepare(&self) -> Result<()> {
        let [out, save, report] = [&self.out, &self.save, &self.report]
            .map(|path| path.as_deref().is_some_and(stdout::is_meant));
        ensure!(!out, "--out takes a folder; --save - writes an archive to standard output");
        ensure!(!(save && report), "--save and --report can't both be -; name a file for one");
        save.then(stdout::reserve).transpose()?;
        if let Some(folder) = &self.out {
            fs::create_dir_all(folder)
                .with_context(|| format!("can't make {}", folder.display()))?;
            check_writable(folder, folder)?;
        }
        for file in self.save.iter().chain(&self.report).filter(|file| !stdout::is_meant(file)) {
            ensure!(!file.is_dir(), "{} is a folder; name a file", file.display());
            check_writable(if file.exists() { file } else { folder_of(file) }, file)?;
        }
        // An earlier run's verdict must not pass for this one's.
        if let Some(old) = self.report.as_ref().filter(|old| !report && old.is_file()) {
            File::create(old)?;
        }
        Ok(())
    }

    /// `warnings` gets a line for each kind of thing that is left out, even if this fails.
    pub fn write_files(&self, run: Run, warnings: &mut Vec<String>) -> Result<()> {
        if !self.wants_files() {
            return Ok(());
        }
        let (home, Copying { mirror, allow_hooks, keep_caches }) =
            (Returned::of(run)?, self.copying);
        let options = out::Options { mirror, allow_hooks, keep_caches };
        let copied = self.out.iter().try_for_each(|to| out::write(&home, to, options, warnings));
        let saved = self.save.iter().try_for_each(|to| save(&final_archive(&home, warnings)?, to));
        copied.and(saved)
    }

    /// [`Self::write_files`], with the warnings on standard error unless it is to be `quiet`.
    pub fn show_files(&self, run: Option<Run>, report: &mut Report, quiet: bool) -> Result<()> {
        let written = run.map_or(Ok(()), |run| self.write_files(run, &mut report.warnings));
        report.warnings.iter().filter(|_| !quiet).for_each(say);
        // The host's own word on why files are missing must not get lost.
        let cause = report.message.as_ref().filter(|_| report.exit_status == Report::REFUSED);
        written.map_err(|error| cause.cloned().into_iter().fold(error, anyhow::Error::context))
    }

    pub fn write_report(&self, report: &Report) -> Result<()> {
        let Some(path) = &self.report else { return Ok(()) };
        if stdout::is_meant(path) {
            return Ok(super::print(super::json(report)?)?);
        }
        fs::write(path, super::json(report)?)
            .with_context(|| format!("can't write {}", path.display()))
    }
}

pub fn final_archive(home: &Returned, warnings: &mut Vec<String>) -> Result<File> {
    let archive = temporary_file()?;
    home.write_archive(&archive, warnings).map(|()| archive)
}

fn check_writable(path: &Path, shown: &Path) -> Result<()> {
    let writable = rustix::fs::access(path, rustix::fs::Access::WRITE_OK);
    writable.with_context(|| format!("can't write {}", shown.display()))
}

fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// An earlier file of that name, which may be the agent itself, is replaced only by a whole one.
pub fn save(mut archive: &File, path: &Path) -> Result<()> {
    if stdout::is_meant(path) {
        return stdout::write_archive(archive);
    }
    let mut write = || -> Result<()> {
        archive.rewind()?;
        if fs::symlink_metadata(path).is_ok_and(|found| !found.is_file()) {
            io::copy(&mut archive, &mut File::create(path)?)?;
            return Ok(());
        }
        let mut builder = tempfile::Builder::new();
        let mut new =
            builder.permissions(fs::Permissions::from_mode(0o666)).tempfile_in(folder_of(path))?;
        io::copy(&mut archive, new.as_file_mut())?;
        new.persist(path)?;
        Ok(())
    };
    write().with_context(|| format!("can't write {}", path.display()))
}

#[derive(clap::Args)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}
