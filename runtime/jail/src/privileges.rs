//! What the jail's first process gives up. Each drop is checked afterwards.

use anyhow::{Context, Result, ensure};
use caps::CapSet;
use nix::sys::prctl;
use nix::unistd::{Gid, Uid, getgroups, getresgid, getresuid, setgroups, setresgid, setresuid};
use rustix::thread::CapabilitySet;

use crate::Spec;
use crate::ids::Ids;

/// Takes the leased UID and GID. Capabilities stay until [`drop_all`].
pub(super) fn take_identity(spec: &Spec, ids: &Ids) -> Result<()> {
    if !spec.keep_groups && !matches!(ids, Ids::Own) {
        setgroups(&[]).context("can't drop the supplementary groups")?;
        ensure!(getgroups()?.is_empty(), "supplementary groups remain");
    }
    let (uid, gid) = (Uid::from_raw(spec.inside_id()), Gid::from_raw(spec.inside_id()));
    setresgid(gid, gid, gid).context("can't take the agent's GID")?;
    setresuid(uid, uid, uid).context("can't take the agent's UID")?;
    let (uids, gids) = (getresuid()?, getresgid()?);
    ensure!(
        [uids.real, uids.effective, uids.saved] == [uid; 3]
            && [gids.real, gids.effective, gids.saved] == [gid; 3],
        "the account's IDs remain"
    );
    // After the change, so that the keyring counts toward the new UID's quota.
    match dago_sys::join_new_keyring() {
        // The kernel has no keyrings, or an outer filter keeps them from the agent too.
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOSYS | libc::EPERM)) => Ok(()),
        joined => joined.context("can't leave the caller's keyring"),
    }
}

/// Gives up every capability, and every way to gain one. Root keeps the one by which it writes a file
/// whatever the mode, which reaches only the files of its own UID.
pub(super) fn drop_all(spec: &Spec) -> Result<()> {
    let kept = if spec.is_root { CapabilitySet::DAC_OVERRIDE } else { CapabilitySet::empty() };
    // By number, since the kernel may know capabilities that the crate does not.
    let every =
        || (0..64).map(|bit| CapabilitySet::from_bits_retain(1 << bit)).filter(|one| *one != kept);
    for capability in every() {
        if rustix::thread::remove_capability_from_bounding_set(capability).is_err() {
            break;
        }
    }
    [CapSet::Ambient, CapSet::Inheritable]
        .into_iter()
        .try_for_each(|set| caps::clear(None, set))?;
    let named = spec.is_root.then_some(caps::Capability::CAP_DAC_OVERRIDE).into_iter().collect();
    [CapSet::Effective, CapSet::Permitted]
        .into_iter()
        .try_for_each(|set| caps::set(None, set, &named))?;
    prctl::set_no_new_privs()?;

    let held = rustix::thread::capabilities(None)?;
    let mut bounding =
        every().map_while(|one| rustix::thread::capability_is_in_bounding_set(one).ok());
    ensure!(
        held.permitted == kept && held.inheritable.is_empty() && !bounding.any(|has| has),
        "capabilities remain"
    );
    Ok(())
}
