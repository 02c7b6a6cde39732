//! The loop. Each turn polls once, does what is ready, and then looks at the limits, whatever the
//! state. It takes nothing that PID 1 says about limits on trust, and needs no help from it to
//! freeze or kill.

mod checks;
mod notices;

use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use dago_agent::Limit;
use dago_common::grants::Port;
use dago_common::wait;
use dago_jail::{Denial, Exec, ExecId, HeldCall, Jail, Usage};
use dago_sys::signals;
use dago_wire::control::{Agent, Notice, Order, Selection};
use rustix::event::{PollFd, PollFlags};

use crate::limits::{Activity, Limits, Patience};
use crate::queue::Queue;
use crate::sandbox::Sandbox;
use crate::{Ending, Event, Outcome, Plan, Streams, Task, Work};

/// How long a cgroup may take to freeze, and how long signals may.
const FREEZER_PATIENCE: Duration = Duration::from_secs(10);
const SIGNAL_PATIENCE: Duration = Duration::from_millis(200);
/// How long we go on relaying what the program sent just before its end.
const LAST_WORDS: Duration = Duration::from_secs(5);
/// How much of that a name server gets, if it was we who ended the program.
const LAST_LOOKUP: Duration = Duration::from_millis(200);
/// A state that should pass is looked at this soon, and then ever less often.
const FIRST_LOOK: Duration = Duration::from_micros(200);
const RAREST_LOOK: Duration = Duration::from_millis(100);
/// How many events that hold nothing up may wait for a caller that is busy.
const MAX_UNHEARD: usize = 1024;

pub type Command = Box<dyn FnOnce(&mut Loop) + Send>;

/// `Unpacking → Starting → Running → Stopping → Flushing → Stopped`. A running jail can go through
/// `Freezing → Frozen` and back, and any state goes to `Stopping` when the visit ends. PID 1 packs
/// while the jail is `Frozen` or `Stopped`. A sandbox begins at `Starting`.
#[derive(Debug, Clone, Copy, PartialEq)]
enum State {
    Unpacking,
    Starting,
    Running,
    /// For the caller, or else for Ctrl-Z.
    Freezing {
        for_caller: bool,
    },
    /// Nothing is read from the jail or relayed, so that what travels is what was judged.
    Frozen,
    /// The programs have been killed, and some are still there.
    Stopping,
    /// The relay has bytes of theirs to deliver.
    Flushing,
    Stopped,
}

pub struct Loop {
    pub jail: Jail,
    /// Those of the one program. In a sandbox they are never connected.
    pub streams: Streams,
    pub sandbox: Option<Sandbox>,
    commands: Arc<Queue<Command>>,
    events: Arc<Queue<Event>>,
    signals: &'static OwnedFd,
    state: State,
    /// When the state or the order to pack began.
    since: Instant,
    started: Instant,
    last_look: Instant,
    next_check: Instant,
    /// Whether that was put off, for a sandbox with no program.
    is_empty: bool,
    limits: Limits,
    storage: u64,
    kill_mark: Option<PathBuf>,
    outcome: Outcome,
    /// Until the home is unpacked.
    exec: Exec,
    agent: Option<(Agent, std::fs::File)>,
    program: Option<ExecId>,
    judges_connections: bool,
    /// How many connections wait for the caller.
    unjudged: usize,
    is_packing: bool,
    /// The reader's end of the pipe that PID 1 packs into, which shows who waits for whom.
    pub packed: Option<OwnedFd>,
    patience: Patience,
    /// Why PID 1 can do no more.
    init_lost: Option<&'static str>,
    /// Watched calls that came while the jail was to stand still.
    deferred: Vec<HeldCall>,
    /// Ends of programs, which wait until what those have written to disk is counted.
    unsettled: Vec<Notice>,
    interrupted: Option<Instant>,
    wants_suspend: bool,
    pub is_relay_held: bool,
    pub quits: bool,
}

const INIT_KILLED: &str = "the jail's PID 1 was killed";
const INIT_STUCK: &str = "the jail's PID 1 does not answer";

