//! Power cuts. The guest of tests/guest/ is reset while agents go to and fro between two hosts in it.
//!
//! Each boot runs this program anew. What it has seen goes to /job, which is outside the guest.
//! `DAGO_SEED` picks other moments.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::time::Duration;

use dago_tests::{Host, Lab, Run, until};

/// There is a cut for each: it comes soon after one more record has come to that state, or after a
/// sender has heard yes.
const MOMENTS: [Option<&str>; 3] = [None, Some("departing"), Some("ended")];
const AGENTS_PER_BOOT: usize = 2;
const ROUTE: [&str; 3] = ["a", "b", "a"];
/// On the guest's disk. The lab is in /tmp, which each boot empties.
const KEPT: &str = "/var/lib/power";
const PORT: u16 = 4444;

fn note(file: &str, line: &str) {
    let mut notes = File::options().append(true).create(true).open(format!("/job/{file}")).unwrap();
    notes.write_all(format!("{line}\n").as_bytes()).unwrap();
}

fn notes(file: &str) -> Vec<String> {
    let text = fs::read_to_string(format!("/job/{file}")).unwrap_or_default();
    text.lines().map(String::from).collect()
}

/// Notes each visit as it starts.
fn listen() {
    let listener = TcpListener::bind(("127.0.0.1", PORT)).unwrap();
    std::thread::spawn(move || {
        for caller in listener.incoming().flatten() {
            let line = BufReader::new(&caller).lines().next().and_then(Result::ok);
            line.inspect(|line| note("visits", line));
        }
    });
}

/// Two hosts with the spools and the keys that they had before the cut.
fn start_hosts(lab: &Lab) -> [Host<'_>; 2] {
    ["a", "b", "sender"].iter().for_each(|who| drop(lab.identity(who)));
    let link = format!(
        "for who in a b sender; do
           [ -d {KEPT}/$who ] || {{ cp -a $who {KEPT}/ && mkdir {KEPT}/$who/{{spool,keys}}; }}
           cp {KEPT}/$who/key{{,.pub}} $who && ln -s {KEPT}/$who/{{spool,keys}} $who
         done"
    );
    let mut folder = std::process::Command::new("install");
    folder.args(["-d", "-o", dago_tests::ACCOUNT, KEPT]).run().ok();
    lab.bash(&format!("set -e; {link}; sync")).ok();
    ["a", "b"].map(|name| {
        let settings = "waive = ['cgroup', 'linger']\n[spool]\nmax_attempts = 10";
        lab.build_host(name).settings(settings).tier(&format!("ports = ['{PORT}']")).start()
    })
}

/// The records that are in `state`, on either host.
fn records(state: &str) -> BTreeSet<PathBuf> {
    let within =
        |folder| fs::read_dir(folder).into_iter().flatten().flatten().map(|one| one.path());
    let journeys = ["a", "b"].map(|host| PathBuf::from(format!("{KEPT}/{host}/spool/journeys")));
    let files = journeys.into_iter().flat_map(within).flat_map(within);
    let wanted = format!(r#""is":"{state}""#);
    let is_wanted =
        |file: &PathBuf| fs::read_to_string(file).is_ok_and(|text| text.contains(&wanted));
    files
        .filter(|file| file.extension().is_some_and(|kind| kind == "json"))
        .filter(is_wanted)
        .collect()
}

fn cut_the_power(boot: usize) -> ! {
    let seed = std::env::var("DAGO_SEED").ok().and_then(|seed| seed.parse().ok()).unwrap_or(1);
    let (mut rng, mut moments) = (fastrand::Rng::with_seed(seed), MOMENTS);
    rng.shuffle(&mut moments);
    let delay = Duration::from_millis(MOMENTS.map(|_| rng.u64(..300))[boot]);
    if let Some(state) = moments[boot] {
        let earlier = records(state);
        until(&format!("an agent was {state}"), || !records(state).is_subset(&earlier));
    }
    std::thread::sleep(delay);
    note("cuts", &format!("DAGO_SEED={seed}: {delay:?} after {}", moments[boot].unwrap_or("yes")));
    fs::write(format!("{KEPT}/unsynced"), "written").unwrap();
    fs::write("/proc/sysrq-trigger", "b").unwrap();
    panic!("the guest was not reset")
}

#[test]
fn nothing_that_was_accepted_is_lost_or_doubled() {
    let (lab, boot) = (Lab::new(), notes("cuts").len());
    let unsynced = fs::read(format!("{KEPT}/unsynced")).unwrap_or_default();
    assert_ne!(unsynced, b"written", "the reset has kept what was not synced");
    listen();
    let hosts = start_hosts(&lab);
    let tickets = hosts.each_ref().map(|host| host.spool("tickets")).concat();
    tickets.iter().for_each(|ticket| note("interrupted", ticket));
    hosts.iter().for_each(|host| drop(host.recover()));

    if boot < MOMENTS.len() {
        let code = format!(
            "{{ echo $DAGO_ID $DAGO_HOP >&9; read <&9; }} 9<>/dev/tcp/host/{PORT}
             result $DAGO_HOST; route=({}); to=${{route[DAGO_HOP + 1]}}
             [ -z $to ] || go --wait 1h $to",
            ROUTE.join(" ")
        );
        lab.agent("agent", &code);
        for _ in 0..AGENTS_PER_BOOT {
            let send =
                ["send", "--detach", "--unsigned", "--connect-timeout", "2m", "a", "agent.tar"];
            note("accepted", &lab.dago(&send).line());
        }
        cut_the_power(boot);
    }

    until("both hosts came to rest", || hosts.iter().all(|host| host.spool("tickets").is_empty()));
    let (accepted, visits) = (notes("accepted"), notes("visits"));
    println!("{:#?}, with {} visits unfinished", notes("cuts"), notes("interrupted").len());
    assert!(!notes("interrupted").is_empty());
    let [sent, kept] = [accepted.clone(), hosts[0].spool("journeys")].map(BTreeSet::from_iter);
    assert_eq!(sent, kept);
    for id in &accepted {
        lab.dago(&["wait", "-q", id, "--host", "a"]).ok().prints(&(ROUTE.join("\n") + "\n"));
        let trail = hosts[0].dago(&["trail", "--json", id]).json();
        // A visit may run again if it was cut short, but never once the next has begun.
        let own: Vec<_> = visits.iter().filter(|line| line.starts_with(id)).collect();
        assert!(own.is_sorted(), "{own:?}");
        for hop in 0..ROUTE.len() {
            let runs = own.iter().filter(|line| line.ends_with(&format!(" {hop}"))).count() as u64;
            assert!(
                (1..=trail[hop]["attempt"].as_u64().unwrap()).contains(&runs),
                "{own:?} {trail}"
            );
        }
    }
}
