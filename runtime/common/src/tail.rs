//! The last words of another process, however much it says.

use std::collections::VecDeque;
use std::io::{self, PipeReader, PipeWriter, Read};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};

const KEPT: usize = 64 << 10;

/// Reads a pipe as fast as it fills, so that no writer waits, and keeps only the end.
pub struct Tail {
    /// Closing the pipe tells the thread to stop.
    reading: Option<(PipeWriter, JoinHandle<io::Result<Vec<u8>>>)>,
    text: String,
}

impl Tail {
    pub fn new() -> io::Result<(Self, PipeWriter)> {
        let ((output, input), (stopped, stop)) = (io::pipe()?, io::pipe()?);
        let thread = std::thread::Builder::new().spawn(move || keep_end(&output, &stopped))?;
        Ok((Self { reading: Some((stop, thread)), text: String::new() }, input))
    }

    /// The end of what has been written so far. Nothing more is read afterwards.
    pub fn finish(&mut self) -> &str {
        if let Some((stop, thread)) = self.reading.take() {
            drop(stop);
            let kept = thread.join().ok().and_then(Result::ok).unwrap_or_default();
            self.text = String::from_utf8_lossy(&kept).into_owned();
        }
        &self.text
    }
}

impl Drop for Tail {
    fn drop(&mut self) {
        self.finish();
    }
}

fn keep_end(output: &PipeReader, stopped: &PipeReader) -> io::Result<Vec<u8>> {
    let mut kept = VecDeque::new();
    loop {
        let mut pipes = [output, stopped].map(|pipe| PollFd::new(pipe, PollFlags::IN));
        crate::wait::poll(&mut pipes, Duration::from_secs(3600))?;
        let waiting = rustix::io::ioctl_fionread(output)?;
        io::copy(&mut output.take(waiting), &mut kept)?;
        kept.drain(..kept.len().saturating_sub(KEPT));
        if waiting == 0 && !pipes[0].revents().is_empty() || !pipes[1].revents().is_empty() {
            return Ok(kept.into());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn the_end_is_kept_while_the_writer_still_holds_the_pipe() {
        let (mut tail, mut input) = Tail::new().unwrap();
        input.write_all(&vec![b'x'; 50 * KEPT]).unwrap();
        input.write_all(b"the cause").unwrap();
        assert!(tail.finish().ends_with("xthe cause"));
        assert_eq!(tail.finish().len(), KEPT);
    }
}
