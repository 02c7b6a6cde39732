//! What a host does for an agent outside the jail.

pub mod mail;
