//! `dago send`.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, Error, Result, anyhow, ensure};
use dago::cli::options::Work;
use dago::cli::printer::Printer;
use dago::cli::{flags, print, show};
use dago_agent::NeverStarted;
use dago_archive::source::Source;
use dago_client::inventory::Inventory;
use dago_client::{Job, Observer, Packed, Route, Sender};
use dago_common::text::say;
use dago_common::units::Span;
use dago_host::Host;
use dago_sys::signals;
use dago_transport::bootstrap::Program;
use dago_transport::{Destination, Fault, FaultKind};

use crate::fanout;
use crate::progress::Progress;
use crate::signing::SigningFlags;

#[derive(clap::Args)]
#[command(override_usage = "dago send [OPTIONS] HOST AGENT\n       \
                            dago send [OPTIONS] HOST -- COMMAND...\n       \
                            dago send [OPTIONS] --each HOSTS_FILE (AGENT | -- COMMAND...)")]
#[command(
    args_override_self = true,
    after_help = "Limits and grants are requests: a host refuses what goes beyond its tier. With \
                  --bootstrap they are yours to choose, as in a local run."
)]
pub struct Arguments {
    /// Where to send it: a name from ~/.ssh/config, or [USER@]HOST[:PORT]
    host: Option<String>,

    /// Print the ID and return; `dago wait ID` comes back to it
    #[arg(long, short, conflicts_with_all = ["rm", "out", "save", "report"])]
    pub detach: bool,

    /// Give the command no input, and leave standard input unread
    #[arg(long, short)]
    no_stdin: bool,

    /// Leave nothing on the hosts, once the result is here
    #[arg(long)]
    pub rm: bool,

    /// For a shell login with no DAGO: copy dago-run into its cache once, and make a local run there
    #[arg(long, conflicts_with_all = ["detach", "rm", "expires"])]
    pub bootstrap: bool,

    /// Send it to every host in this file or in -: one a line, or an Ansible inventory. --out then keeps a folder for each
    #[arg(long, value_name = "HOSTS_FILE", conflicts_with_all = ["save", "report"])]
    each: Option<PathBuf>,

    /// With --each: only the hosts and groups that match, as in Ansible: 'web,!web03'
    #[arg(long, short, value_name = "PATTERN", requires = "each")]
    limit: Option<String>,

    /// With --each: show each answer once, with the hosts that gave it
    #[arg(long, short = 'b', requires = "each", conflicts_with_all = ["json", "detach"])]
    pub group: bool,

    /// With --each and --out: replace a host's files of an earlier run, and don't move them to earlier/
    #[arg(long, requires = "each", requires = "out")]
    pub overwrite: bool,

    /// With --each: how many hosts to work on at once
    #[arg(long, short, value_name = "COUNT", default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..=256))]
    pub jobs: u16,

    /// With --each: print each host's outcome, output and result as JSON, and nothing else
    #[arg(long, requires = "each")]
    pub json: bool,

    /// How long a host may take to answer, before the login and after it [default: ssh's ConnectTimeout, or 10s, before it]
    #[arg(long, value_name = "TIME")]
    connect_timeout: Option<Span>,

    #[command(flatten)]
    pub work: Work,

    #[command(flatten)]
    signing: SigningFlags,

    /// Don't sign it
    #[arg(long, help_heading = "Signing")]
    unsigned: bool,
}

