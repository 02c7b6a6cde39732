//! How many lines one visit may write. Each kind has its own allowance, so a flood of one hides no other.

use std::collections::BTreeMap;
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
}

impl Flood {
    /// If the line may be written: how many were left out before it.
    pub fn admit(&mut self, kind: Kind, now: Instant) -> Option<u64> {
        let allowance = self.0.entry(kind).or_insert(Allowance { full_at: now, left_out: 0 });
        let full_at = allowance.full_at.max(now) + REFILL;
        if full_at > now + REFILL * BURST {
            allowance.left_out += 1;
            return None;
        }
        allowance.full_at = full_at;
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
        assert_eq!((0..130).filter_map(|_| flood.admit(Kind::Denial, start)).count(), 100);
        assert_eq!(flood.admit(Kind::Alert, start), Some(0));
        assert_eq!(flood.admit(Kind::Denial, start + REFILL), Some(30));
        assert_eq!(flood.admit(Kind::Denial, start + REFILL), None);
    }
}
