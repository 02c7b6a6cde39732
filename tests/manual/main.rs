//! The manual's examples, run as they are printed, and its links.

mod examples;
mod hosts;
mod links;
mod page;
mod senders;
mod upkeep;

use dago_tests::{Lab, Ran};

/// Writes the `host.toml` of the lab's local runs.
fn configure(lab: &Lab, settings: &str) {
    lab.write("sender/host.toml", format!("waive = ['cgroup']\naudit.syslog = ''\n{settings}"));
}

/// The journey that `dago send` has named.
fn journey(ran: &Ran) -> String {
    let said = [&ran.stdout, &ran.stderr].into_iter().find_map(|text| text.split_once("journey "));
    said.expect("no journey is named").1.split_whitespace().next().unwrap().to_owned()
}
