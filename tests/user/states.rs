//! The limits and `kill` hold whatever PID 1, the home or the next host is doing.

use std::net::TcpListener;
use std::process::Stdio;

use dago_tests::{Gate, Lab, Run, Running, eventually, jail_of, until};
use rustix::process::Signal;

#[test]
fn nothing_that_an_agent_plants_in_its_home_holds_pid_1_or_leads_it_elsewhere() {
    let lab = Lab::new();
    let run = |code: &str| {
        lab.write("agent.sh", code);
        lab.dago_run(&["-q", "--wall-time", "60s", "agent.sh"])
    };
    run("mkfifo .agent.data.new; setdata a b; getdata a").ok().prints("b\n");
    run("echo mine >/tmp/f; ln -s /tmp/f .agent.data.new; setdata a b; cat /tmp/f")
        .ok()
        .prints("mine\n");
    for plant in ["mkfifo", "ln -s /tmp/f", "ln -s /proc/self/comm", "mkdir"] {
        let code = format!(
            "echo a=b >/tmp/f; {plant} agent.data; {plant} agent.result
             getdata a || setdata a c || result x || cat /tmp/f /proc/1/comm; rm -r agent.data agent.result"
        );
        run(&code)
            .ok()
            .prints("a=b\ndago-shim\n")
            .says("can't read agent.data")
            .says("can't add to agent.result");
    }
}

/// Starts an agent that runs `then` once its PID 1 has been stopped from outside.
fn with_stopped_init(lab: &Lab, options: &[&str], then: &str) -> Running {
    let gate = Gate::new();
    lab.write("agent.sh", format!("{}; {then}", gate.wait()));
    lab.write("sender/host.toml", format!("waive = ['cgroup']\n[tier.default]\n{}", gate.tier()));
    let running =
        lab.command("dago-run").args(options).args(["--report", "r.json", "agent.sh"]).start();
    gate.await_callers(1);
    jail_of(running.child.id() as i32)[0].signal(Signal::STOP);
    gate.open();
    running
}

#[test]
fn a_pid_1_that_stands_still_puts_off_no_limit() {
    let lab = Lab::new();
    let hog = "(head -c 200M /dev/zero; sleep 60) | tail; echo survived";
    with_stopped_init(&lab, &["--memory", "64M"], hog).wait().exits(137).never_says("survived");
    assert_eq!(lab.read_json("r.json")["reason"], "memory");

    let running = with_stopped_init(&lab, &["--wall-time", "5s"], "sleep 5.5; echo survived");
    running.wait().exits(124).never_says("survived").says("PID 1 does not answer");
    assert!(lab.read_json("r.json")["wall_seconds"].as_f64() >= Some(5.0));
}

#[test]
fn kill_ends_an_agent_whose_pid_1_stands_still_in_the_middle_of_packing() {
    let (lab, gate) = (Lab::new(), Gate::new());
    let (host, _next) = (lab.host("a", &gate.tier()), lab.host("b", ""));
    // It asks first and stops PID 1 afterwards, so only the order to pack is left unanswered.
    let id =
        host.submit(&format!("head -c 200M /dev/zero >big; {}; go b; echo stayed", gate.wait()));
    gate.await_callers(1);
    let jail = host.processes().iter().flat_map(|one| jail_of(one.pid)).collect::<Vec<_>>();
    gate.open();
    let packed = lab.path(&format!("a/spool/journeys/{id}/0.out.tar"));
    while !packed.metadata().is_ok_and(|found| found.len() > 0) {
        std::thread::yield_now();
    }
    jail[0].signal(Signal::STOP);
    host.ssh(&format!("kill {id}")).ok();
    host.ssh(&format!("wait {id}")).exits(137).says("killed on request").never_says("stayed");
}

#[test]
fn limits_and_kill_hold_while_the_next_host_keeps_a_hop_waiting() {
    let (lab, silent) = (Lab::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let host = lab.host("a", "");
    lab.write(
        "hosts/silent.ssh",
        format!("Host silent\nHostName 127.0.0.1\nPort {}\n", silent.local_addr().unwrap().port()),
    );
    let id = host.submit("go silent; echo stayed");
    let _held = silent.accept().unwrap();
    host.ssh(&format!("kill {id}")).ok();
    host.ssh(&format!("wait {id}")).exits(137).never_says("stayed");

    host.configure("", "wall_time = '2s'");
    host.feed("run", lab.agent("agent", "go silent; echo stayed")).exits(124).never_says("stayed");
}

#[test]
fn a_limit_holds_while_the_host_waits_for_a_lock_on_the_agents_behalf() {
    let lab = Lab::new();
    lab.write("sender/host.toml", "waive = ['cgroup']\n[variable.n]\naccess = 'writable'");
    let lock = std::fs::File::open(lab.folder("sender/variables")).unwrap();
    lock.lock().unwrap();
    lab.write("agent.sh", "echo up; var set n 1; echo survived");
    let running =
        lab.command("dago-run").args(["--wall-time", "3s", "agent.sh"]).start().hear("up\n");
    until("only PID 1 was left", || jail_of(running.child.id() as i32).len() == 1);
    drop(lock);
    running.wait().exits(124).never_says("survived");
}

#[test]
fn a_limit_that_is_met_while_the_home_is_unpacked_keeps_the_program_from_starting() {
    let lab = Lab::new();
    lab.bash("mkdir many; cd many; seq 20000 | xargs touch").ok();
    let ran = lab.jail(&["--in", "many", "--wall-time", "1ms"], "echo ran");
    ran.exits(124).prints("").reports("reason", "wall_time").reports("never_started", true);
}

#[test]
fn ctrl_z_stops_the_program_with_its_supervisor() {
    let lab = Lab::new();
    let mut command = lab.command("dago-run");
    let running =
        command.args(["--", "sh", "-c", "echo ready; read line"]).start_with(Stdio::piped());
    let mut running = running.hear("ready").signal(Signal::TSTP);
    let state = |pid| std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let supervisor = running.child.id() as i32;
    until("the supervisor stopped", || state(supervisor).contains("T (stopped)"));
    let program = eventually("the program was found", || jail_of(supervisor).pop()).pid;
    let cgroup = std::fs::read_to_string(format!("/proc/{program}/cgroup")).unwrap();
    assert!(state(program).contains("T (stopped)") || cgroup.contains("/agent"));
    running.child.stdin.take();
    running.signal(Signal::CONT).wait().exits(1);
}
