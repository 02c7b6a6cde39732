//! What `dago send --each` makes of the hosts' answers.

use dago_tests::{Lab, Ran};
use serde_json::{Value, json};

fn each(lab: &Lab, options: &str, script: &str) -> Ran {
    let words = ["send", "--each"].into_iter().chain(options.split(' '));
    lab.dago(&Vec::from_iter(words.chain(["--", "sh", "-c", script])))
}

#[test]
fn answers_come_as_json_or_once_for_all_who_gave_them() {
    let lab = Lab::new();
    let _web = lab.host("web", "");
    lab.write("hosts.ini", "n[08:11] ansible_host=web");
    let script =
        "if [ $INVENTORY_HOSTNAME = n09 ]; then echo odd >&2; exit 1; fi; printf 'same\\033\\n'";
    each(&lab, "hosts.ini -b", script)
        .exits(1)
        .prints("n[08,10-11] (3): ok\n  | same\\u{1b}\nn09 (1): exit 1\n  ! odd\n");
    lab.write("agent", "echo out; echo err >&2; result $INVENTORY_HOSTNAME");
    let ran = lab.dago(&["send", "--each", "hosts.ini", "--json", "agent"]);
    assert_eq!(ran.stderr.matches("signatures were not checked").count(), 1);
    let last = &ran.json()[3];
    assert_eq!(
        json!([last["host"], last["stdout"], last["stderr"], last["result"]]),
        json!(["n11", "out\n", "err\n", "n11\n"])
    );
    let long =
        each(&lab, "hosts.ini -l n08 --json", "yes | head -c 9000000").says("too long").json();
    assert_eq!(
        (long[0]["stdout"].as_str().unwrap().len(), &long[0]["truncated"]),
        (8 << 20, &json!(true))
    );
}

#[test]
fn only_a_host_that_could_not_run_it_is_tried_again_and_no_run_loses_anothers_files() {
    let lab = Lab::new();
    let (_up, mut down) = (lab.host("up", ""), lab.build_host("down").down());
    lab.write("hosts.txt", "up\ndown\n");
    let ran = each(&lab, "hosts.txt --out out --json", "echo 1 | tee first | grep absent").exits(1);
    let ran = ran.says("1 could not run it; 1 ran it, and it did not exit with 0");
    let lines: Value = serde_json::from_str(&ran.stdout).unwrap();
    assert_eq!(json!([lines[0]["ran"], lines[1]["ran"]]), json!([true, false]));
    assert_eq!(lab.read("out/failed.txt"), "down\n");

    lab.write("out/unfinished.txt", "0123\n");
    each(&lab, "hosts.txt -l up --out other", "true").ok();
    lab.bash("cp out/*.txt other").ok();
    each(&lab, "hosts.txt -l up --out other", "true").ok();
    lab.bash("cat other/*.txt").prints("down\n0123\n");

    down.start();
    each(&lab, "out/failed.txt --out out", "true").ok();
    each(&lab, "out/failed.txt --out out", "true").ok().prints("").says("nothing to do");
    assert!(!lab.path("out/down/earlier").exists());
    each(&lab, "hosts.txt --out out", "echo 2 >second").ok();
    lab.bash("cd out/up; ls files earlier/1/files")
        .prints("earlier/1/files:\nfirst\n\nfiles:\nsecond\n");
    each(&lab, "hosts.txt --out out --overwrite", "echo 3 >third").ok();
    lab.bash("cd out/up; ls files earlier").prints("earlier:\n1\n\nfiles:\nthird\n");
}

#[test]
fn a_tilde_in_a_share_is_the_home_there() {
    let lab = Lab::new();
    lab.write("there/logs/a", "remote\n");
    let _web = lab
        .build_host("web")
        .sshd(&format!("ForceCommand none\nSetEnv HOME={}", lab.at("there")))
        .start();
    lab.bash("dago send -q --bootstrap web --share '~/logs:/logs' -- cat /logs/a")
        .prints("remote\n");
    lab.bash("dago send --bootstrap web --share ~/no-logs -- true")
        .refuses("write --share '~/no-logs' in quotes");
}
