//! Making processes.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::mount::MoveMountFlags;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, WaitOptions};
use rustix::thread::move_into_link_name_space;

use crate::kernel::check;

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

    /// Sends it SIGKILL, and does not wait.
    pub fn kill(&self) {
        let _ = rustix::process::pidfd_send_signal(&self.pidfd, Signal::KILL);
    }

    /// Kills and reaps it, and returns what it and the children that it reaped have used.
    pub fn end(&mut self) -> &libc::rusage {
        self.kill();
        self.usage.get_or_insert_with(|| {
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
    namespaces: libc::c_int,
    cgroup: Option<BorrowedFd>,
    not_inherited: BorrowedFd,
    child: impl FnOnce(),
) -> io::Result<Child> {
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    require_one_thread()?;
    let flags = (namespaces | libc::CLONE_PIDFD) as u32 as u64;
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
        run_and_exit(|| {
            child();
            0
        })
    };
    // SAFETY: the kernel has just made this descriptor for us.
    Ok(Child { pid, pidfd: unsafe { OwnedFd::from_raw_fd(pidfd) }, usage: None })
}

/// Starts `command` so that it outlives us: in a session of its own, as no child of ours, and with
/// no descriptor but its standard streams. It gets the usual umask and signals, whatever ours are.
pub fn spawn_detached(command: &mut Command) -> io::Result<()> {
    // SAFETY: between fork and exec this makes only async-signal-safe calls.
    unsafe {
        command.pre_exec(|| {
            rustix::process::setsid()?;
            libc::umask(0o022);
            crate::signals::reset();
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
    signal_at_our_end(command, Signal::KILL);
}

/// The same with another signal. It comes when the calling thread ends.
pub fn signal_at_our_end(command: &mut Command, signal: Signal) {
    let prepare = move || Ok(rustix::process::set_parent_process_death_signal(Some(signal))?);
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

/// The socket that [`keep_across_exec`] has left as `number`. Call it once.
pub fn inherited(number: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: fcntl fails unless the descriptor is open, and nothing else here owns it.
    unsafe {
        check(libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC).into())?;
        Ok(OwnedFd::from_raw_fd(number))
    }
}

/// Runs `child` in a copy of this process that has only `environment`, and exits with what it returns.
pub fn fork(environment: &[(String, String)], child: impl FnOnce() -> u8) -> io::Result<Pid> {
    require_one_thread()?;
    // SAFETY: with one thread the copy holds no lock, and nothing else reads its environment.
    unsafe {
        if let Some(pid) = Pid::from_raw(check(libc::fork().into())? as i32) {
            return Ok(pid);
        }
        run_and_exit(|| {
            libc::clearenv();
            let is_valid = |(name, value): &&(String, String)| {
                !name.is_empty() && !name.contains(['=', '\0']) && !value.contains('\0')
            };
            environment
                .iter()
                .filter(is_valid)
                .for_each(|(name, value)| std::env::set_var(name, value));
            child()
        })
    }
}

/// For the child of [`fork`]: closes all but the standard streams and `kept`. It must not use or
/// drop any other descriptor that it has inherited.
pub fn close_all_but(kept: impl AsFd) {
    let kept = kept.as_fd().as_raw_fd();
    // SAFETY: the calls take numbers, and the owners are in frames that the child never returns to.
    unsafe {
        libc::syscall(libc::SYS_close_range, 3, kept - 1, 0);
        libc::syscall(libc::SYS_close_range, kept + 1, u32::MAX, 0);
    }
}

/// Has a short-lived child enter `namespaces` and attach the mounts of `tree` at `place`.
pub fn mount_within(namespaces: &[OwnedFd], tree: &OwnedFd, place: &OwnedFd) -> io::Result<()> {
    let mount = || {
        namespaces.iter().try_for_each(|one| move_into_link_name_space(one.as_fd(), None))?;
        let flags =
            MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
        rustix::mount::move_mount(tree, c"", place, c"", flags)
    };
    // SAFETY: the child makes only system calls, so it needs no lock that another thread may hold.
    let Some(pid) = Pid::from_raw(check(unsafe { libc::fork() }.into())? as i32) else {
        run_and_exit(|| mount().map_or_else(|errno| errno.raw_os_error() as u8, |()| 0))
    };
    let ended =
        rustix::io::retry_on_intr(|| rustix::process::waitpid(Some(pid), WaitOptions::empty()))?;
    match ended.and_then(|(_, status)| status.exit_status()) {
        Some(0) => Ok(()),
        errno => Err(io::Error::from_raw_os_error(errno.unwrap_or(libc::ECANCELED))),
    }
}

/// A child that has ended, with the descendants that it has waited for.
pub struct Reaped {
    pub pid: Pid,
    /// As `wait` gives it.
    pub status: i32,
    pub cpu: std::time::Duration,
    /// The most bytes that any one of them had resident.
    pub largest: u64,
    /// The most that it can have had of its own itself: a page for each of its faults.
    pub touched: u64,
}

/// Reaps any child that has ended, and does not wait for one.
pub fn reap() -> Option<Reaped> {
    // SAFETY: siginfo is plain data, which stays zero if no child has ended.
    let pid = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        libc::waitid(libc::P_ALL, 0, &mut info, libc::WEXITED | libc::WNOHANG | libc::WNOWAIT);
        Pid::from_raw(info.si_pid())?
    };
    // `wait4` would add its children's faults.
    let facts = std::fs::read(format!("/proc/{}/stat", name_in_proc(pid))).unwrap_or_default();
    let facts =
        String::from_utf8_lossy(facts.rsplit(|byte| *byte == b')').next().unwrap_or_default());
    let faults: u64 =
        facts.split_whitespace().nth(7).and_then(|count| count.parse().ok()).unwrap_or(0);
    let mut status = 0;
    // SAFETY: rusage is plain integers, and wait4 writes only within it and `status`.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::wait4(pid.as_raw_pid(), &mut status, 0, &mut usage);
        usage
    };
    let time = |time: libc::timeval| {
        std::time::Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000)
    };
    let (cpu, largest) =
        (time(usage.ru_utime) + time(usage.ru_stime), usage.ru_maxrss as u64 * 1024);
    Some(Reaped { pid, status, cpu, largest, touched: faults * rustix::param::page_size() as u64 })
}

/// The most bytes that any child that has been reaped, or any that those reaped, had resident.
pub fn largest_child() -> u64 {
    // SAFETY: rusage is plain integers, and getrusage writes only within it.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage);
        usage.ru_maxrss as u64 * 1024
    }
}

