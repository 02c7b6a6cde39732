//! `when`: comparisons of arguments, variables, counts and rates.

use std::cmp::Ordering;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use dago_common::units::{Size, Span};
use wildmatch::WildMatch;

use super::event::as_it_arrives;
use super::{Event, Term, names};

const MAX_BYTES: usize = 1000;
/// Each event that a window or `distinct` counts is stored.
const MAX_REMEMBERED: u64 = 1000;

#[derive(Debug)]
pub(super) enum Condition {
    Any(Vec<Condition>),
    All(Vec<Condition>),
    Not(Box<Condition>),
    Compare(Operand, Comparison, Operand),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Comparison {
    /// Whether it holds for less, for equal and for greater.
    Order([bool; 3]),
    Glob,
}

#[derive(Debug)]
pub(super) enum Operand {
    Number(f64),
    Text(String),
    /// From 1 on. 0 is all of them.
    Argument(usize),
    ArgumentCount,
    Variable(String),
    /// One of the mechanism's counters, divided by this.
    Count(usize, f64),
}

#[derive(Debug)]
pub(super) struct Counter {
    pub terms: Vec<Term>,
    pub window: Option<Duration>,
    /// Events with the same arguments count once.
    pub distinct: bool,
    /// Counting on from here would change no comparison.
    pub most: u64,
}

/// What a condition looks at.
pub(super) struct Facts<'a> {
    pub event: &'a Event,
    pub variable: &'a mut dyn FnMut(&str) -> Option<String>,
    pub count: &'a dyn Fn(usize) -> u64,
}

impl Condition {
    pub fn parse(text: &str) -> Result<(Self, Vec<Counter>)> {
        ensure!(text.len() <= MAX_BYTES, "it is over {MAX_BYTES} bytes long");
        let mut parser = Parser { rest: text, counters: Vec::new() };
        let condition = parser.any()?;
        ensure!(
            parser.rest.trim().is_empty(),
            "expected `and` or `or` at {:?}",
            parser.rest.trim()
        );
        Ok((condition, parser.counters))
    }

    /// `None` if a value is missing, is no number where one is needed, or can be read in two ways.
    pub fn holds(&self, facts: &mut Facts) -> Option<bool> {
        self.decide(&mut |left, comparison, right| {
            let (sides, event) = ([left, right], facts.event);
            let is_numeric = sides.iter().any(|side| matches!(side, Operand::Number(_)));
            let mut values = [left.value(facts)?, right.value(facts)?];
            let Some(at) = sides.iter().position(|side| matches!(side, Operand::Argument(_)))
            else {
                return comparison.holds(&values, is_numeric);
            };
            if !event.name.starts_with(names::SYS) {
                values[1 - at] = as_it_arrives(&event.name, &values[1 - at]);
                return comparison.holds(&values, is_numeric);
            }
            let Some(readings) = readings(&values[at], values[1 - at].starts_with('-')) else {
                return comparison.holds(&values, is_numeric);
            };
            let [wide, narrow] = readings.map(|reading| {
                values[at] = reading;
                comparison.holds(&values, is_numeric)
            });
            wide.filter(|_| wide == narrow)
        })
    }

    /// Whether it is false for all values from 0 to the `most` of each variable.
    pub fn is_never_true(&self, most: &dyn Fn(&str) -> Option<f64>) -> bool {
        let range = |operand: &Operand| match operand {
            Operand::Number(number) => Some((*number, *number)),
            Operand::Variable(name) => most(name).map(|most| (0.0, most)),
            Operand::Count(..) | Operand::ArgumentCount => Some((0.0, f64::INFINITY)),
            _ => None,
        };
        let decided = self.decide(&mut |left, comparison, right| {
            let Comparison::Order(holds) = comparison else { return None };
            let (left, right) = (range(left)?, range(right)?);
            let ends = [left.0.partial_cmp(&right.1)?, left.1.partial_cmp(&right.0)?];
            let [least, greatest] = ends.map(|order: Ordering| (order as i8 + 1) as usize);
            holds[least..=greatest].iter().all(|&one| one == holds[least]).then_some(holds[least])
        });
        decided == Some(false)
    }

