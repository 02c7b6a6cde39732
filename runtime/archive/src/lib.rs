//! Tar archives: reading what others wrote, packing what a person names, and taking files out again.
//!
//! Whatever is stored, sent on or unpacked was written by [`Writer`]. Another's tar, gzip or zstd
//! must be read only through [`scan`], which does that in a confined child. It knows the names of an
//! agent's files, and nothing of jails.

pub mod formats;
mod links;
pub mod out;
pub mod returned;
pub mod scan;
pub mod scanner;
pub mod skip;
pub mod source;
pub mod stored;
#[cfg(test)]
mod tests;
mod writer;

pub use writer::{Contents, Entry, Kind, Writer, check_stays_inside};
