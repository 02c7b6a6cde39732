//! A worker has nothing of whoever started it.

use dago_tests::{Gate, Lab, Run, Running, until};

/// Moves the key of `who` into an ssh-agent, and gives `who` one that no host knows.
fn ssh_agent_with_the_key_of(lab: &Lab, who: &str) -> (Running, String) {
    let socket = lab.at("agent.socket");
    let agent = lab.command("ssh-agent").args(["-D", "-a", &socket]).start().hear("SSH_AUTH_SOCK");
    lab.bash(&format!(
        "SSH_AUTH_SOCK={socket} ssh-add {who}/key && rm {who}/key* &&
         sed -i /IdentitiesOnly/d {who}/ssh_config"
    ))
    .ok();
    lab.new_key(&format!("{who}/key"));
    (agent, socket)
}

#[test]
fn recover_lends_a_worker_neither_its_ssh_agent_nor_its_umask() {
    let (lab, gate) = (Lab::new(), Gate::new());
    let (mut a, _b) = (lab.host("a", &gate.tier()), lab.host("b", ""));
    let (_agent, socket) = ssh_agent_with_the_key_of(&lab, "a");
    let id = a.submit(&format!("[ $DAGO_HOP = 1 ] || {{ {}; go b; }}", gate.wait()));
    gate.await_callers(1);
    a.crash();
    lab.bash(&format!("umask 277; MINE=1 SSH_AUTH_SOCK={socket} dago --home a host recover")).ok();
    gate.await_callers(2);
    let is_worker = |one: &dago_tests::Process| one.command.contains("--internal-worker");
    let worker = a.processes().into_iter().find(is_worker).unwrap().pid;
    let shown = lab.bash(&format!("cat /proc/{worker}/{{environ,status}}"));
    shown.ok().says("Umask:\t0022").never_says("MINE");
    gate.open();
    a.start();
    a.ssh(&format!("wait {id}")).exits(1).says("Permission denied");
}

#[test]
fn only_a_local_run_goes_on_its_users_ssh_agent_even_once_it_is_parked() {
    let lab = Lab::new();
    let (a, mut b) = (lab.host("a", ""), lab.build_host("b").down());
    let (_agent, socket) = ssh_agent_with_the_key_of(&lab, "a");
    let with_agent = |program| {
        let mut command = lab.command(program);
        command.env("SSH_AUTH_SOCK", &socket).args(["--home", "a"]);
        command
    };
    lab.agent("agent", "[ $DAGO_HOP = 1 ] || go --wait 1h b; echo on $DAGO_HOST");
    let local = with_agent("dago-run").arg("agent").start();
    until("it was parked", || a.dago(&["ls"]).stdout.contains("parked"));
    b.start();
    local.wait().ok().says("on b");

    // Its connection is still warm.
    with_agent("dago").args(["host", "check", "b"]).run().fails().says("Permission denied");
    let other = lab.agent("other", "[ $DAGO_HOP = 1 ] || go b");
    a.feed("run", other).exits(1).says("Permission denied");
}

#[test]
fn in_a_crowd_arrivals_still_find_a_worker_that_has_died() {
    let lab = Lab::new();
    let host = lab.build_host("a").settings("max_agents = 40").start();
    lab.agent("sleeper", "#!/bin/sh\nexec sleep 300");
    let ids =
        Vec::from_iter((0..34).map(|_| lab.dago(&["send", "--detach", "a", "sleeper"]).line()));
    let worker = || host.processes().into_iter().find(|one| one.command.contains(&ids[0]));
    host.await_state(&ids[0], "running");
    worker().unwrap().kill();
    dago_tests::until("it ran again", || {
        lab.dago(&["send", "--rm", "a", "--", "true"]).ok();
        host.status(&ids[0])["detail"] == "attempt 2"
    });
    assert!(lab.path("a/spool/probed").exists());
    host.ssh(&format!("kill {}", ids.join(" "))).ok();
}
