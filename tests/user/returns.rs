//! A journey that comes back to a host brings only what is new.

use dago_tests::{Host, Lab, Run, until};

const HOPS: usize = 37;
/// So that the output passes a megabyte, and has a checksum for each.
const BYTES: usize = 60_000;
/// The last hop on a.
const PAUSE: usize = HOPS - 1;

/// Goes to and fro between a and b, where it waits at [`PAUSE`] for the variable `on`, and then runs `more`.
fn shuttle(lab: &Lab, more: &str) -> String {
    let code = format!(
        "yes $DAGO_HOP | head -c {BYTES}; result $DAGO_HOP
         ((DAGO_HOP != {PAUSE})) || until [ \"$(var get on)\" ]; do sleep 0.1; done
         ((DAGO_HOP != {PAUSE})) || {{ {more}; }}
         if ((DAGO_HOP == {HOPS})); then :; elif [ $DAGO_HOST = a ]; then go b; else go a; fi"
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
fn await_pause(hosts: &[Host; 2], id: &str) -> String {
    until("it has paused", || hosts[0].status(id)["hop"] == PAUSE);
    until("b is done", || hosts[1].spool("tickets").is_empty());
    format!("b/spool/journeys/{id}")
}

fn spoil(files: &str) -> String {
    format!("for f in {files}; do printf '#' | dd of=$f bs=1 seek=1000 conv=notrunc; done")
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
    let (hosts, id) = (hosts(&lab), shuttle(&lab, ":"));
    let folder = await_pause(&hosts, &id);
    // With all the output at each hop it would be nine times the whole.
    let received = received_bytes(&hosts[1]);
    assert!((BYTES * HOPS / 2..BYTES * HOPS * 4).contains(&received), "{received}");
    let record = lab.read_json(&format!("{folder}/{}.json", PAUSE - 1));
    assert!(record["envelope"]["trail"].as_array().unwrap().len() <= 20);

    assert_eq!(hosts[1].spool("left"), [&*id]);
    go_on(&hosts);
    check_whole(&lab, &id);

    // The queries have passed a on their way to the end.
    until("a is done", || hosts[0].spool("tickets").is_empty());
    hosts[0].status(&id);
    assert!(hosts[0].spool("left").is_empty());
    let usage = lab.read("a/spool/usage.json");
    lab.bash("rm a/spool/usage.json").ok();
    hosts[0].recover();
    assert_eq!(usage, lab.read("a/spool/usage.json"));
    lab.dago(&["rm", &id]).ok();
    assert!(hosts.iter().all(|host| host.spool("journeys").is_empty()));
}

#[test]
fn a_host_that_has_lost_what_it_kept_gets_all_of_it_again() {
    let lab = Lab::new();
    let hosts = hosts(&lab);
    for loss in
        ["rm -r $PWD".into(), spoil("../../left/*"), "rm $(ls -tr *.trail | head -1)".into()]
    {
        hosts[0].dago(&["var", "set", "on", ""]).ok();
        // It ends on b, which then delivers what it has.
        let id = shuttle(&lab, ":");
        lab.bash(&format!("cd {} && {loss}", await_pause(&hosts, &id))).ok();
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
        let id = shuttle(&lab, "go c; exit 0");
        await_pause(&hosts, &id);
        lab.bash(&spoil(&format!("a/spool/journeys/{id}/{file}"))).ok();
        go_on(&hosts);
        lab.dago(&["wait", "--quiet", &id]).fails().says(words).says("restore it from a backup");
        assert!(!lab.path(&format!("c/spool/journeys/{id}")).exists());
    }
}

#[test]
fn a_child_takes_the_whole_trail_to_a_new_host() {
    let lab = Lab::new();
    let (hosts, c) = (hosts(&lab), lab.host("c", ""));
    go_on(&hosts);
    lab.agent("child", "result child $DAGO_HOP");
    lab.bash("mkdir shuttle; cp child.tar shuttle").ok();
    let id = shuttle(&lab, "agent_send c child.tar >&2");
    let children = lab.dago(&["wait", "--quiet", &id]).ok().stderr;
    lab.dago(&["wait", "--quiet", children.trim()]).ok().prints(&format!("child {}\n", PAUSE + 1));
    assert_eq!(c.status(children.trim())["trail"].as_array().unwrap().len(), PAUSE + 2);
}

#[test]
fn kept_output_gives_way_to_an_arrival() {
    let lab = Lab::new();
    let (a, b) = (lab.host("a", ""), lab.build_host("b").settings("spool.max_size = '4M'").start());
    let id = a.submit(
        "head -c 600K /dev/zero; next=(b a b a); ((DAGO_HOP == 4)) || go ${next[DAGO_HOP]}",
    );
    a.ssh(&format!("wait {id}")).ok();
    until("b is done", || b.spool("tickets").is_empty());
    assert_eq!(b.spool("left"), [id]);
    lab.bash("mkdir large; head -c 2500K /dev/urandom >large/load").ok();
    lab.agent("large", "echo here");
    lab.dago(&["send", "--quiet", "b", "large"]).ok().prints("here\n");
    assert!(b.spool("left").is_empty());
}

#[test]
fn a_record_whose_excerpt_is_damaged_ends_its_journey() {
    let lab = Lab::new();
    let (hosts, id) = (hosts(&lab), shuttle(&lab, ":"));
    await_pause(&hosts, &id);
    hosts[0].processes().iter().for_each(|process| process.kill());
    let file = format!("a/spool/journeys/{id}/{PAUSE}.json");
    let mut record = lab.read_json(&file);
    *record["envelope"]["excerpt"].as_array_mut().unwrap().last_mut().unwrap() = 9.into();
    lab.write(&file, record.to_string());
    lab.dago(&["wait", "--quiet", &id]).fails().says("its trail does not match its hop count");
}
