//! `query`, `require` and `var`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Result, bail};

use crate::commands::ask;

pub fn run(name: &str, arguments: &[&[u8]]) -> Result<ExitCode> {
    let is_yes = match (name, arguments) {
        ("query", []) => print_triples(&ask("query", &[])?).map(|()| true)?,
        ("query", _) => bail!("usage: query; for one value, use var get NAME"),
        ("require", [_, _, ..]) => {
            let unmet = ask("require", arguments)?;
            print_triples(&unmet).map(|()| unmet.is_empty())?
        }
        ("require", _) => bail!("usage: require NAME VALUE [NAME VALUE]…"),
        (_, [b"get", name]) => io::stdout()
            .write_all(&[&ask("getvar", &[name])?[..], b"\n"].concat())
            .map(|()| true)?,
        (_, [b"set", name, value]) => ask("setvar", &[name, value]).map(|_| true)?,
        (_, [b"set", b"--if", old, name, value] | [b"set", name, value, b"--if", old]) => {
            ask("setvar", &[name, value, old])? == b"set"
        }
        _ => bail!("usage: var get NAME, or var set NAME VALUE [--if OLD]"),
    };
    Ok(u8::from(!is_yes).into())
}

/// Each on a line, with tabs between, and so with those in a field spelled out.
fn print_triples(answer: &[u8]) -> io::Result<()> {
    let escape = |field: &str| field.replace('\\', r"\\").replace('\t', r"\t").replace('\n', r"\n");
    let fields: Vec<String> = String::from_utf8_lossy(answer).split('\0').map(escape).collect();
    let lines: String = fields.chunks_exact(3).map(|triple| triple.join("\t") + "\n").collect();
    io::stdout().write_all(lines.as_bytes())
}
