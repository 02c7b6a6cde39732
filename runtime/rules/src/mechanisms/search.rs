//! A breadth-first search of the combined automata, for the shortest trace to each suspect.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::rc::Rc;

use anyhow::Result;

use super::interference::Suspect;
use super::{Event, Limits, Rules, State, Step, Verdict, World, names};

/// How many events one check tries, in all.
const BOUND: usize = 500_000;
/// How many ways the `when`s of one event may fall.
const MAX_BRANCHES: usize = 256;

pub(super) enum Outcome {
    Shown(Vec<usize>),
    /// With a trace if it hangs on a `when`; with none if the search met its bound.
    Possible(Option<Vec<usize>>),
    Never,
}

pub(super) fn settle(
    rules: &Rules,
    suspects: &BTreeSet<Suspect>,
    limits: &dyn Limits,
) -> BTreeMap<Suspect, Outcome> {
    let mut outcomes = BTreeMap::new();
    let groups = groups(rules, suspects);
    let idle: Vec<bool> = rules.rules.iter().map(|rule| rule.is_idle(limits)).collect();
    for group in &groups {
        let is_agents = |&symbol: &usize| {
            let term = &rules.symbols[symbol];
            rules.watchers[symbol].iter().any(|watcher| group.contains(&watcher.rule))
                && !names::ACTIONS.contains(&term.name.as_str())
                && limits.forbids(term).is_none()
        };
        let symbols: Vec<usize> = (0..rules.symbols.len()).filter(is_agents).collect();
        let has_when = group.iter().any(|&rule| rules.rules[rule].when.is_some());
        let bound = BOUND / groups.len() / (1 + usize::from(has_when));
        let mut open: BTreeSet<_> =
            suspects.iter().filter(|suspect| group.contains(&suspect.by)).copied().collect();
        let (shown, mut is_whole) = explore(rules, &idle, &symbols, &mut open, true, bound);
        outcomes.extend(shown.into_iter().map(|(one, trace)| (one, Outcome::Shown(trace))));
        if has_when {
            let possible;
            (possible, is_whole) = explore(rules, &idle, &symbols, &mut open, false, bound);
            outcomes.extend(
                possible.into_iter().map(|(one, trace)| (one, Outcome::Possible(Some(trace)))),
            );
        }
        let rest = || if is_whole { Outcome::Never } else { Outcome::Possible(None) };
        outcomes.extend(open.into_iter().map(|one| (one, rest())));
    }
    outcomes
}

/// Sets of rules that share no event, and so can be searched apart. Only those with a suspect.
fn groups(rules: &Rules, suspects: &BTreeSet<Suspect>) -> Vec<BTreeSet<usize>> {
    let mut pairs: Vec<(usize, usize)> = rules.overrides.keys().copied().collect();
    for watchers in &rules.watchers {
        pairs.extend(watchers.windows(2).map(|two| (two[0].rule, two[1].rule)));
    }
    for (index, rule) in rules.rules.iter().enumerate() {
        let symbols = rule.invoked().filter_map(|event| rules.symbol(event));
        pairs.extend(symbols.filter_map(|at| Some((index, rules.watchers[at].first()?.rule))));
    }
    let neighbours = |rule| {
        let both_ways = pairs.iter().flat_map(|&(one, other)| [(one, other), (other, one)]);
        both_ways.filter(move |&(from, _)| from == rule).map(|(_, to)| to)
    };
    let mut groups: Vec<BTreeSet<usize>> = Vec::new();
    for suspect in suspects {
        if !groups.iter().any(|group| group.contains(&suspect.by)) {
            groups.push(closure(suspect.by, neighbours));
        }
    }
    groups
}

/// `start`, and all that `next` leads to from there.
pub(super) fn closure<I: Iterator<Item = usize>>(
    start: usize,
    next: impl Fn(usize) -> I,
) -> BTreeSet<usize> {
    let (mut found, mut due) = (BTreeSet::from([start]), vec![start]);
    while let Some(one) = due.pop() {
        due.extend(next(one).filter(|&other| found.insert(other)));
    }
    found
}

struct Node {
    places: Rc<[u16]>,
    /// The node before, and the symbol that leads here.
    way: Option<(usize, usize)>,
}

