//! Regular expressions over events, as minimal automata.

use std::collections::HashMap;
use std::fmt::Write;
use std::hash::Hash;

use anyhow::{Context, Result, anyhow, bail, ensure};
use regex_automata::hybrid::dfa::DFA;
use regex_automata::nfa::thompson;
use regex_automata::util::start;
use regex_automata::{Anchored, MatchKind};

use super::Term;

const MAX_STATES: usize = 1000;
/// Each of a mechanism's events becomes one ASCII character.
const MAX_TERMS: usize = 128;
const MAX_COMPILED: usize = 1 << 20;

enum Token<'a> {
    Operator(&'a str),
    Any,
    Terms(Vec<Term>),
}

pub(super) struct Pattern<'a>(Vec<Token<'a>>);

/// State 0 is the start. The numbers depend on nothing but the language, so they can be stored.
#[derive(Debug)]
pub(super) struct Automaton {
    /// By state, then by term. `None` where no match can follow.
    pub next: Vec<Vec<Option<u16>>>,
    pub accepts: Vec<bool>,
}

impl<'a> Pattern<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        let (mut tokens, mut rest) = (Vec::new(), text.trim());
        ensure!(!rest.is_empty(), "it names no event");
        while !rest.is_empty() {
            let word = rest.find(|c: char| c.is_whitespace() || "()|*+?{".contains(c));
            let length = match word {
                Some(0) if rest.starts_with('{') => rest.find('}').context("a { has no }")? + 1,
                Some(0) => 1,
                other => other.unwrap_or(rest.len()),
            };
            tokens.push(match &rest[..length] {
                operator if word == Some(0) => Token::Operator(operator),
                "." => Token::Any,
                term if term.ends_with('.') => bail!("put a space before the . in {term}"),
                term => Token::Terms(Term::expand(term)?),
            });
            rest = rest[length..].trim_start();
        }
        Ok(Self(tokens))
    }

    pub fn terms(&self) -> impl Iterator<Item = &Term> {
        self.0.iter().flat_map(|token| match token {
            Token::Terms(terms) => &terms[..],
            _ => &[],
        })
    }

    /// Follows the traces that are the start of a match.
    pub fn prefixes(&self, terms: &[Term]) -> Result<Automaton> {
        Automaton::build(&self.regex(terms)?, terms.len())
    }

    /// Accepts the traces that hold a match anywhere.
    pub fn occurrences(&self, terms: &[Term]) -> Result<Automaton> {
        let regex = self.regex(terms)?;
        // Alone first: the brackets below could hide a stray one.
        Automaton::build(&regex, 0)?;
        Automaton::build(&format!("[[:ascii:]]*(?:{regex})[[:ascii:]]*"), terms.len())
    }

    fn regex(&self, terms: &[Term]) -> Result<String> {
        ensure!(terms.len() <= MAX_TERMS, "a mechanism may name {MAX_TERMS} events at most");
        let mut regex = String::new();
        for token in &self.0 {
            match token {
                Token::Operator("(") => regex += "(?:",
                Token::Operator(operator) => {
                    // `a+?` would be a lazy `a+`, where we mean an optional one.
                    ensure!(
                        !(*operator == "?" && regex.ends_with(['+', '}'])),
                        "put brackets round what the ? applies to"
                    );
                    regex += operator;
                }
                Token::Any => regex += "[[:ascii:]]",
                Token::Terms(named) => {
                    regex.push('[');
                    for (letter, term) in terms.iter().enumerate() {
                        if named.iter().any(|one| one.covers(term)) {
                            write!(regex, "\\x{letter:02x}")?;
                        }
                    }
                    regex.push(']');
                }
            }
        }
        Ok(regex)
    }
}

impl Automaton {
    /// Accepts every trace.
    pub fn always(terms: usize) -> Self {
        Self { next: vec![vec![Some(0); terms]], accepts: vec![true] }
    }

    fn build(regex: &str, terms: usize) -> Result<Self> {
        let too_large = || anyhow!("it needs over {MAX_STATES} states; split it, or use count()");
        // With its cache never cleared, the lazy automaton's states keep their names.
        let config = DFA::config().match_kind(MatchKind::All).minimum_cache_clear_count(Some(0));
        let nfa = thompson::Config::new().nfa_size_limit(Some(MAX_COMPILED));
        let nfa = thompson::Compiler::new()
            .configure(nfa.which_captures(thompson::WhichCaptures::None))
            .build(regex)
            .map_err(|error| match error.size_limit() {
                Some(_) => too_large(),
                None => anyhow!("it is not a regular expression; check its brackets and operators"),
            })?;
        let dfa = DFA::builder().configure(config).build_from_nfa(nfa).map_err(|_| too_large())?;
        let cache = &mut dfa.create_cache();
        let mut states =
            vec![dfa.start_state(cache, &start::Config::new().anchored(Anchored::Yes))?];
        let mut numbers = HashMap::from([(states[0], 0)]);
        let (mut next, mut accepts) = (Vec::new(), Vec::new());
        while let Some(&state) = states.get(next.len()) {
            ensure!(states.len() <= MAX_STATES, too_large());
            let mut row = Vec::new();
            for letter in 0..terms as u8 {
                let to = dfa.next_state(cache, state, letter).map_err(|_| too_large())?;
                row.push(*numbers.entry(to).or_insert_with(|| {
                    states.push(to);
                    states.len() - 1
                }));
            }
            accepts.push(dfa.next_eoi_state(cache, state).map_err(|_| too_large())?.is_match());
            next.push(row);
        }
        Ok(Self::minimal(&next, &accepts))
    }

    /// Moore's algorithm. The states come in breadth-first order, and so do their groups.
    fn minimal(next: &[Vec<usize>], accepts: &[bool]) -> Self {
        let mut groups = number(accepts.iter());
        loop {
            let signature = |(row, &own): (&Vec<usize>, &usize)| {
                (own, row.iter().map(|&to| groups[to]).collect::<Vec<_>>())
            };
            let finer = number(next.iter().zip(&groups).map(signature));
            if finer == groups {
                break;
            }
            groups = finer;
        }
        let is_dead = |state: usize| {
            !accepts[state] && next[state].iter().all(|&to| groups[to] == groups[state])
        };
        let mut automaton = Self { next: Vec::new(), accepts: Vec::new() };
        for (state, row) in next.iter().enumerate() {
            if groups[state] == automaton.next.len() {
                let row = row.iter().map(|&to| (!is_dead(to)).then_some(groups[to] as u16));
                automaton.next.push(row.collect());
                automaton.accepts.push(accepts[state]);
            }
        }
        automaton
    }
}

/// Gives equal keys one number, in the order in which they first come.
fn number<K: Eq + Hash>(keys: impl Iterator<Item = K>) -> Vec<usize> {
    let mut numbers = HashMap::new();
    keys.map(|key| {
        let fresh = numbers.len();
        *numbers.entry(key).or_insert(fresh)
    })
    .collect()
}
