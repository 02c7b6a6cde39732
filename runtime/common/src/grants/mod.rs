//! What a jail can be given, as flags, tiers and requests spell it.

mod image;
mod network;
mod port;
mod profile;
mod protection;
mod secret;
mod share;

pub use image::ImageName;
pub use network::{Network, is_public};
pub use port::Port;
pub use profile::Profile;
pub use protection::Protection;
pub use secret::{Secret, SecretValues};
pub use share::Share;