impl Loop {
    pub fn new(
        plan: &Plan,
        jail: Jail,
        task: Task,
        commands: Arc<Queue<Command>>,
        events: Arc<Queue<Event>>,
    ) -> Result<Self> {
        let Task { work, mut agent, output, kill_mark } = task;
        let (sent, exec, sandbox) = match work {
            Work::Program { archive, exec } => {
                (jail.channel.send(&Order::Unpack, &[archive.as_fd()]), *exec, None)
            }
            Work::Sandbox(entrance) => {
                let (agent, mailbox) = agent.take().context("a sandbox needs a mailbox")?;
                let sent = jail.channel.send(&Order::ServeSandbox(agent), &[mailbox.as_fd()]);
                (sent, Exec::default(), Some(Sandbox::new(plan, entrance, events.clone())?))
            }
        };
        sent.map_err(|error| if jail.was_killed() { dago_jail::Killed.into() } else { error })?;
        let limits = Limits {
            cpu_time: plan.cpu_time.0,
            wall_time: plan.wall_time.0,
            cores: plan.jail.cpu.0,
        };
        let (now, outcome) = (Instant::now(), Outcome::default());
        Ok(Self {
            next_check: now + limits.interval(&outcome.usage, Duration::ZERO, jail.next_measure()),
            is_empty: false,
            jail,
            streams: Streams::new(output, plan.max_output, plan.judges_output),
            commands,
            events,
            signals: signals::arrivals()?,
            state: if sandbox.is_some() { State::Starting } else { State::Unpacking },
            sandbox,
            since: now,
            started: now,
            last_look: now,
            limits,
            storage: plan.jail.disk.unwrap_or(plan.jail.storage).0,
            kill_mark,
            outcome,
            exec,
            agent,
            program: None,
            judges_connections: plan.judges_connections,
            unjudged: 0,
            is_packing: false,
            packed: None,
            patience: Patience::new(0),
            init_lost: None,
            deferred: Vec::new(),
            unsettled: Vec::new(),
            interrupted: None,
            wants_suspend: false,
            is_relay_held: false,
            quits: false,
        })
    }

    pub fn run(mut self) -> Self {
        signals::catch_suspend(true);
        while !self.quits {
            if let Err(error) = self.turn() {
                self.fail(&error);
            }
            for command in self.commands.take_all() {
                command(&mut self);
                self.announce_output();
            }
            if let Err(error) = self.check().and_then(|()| self.progress()) {
                self.fail(&error);
            }
            self.announce_output();
        }
        signals::catch_suspend(false);
        self
    }

    /// Waits until there is something to do, and does it. This is the loop's only wait.
    fn turn(&mut self) -> Result<()> {
        let moves = !matches!(self.state, State::Frozen | State::Stopped);
        let (has_init, relays) = (self.init_lost.is_none(), moves && !self.is_relay_held);
        let readable = |file| PollFd::from_borrowed_fd(file, PollFlags::IN);
        let mut interests = vec![readable(self.commands.as_fd()), readable(self.signals.as_fd())];
        interests.extend(has_init.then(|| readable(self.jail.channel.as_fd())));
        interests.extend(
            self.jail.calls.iter().filter(|_| has_init).map(|calls| readable(calls.as_fd())),
        );
        let first_of_streams = interests.len();
        interests.extend(self.streams.interests(moves));
        let first_of_sandbox = interests.len();
        let sandbox = self.sandbox.as_ref().filter(|_| self.state != State::Starting);
        let (sources, of_sandbox) = sandbox.map(Sandbox::interests).unwrap_or_default();
        interests.extend(of_sandbox);
        let first_of_relay = interests.len();
        interests.extend(self.jail.relay.interests().filter(|_| relays));
        wait::poll(&mut interests, self.timeout())?;
        let ready: Vec<PollFlags> = interests.iter().map(PollFd::revents).collect();
        let has_notice = has_init && !ready[2].is_empty();
        let has_call = first_of_streams > 3 && ready[3].contains(PollFlags::IN);

        if !ready[1].is_empty() {
            let _ = rustix::io::read(self.signals, &mut [0; 8]);
        }
        if relays {
            let ready = ready[first_of_relay..].iter().map(|flags| !flags.is_empty());
            self.jail.relay.advance(ready).into_iter().for_each(|port| self.take_connection(port));
            self.announce_network();
        }
        if let Some(sandbox) = &mut self.sandbox {
            sandbox.advance(&sources, &ready[first_of_sandbox..]);
        }
        // Output first: it was written before the call or the request that comes with it.
        if let Err(error) = self.streams.advance(moves, has_call || has_notice) {
            self.fail(&error);
        }
        self.announce_output();
        if has_call
            && let Some(mut call) =
                self.jail.calls.as_mut().map_or(Ok(None), |calls| calls.take())?
        {
            if let Some(Denial::Unreachable(to)) = call.denial
                && let Some(port) = self.jail.relay.meaning(to)
            {
                call.denial = Some(Denial::Port(port));
            }
            match self.state {
                State::Frozen if call.watched.is_some() => self.deferred.push(call),
                _ => self.events.push(Event::Call(call)),
            }
        }
        if has_notice { self.receive() } else { Ok(()) }
    }

