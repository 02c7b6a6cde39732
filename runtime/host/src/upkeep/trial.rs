//! The doctor's own jails. They are built as an agent's is, and leave nothing in the spool or the log.

use anyhow::{Result, bail};
use dago_agent::{Envelope, Metadata, Report};
use dago_archive::source::Source;
use dago_common::disk::in_memory;
use dago_jail::{Jail, Machine, Spec};
use dago_rules::Tier;
use dago_wire::frames::{Kind, Log};

use crate::Host;
use crate::admission::Admission;
use crate::journey::local;
use crate::spool::Record;
use crate::visit::{Job, Output, Visit, Work};

pub struct Trials<'a> {
    /// The host without its `host.toml`, and so with no mechanisms and no audit.
    bare: Host,
    machine: &'a Machine,
}

pub struct Trial {
    pub report: Report,
    pub stdout: String,
    stderr: String,
}

impl<'a> Trials<'a> {
    pub fn new(host: &Host, machine: &'a Machine) -> Self {
        Self { bare: Host::unconfigured(host.home.clone()), machine }
    }

    /// Runs `command` in a jail that has `granted`.
    pub fn run(&self, granted: &Tier, command: &[&str]) -> Result<Trial> {
        let mut envelope = Envelope::new(local::OWNER, "doctor");
        envelope.command = command.iter().map(|&word| word.to_owned()).collect();
        let admission = Admission::of_tier(&self.bare, granted)?.with_command(&envelope)?;
        let (archive, output) = (in_memory()?, in_memory()?);
        Source::default().pack(&archive, admission.terms.storage)?;
        let record = &Record::new(envelope, Metadata::default(), 0);
        let log = Output::Log(Log::for_appending(output.try_clone()?, 0)?);
        let job = Job { record, work: Work::Archive(&archive, log), kill_mark: None };
        let mut visit = Visit::start(&self.bare, &admission, self.machine, job)?;
        visit.next_request();
        visit.stop();
        let (report, mut log) = (visit.finish(), Log::from(output, 0)?);
        let frames: Vec<_> = std::iter::from_fn(|| log.next_frame()).collect();
        let [stdout, stderr] = [Kind::Stdout, Kind::Stderr].map(|kind| {
            let frames = frames.iter().filter(|frame| frame.kind == kind);
            frames.map(|frame| String::from_utf8_lossy(&frame.bytes)).collect()
        });
        Ok(Trial { report, stdout, stderr })
    }

    /// Only builds a jail, whose image may have no program that we know.
    pub fn build(&self, spec: &Spec) -> Result<()> {
        Jail::build(spec, self.machine).map(drop)
    }
}

impl Trial {
    pub fn succeeded(self) -> Result<Self> {
        if self.report.exit_status != 0 {
            let why = self.report.message.as_deref().unwrap_or(self.stderr.trim());
            bail!("a program failed in the jail ({}): {why}", self.report.outcome());
        }
        Ok(self)
    }
}
