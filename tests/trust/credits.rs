//! Credits and transactions.

use dago_tests::{Gate, Host, Lab, Run, until};

use crate::service;

fn balance(host: &Host) -> u64 {
    host.dago(&["credits", "list", "--json"]).json()[0]["balance"].as_u64().unwrap()
}

#[test]
fn a_transaction_answers_an_agent_or_false_and_only_success_is_paid_for() {
    let lab = Lab::new();
    let script = "case $1 in -syntax) echo 'sell HOW';; well) echo 'result sold';; no) echo false;; *) dago credits charge 1; exit 4;; esac";
    let settings =
        service(&lab, "sell", script, "transaction = true\ncost = 4") + &lab.person("sender", "");
    let host = lab.build_host("a").settings(&settings).tier("services = ['sell']").start();
    let run = |code: &str| host.feed("run", lab.agent("agent", code));
    run("sell -syntax").ok().prints("sell HOW\n");
    host.dago(&["credits", "add", "sender", "10"]).ok().prints("10\n");
    run("sell no; sell badly; echo $?; var get credits").ok().prints("false\nfalse\n4\n10\n");
    run("sell well; sell well; sell well")
        .fails()
        .prints("result sold\nresult sold\nfalse\n")
        .says("it costs 4 credits");
    host.dago(&["credits", "add", "sender/key.pub", "-3"])
        .refuses("can't add -3 to a balance of 2");
    assert_eq!(host.ssh("info --json").json()["you"]["credits"], 2);
    lab.person("other", "");
    host.dago(&["credits", "add", "sender", "10"]).ok();
    lab.client("ssh", "other")
        .args(["a", "run"])
        .feed(lab.agent("agent", "sell well"))
        .fails()
        .says("has 0");
}

#[test]
fn a_charge_happens_once_when_a_visit_runs_again() {
    let lab = Lab::new();
    let script = "dago credits charge 10; echo $1 $DAGO_CALL >>calls; while [ $1 = second ] && [ ! -e open ]; do sleep 0.05; done; echo $1 $DAGO_ATTEMPT";
    let settings = service(&lab, "sell", script, "cost = 1");
    let mut host = lab.build_host("a").settings(&settings).tier("services = ['sell']").start();
    host.dago(&["credits", "add", "sender/key.pub", "100"]).ok();
    let id = host.submit("sell first | result; sell first | result; sell second | result");
    // One crash comes after two calls were answered, and in the middle of one that has charged.
    until("the third call began", || {
        lab.path("a/calls").exists() && lab.read("a/calls").contains("second")
    });
    host.crash();
    assert_eq!(balance(&host), 67);
    lab.write("a/open", "");
    host.start();
    host.ssh(&format!("wait {id}")).ok().prints("first 1\nfirst 1\nsecond 2\n");
    assert_eq!(balance(&host), 67);
    let calls = lab.read("a/calls");
    let calls: Vec<&str> = calls.lines().collect();
    assert!(calls.len() == 4 && calls[0] != calls[1] && calls[2] == calls[3], "{calls:?}");
}

#[test]
fn fifty_agents_at_once_count_and_spend_and_the_sums_are_right() {
    let (lab, gate) = (Lab::new(), Gate::new());
    let settings = service(&lab, "spend", "echo paid", "cost = 3")
        + "[variable.count]\naccess = 'writable'\nvalue = 0";
    let host = lab
        .build_host("a")
        .settings(&settings)
        .tier(&format!("services = ['spend']\n{}", gate.tier()))
        .start();
    host.dago(&["credits", "add", "sender/key.pub", "121"]).ok();
    let add = "until n=$(var get count); var set count $((n + 1)) --if $n; do :; done";
    lab.agent("agent", &format!("{}; {add}; spend 2>/dev/null; {add}", gate.wait()));
    let ids: Vec<String> =
        (0..50).map(|_| lab.dago(&["send", "-d", "a", "agent"]).line()).collect();
    gate.await_callers(50);
    gate.open();
    let paid =
        ids.iter().filter(|id| lab.dago(&["wait", "-q", id]).ok().stdout == "paid\n").count();
    host.dago(&["var", "get", "count"]).prints("100\n");
    assert_eq!((paid, balance(&host)), (40, 1));
}

#[test]
fn a_charge_whose_call_was_never_answered_is_given_back() {
    let lab = Lab::new();
    let settings = service(&lab, "sell", "touch began; exec sleep 60", "cost = 7");
    let mut host = lab.build_host("a").settings(&settings).tier("services = ['sell']").start();
    host.dago(&["credits", "add", "sender/key.pub", "10"]).ok();
    let id = host.submit("[ $DAGO_ATTEMPT = 2 ] || sell");
    until("the call began", || lab.path("a/began").exists());
    host.crash();
    assert_eq!(balance(&host), 3);
    host.start();
    host.ssh(&format!("wait {id}")).ok();
    until("it was given back", || balance(&host) == 10);
}
