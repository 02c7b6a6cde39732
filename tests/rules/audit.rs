//! The audit log, what owners hear of denials, and detection.

use std::collections::BTreeSet;
use std::net::TcpListener;
use std::os::unix::net::UnixDatagram;

use dago_tests::{Lab, Run, ask, echo_server};

use crate::{configure, listed, log, records, run};

/// A Python agent that makes a denied call so often.
fn denied_calls(count: u32) -> String {
    format!(
        "#!/usr/bin/python3\nimport ctypes\nlibc = ctypes.CDLL(None)\nfor _ in range({count}): libc.unshare(0)\nprint('done')"
    )
}

#[test]
fn a_journey_is_on_record_from_arrival_to_hop() {
    let (lab, port) = (Lab::new(), echo_server("127.0.0.1"));
    let (host, _next) = (lab.host("first", &format!("ports = [{port}]")), lab.host("next", ""));
    let code = format!(
        "[ $DAGO_HOP = 1 ] && exit; {}; unshare -m true; query >/dev/null; go next",
        ask("host", &port)
    );
    lab.write("agent/agent.code", code);
    lab.dago(&["send", "first", "agent"]).ok().says("the system call unshare");
    dago_tests::until("the hop was on record", || host.spool("tickets").is_empty());
    let (lines, key) = (log(&lab, "first", &[]), lab.fingerprint("sender"));
    let kinds: Vec<_> = lines.iter().map(|line| line["event"].as_str().unwrap()).collect();
    assert_eq!(
        kinds,
        ["arrival", "start", "connection", "denial", "request", "request", "traffic", "end", "hop"]
    );
    for line in &lines {
        assert!(line["signer"] == *key && line["key"] == *key && line["version"] == 1, "{line}");
        assert!(
            line["journey"] == lines[0]["journey"]
                && line["uid"].is_u64() == (line["event"] != "arrival"),
            "{line}"
        );
    }
    assert_eq!(log(&lab, "next", &["--signer", &key])[0]["key"], lab.fingerprint("first"));

    host.feed("submit", "not a tar").fails();
    lab.dago(&["send", "first", "agent", "--memory", "1T"]).fails();
    assert_eq!(log(&lab, "first", &["--event", "refusal", "--key", &key]).len(), 2);
    assert_eq!(log(&lab, "first", &[&lines[0]["journey"].as_str().unwrap()[..8]]).len(), 9);
    assert_eq!(
        log(&lab, "first", &["--until", "1h"]).len() + log(&lab, "first", &["--uid", "1"]).len(),
        0
    );

    for _ in 0..2 {
        host.ssh(&format!("wait {}", host.submit("echo four"))).ok();
    }
    let usage = host.dago(&["usage", "--json", "--period", "all"]).json();
    assert!(
        usage[0]["signer"].is_null() && usage[0]["visits"] == 2 && usage[0]["output_bytes"] == 10,
        "{usage}"
    );
    assert!(
        usage[1]["signer"] == *key
            && usage[1]["sent_bytes"] == 6
            && usage[1]["received_bytes"] == 6,
        "{usage}"
    );
    assert!(
        usage[1]["cpu_seconds"].as_f64() > Some(0.0)
            && usage[1]["peak_memory_bytes"].as_u64() > Some(0)
    );
    host.dago(&["usage"]).says("(unsigned)");
}

#[test]
fn the_owner_hears_what_was_denied_and_what_would_allow_it() {
    let (lab, port) = (Lab::new(), echo_server("127.0.0.1"));
    let twice = format!("{}; {}", ask("host", &port), ask("localhost", &port));
    lab.jail(&[], &twice)
        .says(&format!("denied 2 times: a connection to {port}; that takes --allow-port {port}"));
    lab.jail(&["--allow-port", &port], &twice).ok().never_says("denied");
    lab.jail(&["--quiet"], &twice).never_says("dago:");
    let udp = "import socket; socket.socket(type=socket.SOCK_DGRAM)";
    lab.python(&["--seccomp", "strict"], udp).says("socket; that takes --seccomp default");
    lab.python(&[], udp).ok().never_says("denied");
    let own = "import socket; s = socket.create_server(('127.0.0.1', 0)); socket.create_connection(s.getsockname())";
    lab.python(&[], own).ok().never_says("denied");
    assert!(!lab.path("sender/audit").exists());
}

