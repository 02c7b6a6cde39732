//! The loop's part for a sandbox: its clients, and the commands that they start.
//!
//! The caller judges each command before it starts, and writes its report when it is over.

mod client;
mod command;
mod discard;
mod input;
mod streams;

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use dago_agent::Limit;
use dago_jail::{Exec, ExecId, Exit, Jail, Usage};
use dago_wire::sandbox::{self as protocol, Ask, Frame, SANDBOX, Stream, Tell, VERSION};

use self::client::Client;
use self::command::{Command, Killing, Stage};
use self::discard::Discard;
pub use self::streams::Clients;
use crate::queue::Queue;
use crate::{Ending, Event, Plan};

/// More connections than this wait to be accepted.
const MAX_CLIENTS: usize = 1024;
const MAX_COMMANDS: usize = 1024;
/// While this many commands wait for the caller or for PID 1, no client is heard.
const MAX_WAITING: usize = 16;
/// Processes that are being killed are looked for this soon, and then ever less often.
const FIRST_SWEEP: Duration = Duration::from_micros(500);
const RAREST_SWEEP: Duration = Duration::from_millis(50);

/// Tells the commands of a sandbox apart, and its clients.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Number(pub u64);

/// Where a sandbox's clients come from.
pub struct Entrance {
    pub listener: UnixListener,
    /// The sandbox ends with this connection, unless that asks to keep it.
    pub maker: UnixStream,
    /// After how long with no command it ends.
    pub idle: Duration,
    /// As in [`Tell::Ready`].
    pub missing: BTreeMap<String, String>,
}

pub struct Sandbox {
    listener: UnixListener,
    clients: BTreeMap<Number, Client>,
    /// Until it has asked to keep the sandbox.
    maker: Option<Number>,
    commands: BTreeMap<Number, Command>,
    killings: BTreeMap<ExecId, Killing>,
    discard: Discard,
    /// What each client is told first.
    ready: Tell,
    /// Output that waits for verdicts, the oldest first.
    unjudged: VecDeque<(Number, Stream, Vec<u8>)>,
    /// Whether output waits for verdicts, and whether files do.
    judges: [bool; 2],
    events: Arc<Queue<Event>>,
    /// For reading output. It is given back while no command runs.
    buffer: Vec<u8>,
    numbered: u64,
    idle: Duration,
    last_busy: Instant,
    /// How much the commands have written.
    pub output_bytes: u64,
    max_output: u64,
    /// Why the sandbox has to end.
    demand: Option<Ending>,
    is_ending: bool,
}

impl Sandbox {
    pub fn new(plan: &Plan, entrance: Entrance, events: Arc<Queue<Event>>) -> Result<Self> {
        let Entrance { listener, maker, idle, missing } = entrance;
        listener.set_nonblocking(true)?;
        Ok(Self {
            listener,
            ready: Tell::Ready { version: VERSION, missing },
            clients: BTreeMap::from([(Number(0), Client::new(maker))]),
            maker: Some(Number(0)),
            commands: BTreeMap::new(),
            killings: BTreeMap::new(),
            discard: Discard::new(plan.jail.pids),
            unjudged: VecDeque::new(),
            judges: [plan.judges_output, plan.judges_files],
            events,
            buffer: Vec::new(),
            numbered: 0,
            idle,
            last_busy: Instant::now(),
            output_bytes: 0,
            max_output: plan.max_output.map_or(u64::MAX, |most| most.0),
            demand: None,
            is_ending: false,
        })
    }

    /// PID 1 takes commands now.
    pub fn open(&mut self) {
        self.last_busy = Instant::now();
        self.clients.values_mut().for_each(|client| client.tell(SANDBOX, &self.ready));
    }

    fn next_number(&mut self) -> Number {
        self.numbered += 1;
        Number(self.numbered)
    }

    fn accept(&mut self) {
        if let Ok((socket, _)) = self.listener.accept() {
            let (number, mut client) = (self.next_number(), Client::new(socket));
            client.tell(SANDBOX, &self.ready);
            // Its request has usually come with it.
            client.read();
            self.clients.insert(number, client);
        }
    }

    fn listens(&self) -> bool {
        let waits = |one: &&Command| !matches!(one.stage, Stage::Running(_) | Stage::Draining);
        !self.is_ending && self.commands.values().filter(waits).count() < MAX_WAITING
    }

    /// Acts on the frames that have been read.
    fn hear_clients(&mut self, jail: &Jail) {
        let has_frames =
            |(number, client): (&Number, &Client)| client.decoder.has_frame().then_some(*number);
        for number in Vec::from_iter(self.clients.iter().filter_map(has_frames)) {
            let Some(mut client) = self.clients.remove(&number) else { continue };
            while client.decoder.has_frame() && client.may_be_heard() && self.listens() {
                if let Err(error) = self.hear(number, &mut client, jail) {
                    let message = format!("the client has broken the protocol: {error:#}");
                    client
                        .tell(SANDBOX, &Tell::Refused { cause: protocol::Cause::Failed, message });
                    client.is_gone = true;
                }
            }
            self.clients.insert(number, client);
        }
    }

