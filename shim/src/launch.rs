//! How the program is started: the interpreter, and a shell agent's variables.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use dago_wire::control::Agent;
use dago_wire::data::{Data, Value};
use dago_wire::{CODE, RUN, STDIN};

use crate::{bindings, diagnose, granted, node, program, state};

const SHELLS: [&str; 4] = ["bash", "sh", "dash", "ash"];

/// `is_only` is for the one command of a jail, whose archive may have brought its input.
pub fn command(name: &str, arguments: &[String], is_only: bool) -> Result<Command> {
    let mut command = Command::new(name);
    command.args(arguments);
    if is_only && let Ok(input) = File::open(STDIN) {
        fs::remove_file(STDIN)?;
        command.stdin(input);
    }
    Ok(command)
}

pub fn agent(agent: &Agent) -> Result<Command> {
    let mut command = code(agent.interpreter.as_deref())?;
    bindings::provide(&mut command)?;
    granted::provide(&agent.services, &mut command).context("can't add the granted commands")?;
    Ok(command)
}

/// What runs the `agent.code` of the working directory.
pub fn code(interpreter: Option<&str>) -> Result<Command> {
    let script = Path::new(".").join(CODE);
    let head = program::head(&script).context("can't read agent.code")?;
    if program::is_elf(&head) || diagnose::wrong_kind(script.as_os_str()).is_some() {
        return Ok(Command::new(script));
    }
    ensure!(
        interpreter.is_some() || !program::first_line(&head).contains(&0),
        "agent.code is not a script in UTF-8 or a Linux program"
    );
    // All of it would be one comment.
    ensure!(
        !head.starts_with(b"#") || head.contains(&b'\n') || !head.contains(&b'\r'),
        "the lines of agent.code end in CR alone; save it with LF or CRLF"
    );

    let words = interpreter_line(&head, interpreter);
    let mut command = Command::new(&words[0]);
    if words.iter().any(|word| node::is_node(word)) {
        command.args(node::arguments(&words[1..], interpreter));
        return Ok(command);
    }
    command.args(&words[1..]);
    // A shell that has a command of its own does not read the script.
    let shell = words.iter().find_map(|word| shell_name(word));
    let Some(shell) = shell.filter(|_| !words.iter().any(|word| word == "-c")) else {
        command.arg(script);
        return Ok(command);
    };
    let variables = crate::layout::own(&format!("{RUN}/variables.{}", std::process::id()));
    fs::write(&variables, assignments(&state::load_data()?, shell == "bash"))
        .context("can't write the agent's variables")?;
    command.arg("-c").arg(format!(". {variables}; . \"$0\"")).arg(script);
    Ok(command)
}

/// The interpreter and its options: from `#!`, else from `agent.toml`, else the image's best shell.
fn interpreter_line(head: &[u8], named: Option<&str>) -> Vec<OsString> {
    let shebang = program::first_line(head).strip_prefix(b"#!");
    let mut words = program::words(shebang.or(named.map(str::as_bytes)).unwrap_or_default());
    if words.is_empty() {
        let bash = OsStr::new("bash");
        words.push(program::locate(bash).map_or(OsStr::new("sh"), |_| bash).into());
    }
    words
}

fn shell_name(word: &OsStr) -> Option<&'static str> {
    SHELLS.into_iter().find(|shell| Path::new(word).ends_with(shell))
}

/// `data` for a shell to read. One without arrays gets an item a line. The environment is left be.
fn assignments(data: &Data, has_arrays: bool) -> Vec<u8> {
    let quote = |text: &[u8]| {
        let pieces: Vec<&[u8]> = text.split(|&byte| byte == b'\'').collect();
        [b"'", &pieces.join(&br"'\''"[..])[..], b"'"].concat()
    };
    let mut script = Vec::new();
    let is_free = |name| std::env::var_os(name).is_none() && !bindings::is_search_path(name);
    for (name, value) in data.iter().filter(|(name, _)| is_free(name.as_str())) {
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
