//! A client's end of the sandbox protocol, with one command at a time.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail};
use dago_agent::Report;
use dago_common::wait;
use dago_host::sandbox::Refusal;
use dago_transport::Link;
use dago_wire::sandbox::{
    self as protocol, Ask, Decoder, End, FIRST_WINDOW, Frame, MAX_DATA, SANDBOX, Start, Stream,
    Tell,
};
use rustix::event::PollFlags;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use serde_json::json;

/// How much output may be on its way to us.
const WINDOW: u32 = 4 << 20;

/// The sandbox is gone.
#[derive(Debug)]
pub struct Ended {
    pub name: String,
    pub end: End,
}

impl std::error::Error for Ended {}

impl std::fmt::Display for Ended {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { name, end: End { time, message, .. } } = self;
        write!(out, "the sandbox {name} ended at {time}: {message}")
    }
}

/// The stream has ended with no word of why.
#[derive(Debug)]
pub(super) struct Lost(pub String);

impl std::error::Error for Lost {}

impl std::fmt::Display for Lost {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.0.fmt(out)
    }
}

/// The error that a message stands for, if any.
pub(super) fn checked(name: &str, message: Tell) -> Result<Tell> {
    match message {
        Tell::Refused { cause, message } => bail!(Refusal(cause, message)),
        Tell::Ended(end) => bail!(Ended { name: name.into(), end }),
        other => Ok(other),
    }
}

pub struct Connection {
    pub(super) name: String,
    input: File,
    output: Arc<Mutex<File>>,
    decoder: Decoder,
    pub(super) link: Option<Link>,
    last_channel: u32,
    /// As in [`Tell::Ready`].
    pub(super) missing: BTreeMap<String, String>,
}

impl Connection {
    pub(super) fn new(name: &str, (input, output): (File, File), link: Option<Link>) -> Self {
        let (output, decoder) = (Arc::new(Mutex::new(output)), Decoder::default());
        Self {
            name: name.into(),
            input,
            output,
            decoder,
            link,
            last_channel: SANDBOX,
            missing: BTreeMap::new(),
        }
    }

    /// Gives both streams to the program at the other end of `socket`, as a zero byte and a line of JSON
    /// with two descriptors. A link to another machine is then held until that program closes `socket`.
    pub fn hand_over(&self, socket: BorrowedFd, host: Option<String>) -> Result<()> {
        let facts = json!({"name": self.name, "host": host, "missing": self.missing});
        let (text, output) = (format!("\0{facts}\n"), lock(&self.output));
        let (streams, mut space) = (
            [self.input.as_fd(), output.as_fd()],
            [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))],
        );
        let mut rights = SendAncillaryBuffer::new(&mut space);
        rights.push(SendAncillaryMessage::ScmRights(&streams));
        rustix::net::sendmsg(
            socket,
            &[IoSlice::new(text.as_bytes())],
            &mut rights,
            SendFlags::NOSIGNAL,
        )
        .context("can't hand the connection over; standard input must be a Unix socket")?;
        while self.link.is_some()
            && rustix::io::read(socket, &mut [0; 64]).is_ok_and(|count| count > 0)
        {}
        Ok(())
    }

    /// If the other end has stopped reading, what it says next tells why.
    pub(super) fn send(&self, channel: u32, message: &impl serde::Serialize) -> Result<()> {
        let _ = lock(&self.output).write_all(&protocol::encode(channel, message)?);
        Ok(())
    }

    /// Waits until a whole frame is here.
    fn fill(&mut self) -> Result<()> {
        while !self.decoder.has_frame() {
            while !wait::ready(&self.input, PollFlags::IN, Duration::from_secs(1))? {
                wait::until_interrupted()?;
            }
            wait::until_interrupted()?;
            if self.decoder.read(&self.input).unwrap_or(0) == 0 {
                bail!(Lost(format!("the connection to the sandbox {} was lost", self.name)));
            }
        }
        Ok(())
    }

    /// The next message about the sandbox itself that is not a note.
    pub(super) fn receive(&mut self, on_note: &dyn Fn(&str)) -> Result<Tell> {
        loop {
            self.fill()?;
            if let Some((SANDBOX, Frame::Message(body))) = self.decoder.frame()? {
                match protocol::parse(body)? {
                    Tell::Note { text } => on_note(&text),
                    Tell::Unknown => {}
                    message => return Ok(message),
                }
            }
        }
    }

    /// Waits until the sandbox or the connection is gone, and returns why.
    pub fn await_end(&mut self) -> Error {
        loop {
            if let Err(error) =
                self.receive(&|_| ()).and_then(|message| checked(&self.name, message))
            {
                return error;
            }
        }
    }

    pub fn start(&mut self, start: Start) -> Result<Running<'_>> {
        self.last_channel = self.last_channel.checked_add(1).unwrap_or(SANDBOX + 1);
        let channel = self.last_channel;
        self.send(channel, &Ask::Start(Start { window: WINDOW, ..start }))?;
        let credit = Arc::new((Mutex::new(Some(FIRST_WINDOW)), Condvar::new()));
        let control = Control { output: self.output.clone(), channel, credit };
        Ok(Running { connection: self, control, owed: 0 })
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What comes from a command.
pub enum Piece<'a> {
    Output(Stream, &'a [u8]),
    Note(String),
    Finished(Box<Report>),
    /// Nothing that the caller needs to know.
    Other,
}

