//! The integrity checker of the DAGO paper, twice round three hosts.

use std::process::Command;

use dago_tests::{Host, Lab, Run, project};

use crate::measure::{command, in_turns, line, table, time};

const FILES: usize = 2098;
const FILE_BYTES: usize = 100_000;

/// What the hosts' open connections have carried both ways, without TCP's and IP's headers.
fn bytes_on_the_wire(hosts: &[Host]) -> u64 {
    let of_host = |host: &Host| -> u64 {
        let sockets = Command::new("ss").args(["-Htin", "src", &host.address]).run().line();
        let counts = sockets.split_whitespace().filter_map(|word| {
            word.strip_prefix("bytes_acked:").or(word.strip_prefix("bytes_received:"))
        });
        counts.map(|count| count.parse::<u64>().unwrap()).sum()
    };
    hosts.iter().map(of_host).sum()
}

pub fn main(lab: &Lab) {
    lab.bash(&format!(
        "set -e; mkdir files checker; cp {} checker
         head -c {} /dev/urandom | split -b {FILE_BYTES} -d -a 4 - files/file-
         md5sum files/* >sums
         echo \"route=(a b c) \nrounds=2\nnumHostsVisited=0
fileList=($(cd files && printf '/data/%s ' *))\nmd5Sums=($(cut -c-32 sums))\" >checker/agent.data",
        project("examples/checker/agent.code").display(),
        FILES * FILE_BYTES,
    ))
    .ok();
    let tier = format!("shares = ['{}:/data']", lab.at("files"));
    let hosts = ["a", "b", "c"].map(|name| lab.host(name, &tier));
    let last = format!("visit 6: {FILES} files checked, 0 altered");
    lab.dago(&["send", "a", "checker"]).ok().says(&last).never_says("missing");

    let alone = "for visit in 1 2 3 4 5 6; do md5sum --check --quiet sums || exit; done";
    let mut contenders =
        [line(lab, "dago send --quiet a checker"), command(lab, ["sh", "-c", alone])];
    let (runs, before) = (10, bytes_on_the_wire(&hosts));
    let [dago, peer] = in_turns((0, runs), |turn| time(&mut contenders[turn]));
    let bytes = (bytes_on_the_wire(&hosts) - before) / runs as u64;
    table(
        &format!("The checker: six visits to {FILES} files of {FILE_BYTES} bytes, in ms"),
        &[("dago send", &dago), ("md5sum six times", &peer)],
    );
    println!("On the wire for each journey: {:.2} MB", bytes as f64 / 1e6);
}
