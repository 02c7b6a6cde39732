//! `dago host init`.

use std::net::IpAddr;
use std::path::Path;

use anyhow::Result;
use dago_common::grants::Protection;
use dago_common::text::say;
use dago_host::Home;
use dago_host::setup::init::{self, Done, Route, Setup};
use dago_host::setup::{DEFAULT_PORT, plain_name};
use serde::Deserialize;
use serde::de::value::{Error, StrDeserializer};

#[derive(clap::Args)]
pub struct Init {
    /// What agents and other hosts call this one [default: the machine's name]
    #[arg(long, value_parser = plain_name)]
    name: Option<String>,
    /// The port of the host's own sshd [default: 2222]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1024..))]
    port: Option<u16>,
    /// The address on which it listens [default: all]
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<IpAddr>,
    /// Write a unit for this account's own systemd, and not for the system's
    #[arg(long)]
    user: bool,
    /// Use the system's sshd: write a `Match User` block and a timer, and no sshd of the host's own
    #[arg(long, conflicts_with_all = ["user", "port", "listen"])]
    system_sshd: bool,
    /// Run agents even where this protection is missing: cgroup, subuid or linger
    #[arg(long, value_name = "PROTECTION", value_delimiter = ',', value_parser = protection)]
    waive: Vec<Protection>,
}

fn protection(text: &str) -> Result<Protection, Error> {
    Protection::deserialize(StrDeserializer::new(&text.trim().to_ascii_lowercase()))
}

pub fn init(arguments: &Init, home: &Home) -> Result<String> {
    let Init { name, port, listen, user, system_sshd, waive } = arguments;
    let route = match (system_sshd, user) {
        (true, _) => Route::SystemSshd,
        (_, true) => Route::UserUnit,
        _ => Route::SystemUnit,
    };
    let setup = Setup {
        route,
        name: name.as_deref(),
        listen: *listen,
        port: port.unwrap_or(DEFAULT_PORT),
        waive,
    };
    let Done { files, differing, steps } = init::init(home, &setup)?;
    for file in differing {
        say(format_args!("{} may be another host's; to get this one's, remove it", file.display()));
    }
    for (option, is_given, file) in [
        ("--name", name.is_some(), home.host_toml()),
        ("--waive", !waive.is_empty(), home.host_toml()),
        ("--port", port.is_some(), home.sshd_config()),
        ("--listen", listen.is_some(), home.sshd_config()),
    ] {
        if is_given && files.contains(&(file.clone(), false)) {
            say(format_args!(
                "{option} has no effect on a file that is kept; edit {}",
                file.display()
            ));
        }
    }

    let mut words = String::new();
    for (path, is_new) in &files {
        words += &format!("{} {}\n", if *is_new { "wrote" } else { "kept " }, path.display());
    }
    let option = match home.config == home.state {
        true => format!(" --home {}", shlex::try_quote(&home.config.to_string_lossy())?),
        false => String::new(),
    };
    words += &format!(
        "\nNext, as this account, let a sender in:\n\n  dago{option} host allow KEY.pub\n"
    );
    words += "\nThen open the host:\n\n";
    words.extend(steps.iter().map(|step| format!("  {step}\n")));
    if route == Route::SystemSshd {
        words += "\nFrom then on, SSH gives this account no shell.\n";
    } else if !Path::new("/run/systemd/system").exists() {
        words += &format!("\nNo systemd runs here. Without it, run `dago{option} host serve`.\n");
    }
    Ok(words + &format!("\n`dago{option} doctor` shows whether each protection is in force.\n"))
}
