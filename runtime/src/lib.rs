//! DAGO sends a program over SSH to the machines that hold the data, and runs it there in a jail
//! that needs no root. This library runs a command in that jail, on the machine that calls it:
//!
//! ```no_run
#![doc = include_str!("../examples/jail.rs")]
//! ```
//!
//! Start at [`Jail`]. For a jail that lasts between commands, here or on another machine, go on to
//! [`Sandbox`]. What this page lists stays as it is in later releases, which only add to it.

mod library;

pub use library::{Error, Exec, Jail, NewSandbox, Output, Reason, Report, Sandbox};

/// The insides of `dago` and `dago-run`, and no part of the library's interface.
#[doc(hidden)]
pub mod cli;
