//! What `dago doctor` and `dago host check` have found, and how it is shown.

use anyhow::Result;
use dago_jail::diagnosis::{Cause, Diagnosis};
use serde::Serialize;

use crate::cli::table::{row, table};
use crate::cli::{json, print};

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
struct Finding {
    check: String,
    /// Which share, tier or peer.
    subject: Option<String>,
    state: State,
    cause: Option<Cause>,
    detail: String,
    fix: Option<String>,
}

#[derive(Default)]
pub struct Findings(Vec<Finding>);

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

    /// Returns the exit status.
    pub fn show(self, as_json: bool) -> Result<u8> {
        let count = |state| self.0.iter().filter(|one| one.state == state).count();
        let failed = count(State::Failed);
        if as_json {
            print(json(&serde_json::json!({"ok": failed == 0, "checks": self.0}))?)?;
        } else {
            let tally = [State::Ok, State::Waived, State::Warning, State::Failed]
                .into_iter()
                .filter(|&state| count(state) > 0 || state == State::Failed)
                .map(|state| format!("{} {}", count(state), state.word()));
            let rows = self.0.iter().flat_map(Finding::rows);
            print(format!("{}\n{}\n", table(rows), Vec::from_iter(tally).join(", ")))?;
        }
        Ok(u8::from(failed > 0))
    }
}

impl State {
    fn word(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Warning => "warning",
            Self::Waived => "waived",
            Self::Failed => "FAILED",
        }
    }
}

impl Finding {
    fn rows(&self) -> Vec<Vec<String>> {
        let subject = self.subject.as_ref().map_or(String::new(), |one| format!("{one}: "));
        let mut rows = vec![row([&self.state.word(), &self.check, &(subject + &self.detail)])];
        rows.extend(self.fix.iter().map(|fix| row([&"", &"", &format!("fix: {fix}")])));
        rows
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
