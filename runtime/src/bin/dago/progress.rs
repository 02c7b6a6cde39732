//! How far a large upload or copy has got.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use dago_common::units::Size;

/// A smaller one shows no progress.
const LARGE: u64 = 8 << 20;
const INTERVAL: Duration = Duration::from_millis(100);

/// A line that is redrawn on a terminal. Anywhere else there is none.
pub struct Progress {
    pub is_shown: bool,
    last: Option<Instant>,
}

impl Progress {
    pub fn new(quiet: bool) -> Self {
        Self { is_shown: !quiet && io::stderr().is_terminal(), last: None }
    }

    pub fn show(&mut self, sent: u64, size: u64) {
        let is_due = self.last.is_none_or(|last| last.elapsed() >= INTERVAL);
        if self.is_shown && is_due && size >= LARGE && sent > 0 {
            self.last = Some(Instant::now());
            let (share, sent, size) = (
                u128::from(sent.min(size)) * 100 / u128::from(size),
                Size(sent).rounded(),
                Size(size).rounded(),
            );
            let bar = "#".repeat(share as usize / 5);
            let _ =
                write!(io::stderr(), "\rdago: sent {sent} of {size} ({share}%) [{bar:20}]\x1b[K");
        }
    }

    pub fn clear(&self) {
        if self.last.is_some() {
            let _ = write!(io::stderr(), "\r\x1b[K");
        }
    }
}
