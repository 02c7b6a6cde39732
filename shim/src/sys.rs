//! The shim's unsafe code.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

/// The socket to the supervisor. Call it once.
pub fn control_socket() -> io::Result<OwnedFd> {
    // SAFETY: the jail's set-up leaves the socket at this number, and nothing else here owns it.
    let socket = unsafe { OwnedFd::from_raw_fd(dago_wire::control::DESCRIPTOR) };
    fcntl_setfd(&socket, FdFlags::CLOEXEC)?;
    Ok(socket)
}

fn signal_set(signals: &[i32]) -> libc::sigset_t {
    let mut set = MaybeUninit::uninit();
    // SAFETY: sigemptyset initialises the set before anything reads it.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        for &signal in signals {
            libc::sigaddset(set.as_mut_ptr(), signal);
        }
        set.assume_init()
    }
}

fn block_only(set: &libc::sigset_t) {
    // SAFETY: the set is initialised, and the old mask is not asked for.
    unsafe { libc::sigprocmask(libc::SIG_SETMASK, set, std::ptr::null_mut()) };
}

/// A file that is readable while a child's end is waiting to be noticed.
pub fn child_signals() -> io::Result<File> {
    let set = signal_set(&[libc::SIGCHLD]);
    block_only(&set);
    // SAFETY: the set is initialised, and a descriptor that signalfd returns is new.
    unsafe {
        match libc::signalfd(-1, &set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) {
            -1 => Err(io::Error::last_os_error()),
            descriptor => Ok(File::from_raw_fd(descriptor)),
        }
    }
}

/// Signals a process group (`-id`), or every process but this one (`-1`), if any is left.
pub fn kill(target: i32, signal: i32) {
    // SAFETY: kill takes no pointers.
    unsafe { libc::kill(target, signal) };
}

/// Makes `command` join `cgroup`, block no signal, and be the first choice of the OOM killer.
pub fn start_as_agent(command: &mut Command, cgroup: Option<File>) {
    let prepare = move || {
        block_only(&signal_set(&[]));
        if let Some(mut procs) = cgroup.as_ref() {
            procs.write_all(b"0")?;
        }
        // Only a dumpable process owns its files in /proc. No code of the agent's runs yet.
        set_dumpable_behavior(DumpableBehavior::Dumpable)?;
        std::fs::write("/proc/self/oom_score_adj", "1000")
    };
    // SAFETY: the shim has one thread, so its forked child may do anything.
    unsafe { command.pre_exec(prepare) };
}
