//! Pulls from a registry that is busy, breaks off, or sends too much.

use dago_tests::{Lab, Run};
use rustix::process::Signal;

use crate::fixtures::*;
use crate::server::{Request, Server, answer};

const AT_ONCE: &str = "Retry-After: 0\r\n";
/// More than the configuration and the manifest, and a small part of the layer.
const PIECE: usize = 100_000;

fn lab_with_layout() -> Lab {
    let lab = Lab::new();
    layout(&lab);
    lab
}

#[test]
fn a_pull_outlasts_one_failure_of_each_request() {
    let lab = lab_with_layout();
    let faults: [fn(Vec<u8>) -> Vec<u8>; 5] = [
        |_| answer(429, AT_ONCE, ""),
        |_| answer(503, AT_ONCE, "<html>"),
        |_| answer(502, "", ""),
        |_| Vec::new(),
        |whole| whole[..whole.len() - 1].to_vec(),
    ];
    for fault in faults {
        let server = Server::start(
            &lab,
            move |it, usual| if it.repeats == 0 { fault(usual) } else { usual },
        );
        server.pull(&lab).ok().says("trying again");
        assert_eq!(server.requests("/blobs/").len(), 4);
        inside(&lab, "tool", "echo $GREETING").prints("hello\n");
        remove(&lab, "tool");
    }
}

#[test]
fn a_layer_that_breaks_off_again_and_again_is_resumed() {
    let lab = lab_with_layout();
    let server = Server::start(&lab, |it, mut usual| {
        usual.truncate(if it.repeats < 6 { PIECE } else { usize::MAX });
        usual
    });
    server.pull(&lab).ok();
    assert!(server.requests("/blobs/").last().unwrap().header("range").starts_with("bytes=59"));
}

#[test]
fn a_layer_is_fetched_anew_from_a_server_that_knows_neither_ranges_nor_lengths() {
    let lab = lab_with_layout();
    let digest = &lab.read_json(&blob(&tagged(&lab, "one")["digest"]))["layers"][0]["digest"];
    let layer = std::fs::read(lab.path(&blob(digest))).unwrap();
    let digest = digest.as_str().unwrap().to_owned();
    let server = Server::start(&lab, move |it, usual| {
        let length = if it.repeats == 0 { PIECE } else { layer.len() };
        if it.is_for(&digest) {
            [b"HTTP/1.0 200 OK\r\n\r\n", &layer[..length]].concat()
        } else {
            usual
        }
    });
    server.pull(&lab).ok().says("is cut short");
}

#[test]
fn a_failure_that_lasts_ends_the_pull_with_the_registrys_words() {
    let lab = lab_with_layout();
    let body = r#"{"errors": [{"code": "X", "message": "no\u001b[2J more"}]}"#;
    for (status, headers, tries, advice) in [
        (503, AT_ONCE, 5, "pull again later"),
        (429, "Retry-After: 7200\r\n", 1, "pull again in 2h"),
        (404, "", 1, "check the image's name and tag"),
        (403, "", 1, "docker login"),
    ] {
        let server = Server::start(&lab, move |it, usual| {
            if it.is_for("/manifests/") { answer(status, headers, body) } else { usual }
        });
        server.pull(&lab).refuses(advice).says(&status.to_string()).says(r"no\u{1b}[2J more");
        assert_eq!(server.requests("/manifests/").len(), tries);
    }
    assert_eq!(stored(&lab), "");
}

#[test]
fn ctrl_c_ends_a_pause() {
    let lab = lab_with_layout();
    let server = Server::start(&lab, |_, _| answer(429, "Retry-After: 60\r\n", ""));
    let pull =
        lab.command("dago").args(["image", "pull", &format!("{}/a", server.address)]).start();
    pull.hear("trying again in 1m").signal(Signal::INT).wait().fails();
    assert_eq!((server.requests("/").len(), &*stored(&lab)), (1, ""));
}

#[test]
fn a_manifest_may_be_4_mib_and_no_more_whether_or_not_its_length_is_told() {
    let lab = lab_with_layout();
    let manifest = lab.read(&blob(&tagged(&lab, "one")["digest"]));
    let pull = |head: &'static str, length: usize| {
        let padded = format!("{head}\r\n\r\n{manifest}{}", " ".repeat(length - manifest.len()));
        let reply = move |it: &Request, usual| {
            if it.is_for("/manifests/") { padded.clone().into() } else { usual }
        };
        Server::start(&lab, reply).pull(&lab)
    };
    pull("HTTP/1.0 200 OK", 4 << 20).ok();
    pull("HTTP/1.0 200 OK", (4 << 20) + 1).refuses("the manifest: it is over 4 MiB");
    pull("HTTP/1.1 200 OK\r\nContent-Length: 9000000000", 9000).refuses("over 4 MiB");
}

#[test]
fn what_comes_in_place_of_the_manifest_is_refused_with_the_way_out() {
    let lab = lab_with_layout();
    let manifest = lab.read(&blob(&tagged(&lab, "one")["digest"]));
    let other = format!("Docker-Content-Digest: sha256:{}\r\n", "0".repeat(64));
    for (reply, words) in [
        (answer(200, &other, r#"{"schemaVersion": 1}"#), "convert it with `skopeo copy`"),
        (answer(200, &other, manifest), "its digest is"),
        (answer(200, "", "<html>Welcome</html>"), "it is not JSON"),
        (answer(302, "Location: latest\r\n", ""), "redirects over 10 times"),
    ] {
        let server =
            Server::start(
                &lab,
                move |it, usual| {
                    if it.is_for("/manifests/") { reply.clone() } else { usual }
                },
            );
        server.pull(&lab).refuses(words);
    }
}
