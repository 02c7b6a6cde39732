//! Agents that go to and fro between two hosts. A hop is the time from one start of the agent's code
//! to the next.

use std::fs::File;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use dago_tests::{Host, Lab};

use crate::measure::{await_rest, in_turns, line, megabytes, plain_host, ssh, table, time};

const STATE_BYTES: u64 = 200_000_000;

/// Packs an agent that makes `hops` hops, and prints the time at each start.
fn shuttle(lab: &Lab, hops: usize) {
    let code = format!(
        "echo $EPOCHREALTIME\nif ((DAGO_HOP < {hops})); then
           if [ $DAGO_HOST = a ]; then go b; else go a; fi\nfi\n"
    );
    lab.agent("shuttle", &code);
}

/// The time of each hop of one signed journey, in ms. `meanwhile` runs once it is under way.
fn travel(lab: &Lab, hosts: &[Host], meanwhile: impl FnOnce(&str)) -> Vec<f64> {
    let id = lab.dago(&["send", "--detach", "a", "shuttle.tar"]).line();
    meanwhile(&id);
    await_rest(hosts);
    let output = lab.dago(&["wait", "--quiet", &id]).ok().stdout;
    lab.dago(&["rm", &id]).ok();
    let starts: Vec<f64> = output.lines().map(|line| line.parse().unwrap()).collect();
    starts.windows(2).map(|pair| (pair[1] - pair[0]) * 1e3).collect()
}

pub fn warm(lab: &Lab) {
    const HOPS: usize = 20;
    let (hosts, _plain) = (["a", "b"].map(|name| lab.host(name, "")), plain_host(lab, "plain"));
    shuttle(lab, HOPS);
    let mut peer = ssh(lab, "plain", "true");
    let mut figures: [Vec<f64>; 3] = Default::default();
    for round in 0..16 {
        let follow = |id: &str| _ = time(&mut line(lab, &format!("dago wait --quiet {id}")));
        let taken = [
            travel(lab, &hosts, |_| ()),
            travel(lab, &hosts, follow),
            (0..HOPS).map(|_| time(&mut peer)).collect(),
        ];
        for (all, new) in figures.iter_mut().zip(taken).filter(|_| round > 0) {
            all.extend(new);
        }
    }
    let [alone, followed, peer] = &figures;
    table(
        "A warm hop, in ms",
        &[("a hop", alone), ("the same, followed by `dago wait`", followed), ("ssh true", peer)],
    );
}

pub fn long(lab: &Lab) {
    let hosts = ["a", "b"].map(|name| lab.host(name, ""));
    shuttle(lab, 504);
    let (mut early, mut late) = (Vec::new(), Vec::new());
    for _ in 0..3 {
        let hops = travel(lab, &hosts, |_| ());
        early.extend(&hops[2..7]);
        late.extend(&hops[497..502]);
    }
    table("A long journey, in ms", &[("hops 498 to 502", &late), ("hops 3 to 7", &early)]);
}

pub fn output(lab: &Lab) {
    let _hosts = ["a", "b"].map(|name| lab.host(name, ""));
    let mut runs = [200, 20].map(|hops| {
        let code = format!(
            "head -c 100000 /dev/zero\nif ((DAGO_HOP < {hops})); then
               if [ $DAGO_HOST = a ]; then go b; else go a; fi\nfi\n"
        );
        lab.agent(&format!("hops{hops}"), &code);
        line(lab, &format!("dago send --quiet --rm a hops{hops}.tar"))
    });
    let [long, short] = in_turns((0, 3), |turn| time(&mut runs[turn]));
    table(
        "A journey that prints 100 kB at each host, in ms",
        &[("200 hops", &long), ("20 hops", &short)],
    );
}

pub fn heavy(lab: &Lab) {
    let (hosts, _plain) = (["a", "b"].map(|name| lab.host(name, "")), plain_host(lab, "plain"));
    lab.bash(&format!("mkdir shuttle; head -c {STATE_BYTES} /dev/urandom >shuttle/state")).ok();
    shuttle(lab, 2);
    let mut peer = ssh(lab, "plain", &format!("cat >{0} && sync {0}", lab.at("copy")));
    let [hop, copy] = in_turns((1, 7), |turn| {
        lab.bash("rm -f copy; sync").ok();
        match turn {
            0 => travel(lab, &hosts, |_| ())[1],
            _ => time(peer.stdin(File::open(lab.path("shuttle/state")).unwrap())),
        }
    });
    table("A hop with 200 MB of state, in ms", &[("a hop", &hop), ("ssh, cat and sync", &copy)]);

    // In a journey of its own, since looking takes time.
    let (is_over, mark) = (AtomicBool::new(false), lab.at(""));
    let look = || {
        let mut most: f64 = 0.0;
        while !is_over.load(Ordering::Relaxed) {
            let all = dago_tests::processes(&mark).into_iter();
            let ours = all.filter(|process| process.command.contains("dago-run --"));
            most = ours.map(|one| megabytes(one.pid, "status", "VmHWM:")).fold(most, f64::max);
            std::thread::sleep(Duration::from_millis(10));
        }
        most
    };
    let most = std::thread::scope(|scope| {
        let looker = scope.spawn(look);
        travel(lab, &hosts, |_| ());
        is_over.store(true, Ordering::Relaxed);
        looker.join().unwrap()
    });
    println!("The most that a dago-run had resident: {most:.1} MB");
}
