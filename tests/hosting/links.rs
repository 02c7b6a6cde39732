use dago_tests::Lab;

use crate::Made;

const THERE_AND_BACK: &str = r#"
    result "$DAGO_HOST:$TIER"
    case $DAGO_HOP in 0) go b ;; 1) go a ;; esac"#;

const TO_B: &str = "[ $DAGO_HOP = 1 ] || go b; result $DAGO_HOST";

fn as_printed(command: String) -> String {
    command
}

/// Two hosts that are linked both ways, once an agent of Ada's has gone from `a` to `b`.
fn linked(lab: &Lab) -> [Made<'_>; 2] {
    let [a, b] = ["a", "b"].map(|name| Made::open(lab, name));
    a.welcome("ada", &[]);
    b.link(&a, as_printed).ok();
    a.link(&b, as_printed).ok();
    a.run("ada", TO_B).ok().prints("b\n");
    [a, b]
}

#[test]
fn linked_hosts_pass_an_agent_both_ways_and_it_keeps_its_signers_tier() {
    let lab = Lab::new();
    let [a, b] = ["a", "b"].map(|name| Made::open(&lab, name));
    for (host, other) in [(&a, &b), (&b, &a)] {
        host.add_tier("staff");
        host.welcome("sender", &["--tier", "staff"]);
        host.link(other, |command| command + " --tier staff").ok();
    }
    lab.agent("tour", THERE_AND_BACK);
    lab.dago(&["send", "a", "tour", "--quiet"]).ok().prints("a:staff\nb:staff\na:staff\n");

    let files = || ["host.toml", "ssh_config", "known_hosts", "authorized_keys"].map(|f| a.read(f));
    let before = files();
    a.link(&b, |command| command + " --tier staff").ok();
    assert_eq!(files(), before);
}

#[test]
fn a_host_with_another_key_than_the_pinned_one_gets_no_agent() {
    let lab = Lab::new();
    let [a, b] = linked(&lab);

    // The connection to b is still warm.
    let (real, other) = (b.read("keys/sshd.pub"), a.read("keys/sshd.pub"));
    a.link(&b, |command| command.replace(real.trim(), other.trim())).ok();
    a.run("ada", TO_B).ok().prints("a\n").says("Host key verification failed");
}

#[test]
fn a_link_without_a_key_leads_one_way_and_a_revoked_one_neither() {
    let lab = Lab::new();
    let [a, b] = ["a", "b"].map(|name| Made::open(&lab, name));
    a.welcome("ada", &[]);
    a.link(&b, |command| command.split(" --key").next().unwrap().into()).ok();
    b.link(&a, as_printed).ok();
    a.run("ada", THERE_AND_BACK).prints("a:\nb:\n").says("Permission denied");

    b.verb(&["revoke", "a"]).ok().says("unlinked a");
    a.run("ada", THERE_AND_BACK).prints("a:\n").says("is revoked");
    assert_eq!(b.read("known_hosts"), "");
    assert!(!b.read("ssh_config").contains("Host a"));
    a.verb(&["revoke", "b"]).ok();
    a.run("ada", THERE_AND_BACK).prints("a:\n").says("does not allow going to b");
}

#[test]
fn revoking_the_last_key_does_not_make_a_peer_of_whoever_is_left() {
    let lab = Lab::new();
    let [a, b] = ["a", "b"].map(|name| Made::open(&lab, name));
    a.welcome("ada", &[]);
    a.link(&b, as_printed).ok();
    b.welcome("bob", &[]);
    lab.write("b/authorized_keys", b.read("authorized_keys") + &a.read("keys/host.pub"));
    b.verb(&["revoke", "bob"]).ok();
    a.run("ada", THERE_AND_BACK).prints("a:\n").says("may not hand over agents");
}

#[test]
fn a_link_that_is_unsafe_or_incomplete_is_refused() {
    let lab = Lab::new();
    let [a, b] = ["a", "b"].map(|name| Made::init(&lab, name));
    let (before, pin) = (a.read("ssh_config"), ["--host-key", "b/keys/sshd.pub"]);
    a.verb(&["link", "b"]).refuses("--host-key");
    for (words, cause) in [
        (&["b\nProxyCommand id"][..], "only letters"),
        (&["b", "--address", "%h"], "only letters"),
        (&["b", "--user", "a b"], "only letters"),
        (&["b", "--tier", "staf"], "no [tier.staf]"),
        (&["*.lab"], "--host-ca"),
    ] {
        a.verb(&[&["link"], words, &pin].concat()).refuses(cause);
    }
    a.welcome("b", &[]);
    a.link(&b, as_printed).refuses("[keys.b] has another key");
    assert_eq!(a.read("ssh_config"), before);
}

#[test]
fn no_agent_goes_to_a_host_whose_pinned_key_is_revoked() {
    let lab = Lab::new();
    let [a, b] = linked(&lab);
    a.verb(&["revoke", "b/keys/sshd.pub"]).ok().says("unlinked b");
    a.run("ada", TO_B).ok().prints("a\n");
    assert!(!a.read("host.toml").contains("[keys.b]"));
    a.link(&b, as_printed).refuses("is revoked");
}
