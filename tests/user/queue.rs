//! The queue, the spool's bounds, and recovery.

use dago_tests::{Gate, Lab, Run, until};

#[test]
fn max_agents_run_at_once_and_the_rest_in_order() {
    let (lab, gate) = (Lab::new(), Gate::new());
    let host = lab.build_host("a").settings("max_agents = 1").tier(&gate.tier()).start();
    let ids: Vec<String> = (0..5).map(|_| host.submit(&gate.wait())).collect();
    gate.await_callers(1);
    assert!(
        ids[1..].iter().all(|id| host.status(id)["state"] == "queued") && gate.heard().len() == 1
    );
    gate.open();
    gate.await_callers(5);
    assert_eq!(gate.heard(), ids.iter().map(|id| format!("{id} 0")).collect::<Vec<_>>());
}

#[test]
fn a_full_queue_refuses_and_loses_nothing() {
    let (lab, gate) = (Lab::new(), Gate::new());
    let bounds = "max_agents = 1\n[spool]\nmax_queue = 3\nmax_queue_per_sender = 2";
    let host = lab.build_host("a").settings(bounds).tier(&gate.tier()).start();
    lab.write("authorized", lab.read("authorized") + &lab.identity("other"));
    let tar = lab.agent("agent", &gate.wait());
    let ids = [(); 3].map(|()| host.feed("submit", &tar).line());
    host.feed("submit", &tar).refuses("the queue is full (max_queue_per_sender = 2)");
    let as_other = || lab.client("ssh", "other").args(["a", "submit"]).feed(&tar);
    as_other().ok();
    as_other().refuses("the queue is full (max_queue = 3)");
    gate.open();
    for id in ids {
        host.ssh(&format!("wait {id}")).ok();
    }
    host.feed("run", &tar).ok();
}

#[test]
fn a_full_spool_refuses_until_something_is_removed() {
    let lab = Lab::new();
    let host = lab
        .build_host("a")
        .settings("[spool]\nmax_size = '5M'\nmax_size_per_sender = '3M'")
        .start();
    lab.write("authorized", lab.read("authorized") + &lab.identity("other"));
    let id = host.submit("head -c 3M /dev/zero >kept");
    host.ssh(&format!("wait {id}")).ok();
    until("the visit retired", || host.spool("tickets").is_empty());
    let small = lab.agent("agent", "true");
    host.feed("run", &small).refuses("the spool is full (max_size_per_sender = 3MiB)");
    lab.client("ssh", "other").args(["a", "run"]).feed(&small).ok();
    lab.write("agent/load", vec![0; 5 << 19]);
    let large = lab.agent("agent", "true");
    lab.client("ssh", "other").args(["a", "run"]).feed(&large).refuses("(max_size = 5MiB)");
    host.ssh(&format!("rm {id}")).ok();
    host.feed("run", &large).ok();
}

#[test]
fn a_finished_journey_goes_after_its_retention_and_a_live_one_stays() {
    let (lab, gate) = (Lab::new(), Gate::new());
    let (a, _b) = (lab.host("a", ""), lab.host("b", &gate.tier()));
    let (finished, live) =
        (a.submit("true"), a.submit(&format!("[ $DAGO_HOP = 1 ] || go b; {}", gate.wait())));
    a.ssh(&format!("wait {finished}")).ok();
    gate.await_callers(1);
    assert_eq!(a.recover()["expired"], 0);
    a.configure("[spool]\nretention = '1s'", "");
    until("it expired", || a.recover().is_object() && !a.spool("journeys").contains(&finished));
    assert_eq!(a.status(&live)["host"], "b");
}

#[test]
fn recover_runs_a_cut_visit_again_from_its_arrival_state() {
    let (lab, gate) = (Lab::new(), Gate::new());
    let mut host = lab.build_host("a").settings("max_agents = 1").tier(&gate.tier()).start();
    let cut = host.submit(&format!("result attempt $DAGO_ATTEMPT; {}", gate.wait()));
    let queued = host.submit(&format!("result attempt $DAGO_ATTEMPT; {}", gate.wait()));
    gate.await_callers(1);
    host.crash();
    gate.open();
    assert_eq!(host.recover()["resumed"], 1);
    gate.await_callers(3);
    host.start();
    host.ssh(&format!("wait {cut}")).ok().prints("attempt 2\n").says("runs again");
    host.ssh(&format!("wait {queued}")).ok().prints("attempt 1\n");
}

