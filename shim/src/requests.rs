//! The agent's socket. docs/languages.md has the protocol.

use std::collections::VecDeque;
use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::os::unix::net::{UnixListener, UnixStream};

use anyhow::{Context, Result, bail, ensure};
use dago_wire::control::Request;
use dago_wire::data::{self, Data, Value};
use dago_wire::{DATA, RESULT};
use rustix::event::{PollFd, PollFlags};

/// Further callers wait in the socket's backlog.
const MAX_CALLERS: usize = 64;
/// The longest host, time or address.
const MAX_FIELD: usize = 320;
const MAX_EXCESS_A_TURN: u64 = 1 << 20;

enum Stage {
    Asking(Vec<u8>),
    Hearing { answer: Vec<u8>, sent: usize },
}

struct Caller {
    stream: UnixStream,
    stage: Stage,
}

enum Outcome {
    Answer(Vec<u8>),
    Leave(Request),
    /// The supervisor is to answer it.
    Call,
}

pub struct Server {
    listener: UnixListener,
    callers: Vec<Caller>,
    /// Requests that the supervisor has not been asked yet, each with what goes into the mailbox.
    queue: VecDeque<(UnixStream, Request, Vec<u8>)>,
    mailbox: File,
    watched: Vec<String>,
    /// The request of ours that the supervisor is being asked about.
    deferred: Option<Vec<u8>>,
    /// The caller whose request the supervisor has.
    waiting: Option<UnixStream>,
}

impl Server {
    pub fn bind(mailbox: File, watched: Vec<String>) -> Result<Self> {
        let listener = UnixListener::bind(dago_wire::SOCKET)?;
        listener.set_nonblocking(true)?;
        Ok(Self {
            listener,
            callers: Vec::new(),
            queue: VecDeque::new(),
            mailbox,
            watched,
            deferred: None,
            waiting: None,
        })
    }

    fn has_room(&self) -> bool {
        self.callers.len() + self.queue.len() < MAX_CALLERS
    }

    pub fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        let listener = self.has_room().then(|| (self.listener.as_fd(), PollFlags::IN));
        let callers = self.callers.iter().map(|caller| match caller.stage {
            Stage::Asking(_) => (caller.stream.as_fd(), PollFlags::IN),
            Stage::Hearing { .. } => (caller.stream.as_fd(), PollFlags::OUT),
        });
        callers.chain(listener).map(|(socket, flags)| PollFd::from_borrowed_fd(socket, flags))
    }

    /// Does all that can be done without blocking. Returns a request for the supervisor, one at a time.
    pub fn serve(&mut self) -> Result<Option<Request>> {
        while self.has_room()
            && let Ok((stream, _)) = self.listener.accept()
            && stream.set_nonblocking(true).is_ok()
        {
            self.callers.push(Caller { stream, stage: Stage::Asking(Vec::new()) });
        }
        for caller in std::mem::take(&mut self.callers) {
            self.advance(caller);
        }
        let next = self.waiting.is_none().then(|| self.queue.pop_front()).flatten();
        let Some((stream, request, call)) = next else { return Ok(None) };
        self.mailbox.set_len(0)?;
        self.mailbox.write_all_at(&call, 0)?;
        self.waiting = Some(stream);
        self.deferred = self.is_watched(&call).then_some(call);
        Ok(Some(request))
    }

    /// Gives the caller that waits what the mailbox holds.
    pub fn pass_answer(&mut self) -> Result<()> {
        let mut answer = vec![0; self.mailbox.metadata()?.len() as usize];
        self.mailbox.read_exact_at(&mut answer, 0)?;
        self.mailbox.set_len(0)?;
        let Some(stream) = self.waiting.take() else { return Ok(()) };
        match self.deferred.take().filter(|_| answer == b"+") {
            Some(request) => self.carry_out(stream, &request),
            None => self.advance(Caller { stream, stage: Stage::Hearing { answer, sent: 0 } }),
        }
        Ok(())
    }

    fn is_watched(&self, request: &[u8]) -> bool {
        let verb = request.split(|&byte| byte == 0).next().unwrap_or_default();
        let verb = if verb == b"setarray" { b"setdata" } else { verb };
        self.watched.iter().any(|name| name.as_bytes() == verb)
    }

    /// Whether the supervisor has a request, for which it may have frozen the agent.
    pub fn is_waiting(&self) -> bool {
        self.waiting.is_some()
    }

    /// Tells the caller that waits why it stays.
    pub fn deny(&mut self, reason: &str) {
        if let Some(stream) = self.waiting.take() {
            self.answer(stream, b'-', reason.as_bytes());
        }
    }

    fn answer(&mut self, stream: UnixStream, sign: u8, body: &[u8]) {
        let answer = [&[sign], body].concat();
        self.advance(Caller { stream, stage: Stage::Hearing { answer, sent: 0 } });
    }

    fn advance(&mut self, mut caller: Caller) {
        let progress = match &mut caller.stage {
            Stage::Asking(request) => {
                let room = data::MAX_BYTES + 1 - request.len();
                // The excess is read too: a caller hears the refusal only once it has sent all.
                let read = (&caller.stream).take(room as u64).read_to_end(request);
                let mut excess = (&caller.stream).take(MAX_EXCESS_A_TURN);
                match read.and_then(|_| io::copy(&mut excess, &mut io::sink())) {
                    Ok(MAX_EXCESS_A_TURN) => Ok(true),
                    Ok(_) if self.is_watched(request) => {
                        return self.queue.push_back((
                            caller.stream,
                            Request::Call,
                            std::mem::take(request),
                        ));
                    }
                    Ok(_) => return self.carry_out(caller.stream, request),
                    Err(error) => Err(error),
                }
            }
            Stage::Hearing { answer, sent } => caller.stream.write(&answer[*sent..]).map(|count| {
                *sent += count;
                *sent < answer.len()
            }),
        };
        if progress.unwrap_or_else(|error| error.kind() == ErrorKind::WouldBlock) {
            self.callers.push(caller);
        }
    }

    fn carry_out(&mut self, stream: UnixStream, request: &[u8]) {
        match interpret(request) {
            Ok(Outcome::Answer(value)) => self.answer(stream, b'+', &value),
            Ok(Outcome::Leave(request)) => self.queue.push_back((stream, request, Vec::new())),
            Ok(Outcome::Call) => self.queue.push_back((stream, Request::Call, request.to_vec())),
            Err(error) => self.answer(stream, b'-', format!("{error:#}").as_bytes()),
        }
    }
}

