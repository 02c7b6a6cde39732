//! The checker against brute force, on random small policies. `DAGO_SEED` picks other ones.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use fastrand::Rng;
use regex_automata::meta::Regex;

use super::*;

const EVENTS: [&str; 3] = ["a", "b", "c"];
const DEPTH: usize = 5;

fn seeded() -> Rng {
    let seed = std::env::var("DAGO_SEED").ok().and_then(|seed| seed.parse().ok()).unwrap_or(1);
    println!("DAGO_SEED={seed}");
    Rng::with_seed(seed)
}

fn event(rng: &mut Rng) -> &'static str {
    EVENTS[rng.usize(..EVENTS.len())]
}

fn pattern(rng: &mut Rng, depth: u32) -> String {
    let kind = if depth == 0 { 0 } else { rng.u8(..6) };
    let mut part = || pattern(rng, depth - 1);
    match kind {
        0 => event(rng).to_owned(),
        1 => format!("({} | {})", part(), part()),
        2 => format!("({})*", part()),
        _ => format!("{} {}", part(), part()),
    }
}

/// As TOML, and the events that it names.
fn mechanism(rng: &mut Rng, index: usize, count: usize) -> (String, String) {
    let mut actions: Vec<_> = (0..rng.u8(..3)).map(|_| format!("invoke {}", event(rng))).collect();
    let dispatch = format!("dispatch {}", event(rng));
    let last = ["continue", "continue", "return", "return", "halt", &dispatch];
    actions.push(last[rng.usize(..last.len())].to_owned());
    let (pattern, on) = (pattern(rng, 2), event(rng));
    let (mut text, named) = match rng.u8(..5) {
        0 | 1 => (format!("expect = '{pattern}'\notherwise = {actions:?}\n"), pattern),
        2 => (format!("on = '{on}'\ndo = {actions:?}\n"), on.to_owned()),
        _ => (format!("on = '{on}'\nafter = '{pattern}'\ndo = {actions:?}\n"), pattern + on),
    };
    let (other, fate) = (rng.usize(..count), ["keep", "follow", "reset"][rng.usize(..3)]);
    text += &match rng.u8(..10) {
        0 | 1 => format!("overrides = {{ m{other} = '{fate}' }}\n"),
        2 => format!("yields_to = 'm{other}'\n"),
        3 if other < index => format!("before = 'm{other}'\n"),
        4 => "when = 'coin == 1'\n".to_owned(),
        _ => String::new(),
    };
    (format!("name = 'm{index}'\n{text}"), named)
}

fn compile(texts: &[String]) -> Rules {
    let defined: Vec<Mechanism> = texts.iter().map(|text| toml::from_str(text).unwrap()).collect();
    let listed: Vec<String> = defined.iter().map(|one| one.name.clone()).collect();
    Rules::compile(&defined, &listed).unwrap()
}

/// The rule, by, with and the event.
type Key = [String; 4];

fn key(finding: &Finding) -> Key {
    let rule = format!("{:?}", finding.rule);
    [rule, finding.by.clone(), finding.with.clone(), finding.event.clone()]
}

/// Reads interference off the engine's steps by the paper's words, with none of the checker's code.
struct Observer<'a> {
    rules: &'a Rules,
    named: &'a BTreeMap<String, String>,
    coin: &'a mut dyn FnMut() -> bool,
    seen: BTreeSet<Key>,
}

impl World for Observer<'_> {
    fn now(&self) -> u64 {
        0
    }

    fn variable(&mut self, _: &str) -> Option<String> {
        Some(u8::from((self.coin)()).to_string())
    }

    fn perform(&mut self, _: usize, _: &Event, _: bool, _: &mut State) -> Result<()> {
        Ok(())
    }

    fn note(&mut self, step: Step) {
        let (Step::Invoked { by, event } | Step::Stopped { by, event, .. }) = step;
        let by = self.rules.name(by);
        let mut see = |rule: &str, a: &str, b: &str| {
            self.seen.insert([rule, a, b, &event.name].map(str::to_owned));
        };
        if let Step::Stopped { invoker: Some(invoker), how, .. } = step {
            match (self.rules.name(invoker), how) {
                (invoker, Stop::Loop) => see("Loop", invoker, by),
                (invoker, _) if invoker != by => see("Blocked", invoker, by),
                _ => {}
            }
        }
        for (other, named) in self.named.iter().filter(|(other, _)| *other != by) {
            match step {
                Step::Stopped { how: Stop::Halt, .. } => see("Halts", by, other),
                Step::Stopped { how: Stop::Loop, .. } => {}
                _ if !named.contains(&event.name) => {}
                Step::Stopped { .. } => see("Hides", by, other),
                Step::Invoked { .. } => see("Injects", by, other),
            }
        }
    }
}

