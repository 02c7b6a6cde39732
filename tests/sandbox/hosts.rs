//! What a host's rules mean for sandboxes.

use dago_tests::{Gate, Lab, Ran, Run, Sandbox, until};
use serde_json::Value;

use crate::names;

#[track_caller]
fn create(lab: &Lab, options: &str) -> Ran {
    lab.bash(&format!("dago sandbox create --host a {options}"))
}

#[test]
fn a_tier_must_grant_them_and_bounds_them() {
    let lab = Lab::new();
    let host = lab.host("a", "");
    create(&lab, "").exits(125).says("grants no sandboxes").says("[tier.default]");
    host.configure("", "sandboxes = 1\nrelease = 'review'");
    create(&lab, "").exits(125).says("under review");
    host.configure("", "sandboxes = 1\nmemory = '100M'");
    create(&lab, "--memory 1G").exits(125).says("100MiB");
    create(&lab, "--share /etc:/x").exits(125).says("/etc");
    create(&lab, "--tier other").exits(125).says("picks the tier by the key");
    let w = lab.sandbox("--host a");
    create(&lab, "").exits(125).says("sandboxes = 1");
    w.remove().ok();
    create(&lab, "").ok();
}

#[test]
fn only_the_key_that_made_one_sees_it_and_revoking_that_ends_it() {
    let lab = Lab::new();
    let host = lab.host("a", "sandboxes = 1");
    lab.person("eve", "");
    let w = lab.sandbox("--host a --name w");
    w.exec("", "echo mine >file").ok();
    let eve = |words: &str| lab.bash(&format!("dago --home eve sandbox {words}"));
    assert_eq!(names(&lab, "--home eve --host a"), [""; 0]);
    for words in ["exec w --host a true", "cp --host a w:file .", "rm --host a w"] {
        eve(words).exits(125).says("there is no sandbox w");
    }
    eve("create --host a --name w").ok();
    eve("exec w ls").ok().prints("");
    assert_eq!(names(&lab, "--host a"), ["w"]);

    let running = w.start("", "echo ready; sleep 100");
    host.configure(&format!("revoked = ['{}']", lab.fingerprint("sender")), "sandboxes = 1");
    running.wait().exits(137).says("revoked");
    w.exec("", "true").exits(125).says("revoked");
    until("one was left", || lab.sandbox_supervisors().len() == 1);
    eve("exec w true").ok();
}

#[test]
fn a_mistake_in_host_toml_stops_commands_and_loses_no_sandbox() {
    let lab = Lab::new();
    let host = lab.host("a", "sandboxes = 1");
    let w = lab.sandbox("--host a");
    let running = w.start("", "echo ready; sleep 3; echo survived");
    host.configure("nonsense", "");
    w.exec("", "true").exits(125).says("host.toml");
    running.wait().ok().says("survived");
    host.configure("", "sandboxes = 1");
    w.exec("", "true").ok();
    host.configure("", "");
    until("it ended", || lab.sandbox_supervisors().is_empty());
    w.exec("", "true").exits(125).says("grants no sandboxes");
}

#[test]
fn they_share_max_agents_with_agents_and_show_in_ps() {
    let (lab, gate) = (Lab::new(), Gate::new());
    let host = lab
        .build_host("a")
        .settings("max_agents = 1")
        .tier(&format!("sandboxes = 5\n{}", gate.tier()))
        .start();
    let w = lab.sandbox("--host a --name w");
    create(&lab, "").exits(125).says("max_agents = 1");
    let id = host.submit(&gate.wait());
    host.await_state(&id, "queued");
    let shown = host.dago(&["ps", "--json"]).json();
    assert_eq!(
        [&shown[0]["name"], &shown[0]["state"], &shown[1]["state"]],
        ["w", "sandbox", "queued"]
    );
    assert!(shown[0]["memory_bytes"].is_u64(), "{shown}");
    host.dago(&["kill", shown[0]["id"].as_str().unwrap()]).ok();
    w.exec("", "true").exits(125).says("ended at");
    gate.await_callers(1);
    create(&lab, "").exits(125).says("max_agents = 1");
    gate.open();
}

