//! A host's own copy of a long trail, which keeps at hand only the entries that trust rests on. So a
//! journey that comes back costs the same at each hop, however many it has made.

use std::collections::BTreeSet;

use crate::signed::Signed;
use crate::{Envelope, TrailEntry};

type Entry = Signed<TrailEntry>;

impl Envelope {
    /// The hop from which `trail` has every entry.
    pub fn whole_from(&self) -> u32 {
        self.excerpt.last().map_or(0, |last| last.saturating_add(1))
    }

    /// Those that are at hand, each with its hop.
    pub fn entries(&self) -> impl Iterator<Item = (u32, &Entry)> {
        self.excerpt.iter().copied().chain(self.whole_from()..).zip(&self.trail)
    }

    /// How many entries of `trail` come before `hop`.
    pub fn position(&self, hop: u32) -> usize {
        match hop.checked_sub(self.whole_from()) {
            Some(beyond) => self.excerpt.len() + beyond as usize,
            None => self.excerpt.partition_point(|&kept| kept < hop),
        }
    }

    pub fn entry(&self, hop: u32) -> Option<&Entry> {
        self.entries().nth(self.position(hop)).filter(|found| found.0 == hop).map(|found| found.1)
    }

    /// Whether a stored one has the entries that its hop count says, with or without that of its visit.
    pub fn is_consistent(&self) -> bool {
        let count = u64::from(self.whole_from()) + self.recent().len() as u64;
        self.excerpt.is_sorted_by(|one, next| one < next)
            && self.excerpt.len() <= self.trail.len()
            && matches!(count.checked_sub(self.hop.into()), Some(0 | 1))
    }

    /// The entries from [`Self::whole_from`] on.
    pub fn recent(&self) -> &[Entry] {
        self.trail.get(self.excerpt.len()..).unwrap_or_default()
    }

    /// Leaves out what trust can do without, and returns what [`Self::recent`] had but for its last.
    ///
    /// What stays is the first entry of each host and of each doubtful sender, every birth, every
    /// certificate with the entry before it, and the last two.
    pub fn abridge(&mut self) -> Vec<Entry> {
        let Some((last, moved)) = self.recent().split_last() else { return Vec::new() };
        let (last, moved) = (last.clone(), moved.to_vec());
        let (mut hosts, mut senders) = (BTreeSet::new(), BTreeSet::new());
        let is_needed = |((_, stop), next): &((u32, &Entry), &Entry)| {
            hosts.insert(stop.key)
                | stop.doubtful_sender.is_some_and(|sender| senders.insert(sender))
                | stop.birth.is_some()
                | stop.sender_certificate.is_some()
                | next.sender_certificate.is_some()
                | (**next == last)
        };
        let kept = self.entries().zip(&self.trail[1..]).filter(is_needed);
        (self.excerpt, self.trail) = kept.map(|((hop, stop), _)| (hop, stop.clone())).unzip();
        self.trail.push(last);
        moved
    }

    /// With another `trail`, which has no gaps.
    pub fn with_trail(&self, trail: Vec<Entry>) -> Self {
        Self { trail, excerpt: Vec::new(), ..self.clone() }
    }

    /// For one that has come with its trail from the hop `first` on: puts that behind the entries of
    /// `own`, which is this host's copy from an earlier visit. `None` if the two don't join.
    pub fn continuing(&self, first: u32, own: &Self) -> Option<Self> {
        let seam = first.max(own.whole_from());
        let (known, new) =
            (own.trail.get(..own.position(seam))?, self.trail.get((seam - first) as usize..)?);
        let joins = self.excerpt.is_empty()
            && self.hop.checked_sub(first) == Some(self.trail.len() as u32)
            && self.check_fields().is_ok()
            && (self.first_id(), &self.owner, &self.secret)
                == (own.first_id(), &own.owner, &own.secret)
            && new.first()?.previous == own.link_before(seam as usize);
        let (trail, excerpt) = ([known, new].concat(), own.excerpt.clone());
        Some(Self { trail, excerpt, ..self.clone() }).filter(|all| joins && all.id() == own.id())
    }
}
