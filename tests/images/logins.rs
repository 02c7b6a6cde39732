//! Auth files, credential helpers and bearer tokens.

use std::net::TcpListener;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use dago_tests::Lab;
use serde_json::{Value, json};

use crate::fixtures::*;
use crate::server::{Request, Server, answer};

/// ada:sesame
const ADA: &str = "YWRhOnNlc2FtZQ==";

fn challenge(realm: &str) -> Vec<u8> {
    let header = format!("WWW-Authenticate: Bearer realm=\"http://{realm}/token\",service=\"lab\"");
    answer(401, &(header + "\r\n"), "")
}

/// A registry that is its own token server, and grants a token for the requests that `admits`.
fn with_tokens(lab: &Lab, admits: fn(&Request) -> bool) -> Server {
    layout(lab);
    Server::start(lab, move |it, usual| {
        let fields = format!("{} {}", it.line, it.body);
        let wanted = ["service=lab", "scope=repository%3Ateam%2Ftool%3Apull"];
        match it.is_for("/token") {
            true if admits(it) && wanted.iter().all(|field| fields.contains(field)) => {
                answer(200, "", r#"{"token": "", "access_token": "granted"}"#)
            }
            true => answer(401, "", r#"{"details": "not you"}"#),
            false if it.header("authorization") == "Bearer granted" => usual,
            false => challenge(it.header("host")),
        }
    })
}

fn is_ada(request: &Request) -> bool {
    request.header("authorization") == format!("Basic {ADA}")
}

fn configure(lab: &Lab, settings: Value) {
    lab.write(".docker/config.json", settings.to_string());
}

/// `docker-credential-lab`, which has the registry's name in `$name`.
fn helper(lab: &Lab, script: &str) {
    lab.write(
        "bin/docker-credential-lab",
        format!("#!/bin/sh\nname=$(cat)\n[ $1 = get ] && {script}"),
    );
    sh(lab, "chmod +x bin/*");
}

#[test]
fn a_pull_that_needs_no_login_gets_past_any_auth_file() {
    let lab = Lab::new();
    let server = with_tokens(&lab, |it| it.header("authorization").is_empty());
    let host = &server.address;
    helper(&lab, "echo the keyring is locked >&2; exit 1");
    for (settings, warning) in [
        (json!({"credsStore": "desktop.exe"}), "docker-credential-desktop.exe is not installed"),
        (json!({"credsStore": "lab"}), "the keyring is locked"),
        (json!({"credHelpers": {host: "absent"}}), "docker-credential-absent is not installed"),
        (json!({"auths": {host: {"auth": "?"}}}), "not base64"),
        (json!({"auths": "secret"}), "not an auth file"),
    ] {
        configure(&lab, settings);
        server.pull(&lab).ok().says(".docker/config.json").says(warning).never_says("secret");
    }
    for entry in [json!({"auth": ""}), json!({"auth": "Og==", "identitytoken": ""}), json!(null)] {
        configure(&lab, json!({"auths": {host: entry}, "credsStore": ""}));
        server.pull(&lab).ok().never_says("config.json");
        server.pull_with_skopeo(&lab).ok();
    }
    lab.write(".docker/config.json", "");
    server.pull(&lab).ok().never_says("config.json");
}

#[test]
fn a_registry_that_asks_for_no_login_starts_no_helper() {
    let lab = Lab::new();
    layout(&lab);
    helper(&lab, "touch asked");
    configure(&lab, json!({"credsStore": "lab"}));
    Server::start(&lab, |_, usual| usual).pull(&lab).ok();
    assert!(!lab.path("asked").exists());
}

#[test]
fn the_login_of_the_nearest_namespace_is_taken_as_by_skopeo() {
    let lab = Lab::new();
    let server = with_tokens(&lab, is_ada);
    let key = |rest| format!("{}{rest}", server.address);
    let (right, wrong) = (json!({"auth": ADA}), json!({"auth": "Ym9iOng="}));
    for (auths, works) in [
        (json!({key(""): wrong, key("/team"): right}), true),
        (json!({key("/team"): wrong, key("/team/tool"): right}), true),
        (json!({key("/tea"): right, key("/team/other"): right}), false),
    ] {
        lab.write(".config/containers/auth.json", json!({"auths": auths}).to_string());
        for pull in [server.pull(&lab), server.pull_with_skopeo(&lab)] {
            if works {
                pull.ok()
            } else {
                pull.fails()
            };
        }
    }
    lab.write(".dockercfg", json!({format!("https://{}", key("/v1/")): right}).to_string());
    server.pull(&lab).ok();
    server.pull_with_skopeo(&lab).ok();
}

#[test]
fn a_helper_gives_the_login_and_a_refusal_names_where_it_came_from() {
    let lab = Lab::new();
    let server = with_tokens(&lab, is_ada);
    let host = &server.address;
    let gives = |secret| {
        format!(r#"[ $name = {host} ] && echo '{{"Username":"ada","Secret":"{secret}"}}'"#)
    };
    helper(&lab, &gives("sesame"));
    configure(&lab, json!({"credHelpers": {host: "lab"}, "credsStore": "absent"}));
    server.pull(&lab).ok().never_says("absent");
    configure(&lab, json!({"auths": {host: {"auth": ""}}, "credsStore": "lab"}));
    server.pull(&lab).ok();

    helper(&lab, &gives("wrong"));
    let refusal = format!("refuses the login of ada from {}", lab.at(".docker/config.json"));
    server.pull(&lab).refuses(&refusal).says("not you").says("docker login").never_says("wrong");
    helper(&lab, "echo credentials not found in native keychain; exit 1");
    server.pull(&lab).refuses("refuses a pull without a login").never_says("config.json");
}

#[test]
fn an_identity_token_is_exchanged_as_by_skopeo() {
    let lab = Lab::new();
    let server = with_tokens(&lab, |it| {
        ["grant_type=refresh_token", "refresh_token=a%2Bb"].iter().all(|one| it.body.contains(one))
    });
    helper(&lab, r#"echo '{"Username": "<token>", "Secret": "a+b"}'"#);
    let entry = json!({"auth": "YWRhOg==", "identitytoken": "a+b"});
    let host = &server.address;
    configure(&lab, json!({"auths": {host: entry}}));
    server.pull(&lab).ok();
    server.pull_with_skopeo(&lab).ok();
    configure(&lab, json!({"credHelpers": {host: "lab"}}));
    server.pull(&lab).ok();
}

#[test]
fn a_token_that_expires_during_a_pull_is_renewed() {
    let lab = Lab::new();
    layout(&lab);
    // Each token is good for one request.
    let good = AtomicU32::new(0);
    let server = Server::start(&lab, move |it, usual| {
        if it.is_for("/token") {
            answer(200, "", json!({"token": good.load(Relaxed).to_string()}).to_string())
        } else if it.header("authorization") == format!("Bearer {}", good.load(Relaxed)) {
            good.fetch_add(1, Relaxed);
            usual
        } else {
            challenge(it.header("host"))
        }
    });
    server.pull(&lab).ok();
    assert_eq!(server.requests("/token").len(), 3);
}

#[test]
fn a_token_server_that_fails_is_named_and_no_login_is_blamed() {
    let lab = Lab::new();
    layout(&lab);
    let failing = |reply: Vec<u8>| Server::start(&lab, move |_, _| reply.clone()).address;
    let closed = TcpListener::bind("127.0.0.2:0").unwrap().local_addr().unwrap().to_string();
    for (realm, words) in [
        (closed, "Connection refused"),
        (failing(answer(503, "Retry-After: 0\r\n", "")), "answered 503"),
        (failing(answer(404, "", "")), "answered 404"),
        (failing(answer(200, "", "{}")), "has no token"),
        (failing(answer(200, "", " ".repeat(5 << 20))), "over 4 MiB"),
    ] {
        let named = format!("token server, {realm}, fails");
        let server = Server::start(&lab, move |_, _| challenge(&realm));
        server.pull(&lab).refuses(&named).says(words).never_says("login");
    }
}

#[test]
fn a_server_that_a_registry_redirects_to_gets_no_login_even_if_it_asks() {
    let lab = Lab::new();
    layout(&lab);
    let redirect = |to: &str| answer(307, &format!("Location: {to}\r\n"), "");
    let path = |it: &Request| it.line.split_once(' ').unwrap().1.to_owned();
    for asks in [false, true] {
        let storage = Server::start(&lab, move |it, usual| match it.is_for("/moved/") {
            true if asks => challenge(it.header("host")),
            true => usual,
            false => redirect(&format!("/moved{}", path(it))),
        });
        let address = storage.address.clone();
        let server = Server::start(&lab, move |it, usual| match is_ada(it) {
            true if it.is_for("/blobs/") => redirect(&format!("http://{address}{}", path(it))),
            true => usual,
            false => answer(401, "WWW-Authenticate: Basic realm=\"lab\"\r\n", ""),
        });
        configure(&lab, json!({"auths": {&server.address: {"auth": ADA}}}));
        let pull = server.pull(&lab);
        if asks {
            pull.refuses(&format!("{} answered 401", storage.address))
        } else {
            pull.ok()
        };
        assert!(storage.requests("/").iter().all(|it| it.header("authorization").is_empty()));
    }
}
