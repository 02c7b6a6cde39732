//! `dago-run`.

use std::fs::File;
use std::io::{self, IsTerminal, Seek};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::CommandFactory;

use super::options::Work;
use super::origin::{End, Origin, unseal};
use super::screen::{Screen, print_result};
use super::session;
use crate::agent::archive::{Contents, Papers, in_memory};
use crate::agent::signed::Signed;
use crate::agent::{Envelope, Header, Id, Reason, Report, Settings, returned};
use crate::journey::local::{self, Outcome, Run};
use crate::journey::{Caller, Site};
use crate::policy::{DEFAULT_TIER, Home, Host, Plan, Standing, Storage};
use crate::sys::signals;
use crate::text::say;
use crate::units::Size;
use crate::visit::Selection;

const EXIT_STATUS: &str = "\
Exit status: the program's own; 128+N for signal N (137 when out of memory); 124 for a time limit;
125 when DAGO refuses or fails.

With no AGENT, as sshd's ForceCommand, it serves the SSH request.";

/// Run an agent, or any command, in a jail that needs no root
#[derive(clap::Parser)]
#[command(name = "dago-run", version, after_help = EXIT_STATUS, args_override_self = true)]
#[command(override_usage = "dago-run [OPTIONS] AGENT\n       dago-run [OPTIONS] -- COMMAND...")]
pub struct Arguments {
    /// The folder with host.toml, ssh_config and the state [default: the XDG folders]
    #[arg(long, env = "DAGO_HOME", value_name = "DIR")]
    home: Option<PathBuf>,

    /// The tier of host.toml that the options go on top of
    #[arg(long, value_name = "NAME", default_value = DEFAULT_TIER)]
    tier: String,

    #[command(flatten)]
    work: Work,
}

pub fn main(Arguments { home, tier, work }: Arguments) -> Result<u8> {
    let host = Home::find(home.as_deref()).and_then(Host::load);
    if work.is_empty() {
        if std::env::var_os("SSH_CONNECTION").is_none() || io::stdin().is_terminal() {
            eprint!("{}", Arguments::command().render_help());
            return Ok(Report::REFUSED);
        }
        return session::serve(host.and_then(|host| {
            ensure!(
                work.settings == Settings::default() && tier == DEFAULT_TIER,
                "under sshd, limits and grants go in host.toml"
            );
            Ok(host)
        }));
    }

    let envelope = work.envelope(local::OWNER);
    let (id, name) =
        (envelope.id(), host.as_ref().map_or("localhost", |host| &host.config.name).to_owned());
    let outcome =
        work.results.prepare().and(host).and_then(|host| run(&host, &tier, &work, envelope));
    let report = outcome.unwrap_or_else(|error| Report::refusal(Some(&id), &name, error));
    if let Some(message) =
        report.message.as_ref().filter(|_| !work.quiet || report.reason == Reason::Refused)
    {
        say(format_args!(
            "{}{message}",
            if report.host == name { String::new() } else { format!("{}: ", report.host) }
        ));
    }
    work.results.write_report(&report)?;
    Ok(report.exit_status)
}

fn run(host: &Host, tier: &str, work: &Work, envelope: Envelope) -> Result<Report> {
    let (quiet, wants_files) = (work.quiet, work.results.wants_files());
    let terms = Terms { tier, settings: &work.settings, quiet, wants_files };
    let Visited { id, archive, is_signed, outcome } =
        terms.visit(host, envelope, |archive, storage| work.source().pack(archive, storage))?;
    let (report, last) = match outcome {
        Outcome::Ended { report, archive } => (report, archive),
        Outcome::Left(site) => {
            let end = follow(site, &id, quiet, wants_files)?.unsealed(&host.home)?;
            end.deliver(&work.results, Some(&archive))?;
            return Ok(end.report);
        }
    };
    let delivered = work.results.write_files(&last, Some(&archive)).and_then(|()| {
        match work.command.is_empty() {
            true => match is_signed
                .then(|| unseal(returned::result(&last)?, &host.home))
                .transpose()?
                .flatten()
            {
                Some(opened) => print_result(opened, false),
                None => print_result(returned::result(&last)?, false),
            },
            false => Ok(()),
        }
    });
    Ok(delivered.map_or_else(|error| report.clone().failed(error), |()| report.clone()))
}

/// Waits for an agent that has left a local run.
pub fn follow(site: Box<Site>, id: &Id, quiet: bool, with_files: bool) -> Result<End> {
    Origin::Here(site, Caller::Account)
        .wait(id.as_str(), &mut Screen::plain(quiet), with_files)
        .map_err(|error| super::send::way_back(&error, id))
}

/// What the caller of a local run chooses.
#[derive(Clone, Copy)]
pub struct Terms<'a> {
    pub tier: &'a str,
    /// They go on top of the tier.
    pub settings: &'a Settings,
    pub quiet: bool,
    pub wants_files: bool,
}

pub struct Visited {
    pub id: Id,
    /// As it went in.
    archive: File,
    is_signed: bool,
    pub outcome: Outcome,
}

impl Terms<'_> {
    /// The first visit of a local run. `pack` writes its archive, within the size that it is given.
    pub fn visit(
        self,
        host: &Host,
        mut envelope: Envelope,
        pack: impl FnOnce(&File, Size) -> Result<Contents>,
    ) -> Result<Visited> {
        let Self { tier, settings, quiet, wants_files } = self;
        let (granted, is_agent) =
            (host.config.tier(tier)?.overlaid(settings), envelope.command.is_empty());
        let mut archive = in_memory()?;
        let contents = pack(&archive, Plan::storage_limit(&granted))?;
        let papers = if is_agent { contents.papers()? } else { Papers::default() };
        if let Some(header) =
            is_agent.then(|| Signed::<Header>::detach(&archive)).transpose()?.flatten()
        {
            host.config.check_not_revoked(header.signer)?;
            envelope.owner = header.signer.to_string();
            envelope.adopt(header);
            envelope.check_signatures().and_then(|()| envelope.check_archive(&archive))?;
        }
        archive.rewind()?;
        let (id, standing) = (envelope.id(), Standing::local(tier, &envelope));
        let plan = Plan::decide(host, &granted, &papers.manifest.requests, Storage::None)?;
        ensure!(
            contents.storage <= plan.jail.storage.0,
            "the files don't fit in the storage that agent.toml asks for"
        );

        let machine = host.local_machine()?;
        if !machine.missing.is_empty() && !host.config.exists && !quiet {
            let losses: Vec<_> = machine
                .missing
                .iter()
                .map(|one| format!("{} ({})", one.protection, one.protection.loss()))
                .collect();
            say(format_args!("running without {}", losses.join(" and ")));
        }
        let selection = match (is_agent, wants_files) {
            (true, true) => Some(Selection::All),
            (true, false) => Some(Selection::Result),
            (false, files) => files.then_some(Selection::Changed),
        };
        signals::catch_interrupts();
        let run = Run {
            host,
            granted: &granted,
            plan: &plan,
            standing: &standing,
            machine: &machine,
            archive: &archive,
            selection,
            quiet,
        };
        let outcome = run.run(envelope, papers)?;
        Ok(Visited { id, archive, is_signed: standing.signer.is_some(), outcome })
    }
}
