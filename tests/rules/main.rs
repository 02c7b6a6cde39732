//! Mechanisms, review before release, and the audit.

mod audit;
mod checking;
mod evidence;
mod operators;
mod records;
mod review;

use dago_tests::{Lab, Ran};
use serde_json::Value;

/// The secret in [`records`].
const SECRET: &str = "ada-has-measles";

/// A folder of private data, and the line of a tier that lets agents attach it.
fn records(lab: &Lab) -> String {
    lab.write("records/all", SECRET);
    format!("attach = {{ records = '{}:/records' }}", lab.at("records"))
}

/// Writes a `[[mechanism]]` table for each of `mechanisms`, whose lines are parted by `; `.
fn tables(mechanisms: &[(&str, &str)]) -> String {
    let table = |(name, lines): &(&str, &str)| {
        format!("[[mechanism]]\nname = '{name}'\n{}\n", lines.replace("; ", "\n"))
    };
    mechanisms.iter().map(table).collect()
}

/// The lines of a tier that has them.
fn listed(mechanisms: &[(&str, &str)]) -> String {
    let names: Vec<_> = mechanisms.iter().map(|(name, _)| name).collect();
    format!("mechanisms = {names:?}\n{}", tables(mechanisms))
}

/// Makes `home/` a host for local runs, with the granted commands `a`, `b` and `c`. Each prints its
/// name and arguments, and adds them to `home/ran`.
fn configure(lab: &Lab, settings: &str, tier: &str) {
    let service =
        |name| format!("{name}.command = ['/bin/sh', '-c', 'echo $0 $* | tee -a ran', '{name}']\n");
    let services = ["a", "b", "c"].map(service).concat();
    let syslog = lab.at("syslog");
    lab.write(
        "home/host.toml",
        format!(
            "waive = ['cgroup']\naudit.syslog = '{syslog}'\n{settings}\n[service]\n{services}\
             [tier.default]\nservices = ['a', 'b', 'c']\n{tier}\n"
        ),
    );
    lab.write("home/ran", "");
}

#[track_caller]
fn run(lab: &Lab, code: &str) -> Ran {
    lab.write("agent/agent.code", code);
    lab.dago_run(&["--home", "home", "agent"])
}

/// The audit lines of `home` that pass `filter`.
#[track_caller]
fn log(lab: &Lab, home: &str, filter: &[&str]) -> Vec<Value> {
    let ran = lab.dago(&[&["--home", home, "log", "--json"], filter].concat()).ok();
    ran.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}
