//! Compiled filters, read and joined, so that the supervisor hears of what they deny.

use std::ops::Range;

use dago_sys::Instruction;
use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP, BPF_JSET, BPF_LD,
    BPF_RET, BPF_W, SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO, SECCOMP_RET_LOG, SECCOMP_RET_USER_NOTIF,
};

use super::Filter;
use crate::{AGENT_ID, Spec};

const LOAD: u32 = BPF_LD | BPF_W | BPF_ABS;
const AND: u32 = BPF_ALU | BPF_AND;
const JUMP: u32 = BPF_JMP | BPF_JA;
const IF_EQUAL: u32 = BPF_JMP | BPF_JEQ;
const IF_ABOVE: u32 = BPF_JMP | BPF_JGT;
const IF_AT_LEAST: u32 = BPF_JMP | BPF_JGE;
const IF_ANY_BIT: u32 = BPF_JMP | BPF_JSET;
/// As `struct seccomp_data` names ours.
pub(super) const ARCHITECTURE: Option<u32> = match () {
    () if cfg!(target_arch = "x86_64") => Some(0xc000_003e),
    () if cfg!(target_arch = "aarch64") => Some(0xc000_00b7),
    () => None,
};
const SIZE: usize = 8;
/// Where `struct seccomp_data` has its arguments.
const ARGUMENTS: usize = 16;

fn decode(bytes: &[u8]) -> Instruction {
    let code = u16::from_ne_bytes([bytes[0], bytes[1]]);
    (code.into(), bytes[2], bytes[3], u32::from_ne_bytes([bytes[4], bytes[5], bytes[6], bytes[7]]))
}

fn allows(action: u32) -> bool {
    action == SECCOMP_RET_ALLOW || action == SECCOMP_RET_LOG
}

/// `None` for an action that is no errno.
fn errno(action: u32) -> Option<i32> {
    let is_errno = action & libc::SECCOMP_RET_ACTION_FULL == SECCOMP_RET_ERRNO;
    is_errno.then_some((action & libc::SECCOMP_RET_DATA) as i32)
}

/// One filter that lets through what all of `filters` do. It notifies where they deny, and at the
/// `watched` calls. ENOSYS and EPROTONOSUPPORT only make a program take another way, so they stay.
pub(super) fn notifying(filters: &[Filter], watched: &[u32], spec: &Spec) -> Vec<u8> {
    let mut program = denials(spec);
    for filter in filters {
        let end = program.len() + filter.len() / SIZE;
        for instruction in filter.chunks_exact(SIZE).map(decode) {
            program.push(match instruction {
                (BPF_RET, .., action) if allows(action) => {
                    (JUMP, 0, 0, (end - program.len() - 1) as u32)
                }
                (BPF_RET, .., action)
                    if errno(action).is_some_and(|errno| {
                        ![libc::ENOSYS, libc::EPROTONOSUPPORT].contains(&errno)
                    }) =>
                {
                    (BPF_RET, 0, 0, SECCOMP_RET_USER_NOTIF)
                }
                other => other,
            });
        }
    }
    // A listener of the jail's own would answer in our place, in the moment after we had died.
    program.extend([
        (LOAD, 0, 0, 0),
        (IF_EQUAL, 0, 3, libc::SYS_seccomp as u32),
        (LOAD, 0, 0, lower_half(1)),
        (IF_ANY_BIT, 0, 1, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER as u32),
        (BPF_RET, 0, 0, SECCOMP_RET_ERRNO | libc::EBUSY as u32),
        (LOAD, 0, 0, 0),
    ]);
    for &number in watched {
        program.extend([(IF_EQUAL, 0, 1, number), (BPF_RET, 0, 0, SECCOMP_RET_USER_NOTIF)]);
    }
    program.extend(for_ids(spec));
    dago_sys::encode_filter(program)
}

/// What holds under every profile, as a filter of its own.
pub(super) fn own_rules(spec: &Spec) -> Vec<Instruction> {
    [denials(spec), for_ids(spec)].concat()
}

/// They come before all else, so that no mechanism that watches a call can allow it.
fn denials(spec: &Spec) -> Vec<Instruction> {
    let for_disk = spec.disk.iter().flat_map(|_| for_disk());
    for_disk.chain(spec.observation.iter().flat_map(|_| for_observing())).collect()
}

/// The machine's Unix sockets are in sight, so the jail gets none that it could aim at one: a pair of
/// streams stays connected to itself. Netlink would describe the jail's network as the machine's.
fn for_observing() -> [Instruction; 16] {
    const X32: u32 = 0x4000_0000;
    let fail = |errno: i32| (BPF_RET, 0, 0, SECCOMP_RET_ERRNO | errno as u32);
    [
        (LOAD, 0, 0, 4),
        (IF_EQUAL, 0, 3, ARCHITECTURE.unwrap_or(0)),
        (LOAD, 0, 0, 0),
        (IF_AT_LEAST, 1, 0, X32),
        (IF_EQUAL, 0, 1, libc::SYS_io_uring_setup as u32),
        fail(libc::ENOSYS),
        (IF_EQUAL, 0, 3, libc::SYS_socket as u32),
        (LOAD, 0, 0, lower_half(0)),
        (IF_EQUAL, 6, 0, libc::AF_UNIX as u32),
        (IF_EQUAL, 5, 6, libc::AF_NETLINK as u32),
        (IF_EQUAL, 0, 5, libc::SYS_socketpair as u32),
        (LOAD, 0, 0, lower_half(1)),
        (AND, 0, 0, 0xf),
        (IF_EQUAL, 2, 0, libc::SOCK_STREAM as u32),
        (IF_EQUAL, 1, 0, libc::SOCK_SEQPACKET as u32),
        fail(libc::EACCES),
    ]
}

