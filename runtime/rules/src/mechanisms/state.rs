//! What the mechanisms remember of one agent.

use std::collections::{BTreeMap, VecDeque};

use anyhow::{Result, ensure};
use dago_common::sha256;
use serde::{Deserialize, Serialize};

use super::condition::Counter;
use super::{Event, Rules};

#[derive(Debug, Clone, Default)]
pub struct State {
    /// Each rule's place in its automaton.
    pub(super) places: Vec<u16>,
    /// By rule and counter. One that is absent stands at zero.
    tallies: BTreeMap<(usize, usize), Tally>,
    /// Whether it differs from what was last saved or restored.
    changed: bool,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
struct Tally {
    count: u64,
    /// Oldest first: the time in milliseconds, and a digest of the arguments.
    recent: VecDeque<(u64, u64)>,
}

/// The state by mechanism's name, so that it outlasts a change of tier.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Saved {
    mechanisms: BTreeMap<String, Memory>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Memory {
    fingerprint: String,
    place: u16,
    tallies: Vec<(usize, Tally)>,
}

impl State {
    pub fn new(rules: &Rules) -> Self {
        Self { places: vec![0; rules.rules.len()], ..Self::default() }
    }

    pub fn restore(rules: &Rules, saved: &Saved) -> Result<Self> {
        let mut state = Self::new(rules);
        for (index, rule) in rules.rules.iter().enumerate() {
            let Some(memory) = saved.mechanisms.get(&rule.name) else { continue };
            ensure!(
                memory.fingerprint == rule.fingerprint
                    && usize::from(memory.place) < rule.automaton.next.len(),
                "the mechanism {:?} has been changed since it last saw this journey; send the \
                 agent anew",
                rule.name
            );
            state.places[index] = memory.place;
            let tallies = memory.tallies.iter().map(|(at, tally)| ((index, *at), tally.clone()));
            state.tallies.extend(tallies);
        }
        Ok(state)
    }

    pub fn has_changed(&self) -> bool {
        self.changed
    }

    /// Leaves what `saved` has of other mechanisms.
    pub fn save(&mut self, rules: &Rules, saved: &mut Saved) {
        for (index, (rule, &place)) in rules.rules.iter().zip(&self.places).enumerate() {
            let tallies = self.tallies.range((index, 0)..(index + 1, 0));
            let tallies: Vec<_> = tallies.map(|(&(_, at), tally)| (at, tally.clone())).collect();
            saved.mechanisms.remove(&rule.name);
            if place != 0 || !tallies.is_empty() {
                let memory = Memory { fingerprint: rule.fingerprint.clone(), place, tallies };
                saved.mechanisms.insert(rule.name.clone(), memory);
            }
        }
        self.changed = false;
    }

    pub(super) fn set_place(&mut self, rule: usize, place: u16) {
        self.changed |= std::mem::replace(&mut self.places[rule], place) != place;
    }

    pub(super) fn reset(&mut self, rule: usize) {
        self.set_place(rule, 0);
        let before = self.tallies.len();
        self.tallies.retain(|&(of, _), _| of != rule);
        self.changed |= self.tallies.len() != before;
    }

    pub(super) fn count(&self, key: (usize, usize), counter: &Counter, now: u64) -> u64 {
        let Some(tally) = self.tallies.get(&key) else { return 0 };
        let window = counter.window.map_or(u64::MAX, |window| window.as_millis() as u64);
        let recent = tally.recent.iter().filter(|(at, _)| now.saturating_sub(*at) < window);
        tally.count + recent.count() as u64
    }

    pub(super) fn add(&mut self, key: (usize, usize), counter: &Counter, event: &Event, now: u64) {
        let Tally { count, recent } = self.tallies.entry(key).or_default();
        if counter.window.is_none() && !counter.distinct {
            self.changed |= *count < counter.most;
            *count = counter.most.min(*count + 1);
            return;
        }
        let digest = if counter.distinct { digest(event) } else { 0 };
        let earlier = recent.iter().position(|(_, other)| counter.distinct && *other == digest);
        if counter.window.is_none() && (earlier.is_some() || recent.len() as u64 >= counter.most) {
            return;
        }
        earlier.map(|at| recent.remove(at));
        recent.push_back((now, digest));
        if recent.len() as u64 > counter.most {
            recent.pop_front();
        }
        self.changed = true;
    }
}

fn digest(event: &Event) -> u64 {
    let digest = sha256::of(format!("{}\0{}", event.name, event.arguments.join("\0")));
    u64::from_str_radix(&digest[..16], 16).unwrap_or_default()
}