    fn timeout(&self) -> Duration {
        let should_pass = self.is_packing
            || matches!(self.state, State::Freezing { .. } | State::Stopping | State::Flushing);
        let look = should_pass.then(|| (self.since.elapsed() / 2).clamp(FIRST_LOOK, RAREST_LOOK));
        let check = self.next_check.saturating_duration_since(Instant::now());
        let sandbox = self.sandbox.as_ref().filter(|_| self.state != State::Starting);
        let others = [look, self.streams.timeout(), sandbox.and_then(Sandbox::timeout)];
        others.into_iter().flatten().fold(check, Duration::min)
    }

    /// If no verdict is needed, the caller only hears of it, as long as it keeps up.
    fn take_connection(&mut self, port: Port) {
        let waits = self.judges_connections || self.unjudged > 0 || self.events.len() > MAX_UNHEARD;
        self.unjudged += usize::from(waits);
        (!waits).then(|| self.jail.relay.admit(true));
        self.events.push(Event::Connection { port, waits });
    }

    pub fn admit(&mut self, may_pass: bool) {
        self.unjudged = self.unjudged.saturating_sub(1);
        self.jail.relay.admit(may_pass);
        self.announce_network();
    }

    fn announce_network(&mut self) {
        self.jail.relay.take_failures().iter().for_each(|failure| self.note(failure));
        let denials =
            self.jail.relay.take_denials().into_iter().filter(|_| self.events.len() <= MAX_UNHEARD);
        denials.for_each(|denial| self.events.push(Event::Denied(denial)));
    }

    pub fn note(&mut self, words: &str) {
        match self.sandbox {
            Some(_) => self.events.push(Event::Note(words.into())),
            None => self.streams.note(words),
        }
    }

    pub fn judge(&mut self, verdict: Result<(), String>) {
        match &mut self.sandbox {
            Some(sandbox) => sandbox.judge(verdict),
            None => self.streams.judge(verdict),
        }
    }

    fn announce_output(&mut self) {
        self.streams.take_unannounced().for_each(|kind| self.events.push(Event::Output(kind)));
    }

    fn enter(&mut self, state: State) {
        (self.state, self.since) = (state, Instant::now());
    }

