//! Agents in agents: `dago wind`, `unwind_agent` and `agent_send`.

use dago_tests::{Gate, Lab, until};

use crate::federation;

/// Winds `inner` for host a into `outer/wound`, and puts the sender's key into `outer/key`.
fn wind(lab: &Lab, inner: &str, options: &[&str]) {
    lab.write(
        "outer/wound",
        lab.dago(&[&["wind", inner, "--for", "a"], options].concat()).ok().stdout,
    );
    lab.write("outer/key", lab.identity("sender"));
}

const UNWIND: &str = "unwind_agent --authkey \"$(cat key)\" wound";

#[test]
fn a_wound_agent_runs_in_the_outer_jail_and_does_not_travel_in_the_clear() {
    let lab = Lab::new();
    let _hosts = federation(&lab, ["a", "b"], "", "");
    lab.write("inner/agent.data", "word=hush_hush");
    lab.write("inner/file", "inner file");
    lab.agent("inner", "echo $word $(cat file) $GOLD $(cat /tmp/mark); result inside; go b");
    wind(&lab, "inner", &[]);
    lab.agent("outer", &format!("echo outer jail >/tmp/mark; {UNWIND}"));
    let ran = lab.dago(&["send", "a", "outer", "--save", "end.tar"]).exits(1);
    ran.says("a | hush_hush inner file yes outer jail\n")
        .says("b | unwind_agent: it was not wound for this host")
        .says("inside\n");
    lab.bash("grep -c hush_hush end.tar").prints("0\n");
}

#[test]
fn it_opens_only_for_its_owner_and_only_as_its_signers() {
    let lab = Lab::new();
    let _hosts = federation(&lab, ["a", "b"], "", "");
    lab.person("other", "");
    lab.write("inner.sh", "echo hush_hush");
    wind(&lab, "inner.sh", &[]);
    lab.agent("outer", UNWIND);
    let as_other = || lab.dago(&["--home", "other", "send", "a", "outer"]);
    lab.dago(&["send", "a", "outer"]).ok().prints("a | hush_hush\n");
    as_other().exits(1).says("wound for another owner").never_says("hush_hush");
    lab.agent("outer", &format!("[ $DAGO_HOST = a ] || go a; {UNWIND}"));
    lab.dago(&["send", "b", "outer", "--unsigned"])
        .exits(1)
        .says("no verified owner")
        .never_says("hush_hush");

    wind(&lab, "inner.sh", &["--owner", "other/key.pub"]);
    as_other().ok().prints("a | hush_hush\n");
    lab.write("outer/key", lab.identity("other"));
    as_other().exits(1).says("not by SHA256:").never_says("hush_hush");
    lab.bash("sed -i '4y/ABCDEFGHabcdefgh/abcdefghABCDEFGH/' outer/wound").ok();
    as_other().exits(1).says("damaged");
}

#[test]
fn a_script_in_the_callers_language_shares_its_variables() {
    let lab = Lab::new();
    let _host = lab.host("a", "");
    let tcl = "#!/usr/bin/tclsh\npackage require dago\ndago::unwind_agent -authkey [exec cat key] -crypttext [exec cat wound]\nputs $cost";
    let python = "#!/usr/bin/python3\nimport dago\ndago.unwind_agent(open('wound').read(), authkey=open('key').read())\nprint(cost)";
    let perl = "#!/usr/bin/perl\nuse dago; unwind_agent authkey => `cat key`, crypttext => scalar `cat wound`; print \"$cost\\n\"";
    lab.write("shell.sh", "echo from the shell");
    for (outer, name, inner) in [
        (tcl, "in.tcl", "set cost 5"),
        (python, "in.py", "cost = 5"),
        (perl, "in.pl", "$cost = 5;"),
    ] {
        lab.write(name, inner);
        wind(&lab, name, &[]);
        lab.agent("outer", outer);
        lab.dago(&["send", "-q", "a", "outer"]).ok().prints("5\n");
        wind(&lab, "shell.sh", &[]);
        lab.dago(&["send", "-q", "a", "outer"]).says("from the shell");
    }
}

