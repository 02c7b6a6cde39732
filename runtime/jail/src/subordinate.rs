//! Which UIDs and GIDs the account may give its jails.

use std::collections::HashSet;
use std::fmt;
use std::str::FromStr;

use anyhow::{Error, Result, bail, ensure};
use dago_common::lookup;
use nix::unistd::geteuid;

use crate::diagnosis::{self, Cause, Diagnosis};
use crate::ids::account_name;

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

    fn count(self) -> u32 {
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

/// The IDs that jails may lease.
pub(super) struct Pool {
    /// The largest first.
    uids: Vec<UidRange>,
    /// All that the account has of each kind, the largest first.
    own: [Vec<UidRange>; 2],
    /// The UIDs and the GIDs of the machine's own accounts and groups.
    taken: [HashSet<u32>; 2],
}

impl Pool {
    /// The inner error says why the machine has no ID to give. The outer one is a wrong `wanted`.
    pub fn find(wanted: Option<UidRange>) -> Result<Result<Self, Diagnosis>> {
        let (name, own) = (account_name(), own_ranges());
        let mut pool = Self::new(wanted, own, local_ids());
        if geteuid().is_root() {
            // Root may map any ID, and keeps to the same number for both.
            pool.own = [(); 2].map(|()| vec![UidRange { first: 1, last: u32::MAX - 1 }]);
            if wanted.is_none() && pool.candidates(|_| 0).next().is_none() {
                pool.uids = Vec::from_iter(UidRange::counting(ROOTS_FIRST, SLICE_LENGTH));
            }
        } else if pool.own.iter().any(Vec::is_empty) {
            return Ok(Err(diagnosis::no_range(&name)));
        }
        if let Some(uids) = wanted {
            ensure!(!uids.has(geteuid().as_raw()), "uids = \"{uids}\" holds the account's own UID");
            let all = Vec::from_iter(pool.own[0].iter().map(UidRange::to_string)).join(" and ");
            ensure!(
                covers(&pool.own[0], uids),
                "uids = \"{uids}\" is outside {name}'s range in /etc/subuid, which is {all}"
            );
        }
        if pool.candidates(|_| 0).next().is_some() {
            return Ok(Ok(pool));
        }
        let has_free = pool
            .uids
            .iter()
            .flat_map(|range| range.first..=range.last)
            .any(|uid| !pool.taken[0].contains(&uid));
        ensure!(
            has_free || wanted.is_none(),
            "uids = \"{pool}\" has only UIDs of accounts; choose others"
        );
        Ok(Err(match has_free {
            true => Cause::NoSubordinateRange.told(
                format!("{name}'s range in /etc/subgid is too short"),
                "make it match /etc/subuid",
            ),
            false => Diagnosis {
                what: format!("{name}'s range in /etc/subuid has only UIDs of accounts"),
                ..diagnosis::no_range(&name)
            },
        }))
    }

    fn new(
        wanted: Option<UidRange>,
        mut own: [Vec<UidRange>; 2],
        taken: [HashSet<u32>; 2],
    ) -> Self {
        own.iter_mut()
            .for_each(|ranges| ranges.sort_by_key(|range| std::cmp::Reverse(range.count())));
        let uids = wanted
            .map_or_else(|| own[0].iter().map(|range| range.slice()).collect(), |one| vec![one]);
        Self { uids, own, taken }
    }

    /// Each UID with its GID. A range is searched from the offset that `start` picks below its length.
    pub fn candidates(&self, start: impl Fn(u32) -> u32) -> impl Iterator<Item = (u32, u32)> {
        let uids = self.uids.iter().flat_map(move |range| {
            let middle = range.first + start(range.count());
            (middle..=range.last).chain(range.first..middle)
        });
        uids.filter(|uid| !self.taken[0].contains(uid))
            .filter_map(|uid| Some((uid, self.gid_for(uid)?)))
    }

    /// The same number if the account has it, or else the same place in its range of GIDs.
    /// The GID that goes with `uid`, if that is among the [`Self::candidates`].
    pub fn gid_if_ours(&self, uid: u32) -> Option<u32> {
        let is_ours = self.uids.iter().any(|range| (range.first..=range.last).contains(&uid));
        self.gid_for(uid).filter(|_| is_ours && !self.taken[0].contains(&uid))
    }

    fn gid_for(&self, uid: u32) -> Option<u32> {
        let [uids, gids] = &self.own;
        let index = uids.iter().position(|range| range.has(uid))?;
        let shifted =
            gids.get(index).and_then(|range| range.first.checked_add(uid - uids[index].first));
        let is_free =
            |gid: &u32| gids.iter().any(|range| range.has(*gid)) && !self.taken[1].contains(gid);
        [uid].into_iter().chain(shifted).find(is_free)
    }
}

impl fmt::Display for Pool {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        Vec::from_iter(self.uids.iter().map(UidRange::to_string)).join(" and ").fmt(out)
    }
}

