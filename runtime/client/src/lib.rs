//! The sender's side: packing, signing and sending a journey, following it, and checking what comes
//! back.
//!
//! It must know nothing of flags or the terminal. All that it has to show goes to an [`Observer`].

pub mod bootstrap;
pub mod fanout;
mod finished;
pub mod inventory;
mod journeys;
pub mod sandbox;
mod send;
mod sender;
mod sent;
pub mod signing;
pub mod slurm;
pub mod verify;

use std::fs::File;
use std::io;

use anyhow::{Context, Result};
use dago_common::units::Size;
use dago_wire::frames::Kind;

pub use finished::{Finished, Unsealed, unseal};
pub use journeys::Journeys;
pub use send::{Job, Packed, Route};
pub use sender::Sender;

/// The largest archive that a sender packs or takes back. Each host has its own, lower, limit.
pub const MAX_ARCHIVE: Size = Size::mebibytes(64 << 10);

/// Whoever is shown a journey as it goes.
pub trait Observer {
    /// A piece of the output, a host's note, or the name of the host that what follows is from.
    fn output(&mut self, kind: Kind, bytes: &[u8]) -> io::Result<()>;

    /// No more output will come.
    fn end_of_output(&mut self) -> io::Result<()>;

    /// Words of DAGO's own that may be left out.
    fn note(&self, words: &str);

    /// Words of DAGO's own that must be shown.
    fn warn(&self, words: &str);

    /// Called often during a wait. An error ends the wait.
    fn check_open(&self) -> io::Result<()>;
}

pub fn temporary_file() -> Result<File> {
    tempfile::tempfile().context("can't make a temporary file")
}
