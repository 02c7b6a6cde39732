//! What an agent is made of, and what travels with it. Data only.

pub mod archive;
mod envelope;
mod header;
pub mod inventory;
mod key;
mod manifest;
pub mod output;
mod report;
pub mod returned;
pub mod scan;
pub mod sealed;
mod settings;
pub mod signed;
pub mod source;
pub mod trail;
pub mod verdict;
pub mod wound;

pub use envelope::{Envelope, Id, random_bytes, random_hex};
pub use header::Header;
pub use key::Key;
pub use manifest::{Address, Manifest};
pub use report::{Limit, Reason, Report};
pub use settings::{Release, Settings, parse_toml};
pub use trail::Stop;
