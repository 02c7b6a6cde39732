//! How many lines one visit may write. Each kind has its own allowance, and the first line on each
//! topic needs none, so a flood of one thing hides no other.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::Kind;

const BURST: u32 = 100;
/// How long it takes to earn one more line.
const REFILL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Flood(BTreeMap<Kind, Allowance>);

struct Allowance {
    /// When it will be whole again.
    full_at: Instant,
    left_out: u64,
    /// Those that have had a line.
    topics: BTreeSet<String>,
}

impl Flood {
    /// If the line may be written: how many were left out before it.
    pub fn admit(&mut self, kind: Kind, topic: &str, now: Instant) -> Option<u64> {
        let whole = || Allowance { full_at: now, left_out: 0, topics: BTreeSet::new() };
        let allowance = self.0.entry(kind).or_insert_with(whole);
        let is_new = !allowance.topics.contains(topic) && allowance.topics.insert(topic.to_owned());
        let full_at = allowance.full_at.max(now) + REFILL;
        if full_at <= now + REFILL * BURST {
            allowance.full_at = full_at;
        } else if !is_new {
            allowance.left_out += 1;
            return None;
        }
        Some(std::mem::take(&mut allowance.left_out))
    }

    pub fn take_counts(&mut self) -> Vec<(Kind, u64)> {
        self.0.iter_mut().map(|(kind, one)| (*kind, std::mem::take(&mut one.left_out))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_line_that_is_earned_brings_the_count() {
        let (mut flood, start) = (Flood::default(), Instant::now());
        assert_eq!((0..130).filter_map(|_| flood.admit(Kind::Denial, "", start)).count(), 100);
        assert_eq!(flood.admit(Kind::Alert, "", start), Some(0));
        assert_eq!(flood.admit(Kind::Denial, "", start + REFILL), Some(30));
        assert_eq!(flood.admit(Kind::Denial, "", start + REFILL), None);
    }
}
