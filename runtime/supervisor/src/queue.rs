//! Carries values from one thread to another that polls.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::event::{EventfdFlags, eventfd};

/// It polls as readable while it is not empty.
pub struct Queue<T> {
    items: Mutex<Vec<T>>,
    counter: OwnedFd,
}

impl<T> Queue<T> {
    pub fn new() -> io::Result<Self> {
        let counter = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self { items: Mutex::default(), counter })
    }

    fn items(&self) -> MutexGuard<'_, Vec<T>> {
        self.items.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn push(&self, item: T) {
        self.items().push(item);
        let _ = rustix::io::write(&self.counter, &1u64.to_ne_bytes());
    }

    pub fn len(&self) -> usize {
        self.items().len()
    }

    pub fn take_all(&self) -> Vec<T> {
        // In this order, the worst is a wake-up for nothing.
        let _ = rustix::io::read(&self.counter, &mut [0; 8]);
        std::mem::take(&mut self.items())
    }
}

impl<T> AsFd for Queue<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.counter.as_fd()
    }
}
