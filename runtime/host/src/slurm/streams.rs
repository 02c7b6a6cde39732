//! Many connections of the sandbox protocol on the one stream that a job has.
//!
//! A packet is a connection's number, a length, and one whole frame. An empty one opens or closes the
//! connection. What waits for a slow client is bounded by that protocol's windows.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use dago_wire::sandbox::{self as protocol, Decoder, Frame, MAX_MESSAGE};

/// The connection that has made the sandbox, and with which that ends.
pub(super) const OWN: u32 = 0;
/// Set in a packet's number if it opens the connection.
const OPEN: u32 = 1 << 31;
/// How long the clients get to take their last frames.
const GRACE: Duration = Duration::from_secs(2);

pub(super) enum Packet {
    Open(u32),
    Frame(u32, Vec<u8>),
    Close(u32),
    /// From a node, it shows that the job is alive. To a node, it acknowledges: Slurm holds a small write
    /// back until the last is acknowledged, which TCP by itself puts off for 40 ms.
    Nothing,
}

impl Packet {
    pub fn read(mut input: impl Read) -> io::Result<Self> {
        let mut header = [[0; 4]; 2];
        input.read_exact(header.as_flattened_mut())?;
        let [number, length] = header.map(u32::from_be_bytes);
        if length as usize > 2 * MAX_MESSAGE {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut frame = vec![0; length as usize];
        input.read_exact(&mut frame)?;
        Ok(match length {
            0 if number == OPEN | OWN => Self::Nothing,
            0 if number & OPEN != 0 => Self::Open(number & !OPEN),
            0 => Self::Close(number),
            _ => Self::Frame(number, frame),
        })
    }
}

/// The channel and the content of `frame`, if it is a message.
pub(super) fn message<T: serde::de::DeserializeOwned>(frame: &[u8]) -> Option<(u32, T)> {
    frame.starts_with(b"m").then_some(())?;
    match Decoder::from(frame.to_vec()).frame().ok()?? {
        (channel, Frame::Message(body)) => Some((channel, protocol::parse(body).ok()?)),
        _ => None,
    }
}

/// What takes frames for one connection, and the thread that writes them.
type Outlet = (mpsc::Sender<Vec<u8>>, JoinHandle<()>);

#[derive(Clone)]
pub(super) struct Streams {
    output: Arc<Mutex<Option<File>>>,
    outlets: Arc<Mutex<HashMap<u32, Outlet>>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Streams {
    /// `output` must block.
    pub fn new(output: File) -> Self {
        Self { output: Arc::new(Some(output).into()), outlets: Arc::default() }
    }

    /// If the other end has gone, whoever reads the stream finds that out.
    pub fn send(&self, packet: Packet) {
        let (number, frame) = match packet {
            Packet::Open(number) => (number | OPEN, Vec::new()),
            Packet::Frame(number, frame) => (number, frame),
            Packet::Close(number) => (number, Vec::new()),
            Packet::Nothing => (OPEN | OWN, Vec::new()),
        };
        let bytes =
            [&number.to_be_bytes()[..], &(frame.len() as u32).to_be_bytes(), &frame].concat();
        let _ = lock(&self.output).as_mut().map(|output| output.write_all(&bytes));
    }

    /// The other end then reads the stream's end.
    pub fn hang_up(&self) {
        lock(&self.output).take();
    }

    pub fn has_hung_up(&self) -> bool {
        lock(&self.output).is_none()
    }

    /// Carries `socket` as the connection `number`. `filter` sees each of its frames and says whether it is
    /// to be sent, and sees `None` at the end.
    pub fn add(
        &self,
        number: u32,
        socket: UnixStream,
        mut filter: impl FnMut(Option<&[u8]>) -> bool + Send + 'static,
    ) {
        let ((inlet, frames), socket) = (mpsc::channel::<Vec<u8>>(), Arc::new(socket));
        let (streams, outward) = (self.clone(), socket.clone());
        let writer = std::thread::spawn(move || {
            let _ = frames.iter().try_for_each(|frame| (&*outward).write_all(&frame));
            let _ = outward.shutdown(Shutdown::Both);
        });
        lock(&self.outlets).insert(number, (inlet, writer));
        std::thread::spawn(move || {
            let mut input = BufReader::new(&*socket);
            while let Ok(Some(frame)) = protocol::read_one(&mut input) {
                filter(Some(&frame)).then(|| streams.send(Packet::Frame(number, frame)));
            }
            streams.close(number);
            streams.send(Packet::Close(number));
            filter(None);
        });
    }

    /// It never waits.
    pub fn deliver(&self, number: u32, frame: Vec<u8>) {
        let _ = lock(&self.outlets).get(&number).map(|(inlet, _)| inlet.send(frame));
    }

    /// Once what has been delivered is written.
    pub fn close(&self, number: u32) {
        lock(&self.outlets).remove(&number);
    }

    /// Gives every connection a `last` frame, and closes it.
    pub fn dismiss(&self, last: &[u8]) {
        let outlets = std::mem::take(&mut *lock(&self.outlets)).into_values();
        let writers =
            Vec::from_iter(outlets.map(|(inlet, writer)| (inlet.send(last.to_vec()), writer).1));
        let start = Instant::now();
        while !writers.iter().all(JoinHandle::is_finished) && start.elapsed() < GRACE {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
