//! How a jail's one UID and GID are mapped.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use dago_common::lookup::{self, account};
use nix::unistd::{getegid, geteuid};
use rustix::process::Pid;

use crate::diagnosis::{self, Diagnosis};
use crate::lease::Lease;
use crate::subordinate::{Pool, UidRange};

pub(super) fn account_name() -> String {
    account().map_or_else(|| geteuid().to_string(), |user| user.name.clone())
}

pub(super) enum Ids {
    /// The caller's own UID and GID.
    Own,
    /// One of a pool. Root writes the maps itself; others need newuidmap and newgidmap.
    Leased { pool: Box<Pool>, helpers: Option<[PathBuf; 2]> },
}

/// The inner error says why the machine has no ID to give. The outer one is a wrong `wanted`.
pub(super) fn find(wanted: Option<UidRange>) -> Result<Result<Ids, Diagnosis>> {
    Ok(Pool::find(wanted)?.and_then(|pool| {
        Ok(Ids::Leased {
            pool: Box::new(pool),
            helpers: (!geteuid().is_root()).then(helpers).transpose()?,
        })
    }))
}

/// The two programs, if they can work for this process.
fn helpers() -> Result<[PathBuf; 2], Diagnosis> {
    let both = helper("newuidmap").zip(helper("newgidmap")).ok_or_else(diagnosis::no_newuidmap)?;
    if nix::sys::prctl::get_no_new_privs().unwrap_or(false) {
        return Err(diagnosis::no_new_privs());
    }
    let allows_any_group = || {
        let says_so = |line: &str| {
            line.to_ascii_lowercase().split_whitespace().eq(["grant_aux_group_subids", "yes"])
        };
        lookup::table("/etc/login.defs").lines().any(says_so)
    };
    match account() {
        Some(user) if user.gid != getegid() && !allows_any_group() => Err(diagnosis::other_group()),
        _ => Ok(both.into()),
    }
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
            let fix = match words.contains("not allowed") {
                true => {
                    "; each line of /etc/subuid and /etc/subgid has to be NAME:FIRST:COUNT, with no spaces, leading zeros or CR"
                }
                false => "",
            };
            ensure!(output.status.success(), "can't map the agent's UID: {}{fix}", words.trim());
        }
        Ok(())
    }
}

impl Ids {
    /// The first of `preferred` that is free, or else any.
    pub fn lease(&self, preferred: Vec<u32>) -> Result<Lease> {
        match self {
            Self::Own => Ok(Lease::unlocked(geteuid().as_raw(), getegid().as_raw())),
            Self::Leased { pool, .. } => Lease::take(pool, &preferred),
        }
    }

    /// Maps the `outside` UID and GID into the user namespace of `pid`, where both are `inside`.
    /// `None` keeps their numbers, and maps every other ID too if we may.
    pub fn start_mapping(
        &self,
        pid: Pid,
        inside: Option<u32>,
        outside: (u32, u32),
    ) -> Result<Mapping> {
        let maps_all = inside.is_none() && geteuid().is_root();
        let inside = inside.map_or(outside, |id| (id, id));
        let pairs = [(inside.0, outside.0), (inside.1, outside.1)];
        let helpers = match self {
            Self::Leased { helpers, .. } if outside.0 != geteuid().as_raw() => helpers,
            _ => fs::write(format!("/proc/{pid}/setgroups"), "deny").map(|()| &None)?,
        };
        let Some(helpers) = helpers else {
            for (map, (inside, id)) in ["uid_map", "gid_map"].into_iter().zip(pairs) {
                let lines = match maps_all {
                    true => every_id(map)?,
                    false => format!("{inside} {id} 1"),
                };
                fs::write(format!("/proc/{pid}/{map}"), lines).with_context(|| {
                    format!("can't map ID {id}; in a container, set `uids` to a range that it has")
                })?;
            }
            return Ok(Mapping(Vec::new()));
        };
        let start = |(helper, (inside, id)): (&PathBuf, (u32, u32))| {
            Command::new(helper)
                .args([pid.as_raw_pid() as u32, inside, id, 1].map(|number| number.to_string()))
                .env_clear()
                .stdin(Stdio::null())
                .stderr(Stdio::piped())
                .spawn()
                .with_context(|| format!("can't run {}", helper.display()))
        };
        helpers.iter().zip(pairs).map(start).collect::<Result<_>>().map(Mapping)
    }
}

/// A map in which each ID that we have keeps its number, so that every owner can be named.
fn every_id(map: &str) -> Result<String> {
    let same = |line: &str| {
        let [first, _, count] = *Vec::from_iter(line.split_whitespace()) else { return None };
        Some(format!("{first} {first} {count}\n"))
    };
    Ok(fs::read_to_string(format!("/proc/self/{map}"))?.lines().filter_map(same).collect())
}
