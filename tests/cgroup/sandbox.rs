//! Sandboxes whose commands each have a cgroup.

use dago_tests::{Lab, until};
use serde_json::json;

use crate::{delegated, jails, system, turn};

#[test]
fn a_limit_kills_one_command_of_a_sandbox_on_a_host() {
    let (_turn, lab) = (turn(false), Lab::new());
    let _host = delegated(&lab, "a", "sandboxes = 1");
    let w = lab.sandbox("--host a --memory 64M --cpu 0.9 --pids 30");
    w.assert_verdicts_hit_one_command();
    let own = "cd /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup); cat memory.max cpu.max";
    w.exec("", own).ok().prints("67108864\n90000 100000\n").reports("missing", json!([]));
    let forks = "exec sh -c 'for i in $(seq 40); do sleep 60 & done'";
    w.exec("", forks).fails().reports("limits_hit", json!(["pids"]));
    w.exec("", "echo a command still starts").ok();
    assert!(lab.dago(&["--home", "a", "ps", "--json"]).json()[0]["pids"].as_u64() > Some(20));
    w.remove().ok();
    assert_eq!(jails(), [""; 0]);

    let w = lab.sandbox("--host a");
    w.leave_sleeper(901);
    lab.sandbox_supervisors()[0].kill();
    w.exec("", "true").exits(125).says("supervisor was killed");
    assert_eq!(jails(), [""; 0]);
}

#[test]
fn a_sandbox_outlives_the_login_that_made_it() {
    let (_turn, lab) = (turn(true), Lab::new());
    let settings =
        format!("UsePAM yes\nForceCommand none\nSetEnv HOME={}", lab.folder("home").display());
    let mut login =
        lab.build_host("b").sshd(&settings).under(&["systemd-run", "--wait"]).as_root().start();
    let mut host = system(&lab, "a", "sandboxes = 1");
    let sandboxes = ["", "--host a", "--host b --bootstrap"]
        .map(|options| lab.sandbox(&format!("{options} --memory 32M")));
    // Its sessions end with their connections, and their scopes are stopped.
    login.stop();
    host.stop();
    std::process::Command::new("systemctl").args(["stop", "session-c*.scope"]).status().unwrap();
    login.start();
    host.start();
    for w in sandboxes {
        let hog = w.exec("", "head -c 60M /dev/zero | tail >/dev/null").exits(137);
        hog.reports("reason", "memory").reports("missing", json!([]));
        w.remove().ok();
    }
    until("the jails' cgroups went", || jails().is_empty());
}

#[test]
fn files_on_disk_are_no_memory_and_a_root_is_held_to_the_same_limits() {
    let (_turn, lab) = (turn(true), Lab::new());
    lab.bash("mkdir -p root/bin; for program in sh head tail; do cp --parents $(ldd /bin/$program | grep -o '/[^ ]*') /bin/$program root; done
              tar -C root -cf small.tar .; dago image import small.tar").ok();
    let run = |script| {
        lab.dago_run(&[
            "--image", "small", "--root", "--disk", "120M", "--memory", "32M", "--", "sh", "-c",
            script,
        ])
    };
    run("head -c 80M /dev/zero >/file").ok().reports("missing", json!([]));
    run("head -c 80M /dev/zero >/file; head -c 80M /dev/zero >file")
        .exits(137)
        .reports("reason", "disk");
    run("head -c 80M /dev/zero | tail").exits(137).reports("reason", "memory");
}
