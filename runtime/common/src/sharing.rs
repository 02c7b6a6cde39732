//! A home that several machines share, as over NFS. A lock on a folder there holds on one machine only,
//! and a PID or a socket means nothing on another.

use std::path::Path;

/// NFS, SMB twice, Ceph, Lustre, GPFS, BeeGFS, AFS twice, PanFS, Weka, 9p and FUSE.
const NETWORK_FILE_SYSTEMS: [u32; 13] = [
    0x6969,
    0xff53_4d42,
    0xfe53_4d42,
    0x00c3_6400,
    0x0bd0_0bd0,
    0x4750_4653,
    0x1983_0326,
    0x5346_414f,
    0x6b41_4653,
    0xaad7_aaea,
    0x1803_1977,
    0x0102_1997,
    0x6573_5546,
];

/// Whether other machines may have `path` too. It need not exist.
pub fn may_be_shared(path: &Path) -> bool {
    let found = path.ancestors().find_map(|step| rustix::fs::statfs(step).ok());
    found.is_some_and(|found| NETWORK_FILE_SYSTEMS.contains(&(found.f_type as u32)))
}

/// The kernel's name for this machine, fit for a file's.
pub fn machine() -> String {
    let name = nix::unistd::gethostname().ok().and_then(|name| name.into_string().ok());
    name.filter(|name| crate::text::is_plain_name(name)).unwrap_or("localhost".into())
}
