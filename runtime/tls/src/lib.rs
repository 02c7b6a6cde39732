//! The two children that read TLS and HTTP from a jail. Each is `dago-run` started anew, and confines
//! itself before it reads a byte of the jail's.
//!
//! Nothing here may run in a process that holds the host's keys. It knows nothing of jails or grants,
//! and makes no connection itself.

mod authority;
mod half_open;
mod headers;
pub mod hello;
pub mod secrets;

use std::io;

use rustix::process::{DumpableBehavior, Resource, Rlimit};

/// Above what a thousand connections hold.
const MAX_MEMORY: u64 = 1 << 30;

/// What comes before either one's seccomp filter.
fn give_up_rights() -> io::Result<()> {
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let most = rustix::process::getrlimit(Resource::As)
        .maximum
        .map_or(MAX_MEMORY, |most| most.min(MAX_MEMORY));
    rustix::process::setrlimit(Resource::As, Rlimit { current: Some(most), maximum: Some(most) })?;
    // It works for the jail, at the jail's priority.
    rustix::process::setpriority_process(
        None,
        rustix::process::getpriority_process(None)?.max(10),
    )?;
    Ok(rustix::thread::set_no_new_privs(true)?)
}
