//! Which UIDs and GIDs jails may have, and how they are mapped.

use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::str::FromStr;
use std::{fmt, fs};

use anyhow::{Context, Error, Result, bail, ensure};
use dago_common::lookup::account;
use nix::unistd::{getegid, geteuid};
use rustix::process::Pid;

use crate::INSIDE_ID;
use crate::diagnosis::{self, Cause, Diagnosis};
use crate::lease::Lease;

/// The part of a usual range of 65,536 that jails use. Rootless containers fill it from the start,
/// and put `nobody` at its end.
const SLICE_OFFSET: u32 = 57_344;
const SLICE_LENGTH: u32 = 4096;
/// For root, if /etc/subuid has no line for it: above what useradd and systemd hand out.
const ROOTS_FIRST: u32 = 0x7000_0000;

/// `200000-200999`, both ends included.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct UidRange {
    pub first: u32,
    pub last: u32,
}

dago_common::stored_as_text!(UidRange);

impl UidRange {
    fn counting(first: u32, count: u32) -> Option<Self> {
        Some(Self { first, last: first.checked_add(count.checked_sub(1)?)? })
    }

    pub fn count(self) -> u32 {
        self.last - self.first + 1
    }

    fn holds(self, other: Self) -> bool {
        self.first <= other.first && other.last <= self.last
    }

    fn has(self, id: u32) -> bool {
        (self.first..=self.last).contains(&id)
    }

    fn slice(self) -> Self {
        let slice = Self::counting(self.first.saturating_add(SLICE_OFFSET), SLICE_LENGTH);
        slice.filter(|slice| self.holds(*slice)).unwrap_or(self)
    }
}

impl FromStr for UidRange {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        match (first.trim().parse(), last.trim().parse()) {
            (Ok(first @ 1..), Ok(last)) if first <= last && last < u32::MAX => {
                Ok(Self { first, last })
            }
            _ => bail!("{text:?} is not a range of UIDs above 0; write it like \"200000-200999\""),
        }
    }
}

impl fmt::Display for UidRange {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}-{}", self.first, self.last)
    }
}

pub(super) fn account_name() -> String {
    account().map_or_else(|| geteuid().to_string(), |user| user.name.clone())
}

pub(super) enum Ids {
    /// The caller's own UID and GID.
    Own,
    /// One of a range. Root writes the maps itself; others need newuidmap and newgidmap.
    Leased { uids: UidRange, first_gid: u32, helpers: Option<[PathBuf; 2]> },
}

/// The inner error says why the machine has no range to give. The outer one is a wrong `wanted`.
pub(super) fn find(wanted: Option<UidRange>) -> Result<Result<Ids, Diagnosis>> {
    let (own_uids, own_gids) = (ranges("/etc/subuid"), ranges("/etc/subgid"));
    if geteuid().is_root() {
        let default = UidRange { first: ROOTS_FIRST, last: ROOTS_FIRST + SLICE_LENGTH - 1 };
        let uids = wanted.or(own_uids.first().map(|range| range.slice())).unwrap_or(default);
        return Ok(Ok(Ids::Leased { uids, first_gid: uids.first, helpers: None }));
    }
    let name = account_name();
    let (Some(some_uids), Some(some_gids)) = (own_uids.first(), own_gids.first()) else {
        return Ok(Err(diagnosis::no_range(&name)));
    };
    let uids = wanted.unwrap_or(some_uids.slice());
    ensure!(!uids.has(geteuid().as_raw()), "uids = \"{uids}\" holds the account's own UID");
    let outer = own_uids.iter().find(|range| range.holds(uids)).with_context(|| {
        format!("uids = \"{uids}\" is outside {name}'s range in /etc/subuid, which is {some_uids}")
    })?;
    // The same numbers if the account has them, or else the same place in its range of GIDs.
    let shifted =
        UidRange::counting(some_gids.first.saturating_add(uids.first - outer.first), uids.count());
    let gids = [Some(uids), shifted]
        .into_iter()
        .flatten()
        .find(|gids| own_gids.iter().any(|own| own.holds(*gids)));
    let Some(gids) = gids else {
        return Ok(Err(Cause::NoSubordinateRange.told(
            format!("{name}'s range in /etc/subgid is too short"),
            "make it match /etc/subuid",
        )));
    };
    let (Some(uid_helper), Some(gid_helper)) = (helper("newuidmap"), helper("newgidmap")) else {
        return Ok(Err(diagnosis::no_newuidmap()));
    };
    if nix::sys::prctl::get_no_new_privs()? {
        return Ok(Err(diagnosis::no_new_privs()));
    }
    Ok(Ok(Ids::Leased { uids, first_gid: gids.first, helpers: Some([uid_helper, gid_helper]) }))
}

