//! What is wrong with a machine, and what mends it. A failed run and `dago doctor` say the same.

use std::fmt;

use serde::Serialize;

/// The names are those of `dago doctor --json`, and docs/upkeep.md lists them.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    OldKernel,
    NamespacesOff,
    NamespacesFiltered,
    Apparmor,
    MaskedProc,
    NoNewuidmap,
    NoSubordinateRange,
    NoNewPrivs,
    OtherGroup,
    CgroupV1,
    NoDelegation,
    ControllerNotDelegated,
    NoLinger,
    KilledAtLogout,
    NoLandlock,
    NologinShell,
    NoisyShell,
    UnreadableShare,
    SshdForwards,
    SshdSettings,
    NoSshd,
    Draining,
    Damaged,
    ReadOnly,
    DiskFull,
    NotChecked,
    /// The words tell it.
    Unclassified,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Diagnosis {
    pub cause: Cause,
    pub what: String,
    /// Empty if none is known.
    pub fix: String,
}

impl Cause {
    pub fn told(self, what: impl Into<String>, fix: impl Into<String>) -> Diagnosis {
        Diagnosis { cause: self, what: what.into(), fix: fix.into() }
    }

    /// The diagnosis that `error` is, or else one of this cause in its words. DAGO's errors give
    /// their fix after a semicolon.
    pub fn unless_known(self, error: anyhow::Error) -> Diagnosis {
        error.downcast().unwrap_or_else(|error| {
            let words = format!("{error:#}");
            let (what, fix) = words.split_once("; ").unwrap_or((&words, ""));
            self.told(what, fix)
        })
    }
}

impl From<anyhow::Error> for Diagnosis {
    fn from(error: anyhow::Error) -> Self {
        Cause::Unclassified.unless_known(error)
    }
}

impl std::error::Error for Diagnosis {}

impl fmt::Display for Diagnosis {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}{}{}", self.what, if self.fix.is_empty() { "" } else { "; " }, self.fix)
    }
}

/// `word` as a shell would have to be given it, for a fix that is to be pasted.
pub fn quoted(word: impl AsRef<std::ffi::OsStr>) -> String {
    let word = word.as_ref().to_string_lossy();
    shlex::try_quote(&word).unwrap_or_default().into_owned()
}

/// How a jail gets to read `source`, while the machine's other users still don't.
pub fn ways_to_share(source: &std::path::Path) -> String {
    format!(
        "let a group of the account read it, as with `chmod -R g+rX {}`, and add --keep-groups or \
         `keep_groups = true`; or move it into a folder that only the account can enter, and open it \
         to others there",
        quoted(source)
    )
}

/// `account` lacks a range, or has one in only one of the files.
pub(super) fn no_range(account: &str) -> Diagnosis {
    let files = ["/etc/subuid", "/etc/subgid"];
    let taken = files.map(|file| std::fs::read_to_string(file).unwrap_or_default()).join("\n");
    let first = first_free(&taken);
    let range = format!("{first}-{}", first + 65_535);
    Cause::NoSubordinateRange.told(
        format!("{account} has no range in /etc/subuid and /etc/subgid"),
        format!(
            "as root, run `usermod --add-subuids {range} --add-subgids {range} {}`",
            quoted(account)
        ),
    )
}

/// The lowest start, from useradd's on, of 65,536 IDs that no line of `taken` touches.
fn first_free(taken: &str) -> u64 {
    let parse = |line: &str| {
        let mut numbers = line.trim().split(':').skip(1).map(str::parse::<u32>);
        Some((u64::from(numbers.next()?.ok()?), u64::from(numbers.next()?.ok()?)))
    };
    let mut ranges: Vec<_> = taken.lines().filter_map(parse).collect();
    ranges.sort();
    ranges.into_iter().fold(100_000, |free, (first, count)| {
        if first < free + 65_536 { free.max(first + count) } else { free }
    })
}

pub(super) fn no_landlock() -> Diagnosis {
    Cause::NoLandlock.told(
        "this kernel has no Landlock",
        "boot Linux 5.13 or later, with landlock among those in lsm= on its command line",
    )
}

pub(super) fn no_newuidmap() -> Diagnosis {
    Cause::NoNewuidmap
        .told("newuidmap is not installed", "install the package uidmap, or on Fedora shadow-utils")
}

pub(super) fn other_group() -> Diagnosis {
    Cause::OtherGroup.told(
        "the current group is not the account's own, as after newgrp, so newuidmap can't work",
        "run `newgrp` with no group to go back, or as root put `GRANT_AUX_GROUP_SUBIDS yes` in /etc/login.defs",
    )
}

pub(super) fn no_new_privs() -> Diagnosis {
    Cause::NoNewPrivs.told(
        "no-new-privs is set, so newuidmap can't work",
        "start DAGO without NoNewPrivileges= or a unit's setting that implies it, or the container \
         without --security-opt no-new-privileges",
    )
}

#[cfg(test)]
mod tests {
    use super::first_free;

    #[test]
    fn the_range_that_is_advised_is_nobody_elses() {
        assert_eq!(first_free(""), 100_000);
        assert_eq!(first_free("b:165536:65536\r\na:100000:65536\n\n# c"), 231_072);
        assert_eq!(first_free("a:120000:10\nb:1000000:65536"), 120_010);
    }
}
