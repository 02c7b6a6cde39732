//! What it costs to check mechanisms, and to enforce them.

use std::time::Instant;

use dago_tests::Lab;

const RUNS: usize = 5;

fn median(mut measure: impl FnMut() -> f64) -> f64 {
    let mut all: Vec<f64> = (0..RUNS).map(|_| measure()).collect();
    all.sort_by(f64::total_cmp);
    all[RUNS / 2]
}

/// 25 pairs of an order and a restart. With `shared`, one event that every order has joins them
/// into one automaton that is too large to search to its end.
fn policy(shared: &str) -> String {
    let pair = |at| {
        format!(
            "[[mechanism]]\nname = 'order{at}'\nexpect = '(open{at} (read{at} write{at} {shared})* close{at})*'
otherwise = 'return'\n[[mechanism]]\nname = 'restart{at}'\non = 'read{at}'
after = 'open{at} read{at} read{at}'\ndo = ['invoke close{at}', 'invoke open{at}']\n"
        )
    };
    (0..25).map(pair).collect()
}

fn check(lab: &Lab, name: &str, policy: &str) {
    lab.write("policy.toml", policy);
    let mut findings = serde_json::Value::Null;
    let time = median(|| {
        let start = Instant::now();
        let ran = lab
            .command("dago")
            .args(["policy", "check", "--json", "policy.toml"])
            .output()
            .unwrap();
        let time = start.elapsed().as_secs_f64() * 1e3;
        assert_eq!(ran.status.code(), Some(1), "{ran:?}");
        findings = serde_json::from_slice(&ran.stdout).unwrap();
        time
    });
    let findings = findings["findings"].as_array().unwrap();
    let possible = findings.iter().filter(|one| one["possible"] == true).count();
    println!(
        "{name:44}{time:8.1} ms   {} findings, {possible} of them \"possible\"",
        findings.len()
    );
}

/// `rule` is the lines of the one mechanism, if there is any.
fn event(lab: &Lab, name: &str, rule: &str, calls: u32) {
    let tier = match rule {
        "" => String::new(),
        rule => format!("mechanisms = ['m']\n[[mechanism]]\nname = 'm'\n{rule}"),
    };
    lab.write(
        "rules/host.toml",
        format!("waive = ['cgroup']\naudit.syslog = ''\n[tier.default]\n{tier}"),
    );
    let program = format!(
        "import os, time\nstart = time.perf_counter()\nfor _ in range({calls}): assert os.getpgid(0) > 0
print((time.perf_counter() - start) * 1e6 / {calls})"
    );
    let time = median(|| lab.python(&["--home", "rules"], &program).line().parse().unwrap());
    println!("{name:44}{time:8.1} µs");
}

pub fn main(lab: &Lab) {
    println!("\n`dago policy check` on 50 mechanisms, start to exit, median of {RUNS}");
    check(lab, "25 interfering pairs", &policy(""));
    check(lab, "the same, all sharing one event", &policy("| tick"));
    println!("\nOne system call of a Python program, median of {RUNS} means");
    event(lab, "no mechanism", "", 20_000);
    event(lab, "enforced", "on = 'sys:getpgid'\nafter = 'sys:chroot'\ndo = 'return'", 20_000);
    let counted = "on = 'sys:getpgid'\nwhen = 'count(sys:getpgid) > 1000'\ndo = 'return'";
    event(lab, "enforced, with new state to flush each time", counted, 500);
}
