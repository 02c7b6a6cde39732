//! The way in: stock ssh, scp and sftp against a real sshd.

use dago_tests::{Lab, Run};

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
fn a_tour_shows_every_hosts_output() {
    let lab = Lab::new();
    let hosts = ["a", "b", "c"].map(|name| lab.host(name, ""));
    let code = "route=(b c a b); echo $DAGO_HOP $DAGO_HOST; result $DAGO_HOST
                [ $DAGO_HOP = 4 ] && exit 3; go ${route[DAGO_HOP]}";
    let all = "0 a\n1 b\n2 c\n3 a\n4 b\na\nb\nc\na\nb\n";
    hosts[0].feed("run", lab.agent("tour", code)).exits(3).prints(all);
    lab.dago(&["send", "a", "tour"]).exits(3).says("c | 2 c\n");
}
