//! `dago sandbox`.

mod cp;
mod exec;
mod forward;

use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use dago::cli::flags::{Flags, SlurmFlags};
use dago::cli::options::{Format, Skipping};
use dago::cli::table::{row, table};
use dago::cli::{self};
use dago_client::Sender;
use dago_client::sandbox::copy::{Copier, Local};
use dago_client::sandbox::{Row, Sandboxes};
use dago_common::grants::ImageName;
use dago_common::text::say;
use dago_common::units::Span;
use dago_transport::Destination;
use dago_wire::sandbox::Creation;
use rustix::event::PollFlags;
use serde_json::json;

/// Make a jail that lasts, here or on a host, and run commands in it
#[derive(clap::Subcommand)]
#[command(defer = true)]
#[command(after_help = "\
Example:
  dago sandbox create --name w --memory 256M
  dago sandbox cp ./project w:project
  dago sandbox exec w --cwd project -- make test
  dago sandbox rm w")]
pub enum Verb {
    /// Make a sandbox, and print its name
    Create(Box<Create>),
    /// Run a command in a sandbox, and exit as it did
    Exec(exec::Arguments),
    /// Copy a file or a folder into a sandbox, or out of one
    Cp(cp::Arguments),
    /// Carry connections from a port of this machine's loopback to one inside, until Ctrl-C
    Forward(forward::Arguments),
    /// Store a sandbox's files as an image on its machine, while it keeps running
    Snapshot {
        name: String,
        /// What to call the image; one of that name is replaced
        image: ImageName,
        #[command(flatten)]
        machine: Machine,
    },
    /// For the Python package: give it a connection to a sandbox
    #[command(hide = true)]
    HandOver {
        name: String,
        #[command(flatten)]
        machine: Machine,
    },
    /// List your sandboxes
    Ls {
        #[command(flatten)]
        machine: Machine,
        #[command(flatten)]
        format: Format,
    },
    /// End sandboxes, with all their processes and files
    Rm {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
        /// Pass over one that is not there, and forget one whose host can't be reached
        #[arg(long, short)]
        force: bool,
        #[command(flatten)]
        machine: Machine,
    },
}

#[derive(clap::Args)]
pub struct Machine {
    /// The machine that it is on; after `create`, the name is enough
    #[arg(long, help_heading = "Where things are")]
    pub host: Option<Destination>,
    /// HOST has no DAGO and gives you a shell: copy dago-run there
    #[arg(long, requires = "host", help_heading = "Where things are")]
    bootstrap: bool,
}

#[derive(clap::Args)]
#[command(args_override_self = true)]
#[command(mut_arg("cpu_time", |arg| arg.help("CPU time of all its commands together [default: 24h]")))]
#[command(mut_arg("wall_time", |arg| arg.help("Its whole life [default: 24h]")))]
#[command(mut_arg("max_output", |arg| arg.help("Output of all its commands and copies [default: no limit]")))]
#[command(mut_args(hide_if_for_agents))]
pub struct Create {
    /// What to call it [default: a new name]
    #[arg(long)]
    name: Option<String>,
    /// End it after this long with no command [default: 30m]
    #[arg(long, value_name = "TIME")]
    idle: Option<Span>,
    /// Copy a file or a folder into the home
    #[arg(long = "in", value_name = "PATH")]
    inputs: Vec<PathBuf>,
    #[command(flatten)]
    skipping: Skipping,
    /// The tier of your own host.toml that the options go on top of
    #[arg(long, value_name = "NAME")]
    tier: Option<String>,
    /// For the Python package: give it the connection, with which the sandbox ends
    #[arg(long, hide = true)]
    hand_over: bool,
    #[command(flatten)]
    flags: Flags,
    #[command(flatten)]
    slurm: SlurmFlags,
    #[command(flatten)]
    machine: Machine,
}

fn hide_if_for_agents(argument: clap::Arg) -> clap::Arg {
    let is_for_agents =
        ["max_hops", "max_children", "go", "mail"].contains(&argument.get_id().as_str());
    argument.hide(is_for_agents)
}

impl Machine {
    pub fn sandboxes(self, sender: Sender) -> Result<Sandboxes> {
        let dago_run = std::env::current_exe()?.with_file_name("dago-run");
        let mut sandboxes =
            Sandboxes { sender, given: None, dago_run, on_note: |words| say(words) };
        sandboxes.given = self.host.map(|host| sandboxes.remote(host, self.bootstrap));
        Ok(sandboxes)
    }
}

