//! `dago`: its verbs, and those that are a few lines long. It only parses and prints.

mod author;
mod fanout;
mod help;
mod hosting;
mod html;
mod image;
mod log;
mod manual;
mod offers;
mod policy;
mod progress;
mod review;
mod sandbox;
mod send;
mod signing;
mod timeline;
mod upkeep;
mod verify;

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use dago::cli::options::{self, Format, Results};
use dago::cli::printer::{Printer, print_archive, print_result};
use dago::cli::{self, show, stdout};
use dago_archive::source::Source;
use dago_client::{Journeys, Sender};
use dago_common::text::say;
use dago_host::{Home, Host};
use dago_sys::signals;
use dago_transport::Destination;

/// Send a program over SSH to the machines that hold the data, and get its result back
#[derive(clap::Parser)]
#[command(
    name = "dago",
    version,
    after_help = "Start with `dago sandbox create`, or with `dago new hello` and then `dago-run hello`.\n\
                  `dago help VERB` says more about each."
)]
struct Arguments {
    /// The folder with DAGO's settings and state [default: the XDG folders]
    #[arg(
        long,
        global = true,
        env = "DAGO_HOME",
        value_name = "DIR",
        help_heading = "Where things are"
    )]
    home: Option<PathBuf>,

    /// Give ssh this file [default: the home's ssh_config if it has one, or else ~/.ssh/config]
    #[arg(
        long,
        short = 'F',
        global = true,
        value_name = "FILE",
        help_heading = "Where things are"
    )]
    ssh_config: Option<PathBuf>,

    #[command(subcommand)]
    verb: Verb,
}

