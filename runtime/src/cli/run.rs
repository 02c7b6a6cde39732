//! `dago-run`.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::CommandFactory;
use dago_agent::{Envelope, NeverStarted, Report, Requests};
use dago_archive::returned::Run;
use dago_archive::stored;
use dago_client::{Journeys, unseal};
use dago_common::grants::Share;
use dago_common::text::is_plain_name;
use dago_host::journey::local::{self, LocalRun, Ran};
use dago_host::{Home, Host, gate, sandbox};
use dago_rules::DEFAULT_TIER;

use super::options::{Results, Work};
use super::printer::{Printer, print_result};
use super::ssh_verbs::SshVerbs;

const EXIT_STATUS: &str = "\
Exit status: the program's own; 128+N for signal N (137 when out of memory); 124 for a time limit;
125 when DAGO refuses or fails.

With no AGENT, as sshd's ForceCommand, it serves the SSH request.";

/// Run an agent, or any command, in a jail that needs no root
#[derive(clap::Parser)]
#[command(name = "dago-run", version, after_help = EXIT_STATUS, args_override_self = true)]
#[command(
    override_usage = "dago-run [OPTIONS] AGENT\n       dago-run [OPTIONS] -- COMMAND...\n       dago-run [OPTIONS] --image NAME"
)]
pub struct Arguments {
    /// The folder with host.toml, ssh_config and the state [default: the XDG folders]
    #[arg(long, env = "DAGO_HOME", value_name = "DIR")]
    home: Option<PathBuf>,

    /// The tier of host.toml that the options go on top of
    #[arg(long, value_name = "NAME", default_value = DEFAULT_TIER)]
    tier: String,

    /// Offer SRC to the agent's `attach NAME`, as a host would: to rehearse with stand-in data
    #[arg(long, value_name = "NAME=SRC[:DEST]", value_parser = attachable)]
    attach: Vec<(String, Share)>,

    /// For programs: serve the sandbox protocol on standard input and output
    #[arg(long)]
    sandbox_protocol: bool,

    #[command(flatten)]
    work: Work,
}

fn attachable(text: &str) -> Result<(String, Share)> {
    let (name, share) = text.split_once('=').context("write NAME=SRC, or NAME=SRC:DEST")?;
    ensure!(is_plain_name(name.trim()), "{name:?} is not a plain name");
    Ok((name.trim().to_owned(), share.parse()?))
}

pub fn main(Arguments { home, tier, attach, sandbox_protocol, mut work }: Arguments) -> Result<u8> {
    work.complete();
    if sandbox_protocol {
        ensure!(
            work.is_empty() && work.flags.requests() == Requests::default() && tier == DEFAULT_TIER,
            "--sandbox-protocol takes only --home; limits and grants go in the protocol's `create`"
        );
        let caller = Home::find(home.as_deref()).map(|home| (home, sandbox::Owner::Account));
        return sandbox::relay::serve(caller).map(|()| 0);
    }
    let _reader = work.source().prepare();
    let home = Home::find(home.as_deref());
    if work.is_empty() {
        if std::env::var_os("SSH_CONNECTION").is_none() || io::stdin().is_terminal() {
            eprint!("{}", Arguments::command().render_help());
            return Ok(Report::REFUSED);
        }
        let has_no_flags = work.flags.requests() == Requests::default()
            && tier == DEFAULT_TIER
            && attach.is_empty();
        let load = |home| {
            ensure!(has_no_flags, "under sshd, limits and grants go in host.toml");
            Host::load(home)
        };
        return gate::serve(home?, load, &SshVerbs);
    }

    let host = home.and_then(Host::load);
    let envelope = work.envelope(local::OWNER);
    let (id, name) =
        (envelope.id(), host.as_ref().map_or("localhost", |host| &host.config.name).to_owned());
    let outcome = work.results.prepare().and(host).map_err(NeverStarted::mark).and_then(|host| {
        if work.slurm.job().is_some() {
            ensure!(
                attach.is_empty(),
                "--attach is for a rehearsal here; leave it out, or --slurm"
            );
            return work.run_by_slurm(&host, Some(tier.clone()), work.read_stdin()?);
        }
        let (secret_values, attachable) =
            (work.flags.secret_values(), attach.into_iter().collect());
        run(&Host { secret_values, attachable, ..host }, &tier, &work, envelope)
    });
    work.conclude(outcome, &id, &name)
}

fn run(host: &Host, tier: &str, work: &Work, envelope: Envelope) -> Result<Report> {
    let (quiet, wants_files) = (work.quiet, work.results.wants_files());
    let run =
        LocalRun { host, tier, flags: &work.flags.requests(), quiet, warns: !quiet, wants_files };
    let Ran { id, original: archive, is_signed, end } =
        run.run(envelope, |archive, storage| work.source().pack(archive, storage))?;
    let mut printer = Printer::plain(quiet);
    let Some((mut report, last)) = end else {
        let end = Journeys::own(host.clone()).follow(&id, &mut printer, wants_files)?;
        let end = end.unsealed(&host.home, &printer)?;
        // The report is written once, by our caller.
        let results = Results { report: None, ..work.results.clone() };
        return printer.deliver(&end, &results, Some(&archive), quiet);
    };
    let is_command = !work.command.is_empty();
    let run = Run { returned: &last, original: Some(&archive), is_command, has_moved: false };
    let delivered =
        work.results.show_files(Some(run), &mut report, quiet).and_then(|()| {
            match work.command.is_empty() {
                true => match is_signed
                    .then(|| unseal(stored::result(&last)?, &host.home, &printer))
                    .transpose()?
                    .flatten()
                {
                    Some(opened) => print_result(opened.text, false),
                    None => print_result(stored::result(&last)?, false),
                },
                false => Ok(()),
            }
        });
    Ok(delivered.map_or_else(|error| report.clone().failed(error), |()| report.clone()))
}
