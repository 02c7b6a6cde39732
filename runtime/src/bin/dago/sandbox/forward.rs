//! `dago sandbox forward`.

use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;

use anyhow::{Context, Result};
use dago::cli;
use dago_client::Sender;
use dago_common::text::say;

use super::Machine;

#[derive(clap::Args)]
pub struct Arguments {
    name: String,
    /// The port here and the one inside. Without LOCAL it is the same, if that is free; 0 picks any
    #[arg(value_name = "[LOCAL:]PORT", value_parser = ports)]
    ports: (Option<u16>, u16),
    #[command(flatten)]
    machine: Machine,
}

fn ports(text: &str) -> Result<(Option<u16>, u16)> {
    let (local, inner) =
        text.split_once(':').map_or((None, text), |(local, inner)| (Some(local), inner));
    let parsed = || {
        Some((
            local.map(str::parse).transpose().ok()?,
            inner.parse().ok().filter(|&port| port > 0)?,
        ))
    };
    parsed().context("write 8000, or 9000:8000 to reach port 8000 inside at port 9000 here")
}

pub fn main(
    Arguments { name, ports: (local, port), machine }: Arguments,
    sender: Sender,
) -> Result<u8> {
    // Each connection to another machine takes nine descriptors.
    dago_jail::lift_own_limits()?;
    let sandboxes = Arc::new(machine.sandboxes(sender)?);
    let listen = |number| TcpListener::bind((Ipv4Addr::LOCALHOST, number));
    let listener = local.map_or_else(|| listen(port).or_else(|_| listen(0)), listen);
    let listener = listener.with_context(|| {
        format!("can't listen on port {}; name another, as in 0:{port}", local.unwrap_or(port))
    })?;
    sandboxes.with(&name, |watch| {
        cli::print(format!("{}\n", listener.local_addr()?))?;
        let (sandboxes, name) = (sandboxes.clone(), name.clone());
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let (sandboxes, name) = (sandboxes.clone(), name.clone());
                let carry = move || sandboxes.forward(&name, port, &socket).unwrap_or_else(say);
                std::thread::Builder::new().spawn(carry).map_or_else(say, drop);
            }
        });
        Err(watch.await_end())
    })
}