    /// Logic in which a comparison may be unknown.
    fn decide(
        &self,
        compare: &mut dyn FnMut(&Operand, Comparison, &Operand) -> Option<bool>,
    ) -> Option<bool> {
        let (parts, decisive) = match self {
            Self::Compare(left, comparison, right) => return compare(left, *comparison, right),
            Self::Not(inner) => return inner.decide(compare).map(|holds| !holds),
            Self::Any(parts) => (parts, true),
            Self::All(parts) => (parts, false),
        };
        let mut outcome = Some(!decisive);
        for part in parts {
            match part.decide(compare) {
                Some(holds) if holds == decisive => return Some(decisive),
                Some(_) => {}
                None => outcome = None,
            }
        }
        outcome
    }

    pub fn variables(&self) -> Vec<String> {
        let mut names = Vec::new();
        self.decide(&mut |left, _, right| {
            for side in [left, right] {
                if let Operand::Variable(name) = side {
                    names.push(name.clone());
                }
            }
            None
        });
        names
    }
}

impl Comparison {
    fn holds(self, [left, right]: &[String; 2], is_numeric: bool) -> Option<bool> {
        let Self::Order(holds) = self else { return Some(WildMatch::new(right).matches(left)) };
        let order = match is_numeric || holds[0] != holds[2] {
            true => number(left)?.partial_cmp(&number(right)?)?,
            false => left.cmp(right),
        };
        Some(holds[(order as i8 + 1) as usize])
    }
}

/// What the kernel may take a register for. Of an `int` it reads only the lower half, and the
/// agent chooses the other.
fn readings(register: &str, is_signed: bool) -> Option<[String; 2]> {
    let register: u64 = register.parse().ok()?;
    Some(match is_signed {
        true => [(register as i64).to_string(), (register as i32).to_string()],
        false => [register.to_string(), (register as u32).to_string()],
    })
}

fn number(text: &str) -> Option<f64> {
    text.trim().parse().ok().filter(|number: &f64| number.is_finite())
}

impl Operand {
    fn value(&self, facts: &mut Facts) -> Option<String> {
        let arguments = &facts.event.arguments;
        Some(match self {
            Self::Number(number) => number.to_string(),
            Self::Text(text) => text.clone(),
            Self::Argument(0) => arguments.join(" "),
            Self::Argument(place) => arguments.get(place - 1).cloned().unwrap_or_default(),
            Self::ArgumentCount => arguments.len().to_string(),
            Self::Variable(name) => (facts.variable)(name)?,
            Self::Count(counter, per) => ((facts.count)(*counter) as f64 / per).to_string(),
        })
    }
}

struct Parser<'a> {
    rest: &'a str,
    counters: Vec<Counter>,
}

impl<'a> Parser<'a> {
    fn sign(&mut self, sign: &str) -> bool {
        self.rest.trim_start().strip_prefix(sign).map(|rest| self.rest = rest).is_some()
    }

