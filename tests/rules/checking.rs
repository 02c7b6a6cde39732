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
fn simulate_takes_arguments_variables_and_time() {
    let lab = Lab::new();
    let when = r#"arg1 > 5 and mode == "shut" and rate(a) >= 1"#;
    check(&lab, &[("m", &format!("on = 'a'; when = '{when}'; do = 'return'"))]).ok();
    let simulate = ["policy", "simulate", "--json", "policy.toml", "--var=mode=shut"];
    let played = lab.dago(&[&simulate[..], &["a 6", "+2s", "a 6", "a 5", "a 6"]].concat()).json();
    let verdicts: Vec<_> = played.as_array().unwrap().iter().map(|one| &one["verdict"]).collect();
    assert_eq!(verdicts, ["continue", "continue", "continue", "return"]);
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
    configure(&lab, "", &listed(&[("m", "on = 'conect'; do = 'return'")]));
    run(&lab, ":").refuses("no [service.conect]");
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
