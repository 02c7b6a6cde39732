//! `dago sandbox exec`: joins our streams, signals and terminal to a command's.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use dago::cli::flags::variable;
use dago::cli::options::Results;
use dago::cli::stdout::is_reached_by;
use dago_agent::{Reason, Report};
use dago_client::Sender;
use dago_client::sandbox::{Connection, Control, Ended, Piece};
use dago_common::text::say;
use dago_common::units::Span;
use dago_common::wait;
use dago_host::visit::Output;
use dago_sys::signals;
use dago_wire::sandbox::{Ask, MAX_DATA, Size, Start, Stream};
use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH};
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};

use super::Machine;

/// The terminal's modes before we made it raw.
static USUAL_MODES: Mutex<Option<Termios>> = Mutex::new(None);
/// Rises at the start and at the end of each write of output, so it is odd during one.
static WRITES: AtomicU64 = AtomicU64::new(0);
static WAS_ASKED_TO_END: AtomicBool = AtomicBool::new(false);

#[derive(clap::Args)]
#[command(
    args_override_self = true,
    after_help = "\
Exit status: the command's own; 128+N for signal N (137 when out of memory); 124 for a time limit;
125 when DAGO refuses or fails, or the sandbox has ended."
)]
pub struct Arguments {
    name: String,
    /// Kill it and its descendants after this long
    #[arg(long, value_name = "TIME")]
    timeout: Option<Span>,
    /// Where it starts [default: the home]
    #[arg(long, short = 'w', visible_alias = "workdir", value_name = "DIR")]
    cwd: Option<String>,
    /// Set a variable; NAME alone passes on yours
    #[arg(long, short, value_name = "NAME=VALUE", value_parser = variable)]
    env: Vec<(String, String)>,
    /// Give it your standard input, which is otherwise empty
    #[arg(long, short)]
    interactive: bool,
    /// Give it a terminal
    #[arg(long, short)]
    tty: bool,
    /// Write how it ended and what it used to this file, as JSON; - is standard output
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Leave out DAGO's own words
    #[arg(long, short)]
    quiet: bool,
    #[command(flatten)]
    machine: Machine,
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
}

pub fn main(arguments: Arguments, sender: Sender) -> Result<u8> {
    let Arguments { name, timeout, cwd, env, interactive, tty, report, quiet, machine, command } =
        arguments;
    ensure!(timeout.is_none_or(|timeout| !timeout.0.is_zero()), "--timeout must be more than 0");
    let results = Results { report, ..Results::default() };
    results.prepare()?;
    let term = tty.then(|| ("TERM".to_owned(), std::env::var("TERM").unwrap_or("xterm".into())));
    let one_output = Output::Direct { quiet }.is_one_file();
    // Our own words, or the report, may have to follow the command's.
    let needs_stdout = one_output || tty || results.report.as_deref().is_some_and(is_reached_by);
    let start = Start {
        command,
        env: term.into_iter().chain(env).collect(),
        cwd,
        timeout_ms: timeout.map(|timeout| timeout.0.as_millis().try_into().unwrap_or(u64::MAX)),
        input: interactive,
        terminal: tty.then(size),
        one_output,
        end_of_output: !needs_stdout,
        ..Start::default()
    };
    let (mut never_started, mut remote) = (true, None);
    let ran = machine.sandboxes(sender).and_then(|sandboxes| {
        remote = sandboxes.place_of(&name)?;
        sandboxes.with(&name, |connection| {
            never_started = false;
            run(connection, start, quiet)
        })
    });
    let report = ran.unwrap_or_else(|error| {
        let host = remote.map_or_else(dago_host::machine_name, |at| at.host.to_string());
        // Slurm ends a sandbox from outside, with no report for its commands.
        let ended =
            error.downcast_ref::<Ended>().filter(|one| one.end.reason.starts_with("slurm_"));
        let reason =
            ended.and_then(|one| serde_json::from_value(one.end.reason.clone().into()).ok());
        let reason = reason.unwrap_or(Reason::Refused);
        Report { reason, never_started, ..Report::refusal(None, &host, error) }
    });
    // A pipeline that has read enough is no news.
    let is_usual = report.signal == Some(libc::SIGPIPE);
    report.message_to_show(quiet || is_usual).into_iter().for_each(say);
    results.write_report(&report).map(|()| report.exit_status)
}

