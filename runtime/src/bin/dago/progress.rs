//! How far a large upload has got.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use dago_common::units::Size;

/// A smaller upload shows no progress.
const LARGE: u64 = 8 << 20;

/// A line that is redrawn on a terminal, and repeated now and then anywhere else.
pub struct Progress {
    quiet: bool,
    on_terminal: bool,
    last: Option<Instant>,
}

impl Progress {
    pub fn new(quiet: bool) -> Self {
        Self { quiet, on_terminal: io::stderr().is_terminal(), last: None }
    }

    pub fn show(&mut self, sent: u64, size: u64) {
        let interval = Duration::from_millis(if self.on_terminal { 100 } else { 2000 });
        if self.quiet
            || size < LARGE
            || sent == 0
            || self.last.is_some_and(|last| last.elapsed() < interval)
        {
            return;
        }
        self.last = Some(Instant::now());
        let words = format!(
            "dago: sent {} of {} ({}%)",
            Size(sent).rounded(),
            Size(size).rounded(),
            sent * 100 / size
        );
        let _ = write!(
            io::stderr(),
            "{}",
            if self.on_terminal { format!("\r{words}\x1b[K") } else { words + "\n" }
        );
    }

    pub fn clear(&self) {
        if self.on_terminal && self.last.is_some() {
            let _ = write!(io::stderr(), "\r\x1b[K");
        }
    }
}