    /// Leaves a state that is over, and gives up on a PID 1 that holds one up.
    fn progress(&mut self) -> Result<()> {
        self.wants_suspend |= signals::take_suspend();
        let step = std::mem::replace(&mut self.last_look, Instant::now()).elapsed();
        if let Some(sandbox) = self.sandbox.as_mut().filter(|_| self.state != State::Starting) {
            let demand = sandbox.progress(&mut self.jail);
            self.outcome.output_bytes = sandbox.output_bytes;
            match demand? {
                Some(Ending::Limit(limit)) => self.meet(limit),
                ending => ending.into_iter().for_each(|ending| self.end(ending)),
            }
        }
        if self.wants_suspend && self.state == State::Running {
            self.enter(State::Freezing { for_caller: false });
        }
        if let State::Freezing { for_caller } = self.state {
            self.try_freezing(for_caller)?;
        }
        if self.state == State::Stopping
            && (self.init_lost.is_some() || self.jail.kill_programs()? && !self.is_packing)
        {
            self.drain();
            self.enter(State::Flushing);
        }
        let is_by_itself =
            matches!(self.outcome.ending, Some(Ending::Exited(_) | Ending::Finished) | None);
        if self.state == State::Flushing
            && self.since.elapsed() > if is_by_itself { LAST_WORDS } else { LAST_LOOKUP }
        {
            self.jail.relay.give_up_lookups();
            self.announce_network();
        }
        if self.state == State::Flushing
            && !self.sandbox.as_ref().is_some_and(Sandbox::has_commands)
            && (!self.jail.relay.has_outgoing() || self.since.elapsed() > LAST_WORDS)
        {
            self.enter(State::Stopped);
            self.announce_output();
            self.events.push(Event::Stopped);
        }
        if (self.state == State::Stopping || self.is_packing && self.outcome.ending.is_some())
            && !self.patience.lasts(self.init_activity(), step)
        {
            self.lose_init(INIT_STUCK);
        }
        if matches!(self.state, State::Frozen | State::Stopped) {
            self.suspend_if_wanted();
        }
        Ok(())
    }

    fn init_activity(&self) -> Activity {
        let has_unread = |pipe| rustix::io::ioctl_fionread(pipe).is_ok_and(|count| count > 0);
        match self.packed.as_ref().is_some_and(has_unread) {
            true => Activity::WaitsForUs,
            false if self.jail.is_init_idle() => Activity::Idle,
            false => Activity::Busy,
        }
    }

    fn suspend_if_wanted(&mut self) {
        if std::mem::take(&mut self.wants_suspend) {
            signals::suspend();
        }
    }

    pub fn freeze(&mut self) {
        match self.state {
            State::Running | State::Freezing { .. } => {
                self.enter(State::Freezing { for_caller: true })
            }
            State::Frozen => self.events.push(Event::Done(Ok(()))),
            _ => self.events.push(Event::Done(Err(anyhow!("the visit was ended")))),
        }
    }

    fn try_freezing(&mut self, for_caller: bool) -> Result<()> {
        let (has_freezer, waited) = (self.jail.has_freezer(), self.since.elapsed());
        let is_still = self.jail.freeze()? || !has_freezer && waited > SIGNAL_PATIENCE;
        if !is_still && waited < FREEZER_PATIENCE {
            return Ok(());
        }
        if !for_caller {
            self.suspend_if_wanted();
            return self.thaw();
        }
        self.enter(State::Frozen);
        self.drain();
        self.announce_output();
        self.measure()?;
        let stuck = || anyhow!("a process is stuck, and won't freeze");
        self.events.push(Event::Done(is_still.then_some(()).ok_or_else(stuck)));
        Ok(())
    }

    fn thaw(&mut self) -> Result<()> {
        self.enter(State::Running);
        self.deferred.drain(..).for_each(|call| self.events.push(Event::Call(call)));
        self.jail.thaw()
    }

    pub fn answer(&mut self) {
        let thawed = if self.state == State::Frozen { self.thaw() } else { Ok(()) };
        if self.outcome.ending.is_none()
            && let Err(error) = thawed.and_then(|()| self.jail.channel.send(&Order::Answer, &[]))
        {
            self.fail(&error);
        }
    }

