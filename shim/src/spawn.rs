//! One program that PID 1 has started. Whatever reads the jail's files for it runs in a child.

use std::convert::Infallible;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;

use anyhow::{Context, Result};
use dago_sys::{Reaped, signals};
use dago_wire::control::{self, Agent, Exec, Exit, StartFailure};
use dago_wire::sandbox::Copy;
use rustix::fs::Mode;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{
    Pid, Resource, Rlimit, getpgid, ioctl_tiocsctty, setpgid, setrlimit, setsid,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::oom::Score;
use crate::{copy, diagnose, forward, launch};

pub struct Program {
    /// Its own, or that of the child that explains its end. It leads a process group.
    pub pid: Pid,
    exec: Exec,
    /// Brought the `exec`, and takes back its [`Start`].
    file: File,
    cgroup: Option<File>,
    stderr: OwnedFd,
    /// The program, while its end may need explaining.
    suspect: Option<String>,
    exit: Option<Exit>,
}

/// How far a child got before it became the program, or gave up.
#[derive(Default, Serialize, Deserialize)]
struct Start {
    name: String,
    is_brought: bool,
    failure: Option<StartFailure>,
}

impl Program {
    /// Takes the files of `Order::Spawn`. Returns the outer ends of its pipes too, if it has any.
    pub fn spawn(
        mut files: impl Iterator<Item = File>,
        agent: Option<&Agent>,
        score: &Score,
    ) -> Result<(Self, Vec<OwnedFd>)> {
        let mut next = || files.next().context("too few descriptors came");
        let file = next()?;
        let exec: Exec = read(&file)?;
        file.set_len(0)?;
        let ([stdin, stdout, stderr], outer) = if exec.has_terminal {
            let terminal = OwnedFd::from(next()?);
            ([terminal.try_clone()?, terminal.try_clone()?, terminal], Vec::new())
        } else {
            // Made under the jail's UID, or the program could not open /dev/stdout.
            let [(stdin, to_stdin), (from_stdout, stdout), (from_stderr, stderr)] =
                [pipe()?, pipe()?, pipe()?];
            let stderr = if exec.one_output { stdout.try_clone()? } else { stderr };
            ([stdin, stdout, stderr], vec![to_stdin, from_stdout, from_stderr])
        };
        let cgroup = next().ok();
        let child = || {
            let mut start = Start::default();
            let ready = rustix::stdio::dup2_stdin(&stdin)
                .and_then(|()| rustix::stdio::dup2_stdout(&stdout))
                .map_err(Into::into)
                .and_then(|()| leave_init(&exec, &stderr, cgroup.as_ref(), &file))
                .and_then(|()| lead_group(&exec));
            let Err(error) = match (ready, &exec.copy, exec.connect) {
                (Ok(()), _, Some(port)) => return forward::run(port),
                (Ok(()), Some(order), _) => {
                    // If that folder is gone, the home is the next best.
                    matches!(order, Copy::Read { .. } | Copy::Write { .. })
                        .then(|| enter_directory(&exec));
                    return copy::run(order.clone(), exec.max_holes);
                }
                (ready, ..) => ready.and_then(|()| become_program(&exec, agent, &file, &mut start)),
            };
            let (status, failure) = match error.downcast::<CantRun>() {
                Ok(CantRun(status, why)) => {
                    let why = format!("can't run {}: {why}", start.name);
                    let _ = writeln!(io::stderr(), "dago: {why}");
                    (status, StartFailure::Program(format!("{why:.2000}")))
                }
                Err(error) => (125, StartFailure::Jail(format!("{:.2000}", format!("{error:#}")))),
            };
            let _ = write(&file, &Start { failure: Some(failure), ..start });
            status
        };
        let pid = score.fork(&exec.environment, child).map_err(|error| match error.kind() {
            ErrorKind::WouldBlock => {
                anyhow::anyhow!("can't start the program: the process limit (--pids) is met")
            }
            _ => anyhow::Error::from(error).context("can't start the program"),
        })?;
        if !exec.has_terminal {
            // Here too, so that no signal for the group comes before there is one.
            let _ = setpgid(Some(pid), Some(pid));
        }
        Ok((Self { pid, exec, file, cgroup, stderr, suspect: None, exit: None }, outer))
    }

    pub fn signal(&self, signal: i32) {
        // One with a terminal makes its group itself.
        let has_group = getpgid(Some(self.pid)) == Ok(self.pid);
        signals::send(
            if has_group { -self.pid.as_raw_pid() } else { self.pid.as_raw_pid() },
            signal,
        );
    }

    pub fn is_last(&self) -> bool {
        self.exec.is_last
    }

    /// Takes the end of [`Self::pid`], and returns how the program itself ended.
    pub fn ended(&mut self, &Reaped { status, cpu, largest, touched, .. }: &Reaped) -> Exit {
        self.suspect = None;
        let exit = self.exit.get_or_insert_with(|| {
            let Start { name, is_brought, failure } = read(&self.file).unwrap_or_default();
            if failure.is_none()
                && self.exec.copy.is_none()
                && self.exec.connect.is_none()
                && diagnose::is_suspect(status, is_brought)
            {
                self.suspect = Some(name);
            }
            let largest_process =
                if self.exec.is_last { dago_sys::largest_child() } else { largest };
            Exit { status, failure, largest_process, touched, cpu }
        });
        exit.clone()
    }

    pub fn needs_explaining(&self) -> bool {
        self.suspect.is_some()
    }

    /// Starts a child that says what the program lacked. It runs as the program did, since it asks
    /// a loader that the program chose.
    pub fn explain(&mut self, score: &Score) -> io::Result<()> {
        let name = self.suspect.take().unwrap_or_default();
        self.pid = score.fork(&self.exec.environment, || {
            let left = leave_init(&self.exec, &self.stderr, self.cgroup.as_ref(), &self.file);
            if left.and_then(|()| enter_directory(&self.exec)).is_ok() {
                let _ = setpgid(None, None);
                diagnose::explain(name.as_ref());
            }
            0
        })?;
        Ok(())
    }
}

/// The supervisor opens each pipe anew, so that nothing in the jail can make its end block.
fn pipe() -> io::Result<(OwnedFd, OwnedFd)> {
    let ends = pipe_with(PipeFlags::CLOEXEC)?;
    rustix::fs::fchmod(&ends.0, Mode::from_raw_mode(0o666))?;
    Ok(ends)
}

fn read<T: DeserializeOwned>(file: &File) -> Result<T> {
    let mut bytes = vec![0; file.metadata()?.len() as usize];
    file.read_exact_at(&mut bytes, 0)?;
    Ok(serde_json::from_slice(&bytes)?)
}

fn write(file: &File, start: &Start) -> Result<()> {
    file.set_len(0)?;
    Ok(file.write_all_at(&serde_json::to_vec(start)?, 0)?)
}

/// Makes a child of PID 1 an ordinary process of the jail: in the cgroup, marked, and with none of
/// PID 1's descriptors but `kept`. It becomes dumpable only with `exec`, which closes that one too.
fn leave_init(exec: &Exec, stderr: &OwnedFd, cgroup: Option<&File>, kept: &File) -> Result<()> {
    rustix::stdio::dup2_stderr(stderr)?;
    cgroup.map(|mut procs| procs.write_all(b"0")).transpose().context(
        "can't join the jail's cgroup; that takes the fix of CVE-2021-4197, which Linux 5.15.14 and RHEL 9.0 have",
    )?;
    for &(limit, value) in &exec.limits {
        let resource = match limit {
            control::Rlimit::Processes => Resource::Nproc,
            control::Rlimit::OpenFiles => Resource::Nofile,
            control::Rlimit::Locks => Resource::Locks,
            control::Rlimit::RealTime => Resource::Rttime,
        };
        setrlimit(resource, Rlimit { current: Some(value), maximum: Some(value) })?;
    }
    dago_sys::close_all_but(kept);
    signals::unblock_all();
    Ok(())
}

fn lead_group(exec: &Exec) -> Result<()> {
    if !exec.has_terminal {
        return Ok(setpgid(None, None)?);
    }
    setsid()?;
    ioctl_tiocsctty(rustix::stdio::stdin()).context("can't give the program its terminal")
}

fn enter_directory(exec: &Exec) -> Result<()> {
    let Some(directory) = &exec.directory else { return Ok(()) };
    let made = exec.makes_directory.then(|| std::fs::create_dir_all(directory));
    let fix = match made {
        Some(Err(error)) if error.kind() == std::io::ErrorKind::ReadOnlyFilesystem => {
            ", and can't be made in a read-only image; name one in the home, or add --root"
        }
        _ => "",
    };
    rustix::process::chdir(directory.as_str()).map_err(|error| {
        let cause = dago_wire::tree::cause(error);
        anyhow::anyhow!(CantRun(126, format!("the working directory {directory} {cause}{fix}")))
    })
}

/// The program is at fault: the status that a shell would give, and why.
#[derive(Debug)]
struct CantRun(u8, String);

impl std::fmt::Display for CantRun {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.1.fmt(out)
    }
}

