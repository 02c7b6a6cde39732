//! What `dago doctor` and `dago host check` have found.

use anyhow::Result;
use dago_jail::diagnosis::{Cause, Diagnosis};
use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Ok,
    /// Agents run, but something is amiss or could not be looked at.
    Warning,
    /// A protection is not in force, and `host.toml` allows that.
    Waived,
    Failed,
}

#[derive(Serialize)]
pub struct Finding {
    pub check: String,
    /// Which share, tier or peer.
    pub subject: Option<String>,
    pub state: State,
    pub cause: Option<Cause>,
    pub detail: String,
    pub fix: Option<String>,
}

#[derive(Default)]
pub struct Findings(pub Vec<Finding>);

/// One check, before its outcome is known.
pub struct Check<'a> {
    findings: &'a mut Findings,
    name: String,
    subject: Option<String>,
}

impl Findings {
    pub fn on(&mut self, check: impl ToString) -> Check<'_> {
        Check { findings: self, name: check.to_string(), subject: None }
    }
}

impl Check<'_> {
    pub fn of(self, subject: impl ToString) -> Self {
        Self { subject: Some(subject.to_string()), ..self }
    }

    pub fn pass(self, detail: impl Into<String>) {
        self.add(State::Ok, None, detail.into(), None);
    }

    pub fn warn(self, why: impl Into<Diagnosis>) {
        self.note(State::Warning, why.into());
    }

    pub fn fail(self, why: impl Into<Diagnosis>) {
        self.note(State::Failed, why.into());
    }

    pub fn judge(self, outcome: Result<impl Into<String>, impl Into<Diagnosis>>) {
        match outcome {
            Ok(detail) => self.pass(detail),
            Err(why) => self.fail(why),
        }
    }

    pub fn note(self, state: State, Diagnosis { cause, what, fix }: Diagnosis) {
        self.add(state, Some(cause), what, Some(fix).filter(|fix| !fix.is_empty()));
    }

    fn add(self, state: State, cause: Option<Cause>, detail: String, fix: Option<String>) {
        let Self { findings, name: check, subject } = self;
        findings.0.push(Finding { check, subject, state, cause, detail, fix });
    }
}
