//! `dago host drain` and `undrain`.

use std::time::Duration;

use anyhow::{Result, ensure};

use crate::cli::print;
use crate::journey::admission::Drain;
use crate::journey::{Site, dispatch};
use crate::policy::{Home, Host};
use crate::spool::Stage;
use crate::text::say;

const MAX_REASON: usize = 200;

#[derive(clap::Args)]
pub struct Arguments {
    /// What senders are told
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,

    /// Return only when no agent is running or queued
    #[arg(long)]
    wait: bool,
}

pub fn drain(Arguments { reason, wait }: Arguments, home: Home) -> Result<u8> {
    let reason = reason.map(|text| text.trim().to_owned()).filter(|text| !text.is_empty());
    ensure!(
        reason.iter().all(|text| text.chars().count() <= MAX_REASON),
        "--reason may have {MAX_REASON} characters at most"
    );
    let site = Site::open(Host::load(super::of_a_host(home)?)?)?;
    Drain::begin(&site, reason)?;
    let mut left = unfinished(&site)?;
    let name = site.name();
    print(format!("{name} takes no agents until `dago host undrain`; {left} running or queued\n"))?;
    while wait && left > 0 {
        std::thread::sleep(Duration::from_millis(250));
        let earlier = std::mem::replace(&mut left, unfinished(&site)?);
        if left != earlier {
            say(format_args!("{left} running or queued"));
        }
    }
    Ok(0)
}

/// Agents that only wait for their next host don't count: they need no jail, and may wait for days.
fn unfinished(site: &Site) -> Result<usize> {
    // Or a visit whose process has died would be waited for in vain.
    dispatch::resume(site)?;
    let tickets = site.spool.tickets(&site.spool.lock()?)?;
    Ok(tickets.iter().filter(|label| label.stage != Stage::Sending).count())
}

pub fn undrain(home: Home) -> Result<u8> {
    let home = super::of_a_host(home)?;
    let words = if Drain::end(&home)? { "takes agents again" } else { "was not drained" };
    Ok(print(format!("this host {words}\n")).map(|()| 0)?)
}

/// For those who look at a host that is drained.
pub fn notice(home: &Home) -> Option<String> {
    let drain = Drain::of(home).transpose()?;
    Some(drain.map_or_else(|why| format!("{why:#}"), |drain| format!("this host is {drain}")))
}
