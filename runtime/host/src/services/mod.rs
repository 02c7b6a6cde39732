//! What a host does for agents outside the jail.

pub mod credits;
pub mod granted;
pub mod keys;
pub mod mail;
pub mod mechanism_state;
pub mod negotiation;
pub mod variables;
