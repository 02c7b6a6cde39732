//! `dago send`, to one host and to many.

use dago_tests::{Gate, Lab, Run};
use rustix::process::Signal;

#[test]
fn a_script_and_a_command_are_sent_like_local_work() {
    let lab = Lab::new();
    let _host = lab.host("a", "");
    lab.write("hello.py", "print('from Python')");
    lab.dago(&["send", "a", "hello.py"]).ok().prints("a | from Python\n");
    lab.write("in.txt", "file ");
    let mut dago = lab.command("dago");
    dago.args([
        "send",
        "a",
        "--in",
        "in.txt",
        "--out",
        "out",
        "--env",
        "V=variable",
        "--open-files",
        "77",
        "--",
    ]);
    let ran = dago
        .args(["sh", "-c", "cat in.txt - | tee made; echo $V $(ulimit -n); exit 5"])
        .feed("input ");
    ran.exits(5).prints("file input variable 77\n");
    lab.bash("ls out; cat out/made").prints("made\nfile input ");
}

#[test]
fn options_are_requests_that_a_host_may_refuse() {
    let lab = Lab::new();
    let host = lab.host("a", "memory = '64M'");
    let send = |options: &[&str]| lab.dago(&[&["send", "a"], options, &["--", "true"]].concat());
    send(&["--memory", "65M"]).refuses("asks for memory = 65MiB, and 64MiB is granted");
    send(&["--allow-port", "4444"]).refuses("not granted");
    send(&["--share", "/etc"]).refuses("not granted");
    send(&["--keep-groups"]).refuses("not granted");
    assert!(host.spool("journeys").is_empty());
    send(&["--memory", "64M"]).ok();
}

#[test]
fn rm_leaves_nothing_on_any_host_and_one_connection_serves_all() {
    let lab = Lab::new();
    let hosts = ["a", "b"].map(|name| lab.host(name, ""));
    lab.agent("agent", "[ $DAGO_HOP = 2 ] && exit; [ $DAGO_HOP = 1 ] && go a; go b");
    for _ in 0..2 {
        lab.dago(&["send", "--rm", "a", "agent"]).ok();
    }
    assert!(hosts.iter().all(|host| host.spool("journeys").is_empty()));
    lab.dago(&["ls", "--json"]).prints("[]\n");
    assert_eq!(lab.read("hosts/b.log").matches("Accepted publickey").count(), 1);
}

#[test]
fn ctrl_c_says_how_to_come_back_and_the_agent_runs_on() {
    let (lab, gate) = (Lab::new(), Gate::new());
    let host = lab.host("a", &gate.tier());
    lab.agent("agent", &format!("echo live; {}; result done", gate.wait()));
    let sender = lab.command("dago").args(["send", "a", "agent"]).start().hear("a | live");
    let id = &host.spool("journeys")[0];
    let ran = sender.signal(Signal::INT).wait().exits(130);
    ran.says(&format!("dago wait {id}")).says(&format!("dago kill {id}"));
    gate.open();
    lab.dago(&["wait", id]).ok().prints("a | live\ndone\n");
}

#[test]
fn a_large_upload_shows_progress_only_on_a_terminal_and_arrives_whole() {
    let lab = Lab::new();
    let _host = lab.host("a", "");
    let sum = lab.bash("head -c 20M /dev/urandom >big; cksum big").ok().stdout;
    let send = "dago send a --in big -- cksum big";
    lab.bash(send).ok().prints(&sum).never_says(" of 20");
    lab.bash(&format!("script -qec '{send}' /dev/null")).ok().says(" of 20");
}

#[test]
fn a_machine_that_is_no_dago_host_is_named_as_such() {
    let lab = Lab::new();
    let _plain = lab.build_host("plain").sshd("ForceCommand none").start();
    let _chatty = lab.build_host("chatty").sshd("ForceCommand echo Welcome back").start();
    lab.dago(&["send", "plain", "--", "true"]).refuses("is not a DAGO host");
    lab.dago(&["send", "chatty", "--", "true"]).refuses("does its login shell print something");
}

