//! The flags for a jail's limits and grants.

use std::ffi::OsString;

use anyhow::{Context, Result, ensure};
use dago_agent::{Requests, Variables};
use dago_common::grants::{ImageName, Network, Port, Profile, Secret, SecretValues, Share};
use dago_common::text::say;
use dago_common::units::{Cores, Size, Span};
use dago_wire::sandbox::Slurm;

/// One word of the command line. Clap would take a plain `Vec` in a `Vec` for several.
type PortList = Vec<Port>;

#[derive(Clone, clap::Args)]
pub struct Flags {
    /// Memory for all its processes and files together, with no swap [default: 512MiB]
    #[arg(long, value_name = "SIZE", help_heading = "Limits")]
    memory: Option<Size>,

    /// Its share of the CPUs [default: 1]
    #[arg(long, value_name = "CORES", help_heading = "Limits")]
    cpu: Option<Cores>,

    /// CPU time, summed over all its processes [default: 10m]
    #[arg(long, value_name = "TIME", help_heading = "Limits")]
    cpu_time: Option<Span>,

    /// Time on one host [default: 1h]
    #[arg(long, value_name = "TIME", help_heading = "Limits")]
    wall_time: Option<Span>,

    /// Processes and threads at once [default: 256]
    #[arg(long, value_name = "COUNT", help_heading = "Limits")]
    pids: Option<u32>,

    /// Room in the home, /tmp and /dev/shm together [default: 256MiB]
    #[arg(long, value_name = "SIZE", help_heading = "Limits")]
    storage: Option<Size>,

    /// Put the home, /tmp and root's changes on disk, where they may take this much and are not memory
    #[arg(long, value_name = "SIZE", help_heading = "Limits")]
    disk: Option<Size>,

    /// Output on one host [default: 64MiB where output is stored, otherwise no limit]
    #[arg(long, value_name = "SIZE", help_heading = "Limits")]
    max_output: Option<Size>,

    /// Open files for each process [default: 1024]
    #[arg(long, value_name = "COUNT", help_heading = "Limits")]
    open_files: Option<u32>,

    /// The stack of each process [default: 8MiB, which a program may raise]
    #[arg(long, value_name = "SIZE", help_heading = "Limits")]
    stack: Option<Size>,

    /// Moves in the whole journey [default: 1000]
    #[arg(long, value_name = "COUNT", help_heading = "Limits")]
    max_hops: Option<u32>,

    /// Agents that it may send, with theirs [default: 16]
    #[arg(long, value_name = "COUNT", help_heading = "Limits")]
    max_children: Option<u32>,

    /// Set a variable; NAME alone passes on yours
    #[arg(long, value_name = "NAME=VALUE", value_parser = variable, help_heading = "Grants")]
    env: Vec<(String, String)>,

    /// Allow TCP to a port of the host's loopback, to NAME:PORT, or by a pattern as in '*.example.org:443'
    #[arg(
        long = "allow-port",
        value_name = "PORT",
        value_parser = ports,
        help_heading = "Grants"
    )]
    ports: Vec<PortList>,

    /// Let the names of a pattern lead to these addresses too, which are not public
    #[arg(
        long = "allow-network",
        value_name = "CIDR",
        value_delimiter = ',',
        help_heading = "Grants"
    )]
    networks: Vec<Network>,

    /// Put a stand-in in $NAME, which becomes your $NAME in the headers of HTTPS requests to HOST
    #[arg(long = "secret", value_name = "NAME=HOST", help_heading = "Grants")]
    secrets: Vec<Secret>,

    /// Allow `go` to the hosts that match, as in '*.lab'
    #[arg(
        long = "allow-go",
        value_name = "PATTERN",
        value_delimiter = ',',
        help_heading = "Grants"
    )]
    go: Vec<String>,

    /// Allow mail to the addresses that match, as in '*@example.org'
    #[arg(
        long = "allow-mail",
        value_name = "PATTERN",
        value_delimiter = ',',
        help_heading = "Grants"
    )]
    mail: Vec<String>,

    /// Grant a command that host.toml declares as [service.NAME]
    #[arg(
        long = "allow-service",
        value_name = "NAME",
        value_delimiter = ',',
        help_heading = "Grants"
    )]
    services: Vec<String>,

    /// Show a folder or a file of the host, read-only; 'SRC?' may be absent, and '~' is the home there
    #[arg(long = "share", value_name = "SRC[:DEST]", help_heading = "Grants")]
    shares: Vec<Share>,

    /// Keep the account's supplementary groups, to read shares through them
    #[arg(long, help_heading = "Grants")]
    keep_groups: bool,

    /// The root file system, from `dago image list` [default: host]
    #[arg(long, value_name = "NAME", help_heading = "Grants")]
    image: Option<ImageName>,

    /// Be UID 0 inside, with a stored image that can be written to; the changes end with the jail
    #[arg(long, help_heading = "Grants")]
    root: bool,

    /// Show the machine itself, read-only: its files, processes and sockets. Here and with --bootstrap, that is all that your login can read but its keys
    #[arg(long, help_heading = "Grants")]
    observe: bool,

    /// Where a command starts [default: the home; with --root, the image's working folder]
    #[arg(long, value_name = "DIR", help_heading = "Grants")]
    workdir: Option<String>,

    /// The system calls to allow: default, strict, or the path of an OCI profile [default: default]
    #[arg(long, value_name = "PROFILE", help_heading = "Grants")]
    seccomp: Option<Profile>,
}