// Setting up the parsers of all verbs would take a quarter of the time of a `sandbox exec`.
#[derive(clap::Subcommand)]
#[command(defer = true)]
enum Verb {
    /// Write a working agent into a new folder
    New { name: PathBuf },
    /// Make a tar of an agent, for scp or `ssh HOST run`
    Pack {
        /// A folder, a script or another archive
        agent: PathBuf,
        /// Where to write it; - is standard output [default: its name with .tar]
        #[arg(long, short, value_name = "FILE")]
        output: Option<PathBuf>,
        /// Copy a file or a folder into the home
        #[arg(long = "in", value_name = "PATH")]
        inputs: Vec<PathBuf>,
        /// Set a variable of agent.data
        #[arg(long, value_name = "NAME=VALUE", value_parser = options::assignment)]
        set: Vec<(String, String)>,
        /// Sign it, as one journey
        #[arg(long, help_heading = "Signing")]
        sign: bool,
        #[command(flatten)]
        signing: signing::SigningFlags,
    },
    /// Check an agent, and show its requests, state, result and files
    Inspect {
        agent: PathBuf,
        #[command(flatten)]
        format: Format,
    },
    /// Run an agent or a command on a host, or on many
    Send(Box<send::Arguments>),
    #[command(subcommand)]
    Sandbox(sandbox::Verb),
    /// List your journeys
    Ls {
        /// Only those whose ID starts with this
        #[arg(default_value = "", hide_default_value = true, value_parser = id_prefix)]
        id: String,
        /// Ask this host, and not those that you have sent to from here
        #[arg(long)]
        host: Option<Destination>,
        /// Not only the newest 100 of each host
        #[arg(long)]
        all: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Say where a journey is
    Status {
        #[command(flatten)]
        journey: Which,
        #[command(flatten)]
        format: Format,
    },
    /// Show a journey's output and result, and exit as its agent did
    Wait {
        #[command(flatten)]
        journey: Which,
        #[command(flatten)]
        results: Results,
        /// Leave out DAGO's own words and the labels
        #[arg(long, short)]
        quiet: bool,
    },
    /// Get a finished journey's archive: into a pipe, or as ID.tar
    Fetch {
        #[command(flatten)]
        journey: Which,
        #[command(flatten)]
        results: Results,
    },
    /// End journeys, wherever they are
    Kill(Several),
    /// Remove finished journeys from every host
    Rm(Several),
    /// Show each visit and hop of a journey, with its times and resource use
    Trail {
        #[command(flatten)]
        journey: Which,
        /// Draw it as a timeline in this web page; - is standard output
        #[arg(long, value_name = "FILE", conflicts_with = "json")]
        html: Option<PathBuf>,
        #[command(flatten)]
        format: Format,
    },
    /// Check a finished journey's code, results and trail, and name the first host that changed any
    Verify {
        #[command(flatten)]
        journey: Which,
        /// Your list of the hosts' public keys [default: host_keys in DAGO's home]
        #[arg(long, value_name = "FILE")]
        keys: Option<PathBuf>,
        /// Write the very archive that was checked to this file; - is standard output
        #[arg(long, value_name = "FILE")]
        save: Option<PathBuf>,
        #[command(flatten)]
        format: Format,
    },
    /// Copy standard input, with the results that are sealed for you in the clear
    Unseal,
    /// Sign an agent and encrypt it for one host, for `unwind_agent`
    Wind(signing::Wind),
    /// Show what you would get on a host
    Info {
        host: Destination,
        #[command(flatten)]
        format: Format,
    },
    /// Manage the credits that senders have on this host
    #[command(subcommand)]
    Credits(offers::Credits),
    /// Read and set this host's variables
    #[command(subcommand)]
    Var(offers::Var),
    /// Check and try out mechanisms, the rules over what an agent does
    #[command(subcommand)]
    Policy(policy::Verb),
    /// Show a held agent's code and what it has made, or list those that are held
    Review(review::Review),
    /// Let the sender of a held agent have some of what it made
    Release(review::Release),
    /// End a held journey, and give its sender nothing
    Reject(review::Reject),
    /// Show what code ran under review and what was released, also after the sender's `rm`
    Evidence(review::Review),
    /// Show this host's audit log
    Log(log::Log),
    /// Sum up what agents have used on this host, by signer and period
    Usage(log::Usage),
    /// Manage the root file systems that jails can have
    #[command(subcommand)]
    Image(image::Verb),
    /// Set this machine up as a host, and look after it
    #[command(subcommand)]
    Host(hosting::Verb),
    #[command(flatten)]
    Upkeep(upkeep::Verb),
    /// For packagers: write the man pages and shell completions, laid out as in /usr/share
    #[command(hide = true)]
    WriteManual { folder: PathBuf },
}

impl Verb {
    fn is_for_the_hosts_account(&self) -> bool {
        use Verb::{Credits, Evidence, Host, Image, Reject, Release, Review, Upkeep, Var};
        matches!(
            self,
            Credits(_)
                | Var(_)
                | Review(_)
                | Evidence(_)
                | Release(_)
                | Reject(_)
                | Image(_)
                | Host(_)
                | Upkeep(_)
        )
    }
}

#[derive(clap::Args)]
struct Which {
    /// The journey's ID, or the start of it
    #[arg(value_parser = id_prefix)]
    id: String,
    /// The host that it was sent to, if that was not with `dago send` from here
    #[arg(long)]
    host: Option<Destination>,
}

#[derive(clap::Args)]
struct Several {
    /// Each journey's ID, or the start of it
    #[arg(required = true, value_name = "ID", value_parser = id_prefix)]
    ids: Vec<String>,
    /// The host that they were sent to, if that was not with `dago send` from here
    #[arg(long)]
    host: Option<Destination>,
}

fn id_prefix(text: &str) -> Result<String> {
    let is_hex = text.trim().bytes().all(|byte| byte.is_ascii_hexdigit());
    ensure!(is_hex, "an ID has only the digits 0-9 and a-f; to name a host, use --host HOST");
    Ok(text.trim().to_ascii_lowercase())
}

/// Under the name `dago-run` it is that program, since DAGO starts its own file anew under that name.
fn main() -> ExitCode {
    let name = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    if name.ends_with("dago-run") { cli::dago_run() } else { cli::main(run, help::grouped) }
}

fn run(Arguments { home, ssh_config, verb }: Arguments) -> Result<u8> {
    let home = Home::find(home.as_deref())?;
    if verb.is_for_the_hosts_account() {
        dago_host::setup::refuse_root_in_others(&home)?;
    }
    let mut sender = Sender::new(home, ssh_config)?;
    if !matches!(verb, Verb::Wait { quiet: true, .. }) {
        sender.client.on_retry = |fault| say(format_args!("{fault}; trying again"));
    }
    let find = |which: &Which| sender.find(&which.id, which.host.as_ref());
    let status = |which: &Which| find(which).and_then(|(journeys, id)| journeys.status(&id));
    match verb {
        Verb::New { name } => author::new(&name),
        Verb::Pack { agent, output, inputs, set, sign, signing } => author::pack(
            &Source { agent: Some(&agent), inputs: &inputs, set: &set, ..Source::default() },
            output,
            sign.then_some((signing.signing(), &sender)),
        ),
        Verb::Inspect { agent, format } => author::inspect(&agent, format.json),
        Verb::Send(arguments) => send::main(*arguments, sender),
        Verb::Sandbox(verb) => sandbox::main(verb, sender),
        Verb::Ls { id, host, all, format } => {
            let (journeys, more) = match host {
                Some(host) => sender.at(&host).list(&id, all)?,
                None => sender.list(&id, all)?,
            };
            show::listing(&journeys, more, format.json)
        }
        Verb::Status { journey, format } => show::status(&status(&journey)?, format.json),
        Verb::Wait { journey, results, quiet } => wait(find(&journey)?, &sender, &results, quiet),
        Verb::Fetch { journey, results } => fetch(find(&journey)?, results),
        Verb::Kill(Several { ids, host }) => Ok(cli::for_each_id(&ids, |prefix| {
            if host.is_none() && dago_host::sandbox::kill(&sender.home, prefix)? {
                return Ok(Some("the sandbox is removed".into()));
            }
            let (journeys, id) = sender.find(prefix, host.as_ref())?;
            show::killed(&journeys.kill(&id)?).map(Some)
        })),
        Verb::Rm(Several { ids, host }) => Ok(cli::for_each_id(&ids, |prefix| {
            if host.is_none()
                && let Some(id) = sender.forget_damaged(prefix)?
            {
                return Ok(Some(format!("forgotten here; `dago rm {id} --host HOST` removes it")));
            }
            let (journeys, id) = sender.find(prefix, host.as_ref())?;
            sender.remove(&journeys, &id).map(|()| None)
        })),
        Verb::Trail { journey, html: None, format } => show::trail(&status(&journey)?, format.json),
        Verb::Trail { journey, html: Some(file), .. } => {
            html::write(&file, &timeline::page(&status(&journey)?)?, 0o666).map(|()| 0)
        }
        Verb::Verify { journey, keys, save, format } => {
            save.iter()
                .filter(|file| stdout::is_meant(file))
                .try_for_each(|_| stdout::reserve())?;
            let (is_origin, printer) = (journey.host.is_none(), &mut Printer::plain(true));
            let verification = dago_client::verify::verify(
                &sender,
                find(&journey)?,
                is_origin,
                keys.as_deref(),
                printer,
            )?;
            verify::show(&verification, save.as_deref(), format.json)
        }
        Verb::Unseal => {
            let opened = dago_client::unseal(io::stdin(), &sender.home, &Printer::plain(true))?;
            let opened = opened
                .context("nothing has been signed from this home, so it has no key to open with")?;
            print_result(opened.text, true).map(|()| u8::from(opened.closed > 0))
        }
        Verb::Wind(arguments) => signing::wind(arguments, &sender),
        Verb::Info { host, format } => show::info(&sender.info(&host)?, format.json),
        Verb::Credits(verb) => offers::credits(verb, &Host::load(sender.home)?),
        Verb::Var(verb) => offers::var(verb, &Host::load(sender.home)?),
        Verb::Policy(verb) => policy::main(verb),
        Verb::Review(what) => review::review(what, &Host::open(sender.home)?),
        Verb::Release(what) => review::release(what, &Host::open(sender.home)?),
        Verb::Reject(what) => review::reject(what, &Host::open(sender.home)?),
        Verb::Evidence(what) => review::evidence(what, &Host::open(sender.home)?),
        Verb::Log(which) => log::log(which, &sender.home),
        Verb::Usage(which) => log::usage(which, &sender.home),
        Verb::Image(verb) => image::main(verb, sender),
        Verb::Host(verb) => hosting::main(verb, sender.home),
        Verb::WriteManual { folder } => manual::write(&folder).map(|()| 0),
        Verb::Upkeep(verb) => upkeep::main(verb, sender.home),
    }
}

fn wait(
    (journeys, prefix): (Journeys, String),
    sender: &Sender,
    results: &Results,
    quiet: bool,
) -> Result<u8> {
    results.prepare()?;
    let status = journeys.status(&prefix)?;
    let id = status.id.context("the host gave no ID")?;
    signals::catch_interrupts();
    let mut printer =
        if quiet || status.is_command { Printer::of_command(quiet) } else { Printer::labelled() };
    let mut end = sender.wait(&journeys, &id, &mut printer, results.wants_files())?;
    if results.wants_whole_home() {
        end = journeys.with_original(end, &mut printer)?;
    }
    printer.deliver(&end, results, None, quiet)?;
    Ok(show::ending(&end, quiet))
}

fn fetch((journeys, id): (Journeys, String), mut results: Results) -> Result<u8> {
    results.prepare()?;
    let printer = &mut Printer::plain(true);
    let mut end = journeys.fetch(&id, printer)?;
    if results.out.is_none() || results.wants_whole_home() {
        end = journeys.with_original(end, printer)?;
    }
    if !results.wants_files() {
        if !io::stdout().is_terminal() && !results.report.as_deref().is_some_and(stdout::is_meant) {
            return results.write_report(&end.report).and(print_archive(&end)).map(|()| 0);
        }
        let file = format!("{}.tar", end.status.id.as_ref().map_or(&*id, |id| id.as_str()));
        say(format_args!("writing {file}"));
        results.save = Some(file.into());
    }
    let mut report = end.report.clone();
    let written = results.show_files(end.run(None), &mut report, false);
    results.write_report(&report).and(written).map(|()| 0)
}
