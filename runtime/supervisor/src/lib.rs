//! The supervisor of one jail: a [`Plan`] in, an [`Outcome`] out.
//!
//! One loop, in a thread of its own, holds the limits and moves the output and the connections in
//! every state of the jail. It must never wait on the jail or the network, and knows nothing of SSH
//! or the spool. Whatever may take long, such as a mechanism's verdict or a hand-over, it leaves to
//! its caller as an [`Event`], and holds only the one thing in the jail that waits for that.

mod event_loop;
mod input;
mod limits;
mod queue;
mod sandbox;
mod streams;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::Result;
use dago_agent::Limit;
use dago_common::grants::Port;
use dago_common::units::{Size, Span};
use dago_jail::{Denial, Exec, Exit, HeldCall, Jail, Spec, Usage};
use dago_wire::control::{Agent, Selection};
use dago_wire::frames::Kind;
use dago_wire::sandbox::{Start, Tell};

use self::event_loop::{Command, Loop};
use self::queue::Queue;
pub use self::sandbox::{Clients, Entrance, Number};
pub use self::streams::{Output, Streams};

/// A jail and its limits, decided and checked beforehand.
#[derive(Debug, Clone)]
pub struct Plan {
    pub jail: Spec,
    pub cpu_time: Span,
    pub wall_time: Span,
    pub max_output: Option<Size>,
    /// Whether each piece of output waits for a verdict.
    pub judges_output: bool,
    /// The same for each piece of a copy out of a sandbox, which comes as [`Kind::Data`].
    pub judges_files: bool,
    /// The same for each connection.
    pub judges_connections: bool,
}

/// What is to run.
pub struct Task {
    pub work: Work,
    /// For an agent or a sandbox: what its socket offers, and the file through which its requests pass.
    pub agent: Option<(Agent, File)>,
    /// Where the output of a [`Work::Program`] goes.
    pub output: Output,
    /// It is killed as soon as this file exists.
    pub kill_mark: Option<PathBuf>,
}

pub enum Work {
    Program {
        /// What the home starts with, as the scanner wrote it.
        archive: File,
        exec: Box<Exec>,
    },
    /// Whatever its clients ask for.
    Sandbox(Entrance),
}

/// What the loop tells its caller, in the order in which it happened.
pub enum Event {
    /// The mailbox holds a request. Reply there, and call [`Supervisor::answer`].
    Request,
    Call(HeldCall),
    /// Unless it has been put through already, it waits for [`Supervisor::admit`].
    Connection {
        port: Port,
        waits: bool,
    },
    /// The relay or the resolver has denied something.
    Denied(Denial),
    /// It waits for [`Supervisor::pass_output`].
    Output(Kind),
    /// A client of the sandbox wants this to run. It waits for [`Supervisor::start_command`] or
    /// [`Supervisor::conclude`].
    Asked(Number, Box<Start>),
    /// A command of the sandbox is over, and waits for [`Supervisor::conclude`].
    Over(Number, Box<Outcome>),
    /// DAGO's own words in a sandbox, which has no output of its own to put them in.
    Note(String),
    /// From [`Supervisor::waker`].
    Woken,
    /// [`Supervisor::freeze`] or [`Supervisor::pack`] is over.
    Done(Result<()>),
    /// The programs are being killed, and no request will be answered.
    Ended,
    /// They are gone, and their output has been read. PID 1 may still pack.
    Stopped,
}

/// Why the programs ended. The first cause stands.
#[derive(Debug, Clone, PartialEq)]
pub enum Ending {
    Exited(Exit),
    /// At the request of the agent, or of the sandbox's client.
    Finished,
    /// The sandbox has had no command for too long.
    Idle,
    /// The command has run for as long as its client allowed.
    Timeout(Duration),
    /// The command's client has gone.
    Abandoned,
    /// The command's sandbox was removed.
    Removed,
    Limit(Limit),
    /// The supervisor got this signal.
    Interrupted(i32),
    Killed,
    /// A mechanism has halted it.
    Policy(String),
    Failed(String),
}

#[derive(Debug, Clone, Default)]
pub struct Outcome {
    /// `None` while it runs.
    pub ending: Option<Ending>,
    /// Whether the program has been started at all.
    pub has_started: bool,
    pub wall_time: Duration,
    pub usage: Usage,
    pub limits_hit: BTreeSet<Limit>,
    pub output_bytes: u64,
    /// As `Relay::traffic`.
    pub traffic: BTreeMap<Option<Port>, [u64; 2]>,
}

/// What the limits have left.
pub struct Remaining {
    pub cpu_time: Duration,
    pub wall_time: Duration,
    pub memory: u64,
    pub storage: u64,
}

/// The caller's handle on the loop. No method waits for more than one turn of it. Dropping it ends
/// the jail.
pub struct Supervisor {
    commands: Arc<Queue<Command>>,
    events: Arc<Queue<Event>>,
    thread: Option<JoinHandle<Loop>>,
}

