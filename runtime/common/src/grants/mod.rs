//! What a jail can be given, as flags, tiers and requests spell it.

mod image;
mod port;
mod profile;
mod protection;
mod share;

pub use image::ImageName;
pub use port::Port;
pub use profile::Profile;
pub use protection::Protection;
pub use share::Share;
