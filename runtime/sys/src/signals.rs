//! Signals. A handler only takes note: the interrupted `poll` then looks. Unlike a blocked or an
//! ignored signal, a handler is not passed on to the programs that we start.

use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32};

use libc::c_int;
use rustix::event::EventfdFlags;

static INTERRUPT: AtomicI32 = AtomicI32::new(0);
static SUSPEND: AtomicBool = AtomicBool::new(false);
static ARRIVALS: OnceLock<OwnedFd> = OnceLock::new();

extern "C" fn note(signal: c_int) {
    match signal {
        libc::SIGTSTP => SUSPEND.store(true, Relaxed),
        _ => INTERRUPT.store(signal, Relaxed),
    }
    if let Some(counter) = ARRIVALS.get() {
        // rustix makes the call itself, and leaves errno alone.
        let _ = rustix::io::write(counter, &1u64.to_ne_bytes());
    }
}

/// An eventfd that counts the signals that were caught, for a thread that they may not interrupt.
pub fn arrivals() -> io::Result<&'static OwnedFd> {
    let new = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
    Ok(ARRIVALS.get_or_init(|| new))
}

/// Returns the disposition that `signal` had.
fn set(signal: c_int, disposition: libc::sighandler_t) -> libc::sighandler_t {
    // SAFETY: sigaction is plain data, and our handlers only use atomics and `write`.
    unsafe {
        let (mut new, mut old): (libc::sigaction, libc::sigaction) = std::mem::zeroed();
        new.sa_sigaction = disposition;
        new.sa_flags = libc::SA_RESTART;
        libc::sigaction(signal, &new, &mut old);
        old.sa_sigaction
    }
}

fn catch(signal: c_int) {
    catch_with(signal, note);
}

fn catch_with(signal: c_int, handler: extern "C" fn(c_int)) {
    // What nohup or a shell told us to ignore stays ignored.
    if set(signal, handler as libc::sighandler_t) == libc::SIG_IGN {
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

/// Stops this process, and returns once it has been continued.
pub fn suspend() {
    // SAFETY: it takes a number. Unlike `kill`, it stops the calling thread before it returns.
    unsafe { libc::raise(libc::SIGSTOP) };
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
    unblock_all();
}

pub fn unblock_all() {
    block_only(&set_of(&[]));
}

fn set_of(signals: &[c_int]) -> libc::sigset_t {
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

/// Blocks SIGCHLD, and returns a file that is readable while a child's end waits to be noticed.
pub fn of_children() -> io::Result<File> {
    let set = set_of(&[libc::SIGCHLD]);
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
pub fn send(target: i32, signal: i32) {
    // SAFETY: kill takes no pointers.
    unsafe { libc::kill(target, signal) };
}

/// From now on `signals` don't end the process, unless they are ignored. Each that comes can be read
/// from the pipe, as one byte. Call it once.
pub fn queue(signals: &[c_int]) -> io::Result<io::PipeReader> {
    static QUEUE: OnceLock<io::PipeWriter> = OnceLock::new();
    extern "C" fn enqueue(signal: c_int) {
        QUEUE.get().map(|queue| rustix::io::write(queue, &[signal as u8]));
    }
    let (reader, writer) = io::pipe()?;
    rustix::io::ioctl_fionbio(&writer, true)?;
    QUEUE.get_or_init(|| writer);
    signals.iter().for_each(|&signal| catch_with(signal, enqueue));
    Ok(reader)
}
