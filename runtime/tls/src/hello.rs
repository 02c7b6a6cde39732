//! Finds the server that a TLS client names.

use anyhow::Result;
use dago_wire::tls::{Hello, MAX_HELLO};
use rustix::stdio::stdin;
use rustls::server::Acceptor;

pub fn main() -> Result<()> {
    super::give_up_rights()?;
    dago_sys::allow_only_memory_and_pipes()?;
    let mut packet = vec![0; MAX_HELLO];
    while let count @ 1.. = rustix::io::read(stdin(), &mut packet[..])? {
        rustix::io::write(stdin(), &serde_json::to_vec(&read(&packet[..count]))?)?;
    }
    Ok(())
}

/// `bytes` are all that the client has sent so far.
pub fn read(mut bytes: &[u8]) -> Hello {
    let mut acceptor = Acceptor::default();
    while !bytes.is_empty() {
        match acceptor.read_tls(&mut bytes).ok().map(|_| acceptor.accept()) {
            Some(Ok(None)) => {}
            Some(Ok(Some(accepted))) => {
                return Hello::Names(accepted.client_hello().server_name().map(Into::into));
            }
            None | Some(Err(_)) => return Hello::Names(None),
        }
    }
    Hello::Incomplete
}
