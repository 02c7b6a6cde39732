//! Seccomp's notifications: a filter holds a system call until its listener answers.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use crate::kernel::{check, set_filter};

pub struct Listener(OwnedFd);

/// A call that waits.
#[derive(Debug, Clone, Copy)]
pub struct Held {
    id: u64,
    /// The thread, as we see it.
    pub pid: i32,
    pub number: u32,
    pub architecture: u32,
    pub arguments: [u64; 6],
}

/// Installs a filter, and returns its listener. A process can be under one such filter only.
pub fn load_seccomp_with_listener(program: &[u8]) -> io::Result<OwnedFd> {
    // From Linux 5.19, no signal interrupts a call that we have taken up.
    let plain = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
    let listener = set_filter(program, plain | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV)
        .or_else(|_| set_filter(program, plain))?;
    // SAFETY: the kernel has just made this descriptor for us.
    Ok(unsafe { OwnedFd::from_raw_fd(listener as RawFd) })
}

impl Listener {
    pub fn new(listener: OwnedFd) -> Self {
        const SET_FLAGS: u32 = 0x4008_2104;
        const SYNC_WAKE_UP: libc::c_ulong = 1;
        // SAFETY: this request takes a number. Before Linux 6.6 it fails, and calls are only slower.
        unsafe { libc::ioctl(listener.as_raw_fd(), SET_FLAGS as _, SYNC_WAKE_UP) };
        Self(listener)
    }

    /// Call it only when the listener polls as readable. `None` if the caller has gone since.
    pub fn receive(&self) -> io::Result<Option<Held>> {
        // SAFETY: the structure is plain integers, and the request's number carries its size.
        let (result, notice) = unsafe {
            let mut notice: libc::seccomp_notif = std::mem::zeroed();
            let request = libc::SECCOMP_IOCTL_NOTIF_RECV;
            (libc::ioctl(self.0.as_raw_fd(), request, &raw mut notice), notice)
        };
        match check(result.into()) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::EINTR)) => {
                Ok(None)
            }
            Err(error) => Err(error),
            Ok(_) => Ok(Some(Held {
                id: notice.id,
                pid: notice.pid as i32,
                number: notice.data.nr as u32,
                architecture: notice.data.arch,
                arguments: notice.data.args,
            })),
        }
    }

    /// Makes the call fail with `errno`, or lets it go ahead. A caller that has gone needs neither.
    pub fn answer(&self, call: &Held, errno: Option<i32>) {
        let flags = if errno.is_none() { libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32 } else { 0 };
        let answer =
            libc::seccomp_notif_resp { id: call.id, val: 0, error: -errno.unwrap_or(0), flags };
        // SAFETY: the kernel reads the structure, whose size is in the request's number.
        unsafe {
            libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const answer)
        };
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Held {
    /// Reads the caller's memory, which it can change at any time: decide nothing on it.
    pub fn peek(&self, address: u64, into: &mut [u8]) -> io::Result<usize> {
        let local = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
        let remote = libc::iovec { iov_base: address as _, iov_len: into.len() };
        // SAFETY: the kernel writes only within `into`, and checks the other address itself.
        let count = unsafe { libc::process_vm_readv(self.pid, &local, 1, &remote, 1, 0) };
        check(count as _).map(|count| count as usize)
    }
}
