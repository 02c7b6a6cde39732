//! Who sent an agent, what it may have, and what a host offers it.

mod credits;
mod examples;
mod granted;
mod login_keys;
mod negotiation;
mod nested;
mod signing;
mod tampering;
mod tiers;

use dago_tests::{Host, Lab};

/// Hosts that list each other as peers and know the sender, whose tier `gold` has GOLD=yes.
/// `settings` and `tier` go to each of them, and `tier` into both of its tiers.
fn federation<'a, const N: usize>(
    lab: &'a Lab,
    names: [&str; N],
    settings: &str,
    tier: &str,
) -> [Host<'a>; N] {
    let hosts = names.map(|name| lab.host(name, ""));
    let peers: String = hosts.iter().map(|host| host.entry("peer = true")).collect();
    for host in &hosts {
        host.configure(&format!("{settings}\n{peers}{}", gold(lab, tier)), tier);
    }
    hosts
}

fn gold(lab: &Lab, tier: &str) -> String {
    format!(
        "{}[tier.gold]\ngo = ['*']\nenv = {{GOLD = 'yes'}}\n{tier}\n",
        lab.person("sender", "tier = 'gold'")
    )
}

/// `[service.NAME]` for a shell script, with `lines`.
fn service(lab: &Lab, name: &str, script: &str, lines: &str) -> String {
    let path = lab.write(&format!("services/{name}"), script);
    format!("[service.{name}]\ncommand = ['/bin/sh', '{}']\n{lines}\n", path.display())
}
