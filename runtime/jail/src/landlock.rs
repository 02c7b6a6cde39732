//! A second wall, behind the mounts and namespaces: it still holds if one of them is wrong.

use anyhow::Result;
use landlock::{
    ABI, Access, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, PathFd, Ruleset,
    RulesetAttr, RulesetCreated, RulesetCreatedAttr, Scope,
};

use crate::Spec;
use crate::mounts::{DEVICES, Root};

/// The newest whose rules we have tested. An older kernel enforces the part that it knows.
const NEWEST: ABI = ABI::V9;

fn requiring(access: AccessFs) -> Option<Ruleset> {
    Ruleset::default().set_compatibility(CompatLevel::HardRequirement).handle_access(access).ok()
}

/// Before Linux 5.19, Landlock forbids every move of a file to another folder. Only a jail that
/// observes puts up with that, since nothing else keeps it from writing to the machine's FIFOs.
fn new_ruleset(is_observing: bool) -> Option<Ruleset> {
    requiring(if is_observing { AccessFs::WriteFile } else { AccessFs::Refer })
}

/// Whether jails get it on this kernel.
pub fn has_landlock() -> bool {
    new_ruleset(false).is_some()
}

pub(super) fn guards_fifos() -> bool {
    new_ruleset(true).is_some()
}

/// Whether the kernel takes the scope that it claims to know. Some of RHEL 9's don't. The PID
/// namespace holds signals in either way.
pub fn has_signal_scope() -> bool {
    let strict = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    strict.scope(Scope::Signal).and_then(Ruleset::create).is_ok()
}

fn create(spec: &Spec, scopes: BitFlags<Scope>) -> Result<Option<RulesetCreated>> {
    let Some(ruleset) = new_ruleset(spec.observation.is_some()) else { return Ok(None) };
    let ruleset = ruleset.set_compatibility(CompatLevel::BestEffort);
    Ok(Some(ruleset.handle_access(AccessFs::from_all(NEWEST))?.scope(scopes)?.create()?))
}

/// Allows reading within the jail's root, and writing only to its storage, devices and /proc.
pub(super) fn restrict(spec: &Spec, root: &Root) -> Result<()> {
    let (all, scopes) = (AccessFs::from_all(NEWEST), Scope::from_all(NEWEST));
    let created = create(spec, scopes).or_else(|_| create(spec, scopes & !Scope::Signal))?;
    let Some(mut ruleset) = created else { return Ok(()) };

    let write_existing = AccessFs::WriteFile | AccessFs::Truncate;
    let mut rules =
        vec![("/".into(), AccessFs::from_read(NEWEST)), (spec.own("/proc"), write_existing)];
    let devices = match spec.observation {
        // The machine's /dev may hold a FIFO. A rule goes with the file, wherever that is mounted.
        Some(_) => {
            DEVICES.iter().chain(&["pts"]).map(|name| spec.own(&format!("/dev/{name}"))).collect()
        }
        None => vec!["/dev".to_owned()],
    };
    rules.extend(devices.into_iter().map(|path| (path, write_existing | AccessFs::IoctlDev)));
    for (path, access) in rules {
        ruleset = ruleset.add_rule(PathBeneath::new(PathFd::new(path)?, access))?;
    }
    for folder in &root.writable {
        let access = all & !(AccessFs::MakeChar | AccessFs::MakeBlock);
        ruleset = ruleset.add_rule(PathBeneath::new(folder, access))?;
    }
    ruleset.restrict_self()?;
    Ok(())
}
