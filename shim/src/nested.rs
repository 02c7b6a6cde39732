//! `unwind_agent` and `agent_send`.

use std::ffi::OsStr;
use std::fs;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};

use crate::commands::{ask, input};
use crate::home::Home;
use crate::launch;

type Words<'a> = Vec<&'a [u8]>;

/// The value of each of `names`, which take one dash or two, and the other words.
fn options<'a, const N: usize>(
    arguments: &[&'a [u8]],
    names: [&str; N],
) -> Result<([&'a [u8]; N], Words<'a>)> {
    let (mut values, mut others, mut words) = ([&b""[..]; N], Vec::new(), arguments.iter());
    while let Some(&word) = words.next() {
        let Some(name) =
            word.strip_prefix(b"--").or(word.strip_prefix(b"-")).filter(|name| !name.is_empty())
        else {
            others.push(word);
            continue;
        };
        let shown = String::from_utf8_lossy(word);
        let index = names.iter().position(|known| known.as_bytes() == name);
        let index =
            index.with_context(|| format!("{shown} is not one of --{}", names.join(", --")))?;
        values[index] = words.next().with_context(|| format!("{shown} needs a value"))?;
    }
    Ok((values, others))
}

/// Becomes the agent inside. Its files are under /tmp, so they don't travel in the clear.
pub fn unwind(arguments: &[&[u8]]) -> Result<ExitCode> {
    let ([authmethod, authkey, cryptmethod, cryptkey, text], files) =
        options(arguments, ["authmethod", "authkey", "cryptmethod", "cryptkey", "crypttext"])?;
    let text = match (text, &files[..]) {
        (b"", [] | [b"-"]) => input()?,
        (b"", [file]) => fs::read(OsStr::from_bytes(file)).context("can't read the wound agent")?,
        (_, []) => text.to_vec(),
        _ => bail!("usage: unwind_agent --authkey KEY [FILE]"),
    };
    let answer = ask("unwind", &[b"", authmethod, authkey, cryptmethod, cryptkey, &text])?;
    let [_, interpreter, archive] = answer.splitn(3, |&byte| byte == 0).collect::<Vec<_>>()[..]
    else {
        bail!("no archive came");
    };
    let folder = crate::layout::own(&format!("/tmp/unwound.{}", std::process::id()));
    fs::create_dir(&folder).and_then(|()| std::env::set_current_dir(&folder)).context(folder)?;
    Home::unpack(archive)?.mend()?;
    let mut program =
        launch::code(Some(str::from_utf8(interpreter)?).filter(|name| !name.is_empty()))?;
    Err(program.exec()).with_context(|| format!("can't run {}", program.get_program().display()))
}

pub fn send(arguments: &[&[u8]]) -> Result<ExitCode> {
    let ([to, method, wait, children, code], mut words) =
        options(arguments, ["to", "method", "wait", "children", "code"])?;
    if !to.is_empty() {
        words.insert(0, to);
    }
    let (to, name, bytes) = match (&words[..], code) {
        (&[to], [_, ..]) => (to, &b""[..], code.to_vec()),
        (&[to, b"-"], []) => (to, &b""[..], input()?),
        (&[to, name], []) => {
            let path = Path::new(OsStr::from_bytes(name));
            (to, name, read(path).with_context(|| format!("can't read {}", path.display()))?)
        }
        _ => bail!(
            "usage: agent_send [--wait TIME] [--children COUNT] HOST (AGENT | - | --code TEXT)"
        ),
    };
    let id = ask("agent_send", &[to, method, wait, children, name, &bytes])?;
    io::stdout().write_all(&[&id[..], b"\n"].concat())?;
    Ok(ExitCode::SUCCESS)
}

/// A file as it is, and a folder as a tar.
fn read(path: &Path) -> io::Result<Vec<u8>> {
    if !path.is_dir() {
        return fs::read(path);
    }
    let mut builder = tar::Builder::new(Vec::new());
    builder.follow_symlinks(false);
    builder.append_dir_all(".", path)?;
    builder.into_inner()
}
