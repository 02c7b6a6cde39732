//! `dago policy`, and what a host refuses to load.

use dago_tests::{Lab, Ran, project};
use serde_json::{Value, json};

use crate::{configure, listed, run, tables};

const ORDER: (&str, &str) = ("order", "expect = 'open (read write)* close'; otherwise = 'return'");
const RESTART: &str = "on = 'read'; after = 'open read read'; do = ['invoke close', 'invoke open']";

fn check(lab: &Lab, mechanisms: &[(&str, &str)]) -> Ran {
    lab.write("policy.toml", tables(mechanisms));
    lab.dago(&["policy", "check", "policy.toml", "--json"])
}

fn find<'a>(list: &'a Value, rule: &str, event: &str) -> &'a Value {
    let found =
        list.as_array().unwrap().iter().find(|one| one["rule"] == rule && one["event"] == event);
    found.unwrap_or_else(|| panic!("no {rule} of {event} in {list}"))
}

#[test]
fn a_finding_has_the_shortest_trace_and_simulate_replays_it() {
    let lab = Lab::new();
    let all = check(&lab, &[ORDER, ("restart", RESTART)]).exits(1).json();
    let blocked = find(&all["findings"], "blocked", "open");
    assert_eq!((&blocked["by"], &blocked["with"]), (&json!("restart"), &json!("order")));
    let trace = ["open", "read", "write", "read", "write", "read"];
    assert_eq!((&blocked["witness"], &blocked["possible"]), (&json!(trace), &json!(false)));
    find(&all["findings"], "injects", "close");
    assert_eq!(find(&all["findings"], "hides", "read")["witness"], json!(["read"]));

    let simulate =
        |events: &[&str]| lab.dago(&[&["policy", "simulate", "policy.toml"], events].concat());
    simulate(&trace)
        .ok()
        .says("restart invokes close; close runs; restart invokes open; order stops open");
    simulate(&trace[..5]).ok().never_says("restart");
}

#[test]
fn a_suspect_that_no_trace_reaches_is_no_error() {
    let lab = Lab::new();
    let all = check(&lab, &[ORDER, ("restart", &RESTART.replace("open read read", "close open"))]);
    let all = all.ok().json();
    find(&all["ruled_out"], "blocked", "open");
    assert!(all["findings"].as_array().unwrap().iter().all(|one| one["rule"] == "hides"), "{all}");
}

#[test]
fn a_when_or_the_bound_makes_it_possible() {
    let lab = Lab::new();
    let all = check(&lab, &[ORDER, ("restart", &format!("{RESTART}; when = 'cputime < 10'"))]);
    assert_eq!(find(&all.exits(1).json()["findings"], "blocked", "open")["possible"], true);

    // Twenty switches that one event resets have a million states, and `late` needs the last.
    let switch = |at| {
        (format!("s{at}"), format!("on = 'go{at}'; after = 'e{at}'; until = 'x'; do = 'return'"))
    };
    let switches: Vec<_> = (0..20).map(switch).collect();
    let mut many: Vec<_> = switches.iter().map(|(name, lines)| (&**name, &**lines)).collect();
    many.push(("late", "on = 'y'; after = 'y{30}'; do = 'invoke x'"));
    let all = check(&lab, &many).exits(1).json();
    let finding = find(&all["findings"], "injects", "x");
    assert_eq!((&finding["possible"], &finding["witness"]), (&json!(true), &Value::Null));
}

#[test]
fn composition_resolves_findings() {
    let lab = Lab::new();
    for construct in ["overrides = { order = 'reset' }", "yields_to = 'order'"] {
        let all =
            check(&lab, &[ORDER, ("restart", &format!("{RESTART}; {construct}"))]).ok().json();
        find(&all["resolved"], "blocked", "open");
    }
    let (stop, note) = (("stop", "on = 'a'; do = 'halt'"), "on = 'a'; do = 'invoke alert'");
    let simulate = || lab.dago(&["policy", "simulate", "policy.toml", "a"]).ok();
    find(&check(&lab, &[stop, ("note", note)]).ok().json()["findings"], "halts", "a");
    simulate().never_says("alert");
    let all = check(&lab, &[stop, ("note", &format!("{note}; before = 'stop'"))]).ok().json();
    assert_eq!(all["findings"], json!([]));
    simulate().says("alert runs; stop halts at a");
}

