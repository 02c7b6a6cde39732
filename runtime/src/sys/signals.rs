//! Signals. A handler only takes note: the interrupted `poll` then looks. Unlike a blocked or an
//! ignored signal, a handler is not passed on to the programs that we start.

use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::Relaxed};

use libc::c_int;

static INTERRUPT: AtomicI32 = AtomicI32::new(0);
static SUSPEND: AtomicBool = AtomicBool::new(false);

extern "C" fn note(signal: c_int) {
    match signal {
        libc::SIGTSTP => SUSPEND.store(true, Relaxed),
        _ => INTERRUPT.store(signal, Relaxed),
    }
}

/// Returns the disposition that `signal` had.
fn set(signal: c_int, disposition: libc::sighandler_t) -> libc::sighandler_t {
    // SAFETY: sigaction is plain data, and our one handler only stores to atomics.
    unsafe {
        let (mut new, mut old): (libc::sigaction, libc::sigaction) = std::mem::zeroed();
        new.sa_sigaction = disposition;
        new.sa_flags = libc::SA_RESTART;
        libc::sigaction(signal, &new, &mut old);
        old.sa_sigaction
    }
}

fn catch(signal: c_int) {
    // What nohup or a shell told us to ignore stays ignored.
    if set(signal, note as extern "C" fn(c_int) as libc::sighandler_t) == libc::SIG_IGN {
        set(signal, libc::SIG_IGN);
    }
}

/// From now on, Ctrl-C and its kin show in [`interrupt`] and don't end the process.
pub fn catch_interrupts() {
    [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT].into_iter().for_each(catch);
}

/// The signal that last asked this process to end.
pub fn interrupt() -> Option<i32> {
    Some(INTERRUPT.load(Relaxed)).filter(|&signal| signal != 0)
}

/// Whether Ctrl-Z shows in [`take_suspend`] or stops the process.
pub fn catch_suspend(caught: bool) {
    match caught {
        true => catch(libc::SIGTSTP),
        false => drop(set(libc::SIGTSTP, libc::SIG_DFL)),
    }
}

/// Whether Ctrl-Z was typed since the last call.
pub fn take_suspend() -> bool {
    SUSPEND.swap(false, Relaxed)
}

/// Undoes a caller's choice to ignore SIGCHLD, under which no child can be waited for.
pub fn keep_children() {
    set(libc::SIGCHLD, libc::SIG_DFL);
}

/// Gives every signal its default action, and blocks none.
pub fn reset() {
    // Not through the C library: it skips its own two signals, which posix_spawn leaves ignored.
    let default = [0u64; 4];
    for signal in 1..=libc::SIGRTMAX() {
        // SAFETY: the kernel reads a `struct sigaction`, which is no longer, and writes nothing.
        unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, default.as_ptr(), 0usize, 8usize) };
    }
    let _ = nix::sys::signal::SigSet::empty().thread_set_mask();
}
