//! What an agent is made of, and what travels with it: its manifest, the envelope, signatures, the
//! trail and reports.
//!
//! It is data only. It must not know of jails, hosts or the spool, and opens no path.

mod abridgement;
mod certificate;
mod envelope;
mod header;
pub mod inventory;
mod key;
mod manifest;
mod metadata;
mod report;
mod requests;
pub mod sealed;
pub mod signed;
#[cfg(test)]
mod tests;
pub mod trail;
pub mod verdict;
pub mod wound;

pub use certificate::Certificate;
pub use envelope::{Envelope, Id};
pub use header::Header;
pub use key::Key;
pub use manifest::{Address, Manifest, ManifestReader, parse_toml};
pub use metadata::Metadata;
pub use report::{Limit, NeverStarted, Reason, Report};
pub use requests::{Requests, Variables};
pub use trail::TrailEntry;