    pub fn pack(&mut self, selection: Selection, from: OwnedFd, to: OwnedFd) {
        let order = || {
            self.init_lost.map_or(Ok(()), |why| Err(anyhow!(why)))?;
            ensure!(matches!(self.state, State::Frozen | State::Stopped), "the visit was ended");
            self.jail.channel.send(&Order::Pack(selection), &[to.as_fd()]).context(INIT_KILLED)
        };
        match order() {
            Ok(()) => {
                (self.is_packing, self.packed) = (true, Some(from));
                (self.patience, self.since) = (Patience::new(self.storage), Instant::now());
            }
            Err(error) => self.events.push(Event::Done(Err(error))),
        }
    }

    fn end_pack(&mut self, outcome: Result<()>) {
        (self.is_packing, self.packed) = (false, None);
        self.announce_output();
        self.events.push(Event::Done(outcome));
    }

    /// Takes all that the programs have written. They must not be running.
    fn drain(&mut self) {
        self.sandbox.iter_mut().for_each(Sandbox::drain);
        if let Err(error) = self.streams.drain() {
            self.streams.note(&format!("output is missing: {error:#}"));
        }
        if self.streams.is_over_limit() {
            // It was over the limit before it ended by itself.
            let ending = &mut self.outcome.ending;
            if matches!(ending, Some(Ending::Exited(_) | Ending::Finished)) {
                *ending = Some(Ending::Limit(Limit::Output));
            }
            self.meet(Limit::Output);
        }
    }

    /// Kills the programs now. PID 1 stays, to pack, if it has got as far as starting one.
    pub fn end(&mut self, ending: Ending) {
        if self.outcome.ending.is_some() {
            return;
        }
        self.sandbox.iter_mut().for_each(|sandbox| sandbox.end(&ending));
        (self.outcome.ending, self.outcome.wall_time) = (Some(ending), self.started.elapsed());
        let _ = self.jail.kill_programs();
        // Its `kill -1` is one that no fork outruns.
        let _ = self.jail.channel.send(&Order::Stop, &[]);
        self.events.push(Event::Ended);
        match self.state {
            State::Unpacking => {
                self.lose_init("the visit was ended before its files were unpacked")
            }
            State::Freezing { for_caller: true } => {
                self.events.push(Event::Done(Err(anyhow!("the visit was ended"))))
            }
            _ => {}
        }
        self.deferred.clear();
        self.patience = Patience::new(0);
        self.enter(State::Stopping);
    }

    fn fail(&mut self, error: &anyhow::Error) {
        if self.outcome.ending.is_some() {
            // Nothing may keep an ended visit from stopping.
            return self.lose_init(INIT_STUCK);
        }
        // The kernel may have killed PID 1 for want of memory.
        let _ = self.measure();
        self.end(Ending::Failed(format!("{error:#}")));
    }

    fn lose_init(&mut self, why: &'static str) {
        // One that has closed its socket is ending by itself, and its status tells how.
        if why != INIT_KILLED {
            self.jail.kill();
        }
        let why = *self.init_lost.get_or_insert(why);
        if self.is_packing {
            self.end_pack(Err(anyhow!(why)));
        }
    }

    pub fn was_cut_short(&self) -> bool {
        matches!(self.outcome.ending, Some(Ending::Failed(_)))
            && self.init_lost == Some(INIT_KILLED)
            && self.jail.was_killed()
    }

    pub fn outcome(&self) -> Outcome {
        let (outcome, is_over) = (self.outcome.clone(), self.outcome.ending.is_some());
        Outcome {
            wall_time: if is_over { outcome.wall_time } else { self.started.elapsed() },
            output_bytes: outcome.output_bytes + self.streams.bytes,
            traffic: self.jail.relay.traffic(),
            ..outcome
        }
    }

    /// Ends the jail, and adds to the outcome what shows only then.
    pub fn close(self) -> (Outcome, Streams) {
        let mut outcome = self.outcome();
        outcome.usage = Usage { disk: outcome.usage.disk, ..self.jail.end() };
        // What PID 1 spends on packing must not make the report contradict itself.
        if !outcome.limits_hit.contains(&Limit::CpuTime) {
            outcome.usage.cpu = outcome.usage.cpu.min(self.limits.cpu_time);
        }
        (outcome, self.streams)
    }
}
