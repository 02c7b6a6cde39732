//! Root file systems other than the host's: how they are made and kept. See docs/images.md.
//!
//! All of it runs as the account, on archives that others wrote. It must not write outside the
//! image's folder, and must not run anything that an image holds.

mod credentials;
mod digest;
mod import;
mod layer;
mod name;
mod oci;
mod progress;
mod recipe;
mod registry;
mod store;
mod tree;

pub use import::import;
pub use name::Name;
pub use recipe::Recipe;
pub use registry::{Reference, pull};
pub use store::{Draft, Image, Origin, Store};
pub use tree::{Limits, resolve};
