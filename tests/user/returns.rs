//! A journey that comes back to a host brings only what is new.

use dago_tests::{Host, Lab, Run, until};

const HOPS: usize = 44;
/// So that the output passes a megabyte, and has a checksum for each.
const BYTES: usize = 60_000;

/// Goes to and fro between a and b, where it waits at the hop `pause` for the variable `on`.
fn shuttle(lab: &Lab, pause: usize, last_words: &str) -> String {
    let code = format!(
        "yes $DAGO_HOP | head -c {BYTES}; result $DAGO_HOP
         ((DAGO_HOP != {pause})) || until [ \"$(var get on)\" ]; do sleep 0.1; done
         if ((DAGO_HOP == {HOPS})); then {last_words}; elif [ $DAGO_HOST = a ]; then go b; else go a; fi"
    );
    lab.agent("shuttle", &code);
    lab.dago(&["send", "--detach", "a", "shuttle"]).line()
}

fn hosts(lab: &Lab) -> [Host<'_>; 2] {
    let hosts = ["a", "b"].map(|name| {
        lab.build_host(name).settings("variable.on.value = ''").tier("max_children = 1").start()
    });
    let keys = hosts.iter().map(|host| host.dago(&["host", "key"]).line() + "\n");
    lab.write("sender/host_keys", keys.collect::<String>());
    hosts
}

/// Returns the journey's folder on b, once that has no more to do and the agent waits on a.
fn await_pause(hosts: &[Host; 2], id: &str, pause: usize) -> String {
    until("it has paused", || hosts[0].status(id)["hop"] == pause);
    until("b is done", || hosts[1].spool("tickets").is_empty());
    format!("b/spool/journeys/{id}")
}

fn go_on(hosts: &[Host; 2]) {
    hosts[0].dago(&["var", "set", "on", "1"]).ok();
}

fn check_whole(lab: &Lab, id: &str) {
    let lines = |hop| format!("{hop}\n").repeat(BYTES)[..BYTES].to_owned();
    let results = (0..=HOPS).map(|hop| format!("{hop}\n"));
    let expected: String = (0..=HOPS).map(lines).chain(results).collect();
    assert!(lab.dago(&["wait", "--quiet", id]).ok().stdout == expected, "the output differs");
    assert_eq!(lab.dago(&["verify", id]).ok().stdout.matches(" verified").count(), HOPS + 1);
    assert_eq!(lab.dago(&["trail", "--json", id]).json().as_array().unwrap().len(), HOPS + 1);
}

fn received_bytes(host: &Host) -> usize {
    let mut ss = std::process::Command::new("ss");
    let sockets = ss.args(["-Htin", "src", &host.address]).run().line();
    let counts = sockets.split_whitespace().filter_map(|word| word.strip_prefix("bytes_received:"));
    counts.map(|count| count.parse::<usize>().unwrap()).sum()
}

#[test]
fn what_travels_and_what_a_record_holds_do_not_grow_with_the_journey() {
    let lab = Lab::new();
    let (hosts, id) = (hosts(&lab), shuttle(&lab, HOPS, ":"));
    let folder = await_pause(&hosts, &id, HOPS);
    // With all the output at each hop it would be eleven times the whole.
    let received = received_bytes(&hosts[1]);
    assert!((BYTES * HOPS / 2..BYTES * HOPS * 4).contains(&received), "{received}");
    let record = lab.read_json(&format!("{folder}/{}.json", HOPS - 1));
    assert!(record["envelope"]["trail"].as_array().unwrap().len() <= 20);

    let usage = || lab.read("b/spool/usage.json");
    let counted_anew = || {
        lab.bash("rm b/spool/usage.json").ok();
        hosts[1].recover();
        usage()
    };
    assert_eq!(usage(), counted_anew());
    lab.bash(&format!("ls {folder}/*.left.log")).ok();
    go_on(&hosts);
    check_whole(&lab, &id);

    // A query that passes b on its way to the end frees the room.
    hosts[1].ssh(&format!("status {id}")).ok();
    lab.bash(&format!("ls {folder}/*.log")).fails();
    assert_eq!(usage(), counted_anew());
    lab.dago(&["rm", &id]).ok();
    assert!(hosts.iter().all(|host| host.spool("journeys").is_empty()));
}

#[test]
fn a_host_that_has_lost_what_it_kept_gets_all_of_it_again() {
    let lab = Lab::new();
    let hosts = hosts(&lab);
    for loss in ["rm -r $PWD", "truncate -s -1 *.left.log", "rm *.trail"] {
        hosts[0].dago(&["var", "set", "on", ""]).ok();
        let id = shuttle(&lab, HOPS - 2, ":");
        lab.bash(&format!("cd {} && {loss}", await_pause(&hosts, &id, HOPS - 2))).ok();
        go_on(&hosts);
        check_whole(&lab, &id);
    }
}

#[test]
fn damage_to_kept_output_or_trail_is_neither_sent_on_nor_delivered() {
    let lab = Lab::new();
    let (hosts, _c) = (hosts(&lab), lab.host("c", ""));
    for (file, words) in [("*.log", "output is damaged"), ("*.trail", ".trail is damaged")] {
        hosts[0].dago(&["var", "set", "on", ""]).ok();
        let id = shuttle(&lab, HOPS, "go c || :");
        await_pause(&hosts, &id, HOPS);
        let spoil = "printf 7 | dd of=$f bs=1 seek=200 conv=notrunc";
        lab.bash(&format!("for f in a/spool/journeys/{id}/{file}; do {spoil}; done")).ok();
        go_on(&hosts);
        lab.dago(&["wait", "--quiet", &id]).fails().says(words).says("restore it from a backup");
        assert!(!lab.path(&format!("c/spool/journeys/{id}")).exists());
    }
}

#[test]
fn a_child_takes_the_whole_trail_to_a_new_host() {
    let lab = Lab::new();
    let (_hosts, c) = (hosts(&lab), lab.host("c", ""));
    lab.agent("child", "result child $DAGO_HOP");
    lab.bash("mkdir shuttle; cp child.tar shuttle").ok();
    let id = shuttle(&lab, 99, "agent_send c child.tar >&2");
    let children = lab.dago(&["wait", "--quiet", &id]).ok().stderr;
    lab.dago(&["wait", "--quiet", children.trim()]).ok().prints(&format!("child {}\n", HOPS + 1));
    assert_eq!(c.status(children.trim())["trail"].as_array().unwrap().len(), HOPS + 2);
}