/// It differs from `pid` where /proc is that of an outer PID namespace.
fn name_in_proc(pid: Pid) -> String {
    let is_ours = std::fs::read_link("/proc/self")
        .is_ok_and(|own| own.as_os_str() == &*std::process::id().to_string());
    let outer = || {
        let process =
            rustix::process::pidfd_open(pid, rustix::process::PidfdFlags::empty()).ok()?;
        let facts =
            std::fs::read_to_string(format!("/proc/self/fdinfo/{}", process.as_raw_fd())).ok()?;
        facts.lines().find_map(|line| Some(line.strip_prefix("Pid:")?.trim().to_owned()))
    };
    if is_ours { pid.to_string() } else { outer().unwrap_or_default() }
}

fn require_one_thread() -> io::Result<()> {
    // A thread that has just been joined is listed for a moment longer.
    for _ in 0..1000 {
        if std::fs::metadata("/proc/self/task")?.nlink() <= 3 {
            return Ok(());
        }
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    Err(io::Error::other("DAGO forks, so it must be called from a program's only thread"))
}

fn run_and_exit(work: impl FnOnce() -> u8) -> ! {
    let status = catch_unwind(AssertUnwindSafe(work)).unwrap_or(101);
    // SAFETY: _exit runs none of the parent's destructors or exit handlers.
    unsafe { libc::_exit(status.into()) }
}