    fn hear(&mut self, from: Number, client: &mut Client, jail: &Jail) -> Result<()> {
        let Some((channel, frame)) = client.decoder.frame()? else { return Ok(()) };
        // A frame for a channel that is not in use has crossed its command's report.
        let number = client.channels.get(&channel).copied();
        let command = number.and_then(|number| self.commands.get_mut(&number));
        let ask = match (frame, command) {
            (Frame::Message(body), command) => (protocol::parse(body)?, command),
            (Frame::Data(Stream::Stdin, bytes), Some(command)) => return command.input.take(bytes),
            (Frame::Data(Stream::Stdout | Stream::Stderr, _), _) => bail!("it has sent output"),
            (Frame::Window(more), Some(command)) => {
                command.window = command.window.saturating_add(more.into());
                return Ok(());
            }
            (_, None) => return Ok(()),
        };
        match ask {
            (Ask::Keep, _) => {
                self.maker.take_if(|maker| *maker == from);
                client.tell(SANDBOX, &Tell::Kept);
            }
            (Ask::Remove, _) => self.demand = Some(Ending::Finished),
            (Ask::Start(start), command) => {
                ensure!(channel != SANDBOX && command.is_none(), "channel {channel} is in use");
                let mut command = Command::new(from, channel, &start, self.judges);
                let number = self.next_number();
                if self.commands.len() < MAX_COMMANDS {
                    self.events.push(Event::Asked(number, Box::new(start)));
                } else {
                    let why = format!("{MAX_COMMANDS} commands are running; wait for one to end");
                    command.end(Ending::Failed(why));
                    command.drain();
                }
                client.channels.insert(channel, number);
                self.commands.insert(number, command);
            }
            (Ask::Signal { number }, Some(command)) => command.signal(jail, number),
            (Ask::Kill, _) => number.into_iter().for_each(|one| self.kill(one, Ending::Killed)),
            (Ask::Resize(size), Some(command)) => command.resize(size),
            (Ask::Close { stream }, Some(command)) => command.close(stream),
            (_, None) => {}
        }
        Ok(())
    }

    /// The caller's verdict on an [`Event::Asked`].
    pub fn start(&mut self, jail: &mut Jail, number: Number, exec: Exec) {
        let Some(command) = self.commands.get_mut(&number) else { return };
        // It may have been killed meanwhile.
        if command.stage == Stage::Asked
            && let Err(error) = command.spawn(jail, exec)
        {
            command.end(Ending::Failed(format!("{error:#}")));
            command.drain();
        }
    }

    /// Sends a command's last messages, and frees its channel.
    pub fn conclude(&mut self, number: Number, messages: &[Tell]) {
        let Some(command) = self.commands.remove(&number) else { return };
        if let Some(client) = self.clients.get_mut(&command.client) {
            client.channels.remove(&command.channel);
            messages.iter().for_each(|message| client.tell(command.channel, message));
        }
        self.last_busy = Instant::now();
        if self.commands.is_empty() {
            self.buffer = Vec::new();
        }
    }

    fn by_id(&mut self, id: ExecId) -> Option<&mut Command> {
        self.commands.values_mut().find(|command| command.id() == Some(id))
    }

    pub fn spawned(&mut self, id: ExecId, ends: Vec<OwnedFd>) -> Result<()> {
        let command = self.by_id(id).filter(|command| command.stage == Stage::Starting(id));
        command.context("the jail's PID 1 spoke out of turn")?.connect(id, ends)
    }

    pub fn exited(&mut self, jail: &mut Jail, id: ExecId, exit: Exit) -> Result<()> {
        if let Some(killing) = self.killings.get_mut(&id) {
            killing.exit = Some(exit);
            return Ok(());
        }
        self.by_id(id).context("the jail's PID 1 spoke out of turn")?.exited(jail, id, exit)
    }

    fn kill(&mut self, number: Number, ending: Ending) {
        let Some(command) = self.commands.get_mut(&number) else { return };
        command.end(ending);
        match (command.stage, command.id()) {
            (Stage::Asked, _) => command.drain(),
            (_, Some(id)) => self.kill_processes(id),
            _ => {}
        }
    }

    fn kill_processes(&mut self, id: ExecId) {
        let killing = || Killing { sweep: Default::default(), since: Instant::now(), exit: None };
        self.killings.entry(id).or_insert_with(killing);
    }

