//! `dago` with ssh set up as people have it: names, timeouts and proxies.

use std::net::TcpListener;

use dago_tests::{ACCOUNT, Lab, Run};

/// They go before the sender's others, and so win.
fn set(lab: &Lab, lines: &str) {
    lab.identity("sender");
    lab.write("sender/ssh_config", format!("{lines}\nHost *\n{}", lab.read("sender/ssh_config")));
}

/// A proxy that runs `script` first, and then connects.
fn proxy(lab: &Lab, script: &str) -> String {
    let file = lab.write("proxy", format!("{script}\nexec socat - TCP:$1:$2"));
    format!("ProxyCommand sh {} %h %p", file.display())
}

/// A listener on ::1 as well as on the host's own address.
fn on_ipv6<'a>(lab: &'a Lab, name: &str) -> (dago_tests::Host<'a>, u16) {
    let port = TcpListener::bind("[::1]:0").unwrap().local_addr().unwrap().port();
    let host = lab.build_host(name).sshd(&format!("ListenAddress [::1]:{port}")).start();
    let key = lab.read(&format!("hosts/{name}.key.pub"));
    lab.write("known", format!("{}[::1]:{port} {key}", lab.read("known")));
    (host, port)
}

#[test]
fn a_user_may_be_named_like_a_mail_address() {
    let lab = Lab::new();
    let _host = lab.host("a", "");
    lab.dago(&["send", "ada@corp.example@a", "--", "true"]).refuses("Permission denied");
    assert!(lab.read("hosts/a.log").contains("user ada@corp.example from"));
}

#[test]
fn senders_and_agents_reach_an_ipv6_address() {
    let lab = Lab::new();
    let (_b, port) = on_ipv6(&lab, "b");
    let a = lab.host("a", "go = ['[::1]:*']");
    let id =
        lab.dago(&["send", "-d", &format!("{ACCOUNT}@[0::1]:{port}"), "--", "echo", "hi"]).line();
    lab.dago(&["wait", &id]).ok().prints("hi\n");
    set(&lab, &format!("Host ::1\nPort {port}"));
    lab.dago(&["send", "::1", "--", "echo", "hi"]).ok().prints("hi\n");

    lab.agent("agent", &format!("[ $DAGO_HOP = 1 ] || go '[::1]:{port}'; result $DAGO_HOST"));
    lab.dago(&["send", "-q", "a", "agent"]).ok().prints("b\n");
    a.configure("", "go = ['*']");
    lab.dago(&["send", "a", "agent"]).says(&format!("does not allow going to [::1]:{port}"));
}

#[test]
fn timeouts_are_added_only_where_the_settings_have_none_and_nothing_can_prompt() {
    let lab = Lab::new();
    let _host = lab.host("a", "");
    lab.write(
        "bin/ssh",
        format!("#!/bin/sh\necho \"$@\" >{}\nexec /usr/bin/ssh \"$@\"", lab.at("words")),
    );
    let given = |options: &str| {
        lab.bash(&format!("chmod +x bin/ssh; PATH=$PWD/bin:$PATH dago send {options} -- true"))
            .ok();
        lab.bash("grep -oE '(ConnectTimeout|ServerAliveInterval)=[0-9]+' words | xargs").line()
    };
    set(&lab, "ControlPath /nonexistent");
    lab.write("hosts.txt", "a");
    assert_eq!(given("a"), "ConnectTimeout=10 ServerAliveInterval=5");
    set(&lab, &proxy(&lab, ""));
    assert_eq!(given("a"), "ServerAliveInterval=5");
    assert_eq!(given("--each hosts.txt"), "ConnectTimeout=10 ServerAliveInterval=5");
    set(&lab, "ConnectTimeout 90\nServerAliveInterval 60");
    assert_eq!(given("--each hosts.txt"), "");
    assert_eq!(given("a --connect-timeout 50s"), "ConnectTimeout=50");
}

#[test]
fn the_connect_timeout_covers_a_host_that_logs_in_and_hangs() {
    let lab = Lab::new();
    let _host = lab.build_host("a").sshd("ForceCommand cat 3>&1 >/dev/null").start();
    for way in ["--expires=1d", "--unsigned", "--bootstrap"] {
        lab.dago(&["send", "a", way, "--connect-timeout", "3s", "--", "true"])
            .refuses("timed out after the login, with no answer in 3s");
    }
}

#[test]
fn the_connect_timeout_spares_a_slow_passphrase_and_a_silent_command() {
    let lab = Lab::new();
    let _host = lab.host("a", "");
    set(&lab, "BatchMode no");
    lab.write("ask", "#!/bin/sh\nsleep 4; echo secret");
    lab.bash("chmod +x ask; ssh-keygen -qp -N secret -f sender/key").ok();
    let send = "dago send a --unsigned --connect-timeout 3s -- sh -c 'sleep 4; echo done'";
    lab.bash(&format!("SSH_ASKPASS=$PWD/ask SSH_ASKPASS_REQUIRE=force {send}"))
        .ok()
        .prints("done\n");
}

#[test]
fn a_mistake_in_the_settings_is_not_taken_for_a_cut_connection() {
    let lab = Lab::new();
    let _host = lab.host("a", "");
    for line in [
        "IdentityAgent ${UNSET}",
        "Compression maybe",
        "IdentityFile ~/%z",
        "BindAddress 192.0.2.7",
    ] {
        set(&lab, line);
        lab.dago(&["send", "a", "--unsigned", "--", "true"])
            .refuses("can't reach a")
            .never_says("was cut");
    }
}

#[test]
fn a_failing_proxy_is_named_with_its_words_and_not_tried_for_long() {
    let lab = Lab::new();
    let _hosts = ["a", "jump"].map(|name| lab.host(name, ""));
    for (script, words) in [
        ("echo the token has expired >&2", "its ProxyCommand says: the token has expired"),
        ("echo log in first; head -n1 >/dev/null", "its ProxyCommand says: log in first"),
        ("true", "its ProxyCommand ends without a word"),
    ] {
        set(&lab, &proxy(&lab, &format!("echo >>tries; {script}; exit 1")));
        lab.write("tries", "");
        lab.dago(&["send", "a", "--", "true"]).refuses(words);
        assert!(lab.read("tries").len() <= 16);
    }
    set(&lab, "Host a\nProxyJump jump\nHost jump\nProxyCommand none");
    lab.dago(&["send", "a", "--", "true"]).refuses("its jump host jump says").says("prohibited");
}

#[test]
fn a_crowded_host_behind_a_proxy_is_waited_for_aloud() {
    let lab = Lab::new();
    let _host = lab.host("a", "");
    set(
        &lab,
        &proxy(
            &lab,
            "[ -e open ] || { printf 'Exceeded MaxStartups\\r\\n'; exec head -n1 >/dev/null; }",
        ),
    );
    let sender = lab.command("dago").args(["send", "a", "--", "echo", "in"]).start();
    let sender = sender.hear("the connection to a was cut; trying again");
    lab.write("open", "");
    sender.wait().ok().prints("in\n");
}

#[test]
fn settings_for_a_persons_own_logins_do_not_get_in_the_way() {
    for lines in [
        "PermitLocalCommand yes\nLocalCommand echo hello",
        "StdinNull yes",
        "ForkAfterAuthentication yes",
    ] {
        let lab = Lab::new();
        let _host = lab.host("a", "");
        set(&lab, lines);
        lab.dago(&["send", "a", "--", "echo", "ran"]).ok().prints("ran\n");
    }
}
