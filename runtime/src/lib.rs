//! DAGO sends a program over SSH to the machines that hold the data, and runs it there in a jail
//! that needs no root. This library runs a command in that jail, on the machine that calls it:
//!
//! ```no_run
#![doc = include_str!("../examples/jail.rs")]
//! ```
//!
//! Start at [`Jail`]. What this page lists stays as it is in later releases, which only add to it.

mod library;

pub use library::{Error, Jail, Output, Reason, Report};

// Each module uses only those below it, and reports upward by what it returns.

/// The insides of `dago` and `dago-run`, and no part of the library's interface.
#[doc(hidden)]
pub mod cli;

#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;

mod host;

mod journey;

mod visit;

mod ssh;

mod spool;

mod services;

mod audit;

mod policy;

mod enforce;

mod agent;

mod jail;

mod image;

mod disk;
mod lookup;
mod packed;
mod wait;

mod sys;

mod sha256;
mod text;
mod units;