#[test]
fn an_override_says_what_becomes_of_the_state() {
    let lab = Lab::new();
    for (fate, allowed) in [("keep", "b"), ("follow", "c"), ("reset", "a")] {
        let jump = format!("on = 'z'; do = 'invoke b'; overrides = {{ order = '{fate}' }}");
        check(&lab, &[("order", "expect = 'a b c'; otherwise = 'return'"), ("jump", &jump)]).ok();
        for next in ["a", "b", "c"] {
            let played =
                lab.dago(&["policy", "simulate", "--json", "policy.toml", "a", "z", next]).json();
            assert_eq!(played[2]["verdict"] == "continue", next == allowed, "{fate} {next}");
        }
    }
}

#[test]
fn when_reads_arguments_variables_counts_and_rates() {
    let lab = Lab::new();
    for (when, events, last) in [
        ("arg1 > 5 and arg2 ~ \"x*\"", &["a 6 xy"][..], "return"),
        ("arg1 > 5 and arg2 ~ \"x*\"", &["a 6 y"], "continue"),
        ("arg1 > 5", &["a many"], "return"),
        ("not (mode == \"open\" or argc > 0)", &["--var=mode=open", "a"], "continue"),
        ("not (mode == \"open\" or argc > 0)", &["--var=mode=shut", "a"], "return"),
        ("count(a) >= 2", &["a", "a"], "continue"),
        ("count(a) >= 2", &["a", "+1h", "a", "a"], "return"),
        ("rate(a) >= 2", &["a", "a", "a"], "return"),
        ("rate(a) >= 2", &["a", "+2s", "a", "a"], "continue"),
        ("distinct(a) >= 2", &["a 1", "a 1", "a 2"], "continue"),
        ("distinct(a) >= 2", &["a 1", "a 2", "a 3"], "return"),
    ] {
        lab.write(
            "policy.toml",
            tables(&[("m", &format!("on = 'a'; when = '{when}'; do = 'return'"))]),
        );
        let played =
            lab.dago(&[&["policy", "simulate", "--json", "policy.toml"], events].concat()).json();
        assert_eq!(
            played.as_array().unwrap().last().unwrap()["verdict"],
            last,
            "{when} {events:?}"
        );
    }
}

#[test]
fn a_rate_is_counted_until_it_is_over_its_bound() {
    let lab = Lab::new();
    // In floating point, 0.29 times 100 is just under 29.
    check(&lab, &[("m", "on = 'a'; when = 'rate(a, 100s) > 0.29'; do = 'halt'")]).ok();
    let events = [&["policy", "simulate", "--json", "policy.toml"][..], &["a"; 40]].concat();
    assert_eq!(lab.dago(&events).json()[30]["verdict"], "halt");
}

#[test]
fn letter_case_does_not_count_in_a_host() {
    let lab = Lab::new();
    for lines in ["on = 'go:Far.lab'", "on = 'go'; when = 'arg1 ~ \"*.Lab\"'"] {
        check(&lab, &[("m", &format!("{lines}; do = 'return'"))]).ok();
        lab.dago(&["policy", "simulate", "policy.toml", "go far.LAB"]).says("m stops");
    }
}

#[test]
fn what_would_have_no_effect_is_pointed_out() {
    let lab = Lab::new();
    check(&lab, &[ORDER]).ok().never_says("no tier");
    let simulate = |event| lab.dago(&["policy", "simulate", "policy.toml", event]).ok();
    simulate("opne").says("no mechanism watches it");
    simulate("open").never_says("no mechanism watches it");
    check(&lab, &[]).ok().says("has no mechanism");
    lab.dago(&["policy", "check", "."]).refuses("is a folder");
    configure(&lab, "", &tables(&[("m", "on = 'a'; do = 'return'")]));
    lab.dago(&["policy", "check", "home/host.toml"]).ok().says("no tier lists");
}

#[test]
fn rules_that_the_tier_makes_dead_are_reported() {
    let lab = Lab::new();
    let mechanisms = listed(&[
        ("net", "on = 'connect'; do = 'return'"),
        ("trace", "on = 'sys:ptrace'; do = 'halt'"),
        ("slow", "on = 'a'; when = 'cputime > 60'; do = 'return'"),
        ("alive", "on = 'sys:mkdirat'; do = 'return'"),
    ]);
    for (tier, dead) in
        [("cpu_time = 60", &["net", "trace", "slow"][..]), ("ports = [1]", &["trace"])]
    {
        configure(&lab, "", &format!("{tier}\n{mechanisms}"));
        let all = lab.dago(&["policy", "check", "home/host.toml", "--json"]).ok().json();
        let found: Vec<_> =
            all["dead"].as_array().unwrap().iter().map(|one| &one["mechanism"]).collect();
        assert_eq!(found, dead);
    }
}