impl Observer<'_> {
    /// Returns whether the agent lives on. `seen` has what this event showed.
    fn play(&mut self, state: &mut State, name: &str) -> bool {
        self.seen.clear();
        let verdict = self.rules.judge(state, &Event::bare(name), self);
        !matches!(verdict, Verdict::Halt { .. } | Verdict::Loop { .. })
    }

    fn try_all(&mut self, state: &State, length: usize, shortest: &mut BTreeMap<Key, usize>) {
        for name in EVENTS {
            let mut state = state.clone();
            let lives = self.play(&mut state, name);
            for key in std::mem::take(&mut self.seen) {
                let best = shortest.entry(key).or_insert(length);
                *best = length.min(*best);
            }
            if lives && length < DEPTH {
                self.try_all(&state, length + 1, shortest);
            }
        }
    }

    fn replays(&mut self, finding: &Finding) -> bool {
        let (last, others) = finding.witness.as_ref().unwrap().split_last().unwrap();
        let mut state = State::new(self.rules);
        others.iter().all(|name| self.play(&mut state, name)) && {
            self.play(&mut state, last);
            self.seen.contains(&key(finding))
        }
    }
}

#[test]
fn the_checker_agrees_with_brute_force_and_every_witness_replays() {
    let (mut rng, mut tested) = (seeded(), BTreeMap::<String, u32>::new());
    for _ in 0..500 {
        let count = rng.usize(2..=4);
        let (texts, named): (Vec<_>, Vec<_>) =
            (0..count).map(|at| mechanism(&mut rng, at, count)).unzip();
        let named = named.into_iter().enumerate().map(|(at, named)| (format!("m{at}"), named));
        let (rules, policy, named) = (compile(&texts), texts.join("\n"), named.collect());
        let Analysis { findings, ruled_out, resolved } = rules.analyse(&Unlimited);
        let coin = &mut || rng.bool();
        let mut observer = Observer { rules: &rules, named: &named, coin, seen: BTreeSet::new() };
        let mut shortest = BTreeMap::new();
        observer.try_all(&State::new(&rules), 1, &mut shortest);

        let has_when = policy.contains("when");
        for (seen, length) in &shortest {
            if resolved.iter().any(|one| key(one) == *seen) {
                continue;
            }
            let found = findings.iter().find(|one| key(one) == *seen);
            let found = found.unwrap_or_else(|| panic!("{seen:?} is missed in\n{policy}"));
            let witness = found.witness.as_ref().unwrap();
            assert!(has_when || witness.len() == *length, "{found:?} is not shortest in\n{policy}");
        }
        for finding in &findings {
            let replays = match finding.possible {
                true => has_when && (0..100_000).any(|_| observer.replays(finding)),
                false => (0..8).all(|_| observer.replays(finding)),
            };
            assert!(replays, "{finding:?} does not replay in\n{policy}");
            let kind =
                if finding.possible { "possible".to_owned() } else { key(finding)[0].clone() };
            *tested.entry(kind).or_default() += 1;
        }
        *tested.entry("ruled out".to_owned()).or_default() += ruled_out.len() as u32;
    }
    assert!(tested.len() == 7 && tested.values().all(|&count| count > 20), "{tested:?}");
}

#[test]
fn after_fires_just_when_its_pattern_is_in_the_history() {
    let (mut rng, named) = (seeded(), BTreeMap::new());
    for _ in 0..200 {
        let pattern = pattern(&mut rng, 3);
        let rules = compile(&[format!("name = 'm'\non = 'z'\nafter = '{pattern}'\ndo = 'halt'")]);
        let regex = Regex::new(&pattern.replace(' ', "")).unwrap();
        let coin = &mut || true;
        let mut observer = Observer { rules: &rules, named: &named, coin, seen: BTreeSet::new() };
        let (mut state, mut history) = (State::new(&rules), String::new());
        for _ in 0..12 {
            let halts = !observer.play(&mut state.clone(), "z");
            assert_eq!(halts, regex.is_match(&history), "{pattern} after {history}");
            let next = event(&mut rng);
            observer.play(&mut state, next);
            history.extend(pattern.contains(next).then_some(next));
        }
    }
}