pub fn main(mut arguments: Arguments, mut sender: Sender) -> Result<u8> {
    sender.client.connect_timeout = arguments.connect_timeout.map(|limit| limit.0);
    if arguments.work.quiet || arguments.json {
        sender.client.on_retry = |_| ();
    }
    if arguments.work.slurm.job().is_some() {
        ensure!(
            !arguments.detach && !arguments.rm,
            "a Slurm job ends with its connection and leaves no journey; leave out --detach and --rm"
        );
        arguments.bootstrap = true;
        let Work { agent, command, flags, .. } = &arguments.work;
        // One word alone is the agent, unless an image brings the command.
        let is_agent = agent.is_none() && command.is_empty() && flags.requests().image.is_none();
        if arguments.each.is_none() && (arguments.host.is_none() || is_agent) {
            return to_own_cluster(arguments, sender);
        }
    }
    if let Some(file) = arguments.each.clone() {
        // With no host to name, the one word that is given is the agent.
        ensure!(arguments.work.agent.is_none(), "with --each, name only the agent, and no host");
        arguments.work.agent = arguments.host.take().map(PathBuf::from);
        arguments.work.complete();
        let mut warnings = BTreeSet::new();
        let hosts = Inventory::read(&file)?.targets(arguments.limit.as_deref(), &mut warnings)?;
        warnings.iter().for_each(say);
        sender.client.may_ask = false;
        return fanout::send(&pack(&arguments, &sender)?, &hosts, &arguments);
    }
    let host: Destination =
        arguments.host.as_ref().context("name a host, or give --each HOSTS_FILE")?.parse()?;
    arguments.work.complete();
    let work = &arguments.work;
    let is_labelled = work.command.is_empty() && !work.quiet;
    let refused = |why: &anyhow::Error| {
        let mut report = work.report_of(why, None, &host.to_string());
        report.never_started |= Fault::kind_of(why) == Some(FaultKind::Refused);
        drop(work.results.write_report(&report));
    };
    let packed = pack(&arguments, &sender).map_err(NeverStarted::mark).inspect_err(refused)?;
    if let Some(program) = packed.program() {
        let mut printer = match is_labelled {
            true => Printer::among_many(host.to_string(), false, false),
            false => Printer::plain(work.quiet),
        };
        let end = packed.bootstrap(program, &host, &mut printer);
        let end = end.map_err(|why| hint_at_partition(&host, why)).inspect_err(refused);
        let end = end.inspect_err(|why| hint_at_home(work, &format!("{why:#}")))?;
        printer.deliver(&end, &work.results, Some(&packed.archive()?), work.quiet)?;
        work.note_if_jail_was_asked(end.report.has_run());
        return Ok(show::ending(&end, work.quiet));
    }
    let mut progress = Progress::new(work.quiet);
    let handed = packed.submit(&host, &mut |sent, size| progress.show(sent, size));
    progress.clear();
    let id = handed.inspect_err(refused)?;
    if arguments.detach {
        return Ok(print(format!("{id}\n")).map(|()| 0)?);
    }

    let mut printer =
        if is_labelled { Printer::labelled() } else { Printer::of_command(work.quiet) };
    printer.note(&format!("journey {id}"));
    let end = packed.wait(&host, &id, &mut printer)?;
    printer.deliver(&end, &work.results, Some(&packed.archive()?), work.quiet)?;
    work.note_if_jail_was_asked(end.report.has_run());
    let status = show::ending(&end, work.quiet);
    if arguments.rm {
        packed.remove(&host, &id)?;
    }
    Ok(status)
}

fn to_own_cluster(
    Arguments { host: agent, mut work, no_stdin, .. }: Arguments,
    sender: Sender,
) -> Result<u8> {
    work.agent = agent.map(PathBuf::from);
    work.complete();
    ensure!(!work.is_empty(), "name an agent, or give -- COMMAND");
    work.results.prepare()?;
    let (host, stdin) =
        (Host::load(sender.home)?, if no_stdin { None } else { work.read_stdin()? });
    work.conclude(work.run_by_slurm(&host, None, stdin), &work.envelope("").id(), host.name())
}

fn hint_at_partition(host: &Destination, error: Error) -> Error {
    let is_unreachable = Fault::kind_of(&error) == Some(FaultKind::Unreachable);
    match flags::hint_for_login(&host.to_string()).filter(|_| is_unreachable) {
        Some(hint) => anyhow!("{error:#}; {hint}"),
        None => error,
    }
}

/// The user's shell puts this machine's home in place of a `~` that is not quoted.
pub fn hint_at_home(work: &Work, refusal: &str) {
    let Some(home) = dago_common::lookup::home_folder() else { return };
    let shares = work.flags.requests().shares;
    let refused = shares.iter().filter(|share| refusal.contains(&*share.source.to_string_lossy()));
    if let Some(rest) = refused.filter_map(|share| share.source.strip_prefix(&home).ok()).next() {
        say(format_args!(
            "{} is your home here; for the one there, write --share '~/{}' in quotes",
            home.display(),
            rest.display()
        ));
    }
}

fn pack<'a>(arguments: &'a Arguments, sender: &'a Sender) -> Result<Packed<'a>> {
    let work = &arguments.work;
    ensure!(work.agent.is_some() == work.command.is_empty(), "name an agent, or give -- COMMAND");
    let reads_agent = work.agent.as_ref().is_some_and(|agent| agent.as_os_str() == "-");
    ensure!(!(arguments.no_stdin && reads_agent), "the agent - is standard input; leave out -n");
    work.results.prepare()?;
    let route = match arguments.bootstrap {
        true => Route::Bootstrap(Program::beside_us()?),
        false => Route::Journey {
            signing: (!arguments.unsigned).then(|| arguments.signing.signing()),
            to_many: arguments.each.is_some(),
        },
    };
    let stdin = if arguments.no_stdin { None } else { work.read_stdin()? };
    let job =
        Job { warns: !work.quiet && arguments.each.is_none(), ..work.job(arguments.bootstrap) };
    let packed =
        Packed::new(sender, job, &Source { stdin: stdin.as_ref(), ..work.source() }, route)?;
    signals::catch_interrupts();
    Ok(packed)
}
