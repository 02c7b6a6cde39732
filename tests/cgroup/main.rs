//! The limits that cgroup v2 holds. This suite runs as root in the guest of tests/guest/, since it
//! starts units and changes the account's lingering.

mod doctor;
mod package;
mod sandbox;

use std::process::Command;
use std::sync::{Mutex, MutexGuard};

use dago_tests::{ACCOUNT, Gate, Host, Lab, Process, Run, jail_of, until};
use rustix::process::Signal;
use serde_json::json;

/// The tests share one CPU and one account, so they take turns.
fn turn(linger: bool) -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    let verb = if linger { "enable-linger" } else { "disable-linger" };
    Command::new("loginctl").args([verb, ACCOUNT]).run().ok();
    let manager =
        format!("systemctl {} user@$(id -u {ACCOUNT})", if linger { "start" } else { "stop" });
    Command::new("sh").args(["-c", &manager]).run().ok();
    turn
}

/// An sshd that the account runs itself, in a unit with `Delegate=yes`.
fn delegated<'a>(lab: &'a Lab, name: &str, tier: &str) -> Host<'a> {
    let unit = ["systemd-run", "--wait", "--uid", ACCOUNT, "--property=Delegate=yes"];
    lab.build_host(name).settings("waive = []").tier(tier).under(&unit).as_root().start()
}

/// Root's sshd, whose logins get a session scope from logind.
fn system<'a>(lab: &'a Lab, name: &str, tier: &str) -> Host<'a> {
    let host = lab.build_host(name).settings("waive = []").tier(tier).sshd("UsePAM yes");
    host.under(&["systemd-run", "--wait"]).as_root().start()
}

/// The jails' cgroups on the whole machine.
fn jails() -> Vec<String> {
    let found = Command::new("find").args(["/sys/fs/cgroup", "-name", "jail-*"]).run();
    found.stdout.lines().map(String::from).collect()
}

fn limits_are_held(lab: &Lab, host: &Host) {
    let send = |options: &str, script: &str| {
        let mut dago = lab.command("dago");
        dago.args(["send", &host.name, "--report", "r.json", "--connect-timeout", "2m"]);
        let mut ran = dago.args(options.split(' ')).args(["--", "bash", "-c", script]).run();
        ran.report = lab.read_json("r.json");
        ran.reports("missing", json!([]))
    };
    let hog = "head -c 60M /dev/zero | tail | wc -c";
    let control = send("--memory 200M", hog).ok().report;
    assert!(control["peak_memory_bytes"].as_u64() > Some(60 << 20), "{control}");
    send("--memory 32M", hog).exits(137).reports("reason", "memory");
    send("--memory 32M", "head -c 60M /dev/zero >/tmp/file").exits(137).reports("reason", "memory");

    // It spins until the kernel has held it back 40 times, so other load changes only the time.
    let spin = "until (($(sed -n 's/^nr_throttled //p' /sys/fs/cgroup/cpu.stat) >= 40)); do
                  ((SECONDS < 120)) || exit 1; for i in {1..2000}; do :; done
                done";
    let report = send("--cpu 0.2", spin).ok().report;
    let share = report["cpu_seconds"].as_f64().unwrap() / report["wall_seconds"].as_f64().unwrap();
    // Building the jail counts as CPU time too, and under emulation that takes a while.
    assert!(share < 0.4, "{report}");

    let forks = "exec sh -c 'for i in $(seq 20); do sleep 60 & done'";
    send("--pids 30", forks).ok();
    send("--pids 10", forks).fails().reports("limits_hit", json!(["pids"]));
    send("--cpu-time 1s", "while ((SECONDS < 60)); do :; done")
        .exits(124)
        .reports("reason", "cpu_time");
    until("the jails' cgroups went", || jails().is_empty());
}

#[test]
fn limits_are_held_through_an_sshd_in_a_delegated_unit() {
    let (_turn, lab) = (turn(false), Lab::new());
    limits_are_held(&lab, &delegated(&lab, "a", ""));
}

