//! One command of a sandbox, from the client's request to its report.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::time::{Duration, Instant};

use anyhow::Result;
use dago_agent::Limit;
use dago_jail::{Exec, ExecId, Exit, Jail, Pipes, Sweep, Terminal};
use dago_wire::control::{Order, StartFailure};
use dago_wire::sandbox::{Size, Start, Stream};

use super::Number;
use super::input::Input;
use crate::{Ending, Outcome};

/// More than a terminal holds. It can't say how much it has.
const TERMINAL_CAPACITY: usize = 256 << 10;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Stage {
    /// It waits for the caller's verdict.
    Asked,
    Starting(ExecId),
    Running(ExecId),
    /// Its own process has ended, and what that wrote is being passed on.
    Draining,
    /// The caller is writing its report.
    Over,
}

pub struct Command {
    pub client: Number,
    pub channel: u32,
    pub stage: Stage,
    pub input: Input,
    wants_input: bool,
    /// Standard output and standard error.
    pub outputs: [Output; 2],
    /// How much output the client has room for.
    pub window: u64,
    is_copy: bool,
    pub is_copy_out: bool,
    pub is_connection: bool,
    /// Whether its client is to hear when its standard output ends.
    pub tells_end: bool,
    /// Whether its output waits for verdicts.
    pub is_judged: bool,
    pub has_unjudged: bool,
    pub has_withheld: bool,
    size: Option<Size>,
    terminal: Option<Terminal>,
    timeout: Option<Duration>,
    started: Instant,
    /// One that came before there was a process.
    early_signal: Option<i32>,
    pub outcome: Outcome,
}

#[derive(Default)]
pub struct Output {
    pub file: Option<File>,
    /// Once the command has ended: how much is still its own. The rest is its children's.
    left: Option<usize>,
    is_unwanted: bool,
}

impl Output {
    /// Whether there is something to read, whatever `poll` says.
    pub fn has_rest(&self) -> bool {
        self.file.is_some() && self.left.is_some_and(|left| left > 0)
    }

    pub fn is_live(&self) -> bool {
        self.file.is_some() && self.left.is_none()
    }

    pub fn read<'a>(&mut self, buffer: &'a mut [u8]) -> &'a [u8] {
        let wanted = buffer.len().min(self.left.unwrap_or(usize::MAX));
        let Some(file) = self.file.as_mut().filter(|_| wanted > 0) else { return &[] };
        let count = match file.read(&mut buffer[..wanted]) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
            // A terminal ends with an error.
            Ok(0) | Err(_) => self.file.take().map_or(0, |_| 0),
            Ok(count) => count,
        };
        self.left = self.left.map(|left| if count == 0 { 0 } else { left - count });
        &buffer[..count]
    }
}

impl Command {
    pub fn new(
        client: Number,
        channel: u32,
        start: &Start,
        [judges_output, judges_files]: [bool; 2],
    ) -> Self {
        let is_copy_out = start.copy.as_ref().is_some_and(|copy| copy.is_outward());
        Self {
            client,
            channel,
            stage: Stage::Asked,
            input: Input::default(),
            wants_input: start.input,
            outputs: Default::default(),
            window: start.window.into(),
            is_copy: start.copy.is_some(),
            is_judged: if is_copy_out { judges_files } else { judges_output },
            is_copy_out,
            is_connection: start.connect.is_some(),
            tells_end: start.connect.is_some() || start.end_of_output && !judges_output,
            has_unjudged: false,
            has_withheld: false,
            size: start.terminal,
            terminal: None,
            timeout: start.timeout_ms.map(Duration::from_millis),
            started: Instant::now(),
            early_signal: None,
            outcome: Outcome::default(),
        }
    }

    pub fn id(&self) -> Option<ExecId> {
        if let Stage::Starting(id) | Stage::Running(id) = self.stage { Some(id) } else { None }
    }

    pub fn spawn(&mut self, jail: &mut Jail, exec: Exec) -> Result<()> {
        let (id, terminal) = jail.spawn_command(exec, self.size)?;
        (self.stage, self.terminal, self.started) = (Stage::Starting(id), terminal, Instant::now());
        self.early_signal.take().inspect(|&signal| self.signal(jail, signal));
        Ok(())
    }

