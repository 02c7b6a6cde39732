//! A request on the socket holds only bytes that were sent, and no name in it spans two fields.
#![no_main]

use dago_wire::request::{HomeRequest, Request};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (mut names, mut bytes): (Vec<&str>, Vec<&[u8]>) = Default::default();
    let Ok(request) = Request::parse(input) else { return };
    match &request {
        Request::Home(HomeRequest::SetData(name, value)) => {
            names.push(name);
            bytes.extend(value.items().iter().map(Vec::as_slice));
        }
        Request::Home(HomeRequest::AddResult(all)) | Request::Seal(all) => bytes.push(all),
        Request::Home(HomeRequest::GetData(name))
        | Request::Attach(name)
        | Request::GetVar(name) => names.push(name),
        Request::Go { host, wait } => names.extend([*host].into_iter().chain(*wait)),
        Request::Mail { address } => names.extend(address),
        Request::WhyDenied | Request::Query => {}
        Request::Require(pairs) => names.extend(pairs.as_flattened()),
        Request::SetVar { name, value, expected } => {
            names.extend([*name, value].into_iter().chain(*expected));
        }
        Request::Service(call) => {
            assert!(!call.arguments.concat().contains(&0));
            names.push(call.name);
            bytes.extend(call.arguments.iter().chain([&call.input]));
        }
        Request::Unwind(it) => {
            names.extend([it.language, it.authmethod, it.authkey, it.cryptmethod, it.cryptkey]);
            bytes.push(it.armour);
        }
        Request::Send(child) => {
            names.extend([child.to, child.method, child.wait.unwrap_or_default(), child.name]);
            bytes.push(child.bytes);
        }
    }
    let mut fields = input.split(|&byte| byte == 0).skip(1);
    for name in names.iter().filter(|name| !name.is_empty()) {
        assert!(fields.any(|field| field == name.as_bytes()));
    }
    assert!(input.ends_with(&bytes.join(&0)) || bytes.last().is_some_and(|last| last.is_empty()));
});
