//! Root file systems other than the host's: how they are made and kept. See docs/images.md.
//!
//! All of it runs as the account, on archives that others wrote. It must not write outside the
//! image's folder, must not run anything that an image holds, and knows nothing of agents.

pub mod digest;
mod documents;
mod import;
pub mod layer;
pub mod oci;
pub mod progress;
mod recipe;
mod store;
mod tree;

pub use import::import;
pub use recipe::Recipe;
pub use store::{Draft, Image, Origin, Store};
pub use tree::{Limits, Tree};
