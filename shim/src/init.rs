//! PID 1: starts programs, reaps, serves an agent's socket and obeys the supervisor.
//!
//! Everything in the jail can change the home under it, so it must not wait on a file there, nor
//! follow a link.

use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use dago_sys::{Reaped, signals};
use dago_wire::control::{self, Agent, Channel, ExecId, Exit, Notice, Order, StartFailure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{DumpableBehavior, WaitOptions, set_dumpable_behavior, wait};

use crate::home::Home;
use crate::oom::Score;
use crate::requests::Server;
use crate::resolver::Resolver;
use crate::spawn::Program;
use crate::{granted, packer};

pub fn run() -> Result<ExitCode> {
    let score = Score::open().context("can't read /proc/self/oom_score_adj")?;
    // The programs have the same UID. This keeps them out of our memory and descriptors.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let channel = Channel::from(dago_sys::inherited(control::DESCRIPTOR)?);
    let (home, programs) = Default::default();
    let init = Init {
        channel: &channel,
        score,
        home,
        agent: None,
        server: None,
        resolver: None,
        programs,
        is_sandbox: false,
        is_stopped: false,
    };
    if let Err(error) = init.serve() {
        channel.send(&Notice::Failed(format!("{error:#}")), &[])?;
    }
    Ok(ExitCode::SUCCESS)
}

struct Init<'a> {
    channel: &'a Channel,
    score: Score,
    home: Home,
    agent: Option<Agent>,
    /// Only an agent or a sandbox has requests, and only while it runs.
    server: Option<Server>,
    resolver: Option<Resolver>,
    programs: Vec<(ExecId, Program)>,
    is_sandbox: bool,
    is_stopped: bool,
}

impl Init<'_> {
    fn serve(mut self) -> Result<()> {
        let mut children = signals::of_children()?;
        loop {
            let mut interests = vec![
                PollFd::new(self.channel, PollFlags::IN),
                PollFd::new(&children, PollFlags::IN),
            ];
            interests.extend(self.server.iter().flat_map(Server::interests));
            interests.extend(self.resolver.iter().filter_map(Resolver::interest));
            retry_on_intr(|| poll(&mut interests, None))?;
            if !interests[0].revents().is_empty() {
                let Some((order, files)) = self.channel.receive()? else { return Ok(()) };
                self.obey(order, files)?;
            }
            if let Some(question) = self.resolver.as_mut().and_then(Resolver::receive) {
                self.channel.send_or_wait(&question, &[])?;
            }
            if children.read(&mut [0; 1024]).is_ok() {
                while let Some(child) = dago_sys::reap() {
                    self.reaped(&child)?;
                }
            }
            if self.server.as_mut().map_or(Ok(false), Server::serve)? {
                self.channel.send_or_wait(&Notice::Request, &[])?;
            }
        }
    }

    fn reaped(&mut self, child: &Reaped) -> Result<()> {
        let Some(index) = self.programs.iter().position(|(_, one)| one.pid == child.pid) else {
            return Ok(());
        };
        let (id, program) = &mut self.programs[index];
        let (id, exit) = (*id, program.ended(child));
        let may_be_frozen = self.server.as_ref().is_some_and(Server::is_waiting);
        if program.needs_explaining() && !may_be_frozen && !self.is_stopped {
            if program.is_last() {
                // What it left running must not act, or leave the host, after its end.
                stop_all();
                self.end_server();
            }
            if self.programs[index].1.explain(&self.score).is_ok() {
                return Ok(());
            }
        }
        self.programs.swap_remove(index);
        self.channel.send_or_wait(&Notice::Exited(id, exit), &[])
    }

    fn end_server(&mut self) {
        self.server.take().iter_mut().for_each(|server| server.state.tidy());
    }

    fn spawn(&mut self, id: ExecId, files: impl Iterator<Item = File>) -> Result<()> {
        match Program::spawn(files, self.agent.as_ref(), &self.score) {
            Ok((program, pipes)) => {
                self.programs.push((id, program));
                let pipes: Vec<_> = pipes.iter().map(AsFd::as_fd).collect();
                self.channel.send_or_wait(&Notice::Spawned(id), &pipes)
            }
            Err(error) if self.is_sandbox => {
                let failure = Some(StartFailure::Jail(format!("{error:#}")));
                let exit = Exit { failure, ..Exit::default() };
                self.channel.send_or_wait(&Notice::Exited(id, exit), &[])
            }
            Err(error) => Err(error),
        }
    }

    fn obey(&mut self, order: Order, files: Vec<OwnedFd>) -> Result<()> {
        let mut files = files.into_iter().map(File::from);
        let mut file = || files.next().context("too few descriptors came");
        match order {
            Order::Build => bail!("the supervisor said build twice"),
            Order::Unpack => {
                self.home = Home::unpack(file()?)?;
                self.channel
                    .send_or_wait(&Notice::Done { warning: None, overflowed: false }, &[])?;
            }
            Order::Serve(agent) => {
                self.home.mend()?;
                self.server = Some(Server::bind(file()?, agent.watched.clone())?);
                self.agent = Some(agent);
            }
            Order::ServeSandbox(agent) => {
                granted::provide_to_sandbox(&agent.services).context("can't add the commands")?;
                self.server = Some(Server::bind(file()?, agent.watched)?);
                self.is_sandbox = true;
                self.channel
                    .send_or_wait(&Notice::Done { warning: None, overflowed: false }, &[])?;
            }
            Order::Spawn(id) => self.spawn(id, files)?,
            Order::Signal(id, signal) => {
                let found = self.programs.iter().find(|(known, _)| *known == id);
                found.inspect(|(_, program)| program.signal(signal));
            }
            Order::SignalAll(signal) => signals::send(-1, signal),
            Order::Resolve => self.resolver = Some(Resolver::new(file()?.into())),
            Order::Reply(to, question, answer) => {
                self.resolver.iter_mut().for_each(|resolver| resolver.reply(to, &question, answer));
            }
            Order::Stop => {
                signals::send(-1, libc::SIGKILL);
                self.end_server();
                self.is_stopped = true;
            }
            Order::Pack(selection) => {
                self.server.iter_mut().for_each(|server| server.state.tidy());
                let packed = packer::pack(&self.home, selection, file()?, self.is_stopped);
                let notice = packed.unwrap_or_else(|error| Notice::Failed(format!("{error:#}")));
                self.channel.send_or_wait(&notice, &[])?;
            }
            Order::Answer => self.server.iter_mut().try_for_each(Server::pass_answer)?,
        }
        Ok(())
    }
}

/// Kills and reaps every other process, so that their places are free.
fn stop_all() {
    signals::send(-1, libc::SIGKILL);
    while wait(WaitOptions::empty()).is_ok() {}
}
