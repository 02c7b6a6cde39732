//! A second wall, behind the mounts and namespaces: it still holds if one of them is wrong.

use std::fs::File;

use anyhow::Result;
use landlock::{
    ABI, Access, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr,
    RulesetCreatedAttr, Scope,
};

use crate::mounts::Root;

/// The newest whose rules we have tested. An older kernel enforces the part that it knows.
const NEWEST: ABI = ABI::V9;

/// Before Linux 5.19, Landlock forbids every move of a file to another folder.
fn new_ruleset() -> Option<Ruleset> {
    let required = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    required.handle_access(AccessFs::Refer).ok()
}

/// Whether jails get it on this kernel.
pub fn has_landlock() -> bool {
    new_ruleset().is_some()
}

/// Allows reading within the jail's root, and writing only to its storage, devices and /proc.
pub(super) fn restrict(root: &Root) -> Result<()> {
    let Some(ruleset) = new_ruleset() else { return Ok(()) };

    let all = AccessFs::from_all(NEWEST);
    let mut ruleset = ruleset
        .set_compatibility(CompatLevel::BestEffort)
        .handle_access(all)?
        .scope(Scope::from_all(NEWEST))?
        .create()?;
    let write_existing = AccessFs::WriteFile | AccessFs::Truncate;
    let rules: [(&str, BitFlags<AccessFs>); 3] = [
        ("/", AccessFs::from_read(NEWEST)),
        ("/dev", write_existing | AccessFs::IoctlDev),
        ("/proc", write_existing),
    ];
    for (path, access) in rules {
        ruleset = ruleset.add_rule(PathBeneath::new(File::open(path)?, access))?;
    }
    for folder in &root.writable {
        let access = all & !(AccessFs::MakeChar | AccessFs::MakeBlock);
        ruleset = ruleset.add_rule(PathBeneath::new(folder, access))?;
    }
    ruleset.restrict_self()?;
    Ok(())
}