#[test]
fn a_dead_rule_interferes_with_nothing() {
    let lab = Lab::new();
    let mechanisms = listed(&[
        ("order", "expect = 'a b'; otherwise = 'return'"),
        ("idle", "on = 'c'; when = 'cputime > 60'; do = 'invoke b'"),
    ]);
    for (cpu_time, list, status) in [(60, "ruled_out", 0), (61, "findings", 1)] {
        configure(&lab, "", &format!("cpu_time = {cpu_time}\n{mechanisms}"));
        let all = lab.dago(&["policy", "check", "home/host.toml", "--json"]).exits(status).json();
        find(&all[list], "blocked", "b");
        run(&lab, ":").exits(125 * status);
    }
}

#[test]
fn a_host_refuses_a_rule_that_could_not_work() {
    let lab = Lab::new();
    for (lines, words) in [
        ("on = 'conect'; do = 'return'", "no [service.conect]"),
        ("on = 'go'; after = 'attach records'; do = 'return'", "no [service.records]"),
        ("on = 'attach:recods'; do = 'return'", "recods is no name"),
        ("on = 'connect:localhost:1'; do = 'return'", "write connect:4444"),
        ("on = 'sys:nothing'; do = 'return'", "no system call nothing"),
        ("on = 'sys:sendmsg'; do = 'return'", "can't be watched"),
        ("on = 'go:*.lab'; do = 'return'", "arg1 ~ '*.lab'"),
        ("on = 'go:near,far'; do = 'return'", "near,far is no host"),
        ("on = 'mail:example.org'; do = 'return'", "example.org is no address"),
        ("on = 'files:secret.txt'; do = 'return'", "`files` has no argument"),
        ("on = 'exit:failure'; do = 'return'", "failure is no exit status"),
        ("on = 'a'; do = 'invoke go'", "only granted commands"),
        ("on = 'a'; do = ['return', 'invoke b']", "only `invoke` can be followed"),
        ("on = 'a'; when = 'cpu < 1'; do = 'return'", "reads cpu"),
        ("on = 'a'; when = 'count(a, 1s) > 5000'; do = 'return'", "1000 events at most"),
        ("on = 'a'; when = 'memory < 64M'; do = 'return'", "a size as 64MiB"),
        ("on = 'a'; after = 'b:x.* c'; do = 'return'", "put a space before the ."),
        ("on = 'a'; do = 'invoke b'; overrides = ['m']", "overrides = { NAME = "),
        ("expect = 'a b'; after = 'c'; otherwise = 'return'", "`after` goes with `on`"),
        ("on = 'a'; after = 'a) (b'; do = 'return'", "check its brackets"),
        ("expect = '(a | b)* a .{20}'; otherwise = 'return'", "over 1000 states"),
        ("on = 'a'; do = 'return'; before = 'm'", "runs in a circle"),
    ] {
        configure(&lab, "", &listed(&[("m", lines)]));
        run(&lab, ":").refuses(words);
    }
    let fine = [("m", "on = 'a'; do = 'return'")];
    configure(&lab, "", &tables(&fine));
    run(&lab, ":").refuses("no tier has the mechanism");
    configure(&lab, "", &listed(&fine));
    run(&lab, ":").ok();
    lab.write("agent/agent.toml", "release = 'immediate'");
    run(&lab, ":").refuses("keys of tiers");
}

#[test]
fn the_players_restart_is_blocked_until_it_is_resolved() {
    let lab = Lab::new();
    lab.bash(&format!("cp -r {}/* .", project("examples/mplayer").display())).ok();
    let trace = "read_command open more read audio decode\n";
    lab.dago(&["policy", "check", "interfering/host.toml"])
        .exits(1)
        .says("restart invokes close, which order stops")
        .says(trace);
    lab.dago(&["policy", "check", "resolved/host.toml"]).ok();
    for (home, restart) in [("interfering", ""), ("resolved", "close open ")] {
        lab.dago_run(&["--home", home, "player.sh"]).ok().says("the mechanism order denied video");
        let chunks = format!("more read audio decode video more read audio {restart}decode video");
        let played = lab.read(&format!("{home}/played.log")).replace('\n', " ");
        assert_eq!(played, format!("read_command open {chunks} close "));
    }
    lab.bash("sed -i /allow_interference/d interfering/host.toml").ok();
    lab.dago_run(&["--home", "interfering", "player.sh"]).refuses("interfere (blocked: restart");
}
