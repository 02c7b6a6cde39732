//! How many SSH sessions and connections a sender uses.

use std::io::Write;
use std::process::Stdio;

use dago_tests::{Lab, Run, processes, until};

#[test]
fn signing_sending_waiting_and_removing_take_one_session() {
    let lab = Lab::new();
    let _host = lab.build_host("a").sshd("LogLevel VERBOSE").start();
    lab.write("hosts.txt", "a");
    for (count, words) in (1..).zip(["a", "--each hosts.txt"]) {
        lab.bash(&format!("dago send --rm {words} -- echo hello")).ok().says("hello");
        assert_eq!(lab.read("hosts/a.log").matches("Starting session").count(), count);
    }
}

#[test]
fn a_session_that_stays_does_not_outlast_a_revocation() {
    let lab = Lab::new();
    let host = lab.host("a", "");
    let request = br#"{"version":1,"stay":true,"ask":"key"}"#;
    let frame = [&b"m"[..], &(request.len() as u32).to_be_bytes(), request].concat();
    let twice = host.feed("dago-protocol", frame.repeat(2)).ok();
    assert_eq!(twice.stdout.matches(r#""say":"key""#).count(), 2);

    let mut ssh =
        lab.client("ssh", "sender").args(["a", "dago-protocol"]).start_with(Stdio::piped());
    let mut input = ssh.child.stdin.take().unwrap();
    input.write_all(&frame).unwrap();
    let ssh = ssh.hear(r#""say":"key""#);
    host.configure(&format!("revoked = ['{}']", lab.fingerprint("sender")), "");
    input.write_all(&frame).unwrap();
    ssh.wait().says("is revoked");
}

#[test]
fn a_long_list_leaves_only_its_first_connections_warm() {
    let lab = Lab::new();
    let _host = lab.host("a", "");
    lab.write("hosts/many.ssh", lab.read("hosts/a.ssh").replacen("Host a", "Host n*", 1));
    lab.write("hosts.ini", "n[01:36]");
    lab.dago(&["send", "--each", "hosts.ini", "--jobs", "4", "--", "true"]).ok();
    until("32 were left", || processes(&lab.at("sender/ssh/")).len() == 32);
}
