//! What people type at `dago-run`, what they are shown, and the part of both that `dago` shares.
//!
//! It only parses and prints. The verbs of `dago` are in that program's own modules, so that
//! `dago-run` links nothing that they alone need.

pub mod flags;
mod machine_questions;
pub mod options;
pub mod printer;
pub mod run;
pub mod show;
mod ssh_verbs;
pub mod stdout;
pub mod table;

use std::ffi::OsString;
use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use anyhow::Result;
use dago_agent::{ManifestReader, Report};
use dago_archive::scanner::Scanner;
use dago_common::confined;
use dago_common::text::say;
use dago_host::journey::worker;
use dago_host::sandbox;
use dago_jail::scratch::helper;
use dago_sys::signals;
use dago_transport::bootstrap;
use dago_wire::tls;

/// The program `dago-run`.
pub fn dago_run() -> ExitCode {
    main(run::main, |command| command)
}

/// Hands the arguments to `run`, unless they start one of DAGO's internal processes.
pub fn main<A: clap::Parser>(
    run: fn(A) -> Result<u8>,
    for_help: fn(clap::Command) -> clap::Command,
) -> ExitCode {
    // As a release does, so that the tests see what users would.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort()
    }));
    signals::keep_children();
    let arguments: Vec<OsString> = std::env::args_os().collect();
    let outcome = match &arguments[..] {
        [_, flag, rest @ ..] if flag == worker::FLAG => worker::main(rest).map(|()| 0),
        [_, flag, rest @ ..] if flag == bootstrap::FLAG => {
            dago_client::bootstrap::remote::main(rest, printer::Printer::plain).map(|()| 0)
        }
        [_, flag, rest @ ..] if flag == sandbox::life::FLAG => {
            sandbox::life::main(rest).map(|()| 0)
        }
        [_, flag] if flag == helper::FLAG => helper::main().map(|()| 0),
        [_, flag] if flag == tls::HELLO_FLAG => dago_tls::hello::main().map(|()| 0),
        [_, flag] if flag == tls::SECRETS_FLAG => dago_tls::secrets::main().map(|()| 0),
        [_, flag] if flag == confined::FLAG => {
            confined::serve::<Scanner, ManifestReader>().map(|()| 0)
        }
        _ => A::try_parse_from(&arguments).map_or_else(
            |error| {
                let hint = flags::hint_for_usage(&error, &arguments);
                let again = for_help(A::command()).try_get_matches_from(&arguments);
                let status = explain_usage(&again.err().unwrap_or(error));
                hint.into_iter().for_each(say);
                Ok(status)
            },
            run,
        ),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| {
        if is_closed_pipe(&error) {
            return 128 + libc::SIGPIPE as u8;
        }
        say(&error);
        signals::interrupt().map_or(Report::REFUSED, |signal| 128 + signal as u8)
    }))
}

fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
}

/// A mistake in the options must not look like an exit status of the agent's.
fn explain_usage(error: &clap::Error) -> u8 {
    let _ = error.print();
    if error.use_stderr() { Report::REFUSED } else { 0 }
}

/// Does `act` for each of `ids`, whatever becomes of the others. Its words then say which it is.
pub fn for_each_id(ids: &[String], act: impl Fn(&str) -> Result<Option<String>>) -> u8 {
    let mut status = 0;
    for id in ids {
        let words = act(id).unwrap_or_else(|error| {
            status = Report::REFUSED;
            Some(format!("{error:#}"))
        });
        let label = if ids.len() > 1 { format!("{id}: ") } else { String::new() };
        words.inspect(|words| say(format_args!("{label}{words}")));
    }
    status
}

/// Like `print!`, but a closed pipe is an error and no panic.
pub fn print(text: impl AsRef<[u8]>) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_ref())?;
    stdout.flush()
}

pub fn json(value: &impl serde::Serialize) -> Result<String> {
    Ok(dago_common::text::printable_json(&serde_json::to_string_pretty(value)?) + "\n")
}
