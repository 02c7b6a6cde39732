//! Journeys between hosts in network namespaces of the test's own, while processes are killed and
//! links are cut at random. DAGO_SEED picks the routes and the faults; DAGO_JOURNEYS says how many.

mod network;
mod sandboxes;

use std::collections::BTreeSet;
use std::time::Duration;

use dago_tests::{Host, Lab, Process, Run, until};
use fastrand::Rng;

use crate::network::Network;

const NAMES: [&str; 3] = ["a", "b", "c"];
const SENDERS: usize = 3;
const TOUR: &str = r#"
result "$n $DAGO_HOP $DAGO_HOST"
printf '%070000d\n' $DAGO_HOP
sleep 0.05
next=${route:DAGO_HOP+1:1}
[ -z "$next" ] || { ((DAGO_HOP % 2)) && go "$next"; go --wait 1h "$next"; }
"#;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name)
        .ok()
        .filter(|text| !text.is_empty())
        .map_or(default, |text| text.parse().unwrap())
}

/// All of sshd but its listener. A child that has just been forked looks like that, and once PIDs
/// have wrapped it comes first, so only the parent tells.
fn sshd_connections(host: &Host) -> Vec<Process> {
    let mut all = host.sshd_processes();
    let pids = Vec::from_iter(all.iter().map(|process| process.pid));
    all.retain(|process| pids.contains(&process.parent));
    all
}

/// Sends until a host says yes. Returns that ID, and how many tries failed before it.
fn send(lab: &Lab, network: &Network, n: usize, route: &str) -> (String, usize) {
    let (set_n, set_route) = (format!("n={n}"), format!("route={route}"));
    let arguments = ["send", "--detach", "--set", &set_n, "--set", &set_route, &route[..1], "tour"];
    let mut dago = lab.command_under(&["nsenter", &network.entrance("hub")], "dago");
    dago.args(arguments);
    let tries = (0..200).map(|failed| (dago.run(), failed));
    let mut accepted =
        tries.filter(|(ran, _)| ran.status == 0).map(|(ran, failed)| (ran.line(), failed));
    accepted.next().expect("no host ever said yes")
}

/// One fault. Returns its kind if there was something to hit.
fn strike(random: &mut Rng, host: &mut Host, network: &Network) -> Option<&'static str> {
    let (kind, length) = (random.u8(..10), Duration::from_millis(random.u64(100..1500)));
    let pick = random.usize(..);
    let kill_one = |mut victims: Vec<Process>, mark: &str| {
        victims.retain(|process| {
            process.command.split(' ').next().is_some_and(|program| program.contains(mark))
        });
        victims.get(pick % victims.len().max(1)).map(Process::kill)
    };
    match kind {
        0..4 => kill_one(host.processes(), "dago-run").map(|()| "dago-run"),
        4..6 => kill_one(host.processes(), "ssh").map(|()| "ssh"),
        6 | 7 => kill_one(sshd_connections(host), "sshd").map(|()| "sshd"),
        8 => {
            network.cut(&host.name, length);
            Some("link")
        }
        _ => {
            host.crash();
            std::thread::sleep(length / 4);
            host.start();
            Some("whole host")
        }
    }
}

