//! One mechanism: as it is written, and compiled.

use std::collections::BTreeMap;
use std::str::FromStr;

use anyhow::{Context, Error, Result, bail, ensure};
use dago_common::sha256;
use serde::{Deserialize, Deserializer};

use super::condition::{Condition, Counter};
use super::pattern::{Automaton, Pattern};
use super::{Event, Term, names};

const MAX_ACTIONS: usize = 16;

/// A `[[mechanism]]` table.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Mechanism {
    pub name: String,
    expect: Option<String>,
    #[serde(default, deserialize_with = "one_or_more")]
    otherwise: Vec<String>,
    #[serde(default, deserialize_with = "one_or_more")]
    on: Vec<String>,
    after: Option<String>,
    #[serde(default, deserialize_with = "one_or_more")]
    until: Vec<String>,
    when: Option<String>,
    #[serde(default, rename = "do", deserialize_with = "one_or_more")]
    actions: Vec<String>,
    #[serde(default, deserialize_with = "one_or_more")]
    pub(super) before: Vec<String>,
    #[serde(default, deserialize_with = "fates")]
    pub(super) overrides: BTreeMap<String, Fate>,
    #[serde(default, deserialize_with = "one_or_more")]
    pub(super) yields_to: Vec<String>,
}

/// What becomes of the state of a mechanism that is overridden.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Fate {
    /// It stays as it was.
    Keep,
    /// It follows the invoked events, as far as they fit.
    Follow,
    /// It starts anew, and then follows them.
    Reset,
}

#[derive(Debug, PartialEq)]
pub(super) enum Action {
    Continue,
    Return,
    Dispatch(Event),
    Invoke(Event),
    Halt,
}

#[derive(Debug)]
pub(super) struct Rule {
    pub name: String,
    /// Changes whenever a stored state would mean something else.
    pub fingerprint: String,
    /// The automaton's alphabet.
    pub terms: Vec<Term>,
    pub automaton: Automaton,
    /// `None` for `expect`, which acts where its automaton can't go on.
    pub on: Option<Vec<Term>>,
    pub until: Vec<Term>,
    pub when: Option<Condition>,
    pub counters: Vec<Counter>,
    pub actions: Vec<Action>,
}

impl Mechanism {
    /// The detection rules that every tier may list.
    pub fn shipped() -> Result<Vec<Self>> {
        let mut file: BTreeMap<String, Vec<Self>> = toml::from_str(include_str!("detection.toml"))?;
        Ok(file.remove("mechanism").unwrap_or_default())
    }

    pub(super) fn compile(&self) -> Result<Rule> {
        let (key, text, actions) = match (&self.expect, self.on.is_empty()) {
            (Some(_), true) if self.after.is_some() => {
                bail!("`after` goes with `on`, not `expect`")
            }
            (Some(_), true) if self.actions.is_empty() => ("expect", &self.expect, &self.otherwise),
            (None, false) if self.otherwise.is_empty() => ("after", &self.after, &self.actions),
            _ => bail!("it needs either `expect` and `otherwise`, or `on` and `do`"),
        };
        let pattern = text.as_deref().map(Pattern::parse).transpose().context(key)?;
        let (on, until) = (set(&self.on).context("on")?, set(&self.until).context("until")?);
        let mut terms: Vec<Term> =
            pattern.iter().flat_map(Pattern::terms).chain(&on).cloned().collect();
        terms.sort();
        terms.dedup();
        ensure!(!terms.is_empty(), "it names no event");
        let automaton = match &pattern {
            Some(pattern) if self.expect.is_some() => pattern.prefixes(&terms).context(key)?,
            Some(pattern) => pattern.occurrences(&terms).context(key)?,
            None => Automaton::always(terms.len()),
        };
        let when = self.when.as_deref().map(Condition::parse).transpose().context("when")?;
        let (when, counters) = when.unzip();
        let meaning = serde_json::to_vec(&(
            &self.expect,
            &self.after,
            &terms.iter().map(Term::to_string).collect::<Vec<_>>(),
            &self.when,
        ))?;
        let rule = Rule {
            name: self.name.clone(),
            fingerprint: sha256::of(meaning)[..16].to_owned(),
            terms,
            automaton,
            on: self.expect.is_none().then_some(on),
            until,
            when,
            counters: counters.unwrap_or_default(),
            actions: actions.iter().map(|action| action.parse()).collect::<Result<_>>()?,
        };
        rule.check().map(|()| rule)
    }
}

impl Rule {
    fn check(&self) -> Result<()> {
        let Some((last, others)) = self.actions.split_last() else {
            bail!("it has no action; add `{}`", if self.on.is_some() { "do" } else { "otherwise" });
        };
        ensure!(self.actions.len() <= MAX_ACTIONS, "it may have {MAX_ACTIONS} actions at most");
        ensure!(
            others.iter().all(|action| matches!(action, Action::Invoke(_))),
            "only `invoke` can be followed by another action"
        );
        ensure!(
            !matches!(last, Action::Return | Action::Dispatch(_))
                || self.judged().iter().all(|term| term.name != names::DENIED),
            "what is `denied` is over, and can't be stopped; use `invoke alert` or `halt`"
        );
        Ok(())
    }

    /// The events on which it may act.
    pub fn judged(&self) -> &[Term] {
        self.on.as_ref().unwrap_or(&self.terms)
    }

    /// The events that it acts on or takes note of.
    pub fn watched(&self) -> impl Iterator<Item = &Term> {
        let counted = self.counters.iter().flat_map(|counter| &counter.terms);
        self.terms.iter().chain(&self.until).chain(counted)
    }

    pub fn invoked(&self) -> impl Iterator<Item = &Event> {
        self.actions.iter().filter_map(|action| match action {
            Action::Invoke(event) | Action::Dispatch(event) => Some(event),
            _ => None,
        })
    }
}

impl FromStr for Action {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let target = |text: &str| {
            let event: Event = text.parse()?;
            ensure!(
                !names::is_built_in(&event.name) || names::ACTIONS.contains(&event.name.as_str()),
                "{} can't be invoked or dispatched; only granted commands, alert and cut can",
                event.name
            );
            Ok(event)
        };
        Ok(match text.trim().split_once(' ').unwrap_or((text.trim(), "")) {
            ("continue", "") => Self::Continue,
            ("return", "") => Self::Return,
            ("halt", "") => Self::Halt,
            ("invoke", event) => Self::Invoke(target(event)?),
            ("dispatch", event) => Self::Dispatch(target(event)?),
            _ => bail!(
                "{text:?} is not an action; write continue, return, dispatch COMMAND, invoke \
                 COMMAND or halt"
            ),
        })
    }
}

fn set(texts: &[String]) -> Result<Vec<Term>> {
    let mut terms = Vec::new();
    for text in texts.iter().flat_map(|text| text.split('|')).map(str::trim) {
        ensure!(
            !text.contains(char::is_whitespace),
            "{text:?} is not one event; write NAME:ARGUMENT, and | between events"
        );
        terms.extend(Term::expand(text)?);
    }
    Ok(terms)
}

fn fates<'de, D: Deserializer<'de>>(input: D) -> Result<BTreeMap<String, Fate>, D::Error> {
    let advice = r#"write overrides = { NAME = "keep" }, or "follow" or "reset""#;
    BTreeMap::deserialize(input).map_err(|_| serde::de::Error::custom(advice))
}

fn one_or_more<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a string or a list of strings")]
    enum Texts {
        One(String),
        More(Vec<String>),
    }
    Ok(match Texts::deserialize(input)? {
        Texts::One(text) => vec![text],
        Texts::More(texts) => texts,
    })
}
