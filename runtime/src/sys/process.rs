//! Making processes.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;

use nix::sched::CloneFlags;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions};

/// A child made by [`clone`]. Dropping it kills it and waits for it.
pub struct Child {
    pid: Pid,
    pidfd: OwnedFd,
    usage: Option<libc::rusage>,
}

impl Child {
    pub fn pid(&self) -> Pid {
        self.pid
    }

    /// Whether it has died of SIGKILL. One that is dying gets a second to do so.
    pub fn was_killed(&self) -> bool {
        let mut interest = [PollFd::new(&self.pidfd, PollFlags::IN)];
        let _ = rustix::event::poll(&mut interest, Some(&Timespec { tv_sec: 1, tv_nsec: 0 }));
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let status = rustix::process::waitid(WaitId::PidFd(self.pidfd.as_fd()), options);
        status.ok().flatten().and_then(|status| status.terminating_signal()) == Some(libc::SIGKILL)
    }

    /// Kills and reaps it, and returns what it and the children that it reaped have used.
    pub fn end(&mut self) -> &libc::rusage {
        self.usage.get_or_insert_with(|| {
            let _ = rustix::process::pidfd_send_signal(&self.pidfd, Signal::KILL);
            // SAFETY: rusage is plain integers, and wait4 writes only within it.
            unsafe {
                let mut usage = std::mem::zeroed();
                while libc::wait4(self.pid.as_raw_pid(), std::ptr::null_mut(), 0, &mut usage) < 0
                    && io::Error::last_os_error().kind() == io::ErrorKind::Interrupted
                {
                }
                usage
            }
        })
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.end();
    }
}

/// The leading fields of the kernel's `struct clone_args`, up to `cgroup`.
#[repr(C)]
#[derive(Default)]
struct CloneArgs {
    flags: u64,
    pidfd: u64,
    tids: [u64; 2],
    exit_signal: u64,
    unused: [u64; 5],
    cgroup: u64,
}

/// Runs `child` in a copy of this process that has new `namespaces` and starts inside `cgroup`.
/// The copy closes `not_inherited` first, and exits if `child` returns.
pub fn clone(
    namespaces: CloneFlags,
    cgroup: Option<BorrowedFd>,
    not_inherited: BorrowedFd,
    child: impl FnOnce(),
) -> io::Result<Child> {
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    require_one_thread()?;
    let flags = (namespaces.bits() | libc::CLONE_PIDFD) as u32 as u64;
    let mut pidfd: RawFd = -1;
    // SAFETY: without CLONE_VM or a stack, both calls act as fork does, and with one thread the
    // copy holds no lock. The pointers are to locals that outlive the call.
    let pid = unsafe {
        match cgroup {
            Some(cgroup) => {
                let arguments = CloneArgs {
                    flags: flags | CLONE_INTO_CGROUP,
                    pidfd: &raw mut pidfd as u64,
                    exit_signal: libc::SIGCHLD as u64,
                    cgroup: cgroup.as_raw_fd() as u64,
                    ..CloneArgs::default()
                };
                libc::syscall(libc::SYS_clone3, &raw const arguments, size_of::<CloneArgs>())
            }
            // Containers often refuse clone3.
            None => {
                let flags = flags | libc::SIGCHLD as u64;
                libc::syscall(libc::SYS_clone, flags, 0usize, &raw mut pidfd, 0usize, 0usize)
            }
        }
    };
    if pid < 0 {
        return Err(io::Error::last_os_error());
    }
    let Some(pid) = Pid::from_raw(pid as i32) else {
        // SAFETY: its owner is in a frame that this copy never returns to.
        unsafe { libc::close(not_inherited.as_raw_fd()) };
        run_and_exit(child)
    };
    // SAFETY: the kernel has just made this descriptor for us.
    Ok(Child { pid, pidfd: unsafe { OwnedFd::from_raw_fd(pidfd) }, usage: None })
}

/// Starts `command` so that it outlives us: in a session of its own, as no child of ours, and with
/// no descriptor but its standard streams.
pub fn spawn_detached(command: &mut Command) -> io::Result<()> {
    // SAFETY: between fork and exec this makes only async-signal-safe calls.
    unsafe {
        command.pre_exec(|| {
            rustix::process::setsid()?;
            libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC);
            match libc::fork() {
                -1 => Err(io::Error::last_os_error()),
                0 => Ok(()),
                _ => libc::_exit(0),
            }
        });
    }
    command.spawn()?.wait().map(drop)
}

/// Has the kernel kill `command` if we are killed.
pub fn end_with_us(command: &mut Command) {
    let prepare = || Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?);
    // SAFETY: between fork and exec this makes one system call.
    unsafe { command.pre_exec(prepare) };
}

/// Arranges that the next `exec` leaves the standard streams, and `socket` as `number`, only.
/// Nothing but `socket` may be used afterwards.
pub fn keep_across_exec(socket: impl AsFd, number: RawFd) -> io::Result<()> {
    // SAFETY: the calls take no pointers, and the caller is done with what `number` held.
    let failed = unsafe {
        libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) < 0
            || libc::dup2(socket.as_fd().as_raw_fd(), number) < 0
            || libc::fcntl(number, libc::F_SETFD, 0) < 0
    };
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}

fn require_one_thread() -> io::Result<()> {
    match std::fs::metadata("/proc/self/task")?.nlink() {
        ..=3 => Ok(()),
        _ => Err(io::Error::other("DAGO forks, so it must be called from a program's only thread")),
    }
}

fn run_and_exit(work: impl FnOnce()) -> ! {
    let status = catch_unwind(AssertUnwindSafe(work)).map_or(101, |()| 0);
    // SAFETY: _exit runs none of the parent's destructors or exit handlers.
    unsafe { libc::_exit(status) }
}
