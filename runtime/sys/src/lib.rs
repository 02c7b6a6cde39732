//! Every unsafe block of DAGO, each behind a safe function.
//!
//! It wraps system calls and nothing more. It must not know what DAGO does with them.
#![allow(unsafe_code)]

mod confine;
mod kernel;
mod notify;
mod process;
pub mod signals;

pub use confine::{allow_only_memory_and_given_sockets, allow_only_memory_and_pipes};
pub use kernel::{
    Instruction, TaskClock, encode_filter, join_new_keyring, lacking_call, leave_real_time,
    load_seccomp, raise_loopback, reset_personality, restrict_mount, restrict_mount_at,
    start_writing_out,
};
pub use notify::{Held, Listener, load_seccomp_with_listener};
pub use process::{
    Child, Reaped, clone, close_all_but, end_with_us, fork, inherited, keep_across_exec,
    largest_child, mount_within, reap, signal_at_our_end, spawn_detached,
};