/// Whether each ID of `wanted` is in one of `ranges`.
fn covers(ranges: &[UidRange], wanted: UidRange) -> bool {
    let Some(range) = ranges.iter().find(|range| range.has(wanted.first)) else { return false };
    range.last >= wanted.last || covers(ranges, UidRange { first: range.last + 1, ..wanted })
}

/// The account's subordinate UIDs and GIDs, from where `newuidmap` takes them.
fn own_ranges() -> [Vec<UidRange>; 2] {
    let names = [account_name(), geteuid().to_string()];
    if lookup::sources("subid").first().is_some_and(|source| source != "files") {
        // Each line is like `0: ada 100000 65536`.
        let listed = [&[&*names[0]][..], &["-g", &names[0]]].map(lookup::getsubids);
        let fields = |line: &'_ str| parse(line.split_whitespace().skip(2));
        return listed.map(|lines| lines.lines().filter_map(fields).collect());
    }
    ["/etc/subuid", "/etc/subgid"].map(|file| {
        let own = |line: &str| {
            let mut fields = line.trim().split(':');
            fields.next().filter(|owner| names.iter().any(|name| name == owner))?;
            parse(fields)
        };
        lookup::table(file).lines().filter_map(own).collect()
    })
}

/// The first ID, and the count.
fn parse<'a>(mut fields: impl Iterator<Item = &'a str>) -> Option<UidRange> {
    let range = UidRange::counting(fields.next()?.parse().ok()?, fields.next()?.parse().ok()?)?;
    (range.first > 0 && range.last < u32::MAX).then_some(range)
}

fn local_ids() -> [HashSet<u32>; 2] {
    let (users, groups) = (lookup::table("/etc/passwd"), lookup::table("/etc/group"));
    let column = |table: &'_ str, index: usize| -> HashSet<u32> {
        table.lines().filter_map(|line| line.split(':').nth(index)?.parse().ok()).collect()
    };
    [column(&users, 2), &column(&users, 3) | &column(&groups, 2)]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn candidates(uids: &[&str], gids: &[&str], users: &[u32], groups: &[u32]) -> Vec<(u32, u32)> {
        let own =
            [uids, gids].map(|texts| texts.iter().map(|text| text.parse().unwrap()).collect());
        let pool = Pool::new(None, own, [users, groups].map(|ids| ids.iter().copied().collect()));
        pool.candidates(|_| 0).collect()
    }

    #[test]
    fn every_range_is_used_the_largest_first_and_no_id_of_an_account_or_a_group() {
        let both = ["1000", "5000", "7000-7002"];
        assert_eq!(
            candidates(&both, &both, &[1000, 7001], &[]),
            [(7000, 7000), (7002, 7002), (5000, 5000)]
        );
        assert_eq!(candidates(&both, &both, &[], &[1000, 5000, 7000, 7001]), [(7002, 7002)]);
    }

    #[test]
    fn a_uid_gets_the_gid_at_its_own_place_if_the_numbers_differ() {
        assert_eq!(
            candidates(&["1000", "7000-7002"], &["100", "9000-9001"], &[1000], &[]),
            [(7000, 9000), (7001, 9001)]
        );
    }

    #[test]
    fn a_usual_range_gives_only_the_part_that_containers_leave_alone() {
        let all = candidates(&["100000-165535"], &["100000-165535"], &[], &[]);
        assert_eq!((all[0], all.len()), ((157_344, 157_344), 4096));
    }

    #[test]
    fn ranges_that_touch_cover_what_spans_them() {
        let range = |text: &str| text.parse::<UidRange>().unwrap();
        assert!(covers(&[range("20-29"), range("10-19")], range("15-25")));
        assert!(!covers(&[range("21-29"), range("10-19")], range("15-25")));
    }
}