fn interpret(request: &[u8]) -> Result<Outcome> {
    ensure!(request.len() <= data::MAX_BYTES, "a request may be 16MiB at most");
    if let Some(bytes) = request.strip_prefix(b"result\0") {
        let mut options = OpenOptions::new();
        options.append(true).create(true).custom_flags(libc::O_NONBLOCK);
        let appended = options.open(RESULT).and_then(|mut file| file.write_all(bytes));
        return appended.map(|()| Outcome::Answer(Vec::new())).context("can't add to agent.result");
    }
    let fields: Vec<&[u8]> = request.splitn(data::MAX_STRINGS + 3, |&byte| byte == 0).collect();
    Ok(match fields[..] {
        [b"setdata", name, text] => set(name, Value::Text(text.to_vec()))?,
        [b"setarray", name, ref items @ ..] => {
            set(name, Value::Array(items.iter().map(|item| item.to_vec()).collect()))?
        }
        [b"getdata", name] => get(name)?,
        [b"go", host] => Outcome::Leave(Request::Go { host: short(host)?, wait: None }),
        [b"go", host, time] => {
            Outcome::Leave(Request::Go { host: short(host)?, wait: Some(short(time)?) })
        }
        [b"mail_result"] => Outcome::Leave(Request::Mail { address: None }),
        [b"mail_result", to] => Outcome::Leave(Request::Mail { address: Some(short(to)?) }),
        [b"setdata" | b"setarray" | b"getdata" | b"result", ..] => {
            bail!("unknown request, or the wrong number of fields")
        }
        _ => Outcome::Call,
    })
}

fn short(field: &[u8]) -> Result<String> {
    ensure!(field.len() <= MAX_FIELD, "an argument is over {MAX_FIELD} bytes long");
    Ok(String::from_utf8_lossy(field).into_owned())
}

/// The state as it is now. The agent may also write the file itself.
pub fn load_data() -> Result<Data> {
    let mut text = Vec::new();
    match OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(DATA) {
        Ok(file) => drop(file.take(data::MAX_BYTES as u64 + 1).read_to_end(&mut text)?),
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        Err(error) => return Err(error).context("can't read agent.data"),
    }
    Data::parse(&text)
}

fn get(name: &[u8]) -> Result<Outcome> {
    let data = load_data()?;
    let (kind, items) = match data.get(&String::from_utf8_lossy(name)) {
        None => ("unset", &[][..]),
        Some(value @ Value::Text(_)) => ("text", value.items()),
        Some(value @ Value::Array(_)) => ("array", value.items()),
    };
    Ok(Outcome::Answer([&[kind.into()], items].concat().join(&0)))
}

fn set(name: &[u8], value: Value) -> Result<Outcome> {
    const NEW: &str = ".agent.data.new";
    let mut data = load_data()?;
    data.set(&String::from_utf8_lossy(name), value)?;
    // A full home must leave the old state whole.
    let written = fs::write(NEW, data.render()?).and_then(|()| fs::rename(NEW, DATA));
    written.inspect_err(|_| drop(fs::remove_file(NEW))).context("can't write agent.data")?;
    Ok(Outcome::Answer(Vec::new()))
}
