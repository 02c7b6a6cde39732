//! `ls`, `status`, `wait`, `fetch`, `kill`, `rm` and `trail`, with `dago` and with stock ssh.

use dago_tests::{Gate, Lab, Run};

#[test]
fn the_start_of_an_id_follows_an_agent_wherever_it_is() {
    let (lab, gate) = (Lab::new(), Gate::new());
    let hosts = ["a", "b"].map(|name| lab.host(name, &gate.tier()));
    lab.agent(
        "tour",
        &format!(
            "echo $DAGO_HOST | tee made; [ $DAGO_HOP = 1 ] || go b; {}; result done",
            gate.wait()
        ),
    );
    let id = lab.dago(&["send", "--detach", "a", "tour"]).line();
    let prefix = &id[..5].to_uppercase();
    gate.await_callers(1);
    for listed in [
        lab.dago(&["ls", "--json"]).json()[0].take(),
        lab.dago(&["status", prefix, "--json"]).json(),
    ] {
        assert_eq!([&listed["id"], &listed["state"], &listed["host"]], [&*id, "running", "b"]);
    }
    lab.dago(&["fetch", prefix]).refuses("has not ended");
    lab.dago(&["rm", prefix]).refuses("has not ended");
    gate.open();
    lab.dago(&["wait", prefix]).ok().prints("a | a\nb | b\ndone\n");
    lab.dago(&["fetch", prefix, "--out", "out"]).ok();
    assert_eq!(lab.read("out/made"), "b\n");
    hosts[1].ssh(&format!("wait {prefix}")).ok().prints("a\nb\ndone\n");
    lab.dago(&["rm", prefix]).ok();
    assert!(hosts.iter().all(|host| host.spool("journeys").is_empty()));
    lab.dago(&["status", prefix]).refuses("no journey");
}

#[test]
fn kill_ends_an_agent_that_is_running_queued_or_parked() {
    let (lab, gate) = (Lab::new(), Gate::new());
    let a = lab.host("a", "");
    let b = lab.build_host("b").settings("max_agents = 1").tier(&gate.tier()).start();
    let _down = lab.build_host("down").down();
    let running = a.submit(&format!("[ $DAGO_HOP = 1 ] || go b; result so far; {}", gate.wait()));
    gate.await_callers(1);
    let (queued, parked) =
        (a.submit("[ $DAGO_HOP = 1 ] || go b; echo ran"), a.submit("go --wait 1h down"));
    dago_tests::until("it was queued on b", || {
        b.spool("tickets").iter().any(|name| name.ends_with("queued"))
    });
    a.await_state(&parked, "parked");
    for (id, result) in [(queued, ""), (parked, ""), (running, "so far\n")] {
        a.ssh(&format!("kill {id}")).ok();
        a.ssh(&format!("wait {id}")).exits(137).prints(result);
        assert_eq!(a.status(&id)["report"]["reason"], "killed");
    }
}

#[test]
fn kill_catches_an_agent_that_keeps_moving() {
    let lab = Lab::new();
    let (a, _b) = (lab.host("a", ""), lab.host("b", ""));
    let id = a.submit("[ $DAGO_HOST = a ] && go b; go a");
    dago_tests::until("it had moved", || a.status(&id)["hop"].as_u64() > Some(3));
    a.ssh(&format!("kill {id}")).ok();
    a.ssh(&format!("wait {id}")).exits(137);
}

#[test]
fn another_key_sees_and_can_do_nothing() {
    let (lab, gate) = (Lab::new(), Gate::new());
    let host = lab.host("a", &gate.tier());
    lab.write("authorized", lab.read("authorized") + &lab.identity("other"));
    let id = host.submit(&format!("{}; result secret", gate.wait()));
    host.feed("submit", "not a tar").exits(125);
    let as_other = |words: &str| lab.client("ssh", "other").args(["a", words]).run();
    let try_all = || {
        for verb in ["status", "wait", "fetch", "kill", "rm", "trail"] {
            as_other(&format!("{verb} {id}")).refuses("keeps no journey").prints("");
        }
        as_other("ls --json").ok().prints("[]\n");
    };
    try_all();
    gate.open();
    host.ssh(&format!("wait {id}")).ok().prints("secret\n");
    try_all();
}