#[test]
fn limits_are_held_through_the_systems_sshd() {
    let (_turn, lab) = (turn(true), Lab::new());
    limits_are_held(&lab, &system(&lab, "a", ""));
}

#[test]
fn the_systems_sshd_refuses_an_agent_that_would_die_at_logout() {
    let (_turn, lab) = (turn(false), Lab::new());
    let host = system(&lab, "a", "");
    host.feed("run", lab.agent("agent", "echo ran")).refuses("loginctl enable-linger").prints("");
}

#[test]
fn an_agent_hops_between_both_kinds_and_outlives_its_login() {
    let (_turn, lab, gate) = (turn(true), Lab::new(), Gate::new());
    let (a, mut b) = (delegated(&lab, "a", ""), system(&lab, "b", &gate.tier()));
    let code =
        format!("sleep 600 & [ $DAGO_HOP = 1 ] || go b; {}; result $DAGO_ATTEMPT", gate.wait());
    let id = a.submit(&code);
    gate.await_callers(1);
    b.stop();
    until("the logins ended", || {
        Command::new("loginctl").args(["--no-legend"]).run().stdout.is_empty()
    });
    b.start();
    gate.open();
    a.ssh(&format!("wait {id}")).ok().prints("1\n");
}

#[test]
fn the_kernel_shows_the_limits_and_a_killed_supervisor_leaves_no_cgroup_taken() {
    let (_turn, lab, gate) = (turn(false), Lab::new(), Gate::new());
    let host =
        delegated(&lab, "a", &format!("{}\nmemory = '64M'\ncpu = 0.5\npids = 40", gate.tier()));
    let id = host.submit(&gate.wait());
    gate.await_callers(1);
    let jail = jails().pop().unwrap();
    let read = |file: &str| std::fs::read_to_string(format!("{jail}/{file}")).unwrap_or_default();
    let limits = ["memory.max", "memory.swap.max", "cpu.max", "pids.max"].map(read);
    assert_eq!(limits, ["67108864\n", "0\n", "50000 100000\n", "41\n"]);

    host.processes().iter().for_each(Process::kill);
    until("the cgroup was empty", || !read("cgroup.events").contains("populated 1"));
    gate.open();
    host.ssh(&format!("wait {id}")).ok();
    until("the jails' cgroups went", || jails().is_empty());
}

#[test]
fn a_pid_1_that_stands_still_puts_off_no_limit_and_no_kill() {
    let (_turn, lab) = (turn(false), Lab::new());
    // The kernel kills only the hog, and the supervisor the rest at its next look.
    let hog = "head -c 60M /dev/zero | tail; sleep 200; echo survived";
    for (then, status) in
        [(hog, 137), ("while ((SECONDS < 200)); do :; done", 124), ("sleep 200", 137)]
    {
        let gate = Gate::new();
        let tier = format!("{}\nmemory = '32M'\ncpu_time = '4s'", gate.tier());
        let host = delegated(&lab, &format!("h{}", then.len()), &tier);
        let id = host.submit(&format!("{}; {then}", gate.wait()));
        gate.await_callers(1);
        host.processes()
            .iter()
            .flat_map(|one| jail_of(one.pid))
            .next()
            .unwrap()
            .signal(Signal::STOP);
        gate.open();
        if then.starts_with("sleep") {
            host.ssh(&format!("kill {id}")).ok();
        }
        host.ssh(&format!("wait {id}")).exits(status).never_says("survived");
        until("the jail's cgroup went", || jails().is_empty());
    }
}

#[test]
fn a_local_run_has_every_protection_as_root_and_as_a_user() {
    let (_turn, lab) = (turn(true), Lab::new());
    let hog =
        ["--memory", "32M", "--report", "r.json", "--", "sh", "-c", "head -c 60M /dev/zero | tail"];
    for mut command in [lab.command("dago-run"), Command::new("dago-run")] {
        command.current_dir(lab.path("")).args(hog).run().exits(137).never_says("without");
        assert_eq!(lab.read_json("r.json")["missing"], json!([]));
    }
}
