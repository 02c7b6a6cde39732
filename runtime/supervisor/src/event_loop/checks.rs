//! When the loop looks at the limits, the kill mark and the signals, and what it does about them.

use std::time::{Duration, Instant};

use anyhow::Result;
use dago_agent::Limit;
use dago_sys::signals;
use dago_wire::control::Order;

use super::{Loop, RAREST_LOOK};
use crate::{Ending, Remaining, limits};

/// How long a program has to end by itself after Ctrl-C.
const GRACE: Duration = Duration::from_secs(1);
/// How often a sandbox is looked at that has no program, and so can use nothing.
const EMPTY_LOOK: Duration = Duration::from_secs(10);

impl Loop {
    /// Ends the visit if a limit is met, or if somebody wants it ended.
    pub(super) fn check(&mut self) -> Result<()> {
        let now = Instant::now();
        let is_idle = self.sandbox.as_ref().is_some_and(|sandbox| !sandbox.has_commands());
        if self.is_empty && (!is_idle || self.outcome.ending.is_some()) {
            self.is_empty = false;
            self.next_check = self.next_check.min(now + self.jail.next_measure());
        }
        let is_due = now >= self.next_check;
        if is_due {
            self.next_check = now + RAREST_LOOK;
        }
        if self.outcome.ending.is_some() {
            // PID 1 may stay to pack, but nothing that it starts may.
            return is_due.then(|| self.jail.kill_programs()).transpose().map(drop);
        }
        if self.streams.is_over_limit() {
            self.meet(Limit::Output);
        }
        if is_due {
            self.measure()?;
            if self.jail.is_disk_settled() {
                std::mem::take(&mut self.unsettled)
                    .into_iter()
                    .try_for_each(|one| self.take(one, Vec::new()))?;
            }
            if self.kill_mark.as_ref().is_some_and(|mark| mark.exists()) {
                self.end(Ending::Killed);
            }
            self.is_empty = is_idle && self.jail.is_empty() && self.kill_mark.is_none();
            let longest = if self.is_empty { EMPTY_LOOK } else { self.jail.next_measure() };
            let interval =
                self.limits.interval(&self.outcome.usage, self.started.elapsed(), longest);
            self.next_check = Instant::now() + interval;
        }
        if let Some(signal) = signals::interrupt() {
            if let (None, Some(program)) = (self.interrupted, self.program) {
                self.jail.channel.send(&Order::Signal(program, signal), &[])?;
            }
            let deadline = *self.interrupted.get_or_insert(now) + GRACE;
            self.next_check = self.next_check.min(deadline.max(now + RAREST_LOOK));
            if now >= deadline || self.program.is_none() {
                self.end(Ending::Interrupted(signal));
            }
        }
        Ok(())
    }

    pub(super) fn measure(&mut self) -> Result<()> {
        if self.outcome.ending.is_none() {
            self.outcome.usage = self.jail.measure()?.clone();
            if let Some(sandbox) = &mut self.sandbox {
                self.outcome.usage.out_of_memory =
                    !sandbox.bear(&mut self.jail, &self.outcome.usage)?;
            }
            self.limits
                .met(&self.outcome.usage, self.started.elapsed())
                .for_each(|limit| self.meet(limit));
        }
        Ok(())
    }

    /// Notes a limit for the report, and ends the visit if it is of that kind.
    pub fn meet(&mut self, limit: Limit) {
        self.outcome.limits_hit.insert(limit);
        if limits::is_fatal(limit) {
            self.end(Ending::Limit(limit));
        }
    }

    pub fn remaining(&mut self) -> Result<Remaining> {
        self.measure()?;
        let (memory, storage) = self.jail.room()?;
        Ok(Remaining {
            cpu_time: self.limits.cpu_time.saturating_sub(self.outcome.usage.cpu),
            wall_time: self.limits.wall_time.saturating_sub(self.started.elapsed()),
            memory,
            storage,
        })
    }
}