    /// Takes what `Notice::Spawned` carries.
    pub fn connect(&mut self, id: ExecId, ends: Vec<std::os::fd::OwnedFd>) -> Result<()> {
        let (stdin, outputs) = match &self.terminal {
            Some(terminal) => (terminal.file()?, [Some(terminal.file()?), None]),
            None => {
                let Pipes { stdin, stdout, stderr } = Pipes::open(ends)?;
                self.is_copy.then(|| super::widen_pipe(&stdout));
                (stdin, [Some(stdout), Some(stderr)])
            }
        };
        self.input.connect(stdin, self.terminal.is_some(), self.wants_input);
        for (output, file) in self.outputs.iter_mut().zip(outputs) {
            output.file = file.filter(|_| !output.is_unwanted);
        }
        (self.stage, self.outcome.has_started) = (Stage::Running(id), true);
        Ok(())
    }

    pub fn signal(&mut self, jail: &Jail, signal: i32) {
        match self.id() {
            // A client that sends more than PID 1 takes loses some, as with any signals.
            Some(id) => drop(jail.channel.send(&Order::Signal(id, signal), &[])),
            None => self.early_signal = Some(signal),
        }
    }

    pub fn resize(&mut self, size: Size) {
        self.size = self.size.and(Some(size));
        self.terminal.iter().for_each(|terminal| drop(terminal.resize(size)));
    }

    pub fn close(&mut self, stream: Stream) {
        let index = match stream {
            Stream::Stdin => return self.input.end(),
            Stream::Stdout => 0,
            Stream::Stderr => 1,
        };
        self.outputs[index] = Output { is_unwanted: true, ..Output::default() };
        if index == 0 && self.terminal.take().is_some() {
            // With its last descriptor gone, the terminal hangs up.
            self.input.disconnect();
        }
    }

    /// When it has to be killed, and for how long it will have run then.
    pub fn deadline(&self) -> Option<(Instant, Duration)> {
        let timeout =
            self.timeout.filter(|_| self.id().is_some() && self.outcome.ending.is_none())?;
        Some((self.started.checked_add(timeout)?, timeout))
    }

    /// The first cause stands.
    pub fn end(&mut self, ending: Ending) {
        if self.outcome.ending.is_none() {
            self.outcome.limits_hit.extend(match ending {
                Ending::Limit(limit) => Some(limit),
                Ending::Timeout(_) => Some(Limit::WallTime),
                _ => None,
            });
            (self.outcome.ending, self.outcome.wall_time) = (Some(ending), self.started.elapsed());
        }
    }

    pub fn exited(&mut self, jail: &mut Jail, id: ExecId, exit: Exit) -> Result<()> {
        let (usage, sampled) = (jail.close_command(id, &exit)?, self.outcome.usage.peak_memory);
        self.outcome.has_started &= exit.failure.is_none();
        self.end(match &exit.failure {
            _ if usage.out_of_memory => Ending::Limit(Limit::Memory),
            Some(StartFailure::Jail(why)) => Ending::Failed(why.clone()),
            _ => Ending::Exited(exit),
        });
        self.outcome.usage =
            dago_jail::Usage { peak_memory: usage.peak_memory.max(sampled), ..usage };
        self.drain();
        Ok(())
    }

    /// Only what has been written so far is still passed on.
    pub fn drain(&mut self) {
        for output in &mut self.outputs {
            output.left = output.file.as_ref().map(|file| match self.terminal {
                Some(_) => TERMINAL_CAPACITY,
                None => rustix::io::ioctl_fionread(file).unwrap_or(0) as usize,
            });
        }
        self.input.disconnect();
        self.stage = Stage::Draining;
    }

    /// Returns the pipes, which its children may still write to.
    pub fn conclude(&mut self) -> impl Iterator<Item = File> + use<> {
        self.stage = Stage::Over;
        let is_piped = self.terminal.take().is_none();
        let files = self.outputs.each_mut().map(|output| output.file.take());
        files.into_iter().flatten().filter(move |_| is_piped)
    }
}

/// The killing of a command and its descendants, which may outlast its own process.
pub struct Killing {
    pub sweep: Sweep,
    pub since: Instant,
    /// The end of its own process, which is taken up only when the others are gone too.
    pub exit: Option<Exit>,
}
