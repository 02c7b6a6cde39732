//! A sandbox in a Slurm job, from the node's side. It is an ordinary one of the account's, which is never
//! kept: so it ends with this process, and that ends with the job.

use std::fs::File;
use std::io::BufReader;
use std::time::Duration;

use anyhow::{Result, bail};
use dago_wire::sandbox::{self as protocol, Opening, Purpose, SANDBOX, VERSION};

use super::streams::{OWN, Packet, Streams};
use crate::Home;
use crate::sandbox::{self, Answer, Owner};

/// How often we show the login node that we are alive.
const BEAT: Duration = Duration::from_secs(10);

/// The stream starts with the opening, and goes on in packets.
pub fn serve(home: Result<Home>, input: File, output: File) -> Result<()> {
    let (mut input, streams) = (BufReader::with_capacity(1 << 16, input), Streams::new(output));
    let Some(Opening { purpose: Purpose::Create(mut creation), .. }) =
        sandbox::relay::read_opening(&mut input)?
    else {
        bail!("no sandbox was asked for");
    };
    // Homes on several login nodes may each have that name.
    let name =
        format!("job-{}-{}", std::env::var("SLURM_JOB_ID").unwrap_or_default(), std::process::id());
    creation.name.clone_from(&name);
    let open = |number, purpose| {
        let answer = match &home {
            Ok(home) => sandbox::open(home, Owner::Account, &Opening { version: VERSION, purpose }),
            Err(why) => Answer::Told(sandbox::refusal(why)),
        };
        match answer {
            Answer::Connected(socket) => streams.add(number, socket, |_| true),
            Answer::Told(message) => {
                streams.send(Packet::Frame(number, protocol::encode(SANDBOX, &message)?));
                streams.send(Packet::Close(number));
            }
        }
        anyhow::Ok(())
    };
    open(OWN, Purpose::Create(creation))?;
    let beats = streams.clone();
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(BEAT);
            beats.send(Packet::Nothing);
        }
    });
    while let Ok(packet) = Packet::read(&mut input) {
        match packet {
            Packet::Open(number) => open(number, Purpose::Attach { name: name.clone() })?,
            Packet::Frame(number, frame) => streams.deliver(number, frame),
            Packet::Close(number) => streams.close(number),
            Packet::Nothing => {}
        }
    }
    // In good order, before Slurm kills what is left.
    let removal = Opening { version: VERSION, purpose: Purpose::Remove { name } };
    home.map(|home| drop(sandbox::open(&home, Owner::Account, &removal)))
}
