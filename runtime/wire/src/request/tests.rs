use fastrand::Rng;

use super::*;

/// With `|` for each NUL.
fn written(text: &str) -> Vec<u8> {
    text.replace('|', "\0").into()
}

fn refusal(text: &str) -> Option<String> {
    Request::parse(&written(text)).err().map(|error| error.to_string())
}

#[test]
fn each_field_lands_in_its_place() {
    let set = |value| Request::Home(HomeRequest::SetData("a", value));
    let (to, method, wait, name) = ("b", "ssh", Some("1m"), "c.py");
    for (text, request) in [
        ("setdata|a|", set(Value::Text(Vec::new()))),
        ("setarray|a", set(Value::Array(Vec::new()))),
        ("setarray|a|x|", set(Value::Array(vec![b"x".into(), Vec::new()]))),
        ("go|b", Request::Go { host: "b", wait: None }),
        ("go|b|1m", Request::Go { host: "b", wait }),
        ("mail_result", Request::Mail { address: None }),
        ("require|a|1|b|2", Request::Require(vec![["a", "1"], ["b", "2"]])),
        ("setvar|a|new|", Request::SetVar { name: "a", value: "new", expected: Some("") }),
        ("seal", Request::Seal(b"")),
        (
            "agent_send|b|ssh|1m|2|c.py|x",
            Request::Send(Child { to, method, wait, children: 2, name, bytes: b"x" }),
        ),
    ] {
        assert_eq!(Request::parse(&written(text)).unwrap(), request, "{text}");
    }
}

#[test]
fn a_field_too_many_or_too_few_is_refused() {
    let wrong = "result getdata setdata|a setdata|a|b|c go go|a|b|c query| setvar|a setvar|a|b|c|d \
                 attach fly|b Go|b require|a service|a unwind|a|b agent_send|a|b|c";
    for text in wrong.split_whitespace().chain([""]) {
        assert!(refusal(text).is_some(), "{text}");
    }
}

#[test]
fn each_bound_is_met_and_not_passed() {
    for (start, piece, most, end, words) in [
        ("go|", "h", MAX_FIELD, "", "over 320 bytes"),
        ("go|b|", "1", MAX_FIELD, "", "over 320 bytes"),
        ("mail_result|", "a", MAX_FIELD, "", "over 320 bytes"),
        ("agent_send|", "h", MAX_FIELD, "||||n|x", "over 320 bytes"),
        ("require", "|a|1", MAX_REQUIREMENTS, "", "1000 pairs at most"),
        ("seal|", "x", data::MAX_BYTES - 5, "", "16MiB at most"),
    ] {
        let with = |count| refusal(&format!("{start}{}{end}", piece.repeat(count)));
        assert_eq!(with(most), None, "{start}");
        assert!(with(most + 1).unwrap().contains(words), "{start}");
    }
    for count in ["10001", "-1", "18446744073709551615"] {
        assert!(refusal(&format!("service|a|{count}|")).unwrap().contains("10000 arguments"));
    }
}

#[test]
fn a_payload_arrives_whole_whatever_bytes_it_holds() {
    for mut rng in (0..500).map(Rng::with_seed) {
        let payload: Vec<u8> = (0..rng.u8(..8)).map(|_| [0, 0xff, b'a'][rng.usize(..3)]).collect();
        for start in ["result|", "seal|", "service|a|2|x||", "unwind||||||", "agent_send|b||||n|"] {
            let bytes = [written(start), payload.clone()].concat();
            let found = match Request::parse(&bytes).unwrap() {
                Request::Home(HomeRequest::AddResult(bytes)) | Request::Seal(bytes) => bytes,
                Request::Service(call) if call.arguments == [&b"x"[..], b""] => call.input,
                Request::Unwind(unwind) => unwind.armour,
                Request::Send(child) => child.bytes,
                other => panic!("{start} gave {other:?}"),
            };
            assert_eq!(found, payload, "{start}");
        }
    }
}