    fn word(&mut self) -> &'a str {
        let text = self.rest.trim_start();
        let end = text.find(|c: char| c.is_whitespace() || "()<>=!~,'\"".contains(c));
        let (word, rest) = text.split_at(end.unwrap_or(text.len()));
        self.rest = rest;
        word
    }

    fn keyword(&mut self, keyword: &str) -> bool {
        let before = self.rest;
        self.word() == keyword || {
            self.rest = before;
            false
        }
    }

    fn any(&mut self) -> Result<Condition> {
        let mut parts = vec![self.all()?];
        while self.keyword("or") {
            parts.push(self.all()?);
        }
        Ok(Condition::Any(parts))
    }

    fn all(&mut self) -> Result<Condition> {
        let mut parts = vec![self.one()?];
        while self.keyword("and") {
            parts.push(self.one()?);
        }
        Ok(Condition::All(parts))
    }

    fn one(&mut self) -> Result<Condition> {
        if self.keyword("not") {
            return Ok(Condition::Not(self.one()?.into()));
        }
        if self.sign("(") {
            let inner = self.any()?;
            ensure!(self.sign(")"), "a ( has no )");
            return Ok(inner);
        }
        let (left, comparison, right) = (self.operand()?, self.comparison()?, self.operand()?);
        for (side, other) in [(&left, &right), (&right, &left)] {
            let Operand::Count(counter, per) = *side else { continue };
            let (Operand::Number(bound), Comparison::Order(_)) = (other, comparison) else {
                bail!("a count or a rate must be compared with a number");
            };
            let counter = &mut self.counters[counter];
            counter.most = ((bound * per).ceil() as u64).saturating_add(1);
            ensure!(
                counter.most <= MAX_REMEMBERED + 1 || counter.window.is_none() && !counter.distinct,
                "a window or `distinct` can count {MAX_REMEMBERED} events at most"
            );
        }
        Ok(Condition::Compare(left, comparison, right))
    }

    fn comparison(&mut self) -> Result<Comparison> {
        let signs = [
            ("<=", Comparison::Order([true, true, false])),
            (">=", Comparison::Order([false, true, true])),
            ("==", Comparison::Order([false, true, false])),
            ("!=", Comparison::Order([true, false, true])),
            ("<", Comparison::Order([true, false, false])),
            (">", Comparison::Order([false, false, true])),
            ("~", Comparison::Glob),
        ];
        let found = signs.into_iter().find(|(sign, _)| self.sign(sign));
        let (_, comparison) =
            found.with_context(|| format!("expected < <= == != >= > or ~ at {:?}", self.rest))?;
        Ok(comparison)
    }

    fn operand(&mut self) -> Result<Operand> {
        if let Some(quote) = ["'", "\""].into_iter().find(|quote| self.sign(quote)) {
            let (text, rest) = self.rest.split_once(quote).context("a quote is not closed")?;
            self.rest = rest;
            return Ok(Operand::Text(text.to_owned()));
        }
        let word = self.word();
        let place = word.strip_prefix("arg").and_then(|place| place.parse().ok());
        Ok(match word {
            "" => bail!("expected a value at {:?}", self.rest),
            "count" | "rate" | "distinct" if self.sign("(") => self.count(word)?,
            "args" => Operand::Argument(0),
            "argc" => Operand::ArgumentCount,
            _ if place.is_some_and(|place| place > 0) => Operand::Argument(place.unwrap_or(0)),
            _ if word.starts_with(|c: char| c.is_alphabetic() || c == '_') => {
                Operand::Variable(word.to_owned())
            }
            // Only sizes such as 64MiB: 10m could be minutes.
            _ if word.ends_with('B') => Operand::Number(word.parse::<Size>()?.0 as f64),
            _ => Operand::Number(number(word).with_context(|| {
                format!("{word:?} is not a number; write a time in seconds, a size as 64MiB, and text in quotes")
            })?),
        })
    }

    fn count(&mut self, function: &str) -> Result<Operand> {
        let terms = Term::expand(self.word())?;
        let window = self.sign(",").then(|| self.word().parse::<Span>()).transpose()?;
        ensure!(self.sign(")"), "write {function}(EVENT) or {function}(EVENT, TIME)");
        let is_rate = function == "rate";
        let window = window.or(is_rate.then_some(Span::seconds(1))).map(|window| window.0);
        self.counters.push(Counter { terms, window, distinct: function == "distinct", most: 0 });
        let per = window.filter(|_| is_rate).map_or(1.0, |window| window.as_secs_f64());
        Ok(Operand::Count(self.counters.len() - 1, per))
    }
}
