//! Reading and writing that give up on a silent partner, and let the caller keep watch meanwhile.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use dago_sys::signals;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

/// How often a [`Watch`] is called during a wait.
const BEAT: Duration = Duration::from_millis(20);

/// Called while we wait. An error ends the wait.
pub type Watch<'a> = &'a mut dyn FnMut() -> io::Result<()>;

/// The watch of a process that has nothing to look after but Ctrl-C.
pub fn until_interrupted() -> io::Result<()> {
    signals::interrupt().map_or(Ok(()), |_| Err(io::Error::other("interrupted")))
}

/// `poll`, with a signal counting as a wake-up.
pub fn poll(interests: &mut [PollFd], timeout: Duration) -> io::Result<()> {
    let timeout = Timespec::try_from(timeout).map_err(io::Error::other)?;
    match rustix::event::poll(interests, Some(&timeout)) {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

/// Whether `file` is ready for `flags`, or has failed, within `timeout`.
pub fn ready(file: impl AsFd, flags: PollFlags, timeout: Duration) -> io::Result<bool> {
    let mut interest = [PollFd::new(&file, flags)];
    poll(&mut interest, timeout)?;
    Ok(!interest[0].revents().is_empty())
}

pub fn sleep(length: Duration, watch: Watch) -> io::Result<()> {
    let start = Instant::now();
    while let Some(left) = length.checked_sub(start.elapsed()) {
        watch()?;
        std::thread::sleep(left.min(BEAT));
    }
    Ok(())
}

/// A file whose every read and write waits `patience` at most. Writes need it to be non-blocking.
pub struct Timed<'a> {
    pub file: &'a File,
    pub patience: Duration,
    pub watch: Watch<'a>,
}

impl Timed<'_> {
    fn when_ready(
        &mut self,
        flags: PollFlags,
        mut transfer: impl FnMut(&File) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let start = Instant::now();
        while start.elapsed() < self.patience {
            (self.watch)()?;
            if ready(self.file, flags, BEAT)? {
                match transfer(self.file) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                    outcome => return outcome,
                }
            }
        }
        let seconds = self.patience.as_secs();
        Err(io::Error::new(ErrorKind::TimedOut, format!("nothing moved for {seconds} seconds")))
    }
}

impl Read for Timed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.when_ready(PollFlags::IN, |mut file| file.read(buffer))
    }
}

impl Write for Timed<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.when_ready(PollFlags::OUT, |mut file| file.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
