//! `dago-run`.

use std::io::{self, IsTerminal, Seek};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::CommandFactory;

use super::options::Work;
use super::origin::{Origin, unseal};
use super::screen::{Screen, print_result};
use super::session;
use crate::agent::archive::{Papers, in_memory};
use crate::agent::signed::Signed;
use crate::agent::{Envelope, Header, Reason, Report, Settings, returned};
use crate::journey::Caller;
use crate::journey::local::{self, Outcome, Run};
use crate::policy::{DEFAULT_TIER, Home, Host, Plan, Standing, Storage};
use crate::sys::signals;
use crate::text::say;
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

fn run(host: &Host, tier: &str, work: &Work, mut envelope: Envelope) -> Result<Report> {
    let (granted, is_agent) =
        (host.config.tier(tier)?.overlaid(&work.settings), work.command.is_empty());
    let mut archive = in_memory()?;
    let contents = work.source().pack(&archive, Plan::storage_limit(&granted))?;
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
    if !machine.missing.is_empty() && !host.config.exists && !work.quiet {
        let losses: Vec<_> = machine
            .missing
            .iter()
            .map(|one| format!("{} ({})", one.protection, one.protection.loss()))
            .collect();
        say(format_args!("running without {}", losses.join(" and ")));
    }
    let selection = match (is_agent, work.results.wants_files()) {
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
        quiet: work.quiet,
    };
    let (report, last) = match run.run(envelope, papers)? {
        Outcome::Ended { report, archive } => (report, archive),
        Outcome::Left(site) => {
            let origin = Origin::Here(site, Caller::Account);
            let (mut screen, files) = (Screen::plain(work.quiet), work.results.wants_files());
            let end = origin
                .wait(id.as_str(), &mut screen, files)
                .map_err(|error| super::send::way_back(&error, &id))?
                .unsealed(&host.home)?;
            end.deliver(&work.results, Some(&archive))?;
            return Ok(end.report);
        }
    };
    let delivered = work.results.write_files(&last, Some(&archive)).and_then(|()| match is_agent {
        true => match standing
            .signer
            .map(|_| unseal(returned::result(&last)?, &host.home))
            .transpose()?
            .flatten()
        {
            Some(opened) => print_result(opened, false),
            None => print_result(returned::result(&last)?, false),
        },
        false => Ok(()),
    });
    Ok(delivered.map_or_else(|error| report.clone().failed(error), |()| report.clone()))
}