#[test]
fn the_papers_methods_are_refused_by_name() {
    let lab = Lab::new();
    for (call, why) in [
        (
            "unwind_agent -authmethod PEM -authkey EF45 -cryptmethod RC4 -cryptkey EB48 -crypttext 9876",
            "authmethod PEM is refused",
        ),
        (
            "unwind_agent -authmethod sshsig -cryptmethod rc4 -crypttext 9876",
            "cryptmethod rc4 is refused",
        ),
        ("agent_send -to b -method {tcp port 4949} -code {}", "no method tcp port 4949; use ssh"),
    ] {
        lab.write("agent.tcl", format!("package require dago; dago::{call}"));
        lab.dago_run(&["agent.tcl"]).exits(1).says(why);
    }
}

#[test]
fn a_child_runs_while_its_parent_goes_on_and_is_followed_through_the_origin() {
    let (lab, gate) = (Lab::new(), Gate::new());
    let hosts = federation(&lab, ["a", "b", "c", "d"], "", &gate.tier());
    lab.write(
        "parent/child/agent.code",
        format!("result $DAGO_HOST $GOLD; [ $DAGO_HOST = d ] || go d; {}", gate.wait()),
    );
    // The parent's way goes on from a, so no pointer of its own leads to b any more.
    lab.agent("parent", "case $DAGO_HOP in 0) go b;; 1) agent_send c child | result; go a;; esac");
    let child = lab.dago(&["send", "a", "parent"]).line();
    gate.await_callers(1);
    assert_eq!(lab.dago(&["status", &child, "--json"]).json()["host"], "d");
    lab.person("other", "");
    lab.dago(&["--home", "other", "status", &child, "--host", "a"]).refuses("keeps no journey");
    gate.open();
    hosts[0].ssh(&format!("wait {child}")).ok().prints("c yes\nd yes\n");
    lab.dago(&["trail", &child]).ok().says("agent_send c");
    lab.dago(&["status", &child[20..]]).ok().says(&child);
    lab.write(
        "sender/host_keys",
        hosts.iter().map(|host| host.dago(&["host", "key"]).stdout).collect::<String>(),
    );
    lab.dago(&["verify", &child]).ok();
    lab.dago(&["rm", &child]).ok();
    assert!(hosts.iter().all(|host| !host.spool("journeys").contains(&child)));
}

#[test]
fn a_family_has_one_budget() {
    let lab = Lab::new();
    let [a, b] = federation(&lab, ["a", "b"], "", "max_children = 5");
    let greedy = "for i in 1 2 3 4 5 6 7 8; do agent_send b --code true; done; true";
    lab.write("parent/greedy.sh", greedy);
    lab.agent(
        "parent",
        &format!("[ $DAGO_HOP = 1 ] || {{ agent_send --children 2 b greedy.sh; go b; }}; {greedy}"),
    );
    lab.dago(&["send", "a", "parent"]).ok().says("0 are left (max_children)");
    until("all had ended", || [&a, &b, &a].iter().all(|host| host.spool("tickets").is_empty()));
    assert_eq!(b.spool("journeys").iter().filter(|id| id.len() > 20).count(), 5);
    a.configure("", "go = ['elsewhere']");
    lab.dago(&["send", "a", "parent"]).says("does not allow going to b");
}

#[test]
fn a_child_never_gets_what_its_parent_had_lost() {
    let lab = Lab::new();
    let [a, b, _c] = federation(&lab, ["a", "b", "c"], "", "");
    lab.agent(
        "parent",
        "[ $DAGO_HOP = 1 ] || go b; agent_send c --code 'result $(var get tier)' | result",
    );
    let childs_tier = || lab.dago(&["wait", &lab.dago(&["send", "a", "parent"]).line()]).line();
    assert_eq!(childs_tier(), "gold");
    b.configure(&a.entry("peer = true\ntrusted = false"), "");
    assert_eq!(childs_tier(), "default");
}

#[test]
fn a_visit_that_runs_again_sends_no_child_twice_and_loses_none() {
    let (lab, gate) = (Lab::new(), Gate::new());
    let (mut a, b) = (lab.host("a", &gate.tier()), lab.host("b", ""));
    let sends = "agent_send b --code 'result same' | result; agent_send b --code \"result $DAGO_ATTEMPT\" | result";
    let id = a.submit(&format!("{sends}; {}", gate.wait()));
    gate.await_callers(1);
    a.crash();
    gate.open();
    a.start();
    let children = a.ssh(&format!("wait {id}")).line();
    let results: String =
        children.lines().map(|child| a.ssh(&format!("wait {child}")).stdout).collect();
    assert_eq!(results, "same\n2\n");
    until("all had been handed over", || a.spool("tickets").is_empty());
    assert_eq!(b.spool("journeys").len(), 3);
}