pub fn main(verb: Verb, sender: Sender) -> Result<u8> {
    match verb {
        Verb::Create(arguments) => create(*arguments, sender),
        Verb::Exec(arguments) => exec::main(arguments, sender),
        Verb::Forward(arguments) => forward::main(arguments, sender),
        Verb::Cp(arguments) => cp::main(arguments, sender),
        Verb::Snapshot { name, image, machine } => {
            machine.sandboxes(sender)?.snapshot(&name, image.as_str()).map(say).map(|()| 0)
        }
        Verb::HandOver { name, machine } => {
            let sandboxes = machine.sandboxes(sender)?;
            let host = sandboxes.place_of(&name)?.map(|at| at.host.to_string());
            sandboxes
                .with(&name, |connection| connection.hand_over(io::stdin().as_fd(), host))
                .map(|()| 0)
        }
        Verb::Ls { machine, format } => list(&machine.sandboxes(sender)?.list()?, format.json),
        Verb::Rm { names, force, machine } => {
            let sandboxes = machine.sandboxes(sender)?;
            Ok(cli::for_each_id(&names, |name| sandboxes.remove(name, force)))
        }
    }
}

fn create(
    Create { name, idle, inputs, skipping, tier, hand_over, flags, slurm, mut machine }: Create,
    sender: Sender,
) -> Result<u8> {
    let requests = flags.requests();
    ensure!(
        requests.go.is_empty() && requests.mail.is_empty(),
        "a sandbox neither moves nor mails; leave out --allow-go and --allow-mail"
    );
    ensure!(idle.is_none_or(|idle| !idle.0.is_zero()), "--idle must be more than 0");
    for input in &inputs {
        input.metadata().with_context(|| format!("--in {}", input.display()))?;
    }
    let name = name.unwrap_or_else(|| format!("sb-{}", &dago_common::random::random_hex()[..8]));
    let slurm = slurm.job();
    machine.bootstrap |= slurm.is_some();
    if hand_over && slurm.is_some() {
        std::thread::spawn(end_with_caller);
    }
    let is_own = machine.host.is_none() || machine.bootstrap;
    let secret_values = if is_own { flags.secret_values().0 } else { Default::default() };
    let idle_ms = idle.map(|idle| idle.0.as_millis().try_into().unwrap_or(u64::MAX));
    let requests = serde_json::from_value(json!(requests))?;
    let host = machine.host.as_ref().map(ToString::to_string);
    let connection = machine.sandboxes(sender)?.make(
        Creation { name: name.clone(), idle_ms, requests, tier, secret_values, slurm },
        !hand_over,
        |connection| {
            let mut copier = Copier { skip: skipping.skip(), ..Copier::default() };
            let copied = inputs.iter().try_for_each(|input| {
                copier.copy_in(connection, Local::<io::Empty>::Path(input), Path::new("."))
            });
            copier.warnings.into_iter().for_each(say);
            copied.context("--in")
        },
    )?;
    if hand_over {
        return connection.hand_over(io::stdin().as_fd(), host).map(|()| 0);
    }
    Ok(cli::print(format!("{name}\n")).map(|()| 0)?)
}

/// A job may be pending for hours, and must not be started for a program that has gone.
fn end_with_caller() {
    while !dago_common::wait::ready(io::stdin(), PollFlags::RDHUP, Duration::from_secs(3600))
        .unwrap_or(true)
    {}
    std::process::exit(0);
}

fn list(rows: &[Row], is_json: bool) -> Result<u8> {
    let text = if is_json {
        let object = |Row { name, host, facts }: &Row| {
            let (listed, error) = (facts.as_ref().ok(), facts.as_ref().err());
            json!({
                "name": name,
                "host": host,
                "state": listed.map_or("unreachable", |one| if one.pending { "pending" } else { "running" }),
                "id": listed.map(|one| &one.id),
                "created": listed.map(|one| &one.created),
                "idle_seconds": listed.map(|one| one.idle_ms as f64 / 1e3),
                "detail": error,
            })
        };
        cli::json(&Vec::from_iter(rows.iter().map(object)))?
    } else {
        let line = |Row { name, host, facts }: &Row| {
            let host = host.as_ref().map_or("(here)".into(), ToString::to_string);
            match facts {
                Ok(one) if one.pending => {
                    row([name, &host, &one.created, &"pending: its Slurm job is not ready"])
                }
                Ok(one) => row([
                    name,
                    &host,
                    &one.created,
                    &Span(std::time::Duration::from_millis(one.idle_ms)),
                ]),
                Err(why) => row([name, &host, &"-", &format!("unreachable: {why}")]),
            }
        };
        table(
            [row([&"NAME", &"HOST", &"CREATED", &"ENDS IF IDLE FOR"])]
                .into_iter()
                .chain(rows.iter().map(line)),
        )
    };
    Ok(cli::print(text).map(|()| 0)?)
}
