//! `dago-run` as sshd's forced command. No request ever reaches a shell.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use dago_agent::{Key, Report};
use dago_archive::scan;
use dago_common::text::say;
use dago_common::wait::{self, Timed};
use dago_host::Host;
use dago_host::journey::{Caller, arrival, info, protocol, serve};
use dago_transport::{scp, sftp};
use rustix::event::PollFlags;

use super::options::Results;
use super::origin::Origin;
use super::screen::Screen;
use super::{print, show};

/// How long an upload may stall while it holds a place in the queue.
const PATIENCE: Duration = Duration::from_secs(300);

/// This host runs DAGO agents. It has no shell
#[derive(Parser)]
#[command(
    no_binary_name = true,
    name = "ssh HOST",
    bin_name = "ssh HOST",
    subcommand_value_name = "VERB"
)]
#[command(subcommand_help_heading = "Verbs", disable_help_subcommand = true)]
#[command(
    after_help = "`scp agent.tar HOST:` and SFTP uploads act as submit. The start of an ID is enough."
)]
enum Verb {
    /// Run the tar on standard input, and show its output and result (the default)
    Run,
    /// Hand in the tar on standard input, and print its ID
    Submit,
    /// Say where a journey is
    Status(Shown),
    /// Show a journey's output and result, once it has ended
    Wait { id: String },
    /// Write a finished journey's archive to standard output
    Fetch { id: String },
    /// End a journey, wherever it is
    Kill { id: String },
    /// Remove a finished journey from every host
    Rm { id: String },
    /// Show each visit of a journey
    Trail(Shown),
    /// List your journeys, and your uploads that were refused
    Ls {
        #[arg(default_value = "", hide_default_value = true)]
        id: String,
        /// Not only the newest 100
        #[arg(long)]
        all: bool,
        #[arg(long)]
        json: bool,
    },
    /// Show what an agent gets here
    Info {
        #[arg(long)]
        json: bool,
    },
}

#[derive(clap::Args)]
struct Shown {
    id: String,
    #[arg(long)]
    json: bool,
}

pub fn serve(host: Result<Host>) -> Result<u8> {
    let opened = dago_transport::callers_key().and_then(|(key, certificate)| {
        let host = host?;
        host.spool.host_id()?;
        let noted = host.note_login(key, certificate.as_ref());
        noted.inspect_err(|why| host.refused(key, None, why))?;
        Ok((host, key))
    });
    let command =
        std::env::var_os("SSH_ORIGINAL_COMMAND").unwrap_or_default().to_string_lossy().into_owned();
    let stdin = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let watch = &mut || Ok(());
    let input =
        BufReader::with_capacity(64 << 10, Timed { file: &stdin, patience: PATIENCE, watch });
    if command == protocol::COMMAND {
        return serve::converse(opened, input, stdout).map(|()| 0);
    }
    let (host, key) = opened?;
    host.config.check_not_revoked(key).inspect_err(|why| host.refused(key, None, why))?;
    if scp::is_upload(&command) {
        let most = scan::most_bytes(host.storage_limit(key)?);
        let upload = &mut |name: &str, body: &mut dyn Read| {
            arrival::submit(&host, key, name, body)
                .map(|id| say(format_args!("{name} is journey {id}")))
        };
        return Ok(u8::from(!scp::serve(input, stdout, most, upload)?));
    }
    if is_sftp(&command) {
        let upload = &mut |name: &str, body: &mut dyn Read| {
            arrival::submit(&host, key, name, body).map(drop)
        };
        return sftp::serve(input, stdout, upload).map(|()| 0);
    }
    let words: Vec<&str> = command.split_whitespace().collect();
    match Verb::try_parse_from(if words.is_empty() { vec!["run"] } else { words }) {
        Ok(verb) => answer(verb, &host, key, input),
        Err(error) if error.kind() == clap::error::ErrorKind::InvalidSubcommand => {
            host.refused(key, None, &anyhow::anyhow!("no such verb: {command}"));
            eprint!("{}", Verb::command().render_help());
            Ok(Report::REFUSED)
        }
        Err(error) => Ok(super::explain_usage(&error)),
    }
}

/// sshd passes on whatever its `Subsystem sftp` line says, such as `/usr/lib/openssh/sftp-server`.
fn is_sftp(command: &str) -> bool {
    command.split_whitespace().next().is_some_and(|program| program.contains("sftp"))
}

fn answer(verb: Verb, host: &Host, key: Key, input: impl Read) -> Result<u8> {
    let origin = Origin::Here(host.clone().into(), Caller::Key(key));
    let submit = || {
        if !wait::ready(io::stdin(), PollFlags::IN, Duration::from_secs(3))? {
            say("waiting for an agent's tar on standard input; `ssh HOST help` lists the verbs");
        }
        arrival::submit(host, key, "agent", input)
    };
    match verb {
        Verb::Submit => Ok(print(format!("{}\n", submit()?)).map(|()| 0)?),
        Verb::Run => {
            let id = submit()?;
            say(format_args!("journey {id}"));
            wait_for(&origin, id.as_str())
        }
        Verb::Wait { id } => wait_for(&origin, &id),
        Verb::Status(Shown { id, json }) => show::status(&origin.status(&id)?, json),
        Verb::Trail(Shown { id, json }) => show::trail(&origin.status(&id)?, json),
        Verb::Kill { id } => show::killed(&origin.kill(&id)?),
        Verb::Rm { id } => origin.remove(&id).map(|()| 0),
        Verb::Fetch { id } => origin.fetch(&id)?.print_archive().map(|()| 0),
        Verb::Ls { id, all, json } => {
            let (journeys, more) = origin.list(&id, all)?;
            show::listing(&journeys, more, json)
        }
        Verb::Info { json } => show::info(&info::info(host, key)?, json),
    }
}

fn wait_for(origin: &Origin, id: &str) -> Result<u8> {
    let end = origin.wait(id, &mut Screen::plain(false), false)?;
    end.deliver(&Results::default(), None)?;
    Ok(show::ending(&end, false))
}
