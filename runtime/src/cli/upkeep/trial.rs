//! The doctor's own jails. They are built as an agent's is, and leave nothing in the spool or the log.

use anyhow::{Result, bail};

use crate::agent::archive::{Papers, in_memory};
use crate::agent::output::{Kind, Log};
use crate::agent::source::Source;
use crate::agent::{Envelope, Report, Settings};
use crate::jail::{Jail, Machine, Program};
use crate::journey::local;
use crate::policy::{Config, DEFAULT_TIER, Host, Plan, Standing, Storage};
use crate::visit::{Job, Output, Visit};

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
        Self { bare: Host { home: host.home.clone(), config: Config::default() }, machine }
    }

    /// Runs `command` in a jail that has `granted`.
    pub fn run(&self, granted: &Settings, command: &[&str]) -> Result<Trial> {
        let plan = Plan::decide(&self.bare, granted, &Settings::default(), Storage::Spool)?;
        let mut envelope = Envelope::new(local::OWNER, "doctor");
        envelope.command = command.iter().map(|&word| word.to_owned()).collect();
        let (archive, output) = (in_memory()?, in_memory()?);
        Source { agent: None, inputs: &[], set: &[], stdin: None }
            .pack(&archive, plan.jail.storage)?;
        let job = Job {
            host: &self.bare,
            standing: &Standing::local(DEFAULT_TIER, &envelope),
            sender: None,
            envelope: &envelope,
            papers: &Papers::default(),
            archive: &archive,
            attempt: 1,
            kill_mark: None,
        };
        let log = Output::Log(Log::for_appending(output.try_clone()?)?);
        let mut visit = Visit::start(&plan, self.machine, job, log)?;
        visit.run();
        visit.stop();
        let (report, mut log) = (visit.finish(), Log::from(output, 0)?);
        let frames: Vec<_> = std::iter::from_fn(|| log.next_frame()).collect();
        let [stdout, stderr] = [Kind::Stdout, Kind::Stderr].map(|kind| {
            let frames = frames.iter().filter(|frame| frame.kind == kind);
            frames.map(|frame| String::from_utf8_lossy(&frame.bytes)).collect()
        });
        Ok(Trial { report, stdout, stderr })
    }

    /// Only builds the jail of `plan`, whose image may have no program that we know.
    pub fn build(&self, plan: &Plan) -> Result<()> {
        let program = Program { command: &[], environment: Vec::new(), one_output: false };
        Jail::build(&plan.jail, self.machine, &program).map(drop)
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