    /// Takes the limits that the jail has met since the last time. Returns whether the sandbox can
    /// live with them.
    pub fn bear(&mut self, jail: &mut Jail, usage: &Usage) -> Result<bool> {
        jail.forget_limits();
        let met = [(usage.out_of_pids, Limit::Pids), (usage.out_of_storage, Limit::Storage)];
        for command in self.commands.values_mut().filter(|command| command.id().is_some()) {
            command.outcome.limits_hit.extend(met.iter().filter(|one| one.0).map(|one| one.1));
        }
        // Those that are being killed will free some memory.
        if !usage.out_of_memory || !self.killings.is_empty() {
            return Ok(true);
        }
        // With a cgroup, the kernel has seen to the commands, and this is about PID 1.
        let largest = if jail.has_freezer() { None } else { jail.largest_command()? };
        let Some((id, size)) = largest else {
            return Ok(!jail.has_freezer() && !jail.measure()?.out_of_memory);
        };
        match self.by_id(id) {
            Some(command) => {
                command.outcome.usage.peak_memory = size;
                command.end(Ending::Limit(Limit::Memory));
            }
            None => self.events.push(Event::Note(
                "the memory limit has ended what an earlier command had left running".into(),
            )),
        }
        self.kill_processes(id);
        Ok(true)
    }

    /// Does what is due, and returns why the sandbox has to end, if it has.
    pub fn progress(&mut self, jail: &mut Jail) -> Result<Option<Ending>> {
        self.hear_clients(jail);
        self.drop_clients();
        let now = Instant::now();
        let late = |(number, command): (&Number, &Command)| {
            command.deadline().filter(|(at, _)| *at <= now).map(|(_, timeout)| (*number, timeout))
        };
        for (number, timeout) in Vec::from_iter(self.commands.iter().filter_map(late)) {
            self.kill(number, Ending::Timeout(timeout));
        }
        self.sweep(jail)?;
        self.move_streams();
        if self.commands.is_empty() && self.last_busy.elapsed() >= self.idle {
            self.demand.get_or_insert(Ending::Idle);
        }
        Ok(self.demand.take())
    }

    /// A client that has gone takes its commands with it.
    fn drop_clients(&mut self) {
        for (number, client) in Vec::from_iter(self.clients.extract_if(.., |_, one| one.is_gone)) {
            for number in client.channels.into_values() {
                self.kill(number, Ending::Abandoned);
            }
            if self.maker == Some(number) {
                self.demand = Some(Ending::Finished);
            }
        }
    }

    fn sweep(&mut self, jail: &mut Jail) -> Result<()> {
        for (id, mut killing) in std::mem::take(&mut self.killings) {
            let is_over = jail.kill_command(id, &mut killing.sweep)?;
            match (self.by_id(id), killing.exit.take_if(|_| is_over)) {
                (Some(command), Some(exit)) => command.exited(jail, id, exit)?,
                (None, _) if is_over => {}
                _ => drop(self.killings.insert(id, killing)),
            }
        }
        Ok(())
    }

    pub fn timeout(&self) -> Option<Duration> {
        let idle = self.idle.saturating_sub(self.last_busy.elapsed());
        let idle = (self.commands.is_empty() && !self.is_ending).then_some(idle);
        let deadlines = self.commands.values().filter_map(Command::deadline);
        let deadlines = deadlines.map(|(at, _)| at.saturating_duration_since(Instant::now()));
        let sweeps = self.killings.values();
        let sweeps = sweeps.map(|one| (one.since.elapsed() / 2).clamp(FIRST_SWEEP, RAREST_SWEEP));
        let has_frames = |client: &Client| client.decoder.has_frame() && client.may_be_heard();
        let at_once = self.has_rest() || self.listens() && self.clients.values().any(has_frames);
        let retypes = self.commands.values().filter_map(|one| one.input.retypes_in()).min();
        let others = [idle, retypes, self.discard.pause(), at_once.then_some(Duration::ZERO)];
        deadlines.chain(sweeps).chain(others.into_iter().flatten()).min()
    }

    /// The jail's processes are being killed, and with them every command.
    pub fn end(&mut self, ending: &Ending) {
        self.is_ending = true;
        self.killings.clear();
        let ending = if *ending == Ending::Finished { &Ending::Removed } else { ending };
        self.commands.values_mut().for_each(|command| command.end(ending.clone()));
    }

    /// The processes are gone. All that they have written is passed on, whatever room the clients have.
    pub fn drain(&mut self) {
        for command in self.commands.values_mut().filter(|command| command.stage != Stage::Over) {
            command.window = u64::MAX;
            if command.stage != Stage::Draining {
                command.drain();
            }
        }
    }

    pub fn has_commands(&self) -> bool {
        !self.commands.is_empty()
    }
}

/// A copy is twice as quick through a large pipe. The account may have none left to give.
fn widen_pipe(pipe: &File) {
    let _ = rustix::pipe::fcntl_setpipe_size(pipe, 1 << 20);
}
