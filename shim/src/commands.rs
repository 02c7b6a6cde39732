//! The agent's commands: each turns its arguments into a request to PID 1.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::ffi::OsStrExt;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use dago_wire::data::MAX_BYTES;

use crate::{granted, negotiation, nested};

pub fn run(name: &str, arguments: &[OsString]) -> Result<ExitCode> {
    let arguments: Vec<&[u8]> = arguments.iter().map(|argument| argument.as_bytes()).collect();
    match (name, &arguments[..]) {
        ("setdata", [b"-a" | b"--array", rest @ ..]) if !rest.is_empty() => ask("setarray", rest)?,
        ("setdata", [_, _]) => ask("setdata", &arguments)?,
        ("setdata", _) => bail!("usage: setdata NAME VALUE, or setdata --array NAME ITEM…"),
        ("getdata", [_]) => return print(&ask("getdata", &arguments)?),
        ("getdata", _) => bail!("usage: getdata NAME"),
        ("result", []) => return append_input(append),
        ("result", [b"--seal"]) => return append_input(append_sealed),
        ("result", [b"--seal", words @ ..]) => append_sealed(&line(words))?,
        ("result", words) => append(&line(words))?,
        ("go", [b"--wait", time, host] | [host, b"--wait", time]) => ask("go", &[host, time])?,
        ("go", [option, host]) if option.starts_with(b"--wait=") => {
            ask("go", &[host, &option[b"--wait=".len()..]])?
        }
        ("go", [_]) => ask("go", &arguments)?,
        ("go", _) => bail!("usage: go [--wait TIME] HOST"),
        ("mail_result", [] | [_]) => ask("mail_result", &arguments)?,
        ("mail_result", _) => bail!("usage: mail_result [ADDRESS]"),
        ("query" | "require" | "var", _) => return negotiation::run(name, &arguments),
        ("attach", [_]) => return print_line(&ask("attach", &arguments)?),
        ("attach", _) => bail!("usage: attach NAME"),
        ("why_denied", []) => return print_line(&ask("why_denied", &[])?),
        ("why_denied", _) => bail!("usage: why_denied"),
        ("unwind_agent", _) => return nested::unwind(&arguments),
        ("agent_send", _) => return nested::send(&arguments),
        _ if granted::exists(name) => return granted::run(name, &arguments),
        ("dago-shim", [b"ask"]) => return relay(),
        _ => bail!("in a jail, call this program as one of {}", dago_wire::COMMANDS.join(", ")),
    };
    Ok(ExitCode::SUCCESS)
}

/// Prints `getdata`'s answer, an item a line. A name that is not set fails without a word.
fn print(answer: &[u8]) -> Result<ExitCode> {
    let mut fields = answer.split(|&byte| byte == 0);
    if fields.next() == Some(b"unset") {
        return Ok(ExitCode::FAILURE);
    }
    let lines: Vec<u8> = fields.flat_map(|item| item.iter().chain(b"\n")).copied().collect();
    io::stdout().write_all(&lines)?;
    Ok(ExitCode::SUCCESS)
}

/// An empty answer fails without a word.
fn print_line(answer: &[u8]) -> Result<ExitCode> {
    if answer.is_empty() {
        return Ok(ExitCode::FAILURE);
    }
    io::stdout().write_all(&line(&[answer]))?;
    Ok(ExitCode::SUCCESS)
}

fn line(words: &[&[u8]]) -> Vec<u8> {
    [&words.join(&b' ')[..], b"\n"].concat()
}

fn append(bytes: &[u8]) -> Result<Vec<u8>> {
    ask("result", &[bytes])
}

fn append_sealed(bytes: &[u8]) -> Result<Vec<u8>> {
    append(&ask("seal", &[bytes])?)
}

fn append_input(append: fn(&[u8]) -> Result<Vec<u8>>) -> Result<ExitCode> {
    loop {
        let mut piece = Vec::new();
        if io::stdin().take(1 << 20).read_to_end(&mut piece)? == 0 {
            return Ok(ExitCode::SUCCESS);
        }
        append(&piece)?;
    }
}

/// For languages without Unix sockets: the request is standard input, the answer standard output.
fn relay() -> Result<ExitCode> {
    let mut request = Vec::new();
    io::stdin().read_to_end(&mut request)?;
    let mut output = io::stdout();
    output.write_all(&exchange(&request)?)?;
    output.flush()?;
    Ok(ExitCode::SUCCESS)
}

fn exchange(request: &[u8]) -> Result<Vec<u8>> {
    let mut socket = crate::layout::connect()
        .with_context(|| format!("can't reach DAGO at {}", crate::layout::socket()))?;
    socket.write_all(request)?;
    socket.shutdown(Shutdown::Write)?;
    let mut answer = Vec::new();
    socket.read_to_end(&mut answer)?;
    Ok(answer)
}

/// All of standard input, or enough of it to be too much for a request.
pub fn input() -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    io::stdin().take(MAX_BYTES as u64).read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub fn ask(verb: &str, fields: &[&[u8]]) -> Result<Vec<u8>> {
    let request = [&[verb.as_bytes()], fields].concat().join(&0);
    ensure!(request.len() <= MAX_BYTES, "a request may be 16MiB at most");
    let answer = exchange(&request)?;
    match answer.split_first() {
        Some((b'+', value)) => Ok(value.to_vec()),
        Some((_, reason)) => bail!("{}", String::from_utf8_lossy(reason)),
        None => bail!("DAGO gave no answer"),
    }
}
