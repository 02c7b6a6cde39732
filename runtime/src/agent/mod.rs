//! What an agent is made of, and what travels with it. Data only.

pub mod archive;
mod compressed;
mod envelope;
mod key;
mod manifest;
pub mod output;
mod pax;
mod report;
pub mod returned;
pub mod scan;
mod settings;
pub mod source;

pub use envelope::{Envelope, Id, Stop, random_hex};
pub use key::Key;
pub use manifest::{Address, Manifest};
pub use report::{Limit, Reason, Report};
pub use settings::{Settings, parse_toml};
