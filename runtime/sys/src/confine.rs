//! The narrowest seccomp filter: for a process that only turns its input into its output.

use std::io;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};

use crate::kernel::{check, load_seccomp};

#[cfg(target_arch = "x86_64")]
const ARCHITECTURE: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
const ARCHITECTURE: u32 = 0xc000_00b7;
#[cfg(target_arch = "riscv64")]
const ARCHITECTURE: u32 = 0xc000_00f3;
#[cfg(target_arch = "powerpc64")]
const ARCHITECTURE: u32 = 0xc000_0015;

const ALLOWED: [libc::c_long; 9] = [
    libc::SYS_read,
    libc::SYS_write,
    // The allocator.
    libc::SYS_brk,
    libc::SYS_mmap,
    libc::SYS_mremap,
    libc::SYS_munmap,
    // The seed of a hash table.
    libc::SYS_getrandom,
    // The end of a Rust program.
    libc::SYS_sigaltstack,
    libc::SYS_exit_group,
];

/// What an event loop needs to work with sockets that it is given.
const FOR_SOCKETS: &[libc::c_long] = &[
    libc::SYS_recvmsg,
    libc::SYS_recvfrom,
    libc::SYS_sendto,
    libc::SYS_sendmsg,
    libc::SYS_writev,
    libc::SYS_shutdown,
    libc::SYS_close,
    libc::SYS_epoll_ctl,
    libc::SYS_epoll_pwait,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_epoll_wait,
    libc::SYS_futex,
    libc::SYS_clock_gettime,
    libc::SYS_madvise,
];

/// From then on this thread can also carry bytes between the sockets that it has or is sent. It can
/// open no file, and make or connect no socket. The caller must have set no-new-privs.
pub fn allow_only_memory_and_given_sockets() -> io::Result<()> {
    allow_only(FOR_SOCKETS)
}

/// Closes all but standard input and output. From then on this thread can only read and write
/// those, manage its memory and exit. Any other call fails with EPERM.
///
/// The caller must have set no-new-privs, and must use no other descriptor afterwards.
pub fn allow_only_memory_and_pipes() -> io::Result<()> {
    // SAFETY: it takes numbers. No descriptor can be opened later, so none of them is used again.
    check(unsafe { libc::syscall(libc::SYS_close_range, 2, u32::MAX, 0) })?;
    allow_only(&[])
}

fn allow_only(more: &[libc::c_long]) -> io::Result<()> {
    let (load, if_equal) = (BPF_LD | BPF_W | BPF_ABS, BPF_JMP | BPF_JEQ);
    let (number, architecture) = (0, 4);
    let mut program = vec![
        (load, 0, 0, architecture),
        (if_equal, 1, 0, ARCHITECTURE),
        (BPF_RET, 0, 0, libc::SECCOMP_RET_KILL_PROCESS),
        (load, 0, 0, number),
    ];
    for &call in ALLOWED.iter().chain(more) {
        program.extend([(if_equal, 0, 1, call as u32), (BPF_RET, 0, 0, libc::SECCOMP_RET_ALLOW)]);
    }
    // Tokio checks that a socket does not block. Other commands could aim a signal at a process.
    program.extend([
        (if_equal, 0, 3, libc::SYS_fcntl as u32),
        (load, 0, 0, if cfg!(target_endian = "big") { 28 } else { 24 }),
        (if_equal, 0, 1, libc::F_GETFL as u32),
        (BPF_RET, 0, 0, libc::SECCOMP_RET_ALLOW),
    ]);
    program.push((BPF_RET, 0, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32));
    load_seccomp(&crate::encode_filter(program))
}
