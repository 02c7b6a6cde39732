//! The way in: stock ssh, scp and sftp against a real sshd.

use dago_tests::{Gate, Lab, Run};

#[test]
fn ssh_run_shows_output_result_and_status() {
    let lab = Lab::new();
    let host = lab.host("penne", "");
    let agent = lab.agent("a", "echo out; echo err >&2; result \"on $DAGO_HOST\"; exit 42");
    for verb in ["run", ""] {
        host.feed(verb, &agent).exits(42).prints("out\non penne\n").says("err\n");
    }
}

#[test]
fn scp_and_sftp_deliver_and_ls_finds_the_id() {
    let lab = Lab::new();
    let host = lab.host("penne", "");
    for name in ["new", "old", "batch"] {
        lab.agent(name, &format!("result came as {name}"));
    }
    lab.client("scp", "sender").args(["new.tar", "penne:"]).run().ok();
    lab.client("scp", "sender").args(["-O", "-p", "old.tar", "penne:"]).run().ok();
    lab.client("sftp", "sender").args(["-b", "-", "penne"]).feed("put batch.tar\n").ok();
    let listing = host.ssh("ls --json").json();
    assert_eq!(listing.as_array().unwrap().len(), 3);
    for journey in listing.as_array().unwrap() {
        let name = journey["name"].as_str().unwrap().strip_suffix(".tar").unwrap();
        let wait = format!("wait {}", journey["id"].as_str().unwrap());
        host.ssh(&wait).ok().prints(&format!("came as {name}\n"));
    }
}

#[test]
fn a_refused_upload_fails_in_each_client_and_ls_says_why() {
    let lab = Lab::new();
    let host = lab.host("penne", "");
    lab.write("notes.txt", "some text");
    lab.client("scp", "sender")
        .args(["-O", "notes.txt", "penne:"])
        .run()
        .fails()
        .says("this is text");
    lab.client("scp", "sender").args(["notes.txt", "penne:"]).run().fails();
    lab.client("sftp", "sender").args(["-b", "-", "penne"]).feed("put notes.txt\n").fails();
    assert_eq!(host.ssh("ls").ok().stdout.matches("this is text, not an archive").count(), 3);
    assert!(host.spool("journeys").is_empty());
}

#[test]
fn no_request_reaches_a_shell_or_a_file() {
    let lab = Lab::new();
    let host = lab.host("penne", "");
    let touch = format!("touch {}", lab.at("touched"));
    host.ssh(&touch).refuses("It has no shell");
    for words in [format!("ls; {touch}"), format!("status $({touch})"), format!("scp -t `{touch}`")]
    {
        host.ssh(&words);
    }
    for style in ["-O", "-s"] {
        lab.client("scp", "sender").args([style, "penne:/etc/passwd", "touched"]).run().fails();
    }
    assert!(!lab.path("touched").exists());
}

#[test]
fn info_shows_the_tier() {
    let lab = Lab::new();
    let host = lab.host("penne", "memory = '64M'");
    host.ssh("info").ok().says("memory = \"64MiB\"");
    assert_eq!(host.ssh("info --json").json()["name"], "penne");
}

#[test]
fn an_sshd_that_hides_the_key_is_named_as_the_cause() {
    let lab = Lab::new();
    let host = lab.build_host("penne").sshd("ExposeAuthInfo no").start();
    host.feed("run", lab.agent("a", "true")).refuses("ExposeAuthInfo yes");
    lab.dago(&["send", "penne", "a"]).refuses("ExposeAuthInfo yes");
}

#[test]
fn a_dropped_connection_leaves_the_agent_running() {
    let lab = Lab::new();
    let gate = Gate::new();
    let mut host = lab.host("penne", &gate.tier());
    lab.agent("a", &format!("echo started; {}; result attempt $DAGO_ATTEMPT", gate.wait()));
    let tar = std::fs::File::open(lab.path("a.tar")).unwrap();
    let sender = lab.client("ssh", "sender").args(["penne", "run"]).start_with(tar).hear("started");
    host.stop();
    sender.wait().exits(255);
    gate.open();
    host.start();
    let id = &host.spool("journeys")[0];
    host.ssh(&format!("wait {id}")).ok().prints("started\nattempt 1\n");
}

#[test]
fn fifty_agents_sent_at_once_each_run_once() {
    let lab = Lab::new();
    let host = lab.host("penne", "");
    lab.agent("a", "result $n $DAGO_ATTEMPT");
    // A home each, so that no two share a connection and sshd's MaxStartups is met.
    let send = |n: u32| {
        let mut dago = lab.command("dago");
        dago.args(["--home", &format!("s{n}"), "-F", "sender/ssh_config", "send", "penne", "a"]);
        dago.args(["--connect-timeout", "2m", "--set", &format!("n={n}")]).start()
    };
    for (n, sender) in (0..50).map(send).collect::<Vec<_>>().into_iter().enumerate() {
        sender.wait().ok().prints(&format!("{n} 1\n"));
    }
    assert_eq!(host.spool("journeys").len(), 50);
}
