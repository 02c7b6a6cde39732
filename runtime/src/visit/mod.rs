//! The supervisor of one visit: a [`Plan`] in, a [`Report`] out.
//!
//! It is one poll loop in one thread, under the account's UID. It never unpacks an archive, and
//! takes nothing that PID 1 says about limits on trust.

mod calls;
mod denials;
mod ending;
mod environment;
mod events;
mod guard;
mod orders;
mod streams;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use dago_wire::control::{Notice, Order};
pub use dago_wire::control::{Request, Selection};
use rustix::event::{PollFd, PollFlags};
use serde_json::json;

use self::ending::Ending;
use self::environment::environment;
pub use self::guard::Denied;
use self::guard::Guard;
pub use self::streams::Output;
use self::streams::Streams;
use crate::agent::archive::{Papers, in_memory};
use crate::agent::{Envelope, Id, Key, Limit, Reason, Report};
use crate::audit::Kind;
use crate::enforce::{Event, names};
use crate::jail::{Call, Held, Jail, Machine, Program, Protection, Usage};
use crate::policy::{Host, Plan, Standing};
use crate::sys::signals;
use crate::wait;

/// How long a program has to end by itself after Ctrl-C.
const GRACE: Duration = Duration::from_secs(1);

/// What is to run.
pub struct Job<'a> {
    pub host: &'a Host,
    pub standing: &'a Standing,
    /// The key that delivered it. A local run has none.
    pub sender: Option<Key>,
    pub envelope: &'a Envelope,
    pub papers: &'a Papers,
    pub archive: &'a File,
    pub attempt: u32,
    /// The visit is killed as soon as this file exists.
    pub kill_mark: Option<PathBuf>,
}

pub struct Visit<'a> {
    plan: &'a Plan,
    jail: Jail,
    streams: Streams,
    id: Id,
    missing: Vec<Protection>,
    kill_mark: Option<PathBuf>,
    started: Instant,
    next_check: Instant,
    interrupted: Option<Instant>,
    usage: Usage,
    limits_hit: BTreeSet<Limit>,
    /// How it ended, and after how long. The first cause stands.
    ending: Option<(Ending, Duration)>,
    /// A request that came while we waited for something else.
    request: Option<Request>,
    /// Holds a call, and then its answer.
    mailbox: File,
    is_stopped: bool,
    pub guard: Guard,
    /// System calls that the mechanisms have yet to see, each with its caller if that waits.
    unjudged: VecDeque<(Event, Option<Held>)>,
    /// The watched calls, as events name them.
    call_names: BTreeMap<Call, String>,
}

impl<'a> Visit<'a> {
    pub fn start(plan: &'a Plan, machine: &Machine, job: Job, output: Output) -> Result<Self> {
        let program = Program {
            command: &job.envelope.command,
            environment: environment(plan, &job),
            one_output: output.is_one_file() && !plan.rules.watches(names::OUTPUT),
        };
        let mut guard = Guard::new(plan, &job)?;
        let (jail, pipes) = Jail::build(&plan.jail, machine, &program)?;
        ensure!(
            jail.calls.is_some() || !plan.rules.watches(names::DENIED),
            "a mechanism watches denials, which takes a seccomp listener; a container that has its \
             own allows no other"
        );
        guard.audit.subject.uid = Some(jail.uid());
        let detail = json!({"name": job.envelope.name, "attempt": job.attempt, "observed": jail.calls.is_some()});
        guard.audit.require(Kind::Start, detail)?;
        let mut streams =
            Streams::new(pipes, output, plan.max_output, !job.envelope.command.is_empty());
        if plan.rules.watches(names::OUTPUT) {
            streams.gate();
        }
        let watched = names::AT_HOME.into_iter().filter(|name| plan.rules.watches(name));
        let watched = watched.map(str::to_owned).collect();
        let call_name = |&call: &Call| (call, format!("{}{call}", names::SYS));
        let services = plan.services.iter().map(|(name, service)| (name.clone(), service.stdin));
        let interpreter = job.papers.manifest.interpreter.clone();
        let mailbox = in_memory()?;
        jail.start(
            &Order::Start { interpreter, services: services.collect(), watched },
            job.archive,
            &mailbox,
        )?;
        let started = Instant::now();
        Ok(Self {
            next_check: started + jail.next_measure().min(plan.cpu_time.0).min(plan.wall_time.0),
            plan,
            jail,
            streams,
            id: job.envelope.id(),
            missing: machine.missing.iter().map(|missing| missing.protection).collect(),
            kill_mark: job.kill_mark,
            started,
            interrupted: None,
            usage: Usage::default(),
            limits_hit: BTreeSet::new(),
            ending: None,
            request: None,
            mailbox,
            is_stopped: false,
            guard,
            unjudged: VecDeque::new(),
            call_names: plan.jail.watched.iter().map(call_name).collect(),
        })
    }