#[test]
fn each_ends_in_a_table_and_a_list_to_feed_back_in() {
    let lab = Lab::new();
    let (_good, _bad, mut down) = (
        lab.host("good", ""),
        lab.host("bad", "env = {STATUS = 3}"),
        lab.build_host("down").down(),
    );
    lab.agent("agent", "echo said; result from $DAGO_HOST; exit ${STATUS:-0}");
    lab.write("hosts.txt", "\u{feff}good\r\n\r\n# the others\r\n  bad  # fails\r\ndown\r\nGOOD");
    let ran = lab.dago(&["send", "--each", "hosts.txt", "agent", "--out", "out", "--jobs", "2"]);
    let ran =
        ran.exits(1).says("good | said\n").says("good | from good\n").says("2 of 3 hosts failed");
    let table: Vec<_> =
        ran.stdout.lines().skip_while(|line| !line.starts_with("HOST")).skip(1).collect();
    let starts = ["good  ok", "bad   exit 3", "down  unreachable"];
    assert!(
        table.len() == 3 && table.iter().zip(starts).all(|(row, start)| row.starts_with(start)),
        "{table:?}"
    );
    assert_eq!(
        [lab.read("out/good/result"), lab.read("out/failed.txt")],
        ["from good\n", "down\n"]
    );
    assert_eq!(lab.read_json("out/bad/report.json")["exit_status"], 3);
    assert_eq!(lab.read_json("out/down/report.json")["reason"], "refused");

    down.start();
    lab.write("agent/agent.code", "true");
    let again = lab
        .dago(&["send", "--each", "out/failed.txt", "agent", "--out", "out", "--json"])
        .ok()
        .json();
    assert_eq!([&again[0]["host"], &again[0]["outcome"]], ["down", "ok"]);
    assert_eq!(lab.read("out/failed.txt"), "");
}

#[test]
fn each_gives_up_on_a_silent_host_at_the_connect_timeout() {
    let lab = Lab::new();
    let _host = lab.host("a", "");
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    lab.write("hosts.txt", format!("{}\n", silent.local_addr().unwrap()));
    lab.dago(&["send", "--each", "hosts.txt", "--connect-timeout", "1s", "--", "true"])
        .exits(1)
        .says("timed out");
}

#[test]
fn each_does_not_list_for_another_try_a_journey_that_goes_on() {
    let (lab, gate) = (Lab::new(), Gate::new());
    let host = lab.host("a", &gate.tier());
    lab.write("hosts.txt", "a");
    lab.agent("agent", &format!("echo live; {}", gate.wait()));
    let sender =
        lab.command("dago").args(["send", "--each", "hosts.txt", "agent", "--out", "out"]).start();
    sender.hear("live").signal(Signal::INT).wait().exits(130).says("unfinished");
    assert_eq!(
        [lab.read("out/failed.txt"), lab.read("out/unfinished.txt")],
        ["", &format!("{}\n", host.spool("journeys")[0])]
    );
    assert!(!lab.path("out/a/report.json").exists());
}

#[test]
fn the_report_is_never_an_earlier_runs() {
    let lab = Lab::new();
    let _host = lab.host("a", "");
    lab.write("out/made/file", "");
    for (script, reason) in [("true", "exit"), ("touch made", "refused")] {
        lab.dago(&["send", "a", "--report", "r.json", "--out", "out", "--", "sh", "-c", script]);
        assert_eq!(lab.read_json("r.json")["reason"], reason);
    }
}

#[test]
fn a_sender_is_not_advised_to_pass_a_flag_that_grants_nothing() {
    let lab = Lab::new();
    let _host = lab.host("a", "go = []");
    for request in [
        "--allow-port 4444",
        "--allow-service x",
        "--share /etc",
        "--image x",
        "--keep-groups",
        "--seccomp /x.json",
    ] {
        lab.bash(&format!("dago send a {request} -- true"))
            .refuses("only the owner of a can set")
            .never_says(" --");
    }
    lab.agent("agent", "go b; mail_result ada@example.org; echo >/dev/tcp/host/4444");
    let ran = lab.dago(&["send", "a", "agent"]).never_says(" --");
    ran.says("takes `go` in").says("takes `mail` in").says("takes \"4444\" among the `ports` in");
    lab.dago_run(&["agent"]).says("--allow-go").says("--allow-mail").says("--allow-port 4444");
}

#[test]
fn kill_and_rm_take_many_ids_and_go_on_past_a_wrong_one() {
    let (lab, gate) = (Lab::new(), Gate::new());
    let host = lab.host("a", &gate.tier());
    lab.agent("agent", &gate.wait());
    for program in ["dago", "ssh -F sender/ssh_config a"] {
        let [one, two] = [(); 2].map(|()| lab.dago(&["send", "-d", "a", "agent"]).line());
        lab.bash(&format!("{program} kill {one} {two}")).ok().says(&format!("{two}: killed on a"));
        lab.bash(&format!("{program} rm {one} 0123456789 {two}")).refuses("0123456789: ");
        assert!(host.spool("journeys").is_empty());
    }
}

#[test]
fn sftp_lists_what_its_session_has_uploaded() {
    let lab = Lab::new();
    let host = lab.host("a", "");
    let size = lab.agent("one", "true").len();
    let sftp = |lines: &str| lab.client("sftp", "sender").args(["-qb", "-", "a"]).feed(lines);
    sftp("@ls\n@ls -la /\n").ok().prints("");
    sftp("@put one.tar\n@put one.tar two.tar\n@ls -1\n").ok().prints("one.tar\ntwo.tar\n");
    sftp("put one.tar\nls -l\nls -l *.tar\n").ok().says(&format!(" {size} "));
    sftp("ls one.tar\n").fails().says("not found");
    assert_eq!(host.spool("journeys").len(), 3);
}