impl Supervisor {
    /// `jail` was built from the `plan`, by a thread that outlives this.
    pub fn start(plan: &Plan, jail: Jail, task: Task) -> Result<Self> {
        let (commands, events) = (Arc::new(Queue::new()?), Arc::new(Queue::new()?));
        let state = Loop::new(plan, jail, task, commands.clone(), events.clone())?;
        let thread = Some(std::thread::Builder::new().spawn(|| state.run())?);
        Ok(Self { commands, events, thread })
    }

    /// Those that have come since the last call. This polls as readable while there are any.
    pub fn events(&self) -> impl Iterator<Item = Event> + use<> {
        self.events.take_all().into_iter()
    }

    fn tell(&self, command: impl FnOnce(&mut Loop) + Send + 'static) {
        self.commands.push(Box::new(command));
    }

    fn ask<T: Send + 'static>(&self, question: impl FnOnce(&mut Loop) -> T + Send + 'static) -> T {
        let (reply, answer) = mpsc::sync_channel(1);
        self.tell(move |state| drop(reply.send(question(state))));
        answer.recv().expect("the loop runs until it is told to quit")
    }

    /// Returns once all earlier calls have taken effect.
    pub fn sync(&self) {
        self.ask(|_| ());
    }

    /// Thaws the jail if it is frozen, and gives the agent what the mailbox holds.
    pub fn answer(&self) {
        self.tell(Loop::answer);
    }

    /// The verdict on the oldest [`Event::Connection`].
    pub fn admit(&self, may_pass: bool) {
        self.tell(move |state| state.admit(may_pass));
    }

    /// The verdict on the oldest [`Event::Output`], with the reason if it is no.
    pub fn pass_output(&self, verdict: Result<(), String>) {
        self.tell(|state| state.judge(verdict));
    }

    /// DAGO's own words, into the output.
    pub fn note(&self, words: String) {
        self.tell(move |state| state.note(&words));
    }

    /// Lets the command of an [`Event::Asked`] run.
    pub fn start_command(&self, number: Number, exec: Exec) {
        self.tell(move |state| {
            if let Some(sandbox) = &mut state.sandbox {
                sandbox.start(&mut state.jail, number, exec);
            }
        });
    }

    /// Sends a command's client its last messages, which end with the report.
    pub fn conclude(&self, number: Number, messages: Vec<Tell>) {
        self.tell(move |state| {
            state.sandbox.iter_mut().for_each(|sandbox| sandbox.conclude(number, &messages));
        });
    }

    /// For work in another thread of the caller's, to say that it is done.
    pub fn waker(&self) -> impl FnOnce() + Send + use<> {
        let events = self.events.clone();
        move || events.push(Event::Woken)
    }

    /// The clients of a sandbox, after [`Event::Stopped`].
    pub fn take_clients(&self) -> Option<Clients> {
        self.ask(|state| state.sandbox.take().map(sandbox::Sandbox::into_clients))
    }

    /// Resets every connection.
    pub fn cut(&self) {
        self.ask(|state| state.jail.relay.cut());
    }

    /// While it is held, nothing passes the relay.
    pub fn hold_relay(&self, is_held: bool) {
        self.ask(move |state| state.is_relay_held = is_held);
    }

    /// Holds the programs still, and reads all that they have written. [`Event::Done`] follows.
    pub fn freeze(&self) {
        self.tell(Loop::freeze);
    }

    /// Has PID 1 write the home as a tar, once the jail is frozen or stopped. Read the pipe that comes
    /// back to its end, or call [`Self::abandon_pack`]. [`Event::Done`] follows.
    pub fn pack(&self, selection: Selection) -> io::Result<File> {
        let (from, to) = rustix::pipe::pipe_with(rustix::pipe::PipeFlags::CLOEXEC)?;
        let ours = from.try_clone()?;
        self.tell(move |state| state.pack(selection, ours, to));
        Ok(from.into())
    }

    /// With the caller's end of the pipe closed, this makes PID 1 stop writing.
    pub fn abandon_pack(&self) {
        self.tell(|state| state.packed = None);
    }

    /// Notes a limit that the caller holds, for the report.
    pub fn meet(&self, limit: Limit) {
        self.tell(move |state| state.meet(limit));
    }

    /// Kills the programs, unless they have ended. [`Event::Stopped`] follows.
    pub fn end(&self, ending: Ending) {
        self.ask(|state| state.end(ending));
    }

    pub fn remaining(&self) -> Result<Remaining> {
        self.ask(Loop::remaining)
    }

    /// Fails if some output could not be stored yet.
    pub fn require_stored(&self) -> Result<()> {
        self.ask(|state| state.streams.require_stored())
    }

    /// The outcome so far.
    pub fn outcome(&self) -> Outcome {
        self.ask(|state| state.outcome())
    }

    /// Whether it has ended only because something outside has killed PID 1.
    pub fn was_cut_short(&self) -> bool {
        self.ask(|state| state.was_cut_short())
    }

    /// Takes the jail down. Output that a slow reader has yet to take is in the streams.
    pub fn finish(mut self) -> (Outcome, Streams) {
        self.join().expect("only this and `drop` take the thread").close()
    }

    fn join(&mut self) -> Option<Loop> {
        self.tell(|state| state.quits = true);
        self.thread.take().map(|thread| thread.join().expect("the loop has panicked"))
    }
}

impl AsFd for Supervisor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.join();
    }
}