    /// Runs until the agent asks to leave, or (`None`) until the visit is over.
    pub fn run(&mut self) -> Option<Request> {
        signals::catch_suspend(true);
        while self.ending.is_none() && self.request.is_none() {
            if let Err(error) = self.turn(&[]) {
                self.fail(&error);
            }
        }
        signals::catch_suspend(false);
        self.request.take().filter(|_| self.ending.is_none())
    }

    /// Waits until there is something to do, or one of `others` can be read, and does it.
    fn turn(&mut self, others: &[BorrowedFd]) -> Result<()> {
        let mut interests = vec![PollFd::new(&self.jail.channel, PollFlags::IN)];
        interests.extend(self.jail.calls.iter().map(|calls| PollFd::new(calls, PollFlags::IN)));
        interests.extend(self.streams.interests());
        interests.extend(others.iter().map(|file| PollFd::new(file, PollFlags::IN)));
        let first_of_relay = interests.len();
        interests.extend(self.jail.relay.interests());
        let timeout = self.next_check.saturating_duration_since(Instant::now());
        wait::poll(
            &mut interests,
            if self.unjudged.is_empty() { timeout } else { Duration::ZERO },
        )?;
        let has_call = self.jail.calls.is_some() && interests[1].revents().contains(PollFlags::IN);
        let ready: Vec<bool> = interests.iter().map(|one| !one.revents().is_empty()).collect();

        self.jail.relay.advance(ready[first_of_relay..].iter().copied());
        self.judge_connections();
        self.jail.relay.take_failures().iter().for_each(|failure| self.streams.note(failure));
        self.streams.advance()?;
        // Output first: it was written before the call or the request that comes with it.
        self.judge_output();
        if has_call {
            self.hear()?;
        }
        self.judge_calls();
        if ready[0] {
            self.receive()?;
        }
        if signals::take_suspend() {
            self.freeze()?;
            let _ = nix::sys::signal::raise(nix::sys::signal::SIGSTOP);
            self.thaw()?;
        }
        self.check()
    }

    /// Takes one notice. Returns it if it answers an order.
    fn receive(&mut self) -> Result<Option<Notice>> {
        match self.jail.channel.receive()?.context("the jail's PID 1 was killed")?.0 {
            Notice::Request(request) => self.request = Some(request),
            Notice::Exited(status) => {
                // A limit that made it fail comes first.
                self.measure()?;
                self.end(signals::interrupt().map_or(Ending::Exited(status), Ending::Interrupted));
            }
            Notice::Failed(why) => bail!(why),
            answer => return Ok(Some(answer)),
        }
        Ok(None)
    }

    /// Ends the visit if a limit is met, or if somebody wants it ended.
    fn check(&mut self) -> Result<()> {
        if let Some(signal) = signals::interrupt() {
            if self.interrupted.is_none() {
                self.jail.channel.send(&Order::Signal(signal), &[])?;
            }
            if self.interrupted.get_or_insert_with(Instant::now).elapsed() > GRACE {
                self.end(Ending::Interrupted(signal));
            }
        }
        if self.streams.is_over_limit() {
            self.meet(Limit::Output);
        }
        if Instant::now() < self.next_check {
            return Ok(());
        }
        self.measure()?;
        let wall_left = self.plan.wall_time.0.saturating_sub(self.started.elapsed());
        if wall_left.is_zero() {
            self.meet(Limit::WallTime);
        }
        if self.kill_mark.as_ref().is_some_and(|mark| mark.exists()) {
            self.end(Ending::Killed);
        }
        let cpu_left = self.plan.cpu_time.0.saturating_sub(self.usage.cpu)
            / (self.plan.jail.cpu.0.ceil() as u32).max(2);
        let interval = self.jail.next_measure().min(cpu_left.max(Duration::from_millis(5)));
        self.next_check = Instant::now() + interval.min(wall_left);
        Ok(())
    }