#[test]
fn a_drained_host_makes_no_new_one_and_waits_for_the_others() {
    let lab = Lab::new();
    let host = lab.host("a", "sandboxes = 5");
    let w = lab.sandbox("--host a");
    let drain = lab
        .command("dago")
        .args(["--home", "a", "host", "drain", "--wait"])
        .start()
        .hear("1 running");
    create(&lab, "").exits(125).says("drained for maintenance");
    w.exec("", "true").ok();
    w.remove().ok();
    drain.wait().ok();
    host.dago(&["host", "undrain"]).ok();
    create(&lab, "").ok();
}

#[test]
fn it_survives_a_dropped_connection_and_its_command_does_not() {
    let lab = Lab::new();
    let mut host = lab.host("a", "sandboxes = 1");
    let w = lab.sandbox("--host a");
    w.leave_sleeper(901);
    let running = w.start("", "echo ready; sleep 902");
    host.stop();
    running.wait().exits(125).says("stays");
    lab.dago(&["sandbox", "ls"]).ok().says(&w.name).says("unreachable");
    host.start();
    until("the command went", || w.count("sleep 902") == 0);
    assert_eq!(w.count("sleep 901"), 1);

    host.stop();
    w.remove().exits(125);
    lab.dago(&["sandbox", "rm", "--force", &w.name]).ok().says("forgotten here");
    assert_eq!(names(&lab, ""), [""; 0]);
}

#[test]
fn granted_commands_attach_mechanisms_and_the_audit_log_apply() {
    let lab = Lab::new();
    lab.write("records/all", "secret");
    let tier = format!(
        "sandboxes = 1\nservices = ['welcome']\nattach.records = '{}:/records'\nmechanisms = ['shut']\n\
         [service.welcome]\ncommand = ['/bin/echo', 'hello']\n\
         [[mechanism]]\nname = 'shut'\non = 'out'\nafter = 'attach:records'\ndo = 'return'",
        lab.at("records"),
    );
    let host = lab.host("a", &tier);
    let w = lab.sandbox("--host a --name w");
    w.exec("", "welcome you; ls /records").prints("hello you\n");
    w.exec("", "/dago/bin/go a").fails().says("this is a sandbox");
    w.exec("", "echo >/dev/tcp/127.0.0.1/9").fails().says("127.0.0.1").says("that takes");
    // A copy that has begun, and stands still at its first file.
    w.exec("", "mkdir o; head -c 40M /dev/zero >o/a; touch o/z").ok();
    let slow = "dago sandbox cp w:o - | { head -c 1 >/dev/null; echo begun; until [ -e go ]; do sleep 0.05; done; tr -d '\\0'; }";
    let begun = lab.command("bash").args(["-c", slow]).start().hear("begun");
    w.exec("", "attach records; cp /records/all copy; cp copy o/z").never_says("secret");
    lab.write("go", "");
    begun.wait().says("withheld").never_says("secret");
    w.cp("-q go :absent/x").exits(125);
    lab.dago(&["sandbox", "snapshot", "w", "loot"]).exits(125).says("watches `files`");
    w.exec("", "cat copy; cat copy >&2; exit 42").never_says("secret").says("withheld").exits(125);
    w.exec("-t", "cat copy").never_says("secret");
    w.cp(":copy .").exits(125).says("withheld");
    assert!(!lab.path("copy").exists());
    w.remove().ok();

    let log = host.dago(&["log", "--json"]).ok().stdout;
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let has = |key: &str, value: &str| {
        lines.iter().any(|line| line[key] == value && line["key"].is_string())
    };
    assert!(["arrival", "start", "end"].iter().all(|event| has("event", event)), "{log}");
    assert!(
        ["exec", "welcome", "attach", "copy_out"].iter().all(|request| has("request", request)),
        "{log}"
    );
    assert!(log.contains("welcome you; ls /records"), "{log}");
}

#[test]
fn a_login_with_no_bootstrap_is_told_from_a_host() {
    let lab = Lab::new();
    let _host = lab.build_host("a").sshd("ForceCommand none").start();
    create(&lab, "").exits(125).says("--bootstrap");
    Sandbox { lab: &lab, name: "w".into() }
        .exec("", "true")
        .exits(125)
        .says("there is no sandbox w");
}
