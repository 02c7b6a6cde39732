//! Senders and hosts of both releases, together. Each test runs both ways round.

use dago_tests::{Gate, Host, Lab, Run};

use crate::probe::{Probe, SERVICES};
use crate::{New, Old, Programs, assert_keeps, trust};

/// Makes two tests of each function that takes the two kinds of programs.
macro_rules! both_ways {
    ($($test:ident),* $(,)?) => {
        mod old_first { $(#[test] fn $test() { super::$test(crate::Old, crate::New) })* }
        mod new_first { $(#[test] fn $test() { super::$test(crate::New, crate::Old) })* }
    };
}

both_ways![
    a_command_takes_its_input_and_brings_back_its_files,
    every_request_holds_at_a_host_of_the_other_kind,
    every_request_survives_a_hop,
    a_signed_tour_is_followed_verified_and_removed,
    a_long_journey_goes_round_both_kinds,
    a_kill_passes_through_both_kinds,
    a_child_is_sent_and_found,
    a_wound_agent_opens,
];

#[test]
fn an_old_host_is_said_to_give_no_mirror() {
    let lab = Lab::new();
    let _hosts = fleet(&lab, [Old], "");
    lab.write("w/gone", "");
    let send = |options: &[&str]| {
        let command = ["--in", "w/.", "--", "sh", "-c", "rm gone; echo new >made"];
        New.dago(&lab, &[&["send", "a"], options, &command].concat())
    };
    send(&["--out", "w", "--mirror"]).refuses("removed none").says("needs an upgrade");
    lab.bash("ls w").prints("gone\nmade\n");
    send(&["--out", "w"]).ok().says("did not tell what the run removed");
    send(&["--save", "end.tar"]).ok().says("has only the changed files");
}

#[test]
fn an_old_sender_gets_the_changed_files_of_a_run_that_left_more() {
    let lab = Lab::new();
    let _hosts = fleet(&lab, [New], "");
    lab.bash("mkdir w; touch w/gone w/same").ok();
    let script = "rm w/gone; ln -s /etc/passwd link; mkfifo fifo; echo new >made";
    let id = Old.dago(&lab, &["send", "-d", "a", "--in", "w", "--", "sh", "-c", script]).line();
    Old.dago(&lab, &["wait", &id, "--out", "out"]).ok();
    lab.bash("ls out").prints("made\n");
    for sender in [Old, New] {
        sender.dago(&lab, &["verify", &id]).ok().says("verified");
    }
}

/// Hosts a, b, c… that take only signed agents, and those under way only from each other. The
/// sender has the tier `gold` for as long as its signature and the trail check out.
fn fleet<'a, const N: usize>(lab: &'a Lab, kinds: [Programs; N], tier: &str) -> [Host<'a>; N] {
    let hosts = std::array::from_fn(|at| kinds[at].host(lab, ["a", "b", "c"][at], "", ""));
    let peers: String = hosts.iter().map(|host| host.entry("peer = true")).collect();
    let sender = lab.person("sender", "tier = 'gold'");
    let settings =
        format!("require_signature = true\n{peers}{sender}[tier.gold]\ngo = ['*']\n{tier}");
    hosts.iter().for_each(|host| host.configure(&settings, ""));
    trust(lab, &hosts.each_ref());
    hosts
}

fn a_command_takes_its_input_and_brings_back_its_files(sender: Programs, other: Programs) {
    let lab = Lab::new();
    let [host] = fleet(&lab, [other], "");
    lab.write("data/pasta", "penne\n");
    let script = "tr a-z A-Z <data/pasta >loud; cat; echo oops >&2; exit 7";
    let words = ["send", "a", "--rm", "--in", "data", "--out", "out", "--", "sh", "-c", script];
    let ran = lab.command(sender.folder().join("dago")).args(words).feed(b"\0\xff\n");
    assert_eq!(ran.exits(7).says("oops\n").bytes, b"\0\xff\n");
    assert_eq!(lab.read("out/loud"), "PENNE\n");
    assert_eq!(host.spool("journeys"), [""; 0]);

    let send = |flag| sender.dago(&lab, &["send", "a", flag, "--", "true"]);
    send("--unsigned").refuses("takes only signed agents");
    send("--keep-groups").refuses("keep_groups is not granted");
    sender.dago(&lab, &["status", "abcdef", "--host", "a"]).refuses("keeps no journey");
    let info = sender.dago(&lab, &["info", "a", "--json"]).json();
    assert_eq!([&info["you"]["tier"], &info["tier"]["memory"]], ["gold", "512MiB"]);
    sender.dago(&lab, &["info", "a"]).ok().says("gold").says("512MiB");
}

fn every_request_holds_at_a_host_of_the_other_kind(sender: Programs, other: Programs) {
    let lab = Lab::new();
    let probe = Probe::new(&lab);
    let host = other.host(&lab, "a", SERVICES, &probe.tier(&[]));
    probe.equip(&host);
    probe.send(sender, "a").iter().for_each(|id| probe.check(sender, id));
}

fn every_request_survives_a_hop(first: Programs, second: Programs) {
    let lab = Lab::new();
    let probe = Probe::new(&lab);
    let hosts = [(first, "a"), (second, "b")]
        .map(|(programs, name)| programs.host(&lab, name, SERVICES, &probe.tier(&[])));
    hosts.iter().for_each(|host| probe.equip(host));
    probe.send(first, "b").iter().for_each(|id| probe.check(first, id));
}

fn a_signed_tour_is_followed_verified_and_removed(outer: Programs, middle: Programs) {
    let lab = Lab::new();
    let hosts = fleet(&lab, [outer, middle, outer], "");
    lab.write("tour/agent.toml", "name = 'tour'\nstate = ['log']");
    lab.write("tour/agent.data", "sum=1\nroute=(b c a)");
    lab.write("tour/log", "");
    lab.agent(
        "tour",
        "echo at $DAGO_HOST; echo $DAGO_HOP >>log; setdata sum $((sum * 2))
         result $DAGO_HOST $(var get tier) $sum; [ $DAGO_HOP != 1 ] || result --seal hush
         [ $DAGO_HOP = 3 ] || go ${route[DAGO_HOP]}",
    );
    let id = outer.dago(&lab, &["send", "--detach", "a", "tour"]).line();
    for sender in [outer, middle] {
        let dago = |words: &[&str]| sender.dago(&lab, words).ok();
        dago(&["wait", &id]).prints(
            "a | at a\nb | at b\nc | at c\na | at a\na gold 1\nb gold 2\nhush\nc gold 4\na gold 8\n",
        );
        assert_eq!(dago(&["verify", &id]).stdout.matches(" verified").count(), 4);
        dago(&["trail", &id]).says("go b").says("go c").says("go a");
        let listed = &dago(&["ls", "--json"]).json()[0];
        assert_eq!([&listed["id"], &listed["name"], &listed["state"]], [&id, "tour", "ended"]);
        let archive = dago(&["fetch", &id]).bytes;
        lab.command("tar").args(["-xO", "log"]).feed(archive).ok().prints("0\n1\n2\n3\n");
    }
    for verb in ["status", "trail", "verify"] {
        let [old, new] = [Old, New].map(|sender| sender.dago(&lab, &[verb, &id, "--json"]).json());
        assert_keeps(&old, &new, verb);
    }
    middle.dago(&lab, &["rm", &id]).ok();
    assert!(hosts.iter().all(|host| host.spool("journeys").is_empty()));
}

fn a_long_journey_goes_round_both_kinds(outer: Programs, middle: Programs) {
    let lab = Lab::new();
    let _hosts = fleet(&lab, [outer, middle, New], "");
    let code =
        "printf %30000s $DAGO_HOP; next=(b c a); ((DAGO_HOP == 24)) || go ${next[DAGO_HOP % 3]}";
    lab.agent("ring", code);
    let id = outer.dago(&lab, &["send", "--detach", "a", "ring"]).line();
    let output = middle.dago(&lab, &["wait", "--quiet", &id]).ok().stdout;
    assert!(output == String::from_iter((0..=24).map(|hop| format!("{hop:30000}"))));
    assert_eq!(middle.dago(&lab, &["verify", &id]).ok().stdout.matches(" verified").count(), 25);
}

fn a_kill_passes_through_both_kinds(outer: Programs, middle: Programs) {
    let (lab, gate) = (Lab::new(), Gate::new());
    let _hosts = fleet(&lab, [outer, middle, outer], &gate.tier());
    lab.agent("agent", &format!("case $DAGO_HOP in 0) go b;; 1) go c;; esac; {}", gate.wait()));
    let dago = |words: &[&str]| middle.dago(&lab, words);
    let id = dago(&["send", "--detach", "a", "agent"]).line();
    gate.await_callers(1);
    let status = dago(&["status", &id, "--json"]).json();
    assert_eq!([&status["state"], &status["host"]], ["running", "c"]);
    dago(&["rm", &id]).fails();
    dago(&["kill", &id]).ok();
    dago(&["wait", &id, "--report", "report.json"]).exits(137);
    assert_eq!(lab.read_json("report.json")["reason"], "killed");
}

fn a_child_is_sent_and_found(outer: Programs, middle: Programs) {
    let lab = Lab::new();
    let _hosts = fleet(&lab, [outer, middle, outer], "");
    lab.write(
        "parent/child.sh",
        "result $DAGO_HOST $(var get tier) $(var get children); [ $DAGO_HOST = c ] || go c",
    );
    lab.agent("parent", "agent_send --children 2 b child.sh | result");
    let child = outer.dago(&lab, &["send", "a", "parent"]).line();
    for sender in [outer, middle] {
        sender.dago(&lab, &["wait", &child]).ok().prints("b gold 2\nc gold 2\n");
        sender.dago(&lab, &["verify", &child]).ok();
    }
}

fn a_wound_agent_opens(sender: Programs, other: Programs) {
    let lab = Lab::new();
    let _hosts = fleet(&lab, [other], "");
    lab.write("inner/agent.data", "word=hush");
    lab.agent("inner", "result $word");
    lab.write("outer/wound", sender.dago(&lab, &["wind", "inner", "--for", "a"]).ok().stdout);
    lab.write("outer/key", lab.identity("sender"));
    lab.agent("outer", "unwind_agent --authkey \"$(cat key)\" wound");
    sender.dago(&lab, &["send", "a", "outer"]).ok().prints("hush\n");
}