#[derive(Clone, clap::Args)]
pub struct SlurmFlags {
    /// Put the jail on a node that Slurm picks; with a host, that is the login node, reached as by --bootstrap
    #[arg(long, value_name = "PARTITION", num_args = 0..=1, require_equals = true, default_missing_value = "", help_heading = "Slurm")]
    slurm: Option<String>,

    /// Give srun this option too, as in --slurm-option=--account=physics
    #[arg(
        long,
        value_name = "ARG",
        requires = "slurm",
        allow_hyphen_values = true,
        help_heading = "Slurm"
    )]
    slurm_option: Vec<String>,
}

impl SlurmFlags {
    pub fn job(&self) -> Option<Slurm> {
        let partition = self.slurm.as_ref()?.trim();
        let partition = (!partition.is_empty()).then(|| format!("--partition={partition}"));
        Some(Slurm { options: partition.into_iter().chain(self.slurm_option.clone()).collect() })
    }
}

/// The word after a bare `--slurm`, which may have been meant as its value.
fn word_after_slurm(arguments: &[OsString]) -> Option<&str> {
    let mut own = arguments.iter().take_while(|word| *word != "--");
    own.find(|word| *word == "--slurm")
        .and(own.next())?
        .to_str()
        .filter(|word| !word.starts_with('-'))
}

fn hint_at_partition(word: &str) -> String {
    format!("if {word} is a partition, write --slurm={word}")
}

/// For a login that can't be reached, if it was named right after `--slurm`.
pub fn hint_for_login(login: &str) -> Option<String> {
    let arguments = Vec::from_iter(std::env::args_os());
    word_after_slurm(&arguments)
        .filter(|word| *word == login && !word.contains(['@', ':']))
        .map(hint_at_partition)
}

/// For a command line with a word too many, if that may be the one after `--slurm`.
pub(super) fn hint_for_usage(error: &clap::Error, arguments: &[OsString]) -> Option<String> {
    use clap::error::{ContextKind, ErrorKind};
    let is_one_too_many = match error.kind() {
        ErrorKind::UnknownArgument => {
            !error.get(ContextKind::InvalidArg)?.to_string().starts_with('-')
        }
        kind => kind == ErrorKind::ArgumentConflict && error.to_string().contains("[AGENT]"),
    };
    word_after_slurm(arguments).filter(|_| is_one_too_many).map(hint_at_partition)
}

impl Flags {
    /// For a run whose caller grants what it likes.
    pub fn secret_values(&self) -> SecretValues {
        SecretValues::from_environment(&self.secrets)
    }

    /// A local run is granted these, and a host is asked for them.
    pub fn requests(&self) -> Requests {
        let Self {
            memory,
            cpu,
            cpu_time,
            wall_time,
            pids,
            storage,
            max_output,
            open_files,
            stack,
            max_hops,
            max_children,
            env,
            ports,
            go,
            mail,
            services,
            shares,
            keep_groups,
            image,
            seccomp,
            disk,
            root,
            observe,
            workdir,
            networks,
            secrets,
        } = self.clone();
        let env = Variables(env.into_iter().collect());
        Requests {
            memory,
            cpu,
            cpu_time,
            wall_time,
            pids,
            storage,
            max_output,
            open_files,
            stack,
            max_hops,
            max_children,
            env,
            ports: ports.concat(),
            go,
            mail,
            services,
            shares,
            keep_groups,
            image,
            seccomp,
            disk,
            root,
            observe,
            workdir,
            networks,
            secrets,
        }
    }
}

/// Parted by commas. It speaks up where the words look like something else than they mean.
fn ports(text: &str) -> Result<PortList> {
    let ports: PortList = text.split(',').map(str::parse).collect::<Result<_>>()?;
    ensure!(
        !ports.iter().flat_map(|port| &port.host).any(|host| host.parse::<u16>().is_ok()),
        "this allows connections from the jail, to PORT or NAME:PORT; for a way into a sandbox, see \
         `dago sandbox forward`"
    );
    for (before, (word, port)) in ports.iter().zip(text.split(',').zip(&ports).skip(1)) {
        if let Some(name) = before.host.as_ref().filter(|_| !word.contains(':')) {
            say(format_args!(
                "in --allow-port {text}, {port} is a port of the host's own loopback; write \
                 {name}:{port} for that name's, or host:{port} if you mean it"
            ));
        }
    }
    Ok(ports)
}

pub fn variable(text: &str) -> Result<(String, String)> {
    let (name, value) = match text.split_once('=') {
        Some((name, value)) => (name, value.to_owned()),
        None => (text, std::env::var(text).with_context(|| format!("{text} is not set here"))?),
    };
    Variables::check(name, &value)?;
    Ok((name.to_owned(), value))
}
