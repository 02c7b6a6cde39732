//! Where one mechanism gets in another's way: the rules of Malakuti, Bockisch and Aksit name the
//! suspects, and a search confirms or clears each.

use std::collections::BTreeSet;
use std::fmt;

use serde::Serialize;

use super::mechanism::Action;
use super::search::{self, Outcome};
use super::{Limits, Rules, Step, Stop};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Loop,
    Blocked,
    Injects,
    Hides,
    Halts,
}

/// A finding in terms of indices.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Suspect {
    pub kind: Kind,
    pub by: usize,
    pub with: usize,
    pub symbol: usize,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub rule: Kind,
    pub by: String,
    pub with: String,
    pub event: String,
    /// The shortest list of an agent's events that shows it.
    pub witness: Option<Vec<String>>,
    /// It depends on a `when`, or the search met its bound.
    pub possible: bool,
}

#[derive(Debug, Default, Serialize)]
pub struct Analysis {
    pub findings: Vec<Finding>,
    /// Suspects that no trace leads to.
    pub ruled_out: Vec<Finding>,
    /// Suspects that the policy has settled.
    pub resolved: Vec<Finding>,
}

impl Kind {
    fn is_error(self) -> bool {
        !matches!(self, Self::Hides | Self::Halts)
    }
}

impl Finding {
    pub fn is_error(&self) -> bool {
        self.rule.is_error()
    }

    /// What to write to settle it.
    pub fn remedy(&self) -> String {
        let Self { by, with, .. } = self;
        match self.rule {
            Kind::Loop => format!(
                "change what one invokes, or give {by} `overrides = {{ {with} = \"keep\" }}`"
            ),
            Kind::Blocked | Kind::Injects => {
                format!(
                    "give {by} `overrides = {{ {with} = \"keep\" }}` or `yields_to = [\"{with}\"]`"
                )
            }
            Kind::Hides | Kind::Halts => format!("give {with} `before = [\"{by}\"]`"),
        }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { by, with, event, .. } = self;
        match self.rule {
            Kind::Loop => write!(out, "loop: {by} invokes {event}, on which {with} acts again"),
            Kind::Blocked => write!(out, "blocked: {by} invokes {event}, which {with} stops"),
            Kind::Injects => write!(out, "injects: {by} invokes {event}, which {with} verifies"),
            Kind::Hides => write!(out, "hides: {by} suppresses {event}, which {with} would see"),
            Kind::Halts => write!(out, "halts: {by} halts at {event}, which ends {with} too"),
        }
    }
}

impl Rules {
    pub fn analyse(&self, limits: &dyn Limits) -> Analysis {
        self.examine(self.suspects(), limits)
    }

    /// The findings that keep a host from loading them. With no such suspect there is no search.
    pub fn errors(&self, limits: &dyn Limits) -> Vec<Finding> {
        let mut suspects = self.suspects();
        suspects.retain(|suspect| suspect.kind.is_error());
        self.examine(suspects, limits).findings
    }

    fn examine(&self, suspects: BTreeSet<Suspect>, limits: &dyn Limits) -> Analysis {
        let (resolved, open): (BTreeSet<_>, _) =
            suspects.into_iter().partition(|suspect| self.is_resolved(suspect));
        let finding = |suspect: Suspect, trace: Option<Vec<usize>>, possible| Finding {
            rule: suspect.kind,
            by: self.name(suspect.by).to_owned(),
            with: self.name(suspect.with).to_owned(),
            event: self.symbols[suspect.symbol].to_string(),
            witness: trace.map(|all| all.iter().map(|&at| self.symbols[at].to_string()).collect()),
            possible,
        };
        let resolved = resolved.into_iter().map(|one| finding(one, None, false)).collect();
        let mut analysis = Analysis { resolved, ..Analysis::default() };
        for (suspect, outcome) in search::settle(self, &open, limits) {
            match outcome {
                Outcome::Shown(trace) => {
                    analysis.findings.push(finding(suspect, Some(trace), false))
                }
                Outcome::Possible(trace) => analysis.findings.push(finding(suspect, trace, true)),
                Outcome::Never => analysis.ruled_out.push(finding(suspect, None, false)),
            }
        }
        analysis
    }

    fn is_resolved(&self, &Suspect { kind, by, with, .. }: &Suspect) -> bool {
        let is_overridden = self.overrides.contains_key(&(by, with));
        match kind {
            Kind::Loop => is_overridden,
            Kind::Injects | Kind::Blocked => is_overridden || self.yields.contains(&(by, with)),
            Kind::Hides | Kind::Halts => self.before.contains(&(with, by)),
        }
    }

    /// The paper's rules, which look only at what each mechanism may do on some event.
    fn suspects(&self) -> BTreeSet<Suspect> {
        let mut suspects = BTreeSet::new();
        let mut add = |step| self.implications(step, &mut |one| _ = suspects.insert(one));
        let judges = |symbol: usize| {
            self.watchers[symbol].iter().filter(|one| one.judges).map(|one| one.rule)
        };
        let stop = |rule: usize| match self.rules[rule].actions.last() {
            Some(Action::Return) => Some(Stop::Return),
            Some(Action::Dispatch(_)) => Some(Stop::Dispatch),
            Some(Action::Halt) => Some(Stop::Halt),
            _ => None,
        };
        let events: Vec<_> = self.symbols.iter().map(|symbol| symbol.event()).collect();
        for (symbol, event) in events.iter().enumerate() {
            for (by, how) in judges(symbol).filter_map(|by| Some((by, stop(by)?))) {
                add(Step::Stopped { by, event, invoker: None, how });
            }
        }
        let wakes = |rule: usize| {
            self.rules[rule].invoked().filter_map(|event| self.symbol(event)).flat_map(judges)
        };
        let reached: Vec<_> =
            (0..self.rules.len()).map(|rule| search::closure(rule, wakes)).collect();
        for (invoker, rule) in self.rules.iter().enumerate() {
            for event in rule.invoked() {
                add(Step::Invoked { by: invoker, event });
                for by in self.symbol(event).into_iter().flat_map(judges) {
                    let circle = reached[by].contains(&invoker).then_some(Stop::Loop);
                    for how in stop(by).into_iter().chain(circle) {
                        add(Step::Stopped { by, event, invoker: Some(invoker), how });
                    }
                }
            }
        }
        suspects
    }

    /// Gives each interference that `step` amounts to.
    pub(super) fn implications(&self, step: Step, found: &mut dyn FnMut(Suspect)) {
        let (Step::Invoked { by, event } | Step::Stopped { by, event, .. }) = step;
        let Some(symbol) = self.symbol(event) else { return };
        let mut found = |kind, by, with| {
            if by != with || kind == Kind::Loop {
                found(Suspect { kind, by, with, symbol });
            }
        };
        let watchers = self.watchers[symbol].iter().map(|watcher| watcher.rule);
        match step {
            Step::Invoked { .. } => watchers.for_each(|with| found(Kind::Injects, by, with)),
            Step::Stopped { invoker, how: Stop::Loop, .. } => {
                invoker.into_iter().for_each(|invoker| found(Kind::Loop, invoker, by));
            }
            Step::Stopped { invoker, how, .. } => {
                invoker.into_iter().for_each(|invoker| found(Kind::Blocked, invoker, by));
                match how {
                    Stop::Halt => {
                        (0..self.rules.len()).for_each(|with| found(Kind::Halts, by, with))
                    }
                    _ => watchers.for_each(|with| found(Kind::Hides, by, with)),
                }
            }
        }
    }
}
