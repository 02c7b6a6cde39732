//! The verbs that people type after `ssh HOST`. [`dago_host::gate`] decides who gets this far.

use std::io;
use std::time::Duration;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use dago_agent::Report;
use dago_client::Journeys;
use dago_common::text::say;
use dago_common::wait;
use dago_host::gate::{Session, Verbs};
use dago_host::journey::{Caller, info};
use rustix::event::PollFlags;

use super::options::Results;
use super::printer::{Printer, print_archive};
use super::{explain_usage, for_each_id, print, show};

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
    /// End journeys, wherever they are
    Kill(Ids),
    /// Remove finished journeys from every host
    Rm(Ids),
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

#[derive(clap::Args)]
struct Ids {
    #[arg(required = true, value_name = "ID")]
    ids: Vec<String>,
}

pub struct SshVerbs;

impl Verbs for SshVerbs {
    fn answer(&self, words: &[&str], session: Session) -> Result<u8> {
        Verb::try_parse_from(words)
            .map_or_else(|error| Ok(explain_usage(&error)), |verb| answer(verb, session))
    }

    fn explain(&self, words: &[&str]) -> u8 {
        match Verb::try_parse_from(words) {
            Err(error) if error.kind() != clap::error::ErrorKind::InvalidSubcommand => {
                explain_usage(&error)
            }
            _ => {
                eprint!("{}", Verb::command().render_help());
                Report::REFUSED
            }
        }
    }
}

fn answer(verb: Verb, session: Session) -> Result<u8> {
    let (host, key) = (session.host, session.key);
    let journeys = Journeys::Local(host.clone().into(), Caller::Key(key));
    let submit = || {
        if !wait::ready(io::stdin(), PollFlags::IN, Duration::from_secs(3))? {
            say("waiting for an agent's tar on standard input; `ssh HOST help` lists the verbs");
        }
        session.submit()
    };
    match verb {
        Verb::Submit => Ok(print(format!("{}\n", submit()?)).map(|()| 0)?),
        Verb::Run => {
            let id = submit()?;
            say(format_args!("journey {id}"));
            wait_for(&journeys, id.as_str())
        }
        Verb::Wait { id } => wait_for(&journeys, &id),
        Verb::Status(Shown { id, json }) => show::status(&journeys.status(&id)?, json),
        Verb::Trail(Shown { id, json }) => show::trail(&journeys.status(&id)?, json),
        Verb::Kill(Ids { ids }) => {
            Ok(for_each_id(&ids, |id| show::killed(&journeys.kill(id)?).map(Some)))
        }
        Verb::Rm(Ids { ids }) => Ok(for_each_id(&ids, |id| journeys.remove(id).map(|()| None))),
        Verb::Fetch { id } => {
            let printer = &mut Printer::plain(true);
            print_archive(&journeys.with_original(journeys.fetch(&id, printer)?, printer)?)
                .map(|()| 0)
        }
        Verb::Ls { id, all, json } => {
            let (journeys, more) = journeys.list(&id, all)?;
            show::listing(&journeys, more, json)
        }
        Verb::Info { json } => show::info(&info::info(host, key)?, json),
    }
}

fn wait_for(journeys: &Journeys, id: &str) -> Result<u8> {
    let mut printer = Printer::plain(false);
    let end = journeys.wait(id, &mut printer, false)?;
    printer.deliver(&end, &Results::default(), None, false)?;
    Ok(show::ending(&end, false))
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn the_verbs_that_are_parsed_are_those_that_the_gate_lets_through() {
        let command = super::Verb::command();
        let parsed: Vec<_> = command.get_subcommands().map(|verb| verb.get_name()).collect();
        assert_eq!(parsed, dago_host::gate::VERBS);
    }
}
