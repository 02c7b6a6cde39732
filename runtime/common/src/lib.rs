//! What all of DAGO's crates are written with: units and grants as people type them, safe text,
//! durable files, waiting, and the confined child that reads hostile input.
//!
//! It must not know what an agent, a jail or a host is.

pub mod confined;
pub mod destination;
pub mod disk;
pub mod environment;
pub mod grants;
pub mod lookup;
pub mod parallel;
pub mod paths;
pub mod random;
pub mod sha256;
pub mod sharing;
pub mod tail;
pub mod text;
pub mod units;
pub mod wait;
