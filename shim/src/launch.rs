//! How the program is started: the interpreter, and a shell agent's variables.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Permissions};
use std::io::{ErrorKind, Read};
use std::os::unix::{ffi::OsStrExt, fs::PermissionsExt, process::CommandExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use dago_wire::data::{Data, Value};
use dago_wire::{CODE, RUN, STDIN};
use rustix::process::Pid;

use crate::{requests, sys};

const SHELLS: [&str; 4] = ["bash", "sh", "dash", "ash"];

pub fn command(name: &OsStr, arguments: &[OsString]) -> Result<Command> {
    let mut command = Command::new(name);
    command.args(arguments);
    if let Ok(input) = File::open(STDIN) {
        fs::remove_file(STDIN)?;
        command.stdin(input);
    }
    Ok(command)
}

pub fn agent(interpreter: Option<&str>) -> Result<Command> {
    let mut script = Path::new(".").join(CODE);
    let mut file = File::open(&script).context("can't read agent.code")?;
    let mut code = Vec::new();
    (&file).take(4).read_to_end(&mut code)?;
    if code == b"\x7fELF" {
        let mode = file.metadata()?.permissions().mode();
        file.set_permissions(Permissions::from_mode(mode | 0o100))?;
        return Ok(Command::new(script));
    }
    file.read_to_end(&mut code)?;
    if saved_on_windows(&code) {
        code = dago_wire::unix_text(&code);
        script = Path::new(RUN).join(CODE);
        fs::write(&script, &code).context("can't write a copy of agent.code")?;
    }

    let words = interpreter_line(&code, interpreter);
    let mut command = Command::new(words[0]);
    command.args(&words[1..]);
    let Some(shell) = words.iter().find_map(|word| shell_name(word)) else {
        command.arg(script);
        return Ok(command);
    };
    let variables = format!("{RUN}/variables");
    fs::write(&variables, assignments(&requests::load_data()?, shell == "bash"))
        .context("can't write the agent's variables")?;
    command.arg("-c").arg(format!(". {variables}; . \"$0\"")).arg(script);
    Ok(command)
}

/// Judged by the first line, so that binary data at the end of a script stays whole.
fn saved_on_windows(code: &[u8]) -> bool {
    let first_line = code.split(|&byte| byte == b'\n').next().unwrap_or_default();
    first_line.ends_with(b"\r") || first_line.starts_with("\u{feff}".as_bytes())
}

/// The interpreter and its options: from `#!`, else from `agent.toml`, else the image's best shell.
fn interpreter_line<'a>(code: &'a [u8], named: Option<&'a str>) -> Vec<&'a OsStr> {
    let shebang = code.strip_prefix(b"#!").and_then(|rest| rest.split(|&b| b == b'\n').next());
    let line = shebang.or(named.map(str::as_bytes)).unwrap_or_default();
    let mut words: Vec<&OsStr> = (line.split(u8::is_ascii_whitespace))
        .filter(|word| !matches!(*word, b"" | b"-" | b"--"))
        .map(OsStr::from_bytes)
        .collect();
    if words.len() > 1 && Path::new(words[0]).ends_with("env") && words[1] == "-S" {
        words.remove(1);
    }
    if words.is_empty() {
        words.push(OsStr::new(if on_path("bash").is_some() { "bash" } else { "sh" }));
    }
    words
}

fn shell_name(word: &OsStr) -> Option<&'static str> {
    SHELLS.into_iter().find(|shell| Path::new(word).ends_with(shell))
}

fn on_path(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH")?;
    std::env::split_paths(&path).map(|folder| folder.join(name)).find(|file| file.exists())
}

/// `data` for a shell to read. One without arrays gets an item a line. The environment is left be.
fn assignments(data: &Data, has_arrays: bool) -> Vec<u8> {
    let quote = |text: &[u8]| {
        let pieces: Vec<&[u8]> = text.split(|&byte| byte == b'\'').collect();
        [b"'", &pieces.join(&br"'\''"[..])[..], b"'"].concat()
    };
    let mut script = Vec::new();
    for (name, value) in data.iter().filter(|(name, _)| std::env::var_os(name).is_none()) {
        let value = match value {
            Value::Array(items) if has_arrays => {
                let words: Vec<_> = items.iter().map(|item| quote(item)).collect();
                [b"(", &words.join(&b' ')[..], b")"].concat()
            }
            value => quote(&value.items().join(&b'\n')),
        };
        script.extend([name.as_bytes(), b"=", &value, b"\n"].concat());
    }
    script
}

/// Starts `command` in a process group of its own. If the program is at fault, says why and gives
/// the status that a shell would.
pub fn spawn(command: &mut Command, cgroup: Option<File>) -> Result<Result<Pid, i32>> {
    sys::start_as_agent(command.process_group(0), cgroup);
    let error = match command.spawn() {
        Ok(child) => return Ok(Ok(Pid::from_child(&child))),
        Err(error) => error,
    };
    let program = command.get_program().display();
    let (status, why) = match error.kind() {
        ErrorKind::NotFound => (127, "the jail's image has no such program".to_owned()),
        ErrorKind::OutOfMemory | ErrorKind::WouldBlock => {
            return Err(error).with_context(|| format!("can't start {program}"));
        }
        _ => (126, error.to_string()),
    };
    eprintln!("dago: can't run {program}: {why}");
    Ok(Err(status))
}
