//! Granted commands, as ordinary commands of the agent's.

use std::ffi::OsString;
use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use dago_wire::{GRANTED, SHIM};

use crate::commands::{ask, input};
use crate::layout::own;

/// Those of the agent's commands that make sense for what neither moves nor has a result.
const IN_SANDBOX: [&str; 5] = ["attach", "why_denied", "query", "require", "var"];

/// There if the command takes standard input.
fn input_mark(name: &str) -> PathBuf {
    Path::new(&own(GRANTED)).join(format!(".{name}"))
}

/// Puts a link to the shim on `program`'s PATH for each of `services`.
pub fn provide(services: &[(String, bool)], program: &mut Command) -> io::Result<()> {
    if services.is_empty() {
        return Ok(());
    }
    link(services)?;
    let mut path = OsString::from(own(GRANTED) + ":");
    path.extend(std::env::var_os("PATH"));
    program.env("PATH", path);
    Ok(())
}

/// The host has put the folder on the PATH of a sandbox's commands.
pub fn provide_to_sandbox(services: &[(String, bool)]) -> io::Result<()> {
    link(services)?;
    IN_SANDBOX.iter().try_for_each(|name| symlink(own(SHIM), Path::new(&own(GRANTED)).join(name)))
}

fn link(services: &[(String, bool)]) -> io::Result<()> {
    fs::create_dir(own(GRANTED))?;
    for (name, takes_input) in services {
        symlink(own(SHIM), Path::new(&own(GRANTED)).join(name))?;
        takes_input.then(|| fs::write(input_mark(name), "")).transpose()?;
    }
    Ok(())
}

pub fn exists(name: &str) -> bool {
    Path::new(&own(GRANTED)).join(name).is_symlink()
}

pub fn run(name: &str, arguments: &[&[u8]]) -> Result<ExitCode> {
    let (count, input) =
        (arguments.len().to_string(), input_mark(name).exists().then(input).transpose()?);
    let input = input.unwrap_or_default();
    let fields = [&[name.as_bytes(), count.as_bytes()], arguments, &[&input]].concat();
    let answer = ask("service", &fields)?;
    let mut parts = answer.splitn(3, |&byte| byte == 0);
    let status: u8 = str::from_utf8(parts.next().context("no status came")?)?.parse()?;
    io::stderr().write_all(parts.next().unwrap_or_default())?;
    io::stdout().write_all(parts.next().unwrap_or_default())?;
    io::stdout().flush()?;
    Ok(status.into())
}
