//! `dago host drain` and `undrain`.

use dago_tests::{Gate, Lab, Run};

#[test]
fn a_drained_host_refuses_arrivals_and_finishes_what_it_has() {
    let (lab, gate) = (Lab::new(), Gate::new());
    let host = lab.build_host("a").settings("max_agents = 1").tier(&gate.tier()).start();
    let (running, queued) = (host.submit(&gate.wait()), host.submit("result had waited"));
    gate.await_callers(1);
    let mut dago = lab.command("dago");
    let drain =
        dago.args(["--home", "a", "host", "drain", "--wait", "--reason", "new\x1b[2J disk"]);
    let mut drain = drain.start().hear("2 running or queued");

    let late = lab.agent("late", "echo ran");
    host.feed("run", &late).refuses("drained for maintenance").says("disk").never_says("\x1b");
    lab.client("scp", "sender").args(["late.tar", "a:"]).run().fails();
    host.dago(&["ps"]).ok().says("drained").never_says("\x1b");
    assert_eq!(host.ssh("info --json").json()["draining"]["reason"], "new\x1b[2J disk");
    assert_eq!(host.status(&running)["state"], "running");
    assert!(drain.child.try_wait().unwrap().is_none());

    gate.open();
    drain.wait().ok();
    assert_eq!(host.status(&queued)["state"], "ended");
    host.ssh(&format!("wait {queued}")).ok().prints("had waited\n");
    host.dago(&["host", "undrain"]).ok().says("takes agents again");
    host.feed("run", &late).ok().prints("ran\n");
    host.dago(&["host", "undrain"]).ok().says("was not drained");
}

#[test]
fn an_agent_that_can_wait_gets_in_once_the_drain_is_over() {
    let lab = Lab::new();
    let (a, b) = (lab.host("a", ""), lab.host("b", ""));
    b.dago(&["host", "drain"]).ok();
    let id = a.submit("[ $DAGO_HOP = 1 ] || go b || go --wait 5m b; result on $DAGO_HOST");
    a.await_state(&id, "parked");
    a.dago(&["ps"]).ok().says("parked").says("b is drained");
    b.dago(&["host", "undrain"]).ok();
    a.ssh(&format!("wait {id}")).ok().prints("on b\n").says("b is drained");
}

#[test]
fn a_home_that_is_no_host_is_not_taken_for_one() {
    let lab = Lab::new();
    for words in [&["host", "drain"][..], &["host", "undrain"], &["ps"]] {
        lab.dago(words).refuses("there is no host in");
    }
    assert!(!lab.path("sender").exists());
    lab.dago(&["host", "drain", "--reason", &"x".repeat(201)]).refuses("200 characters");
}