/// Takes what it finds out of `open`, and says whether it has seen every state. With `surely`, it
/// counts only what happens however each `when` falls.
fn explore(
    rules: &Rules,
    idle: &[bool],
    symbols: &[usize],
    open: &mut BTreeSet<Suspect>,
    surely: bool,
    mut bound: usize,
) -> (Vec<(Suspect, Vec<usize>)>, bool) {
    let events: Vec<_> = symbols.iter().map(|&at| (at, rules.symbols[at].event())).collect();
    let mut nodes = vec![Node { places: State::new(rules).places.into(), way: None }];
    let mut seen = HashSet::from([nodes[0].places.clone()]);
    let (mut found, mut is_whole, mut at) = (Vec::new(), true, 0);
    while at < nodes.len() && !open.is_empty() {
        for (symbol, event) in &events {
            let (mut branches, are_all) = branches(rules, idle, &nodes[at].places, event, open);
            let Some(left) = bound.checked_sub(branches.len()) else { return (found, false) };
            (bound, is_whole) = (left, is_whole && are_all);
            if surely {
                branches = common(branches).filter(|_| are_all).into_iter().collect();
            }
            for Branch { suspects, next } in branches {
                for suspect in suspects.into_iter().filter(|suspect| open.remove(suspect)) {
                    let way = std::iter::successors(Some((at, *symbol)), |&(at, _)| nodes[at].way);
                    let mut trace: Vec<usize> = way.map(|(_, symbol)| symbol).collect();
                    trace.reverse();
                    found.push((suspect, trace));
                }
                if let Some(places) = next.filter(|next| **next != *nodes[at].places).map(Rc::from)
                    && seen.insert(Rc::clone(&places))
                {
                    nodes.push(Node { places, way: Some((at, *symbol)) });
                }
            }
        }
        at += 1;
    }
    (found, is_whole)
}

struct Branch {
    suspects: Vec<Suspect>,
    /// `None` if the agent is halted.
    next: Option<Vec<u16>>,
}

/// What `event` does for each way that the `when`s can fall, and whether those are all.
fn branches(
    rules: &Rules,
    idle: &[bool],
    places: &[u16],
    event: &Event,
    open: &BTreeSet<Suspect>,
) -> (Vec<Branch>, bool) {
    let mut probe =
        Probe { rules, idle, open, choices: Vec::new(), asked: 0, suspects: Vec::new() };
    let mut branches = Vec::new();
    while branches.len() < MAX_BRANCHES {
        let mut state = State::default();
        state.places = places.to_vec();
        let verdict = rules.judge(&mut state, event, &mut probe);
        let goes_on = !matches!(verdict, Verdict::Halt { .. } | Verdict::Loop { .. });
        let suspects = std::mem::take(&mut probe.suspects);
        branches.push(Branch { suspects, next: goes_on.then_some(state.places) });
        let Some(last) = probe.choices.iter().rposition(|&choice| choice) else {
            return (branches, true);
        };
        probe.choices.truncate(last);
        probe.choices.push(false);
        probe.asked = 0;
    }
    (branches, false)
}

fn common(branches: Vec<Branch>) -> Option<Branch> {
    branches.into_iter().reduce(|mut all, one| {
        all.suspects.retain(|suspect| one.suspects.contains(suspect));
        all.next = all.next.filter(|next| Some(next) == one.next.as_ref());
        all
    })
}

/// A world in which every action works, and each `when` falls as `choices` say.
struct Probe<'a> {
    rules: &'a Rules,
    /// By rule: whether the limits keep its `when` from ever being true.
    idle: &'a [bool],
    open: &'a BTreeSet<Suspect>,
    choices: Vec<bool>,
    asked: usize,
    suspects: Vec<Suspect>,
}

impl World for Probe<'_> {
    fn now(&self) -> u64 {
        0
    }

    fn variable(&mut self, _: &str) -> Option<String> {
        None
    }

    fn perform(&mut self, _: usize, _: &Event, _: bool, _: &mut State) -> Result<()> {
        Ok(())
    }

    fn note(&mut self, step: Step) {
        self.rules.implications(step, &mut |suspect| {
            self.suspects.extend(self.open.get(&suspect));
        });
    }

    fn assume(&mut self, rule: usize) -> Option<bool> {
        if self.idle[rule] {
            return Some(false);
        }
        if self.asked == self.choices.len() {
            self.choices.push(true);
        }
        self.asked += 1;
        Some(self.choices[self.asked - 1])
    }
}
