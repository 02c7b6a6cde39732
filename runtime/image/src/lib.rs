//! Root file systems other than the host's: how they are made and kept. See docs/images.md.
//!
//! All of it runs as the account, on archives that others wrote. It must not write outside the
//! image's folder, must not run anything that an image holds, and knows nothing of agents.

mod closed;
pub mod digest;
mod documents;
mod draft;
mod export;
mod import;
pub mod layer;
mod layers;
pub mod oci;
pub mod progress;
mod recipe;
mod record;
mod snapshot;
mod store;
pub mod transfer;
mod tree;

pub use draft::Draft;
pub use export::export;
pub use import::import;
pub use recipe::Recipe;
pub use record::{Layer, Origin, Process, Record, Role};
pub use store::{Image, Store};
pub use tree::{Access, Limits, Tree};
