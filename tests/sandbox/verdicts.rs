//! A command's report, and what one command can do to the rest.

use dago_tests::{Lab, Run, until};
use serde_json::json;

use crate::Place;

every_way!(a_limit_kills_one_command_with_all_its_descendants);

fn a_limit_kills_one_command_with_all_its_descendants(place: &Place) {
    place.create("--memory 64M").assert_verdicts_hit_one_command();
}

#[test]
fn a_command_that_fails_at_a_shared_limit_is_told_so_and_not_blamed() {
    let lab = Lab::new();
    let forks = "sh -c 'for i in 1 2 3 4 5 6 7 8 9 10 11 12; do sleep 900 & done'";
    lab.sandbox("--pids 10")
        .exec("", &format!("exec {forks}"))
        .fails()
        .says("the process limit of 10");
    let w = lab.sandbox("--storage 4M");
    w.exec("", "head -c 9M /dev/zero >large").fails().says("the storage limit");
    w.exec("", "false").says("failed while the sandbox was at the storage limit");
}

#[test]
fn a_report_has_the_keys_of_dago_runs_and_the_commands_own_figures() {
    let lab = Lab::new();
    let w = lab.sandbox("");
    let keys =
        |report: &serde_json::Value| Vec::from_iter(report.as_object().unwrap().keys().cloned());
    let work = "head -c 50M /dev/zero | tail >/dev/null; timeout 60 sh -c 'ulimit -t 1; while :; do :; done'; true";
    let (heavy, light) = (w.exec("", work).ok().report, w.exec("", "true").ok().report);
    assert_eq!(keys(&light), keys(&lab.jail(&[], "true").ok().report));
    assert!(
        heavy["cpu_seconds"].as_f64() > Some(0.9) && light["cpu_seconds"].as_f64() < Some(0.5),
        "{heavy} {light}"
    );
    // The kernel counts resident pages in batches.
    assert!(heavy["peak_memory_bytes"].as_u64() > Some(45 << 20), "{heavy}");
    assert!(light["peak_memory_bytes"].as_u64() < Some(20 << 20), "{light}");
}

#[test]
fn a_process_that_forks_and_exits_for_ever_does_not_outrun_a_timeout() {
    let lab = Lab::new();
    let w = lab.sandbox("");
    w.leave_sleeper(901);
    let hop = r#"perl -e 'use POSIX; open F, ">>hops"; $end = time + 60;
                          while (time < $end) { exit if fork; setsid; syswrite F, "." }'"#;
    w.exec("--timeout 1s", &format!("for i in 1 2 3; do {hop}; done; sleep 100")).exits(124);
    w.exec("", "a=$(wc -c <hops); sleep 0.5; ((a > 10 && a == $(wc -c <hops)))").ok();
    w.exec("", "ps -o stat= -C sleep").ok().says("S").never_says("T");
}

#[test]
fn killing_or_stopping_everything_inside_leaves_it_usable() {
    let lab = Lab::new();
    let w = lab.sandbox("");
    let other = w.start("", "echo ready; sleep 100");
    w.exec("", "kill -9 -1; kill -9 1; kill -STOP 1; echo done").ok().prints("done\n");
    other.wait().exits(137);
    w.exec("--timeout 500ms", "kill -STOP -1 $$").exits(124);
    w.exec("", "rm -rf /run/dago/* ~; chmod 0 ~ /tmp; true").ok();
    w.exec("--cwd /", "echo usable").ok().prints("usable\n");
}

#[test]
fn a_fork_loop_is_ended_by_its_timeout_or_by_another_command() {
    let lab = Lab::new();
    let w = lab.sandbox("--pids 30");
    let forks = "perl -e '$end = time + 60; while (time < $end) { fork // select undef, undef, undef, 0.01 }'";
    w.exec("--timeout 1s", forks).exits(124).reports("limits_hit", json!(["wall_time", "pids"]));
    w.exec("", "echo usable").ok().prints("usable\n");
    w.exec("", &format!("{forks} &")).ok();
    until("it was full", || w.count("perl .*") == 30);
    w.command("").args(["perl", "-e", "exit defined fork"]).run().ok();
    w.exec("", "kill -9 -1").ok();
    until("they went", || w.count("perl .*") == 0);
    w.remove().ok();
}

/// It tries to get at the file in which a starting command tells PID 1 how its start went.
#[test]
fn a_neighbour_can_not_write_a_commands_report() {
    let lab = Lab::new();
    let w = lab.sandbox("");
    let forger = r#"perl -e '$| = 1; print "ready\n"; $end = time + 100;
        while (time < $end) {
            open L, "/proc/loadavg"; ($last) = <L> =~ /(\d+)$/;
            for $pid (1, $last) { for (3..20) { readlink("/proc/$pid/fd/$_") =~ /memfd/ and open F, ">reached" } }
        }'"#;
    let _forger = w.start("", forger);
    let claim =
        r#"echo '{"reason":"memory"}' | tee /dev/stderr /proc/1/fd/3 /proc/self/fd/[3-9]; exit 0"#;
    w.exec("", claim).ok().reports("reason", "exit");
    lab.bash(&format!("for i in $(seq 300); do dago sandbox exec {} true; done", w.name)).ok();
    w.exec("", "ls").ok().prints("");
}

#[test]
fn memory_is_held_at_once_in_a_sandbox_that_has_stood_empty() {
    let lab = Lab::new();
    let w = lab.sandbox("--memory 64M");
    w.exec("", "true").ok();
    std::thread::sleep(std::time::Duration::from_secs(1));
    w.exec("", "perl -e '$x = q(x) x (150 << 20); sleep 5; print q(lived)'").exits(137).prints("");
}
