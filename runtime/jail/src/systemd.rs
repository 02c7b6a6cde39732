//! The one request that a start makes of systemd. It goes to the manager's own socket, as those of
//! `systemctl` do: starting `busctl` and passing through the bus take longer than the request.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::unistd::geteuid;
use rustix::event::PollFlags;
use zbus::Message;
use zbus::zvariant::Value;

const PATIENCE: Duration = Duration::from_secs(30);
const ERROR: u8 = 3;
const MAX_MESSAGE: usize = 1 << 20;

/// A request that has been sent.
pub(super) struct Request(UnixStream);

impl Request {
    /// Asks for a new delegated scope that holds this process.
    pub fn scope(name: &str) -> Result<Self> {
        let socket = match geteuid() {
            uid if uid.is_root() => "/run/systemd/private".to_owned(),
            uid => format!("/run/user/{uid}/systemd/private"),
        };
        let mut stream =
            UnixStream::connect(&socket).with_context(|| format!("can't connect to {socket}"))?;
        stream.set_read_timeout(Some(PATIENCE))?;
        let uid = hex::encode(geteuid().to_string());
        stream.write_all(format!("\0AUTH EXTERNAL {uid}\r\nBEGIN\r\n").as_bytes())?;
        // `OK`, a space, the bus's ID of 32 digits, and a line's end.
        let mut answer = [0; 37];
        stream.read_exact(&mut answer[..3]).context("it does not answer")?;
        ensure!(answer.starts_with(b"OK "), "it does not let us in");
        stream.read_exact(&mut answer[3..])?;

        let properties = [
            ("PIDs", Value::from(vec![std::process::id()])),
            ("Delegate", true.into()),
            ("CollectMode", "inactive-or-failed".into()),
        ];
        let other_units: &[(&str, &[(&str, Value)])] = &[];
        let call = Message::method_call("/org/freedesktop/systemd1", "StartTransientUnit")?
            .destination("org.freedesktop.systemd1")?
            .interface("org.freedesktop.systemd1.Manager")?
            .build(&(name, "fail", &properties[..], other_units))?;
        stream.write_all(call.data())?;
        Ok(Self(stream))
    }

    /// Returns once systemd has done something, or after a moment. Fails if it refuses.
    pub fn wait(&mut self) -> Result<()> {
        if !dago_common::wait::ready(&self.0, PollFlags::IN, Duration::from_millis(20))? {
            return Ok(());
        }
        match read_message(&mut self.0)? {
            // Its body is a string: a length, the text, and a NUL.
            (ERROR, body) => {
                let text = String::from_utf8_lossy(body.get(4..).unwrap_or_default());
                bail!("{:.200}", text.trim_end_matches('\0'))
            }
            _ => Ok(()),
        }
    }
}

/// The kind and the body of a D-Bus message. zbus reads them only in a thread of its own, and a jail is
/// built by a process that has one.
fn read_message(mut input: impl Read) -> io::Result<(u8, Vec<u8>)> {
    let mut head = [0; 16];
    input.read_exact(&mut head)?;
    // systemd writes in the machine's byte order.
    let [_, body, _, fields] = [0, 1, 2, 3].map(|at| u32::from_ne_bytes(head.as_chunks().0[at]));
    let (fields, body) = ((fields as usize).next_multiple_of(8), body as usize);
    if fields.max(body) > MAX_MESSAGE {
        return Err(ErrorKind::InvalidData.into());
    }
    let mut rest = vec![0; fields + body];
    input.read_exact(&mut rest)?;
    Ok((head[1], rest.split_off(fields)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_is_found_behind_other_messages() {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        let call = Message::method_call("/a", "B").unwrap().build(&()).unwrap();
        let signal = Message::signal("/a", "a.b", "UnitNew").unwrap().build(&("odd",)).unwrap();
        let error = Message::error(&call.header(), "a.b.No").unwrap().build(&("no way",)).unwrap();
        [signal, error].iter().for_each(|message| theirs.write_all(message.data()).unwrap());
        let mut request = Request(ours);
        request.wait().unwrap();
        assert_eq!(request.wait().unwrap_err().to_string(), "no way");
    }
}