#[test]
fn a_server_in_the_jail_and_those_who_wait_for_it_are_denied_nothing() {
    let lab = Lab::new();
    let server = "import socket\n\
        socket.getaddrinfo(None, 8000, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)\n\
        socket.create_server(('', 8000))";
    lab.python(&[], server).ok().never_says("denied");
    lab.jail(&[], "echo >/dev/tcp/0.0.0.0/8000").says("denied once: a connection to 8000");

    let early = "import socket\n\
        for port in 8000, 8000, 8001: socket.socket().connect_ex(('127.0.0.1', port))\n\
        socket.getaddrinfo('localhost', 8000)\n\
        socket.create_server(('127.0.0.1', 8000))";
    let run = lab.python(&["--report", "report.json"], early).ok();
    run.says("denied once: a connection to 8001").never_says("8000");
    assert_eq!(lab.read_json("report.json")["denied"], serde_json::json!(["8001"]));

    // The machine's port of that number is another.
    let outside = format!("{early}\nsocket.socket().connect_ex(('host', 8000))");
    lab.python(&[], &outside).says("denied once: a connection to 8000");
    let w = lab.sandbox("");
    w.exec("", "echo >/dev/tcp/127.0.0.1/8000").says("denied once");
    let bind = "python3 -c 'import socket; socket.create_server((\"\", 8000))'";
    w.exec("", &format!("(echo >/dev/tcp/host/8000); {bind}")).says("denied once");
}

#[test]
fn a_flood_is_counted_and_not_written_out() {
    let lab = Lab::new();
    configure(&lab, "", "");
    run(&lab, &denied_calls(5000)).ok().says("denied 5000 times: the system call unshare");
    let written = log(&lab, "home", &["--event", "denial"]).len() as u64;
    let counted: u64 = log(&lab, "home", &["--event", "flood"])
        .iter()
        .map(|line| line["count"].as_u64().unwrap())
        .sum();
    assert!(written < 200 && written + counted == 5000, "{written} {counted}");
}

#[test]
fn a_flood_hides_no_other_command_share_or_mechanism() {
    let lab = Lab::new();
    let rules = listed(&[
        ("noisy", "on = 'var_get'; do = ['invoke alert', 'return']"),
        ("grave", "on = 'a'; do = ['invoke alert', 'return']"),
    ]);
    configure(&lab, "", &format!("{}\n{rules}", records(&lab)));
    run(&lab, "for n in {1..110}; do var get time; attach x$n; done; attach records; a");
    let has = |kind, key: &str, value: serde_json::Value| {
        log(&lab, "home", &["--event", kind]).iter().any(|line| line[key] == value)
    };
    assert!(has("flood", "of", "request".into()) && has("flood", "of", "alert".into()));
    assert!(has("request", "arguments", vec!["records"].into()));
    assert!(has("request", "request", "a".into()));
    assert!(has("alert", "mechanism", "grave".into()));
    assert!(has("denial", "mechanism", "grave".into()));
}

#[test]
fn a_filter_that_is_no_key_is_refused() {
    Lab::new().dago(&["log", "--signer", "ada"]).refuses("ada is not a public key");
}

#[test]
fn the_log_rotates_and_a_follower_misses_nothing() {
    let lab = Lab::new();
    configure(&lab, "audit.max_size = '8KiB'\naudit.keep = 2", "");
    let mut follower = lab.command("dago").args(["--home", "home", "log", "-f"]).start();
    for round in 0..10 {
        run(&lab, &format!("for n in {{1..12}}; do a x{round}-$n; done")).ok();
        follower = follower.hear(&format!("x{round}-12"));
    }
    let seen = follower.output();
    assert_eq!(
        seen.lines().filter(|line| line.contains("request=a")).collect::<BTreeSet<_>>().len(),
        120
    );
    assert_eq!(seen.matches("request=a").count(), 120);
    lab.bash("cd home/audit; ls; find -type f -size +8k")
        .prints("audit.log\naudit.log.1\naudit.log.2\n");
    lab.dago(&["--home", "home", "log"]).says("x9-12").never_says("x0-1");
}

