//! Mechanisms that a tier's own limits keep from ever acting.

use serde::Serialize;

use super::mechanism::Rule;
use super::{Rules, Term, names};

/// What a tier allows, whatever its mechanisms say.
pub trait Limits {
    /// Why no agent can cause this event, if none can.
    fn forbids(&self, term: &Term) -> Option<String>;

    /// The most that a variable can be. It is never below zero.
    fn most(&self, variable: &str) -> Option<f64>;
}

/// For mechanisms that no tier lists.
pub struct Unlimited;

impl Limits for Unlimited {
    fn forbids(&self, _: &Term) -> Option<String> {
        None
    }

    fn most(&self, _: &str) -> Option<f64> {
        None
    }
}

#[derive(Debug, Serialize)]
pub struct Dead {
    pub mechanism: String,
    pub why: String,
}

impl Rule {
    /// Whether its `when` can't be true.
    pub(super) fn is_idle(&self, limits: &dyn Limits) -> bool {
        self.when.as_ref().is_some_and(|when| when.is_never_true(&|name| limits.most(name)))
    }
}

impl Rules {
    pub fn dead(&self, limits: &dyn Limits) -> Vec<Dead> {
        let dead = |rule: &Rule| {
            Some(Dead { mechanism: rule.name.clone(), why: self.why_dead(rule, limits)? })
        };
        self.rules.iter().filter_map(dead).collect()
    }

    fn why_dead(&self, rule: &Rule, limits: &dyn Limits) -> Option<String> {
        if rule.is_idle(limits) {
            return Some("its `when` can't be true within the tier's limits".to_owned());
        }
        let obstacle = |term: &Term| match names::ACTIONS.contains(&term.name.as_str()) {
            _ if self.invoked().any(|event| term.covers(&event.term())) => None,
            true => Some(format!("no mechanism invokes {term}")),
            false => limits.forbids(term),
        };
        let obstacles: Vec<Option<String>> = rule.terms.iter().map(obstacle).collect();
        let letters = || (0..obstacles.len()).filter(|&letter| obstacles[letter].is_none());
        let (mut places, mut next) = (vec![0], 0);
        while let Some(&place) = places.get(next) {
            for letter in letters() {
                let to = rule.automaton.next[place][letter].map(usize::from);
                let acts = rule.on.as_ref().map_or(to.is_none(), |on| {
                    rule.automaton.accepts[place]
                        && on.iter().any(|term| term.covers(&rule.terms[letter]))
                });
                if acts {
                    return None;
                }
                places.extend(to.filter(|to| !places.contains(to)));
            }
            next += 1;
        }
        let obstacles: Vec<String> = obstacles.into_iter().flatten().collect();
        Some(match obstacles.is_empty() {
            true => "every order of its events is as it expects".to_owned(),
            false => obstacles.join("; "),
        })
    }
}
