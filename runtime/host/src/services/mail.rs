//! Mail at a journey's end, through the host's sendmail.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use dago_agent::{Address, Report};
use dago_archive::stored;
use dago_common::disk::in_memory;
use dago_common::tail::Tail;
use dago_common::text::printable;
use rustix::event::PollFlags;
use rustix::process::{Pid, PidfdFlags, Signal};

/// A longer result is cut, and the mail says how to fetch all of it.
const MAX_RESULT: usize = 4 << 20;
const PATIENCE: Duration = Duration::from_secs(120);

/// Mails `agent.result` from `archive`, with the cause first if the journey failed.
pub fn send(
    sendmail: &Path,
    to: &Address,
    name: &str,
    report: &Report,
    archive: &File,
) -> Result<()> {
    let mut message = in_memory()?;
    message.write_all(compose(to, name, report, archive)?.as_bytes())?;
    message.rewind()?;
    let (mut words, stderr) = Tail::new()?;
    let mut child = Command::new(sendmail)
        .args(["-i", "--", to.as_str()])
        .stdin(message)
        .stdout(Stdio::null())
        .stderr(stderr)
        .process_group(0)
        .spawn()
        .with_context(|| {
            format!("can't run {}; install one, or set `sendmail`", sendmail.display())
        })?;
    let pid = Pid::from_child(&child);
    if !dago_common::wait::ready(
        rustix::process::pidfd_open(pid, PidfdFlags::empty())?,
        PollFlags::IN,
        PATIENCE,
    )? {
        rustix::process::kill_process_group(pid, Signal::KILL)?;
    }
    let status = child.wait()?;
    let lines: Vec<&str> = words.finish().trim().lines().collect();
    let last = lines[lines.len().saturating_sub(3)..].join("; ");
    ensure!(status.success(), "sendmail failed ({status}): {last:.1000}");
    Ok(())
}

/// Nothing that an agent wrote goes into a header, but for the address, which is checked.
fn compose(to: &Address, name: &str, report: &Report, archive: &File) -> Result<String> {
    let id = report.id.as_ref().context("the journey has no ID")?;
    let (host, outcome) = (&report.host, report.outcome());
    let mut body = String::new();
    let subject = match report.exit_status {
        0 => format!("DAGO result {id} from {host}"),
        _ => {
            let cause = printable(report.message.as_ref().unwrap_or(&outcome));
            body = format!("The agent {} failed on {host}: {cause}\n\n", printable(name));
            format!("DAGO journey {id} failed on {host}: {outcome}")
        }
    };
    let mut result = Vec::new();
    stored::result(archive)?.take(MAX_RESULT as u64 + 1).read_to_end(&mut result)?;
    body += &String::from_utf8_lossy(&result[..result.len().min(MAX_RESULT)]);
    if result.len() > MAX_RESULT {
        body += &format!("\n\n[Cut at 4MiB. `dago wait {id}` prints all of it.]\n");
    }
    let body = quoted_printable::encode_to_str(body.replace("\r\n", "\n").replace('\n', "\r\n"));
    Ok(format!(
        "To: {to}\nSubject: {subject}\nMessage-ID: <{id}@{host}>\nAuto-Submitted: auto-generated\n\
         MIME-Version: 1.0\nContent-Type: text/plain; charset=utf-8\n\
         Content-Transfer-Encoding: quoted-printable\n\n{}",
        body.replace("\r\n", "\n")
    ))
}
