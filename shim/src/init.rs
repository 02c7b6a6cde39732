//! PID 1: starts the program, reaps, serves the agent's socket and obeys the supervisor.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use dago_wire::control::{Channel, Notice, Order};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{DumpableBehavior, Pid, set_dumpable_behavior};

use crate::home::Home;
use crate::requests::Server;
use crate::{diagnose, granted, launch, processes, sys};

/// Runs `command`, or the agent's code if it is empty.
pub fn run(command: &[OsString]) -> Result<ExitCode> {
    // The agent has the same UID. This keeps it out of our memory and descriptors.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let channel = Channel::from(sys::control_socket()?);
    if let Err(error) = Init::start(&channel, command).and_then(Init::serve) {
        channel.send(&Notice::Failed(format!("{error:#}")), &[])?;
    }
    Ok(ExitCode::SUCCESS)
}

struct Init<'a> {
    channel: &'a Channel,
    children: File,
    home: Home,
    /// Only an agent has requests, and only while it runs.
    server: Option<Server>,
    program: Option<Pid>,
    name: OsString,
    cgroup: Option<File>,
    /// How the program ended, while `program` is the process that explains it.
    held_status: Option<i32>,
}

impl<'a> Init<'a> {
    fn start(channel: &'a Channel, command: &[OsString]) -> Result<Self> {
        let Some((Order::Start { interpreter, services, watched }, files)) = channel.receive()?
        else {
            bail!("the supervisor did not say start");
        };
        let mut files = files.into_iter().map(File::from);
        let mut home = Home::unpack(files.next().context("no archive came")?)?;
        let mailbox = files.next().context("no mailbox came")?;
        let children = sys::child_signals()?;
        let (mut program, server) = match command {
            [] => {
                home.mend()?;
                let mut program = launch::agent(interpreter.as_deref())?;
                granted::provide(&services, &mut program)
                    .context("can't add the granted commands")?;
                (program, Some(Server::bind(mailbox, watched)?))
            }
            [name, arguments @ ..] => (launch::command(name, arguments)?, None),
        };
        let (name, cgroup) = (program.get_program().to_owned(), files.next());
        let role = if command.is_empty() { "interpreter" } else { "program" };
        let program = match launch::spawn(&mut program, role, cgroup.as_ref())? {
            Ok(pid) => Some(pid),
            Err(status) => channel.send(&Notice::Exited(status << 8), &[]).map(|()| None)?,
        };
        Ok(Self { channel, children, home, server, program, name, cgroup, held_status: None })
    }

    fn serve(mut self) -> Result<()> {
        loop {
            let mut interests = vec![
                PollFd::new(self.channel, PollFlags::IN),
                PollFd::new(&self.children, PollFlags::IN),
            ];
            interests.extend(self.server.iter().flat_map(Server::interests));
            retry_on_intr(|| poll(&mut interests, None))?;
            if !interests[0].revents().is_empty() {
                let Some((order, files)) = self.channel.receive()? else { return Ok(()) };
                self.obey(order, files)?;
            }
            if self.children.read(&mut [0; 1024]).is_ok()
                && let Some(status) = processes::reap(self.program)
            {
                self.ended(status)?;
            }
            if let Some(request) = self.server.as_mut().map(Server::serve).transpose()?.flatten() {
                self.channel.send(&Notice::Request(request), &[])?;
            }
        }
    }

    fn ended(&mut self, status: i32) -> Result<()> {
        self.program = None;
        let may_be_frozen = self.server.as_ref().is_some_and(Server::is_waiting);
        if self.held_status.is_none() && !may_be_frozen && diagnose::is_suspect(&self.name, status)
        {
            // What it left running must not act, or leave the host, after its end.
            processes::stop();
            self.server = None;
            self.program = launch::explain(&self.name, self.cgroup.take());
        }
        let status = *self.held_status.get_or_insert(status);
        match self.program {
            Some(_) => Ok(()),
            None => self.channel.send(&Notice::Exited(status), &[]),
        }
    }

    fn obey(&mut self, order: Order, mut files: Vec<OwnedFd>) -> Result<()> {
        let done = Notice::Done { warning: None, overflowed: false };
        match order {
            Order::Build | Order::Start { .. } => bail!("the supervisor said start twice"),
            Order::Signal(signal) => {
                self.program.inspect(|group| sys::kill(-group.as_raw_pid(), signal));
            }
            Order::Freeze => {
                processes::freeze();
                self.channel.send(&done, &[])?;
            }
            Order::Thaw => processes::thaw(),
            Order::Stop => {
                processes::stop();
                (self.program, self.server) = (None, None);
                self.channel.send(&done, &[])?;
            }
            Order::Pack(selection) => {
                let pipe = files.pop().context("no pipe came")?;
                let packed = self.home.pack(selection, pipe.into(), self.program.is_none());
                let notice = packed.unwrap_or_else(|error| Notice::Failed(format!("{error:#}")));
                self.channel.send(&notice, &[])?;
            }
            Order::Answer => self.server.iter_mut().try_for_each(Server::pass_answer)?,
            Order::Deny(reason) => self.server.iter_mut().for_each(|server| server.deny(&reason)),
        }
        Ok(())
    }
}
