//! How costs grow with the size of an archive, and with the agents that a host has and has had.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Instant;

use dago_tests::{Host, Lab, Run, account, processes};

use crate::measure::{await_rest, in_turns, line, ssh, table, time};

const ALIVE: usize = 1000;
const IN_A_ROW: usize = 10_000;

pub fn archives(lab: &Lab) {
    let _hosts = ["a", "b"].map(|name| lab.host(name, ""));
    let sizes = [(2000, 1000), (20_000, 1000), (1, 20_000_000), (1, 200_000_000)];
    let mut runs = sizes.map(|(files, bytes): (u64, u64)| {
        let name = format!("{files}x{bytes}");
        let total = files * bytes;
        lab.bash(&format!(
            "mkdir {name}; head -c {total} /dev/urandom | split -a 5 -b {bytes} - {name}/"
        ))
        .ok();
        lab.agent(&name, "[ $DAGO_HOP = 1 ] || go b");
        line(lab, &format!("dago send --quiet --rm --save /dev/null a {name}.tar"))
    });
    let [few, many, small, large] = in_turns((1, 5), |turn| time(&mut runs[turn]));
    let title = "An archive signed, sent, moved on and fetched, in ms";
    table(title, &[("20,000 files", &many), ("2,000 files", &few)]);
    table("The same for one file", &[("200 MB", &large), ("20 MB", &small)]);
}

/// In Python, which starts no program for a request, so that the time is DAGO's.
pub fn setdata(lab: &Lab) {
    let runs = [5000, 500].map(|count| {
        let code = format!(
            "#!/usr/bin/python3\nimport dago, time\nstart = time.perf_counter()\n\
             for n in range({count}): dago.setdata(f'name{{n}}', 'some value')\n\
             print((time.perf_counter() - start) * 1e3)\n"
        );
        lab.agent(&format!("set{count}"), &code);
        format!("set{count}.tar")
    });
    let [many, few] = in_turns((1, 9), |turn| lab.dago_run(&[&runs[turn]]).line().parse().unwrap());
    table("`setdata` of new names, in ms", &[("5,000", &many), ("500", &few)]);
}

pub fn alive(lab: &Lab) {
    let _host = lab.build_host("a").settings(&format!("max_agents = {}", ALIVE + 1)).start();
    let sleep = format!("sleep 900.{}", std::process::id());
    lab.agent("sleeper", &format!("#!/bin/sh\necho up; exec {sleep}"));
    time(&mut ssh(lab, "a", "ls"));
    let start_one = |_| {
        let mut run = ssh(lab, "a", "run");
        run.stdin(File::open(lab.path("sleeper.tar")).unwrap());
        let (start, mut word) = (Instant::now(), String::new());
        let mut child = run.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        BufReader::new(child.stdout.take().unwrap()).read_line(&mut word).unwrap();
        let time = start.elapsed().as_secs_f64() * 1e3;
        assert_eq!(word, "up\n");
        child.kill().and_then(|()| child.wait()).unwrap();
        time
    };
    let times: Vec<f64> = (0..ALIVE).map(start_one).collect();
    table(
        &format!("{ALIVE} agents that stay alive: from `ssh run` to the first output, in ms"),
        &[("the last 50", &times[ALIVE - 50..]), ("the first 50", &times[..50])],
    );
    let uids: BTreeSet<u32> = processes(&sleep).iter().map(|process| process.uid).collect();
    println!("UIDs of their own: {}", uids.len());
    assert_eq!(uids.len(), ALIVE);
}

/// What a host might leak, by name.
fn holdings(lab: &Lab, host: &Host) -> [(&'static str, usize); 5] {
    await_rest(std::slice::from_ref(host));
    let lines = |script: &str| Command::new("sh").args(["-c", script]).run().stdout.lines().count();
    let own = [processes(&lab.at("")), host.sshd_processes()].concat();
    let descriptors = |pid| fs::read_dir(format!("/proc/{pid}/fd")).map_or(0, Iterator::count);
    // Finished journeys and the audit log are kept on purpose.
    let files = format!(
        "find {} {}/.local/state/dago -name journeys -prune -o -name audit -prune -o -print",
        lab.at(&host.name),
        account().dir.display()
    );
    [
        ("processes", own.len() + processes("dago-shim").len()),
        ("descriptors", own.iter().map(|process| descriptors(process.pid)).sum()),
        ("mounts", lines("cat /proc/self/mountinfo")),
        ("cgroups", lines("find /sys/fs/cgroup -type d")),
        ("files", lines(&files)),
    ]
}

pub fn many(lab: &Lab) {
    let hosts = ["full", "empty"].map(|name| lab.host(name, ""));
    lab.agent("nothing", "#!/bin/sh\n");
    let mut runs = ["full", "empty"].map(|name| ssh(lab, name, "run"));
    let mut run = |host: usize| {
        time(runs[host].stdin(File::open(lab.path("nothing.tar")).unwrap()).stderr(Stdio::null()))
    };
    run(0);
    let before = holdings(lab, &hosts[0]);
    for _ in 0..IN_A_ROW {
        run(0);
    }
    println!("\nBefore and after {IN_A_ROW} agents in a row");
    for ((name, before), (_, after)) in before.into_iter().zip(holdings(lab, &hosts[0])) {
        println!("{name:34}{before:6}{after:11}");
    }
    let kept = format!("with {} journeys on disk", hosts[0].spool("journeys").len());
    let [full, empty] = in_turns((5, 200), run);
    table("`ssh run` of an empty agent, in ms", &[(&kept, &full), ("with none at first", &empty)]);
}