/// The account's lines in /etc/subuid or /etc/subgid.
fn ranges(file: &str) -> Vec<UidRange> {
    let names = [account_name(), geteuid().to_string()];
    let parse = |line: &str| {
        let mut fields = line.trim().split(':');
        fields.next().filter(|owner| names.iter().any(|name| name == owner))?;
        UidRange::counting(fields.next()?.parse().ok()?, fields.next()?.parse().ok()?)
    };
    let text = fs::read_to_string(file).unwrap_or_default();
    text.lines().filter_map(parse).filter(|range| range.first > 0).collect()
}

fn helper(name: &str) -> Option<PathBuf> {
    let folders = ["/usr/bin", "/bin", "/usr/local/bin", "/run/wrappers/bin"];
    folders.iter().map(|folder| Path::new(folder).join(name)).find(|file| file.exists())
}

/// Helpers that are writing a jail's ID maps.
pub(super) struct Mapping(Vec<Child>);

impl Mapping {
    pub fn wait(self) -> Result<()> {
        let outputs: Vec<_> = self.0.into_iter().map(Child::wait_with_output).collect();
        for output in outputs {
            let output = output?;
            let words = String::from_utf8_lossy(&output.stderr);
            ensure!(output.status.success(), "can't map the agent's UID: {}", words.trim());
        }
        Ok(())
    }
}

impl Ids {
    pub fn lease(&self) -> Result<Lease> {
        match self {
            Self::Own => Ok(Lease::unlocked(geteuid().as_raw())),
            Self::Leased { uids, .. } => Lease::take(*uids),
        }
    }

    /// Maps the lease's one UID and GID into the user namespace of `pid`.
    pub fn start_mapping(&self, pid: Pid, lease: &Lease) -> Result<Mapping> {
        let (gid, helpers) = match self {
            Self::Own => {
                fs::write(format!("/proc/{pid}/setgroups"), "deny")?;
                (getegid().as_raw(), &None)
            }
            Self::Leased { uids, first_gid, helpers } => {
                (first_gid + (lease.uid - uids.first), helpers)
            }
        };
        let Some(helpers) = helpers else {
            for (map, id) in [("uid_map", lease.uid), ("gid_map", gid)] {
                fs::write(format!("/proc/{pid}/{map}"), format!("{INSIDE_ID} {id} 1"))
                    .with_context(|| {
                        format!(
                            "can't map ID {id}; in a container, set `uids` to a range that it has"
                        )
                    })?;
            }
            return Ok(Mapping(Vec::new()));
        };
        let start = |(helper, id): (&PathBuf, u32)| {
            Command::new(helper)
                .args([pid.as_raw_pid() as u32, INSIDE_ID, id, 1].map(|number| number.to_string()))
                .env_clear()
                .stdin(Stdio::null())
                .stderr(Stdio::piped())
                .spawn()
                .with_context(|| format!("can't run {}", helper.display()))
        };
        helpers.iter().zip([lease.uid, gid]).map(start).collect::<Result<_>>().map(Mapping)
    }
}
