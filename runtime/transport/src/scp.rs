//! The receiving side of `scp -O`.

use std::io::{self, BufRead, ErrorKind, Read, Write};

use anyhow::{Context, Result, anyhow};
use dago_common::text::printable;

use crate::Upload;

/// Whether `command` is what scp sends to upload.
pub fn is_upload(command: &str) -> bool {
    let mut words = command.split(' ');
    words.next() == Some("scp")
        && words.take_while(|word| word.starts_with('-')).any(|word| word == "-t")
}

/// Returns whether every file was taken. A file over `most` bytes is refused unread.
pub fn serve(
    mut input: impl BufRead,
    mut output: impl Write,
    most: u64,
    upload: Upload,
) -> Result<bool> {
    let mut all_taken = true;
    let mut answer = |outcome: Result<()>| {
        all_taken &= outcome.is_ok();
        match outcome {
            Ok(()) => output.write_all(b"\0"),
            Err(why) => writeln!(output, "\x01dago: {}", printable(&format!("{why:#}"))),
        }
        .and_then(|()| output.flush())
    };
    answer(Ok(()))?;
    loop {
        let mut line = Vec::new();
        input.by_ref().take(4096).read_until(b'\n', &mut line)?;
        let line = String::from_utf8_lossy(&line);
        match line.chars().next() {
            None => return Ok(all_taken),
            Some('T') => answer(Ok(()))?,
            // The client could not read one of its files, and has told its user.
            Some('\x01') => {}
            Some('C') => {
                let mut fields = line.trim_end_matches('\n').splitn(3, ' ').skip(1);
                let size =
                    fields.next().and_then(|size| size.parse().ok()).context("scp sent no size")?;
                let name = fields.next().unwrap_or_default();
                if size > most {
                    answer(upload(name, &mut TooLarge))?;
                    continue;
                }
                answer(Ok(()))?;
                let mut body = Body { input: input.by_ref().take(size), confirmed: false };
                let outcome = upload(name, &mut body);
                // The client reads our answer only when it has sent everything.
                let _ = io::copy(&mut body, &mut io::sink());
                answer(outcome)?;
            }
            Some(_) => answer(Err(anyhow!(
                "only archives travel; pack a folder with tar, or use `dago send`"
            )))?,
        }
    }
}

/// A file's bytes, then the client's word that it read them all.
struct Body<R> {
    input: io::Take<R>,
    confirmed: bool,
}

impl<R: Read> Read for Body<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        if count == 0 && !buffer.is_empty() && !std::mem::replace(&mut self.confirmed, true) {
            let mut word = [1];
            self.input.get_mut().read_exact(&mut word)?;
            if word != [0] {
                return Err(ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(count)
    }
}

/// Fails an upload in the usual way, so that its refusal is kept like any other.
struct TooLarge;

impl Read for TooLarge {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::Error::other("it is far larger than the storage limit allows"))
    }
}
