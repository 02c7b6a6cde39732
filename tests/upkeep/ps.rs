//! `dago ps`.

use dago_tests::{Gate, Lab, Process, Run, eventually, processes, until};
use serde_json::{Value, json};

#[test]
fn running_and_queued_agents_are_shown_with_what_they_use() {
    let (lab, gate) = (Lab::new(), Gate::new());
    let settings = format!("max_agents = 2\n{}", lab.person("sender", ""));
    let host = lab.build_host("a").settings(&settings).tier(&gate.tier()).start();
    let ps = || host.dago(&["ps", "--json"]).ok().json();
    assert_eq!(ps(), json!([]));

    let mark = format!("60.{}", fastrand::u32(..));
    let hog = format!(
        "head -c 40M /dev/zero >file; sleep {mark} & while ((SECONDS < 60)); do :; done & {}",
        gate.wait()
    );
    let ids = [host.submit(&hog), host.submit(&gate.wait()), host.submit("true")];
    gate.await_callers(2);
    let agents = eventually("the hog was seen at work", || {
        Some(ps()).filter(|agents| agents[0]["cpu"].as_f64() > Some(0.0))
    });
    let column =
        |key| Value::from_iter(agents.as_array().unwrap().iter().map(|one| one[key].clone()));
    assert_eq!(column("id"), json!(ids));
    assert_eq!(column("state"), json!(["running", "running", "queued"]));
    assert_eq!(column("sender"), json!(["sender", "sender", "sender"]));
    let [hog, idle, queued] = [0, 1, 2].map(|place| &agents[place]);
    let memory = |agent: &Value| agent["memory_bytes"].as_u64().unwrap() >> 20;
    assert!((40..60).contains(&memory(hog)) && memory(idle) < 20, "{agents:#}");
    assert_eq!(hog["pids"].as_u64().unwrap(), idle["pids"].as_u64().unwrap() + 2);
    assert_eq!(hog["uid"], processes(&format!("sleep {mark}"))[0].uid);
    assert_eq!((&hog["memory_limit_bytes"], &queued["uid"]), (&json!(512 << 20), &json!(null)));
    host.dago(&["ps"]).ok().says(&ids[2]).says("MiB/512MiB");

    gate.open();
    until("none was left", || ps() == json!([]));
}

#[test]
fn watching_shows_each_change_and_a_crash_shows_as_stalled() {
    let (lab, gate) = (Lab::new(), Gate::new());
    let host = lab.host("a", &gate.tier());
    let watch = |format: &[&str]| {
        lab.command("dago").args(["--home", "a", "ps", "--watch"]).args(format).start()
    };
    let (text, lines) = (watch(&[]).hear("0 of 64 running"), watch(&["--json"]).hear("[]\n"));
    lab.write("agent/agent.toml", r#"name = "a\u001b[2Jb""#);
    let id = lab.agent("agent", &gate.wait());
    let id = host.feed("submit", id).line();
    gate.await_callers(1);
    let (text, lines) = (text.hear("1 of 64 running").hear(&id), lines.hear(&id));
    assert!(!text.output().contains('\x1b'));
    let output = lines.output();
    let line = output.lines().find(|line| line.contains(&id)).unwrap();
    assert_eq!(serde_json::from_str::<Value>(line).unwrap()[0]["id"], id);

    host.processes().iter().for_each(Process::kill);
    text.hear("stalled").hear("dago host recover");
    assert_eq!(host.recover()["resumed"], 1);
    gate.open();
    host.ssh(&format!("wait {id}")).ok();
}
