//! `dago-run -- COMMAND`: the jail as a grader uses it.

use dago_tests::{Lab, Run};
use serde_json::Value;

#[test]
fn standard_input_and_output_pass_through_unchanged() {
    let bytes: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(3 << 20).collect();
    let ran = Lab::new().command("dago-run").args(["-q", "--", "cat"]).feed(&bytes).ok();
    assert!(ran.bytes == bytes && ran.stderr.is_empty());
}

#[test]
fn the_report_tells_a_crash_from_exit_139() {
    let lab = Lab::new();
    lab.jail(&[], "exit 139").exits(139).reports("reason", "exit").reports("signal", Value::Null);
    lab.jail(&[], "kill -SEGV $$").exits(139).reports("reason", "signal").reports("signal", 11);
    lab.jail(&[], "exit 124").reports("reason", "exit").reports("exit_status", 124);
    lab.dago_run(&["--", "no-such-program"]).exits(127).says("no-such-program");
}

#[test]
fn the_report_has_every_key_of_the_design() {
    let report = Lab::new().jail(&[], "true").ok().report;
    let keys = "id host uid reason exit_status signal limits_hit cpu_seconds peak_memory_bytes wall_seconds missing never_started";
    assert!(keys.split(' ').all(|key| report.get(key).is_some()), "{report}");
}

#[test]
fn out_gets_only_the_regular_files_that_were_made_or_changed() {
    let lab = Lab::new();
    for name in ["same", "data/edited", "data/kept"] {
        lab.write(name, "old");
    }
    let script = "printf new >data/edited; mkdir -p a/b; cat same >a/b/made; ln -s /etc/passwd link; ln -s same inner; mkfifo fifo";
    lab.jail(&["--in", "same", "--in", "data", "--out", "out"], script).ok();
    lab.bash("cd out; find . ! -type d | sort; cat data/edited a/b/made")
        .prints("./a/b/made\n./data/edited\nnewold");
    assert_eq!(lab.read("data/edited"), "old");
}

#[test]
fn out_follows_no_link_that_is_there_already() {
    let lab = Lab::new();
    lab.write("precious/file", "mine");
    lab.bash("mkdir out; ln -s ../precious out/folder; ln -s ../precious/file out/file").ok();
    lab.jail(&["--out", "out"], "echo theirs >file").ok();
    lab.jail(&["--out", "out"], "mkdir folder; echo theirs >folder/file")
        .refuses("is not a folder");
    assert_eq!(
        (lab.read("precious/file"), lab.read("out/file")),
        ("mine".into(), "theirs\n".into())
    );
}

#[test]
fn files_come_out_of_a_run_that_met_a_limit() {
    let lab = Lab::new();
    lab.jail(&["--out", "out", "--max-output", "1K"], "echo so far >log; head -c 1M /dev/zero")
        .exits(137);
    assert_eq!(lab.read("out/log"), "so far\n");
}

#[test]
fn arguments_and_variables_stay_text() {
    let text = "a 'b' \"$(c)\" `d`\n*";
    let ran = Lab::new().dago_run(&[
        "--env",
        &format!("V={text}"),
        "--",
        "sh",
        "-c",
        "printf %s%s \"$V\" \"$0\"",
        text,
    ]);
    ran.ok().prints(&text.repeat(2));
}

#[test]
fn a_sparse_file_beyond_the_storage_costs_no_other_file() {
    let lab = Lab::new();
    let ran =
        lab.jail(&["--out", "out"], "truncate -s 1G large; echo text >small; exit 3").exits(3);
    ran.says("left behind large").reports("limits_hit", vec!["storage"]);
    lab.bash("ls out").prints("small\n");
}

#[test]
fn the_report_tells_a_program_that_never_started_from_one_that_exits_with_127() {
    let lab = Lab::new();
    lab.jail(&[], "exit 127").exits(127).reports("never_started", false).reports("message", ());
    for (program, status, why) in
        [("nope", 127, "has no program nope"), ("/tmp", 126, "Permission denied")]
    {
        let ran = lab.dago_run(&["--", program]).exits(status).reports("never_started", true);
        assert!(ran.report["message"].as_str().unwrap().contains(why), "{}", ran.report);
        assert_eq!(ran.stderr.matches(why).count(), 1, "{}", ran.stderr);
    }
}

#[test]
fn a_refusal_has_never_started_wherever_it_is_made() {
    let lab = Lab::new();
    let _host = lab.host("a", "");
    for line in [
        "dago-run --in absent",
        "dago-run --share /absent",
        "dago-run --out /proc/absent",
        "dago send -n a --in absent",
        "dago send -n a --memory 1T",
    ] {
        lab.bash(&format!("{line} --report r.json -- true")).exits(125);
        assert_eq!(lab.read_json("r.json")["never_started"], true, "{line}");
    }
}

#[test]
fn a_newcomers_slips_are_answered_with_their_fixes() {
    let lab = Lab::new();
    ["run.sh", "one/same", "two/same"].iter().for_each(|file| drop(lab.write(file, "echo ran")));
    lab.dago_run(&["--in", "run.sh", "--", "run.sh"]).exits(127).says("write ./run.sh");
    lab.dago_run(&["--in", "run.sh", "--", "./run.sh"]).exits(126).says("chmod +x");
    lab.jail(&["--in", "one/.", "--in", "two/."], "true").refuses("already has a same");
    let ran = lab.bash("dago-run --report absent/r.json -- true").exits(125);
    assert_eq!(ran.stderr.matches("can't write").count(), 1, "{}", ran.stderr);
}
