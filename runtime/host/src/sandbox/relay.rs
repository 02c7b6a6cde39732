//! Serves the sandbox protocol on standard input and output: for sshd, and for programs that start
//! `dago-run` themselves. After the opening it only passes bytes on.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Result, bail};
use dago_common::wait::Timed;
use dago_wire::sandbox::{self as protocol, Decoder, Frame, MAX_DATA, Opening, SANDBOX, VERSION};

use super::{Answer, Owner, open, other_version, refusal};
use crate::Home;

/// The argument of `dago-run` with which the account reaches its own sandboxes.
pub const FLAG: &str = "--sandbox-protocol";
/// How long an opening may stall.
const PATIENCE: Duration = Duration::from_secs(60);

/// `None` if the stream ends before it.
pub(crate) fn read_opening(input: impl Read) -> Result<Option<Opening>> {
    #[derive(serde::Deserialize)]
    struct Version {
        version: u32,
    }
    let Some(mut decoder) = protocol::read_one(input)?.map(Decoder::from) else { return Ok(None) };
    let Some((SANDBOX, Frame::Message(body))) = decoder.frame()? else {
        bail!("the first frame must be a message on channel 0");
    };
    match protocol::parse::<Version>(body)?.version {
        VERSION => protocol::parse(body).map(Some),
        other => Err(other_version(other)),
    }
}

/// If `caller` is an error, that is what the client is told.
pub fn serve(caller: Result<(Home, Owner)>) -> Result<()> {
    let input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let opening =
        read_opening(Timed { file: &input, patience: PATIENCE, watch: &mut || Ok(()) }.paced());
    let caller = caller.map_err(|why| super::Refusal(protocol::Cause::Denied, format!("{why:#}")));
    let answer = match (opening, caller) {
        (Ok(None), _) => return Ok(()),
        (Err(error), _) => Answer::Told(refusal(&error)),
        (_, Err(denied)) => Answer::Told(refusal(&denied.into())),
        (Ok(Some(opening)), Ok((home, owner))) => open(&home, owner, &opening),
    };
    let socket = match answer {
        Answer::Told(message) => {
            return Ok(output.write_all(&protocol::encode(SANDBOX, &message)?)?);
        }
        Answer::Connected(socket) => socket,
    };
    let inward = socket.try_clone()?;
    std::thread::spawn(move || {
        pass(input, &inward);
        let _ = inward.shutdown(Shutdown::Write);
    });
    pass(&socket, output);
    Ok(())
}

/// Until either end closes.
fn pass(mut from: impl Read, mut to: impl Write) {
    let mut buffer = vec![0; MAX_DATA];
    while let Ok(count @ 1..) = from.read(&mut buffer)
        && to.write_all(&buffer[..count]).is_ok()
    {}
}