fn run(connection: &mut Connection, start: Start, quiet: bool) -> Result<Report> {
    let (has_input, has_terminal) = (start.input, start.terminal.is_some());
    let signals = signals::queue(&[SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGWINCH])?;
    let _raw =
        (has_input && has_terminal && io::stdin().is_terminal()).then(Raw::enter).transpose()?;
    let mut running = connection.start(start)?;
    let (control, for_signals) = (running.control(), running.control());
    std::thread::spawn(move || {
        io::BufReader::new(signals)
            .bytes()
            .map_while(Result::ok)
            .for_each(|signal| forward(signal.into(), &for_signals, has_terminal))
    });
    if has_input {
        let control = running.control();
        std::thread::spawn(move || feed(control));
    }
    let mut notes = Vec::new();
    let report = loop {
        match running.piece()? {
            Piece::Output(Stream::Stdout, []) => {
                rustix::stdio::dup2_stdout(File::options().write(true).open("/dev/null")?)?;
            }
            Piece::Output(stream, bytes) => {
                match write(if stream == Stream::Stdout { stdout() } else { stderr() }, bytes) {
                    // The command then gets SIGPIPE, as it would have here.
                    Err(Errno::PIPE) => control.close(stream),
                    written => written.context("can't write the command's output")?,
                }
            }
            Piece::Note(text) if !quiet && notes.len() < 200 => notes.push(text),
            Piece::Finished(report) => break *report,
            Piece::Note(_) | Piece::Other => {}
        }
    };
    Raw::leave();
    notes.into_iter().for_each(say);
    Ok(report)
}

/// Whoever gave us the stream may have made it non-blocking.
fn write(stream: BorrowedFd, mut bytes: &[u8]) -> Result<(), Errno> {
    WRITES.fetch_add(1, Relaxed);
    let mut written = Ok(());
    while !bytes.is_empty() && written.is_ok() {
        match rustix::io::write(stream, bytes) {
            Ok(count) => bytes = &bytes[count..],
            Err(Errno::AGAIN | Errno::INTR) => {
                drop(wait::ready(stream, PollFlags::OUT, Duration::from_secs(60)))
            }
            Err(error) => written = Err(error),
        }
    }
    WRITES.fetch_add(1, Relaxed);
    written
}

fn feed(mut control: Control) {
    let mut buffer = vec![0; MAX_DATA];
    loop {
        match rustix::io::read(stdin(), &mut buffer[..]) {
            Ok(count @ 1..) if control.write_all(&buffer[..count]).is_ok() => {}
            Err(Errno::AGAIN | Errno::INTR) => {
                drop(wait::ready(stdin(), PollFlags::IN, Duration::from_secs(60)))
            }
            // A terminal that has hung up.
            Ok(_) | Err(Errno::IO) => return control.close(Stream::Stdin),
            Err(error) => {
                // The command must not take half its input for the whole.
                say(format_args!("can't read standard input: {error}"));
                return control.send(&Ask::Kill);
            }
        }
    }
}

fn forward(signal: i32, control: &Control, has_terminal: bool) {
    if signal == SIGWINCH {
        has_terminal.then(|| control.send(&Ask::Resize(size())));
        return;
    }
    // The other end may be silent. With us gone, the command is killed as soon as that is noticed.
    if [SIGTERM, SIGHUP].contains(&signal) && WAS_ASKED_TO_END.swap(true, Relaxed) {
        Raw::leave();
        std::process::exit(128 + signal);
    }
    control.send(&Ask::Signal { number: signal });
    // If nobody reads our output, we would never get as far as the command's end.
    let before = WRITES.load(Relaxed);
    if before % 2 == 1 && ![SIGUSR1, SIGUSR2].contains(&signal) {
        std::thread::sleep(Duration::from_secs(1));
        if WRITES.load(Relaxed) == before {
            Raw::leave();
            std::process::exit(128 + signal);
        }
    }
}

/// That of the first of our streams that is a terminal and knows its own.
fn size() -> Size {
    let sizes =
        [stdout(), stdin(), stderr()].into_iter().filter_map(|stream| tcgetwinsize(stream).ok());
    let mut sizes = sizes.map(|size| Size { rows: size.ws_row, columns: size.ws_col });
    sizes.find(|size| size.rows > 0 && size.columns > 0).unwrap_or(Size { rows: 24, columns: 80 })
}

/// While it lasts, each key goes to the command's terminal as it is typed.
struct Raw;

impl Raw {
    fn enter() -> Result<Self> {
        let mut modes = tcgetattr(stdin())?;
        *USUAL_MODES.lock().expect("no thread panics") = Some(modes.clone());
        modes.make_raw();
        tcsetattr(stdin(), OptionalActions::Now, &modes).context("can't take over the terminal")?;
        Ok(Self)
    }

    fn leave() {
        if let Some(modes) = USUAL_MODES.lock().expect("no thread panics").take() {
            let _ = tcsetattr(stdin(), OptionalActions::Now, &modes);
        }
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        Self::leave();
    }
}
