//! What the supervisor has PID 1 do: freeze, stop and pack.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use dago_wire::control::{Notice, Order, Selection};
use rustix::event::{PollFd, PollFlags};

use super::Visit;
use super::ending::Ending;
use crate::agent::archive::Contents;
use crate::agent::{Limit, scan};
use crate::units::Size;
use crate::wait::{self, Timed};

/// How long PID 1 may stay silent when it has an order. It may have a hundredth of a core.
const PATIENCE: Duration = Duration::from_secs(60);
/// How long we go on relaying what the program sent just before its end.
const LAST_WORDS: Duration = Duration::from_secs(5);

impl Visit<'_> {
    fn await_answer(&mut self) -> Result<()> {
        let start = Instant::now();
        while start.elapsed() < PATIENCE {
            let mut interests = vec![PollFd::new(&self.jail.channel, PollFlags::IN)];
            interests.extend(self.jail.calls.iter().map(|calls| PollFd::new(calls, PollFlags::IN)));
            wait::poll(&mut interests, Duration::from_secs(1))?;
            let has_notice = !interests[0].revents().is_empty();
            self.hear_all()?;
            if has_notice && let Some(answer) = self.receive()? {
                if let Notice::Done { warning: Some(warning), overflowed } = answer {
                    self.limits_hit.extend(overflowed.then_some(Limit::Storage));
                    self.streams.note(&warning);
                }
                return Ok(());
            }
        }
        bail!("the jail's PID 1 does not answer")
    }

    fn order(&mut self, order: &Order) -> Result<()> {
        self.jail.channel.send(order, &[])?;
        self.await_answer()
    }

    pub(super) fn freeze(&mut self) -> Result<()> {
        if self.jail.freeze(true)? { Ok(()) } else { self.order(&Order::Freeze) }
    }

    pub(super) fn thaw(&mut self) -> Result<()> {
        if self.jail.freeze(false)? { Ok(()) } else { self.jail.channel.send(&Order::Thaw, &[]) }
    }

    /// Holds the agent still, with all its output passed on, so that it can be packed.
    pub fn pause(&mut self) -> Result<()> {
        // A process whose call we hold can't be frozen.
        self.judge_calls();
        self.freeze()?;
        self.drain()?;
        self.next_check = Instant::now();
        self.watch()?;
        self.streams.require_stored()
    }

    /// Tells the agent why its request failed, and lets it go on.
    pub fn deny(&mut self, why: &anyhow::Error) {
        let why = Order::Deny(format!("{why:#}").chars().take(2000).collect());
        if self.ending.is_none()
            && let Err(error) = self.thaw().and_then(|()| self.jail.channel.send(&why, &[]))
        {
            self.fail(&error);
        }
    }

    /// Ends the agent's processes. PID 1 stays, to pack. A visit that had not ended ends well.
    pub fn stop(&mut self) {
        self.end(Ending::Exited(0));
        if std::mem::replace(&mut self.is_stopped, true) {
            return;
        }
        if self.order(&Order::Stop).is_err() {
            self.jail.kill();
        }
        self.judge_calls();
        if let Err(error) = self.drain() {
            self.streams.note(&format!("output is missing: {error:#}"));
        }
        if self.streams.is_over_limit() {
            self.limits_hit.insert(Limit::Output);
            if let Some((ending @ Ending::Exited(_), _)) = &mut self.ending {
                *ending = Ending::Limit(Limit::Output);
            }
        }
        let start = Instant::now();
        while self.jail.relay.has_outgoing() && start.elapsed() < LAST_WORDS {
            let mut interests: Vec<_> = self.jail.relay.interests().collect();
            let _ = wait::poll(&mut interests, LAST_WORDS / 10);
            let ready: Vec<bool> = interests.iter().map(|one| !one.revents().is_empty()).collect();
            self.jail.relay.advance(ready.into_iter());
            self.judge_connections();
        }
    }

    /// Has PID 1 pack the home, and writes it to `archive` through the scanner.
    pub fn pack(&mut self, selection: Selection, archive: &File) -> Result<Contents> {
        let (from, to) = rustix::pipe::pipe_with(rustix::pipe::PipeFlags::CLOEXEC)?;
        let order = self.jail.channel.send(&Order::Pack(selection), &[to.as_fd()]);
        order.map_err(|_| anyhow!("the jail's PID 1 is gone"))?;
        drop(to);
        // The tmpfs bounds its pages and its inodes apart, and the scanner counts both.
        let storage = Size(2 * self.plan.jail.storage.0);
        let (from, running) = (File::from(from), self.ending.is_none());
        let watch =
            &mut || if running { self.watch() } else { self.hear_all().map_err(io::Error::other) };
        let contents =
            scan::scan(Timed { file: &from, patience: PATIENCE, watch }, archive, storage);
        // If we stopped reading early, this makes PID 1 stop writing.
        drop(from);
        match (contents, self.await_answer()) {
            (Ok(contents), answer) => answer.map(|()| contents),
            (Err(_), Err(its)) if !its.to_string().contains("Broken pipe") => Err(its),
            (Err(ours), _) => Err(ours),
        }
    }
}
