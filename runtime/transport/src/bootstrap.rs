//! A byte stream to `dago-run` on an account that has a shell and no DAGO. One SSH command makes
//! sure of a copy in that account's cache, and becomes it.

use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use dago_agent::Report;
use dago_common::sha256;
use dago_common::units::Size;
use dago_common::wait::until_interrupted;

use crate::{Client, Destination, Link};

/// The first argument that the copy gets. It is not for people.
pub const FLAG: &str = "--internal-bootstrap";
/// Follows [`FLAG`] if the copy is to serve the sandbox protocol.
pub const SANDBOX: &str = "sandbox";
/// Starts each line that is ours, among whatever the login prints.
pub(crate) const MARK: &str = "dago-bootstrap:";
/// The last line before the stream is the caller's.
pub(crate) const READY: &str = concat!("dago-run ", env!("CARGO_PKG_VERSION"));

/// For `sh`, on one line. It passes through the login shell in single quotes, which csh and fish
/// keep intact too as long as it has no `'`, `!` or backslash. Only the hash and the size go into it.
///
/// Neither `read` nor `head` takes what comes after its part: that is sent only once it is asked for.
const SCRIPT: &str = r#"
say() { echo; echo "$mark $*"; };
stop() { say "stop $*"; exit 1; };
whole() { [ -f "$1" ] && [ "$(sha256sum <"$1")" = "$hash  -" ]; };
say "machine $(uname -sm)";
line=; until [ "$line" = go ]; do read -r line || exit; done;
command -v sha256sum >/dev/null || stop "it has no sha256sum; install coreutils";
case ${XDG_CACHE_HOME-} in /*) cache=$XDG_CACHE_HOME;; *) cache=$HOME/.cache;; esac;
folder=$cache/dago/bootstrap/$hash; file=$folder/dago-run;
elsewhere="set XDG_CACHE_HOME there to another folder";
(umask 077; mkdir -p "$folder") || stop "$folder cannot be made; $elsewhere";
[ -O "$cache/dago" ] && [ -O "$folder" ] || stop "another user owns $cache/dago or $folder; $elsewhere";
whole "$file" || {
    new=$(mktemp "$file.XXXXXX") || stop "$folder cannot be written; $elsewhere";
    say copy;
    head -c "$size" >"$new" && whole "$new" ||
        { rm -f "$new"; stop "the copy in $folder has the wrong hash; is the disk or the quota full?"; };
    chmod 700 "$new"; whole "$file" || mv -f "$new" "$file"; rm -f "$new";
};
[ -x "$file" ] || chmod 700 "$file";
[ -x "$file" ] || stop "no program may run from $cache (noexec); $elsewhere";
exec "$file" "$flag" $more
"#;

/// How much a login may print before the script's first word.
const MAX_LOGIN_OUTPUT: u64 = 1 << 20;

pub struct Program {
    bytes: Vec<u8>,
    /// The SSH command.
    command: String,
}

impl Program {
    /// The `dago-run` that lies beside this program.
    pub fn beside_us() -> Result<Self> {
        Self::read(&std::env::current_exe()?.with_file_name("dago-run"), "")
    }

    /// The `dago-run` at `path`, which is to serve the sandbox protocol.
    pub fn for_sandboxes(path: &Path) -> Result<Self> {
        Self::read(path, SANDBOX)
    }

    fn read(path: &Path, more: &str) -> Result<Self> {
        let bytes = read_static(path)?;
        let (hash, size) = (sha256::of(&bytes), bytes.len());
        let script = SCRIPT.lines().map(str::trim).collect::<Vec<_>>().join(" ");
        let values = format!("mark={MARK} flag={FLAG} more={more} hash={hash} size={size};");
        Ok(Self { bytes, command: format!("exec sh -c '{values}{script}'") })
    }

    /// Starts it on `host`, after copying it there if need be. `on_copy` hears the size then.
    pub fn start(
        &self,
        client: &Client,
        host: &Destination,
        on_copy: impl Fn(Size),
    ) -> Result<Link> {
        let link = client.join(host, &self.command, &mut until_interrupted)?;
        let mut last_other = String::new();
        // The script passes over this line. A shell that a start-up file has put in its way runs it.
        let mut sent = send(&link, format!("echo; echo {MARK} replaced; exit\n").as_bytes())
            .and_then(|()| link.await_answer(&mut until_interrupted));
        loop {
            let line = match sent.and_then(|()| {
                read_marked_line(link.reader(&mut until_interrupted), &mut last_other)
            }) {
                Ok(line) => line,
                Err(error) => return Err(explain(link, &error, &last_other)),
            };
            sent = match line.split_once(' ').unwrap_or((&line, "")) {
                ("machine", machine) => {
                    check_machine(&host.to_string(), machine)?;
                    send(&link, b"go\n")
                }
                ("copy", _) => {
                    on_copy(Size(self.bytes.len() as u64));
                    send(&link, &self.bytes)
                }
                ("stop", why) => bail!("can't bootstrap {host}: {why}"),
                ("replaced", _) => bail!(
                    "can't bootstrap {host}: a start-up file of its login starts another shell, \
                     which drops the command; let it do that only in interactive logins"
                ),
                _ if line == READY => return Ok(link),
                _ => bail!(
                    "the dago-run beside this dago is of another release ({line}); install both anew"
                ),
            };
        }
    }
}

pub(crate) fn read_static(path: &Path) -> Result<Vec<u8>> {
    let shown = path.display();
    let bytes = std::fs::read(path).with_context(|| {
        format!(
            "--bootstrap and --slurm copy {shown}, which can't be read; install both programs there"
        )
    })?;
    ensure!(
        is_static(&bytes) == Some(true),
        "--bootstrap and --slurm copy {shown}, which is not a statically linked program and so may not \
         run elsewhere; put there the dago-run that was built with this dago"
    );
    Ok(bytes)
}

/// What the copy writes first, so that [`Program::start`] returns.
pub fn announce(mut output: impl Write) -> io::Result<()> {
    output.write_all(format!("\n{MARK} {READY}\n").as_bytes())
}

/// If the other end has stopped reading, what it says next tells why.
fn send(link: &Link, bytes: &[u8]) -> io::Result<()> {
    match link.writer(&mut until_interrupted).write_all(bytes) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        sent => sent,
    }
}

/// The next marked line, without its mark. `last_other` gets the last of the others.
pub(crate) fn read_marked_line(input: impl Read, last_other: &mut String) -> io::Result<String> {
    let (mut input, mut line, mut byte) = (input.take(MAX_LOGIN_OUTPUT), Vec::new(), [0]);
    // A byte at a time, since frames follow the last line.
    while input.limit() > 0 {
        input.read_exact(&mut byte)?;
        if byte != *b"\n" {
            line.extend(byte);
            continue;
        }
        let text = String::from_utf8_lossy(&std::mem::take(&mut line)).trim().to_owned();
        match text.strip_prefix(MARK) {
            Some(words) => return Ok(words.trim().to_owned()),
            None if text.is_empty() => {}
            None => *last_other = text.chars().take(200).collect(),
        }
    }
    Err(io::Error::other("its login prints over 1MiB before it runs a command"))
}

fn explain(mut link: Link, error: &io::Error, last_other: &str) -> anyhow::Error {
    let host = link.to.clone();
    if let Err(interrupted) = until_interrupted() {
        return anyhow!(interrupted).context("nothing was sent");
    }
    match link.exit_status() {
        Some(status) if status == i32::from(Report::REFUSED) => {
            anyhow!(
                "{host} answers as a DAGO host does, which gives no shell; leave out --bootstrap"
            )
        }
        Some(status @ 0..255) => {
            let last = link.log().lines().last().unwrap_or_default().to_owned();
            let words = [last_other, last.trim()].join(" ");
            anyhow!(
                "can't bootstrap {host}: its login ended with status {status} before dago-run \
                 started, and said {:?}; it must be able to run `sh -c`",
                words.trim()
            )
        }
        _ => link.fault(error).into(),
    }
}

/// `machine` is what `uname -sm` prints.
pub(crate) fn check_machine(host: &str, machine: &str) -> Result<()> {
    let own = match std::env::consts::ARCH {
        "powerpc64" => "ppc64le",
        same => same,
    };
    ensure!(
        machine.strip_prefix("Linux ") == Some(own),
        "can't bootstrap {host}: it is {machine}, and this dago-run is for Linux {own}; {}",
        match machine.starts_with("Linux") {
            true => "send from a machine of its kind, or install DAGO there",
            false => "DAGO runs only on Linux",
        }
    );
    Ok(())
}

/// Whether a 64-bit little-endian ELF program names no dynamic loader. `None` for any other file.
fn is_static(file: &[u8]) -> Option<bool> {
    let number = |at: usize, size: usize| {
        let bytes = file.get(at..at.checked_add(size)?)?;
        Some(bytes.iter().rev().fold(0, |number, &byte| number << 8 | usize::from(byte)))
    };
    file.strip_prefix(b"\x7fELF\x02\x01")?;
    let (table, entry_size, entries) = (number(0x20, 8)?, number(0x36, 2)?, number(0x38, 2)?);
    let kinds = (0..entries).map(|index| number(table.checked_add(index * entry_size)?, 4));
    Some(!kinds.collect::<Option<Vec<_>>>()?.contains(&(libc::PT_INTERP as usize)))
}
