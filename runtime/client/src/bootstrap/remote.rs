//! The copied `dago-run`. It is two processes of the account's: a supervisor, which makes an
//! ordinary local run, and its parent, which puts that one's output into frames and ends it when
//! the sender goes.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use dago_agent::{NeverStarted, Report};
use dago_archive::scan;
use dago_common::disk::in_memory;
use dago_common::wait;
use dago_host::journey::local::{self, LocalRun};
use dago_host::{Home, Host, prelude, sandbox, slurm};
use dago_rules::DEFAULT_TIER;
use dago_transport::bootstrap::{FLAG, SANDBOX, announce};
use dago_transport::slurm::NODE;
use dago_wire::frames::{Kind, write_frame};
use dago_wire::stream::{self, IncomingFile};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, Signal, kill_process};

use super::Answer;
use crate::finished::scanned;
use crate::{Job, Journeys, Observer};

/// How long the sender may hear nothing.
const BEAT: Duration = Duration::from_secs(10);

/// Both processes start here, with what follows [`FLAG`]. `observer` writes to the standard streams,
/// and is told whether to be quiet.
pub fn main<O: Observer>(arguments: &[OsString], observer: fn(bool) -> O) -> Result<()> {
    let (node, mode) = match arguments {
        [first, folder, mode @ ..] if first == NODE => (Some(Path::new(folder)), mode),
        [answer, config, state] => {
            let home = Home { config: config.into(), state: state.into() };
            return supervise(home, &File::create(answer)?, observer);
        }
        mode => (None, mode),
    };
    let input = File::from(rustix::io::fcntl_dupfd_cloexec(io::stdin(), 0)?);
    let output = File::from(rustix::io::fcntl_dupfd_cloexec(io::stdout(), 0)?);
    announce(&output)?;
    let home = prelude::receive(node, &input, &output)?;
    match (mode, home) {
        ([], Ok(home)) => relay(&home, output),
        ([], Err(why)) => {
            stream::send(&output, &Answer::Refused(format!("{why:#}")))?;
            Ok(io::copy(&mut &input, &mut io::sink()).map(drop)?)
        }
        ([mode], home) if mode == SANDBOX && node.is_some() => {
            slurm::node::serve(home, input, output)
        }
        ([mode], home) if mode == SANDBOX => {
            sandbox::relay::serve(home.map(|home| (home, sandbox::Owner::Account)))
        }
        _ => bail!("{FLAG} is for DAGO's own use"),
    }
}

fn relay(home: &Home, mut output: File) -> Result<()> {
    let mut answer = in_memory()?;
    let mut command = Command::new(std::env::current_exe()?);
    command.arg0("dago-run").arg(FLAG);
    command.arg(format!("/proc/{}/fd/{}", std::process::id(), answer.as_raw_fd()));
    command.args([&home.config, &home.state]);
    dago_sys::end_with_us(command.stdout(Stdio::piped()).stderr(Stdio::piped()));
    let mut supervisor = command.spawn().context("can't start the supervisor")?;
    // Slurm holds the job back until the prelude is acknowledged, which this does sooner than TCP.
    let passed =
        stream::send(&output, &Answer::Beat).and_then(|()| pass_output(&mut supervisor, &output));
    if passed.is_err() {
        let _ = kill_process(Pid::from_child(&supervisor), Signal::TERM);
    }
    let status = supervisor.wait()?;
    passed?;
    ensure!(status.success(), "the supervisor ended with {status}");
    io::copy(&mut answer, &mut output)?;
    Ok(())
}

/// Until the supervisor has closed both streams, or the sender has gone.
fn pass_output(supervisor: &mut Child, output: &File) -> io::Result<()> {
    let streams = [
        (Kind::Stdout, supervisor.stdout.take().map(OwnedFd::from)),
        (Kind::Stderr, supervisor.stderr.take().map(OwnedFd::from)),
    ];
    let mut open: Vec<(Kind, File)> =
        streams.into_iter().filter_map(|(kind, pipe)| Some((kind, pipe?.into()))).collect();
    let mut piece = vec![0; 64 << 10];
    while !open.is_empty() {
        // sshd sends no signal when its client goes. Only the pipe shows it.
        let mut interests = vec![PollFd::new(output, PollFlags::empty())];
        interests.extend(open.iter().map(|(_, pipe)| PollFd::new(pipe, PollFlags::IN)));
        wait::poll(&mut interests, BEAT)?;
        let ready: Vec<bool> = interests.iter().map(|one| !one.revents().is_empty()).collect();
        if ready[0] {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        if !ready.contains(&true) {
            stream::send(output, &Answer::Beat)?;
        }
        for index in (0..open.len()).rev().filter(|index| ready[index + 1]) {
            match open[index].1.read(&mut piece)? {
                0 => drop(open.remove(index)),
                count => write_frame(output, open[index].0, &piece[..count])?,
            }
        }
    }
    Ok(())
}

/// Takes the job and the archive from standard input, and writes the last frames to `answer`.
fn supervise<O: Observer>(home: Home, answer: &File, observer: fn(bool) -> O) -> Result<()> {
    let input = File::from(rustix::io::fcntl_dupfd_cloexec(io::stdin(), 0)?);
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    let job: Job = stream::receive(&input)?;
    match run(home, &job, input, &mut observer(job.quiet)) {
        Err(why) if why.is::<NeverStarted>() => {
            stream::send(answer, &Answer::Refused(format!("{why:#}")))?;
        }
        Err(why) => stream::send(answer, &Answer::Failed(format!("{why:#}")))?,
        Ok((report, mut archive)) => {
            let has_archive = archive.metadata()?.len() > 0;
            stream::send(answer, &Answer::Ended { report: report.into(), has_archive })?;
            archive.rewind()?;
            has_archive.then(|| stream::send_file(answer, archive)).transpose()?;
        }
    }
    Ok(())
}

fn run(home: Home, job: &Job, input: File, observer: &mut dyn Observer) -> Result<(Report, File)> {
    let &Job { ref requests, quiet, warns, wants_files, .. } = job;
    let host = Host {
        secret_values: job.secret_values.clone(),
        ..Host::load(home).map_err(NeverStarted::mark)?
    };
    if job.slurm.is_some() {
        let archive = scanned(IncomingFile::new(input)).map_err(NeverStarted::mark)?;
        let end = crate::slurm::run(&host, job.clone(), &archive, observer)?;
        return Ok((end.report.clone(), end.archive().map_or_else(in_memory, File::try_clone)?));
    }
    let tier = job.tier.as_deref().unwrap_or(DEFAULT_TIER);
    let run = LocalRun { host: &host, tier, flags: requests, quiet, warns, wants_files };
    let ran = run.run(job.envelope(local::OWNER), |archive, storage| {
        scan::scan(IncomingFile::new(input), archive, storage)
    })?;
    if let Some(end) = ran.end {
        return Ok(end);
    }
    let end = Journeys::own(host).follow(&ran.id, observer, true)?;
    Ok((end.report.clone(), end.archive().context("no archive came")?.try_clone()?))
}