/// A command that has been started. Read its pieces until [`Piece::Finished`].
pub struct Running<'a> {
    connection: &'a mut Connection,
    control: Control,
    /// Output that has been taken and not granted again.
    owed: u32,
}

impl Running<'_> {
    pub fn control(&self) -> Control {
        self.control.clone()
    }

    pub fn piece(&mut self) -> Result<Piece<'_>> {
        if self.owed >= WINDOW / 4 {
            let mut frame = Vec::new();
            Frame::Window(std::mem::take(&mut self.owed)).encode(self.control.channel, &mut frame);
            let _ = lock(&self.control.output).write_all(&frame);
        }
        self.connection.fill()?;
        let Connection { decoder, name, .. } = &mut *self.connection;
        let (channel, frame) = decoder.frame()?.context("a frame has gone missing")?;
        Ok(match frame {
            _ if channel != self.control.channel && channel != SANDBOX => Piece::Other,
            Frame::Data(Stream::Stdin, _) => bail!("the sandbox has sent input"),
            Frame::Data(stream, bytes) => {
                self.owed += bytes.len() as u32;
                Piece::Output(stream, bytes)
            }
            Frame::Window(more) => {
                self.control.change_credit(|credit| Some(credit.saturating_add(more as usize)));
                Piece::Other
            }
            Frame::Message(body) => match checked(name, protocol::parse(body)?)? {
                Tell::Note { text } => Piece::Note(text),
                Tell::Finished { report } => Piece::Finished(
                    serde_json::from_value(report)
                        .map_err(|why| anyhow!("the report is malformed: {why}"))?,
                ),
                _ => Piece::Other,
            },
        })
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.control.change_credit(|_| None);
    }
}

/// Reaches a running command from any thread. What is written to it is the command's input, which
/// moves only while somebody reads the command's pieces.
#[derive(Clone)]
pub struct Control {
    output: Arc<Mutex<File>>,
    channel: u32,
    /// How much input may be sent. `None` once the command is over.
    credit: Arc<(Mutex<Option<usize>>, Condvar)>,
}

impl Control {
    /// A command that is over is not troubled by it.
    pub fn send(&self, ask: &Ask) {
        let frame = protocol::encode(self.channel, ask);
        let _ = frame.and_then(|frame| lock(&self.output).write_all(&frame).map_err(Error::from));
    }

    pub fn close(&self, stream: Stream) {
        self.send(&Ask::Close { stream });
    }

    fn change_credit(&self, change: impl FnOnce(usize) -> Option<usize>) {
        let (credit, changed) = &*self.credit;
        let mut credit = lock(credit);
        *credit = credit.and_then(change);
        changed.notify_all();
    }
}

impl Write for Control {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (credit, changed) = &*self.credit;
        let waited = changed.wait_while(lock(credit), |credit| *credit == Some(0));
        let mut credit = waited.unwrap_or_else(PoisonError::into_inner);
        let left = credit.ok_or(ErrorKind::BrokenPipe)?;
        let count = bytes.len().min(left).min(MAX_DATA);
        *credit = Some(left - count);
        drop(credit);
        let header = protocol::data_header(Stream::Stdin, self.channel, count);
        let mut parts = &mut [IoSlice::new(&header), IoSlice::new(&bytes[..count])][..];
        let mut output = lock(&self.output);
        while !parts.is_empty() {
            let written = output.write_vectored(parts).map_err(|_| ErrorKind::BrokenPipe)?;
            IoSlice::advance_slices(&mut parts, written);
        }
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
