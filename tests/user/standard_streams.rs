//! What `dago` and `dago-run` read from standard input, and `-` in place of a file.

use dago_tests::Lab;

#[test]
fn send_with_n_leaves_its_input_to_the_loop_around_it() {
    let lab = Lab::new();
    let _host = lab.host("a", "");
    lab.bash("printf '1\\n2\\n' | while read x; do dago send -n a -- sh -c \"cat; echo $x\"; done")
        .ok()
        .prints("1\n2\n");
    lab.dago(&["send", "-n", "a", "-"]).refuses("leave out -n");
}

#[test]
fn each_takes_its_hosts_from_standard_input() {
    let lab = Lab::new();
    let _host = lab.host("a", "");
    lab.bash("echo a | dago send --each - -- echo hi").ok().says("a | hi\n");
}

#[test]
fn a_report_goes_to_standard_output_once_and_last() {
    let lab = Lab::new();
    let _host = lab.host("a", "");
    lab.agent("agent", "[ $DAGO_HOP = 0 ] && [ $MOVE ] && go a; result hi");
    for command in ["dago-run", "dago-run --allow-go a --env MOVE=1", "dago send a"] {
        let output = lab.bash(&format!("{command} -q --report - agent")).ok().stdout;
        let report: serde_json::Value =
            serde_json::from_str(output.strip_prefix("hi\n").unwrap()).unwrap();
        assert_eq!(report["reason"], "exit");
    }
    assert!(!lab.path("-").exists());
}

#[test]
fn an_archive_or_a_page_has_standard_output_to_itself() {
    let lab = Lab::new();
    let _host = lab.host("a", "");
    lab.agent("agent", "echo said; result kept");
    let id = lab.dago(&["send", "-d", "a", "agent"]).line();
    for command in [
        "dago-run agent",
        "dago send a agent",
        "dago wait $id",
        "dago fetch $id",
        "dago verify $id",
    ] {
        lab.bash(&format!("id={id}; {command} --save - | tar -xO agent.result"))
            .ok()
            .prints("kept\n");
    }
    assert!(lab.dago(&["trail", &id, "--html", "-"]).ok().stdout.starts_with("<!"));
    lab.bash("dago-run --out - -- true").refuses("--out takes a folder");
    lab.bash("dago-run --save - --report - -- true").refuses("can't both be -");
    assert!(!lab.path("-").exists());
}