/// RLIMIT_FSIZE does not bound the room that is reserved past a file's end. So that fails, as it does on
/// file systems that can't do it.
fn for_disk() -> [Instruction; 11] {
    // FS_IOC_RESVSP, FS_IOC_RESVSP64 and FS_IOC_ZERO_RANGE, which are older ways to the same.
    const RESERVING: [u32; 3] = [0x4030_5828, 0x4030_582a, 0x4030_5839];
    let (keep_size, hole) = (libc::FALLOC_FL_KEEP_SIZE as u32, libc::FALLOC_FL_PUNCH_HOLE as u32);
    [
        (LOAD, 0, 0, 0),
        (IF_EQUAL, 0, 3, libc::SYS_fallocate as u32),
        (LOAD, 0, 0, lower_half(1)),
        (AND, 0, 0, keep_size | hole),
        (IF_EQUAL, 5, 6, keep_size),
        (IF_EQUAL, 0, 5, libc::SYS_ioctl as u32),
        (LOAD, 0, 0, lower_half(1)),
        (IF_EQUAL, 2, 0, RESERVING[0]),
        (IF_EQUAL, 1, 0, RESERVING[1]),
        (IF_EQUAL, 0, 1, RESERVING[2]),
        (BPF_RET, 0, 0, SECCOMP_RET_ERRNO | libc::EOPNOTSUPP as u32),
    ]
}

/// The jail maps one UID and GID, and the kernel calls any other invalid. Programs expect EPERM, as
/// for any user without privileges, and `fakeroot` for one passes over nothing else.
///
/// Root expects to succeed, so it is told that it has. Nothing changes.
fn for_ids(spec: &Spec) -> Vec<Instruction> {
    let calls: &[(libc::c_long, Range<usize>)] = &[
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_chown, 1..3),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_lchown, 1..3),
        (libc::SYS_fchown, 1..3),
        (libc::SYS_fchownat, 2..4),
        (libc::SYS_setuid, 0..1),
        (libc::SYS_setgid, 0..1),
        (libc::SYS_setreuid, 0..2),
        (libc::SYS_setregid, 0..2),
        (libc::SYS_setresuid, 0..3),
        (libc::SYS_setresgid, 0..3),
    ];
    let (allow, unchanged) = ((BPF_RET, 0, 0, SECCOMP_RET_ALLOW), u32::MAX);
    let mut program = vec![(LOAD, 0, 0, 0)];
    if spec.is_root {
        let more = [libc::SYS_setgroups, libc::SYS_capset];
        for number in calls.iter().map(|call| call.0).chain(more) {
            program.extend([(IF_EQUAL, 0, 1, number as u32), (BPF_RET, 0, 0, SECCOMP_RET_ERRNO)]);
        }
    }
    for (number, ids) in calls.iter().filter(|_| !spec.is_root && spec.observation.is_none()) {
        program.push((IF_EQUAL, 0, 4 * ids.len() as u8 + 1, *number as u32));
        for index in ids.clone() {
            program.extend([
                (LOAD, 0, 0, lower_half(index)),
                (IF_EQUAL, 2, 0, AGENT_ID),
                (IF_EQUAL, 1, 0, unchanged),
                (BPF_RET, 0, 0, SECCOMP_RET_ERRNO | libc::EPERM as u32),
            ]);
        }
        program.push(allow);
    }
    program.push(allow);
    program
}

/// Where the lower 32 bits of an argument are.
fn lower_half(index: usize) -> u32 {
    (ARGUMENTS + 8 * index) as u32 + if cfg!(target_endian = "big") { 4 } else { 0 }
}

/// The errno with which `filter` denies a call, if it does. With no `arguments`: if it does so
/// without looking at them.
pub(super) fn denial(
    filter: &[u8],
    number: u32,
    architecture: u32,
    arguments: Option<&[u64; 6]>,
) -> Option<i32> {
    let mut data = [number.to_ne_bytes(), architecture.to_ne_bytes(), [0; 4], [0; 4]].concat();
    data.extend(arguments.into_iter().flatten().flat_map(|argument| argument.to_ne_bytes()));
    let (mut at, mut value) = (0, 0);
    while let Some((code, if_true, if_false, operand)) = filter.get(at..at + SIZE).map(decode) {
        let branch = |holds| usize::from(if holds { if_true } else { if_false });
        let mut skip = 0;
        match code {
            LOAD => match data.get(operand as usize..).and_then(<[u8]>::first_chunk) {
                Some(word) => value = u32::from_ne_bytes(*word),
                None if arguments.is_none() => return None,
                None => break,
            },
            AND => value &= operand,
            JUMP => skip = operand as usize,
            IF_EQUAL => skip = branch(value == operand),
            IF_ABOVE => skip = branch(value > operand),
            IF_AT_LEAST => skip = branch(value >= operand),
            IF_ANY_BIT => skip = branch(value & operand != 0),
            BPF_RET if allows(operand) => return None,
            BPF_RET => return errno(operand).or(Some(libc::EPERM)),
            _ => break,
        }
        at += (skip + 1) * SIZE;
    }
    // What we can't follow is denied.
    Some(libc::EPERM)
}
