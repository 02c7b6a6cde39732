//! What people type, and what they are shown.

mod author;
mod bootstrap;
mod dago;
mod fanout;
mod flags;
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

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use anyhow::Result;
use dago_agent::{ManifestReader, Report};
use dago_archive::scanner::Scanner;
use dago_common::confined::{self, Job};
use dago_common::text::say;
use dago_host::journey::worker;
use dago_sys::signals;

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
        [_, flag, rest @ ..] if flag == bootstrap::remote::FLAG => {
            bootstrap::remote::main(rest).map(|()| 0)
        }
        [_, flag, job, options] if flag == confined::FLAG => {
            read_confined(job, options).map(|()| 0)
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

fn read_confined(job: &OsStr, options: &OsStr) -> Result<()> {
    let options = &options.to_string_lossy();
    match job.to_str() {
        Some(Scanner::NAME) => confined::serve::<Scanner>(options),
        Some(ManifestReader::NAME) => confined::serve::<ManifestReader>(options),
        _ => anyhow::bail!("{} is for DAGO's own use", confined::FLAG),
    }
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
    Ok(dago_common::text::printable_json(&serde_json::to_string_pretty(value)?) + "\n")
}
