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
/// The patience that a partner earns with each byte, which makes 1,000 a second enough.
const EARNED: Duration = Duration::from_millis(1);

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

impl<'a> Timed<'a> {
    pub fn paced(self) -> Paced<'a> {
        Paced { most: self.patience, timed: self }
    }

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

/// A [`Timed`] file that also gives up on a partner who trickles. All its waits draw on one
/// patience, which only the bytes that move fill up again.
pub struct Paced<'a> {
    timed: Timed<'a>,
    most: Duration,
}

impl Paced<'_> {
    /// For a partner that has shown good cause for its slowness.
    pub fn renew(&mut self) {
        self.timed.patience = self.most;
    }

    fn transfer(
        &mut self,
        step: impl FnOnce(&mut Timed) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let (start, patience) = (Instant::now(), self.timed.patience);
        let count = step(&mut self.timed).map_err(|error| {
            if start.elapsed() < patience || error.kind() != ErrorKind::TimedOut {
                return error;
            }
            let seconds = self.most.as_secs();
            io::Error::new(error.kind(), format!("next to nothing moved for {seconds} seconds"))
        })?;
        let left = (patience + EARNED * count as u32).saturating_sub(start.elapsed());
        self.timed.patience = left.min(self.most);
        Ok(count)
    }
}

impl Read for Paced<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.transfer(|timed| timed.read(buffer))
    }
}

impl Write for Paced<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.transfer(|timed| timed.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::OwnedFd;

    use super::*;

    /// Reads 40 pieces of `size`, each of which is written only after the reader has waited for it.
    fn read_slow_pieces(size: usize) -> io::Result<()> {
        let (output, mut input) = io::pipe()?;
        let watch = &mut || {
            std::thread::sleep(Duration::from_millis(50));
            input.write_all(&vec![0; size])
        };
        let file = &File::from(OwnedFd::from(output));
        let mut paced = Timed { file, patience: Duration::from_secs(1), watch }.paced();
        paced.read_exact(&mut vec![0; 40 * size])
    }

    #[test]
    fn a_trickle_runs_out_of_patience_and_a_slow_stream_does_not() {
        assert_eq!(read_slow_pieces(1).unwrap_err().kind(), ErrorKind::TimedOut);
        read_slow_pieces(4000).unwrap();
    }
}
