//! System calls that our crates don't wrap.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, RawFd};
use std::time::Duration;

use rustix::mount::MountAttrFlags;
use rustix::net::{AddressFamily, SocketType};
use rustix::process::Pid;

pub(super) fn check(result: libc::c_long) -> io::Result<libc::c_long> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Has the disk start on `file`, so that a later sync has less to wait for. It promises nothing.
pub fn start_writing_out(file: &File) {
    // SAFETY: it takes a descriptor and numbers.
    unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
}

/// Undoes `setarch`, under which addresses may not be random. A container's filter may forbid that.
pub fn reset_personality() {
    // SAFETY: it takes a number.
    unsafe { libc::personality(0) };
}

/// Puts this process under the usual scheduler, if it is under a real-time one.
pub fn leave_real_time() -> io::Result<()> {
    // SAFETY: sched_param is plain data, which the kernel only reads.
    unsafe {
        if ![libc::SCHED_FIFO, libc::SCHED_RR].contains(&libc::sched_getscheduler(0)) {
            return Ok(());
        }
        check(libc::sched_setscheduler(0, libc::SCHED_OTHER, &std::mem::zeroed()).into()).map(drop)
    }
}

/// Replaces the session keyring with a new, empty one.
pub fn join_new_keyring() -> io::Result<()> {
    // SAFETY: a null name asks for an anonymous keyring.
    check(unsafe { libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, 0usize) })
        .map(drop)
}

/// Of classic BPF: the code, how far to skip if true and if false, and the operand.
pub type Instruction = (u32, u8, u8, u32);

/// A program as the kernel takes it.
pub fn encode_filter(program: impl IntoIterator<Item = Instruction>) -> Vec<u8> {
    let encode = |(code, if_true, if_false, operand): Instruction| {
        let [a, b] = (code as u16).to_ne_bytes();
        [a, b, if_true, if_false].into_iter().chain(operand.to_ne_bytes())
    };
    program.into_iter().flat_map(encode).collect()
}

/// Installs a classic BPF program as a seccomp filter.
pub fn load_seccomp(program: &[u8]) -> io::Result<()> {
    set_filter(program, 0).map(drop)
}

pub(super) fn set_filter(program: &[u8], flags: libc::c_ulong) -> io::Result<libc::c_long> {
    let program = libc::sock_fprog {
        len: (program.len() / size_of::<libc::sock_filter>()) as u16,
        filter: program.as_ptr().cast_mut().cast(),
    };
    let mode = libc::SECCOMP_SET_MODE_FILTER;
    // SAFETY: the kernel copies `len` instructions, which the slice holds, and writes nothing.
    check(unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program) })
}

fn mount_setattr(base: RawFd, path: &CStr, flags: i32, set: MountAttrFlags) -> io::Result<()> {
    let attributes: [u64; 4] = [set.bits().into(), 0, 0, 0];
    let (pointer, size) = (attributes.as_ptr(), size_of_val(&attributes));
    // SAFETY: the array has the layout of `struct mount_attr`, and the path ends in NUL.
    check(unsafe {
        libc::syscall(libc::SYS_mount_setattr, base, path.as_ptr(), flags, pointer, size)
    })
    .map(drop)
}

/// Adds `flags` to one mount. Unlike a remount, this keeps the flags that it has.
pub fn restrict_mount(mount: impl AsFd, flags: MountAttrFlags) -> io::Result<()> {
    mount_setattr(mount.as_fd().as_raw_fd(), c"", libc::AT_EMPTY_PATH, flags)
}

/// Adds `flags` to the mount at `path` and to all below it.
pub fn restrict_mount_at(path: &str, flags: MountAttrFlags) -> io::Result<()> {
    mount_setattr(libc::AT_FDCWD, &CString::new(path)?, libc::AT_RECURSIVE, flags)
}

/// The newest of the calls that every jail needs and this kernel lacks, with the Linux that brought it.
pub fn lacking_call() -> Option<(&'static str, &'static str)> {
    let fails = |number, [first, second, third]: [libc::c_long; 3], errors: &[i32]| {
        // SAFETY: each is given a null pointer or a descriptor that can't be, so it does nothing.
        let result = check(unsafe { libc::syscall(number, first, second, third, 0usize, 0usize) });
        result.is_err_and(|error| error.raw_os_error().is_some_and(|errno| errors.contains(&errno)))
    };
    let (none, absent) = (libc::c_long::from(i32::MAX), &[libc::ENOSYS]);
    let on_exec = [none, none, libc::CLOSE_RANGE_CLOEXEC.into()];
    let calls = [
        (fails(libc::SYS_mount_setattr, [-1, 0, 0], absent), "mount_setattr", "5.12"),
        (
            fails(libc::SYS_close_range, on_exec, &[libc::ENOSYS, libc::EINVAL]),
            "close_range with CLOSE_RANGE_CLOEXEC",
            "5.11",
        ),
        (fails(libc::SYS_pidfd_open, [-1, 0, 0], absent), "pidfd_open", "5.3"),
        (fails(libc::SYS_fsopen, [0, 0, 0], absent), "fsopen", "5.2"),
    ];
    calls.into_iter().find_map(|(is_lacking, name, version)| is_lacking.then_some((name, version)))
}

/// Brings up this network namespace's loopback.
pub fn raise_loopback() -> io::Result<()> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    // SAFETY: ifreq is plain data, and the kernel reads only within it.
    let result = unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
        request.ifr_ifru.ifru_flags = libc::IFF_UP as _;
        libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &raw const request)
    };
    check(result.into()).map(drop)
}

/// The CPU time of a process and of all that it starts later, reaped or not.
pub struct TaskClock(File);

impl TaskClock {
    /// Fails where the machine does not allow perf events.
    pub fn attach(pid: Pid) -> io::Result<Self> {
        /// The first version of `struct perf_event_attr`.
        #[repr(C)]
        struct Attributes {
            kind: u32,
            size: u32,
            config: u64,
            sampling: [u64; 3],
            flags: u64,
            rest: [u64; 2],
        }
        const SOFTWARE: u32 = 1;
        const TASK_CLOCK: u64 = 1;
        const INHERIT: u64 = 1 << 1;
        // Ordinary users must set this. A task clock counts time in the kernel all the same.
        const EXCLUDE_KERNEL: u64 = 1 << 5;
        const CLOEXEC: libc::c_ulong = 1 << 3;
        let attributes = Attributes {
            kind: SOFTWARE,
            size: size_of::<Attributes>() as u32,
            config: TASK_CLOCK,
            sampling: [0; 3],
            flags: INHERIT | EXCLUDE_KERNEL,
            rest: [0; 2],
        };
        let (pointer, pid) = (&raw const attributes, pid.as_raw_pid());
        // SAFETY: the structure states its own size, and the descriptor that comes back is new.
        unsafe {
            let event =
                check(libc::syscall(libc::SYS_perf_event_open, pointer, pid, -1, -1, CLOEXEC))?;
            Ok(Self(File::from_raw_fd(event as RawFd)))
        }
    }

    pub fn read(&self) -> io::Result<Duration> {
        let mut nanoseconds = [0; 8];
        (&self.0).read_exact(&mut nanoseconds)?;
        Ok(Duration::from_nanos(u64::from_ne_bytes(nanoseconds)))
    }
}
