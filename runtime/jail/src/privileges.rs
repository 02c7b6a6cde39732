//! What the jail's first process gives up. Each drop is checked afterwards.

use anyhow::{Context, Result, ensure};
use caps::{CapSet, Capability};
use nix::sys::prctl;
use nix::unistd::{Gid, Uid, getgroups, getresgid, getresuid, setgroups, setresgid, setresuid};
use rustix::thread::{CapabilitiesSecureBits, CapabilitySet};

use crate::Spec;
use crate::ids::Ids;

/// Takes the leased UID and GID. Capabilities stay until [`drop_all`].
pub(super) fn take_identity(spec: &Spec, ids: &Ids, (uid, gid): (u32, u32)) -> Result<()> {
    if spec.observation.is_some() {
        // Root's jail maps UID 0, and leaving that would take the capabilities along.
        rustix::thread::set_capabilities_secure_bits(CapabilitiesSecureBits::NO_SETUID_FIXUP)?;
    }
    if !spec.keep_groups && !matches!(ids, Ids::Own) {
        setgroups(&[]).context("can't drop the supplementary groups")?;
        ensure!(getgroups()?.is_empty(), "supplementary groups remain");
    }
    let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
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

/// Gives up every capability, and every way to gain one. Root inside keeps the one by which it writes
/// a file whatever the mode, which reaches only the files of its own UID. A jail that observes with the
/// rights of the machine's root has a leased UID, and keeps the one by which it reads any file.
pub(super) fn drop_all(spec: &Spec, ids: &Ids) -> Result<()> {
    let reads_all = spec.has_accounts_rights() && !matches!(ids, Ids::Own);
    let reading = reads_all.then_some(Capability::CAP_DAC_READ_SEARCH);
    let named = reading.or(spec.is_root.then_some(Capability::CAP_DAC_OVERRIDE));
    let set_of = |one: Option<Capability>| {
        CapabilitySet::from_bits_retain(one.map_or(0, |one| one.bitmask()))
    };
    let kept = set_of(named);
    // By number, since the kernel may know capabilities that the crate does not.
    let every =
        || (0..64).map(|bit| CapabilitySet::from_bits_retain(1 << bit)).filter(|one| *one != kept);
    for capability in every() {
        if rustix::thread::remove_capability_from_bounding_set(capability).is_err() {
            break;
        }
    }
    // Only an ambient one outlives `exec` under a UID other than 0.
    caps::clear(None, CapSet::Ambient)?;
    caps::set(None, CapSet::Inheritable, &reading.into_iter().collect())?;
    reading.into_iter().try_for_each(|one| caps::raise(None, CapSet::Ambient, one))?;
    [CapSet::Effective, CapSet::Permitted]
        .into_iter()
        .try_for_each(|set| caps::set(None, set, &named.into_iter().collect()))?;
    prctl::set_no_new_privs()?;

    let held = rustix::thread::capabilities(None)?;
    let mut bounding =
        every().map_while(|one| rustix::thread::capability_is_in_bounding_set(one).ok());
    ensure!(
        held.permitted == kept && held.inheritable == set_of(reading) && !bounding.any(|has| has),
        "capabilities remain"
    );
    Ok(())
}
