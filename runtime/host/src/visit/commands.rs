//! The commands of a sandbox: each is judged and put on record before it runs, and gets a report.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use dago_agent::{Reason, Report};
use dago_common::units::Time;
use dago_jail::Exec;
use dago_rules::mechanisms::{Event, names};
use dago_supervisor::{Clients, Ending, Number, Outcome};
use dago_wire::sandbox::{Copy, End, Start, Tell};
use serde_json::json;

use super::{Denied, Visit, report};
use crate::audit::Kind;

/// How many of DAGO's own lines wait for the next command that ends.
const MAX_NOTES: usize = 100;

/// Asked before each command, and every second.
pub type Check = Box<dyn FnMut() -> Standing>;

/// Whether the owner of a sandbox may still have it.
#[derive(Clone)]
pub enum Standing {
    Good,
    /// No command starts while this can't be told.
    Unknown(String),
    /// The sandbox ends.
    Lost(String),
}

pub(super) struct Commands {
    environment: Vec<(String, String)>,
    notes: Vec<String>,
    check: Check,
    checked: Instant,
}

impl Commands {
    pub fn new(environment: Vec<(String, String)>, check: Check) -> Self {
        Self { environment, notes: Vec::new(), check, checked: Instant::now() }
    }
}

impl Visit<'_> {
    pub fn is_sandbox(&self) -> bool {
        self.commands.is_some()
    }

    pub(super) fn keep_note(&mut self, words: String) {
        let notes = self.commands.iter_mut().map(|commands| &mut commands.notes);
        notes.filter(|notes| notes.len() < MAX_NOTES).for_each(|notes| notes.push(words.clone()));
    }

    pub(super) fn check_standing_if_due(&mut self) {
        let is_due = |commands: &Commands| commands.checked.elapsed() >= Duration::from_secs(1);
        if self.commands.as_ref().is_some_and(is_due) {
            let _ = self.check_standing();
        }
    }

    fn check_standing(&mut self) -> Result<()> {
        let Some(commands) = &mut self.commands else { return Ok(()) };
        commands.checked = Instant::now();
        match (commands.check)() {
            Standing::Good => Ok(()),
            Standing::Unknown(why) => bail!(why),
            Standing::Lost(why) => {
                self.end(Ending::Policy(why.clone()));
                bail!(why)
            }
        }
    }

    pub(super) fn judge_command(&mut self, number: Number, start: Start) {
        match self.prepare_command(start) {
            Ok(exec) => self.supervisor.start_command(number, exec),
            Err(why) => {
                let report = Report { message: Some(format!("{why:#}")), ..self.blank_report() };
                let reason = if why.is::<Denied>() { Reason::Policy } else { report.reason };
                self.conclude_command(number, &Report { reason, ..report });
            }
        }
    }

    fn prepare_command(&mut self, start: Start) -> Result<Exec> {
        let Start { command, copy, env, cwd, one_output, .. } = start;
        let text = |path: &dago_wire::sandbox::Bytes| {
            vec![std::ffi::OsString::from(path.clone()).to_string_lossy().into_owned()]
        };
        let (name, arguments) = match &copy {
            None => ("exec", command.clone()),
            Some(Copy::In { path, .. }) => ("copy_in", text(path)),
            Some(Copy::Out { path, .. }) => ("copy_out", text(path)),
        };
        self.audit.sample(Kind::Request, name, || json!({"request": name, "arguments": arguments}));
        self.check_standing()?;
        ensure!(command.is_empty() == copy.is_some(), "give either a command or a copy");
        for (name, value) in &env {
            ensure!(
                !name.is_empty() && !name.contains(['=', '\0']) && !value.contains('\0'),
                "{name:.64?} can't be an environment variable"
            );
        }
        if matches!(copy, Some(Copy::Out { .. })) {
            self.permit(&Event::bare(names::FILES))
                .map_err(|why| why.context("files are withheld"))?;
        }
        let ours = self.commands.iter().flat_map(|commands| commands.environment.iter().cloned());
        let environment: BTreeMap<String, String> = ours.chain(env).collect();
        Ok(Exec {
            command,
            copy,
            environment: environment.into_iter().collect(),
            directory: cwd,
            one_output: one_output && !self.admission.plan.judges_output,
            ..Exec::default()
        })
    }

    pub(super) fn report_command(&mut self, number: Number, outcome: &Outcome) {
        let report = report::of(outcome, self.blank_report(), &self.admission.terms);
        let report = self.unless_withheld(report);
        self.conclude_command(number, &report);
    }

    fn unless_withheld(&mut self, report: Report) -> Report {
        match self.permit(&Event::new(names::EXIT, [report.exit_status])) {
            Ok(()) => report,
            Err(why) => report.withheld(format!("how it ended is withheld: {why}")),
        }
    }

    /// Nothing tells which command a denial was about, so the next to end carries them all.
    fn conclude_command(&mut self, number: Number, report: &Report) {
        let kept = self.commands.as_mut().map(|commands| std::mem::take(&mut commands.notes));
        let mut notes = kept.unwrap_or_default();
        notes.extend(self.denials.take_summary());
        notes.retain(|_| self.permit(&Event::new(names::OUTPUT, ["note"])).is_ok());
        let notes = notes.into_iter().map(|text| Tell::Note { text });
        let messages = notes.chain([Tell::Finished { report: json!(report) }]);
        self.supervisor.conclude(number, messages.collect());
    }

    /// Takes a sandbox down. Its clients have yet to be told.
    pub fn finish_sandbox(mut self) -> (End, Option<Clients>) {
        self.stop();
        let (ending, report) = (self.supervisor.outcome().ending, self.report());
        let (reason, message) = match ending {
            Some(Ending::Finished) => ("removed".into(), "it was removed".into()),
            Some(Ending::Idle) => {
                ("idle".into(), "it had no command for its idle time (--idle)".into())
            }
            // The host's own words tell nothing of what the sandbox has seen.
            Some(Ending::Policy(why)) => ("policy".into(), why),
            _ => {
                let Report { reason, message, .. } = self.unless_withheld(report);
                (json!(reason).as_str().unwrap_or_default().into(), message.unwrap_or_default())
            }
        };
        let clients = self.supervisor.take_clients();
        self.finish();
        (End { reason, message, time: Time::now().to_string() }, clients)
    }
}
