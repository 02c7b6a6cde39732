//! What a key can make a host store: promises never to take a hop, envelopes and refusals.

use std::io::Write;
use std::process::Stdio;

use dago_tests::{Host, Lab, Run, until};
use serde_json::{Value, json};

/// The second hop of a journey that has really been on `host`.
fn second_hop(lab: &Lab, host: &Host) -> (String, Value) {
    let id = host.submit("true");
    host.ssh(&format!("wait {id}")).ok();
    let mut record = lab.read_json(&format!("{}/spool/journeys/{id}/0.json", host.name));
    record["envelope"]["hop"] = 1.into();
    (id, record["envelope"].take())
}

/// The first frame of an offer that was committed to `host`.
fn offer(lab: &Lab, host: &Host, envelope: &Value, seconds_ago: u64) -> Vec<u8> {
    host.recover();
    let host_id = &lab.read_json(&format!("{}/spool/spool.json", host.name))["host_id"];
    let committed = json!({"host_id": host_id, "seconds_ago": seconds_ago});
    let offer = json!({"version": 1, "ask": "offer", "envelope": envelope, "bytes": 0, "committed": committed});
    let text = offer.to_string();
    [b"m", &(text.len() as u32).to_be_bytes()[..], text.as_bytes()].concat()
}

const NEVER: &str = r#""say":"never""#;
const LONG_AGO: u64 = 1 << 30;

#[test]
fn a_key_that_is_no_peer_hears_never_and_stores_nothing() {
    let lab = Lab::new();
    let (a, b) = (lab.host("a", ""), lab.build_host("b").settings(&lab.person("ada", "")).start());
    let (_, envelope) = second_hop(&lab, &a);
    for (age, why) in [(0, "may not hand over"), (LONG_AGO, "older than this host's memory")] {
        b.feed("dago-protocol", offer(&lab, &b, &envelope, age)).says(NEVER).says(why);
        b.dago(&["log"]).ok().says(why);
    }
    assert_eq!(b.spool("journeys"), [""; 0]);
}

#[test]
fn it_does_not_hear_never_while_an_earlier_offer_of_the_hop_is_open() {
    let lab = Lab::new();
    let (a, b) = (lab.host("a", ""), lab.host("b", ""));
    let offer = offer(&lab, &b, &second_hop(&lab, &a).1, 0);
    let mut earlier =
        lab.client("ssh", "sender").args(["b", "dago-protocol"]).start_with(Stdio::piped());
    earlier.child.stdin.as_mut().unwrap().write_all(&offer).unwrap();
    let earlier = earlier.hear(r#""say":"send""#);
    b.configure(&lab.person("ada", ""), "");
    b.feed("dago-protocol", &offer).says(r#""passing":true"#);
    drop(earlier);
    until("it heard never", || b.feed("dago-protocol", &offer).stdout.contains(NEVER));
}

#[test]
fn a_peers_promise_is_short_charged_listed_and_removed() {
    let lab = Lab::new();
    let (a, b) = (lab.host("a", ""), lab.host("b", ""));
    let (id, mut envelope) = second_hop(&lab, &a);
    envelope["requests"]["shares"] = json!([format!("/{}", "x".repeat(1 << 20))]);
    b.feed("dago-protocol", offer(&lab, &b, &envelope, 0)).says(NEVER);
    assert!(lab.read(&format!("b/spool/journeys/{id}/1.never")).len() < 4096);

    let usage = || lab.read_json("b/spool/usage.json")["bytes"].take();
    a.recover();
    let payer = lab.read_json("a/spool/usage.json")["bytes"].take();
    let charged = json!({payer.as_object().unwrap().keys().next().unwrap(): 8192});
    assert_eq!(usage(), charged);
    b.recover();
    assert_eq!(usage(), charged);

    lab.person("other", "");
    lab.client("ssh", "other").args(["b", "ls"]).run().ok().never_says(&id);
    lab.client("ssh", "other").args(["b", "rm", &id]).run().refuses("keeps no journey");
    b.ssh("ls").ok().says(&id).says("refused");
    b.ssh(&format!("rm {}", &id[..6])).ok();
    assert_eq!((b.spool("journeys"), usage()), (vec![], json!({})));
}

#[test]
fn promises_stop_at_the_keys_bound_and_the_answer_stays_final() {
    let lab = Lab::new();
    let b = lab.build_host("b").settings("[spool]\nmax_size_per_sender = '20K'").start();
    let (_, mut envelope) = second_hop(&lab, &lab.host("a", ""));
    (envelope["hop"], envelope["trail"]) = (0.into(), json!([]));
    for number in 0..4 {
        envelope["secret"] = format!("{number:032}").into();
        b.feed("dago-protocol", offer(&lab, &b, &envelope, LONG_AGO)).says(NEVER);
    }
    assert_eq!(b.spool("journeys").len(), 2);
}

#[test]
fn the_account_removes_a_promise_that_names_no_key() {
    let lab = Lab::new();
    let (host, id) = (lab.host("a", ""), "1".repeat(20));
    host.recover();
    lab.write(&format!("a/spool/journeys/{id}/2.never"), r#"{"version":1,"why":"of old"}"#);
    host.ssh("ls").ok().never_says(&id);
    host.dago(&["ls"]).ok().says(&id).says("of old");
    host.dago(&["rm", &id]).ok();
    assert_eq!(host.spool("journeys"), [""; 0]);
}

#[test]
fn an_envelope_counts_against_the_bound() {
    let lab = Lab::new();
    let _host = lab.build_host("a").settings("[spool]\nmax_size_per_sender = '200K'").start();
    let word = "x".repeat(100_000);
    let send = ["send", "--unsigned", "a", "--", "true", &word, &word, &word];
    lab.dago(&send).refuses("the spool is full");
}

#[test]
fn the_mark_of_a_spent_signature_is_charged() {
    let lab = Lab::new();
    let host = lab.host("a", "");
    lab.dago(&["send", "--rm", "a", "--", "true"]).ok();
    host.recover();
    let usage = lab.read_json("a/spool/usage.json");
    assert_eq!(Vec::from_iter(usage["bytes"].as_object().unwrap().values()), [1024]);
}

#[test]
fn a_hop_that_was_committed_to_another_host_is_not_settled_here() {
    let lab = Lab::new();
    let (a, b) = (lab.host("a", ""), lab.host("b", ""));
    let for_a = offer(&lab, &a, &second_hop(&lab, &a).1, 0);
    b.feed("dago-protocol", for_a).says("now leads to b").never_says(NEVER);
}
