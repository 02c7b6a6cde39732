//! The one program that DAGO puts into a jail. As `dago-shim` it is PID 1; under other names it is
//! the agent's commands.
//!
//! It runs under the agent's UID and seccomp filter, with no capabilities. The supervisor checks
//! all that it says, so no protection rests on it.

mod bindings;
mod commands;
mod copy;
mod diagnose;
mod forward;
mod granted;
mod home;
mod init;
mod launch;
mod layout;
mod mend;
mod negotiation;
mod nested;
mod node;
mod oom;
mod packer;
mod program;
mod requests;
mod resolver;
mod spawn;
mod state;
mod venv;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

fn main() -> ExitCode {
    let mut arguments = std::env::args_os();
    let program = PathBuf::from(arguments.next().unwrap_or_default());
    let name = program.file_name().unwrap_or_default().to_string_lossy();
    let arguments: Vec<OsString> = arguments.collect();
    let outcome = match rustix::process::getpid().is_init() {
        true => init::run(),
        false => commands::run(&name, &arguments),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("{name}: {error:#}");
        // For these two, 1 is an answer: no.
        ExitCode::from(if matches!(&*name, "var" | "require") { 2 } else { 1 })
    })
}
