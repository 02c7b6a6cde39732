//! However a visit ends, nothing of it stays.

use dago_tests::{Lab, Run, Running, processes, until};
use rustix::process::Signal;

/// Starts a jail with a daemon in it, which the mark that comes back finds.
fn with_daemon(lab: &Lab, then: &str) -> (Running, String) {
    let number = fastrand::u32(..);
    let script =
        format!("m=600; (trap '' TERM INT HUP; setsid sleep $m.{number} &); echo up; {then}");
    let mut command = lab.command("dago-run");
    command.args(["--report", "report.json", "--", "bash", "-c", &script]);
    let (running, mark) = (
        command.start_with(std::process::Stdio::piped()).hear("up\n"),
        format!("sleep 600.{number}"),
    );
    until("the daemon ran", || !processes(&mark).is_empty());
    (running, mark)
}

#[test]
fn no_process_outlives_the_program() {
    let lab = Lab::new();
    let (mut running, daemon) = with_daemon(&lab, "cat");
    running.child.stdin.take();
    running.wait().ok();
    assert!(processes(&daemon).is_empty());
}

#[test]
fn ctrl_c_reaches_the_program_and_ends_one_that_ignores_it() {
    let lab = Lab::new();
    let (running, daemon) =
        with_daemon(&lab, "trap 'echo caught' INT; echo set; for i in {1..60}; do sleep 1; done");
    running.hear("set").signal(Signal::INT).wait().exits(130).says("caught");
    assert!(processes(&daemon).is_empty());
    assert_eq!(lab.read_json("report.json")["reason"], "killed");
}

/// A home whose range is one UID, outside the slice that the other tests use.
fn with_one_uid(lab: &Lab, offset: u32) -> u32 {
    let first = lab.bash("grep \"^$USER:\" /etc/subuid | cut -d: -f2").line();
    let uid = first.parse::<u32>().unwrap() + offset + fastrand::u32(..1000);
    lab.write("sender/host.toml", format!("uids = '{uid}-{uid}'\nwaive = ['cgroup', 'proc']"));
    uid
}

#[test]
fn with_no_uid_free_a_local_run_is_refused() {
    let lab = Lab::new();
    let uid = with_one_uid(&lab, 1000);
    let (running, _) = with_daemon(&lab, "cat");
    lab.write("other/host.toml", lab.read("sender/host.toml"));
    lab.jail(&["--home", "other"], "true").refuses("no UID is free").reports("reason", "refused");
    running.signal(Signal::TERM).wait().exits(143);
    lab.jail(&["--home", "other"], "true").ok().reports("uid", uid);
}

#[test]
fn sigkill_of_the_supervisor_ends_the_jail_and_frees_its_uid() {
    let lab = Lab::new();
    let uid = with_one_uid(&lab, 2000);
    let (mut running, daemon) =
        with_daemon(&lab, "read; kill -STOP 1 -1; rm -rf /run/dago/*; echo meddled; sleep 600");
    running.child.stdin.take();
    running.hear("meddled").signal(Signal::KILL).wait();
    until("the daemon ended", || processes(&daemon).is_empty());
    lab.jail(&[], "true").ok().reports("uid", uid);
}

#[test]
fn a_reader_that_has_seen_enough_ends_the_program() {
    Lab::new().bash("dago-run -q -- yes | head -n 1; echo ${PIPESTATUS[0]}").prints("y\n141\n");
}