fn become_program(
    exec: &Exec,
    agent: Option<&Agent>,
    file: &File,
    start: &mut Start,
) -> Result<Infallible> {
    let (mut command, role) = match exec.command.split_first() {
        Some((name, arguments)) => (launch::command(name, arguments, exec.is_last)?, "program"),
        None => (launch::agent(agent.context("there is nothing to run")?)?, "interpreter"),
    };
    let name = command.get_program().to_owned();
    let name = name.as_os_str();
    start.name = name.to_string_lossy().into();
    enter_directory(exec)?;
    start.is_brought = diagnose::is_brought(name);
    write(file, start)?;
    if let Some(why) = diagnose::wrong_kind(name) {
        anyhow::bail!(CantRun(126, why));
    }
    let error = command.exec();
    match error.kind() {
        ErrorKind::NotFound => {
            anyhow::bail!(CantRun(
                127,
                diagnose::missing_file(name, role).unwrap_or(error.to_string())
            ))
        }
        ErrorKind::OutOfMemory | ErrorKind::WouldBlock => {
            Err(error).with_context(|| format!("can't start {}", name.display()))
        }
        ErrorKind::PermissionDenied if diagnose::lacks_execute_bit(name) => {
            anyhow::bail!(CantRun(126, format!("{error}; `chmod +x` it, or name its interpreter")))
        }
        _ => anyhow::bail!(CantRun(126, error.to_string())),
    }
}