#[test]
fn every_accepted_journey_has_one_result_and_each_hop_once() {
    let (seed, count) = (setting("DAGO_SEED", 1), setting("DAGO_JOURNEYS", 25) as usize);
    let (lab, network, mut random) = (Lab::new(), Network::new(&NAMES), Rng::with_seed(seed));
    let mut hosts = NAMES.map(|name| {
        let host = lab.build_host(name).settings("max_agents = 4\n[spool]\nmax_attempts = 100");
        host.address(&network.address(name)).under(&["nsenter", &network.entrance(name)]).start()
    });
    lab.agent("tour", TOUR);
    // One in 25 is so long that its hosts abridge its trail.
    let route = |n| {
        let visits = if n % 25 == 0 { 24 } else { random.usize(2..6) };
        (0..visits).map(|_| NAMES[random.usize(..3)]).collect::<String>()
    };
    let routes: Vec<String> = (0..count).map(route).collect();

    let (mut faults, mut sent) = (std::collections::BTreeMap::<_, u32>::new(), Vec::new());
    std::thread::scope(|scope| {
        let (lab, network, routes) = (&lab, &network, &routes);
        let share = |first| {
            (first..count)
                .step_by(SENDERS)
                .map(|n| {
                    // Paced, so that the faults meet journeys on their way and not only in a queue.
                    std::thread::sleep(Duration::from_millis(800));
                    (n, send(lab, network, n, &routes[n]))
                })
                .collect::<Vec<_>>()
        };
        let senders: Vec<_> = (0..SENDERS).map(|first| scope.spawn(move || share(first))).collect();
        while !senders.iter().all(|sender| sender.is_finished()) {
            std::thread::sleep(Duration::from_millis(random.u64(..250)));
            let host = &mut hosts[random.usize(..3)];
            if let Some(kind) = strike(&mut random, host, network) {
                *faults.entry(kind).or_default() += 1;
            }
        }
        sent.extend(senders.into_iter().flat_map(|sender| sender.join().unwrap()));
    });
    println!("seed {seed}: {count} journeys, faults {faults:?}");

    let unfinished = || hosts.iter().map(|host| host.spool("tickets").len()).sum::<usize>();
    while let before @ 1.. = unfinished() {
        until("recovery made progress", || {
            hosts.iter().all(|host| host.recover().is_object()) && unfinished() != before
        });
    }

    // A sender that heard no answer sent anew, so there may be more journeys. Each must be whole.
    let ids: BTreeSet<String> = hosts.iter().flat_map(|host| host.spool("journeys")).collect();
    let unheard: usize = sent.iter().map(|(_, (_, failed))| failed).sum();
    assert!(sent.iter().all(|(_, (id, _))| ids.contains(id)) && ids.len() <= count + unheard);
    let mut run_again = 0;
    for id in &ids {
        let endings = NAMES.iter().filter(|name| {
            let records = format!("grep -qs '\"is\":\"ended\"' {name}/spool/journeys/{id}/*.json");
            lab.bash(&records).status == 0
        });
        assert_eq!(endings.count(), 1, "{id} must end on just one host");
        let dago = |words: &[&str]| {
            lab.command_under(&["nsenter", &network.entrance("hub")], "dago").args(words).run()
        };
        let printed = dago(&["wait", "--quiet", id]).line();
        let (output, result) =
            printed.split_at(printed[..printed.find(' ').unwrap()].rfind('\n').unwrap() + 1);
        let n: usize = result.split(' ').next().unwrap().parse().unwrap();
        let expected: Vec<_> =
            routes[n].chars().enumerate().map(|(hop, host)| format!("{n} {hop} {host}")).collect();
        assert_eq!(result, expected.join("\n"), "{id}");
        // An attempt that was cut short may have printed its line too, or the start of it.
        let mut hops = Vec::from_iter(output.lines().map(|line| line.parse::<usize>().unwrap()));
        let lines = hops.len();
        hops.dedup();
        assert_eq!(hops, Vec::from_iter(0..routes[n].len()), "{id}");
        let trail = dago(&["trail", "--json", id]).json();
        let stops = trail.as_array().unwrap();
        assert_eq!(
            stops.iter().map(|stop| stop["host"].as_str().unwrap()).collect::<String>(),
            routes[n],
            "{id}"
        );
        let attempts: u64 = stops.iter().map(|stop| stop["attempt"].as_u64().unwrap()).sum();
        assert!(lines as u64 <= attempts && output.len() >= stops.len() * 70_000, "{id}");
        run_again += stops.iter().filter(|stop| stop["attempt"] != 1).count();
    }
    println!("{} journeys are whole; {run_again} visits ran again", ids.len());
    assert!(hosts.iter().all(|host| host.spool("incoming").is_empty()));
}
