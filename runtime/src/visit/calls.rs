//! Requests that the agent stays for. They and their answers pass through the mailbox.

use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use anyhow::{Result, ensure};
use dago_wire::control::Order;
use rustix::event::{PollFd, PollFlags};

use super::Visit;
use crate::wait;

/// What the limits have left.
pub struct Remaining {
    pub cpu_time: Duration,
    pub wall_time: Duration,
    pub memory: u64,
    pub storage: u64,
}

impl Visit<'_> {
    /// The request that PID 1 has announced.
    pub fn call(&self) -> Result<Vec<u8>> {
        let length = self.mailbox.metadata()?.len();
        ensure!(length <= dago_wire::data::MAX_BYTES as u64, "a request may be 16MiB at most");
        let mut request = vec![0; length as usize];
        self.mailbox.read_exact_at(&mut request, 0)?;
        Ok(request)
    }

    pub fn answer(&mut self, answer: Result<Vec<u8>>) {
        let bytes = match answer {
            Ok(body) => [b"+", &body[..]].concat(),
            Err(why) => format!("-{:.2000}", format!("{why:#}")).into(),
        };
        let written = self.mailbox.set_len(0).and_then(|()| self.mailbox.write_all_at(&bytes, 0));
        if self.ending.is_none()
            && let Err(error) = written
                .map_err(Into::into)
                .and_then(|()| self.jail.channel.send(&Order::Answer, &[]))
        {
            self.fail(&error);
        }
    }

    /// Supervises until one of `files` can be read, or for a moment.
    ///
    /// The end of the visit is no error: an agent must not be able to cut a transaction short.
    pub fn attend(&mut self, files: &[BorrowedFd]) -> io::Result<()> {
        if self.ending.is_none() {
            self.turn(files).unwrap_or_else(|error| self.fail(&error));
            return Ok(());
        }
        self.stop();
        let mut interests: Vec<_> =
            files.iter().map(|file| PollFd::new(file, PollFlags::IN)).collect();
        wait::poll(&mut interests, Duration::from_millis(100))?;
        wait::until_interrupted()
    }

    pub fn remaining(&mut self) -> Result<Remaining> {
        self.measure()?;
        let (memory, storage) = self.jail.room()?;
        Ok(Remaining {
            cpu_time: self.plan.cpu_time.0.saturating_sub(self.usage.cpu),
            wall_time: self.plan.wall_time.0.saturating_sub(self.started.elapsed()),
            memory,
            storage,
        })
    }
}
