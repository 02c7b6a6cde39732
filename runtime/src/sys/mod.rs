//! Every unsafe block of the runtime, each behind a safe function.
#![allow(unsafe_code)]

mod kernel;
mod notify;
mod process;
pub mod signals;

pub use kernel::{
    TaskClock, join_new_keyring, load_seccomp, raise_loopback, restrict_mount, restrict_mount_at,
    start_writing_out,
};
pub use notify::{Held, Listener, load_seccomp_with_listener};
pub use process::{Child, clone, end_with_us, keep_across_exec, spawn_detached};
