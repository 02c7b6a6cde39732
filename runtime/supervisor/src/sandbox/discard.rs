//! The pipes of commands that have ended. Their children may go on writing, and should neither die of
//! SIGPIPE nor wait for ever.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::time::{Duration, Instant};

/// The reading is not charged to the sandbox, so it is slow: one pipe's worth in this time.
const PAUSE: Duration = Duration::from_millis(10);

pub struct Discard {
    /// Two for each process that the sandbox may have. Beyond that, the oldest is closed.
    most: usize,
    pipes: VecDeque<File>,
    last_read: Option<Instant>,
}

impl Discard {
    pub fn new(processes: u32) -> Self {
        Self { most: 2 * processes as usize, pipes: VecDeque::new(), last_read: None }
    }

    pub fn add(&mut self, mut pipe: File) {
        if is_open(&mut pipe, &mut [0]) {
            self.pipes.push_front(pipe);
            self.pipes.truncate(self.most);
        }
    }

    /// How long it is until the next read.
    pub fn pause(&self) -> Option<Duration> {
        PAUSE.checked_sub(self.last_read?.elapsed())
    }

    pub fn pipes(&self) -> impl Iterator<Item = &File> {
        self.pipes.iter().take(if self.pause().is_some() { 0 } else { self.most })
    }

    pub fn read(&mut self, buffer: &mut [u8]) {
        if self.pause().is_none() {
            self.pipes.retain_mut(|pipe| is_open(pipe, buffer));
            self.last_read = Some(Instant::now());
        }
    }
}

fn is_open(pipe: &mut File, buffer: &mut [u8]) -> bool {
    pipe.read(buffer).map_or_else(|error| error.kind() == ErrorKind::WouldBlock, |count| count > 0)
}
