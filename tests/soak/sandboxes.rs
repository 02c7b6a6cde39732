//! Sandboxes in use on a host, while their supervisors are killed and the link is cut at random.

use std::collections::BTreeMap;
use std::time::Duration;

use dago_tests::{Lab, Ran, Run, processes, until};
use fastrand::Rng;

use crate::network::Network;
use crate::{setting, sshd_connections};

const USERS: usize = 3;

/// Appends numbers to a file, a command for each. Returns how many sandboxes that took.
fn work(dago: &dyn Fn(&str, &[&str]) -> Ran, name: &str, steps: u64, mark: &str) -> usize {
    // Those that were answered with success, and those that may or may not have run.
    let (mut made, mut sure, mut unsure, mut is_there) = (0, Vec::new(), Vec::new(), false);
    for step in (0..steps).map(|step| step.to_string()) {
        std::thread::sleep(Duration::from_millis(60));
        if !is_there {
            // One whose answer was lost may be there all the same.
            dago(&format!("rm --force --host a {name}"), &[]);
            is_there = dago(&format!("create --host a --name {name}"), &[]).status == 0;
            (made, sure, unsure) = (made + usize::from(is_there), Vec::new(), Vec::new());
            continue;
        }
        let script = format!(
            "echo {step} >>log; [ {step} = ${{0%0}}0 ] && setsid -f sleep {mark}; sleep 0.03; cat log"
        );
        let ran = dago(&format!("exec {name} -- sh -c"), &[&script, &step]);
        if ran.status == 0 {
            sure.push(step);
            let lines: Vec<_> = ran.stdout.lines().collect();
            let known: Vec<_> =
                lines.iter().filter(|line| !unsure.iter().any(|one| one == *line)).collect();
            assert_eq!(known, Vec::from_iter(&sure), "{name} has lost or doubled a step");
            assert!(unsure.iter().all(|one| lines.iter().filter(|line| *line == one).count() < 2));
        } else {
            is_there = !ran.exits(125).stderr.contains("supervisor was killed");
            unsure.push(step);
        }
    }
    made
}

#[test]
fn a_sandbox_keeps_each_step_or_says_that_it_has_ended_and_leaves_nothing() {
    let (seed, steps) = (setting("DAGO_SEED", 1), setting("DAGO_JOURNEYS", 25) * 3);
    let (lab, network, mut random) = (Lab::new(), Network::new(&["a"]), Rng::with_seed(seed));
    let host = lab.build_host("a").tier("sandboxes = 10").address(&network.address("a"));
    let host = host.under(&["nsenter", &network.entrance("a")]).start();
    let dago = |words: &str, more: &[&str]| {
        let mut dago = lab.command_under(&["nsenter", &network.entrance("hub")], "dago");
        dago.arg("sandbox").args(words.split(' ')).args(more).run()
    };
    let (mark, mut faults) = (format!("900.{}", fastrand::u32(..)), BTreeMap::<_, u32>::new());
    let made: usize = std::thread::scope(|scope| {
        let (dago, mark) = (&dago, &mark);
        let user = |number| scope.spawn(move || work(dago, &format!("w{number}"), steps, mark));
        let users: Vec<_> = (0..USERS).map(user).collect();
        while !users.iter().all(|user| user.is_finished()) {
            std::thread::sleep(Duration::from_millis(random.u64(..700)));
            let (kind, victims) = match random.u8(..5) {
                0 | 1 => ("supervisor", lab.sandbox_supervisors()),
                2 | 3 => ("sshd", sshd_connections(&host)),
                _ => {
                    network.cut("a", Duration::from_millis(random.u64(100..1500)));
                    *faults.entry("link").or_default() += 1;
                    continue;
                }
            };
            *faults.entry(kind).or_default() += random.choice(&victims).map_or(0, |victim| {
                victim.kill();
                1
            });
        }
        users.into_iter().map(|user| user.join().unwrap()).sum()
    });
    println!("seed {seed}: {made} sandboxes, faults {faults:?}");
    assert!(made > USERS, "no sandbox was ever lost");

    dago("rm --force --host a w0 w1 w2", &[]).ok();
    assert_eq!(dago("ls --host a --json", &[]).json(), serde_json::json!([]));
    host.recover();
    until("all went", || lab.sandbox_supervisors().is_empty() && processes(&mark).is_empty());
    lab.bash("find a/sandboxes a/spool/tickets sender/remote-sandboxes ! -type d ! -name ended")
        .ok()
        .prints("");
}
