//! The mechanisms of one tier, in the order in which they judge.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};

use super::event::narrowest;
use super::mechanism::{Action, Fate, Rule};
use super::{Event, Mechanism, Term};

const MAX_MECHANISMS: usize = 200;
const MAX_EVENTS: usize = 2000;

#[derive(Debug, Default)]
pub struct Rules {
    pub(super) rules: Vec<Rule>,
    /// Every term that a rule names. An event's symbol is the narrowest of them that covers it.
    pub(super) symbols: Vec<Term>,
    /// By symbol, in the rules' order.
    pub(super) watchers: Vec<Vec<Watcher>>,
    /// Each of these has pairs of rules: the one that says so, and the one that it names.
    pub(super) overrides: BTreeMap<(usize, usize), Fate>,
    pub(super) yields: BTreeSet<(usize, usize)>,
    pub(super) before: BTreeSet<(usize, usize)>,
}

/// What one symbol is to one rule.
#[derive(Debug)]
pub(super) struct Watcher {
    pub rule: usize,
    /// Its letter in the rule's automaton.
    pub letter: Option<usize>,
    pub judges: bool,
    pub resets: bool,
    pub counters: Vec<usize>,
}

impl Rules {
    /// Those of `defined` that are `listed`.
    pub fn compile(defined: &[Mechanism], listed: &[String]) -> Result<Self> {
        let chosen = in_order(choose(defined, listed)?)?;
        let index = |name: &String| chosen.iter().position(|one| one.name == *name);
        let mut all = Self::default();
        for (own, one) in chosen.iter().enumerate() {
            all.rules.push(one.compile().with_context(|| format!("mechanism {:?}", one.name))?);
            let pair = |name| Some((own, index(name)?));
            all.before.extend(one.before.iter().filter_map(pair));
            all.yields.extend(one.yields_to.iter().filter_map(pair));
            all.overrides
                .extend(one.overrides.iter().filter_map(|(name, fate)| Some((pair(name)?, *fate))));
        }
        let watched = all.rules.iter().flat_map(Rule::watched).cloned();
        let invoked = all.rules.iter().flat_map(Rule::invoked).map(Event::term);
        let symbols: BTreeSet<Term> = watched.chain(invoked).collect();
        ensure!(
            symbols.len() <= MAX_EVENTS,
            "a tier's mechanisms may name {MAX_EVENTS} events at most"
        );
        all.symbols = symbols.into_iter().collect();
        all.watchers = all.symbols.iter().map(|symbol| watchers(&all.rules, symbol)).collect();
        all.rules.iter().try_for_each(|rule| all.check_dispatch(rule))?;
        Ok(all)
    }

    /// A bare `dispatch` passes on the agent's arguments, which no check beforehand can know.
    fn check_dispatch(&self, rule: &Rule) -> Result<()> {
        let Some(Action::Dispatch(to)) = rule.actions.last() else { return Ok(()) };
        let mut watched = self.rules.iter().flat_map(Rule::watched);
        let narrow = watched.find(|term| term.name == to.name && term.first.is_some());
        match narrow.filter(|_| to.arguments.is_empty()) {
            Some(term) => anyhow::bail!(
                "mechanism {:?}: another one watches {term}, so `dispatch {to}` needs arguments \
                 of its own",
                rule.name
            ),
            None => Ok(()),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }

    pub fn name(&self, rule: usize) -> &str {
        &self.rules[rule].name
    }

    /// Whether any mechanism cares about events of this name.
    pub fn watches(&self, name: &str) -> bool {
        self.symbols.iter().any(|symbol| symbol.name == name)
    }

    /// Whether any mechanism cares about this very event.
    pub fn sees(&self, event: &Event) -> bool {
        self.symbol(event).is_some_and(|symbol| !self.watchers[symbol].is_empty())
    }

    /// Every event that is watched or invoked.
    pub fn terms(&self) -> &[Term] {
        &self.symbols
    }

    pub fn invoked(&self) -> impl Iterator<Item = &Event> {
        self.rules.iter().flat_map(Rule::invoked)
    }

    /// The variables that any `when` reads.
    pub fn variables(&self) -> Vec<String> {
        self.rules.iter().flat_map(|rule| &rule.when).flat_map(|when| when.variables()).collect()
    }

    pub(super) fn symbol(&self, event: &Event) -> Option<usize> {
        let find = |first: Option<&String>| {
            let key = (&event.name, first);
            self.symbols.binary_search_by(|one| (&one.name, one.first.as_ref()).cmp(&key)).ok()
        };
        find(event.arguments.first()).or_else(|| find(None))
    }
}

fn choose<'a>(defined: &'a [Mechanism], listed: &[String]) -> Result<Vec<&'a Mechanism>> {
    ensure!(listed.len() <= MAX_MECHANISMS, "a tier may have {MAX_MECHANISMS} mechanisms at most");
    let find = |name: &String| {
        let mut found = defined.iter().filter(|one| one.name == *name);
        let first = found.next().with_context(|| format!("no [[mechanism]] is named {name:?}"))?;
        ensure!(found.next().is_none(), "two mechanisms are named {name:?}; rename one");
        Ok(first)
    };
    let mut chosen: Vec<&Mechanism> = Vec::new();
    for name in listed {
        ensure!(
            dago_common::text::is_plain_name(name),
            "{name:?} is not a mechanism's name; use letters, digits, - and _"
        );
        ensure!(chosen.iter().all(|one| one.name != *name), "{name:?} is there twice; keep one");
        let one = find(name)?;
        for other in one.before.iter().chain(&one.yields_to).chain(one.overrides.keys()) {
            find(other).with_context(|| format!("mechanism {name:?}"))?;
        }
        if let Some(both) = one.yields_to.iter().find(|other| one.overrides.contains_key(*other)) {
            anyhow::bail!("mechanism {name:?} overrides {both:?} and yields to it; keep one");
        }
        chosen.push(one);
    }
    Ok(chosen)
}

/// As listed, but for what `before` says.
fn in_order(mut waiting: Vec<&Mechanism>) -> Result<Vec<&Mechanism>> {
    let mut ordered = Vec::new();
    while let Some(first) = waiting.first() {
        let is_free =
            |one: &&Mechanism| !waiting.iter().any(|other| other.before.contains(&one.name));
        let next = waiting.iter().position(is_free).with_context(|| {
            format!("`before` runs in a circle that holds up {:?}; remove one", first.name)
        })?;
        ordered.push(waiting.remove(next));
    }
    Ok(ordered)
}

fn watchers(rules: &[Rule], symbol: &Term) -> Vec<Watcher> {
    let has = |terms: &[Term]| terms.iter().any(|term| term.covers(symbol));
    let watching = rules.iter().enumerate();
    let watching = watching.filter(|(_, rule)| rule.watched().any(|term| term.covers(symbol)));
    watching
        .map(|(index, rule)| Watcher {
            rule: index,
            letter: narrowest(&rule.terms, symbol),
            judges: has(rule.judged()),
            resets: has(&rule.until),
            counters: (0..rule.counters.len())
                .filter(|&at| has(&rule.counters[at].terms))
                .collect(),
        })
        .collect()
}
