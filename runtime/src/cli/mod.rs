//! What people type, and what they are shown.

mod author;
mod bootstrap;
mod dago;
mod fanout;
mod hosting;
mod image;
mod log;
mod manual;
mod notebook;
mod offers;
mod options;
mod origin;
mod policy;
mod progress;
mod review;
mod run;
mod screen;
mod send;
mod session;
mod show;
mod signing;
mod table;
mod timeline;
mod upkeep;
mod verify;

use std::ffi::OsString;
use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use anyhow::Result;

use crate::agent::Report;
use crate::journey::worker;
use crate::sys::signals;
use crate::text::say;

/// The program `dago`. Under the name `dago-run` it is that program, for tools that need a
/// dynamically linked one.
pub fn dago() -> ExitCode {
    let name = std::path::PathBuf::from(std::env::args_os().next().unwrap_or_default());
    if name.ends_with("dago-run") { dago_run() } else { main(dago::main) }
}

/// The program `dago-run`.
pub fn dago_run() -> ExitCode {
    main(run::main)
}

fn main<A: clap::Parser>(run: fn(A) -> Result<u8>) -> ExitCode {
    signals::keep_children();
    let arguments: Vec<OsString> = std::env::args_os().collect();
    let outcome = match &arguments[..] {
        [_, flag, rest @ ..] if flag == worker::FLAG => worker::main(rest).map(|()| 0),
        [_, flag, rest @ ..] if flag == bootstrap::remote::FLAG => {
            bootstrap::remote::main(rest).map(|()| 0)
        }
        _ => A::try_parse_from(arguments).map_or_else(|error| Ok(explain_usage(&error)), run),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| {
        if error
            .downcast_ref::<io::Error>()
            .is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
        {
            return 128 + libc::SIGPIPE as u8;
        }
        say(&error);
        signals::interrupt().map_or(Report::REFUSED, |signal| 128 + signal as u8)
    }))
}

/// A mistake in the options must not look like an exit status of the agent's.
fn explain_usage(error: &clap::Error) -> u8 {
    let _ = error.print();
    if error.use_stderr() { Report::REFUSED } else { 0 }
}

/// Like `print!`, but a closed pipe is an error and no panic.
fn print(text: impl AsRef<[u8]>) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_ref())?;
    stdout.flush()
}

fn json(value: &impl serde::Serialize) -> Result<String> {
    Ok(crate::text::printable_json(&serde_json::to_string_pretty(value)?) + "\n")
}