#[test]
fn an_arrival_recovers_too_and_attempts_are_bounded() {
    let (lab, gate) = (Lab::new(), Gate::new());
    let mut host =
        lab.build_host("a").settings("[spool]\nmax_attempts = 2").tier(&gate.tier()).start();
    let id = host.submit(&gate.wait());
    for attempt in 1..=2 {
        gate.await_callers(attempt);
        host.crash();
        host.start();
        host.submit("true");
    }
    host.ssh(&format!("wait {id}")).refuses("cut the visit short 2 times");
}

#[test]
fn a_parked_agent_outlives_a_crash() {
    let lab = Lab::new();
    let (mut a, mut b) = (lab.host("a", ""), lab.build_host("b").down());
    let id = a.submit("result $DAGO_HOST; [ $DAGO_HOP = 1 ] || go --wait 1h b");
    a.await_state(&id, "parked");
    a.crash();
    b.start();
    a.recover();
    until("it reached b", || b.ssh(&format!("status {id}")).status == 0);
    b.ssh(&format!("wait {id}")).ok().prints("a\nb\n");
}

#[test]
fn a_later_format_is_named_and_left_alone() {
    let lab = Lab::new();
    let host = lab.host("a", "");
    let id = host.submit("true");
    host.ssh(&format!("wait {id}")).ok();
    let record = format!("a/spool/journeys/{id}/0.json");
    lab.write(&record, lab.read(&record).replacen("\"version\":1", "\"version\":99", 1));
    host.ssh(&format!("status {id}")).refuses("format 99, from a later DAGO");
    let request = br#"{"version":99,"ask":"list"}"#;
    let frame = [&b"m"[..], &(request.len() as u32).to_be_bytes(), request].concat();
    host.feed("dago-protocol", frame).says("this host speaks protocol 1, not 99");
}

#[test]
fn a_sender_that_overshoots_its_bound_holds_up_only_itself_and_is_told() {
    let (lab, gate) = (Lab::new(), Gate::new());
    let bounds = "max_agents = 1\n[spool]\nmax_size = '5M'\nmax_size_per_sender = '2M'";
    let host = lab.build_host("a").settings(bounds).tier(&gate.tier()).start();
    lab.write("authorized", lab.read("authorized") + &lab.identity("other"));
    let large = host.submit(&format!("{}; head -c 9M /dev/zero >kept", gate.wait()));
    let next = host.submit("echo ran");
    gate.open();
    let waiting =
        lab.client("ssh", "sender").args(["a", "wait", &next]).start().hear("waits for room");
    lab.client("ssh", "other").args(["a", "run"]).feed(lab.agent("small", "true")).ok();
    host.ssh(&format!("rm {large}")).ok();
    waiting.wait().ok().prints("ran\n");
}

#[test]
fn an_upload_is_refused_as_soon_as_it_passes_a_bound() {
    let lab = Lab::new();
    let host = lab.build_host("a").settings("[spool]\nmax_size = '5M'").start();
    lab.write("agent/load", vec![0; 20 << 20]);
    host.feed("submit", &lab.agent("agent", "true")[..10 << 20]).refuses("the spool is full");
}

#[test]
fn a_visit_whose_pid_1_is_killed_from_outside_runs_again() {
    let (lab, gate) = (Lab::new(), Gate::new());
    let host = lab.host("a", &gate.tier());
    let id = host.submit(&format!("{}; result attempt $DAGO_ATTEMPT", gate.wait()));
    gate.await_callers(1);
    let workers: Vec<i32> = host.processes().iter().map(|process| process.pid).collect();
    let shims = dago_tests::processes("dago-shim").into_iter();
    shims.filter(|shim| workers.contains(&shim.parent)).for_each(|shim| shim.kill());
    gate.await_callers(2);
    gate.open();
    host.ssh(&format!("wait {id}")).ok().prints("attempt 2\n");
}
