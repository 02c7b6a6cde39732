//! `dago host drain` and `undrain`.

use std::time::Duration;

use anyhow::{Result, ensure};
use dago::cli::print;
use dago_common::text::say;
use dago_host::journey::drain::Drain;
use dago_host::upkeep::{require_host, unfinished};
use dago_host::{Home, Host};

const MAX_REASON: usize = 200;

#[derive(clap::Args)]
pub struct Arguments {
    /// What senders are told
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,

    /// Return only when the agents that are running or queued have ended
    #[arg(long)]
    wait: bool,
}

pub fn drain(Arguments { reason, wait }: Arguments, home: Home) -> Result<u8> {
    let reason = reason.map(|text| text.trim().to_owned()).filter(|text| !text.is_empty());
    ensure!(
        reason.iter().all(|text| text.chars().count() <= MAX_REASON),
        "--reason may have {MAX_REASON} characters at most"
    );
    require_host(&home)?;
    let host = Host::open(home)?;
    Drain::begin(&host, reason)?;
    let (name, (mut left, mut is_busy)) = (host.name(), unfinished(&host)?);
    print(format!("{name} takes no agents until `dago host undrain`; {left} running or queued\n"))?;
    while wait && is_busy {
        std::thread::sleep(Duration::from_millis(250));
        let earlier = left;
        (left, is_busy) = unfinished(&host)?;
        if left != earlier {
            say(format_args!("{left} running or queued"));
        }
    }
    if wait && left > 0 {
        say(format_args!(
            "none is running now; the {left} that are left run when the host resumes"
        ));
    }
    Ok(0)
}

pub fn undrain(home: Home) -> Result<u8> {
    require_host(&home)?;
    let words = if Drain::end(&home)? { "takes agents again" } else { "was not drained" };
    Ok(print(format!("this host {words}\n")).map(|()| 0)?)
}