    fn measure(&mut self) -> Result<()> {
        self.usage = self.jail.measure()?.clone();
        let Usage { out_of_memory, out_of_pids, out_of_storage, cpu, .. } = self.usage;
        for (is_met, limit) in [
            (out_of_memory, Limit::Memory),
            (cpu >= self.plan.cpu_time.0, Limit::CpuTime),
            (out_of_pids, Limit::Pids),
            (out_of_storage, Limit::Storage),
        ] {
            if is_met {
                self.meet(limit);
            }
        }
        Ok(())
    }

    /// Notes a limit for the report, and ends the visit if it is of that kind.
    pub fn meet(&mut self, limit: Limit) {
        self.limits_hit.insert(limit);
        if !matches!(limit, Limit::Pids | Limit::Storage | Limit::MaxHops) {
            self.end(Ending::Limit(limit));
        }
    }

    fn end(&mut self, ending: Ending) {
        self.ending.get_or_insert((ending, self.started.elapsed()));
    }

    fn fail(&mut self, error: &anyhow::Error) {
        // The kernel may have killed PID 1 for want of memory.
        let _ = self.measure();
        self.end(Ending::Failed(format!("{error:#}")));
    }

    /// Keeps the limits in force while the caller waits for something else. Fails once the visit
    /// is over.
    pub fn watch(&mut self) -> io::Result<()> {
        if let Err(error) = self.hear_all().and_then(|()| self.check()) {
            self.fail(&error);
        }
        self.ending.as_ref().map_or(Ok(()), |_| Err(io::Error::other("the visit was ended")))
    }

    pub fn plan(&self) -> &'a Plan {
        self.plan
    }

    /// Whether it is over only because its PID 1 was killed from outside, which is as a crash.
    pub fn was_cut_short(&self) -> bool {
        matches!(self.ending, Some((Ending::Failed(_), _))) && self.jail.was_killed()
    }

    /// DAGO's own words, into the agent's output.
    pub fn note(&mut self, words: &str) {
        self.streams.note(words);
        self.judge_output();
    }

    /// The report so far. If the visit has not ended, it is that of one that moves on.
    pub fn report(&self) -> Report {
        let report = Report {
            id: Some(self.id.clone()),
            host: self.plan.jail.hostname.clone(),
            uid: Some(self.jail.uid()),
            reason: Reason::Moved,
            exit_status: 0,
            signal: None,
            message: None,
            limits_hit: self.limits_hit.iter().copied().collect(),
            cpu_seconds: seconds(self.usage.cpu),
            peak_memory_bytes: self.usage.peak_memory,
            wall_seconds: seconds(
                self.ending.as_ref().map_or(self.started.elapsed(), |(_, after)| *after),
            ),
            missing: self.missing.clone(),
        };
        match &self.ending {
            Some((ending, _)) => ending.describe(report, self.plan),
            None => report,
        }
    }

    /// Takes the jail down, then waits until all output has been taken.
    pub fn finish(mut self) -> Report {
        self.judge_output();
        let ([sent, received], output) = (self.jail.relay.carried, self.streams.bytes);
        let report = self.report();
        let usage = self.jail.end();
        let report = Report {
            cpu_seconds: seconds(usage.cpu),
            peak_memory_bytes: usage.peak_memory,
            ..report
        };
        let mut detail =
            json!({"output_bytes": output, "sent_bytes": sent, "received_bytes": received});
        let facts = json!(report).as_object().cloned().into_iter().flatten();
        for (key, value) in facts.filter(|(key, _)| !["id", "host", "uid"].contains(&key.as_str()))
        {
            detail[key] = value;
        }
        self.guard.audit.settle();
        self.guard.audit.record(Kind::End, detail);
        self.streams.flush();
        report
    }
}

fn seconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e6
}