#[test]
fn syslog_gets_each_line_and_an_agents_text_stays_text() {
    let lab = Lab::new();
    let syslog = UnixDatagram::bind(lab.path("syslog")).unwrap();
    syslog.set_nonblocking(true).unwrap();
    configure(&lab, "", "");
    run(&lab, r#"a $'\n{"event":"end"}\e[2J\u202e\u009b' "$(seq 9000)" >/dev/null"#).ok();
    let (file, mut message) = (lab.read("home/audit/audit.log"), [0; 8192]);
    assert_eq!(file.lines().count(), 3);
    for line in file.lines() {
        let length = syslog.recv(&mut message).unwrap();
        let message = str::from_utf8(&message[..length]).unwrap();
        assert!(
            message.starts_with("<86>dago[") && message.ends_with(line) && length < 2000,
            "{message}"
        );
    }
    let shown = lab.dago(&["--home", "home", "log"]).says("[2J").stdout;
    assert_eq!(shown.lines().count(), 3);
    assert!(!(file + &shown).contains(['\x1b', '\u{202e}', '\u{9b}']));
}

#[test]
fn no_visit_starts_off_the_record() {
    let lab = Lab::new();
    configure(&lab, "", "");
    run(&lab, "a").ok();
    lab.bash("chmod a-w home/audit/audit.log").ok();
    run(&lab, "a").refuses("can't write the audit log");
    assert_eq!(lab.read("home/ran"), "a\n");
}

#[test]
fn the_shipped_rules_detect_sweeps_and_bursts() {
    let lab = Lab::new();
    let listeners: Vec<_> = (0..30).map(|_| TcpListener::bind("127.0.0.1:0").unwrap()).collect();
    let ports: Vec<_> =
        listeners.iter().map(|one| one.local_addr().unwrap().port().to_string()).collect();
    let sweep = |ports: &[String]| {
        format!("for p in {}; do : </dev/tcp/host/$p; done 2>/dev/null; echo done", ports.join(" "))
    };
    let alerts = || log(&lab, "home", &["--event", "alert"]);
    for (rule, mild, wild) in [
        ("port-sweep", sweep(&vec![ports[0].clone(); 30]), sweep(&ports)),
        ("denied-calls", denied_calls(50), denied_calls(200)),
    ] {
        configure(&lab, "", &format!("mechanisms = ['alert-on-{rule}']"));
        let before = alerts().len();
        run(&lab, &mild).ok();
        assert_eq!(alerts().len(), before);
        run(&lab, &wild).ok().prints("done\n");
        assert_eq!(alerts()[before]["mechanism"], format!("alert-on-{rule}"));
        configure(&lab, "", &format!("mechanisms = ['halt-on-{rule}']"));
        run(&lab, &wild).reports("reason", "policy").prints("");
    }
}

#[test]
fn the_jail_gets_no_seccomp_listener_of_its_own() {
    let lab = Lab::new();
    let load = |flags: u32| {
        format!(
            "import ctypes, platform, struct\nlibc = ctypes.CDLL(None, use_errno=True)
allow = ctypes.create_string_buffer(struct.pack('HBBI', 6, 0, 0, 0x7fff0000))
number = {{'x86_64': 317, 'aarch64': 277}}[platform.machine()]
libc.syscall(number, 1, {flags}, struct.pack('HP', 1, ctypes.addressof(allow)))
print(ctypes.get_errno())"
        )
    };
    lab.python(&[], &load(0)).prints("0\n");
    lab.python(&[], &load(8)).prints("16\n");
}
