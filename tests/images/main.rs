//! Images, seccomp profiles, Landlock, and ordinary programs in the jail.

mod fixtures;
mod hostile;
mod import;
mod landlock;
mod ordinary;
mod pull;
mod recipes;
mod seccomp;
mod store;
mod tiers;
