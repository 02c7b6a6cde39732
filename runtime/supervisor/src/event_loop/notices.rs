//! What the loop does with each notice from PID 1, which it believes about nothing but a program's end.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use anyhow::{Result, anyhow, bail};
use dago_agent::Limit;
use dago_jail::Pipes;
use dago_sys::signals;
use dago_wire::control::{Notice, Order, StartFailure};

use super::{INIT_KILLED, INIT_STUCK, Loop, State};
use crate::{Ending, Event};

impl Loop {
    /// Takes one notice from PID 1.
    pub(super) fn receive(&mut self) -> Result<()> {
        let received = self.jail.channel.receive();
        let Some((notice, files)) = received.inspect_err(|_| self.lose_init(INIT_STUCK))? else {
            self.lose_init(INIT_KILLED);
            bail!(INIT_KILLED);
        };
        if let Notice::Question(from, question) = notice {
            let answer = self.jail.relay.answer(&question);
            self.announce_network();
            // Only a PID 1 that asks more than it should can have no room for it.
            let _ = self.jail.channel.send(&Order::Reply(from, question, answer), &[]);
            return Ok(());
        }
        if matches!(notice, Notice::Exited(..)) && self.outcome.ending.is_none() {
            self.jail.settle_disk()?;
            if !self.jail.is_disk_settled() {
                self.next_check = self.next_check.min(Instant::now() + self.jail.next_measure());
                self.unsettled.push(notice);
                return Ok(());
            }
        }
        self.take(notice, files)
    }

    pub(super) fn take(&mut self, notice: Notice, files: Vec<OwnedFd>) -> Result<()> {
        if self.sandbox.is_some() {
            return self.receive_for_sandbox(notice, files);
        }
        match (notice, self.state) {
            (Notice::Done { warning, overflowed }, _) if self.is_packing => {
                self.outcome.limits_hit.extend(overflowed.then_some(Limit::Storage));
                warning.iter().for_each(|warning| self.streams.note(warning));
                self.end_pack(Ok(()));
            }
            (Notice::Failed(why), _) if self.is_packing => self.end_pack(Err(anyhow!(why))),
            (Notice::Failed(why), _) => bail!(why),
            (Notice::Done { .. }, State::Unpacking) => {
                if let Some((agent, mailbox)) = self.agent.take() {
                    // If PID 1 fails at this, its notice says why.
                    let _ = self.jail.channel.send(&Order::Serve(agent), &[mailbox.as_fd()]);
                }
                self.program = self.jail.spawn(&self.exec).ok();
                self.enter(State::Starting);
            }
            (Notice::Spawned(id), state)
                if self.program == Some(id) && !self.outcome.has_started =>
            {
                self.streams.connect(Pipes::open(files)?, !self.exec.command.is_empty());
                self.outcome.has_started = true;
                if state == State::Starting {
                    self.enter(State::Running);
                }
            }
            (_, _) if self.outcome.ending.is_some() => {}
            (Notice::Request, _) => self.events.push(Event::Request),
            (Notice::Exited(id, exit), _) if self.program == Some(id) => {
                // A limit that it has met comes first.
                self.jail.note_exit(&exit);
                self.measure()?;
                self.end(match (signals::interrupt(), exit.failure.clone()) {
                    (Some(signal), _) => Ending::Interrupted(signal),
                    (None, Some(StartFailure::Jail(why))) => Ending::Failed(why),
                    (None, _) => Ending::Exited(exit.clone()),
                });
                self.outcome.has_started &= exit.failure.is_none();
            }
            _ => bail!("the jail's PID 1 spoke out of turn"),
        }
        Ok(())
    }

    fn receive_for_sandbox(&mut self, notice: Notice, files: Vec<OwnedFd>) -> Result<()> {
        if let Notice::Exited(_, exit) = &notice {
            (exit.status != 0).then(|| self.jail.note_failure());
            // A limit that it has met comes first.
            self.measure()?;
        }
        let Some(sandbox) = self.sandbox.as_mut().filter(|_| self.outcome.ending.is_none()) else {
            return Ok(());
        };
        match (notice, self.state) {
            (Notice::Done { .. }, State::Starting) => {
                sandbox.open();
                self.outcome.has_started = true;
                self.enter(State::Running);
            }
            (Notice::Spawned(id), _) => sandbox.spawned(id, files)?,
            (Notice::Exited(id, exit), _) => sandbox.exited(&mut self.jail, id, exit)?,
            (Notice::Request, _) => self.events.push(Event::Request),
            (Notice::Failed(why), _) => bail!(why),
            _ => bail!("the jail's PID 1 spoke out of turn"),
        }
        Ok(())
    }
}
