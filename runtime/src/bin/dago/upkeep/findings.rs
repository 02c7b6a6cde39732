//! How the findings of `dago doctor` and `dago host check` are shown.

use anyhow::Result;
use dago::cli::table::{row, table};
use dago::cli::{json, print};
use dago_host::upkeep::findings::{Finding, Findings, State};

/// Returns the exit status.
pub fn show(Findings(findings): &Findings, as_json: bool) -> Result<u8> {
    let count = |state| findings.iter().filter(|one| one.state == state).count();
    let failed = count(State::Failed);
    if as_json {
        print(json(&serde_json::json!({"ok": failed == 0, "checks": findings}))?)?;
    } else {
        let tally = [State::Ok, State::Waived, State::Warning, State::Failed]
            .into_iter()
            .filter(|&state| count(state) > 0 || state == State::Failed)
            .map(|state| format!("{} {}", count(state), word(state)));
        let rows = findings.iter().flat_map(rows);
        print(format!("{}\n{}\n", table(rows), Vec::from_iter(tally).join(", ")))?;
    }
    Ok(u8::from(failed > 0))
}

fn word(state: State) -> &'static str {
    match state {
        State::Ok => "ok",
        State::Warning => "warning",
        State::Waived => "waived",
        State::Failed => "FAILED",
    }
}

fn rows(finding: &Finding) -> Vec<Vec<String>> {
    let subject = finding.subject.as_ref().map_or(String::new(), |one| format!("{one}: "));
    let mut rows = vec![row([&word(finding.state), &finding.check, &(subject + &finding.detail)])];
    rows.extend(finding.fix.iter().map(|fix| row([&"", &"", &format!("fix: {fix}")])));
    rows
}
