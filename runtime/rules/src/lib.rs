//! What an agent may do: tiers, trust, the terms of a visit, and mechanisms with the search for
//! interference among them.
//!
//! It is pure logic. It must not open a file or a socket, or start a process: what it needs from
//! the disk, its caller hands in.

mod auditing;
mod authority;
mod config;
pub mod mechanisms;
mod offers;
mod remedy;
mod terms;
#[cfg(test)]
mod tests;
mod tier;
mod tier_mechanisms;
mod trust;
mod variables;

pub use auditing::Auditing;
pub use authority::{Certificates, EXPIRED};
pub use config::{Bounds, Config};
pub use offers::{Access, Scope, Service, Variable};
pub use remedy::Grantor;
pub use terms::{Storage, Terms};
pub use tier::{Release, Tier};
pub use tier_mechanisms::FilterOf;
pub use trust::{DEFAULT_TIER, Trust};
pub use variables::StandardVariable;