#[test]
fn a_failed_journey_returns_its_state_output_host_and_cause() {
    let lab = Lab::new();
    let _hosts = [lab.host("a", ""), lab.host("b", "max_output = '1K'")];
    lab.agent("agent", "echo on $DAGO_HOST; result $DAGO_HOST; setdata last $DAGO_HOST; [ $DAGO_HOP = 1 ] || go b; yes | head -c 1M");
    let ran = lab.dago(&["send", "a", "agent", "--save", "end.tar", "--report", "report.json"]);
    ran.exits(137)
        .says("a | on a\nb | on b\n")
        .says("y\na\nb\n")
        .says("b: stopped at the output limit");
    let report = lab.read_json("report.json");
    assert_eq!([&report["host"], &report["reason"]], ["b", "output"]);
    assert_eq!(lab.dago(&["inspect", "end.tar", "--json"]).json()["data"]["last"], "b");
}

#[test]
fn wait_goes_on_from_where_it_was_after_a_host_comes_back() {
    let (lab, gate) = (Lab::new(), Gate::new());
    let (a, mut b) = (lab.host("a", ""), lab.host("b", &gate.tier()));
    lab.agent(
        "agent",
        &format!("[ $DAGO_HOP = 1 ] || go b; echo before; {}; echo after", gate.wait()),
    );
    let sender = lab.command("dago").args(["send", "a", "agent"]).start().hear("before");
    b.stop();
    let sender = sender.hear("trying again");
    assert_eq!(a.ssh("ls --json").json()[0]["state"], "unreachable");
    gate.open();
    b.start();
    sender.wait().ok().prints("b | before\nb | after\n");
}

#[test]
fn the_trail_lists_each_visit_and_an_agents_text_stays_text() {
    let lab = Lab::new();
    let (a, _b) = (lab.host("a", ""), lab.host("b", ""));
    lab.write("agent/agent.toml", r#"name = "<script>x</script>\u001b[2J\nforged""#);
    lab.agent("agent", r"printf '\033[2J\rb | forged\n'; [ $DAGO_HOP = 1 ] || go b");
    let id = lab.dago(&["send", "-d", "a", "agent"]).line();
    lab.dago(&["wait", &id]).ok().says(r"a | \u{1b}[2J\rb | forged");
    for ran in [
        lab.dago(&["ls"]),
        lab.dago(&["status", &id]),
        a.ssh("ls"),
        lab.dago(&["inspect", "agent"]),
    ] {
        ran.ok().says(r"\u{1b}[2J\nforged").never_says("\x1b");
    }
    let trail = lab.dago(&["trail", &id, "--json"]).json();
    assert_eq!(
        [&trail[0]["host"], &trail[0]["reason"], &trail[0]["to"], &trail[1]["host"]],
        ["a", "moved", "b", "b"]
    );
    assert!(
        trail[1]["cpu_seconds"].as_f64() > Some(0.0)
            && trail[1]["arrived"].as_str() > trail[0]["started"].as_str()
    );
    assert_eq!(a.ssh(&format!("trail {id}")).ok().stdout.lines().count(), 3);
    lab.dago(&["trail", &id, "--html", "page.html"]).ok();
    let page = lab.read("page.html");
    assert!(
        page.contains("&lt;script&gt;") && !page.contains("<script") && !page.contains("http://")
    );
}

#[test]
fn a_kill_that_met_a_dead_host_goes_on_with_the_next_query() {
    let (lab, gate) = (Lab::new(), Gate::new());
    let (a, mut b) = (lab.host("a", ""), lab.host("b", &gate.tier()));
    let id = a.submit(&format!("[ $DAGO_HOP = 1 ] || go b; {}", gate.wait()));
    dago_tests::until("it had left", || a.spool("tickets").is_empty());
    b.stop();
    a.ssh(&format!("kill {id}")).refuses("marked as killed as far as a");
    b.start();
    a.ssh(&format!("wait {id}")).exits(137);
}

#[test]
fn a_renewed_certificate_is_the_same_sender() {
    let lab = Lab::new();
    lab.new_key("ca");
    let host = lab.build_host("a").sshd(&format!("TrustedUserCAKeys {}", lab.at("ca.pub"))).start();
    lab.write("authorized", "");
    let certify = || lab.bash("ssh-keygen -s ca -I sender -n $USER -V -1h:+1h sender/key.pub").ok();
    certify();
    let id = host.submit("echo mine");
    certify();
    host.ssh(&format!("wait {id}")).ok().prints("mine\n");
}
