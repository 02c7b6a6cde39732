//! DAGO sends a program over SSH to the machines that hold the data, and runs it there in a jail
//! that needs no root. This library is all of `dago` and `dago-run`; see docs/architecture.md.

// Each module uses only those below it, and reports upward by what it returns.
pub mod cli;

#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;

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

mod text;
mod units;
