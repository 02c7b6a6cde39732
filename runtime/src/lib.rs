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

/// The insides of `dago` and `dago-run`, and no part of the library's interface.
#[doc(hidden)]
pub mod cli;
