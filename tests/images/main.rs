//! Images, seccomp profiles, Landlock, and ordinary programs in the jail.

mod faults;
mod fixtures;
mod hostile;
mod import;
mod landlock;
mod logins;
mod ordinary;
mod pull;
mod quirks;
mod recipes;
mod seccomp;
mod server;
mod store;
mod tiers;
