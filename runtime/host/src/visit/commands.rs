//! The commands of a sandbox: each is judged and put on record before it runs, and gets a report.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use dago_agent::{Key, Reason, Report};
use dago_common::grants::ImageName;
use dago_common::units::Time;
use dago_image::Image;
use dago_jail::Exec;
use dago_jail::scratch::Changes;
use dago_rules::mechanisms::{Event, names};
use dago_supervisor::{Clients, Ending, Number, Outcome};
use dago_wire::sandbox::{Copy, End, Start, Tell};
use serde_json::json;

use super::{Denied, Visit, report};
use crate::audit::Kind;
use crate::snapshots::Snapshot;

/// How many of DAGO's own lines wait for the next command that ends.
const MAX_NOTES: usize = 100;

/// Asked before each command, and at [`Visit::check_interval`].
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
    changes: Option<Arc<Changes>>,
    /// Whose sandbox it is, if not the account's.
    key: Option<Key>,
    /// The one that is being made, in a thread of its own so that commands go on meanwhile.
    snapshot: Option<(Number, JoinHandle<Result<String>>)>,
}

impl Commands {
    pub fn new(
        environment: Vec<(String, String)>,
        check: Check,
        changes: Option<Changes>,
        key: Option<Key>,
    ) -> Self {
        let (changes, checked) = (changes.map(Arc::new), Instant::now());
        Self { environment, notes: Vec::new(), check, checked, changes, key, snapshot: None }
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

    /// Only a key can lose its standing, and a machine may have thousands of the account's own.
    pub(super) fn check_interval(&self) -> Option<Duration> {
        Some(Duration::from_secs(if self.commands.as_ref()?.key.is_some() { 1 } else { 10 }))
    }

    pub(super) fn check_standing_if_due(&mut self) {
        let is_due =
            |commands: &Commands| Some(commands.checked.elapsed()) >= self.check_interval();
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
        let started = self.record_command(&start).and_then(|()| match &start.snapshot {
            Some(name) => self.start_snapshot(number, name),
            None => {
                self.prepare_command(start).map(|exec| self.supervisor.start_command(number, exec))
            }
        });
        started.unwrap_or_else(|why| self.refuse_command(number, &why));
    }

    fn refuse_command(&mut self, number: Number, why: &anyhow::Error) {
        let report = Report {
            message: Some(format!("{why:#}")),
            never_started: true,
            ..self.blank_report()
        };
        let reason = if why.is::<Denied>() { Reason::Policy } else { report.reason };
        self.conclude_command(number, &Report { reason, ..report });
    }

    fn start_snapshot(&mut self, number: Number, name: &str) -> Result<()> {
        let name: ImageName = name.parse()?;
        // A later sandbox would have the files, and nothing of the mechanisms' state. What they forbid
        // may change while the files are read.
        ensure!(
            !self.admission.terms.rules.watches(names::FILES),
            "a mechanism of this tier watches `files`, and a snapshot would take them past it"
        );
        let (terms, wake) = (&self.admission.terms, self.supervisor.waker());
        let commands = self.commands.as_mut().context("this is no sandbox")?;
        ensure!(commands.snapshot.is_none(), "a snapshot is being made of it; wait for that one");
        let changes = commands.changes.clone().context("its files can't be read")?;
        let image = self.admission.image.as_ref().map(Image::try_clone).transpose()?;
        let (host, key) = (self.host.clone(), commands.key);
        let snapshot = Snapshot { host, key, name, image, is_root: terms.root, room: terms.room() };
        let thread = std::thread::Builder::new().spawn(move || {
            let (made, name) = (snapshot.make(&changes), &snapshot.name);
            wake();
            made.map(|size| {
                format!("stored {name} ({} of changes); use it with --image {name}", size.rounded())
            })
        })?;
        commands.snapshot = Some((number, thread));
        Ok(())
    }

    pub(super) fn conclude_snapshot(&mut self) {
        let Some((number, thread)) = self.commands.as_mut().and_then(|one| one.snapshot.take())
        else {
            return;
        };
        match thread.join().expect("a panic ends the process") {
            Ok(words) => {
                let (reason, message, blank) = (Reason::Exit, Some(words), self.blank_report());
                self.conclude_command(
                    number,
                    &Report { reason, exit_status: 0, never_started: false, message, ..blank },
                );
            }
            Err(why) => self.refuse_command(number, &why.context("no snapshot was made")),
        }
    }

    fn record_command(
        &mut self,
        Start { command, copy, snapshot, connect, .. }: &Start,
    ) -> Result<()> {
        let text = |path: &dago_wire::sandbox::Bytes| {
            vec![std::ffi::OsString::from(path.clone()).to_string_lossy().into_owned()]
        };
        let (name, arguments) = match copy {
            _ if snapshot.is_some() => ("snapshot", Vec::from_iter(snapshot.clone())),
            _ if connect.is_some() => {
                ("forward", Vec::from_iter(connect.map(|port| port.to_string())))
            }
            None => ("exec", command.clone()),
            Some(Copy::In { path, .. } | Copy::Write { path }) => ("copy_in", text(path)),
            Some(Copy::Out { path, .. } | Copy::Read { path }) => ("copy_out", text(path)),
        };
        self.audit.require(Kind::Request, json!({"request": name, "arguments": arguments}))?;
        self.check_standing()
    }

    fn prepare_command(&mut self, start: Start) -> Result<Exec> {
        let Start { command, copy, connect, env, cwd, one_output, .. } = start;
        let given = [!command.is_empty(), copy.is_some(), connect.is_some()];
        ensure!(
            given.into_iter().filter(|&is| is).count() == 1,
            "give one of a command, a copy and a port"
        );
        for (name, value) in &env {
            ensure!(
                !name.is_empty() && !name.contains(['=', '\0']) && !value.contains('\0'),
                "{name:.64?} can't be an environment variable"
            );
        }
        if copy.as_ref().is_some_and(Copy::is_outward) {
            self.permit(&Event::bare(names::FILES))
                .map_err(|why| why.context("files are withheld"))?;
        }
        let ours = self.commands.iter().flat_map(|commands| commands.environment.iter().cloned());
        let environment: BTreeMap<String, String> = ours.chain(env).collect();
        Ok(Exec {
            command,
            copy,
            connect,
            environment: environment.into_iter().collect(),
            makes_directory: cwd.is_none(),
            directory: cwd.or_else(|| self.admission.directory(false)),
            max_holes: self.admission.terms.room().0,
            one_output: one_output && !self.admission.plan.judges_output,
            ..Exec::default()
        })
    }

    pub(super) fn report_command(&mut self, number: Number, outcome: &Outcome) {
        let blank = Report { denied: self.take_denied(), ..self.blank_report() };
        let report = report::of(outcome, blank, self.admission);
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
        notes.extend(self.denials.take_summary(report.exit_status != 0));
        notes.retain(|_| self.permit(&Event::new(names::OUTPUT, ["note"])).is_ok());
        let notes = notes.into_iter().map(|text| Tell::Note { text });
        let messages = notes.chain([Tell::Finished { report: json!(report) }]);
        self.supervisor.conclude(number, messages.collect());
    }

    /// Takes a sandbox down. Its clients have yet to be told.
    pub fn finish_sandbox(mut self) -> (End, Option<Clients>) {
        self.stop();
        // Its files are about to be deleted, and it must have all of them or none.
        self.conclude_snapshot();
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
