//! Which tier an agent gets.

use dago_tests::{Gate, Lab, Run};

use crate::{federation, gold};

const TOUR: &str = "result $DAGO_HOST $(var get tier) $GOLD; next=${route:DAGO_HOP:1}; [ -z \"$next\" ] || go $next";

#[test]
fn the_delivering_key_picks_the_first_tier_and_the_signer_the_later_ones() {
    let lab = Lab::new();
    let _hosts = federation(&lab, ["a", "b"], "", "");
    lab.person("other", "");
    lab.write("tour/agent.data", "route=ba");
    lab.agent("tour", TOUR);
    lab.dago(&["send", "a", "tour"]).ok().prints("a gold yes\nb gold yes\na gold yes\n");
    lab.dago(&["send", "a", "tour", "--unsigned"])
        .ok()
        .prints("a gold yes\nb default\na default\n");
    lab.dago(&["--home", "other", "send", "a", "tour"])
        .ok()
        .prints("a default\nb default\na default\n");
    assert_eq!(lab.dago(&["info", "a", "--json"]).json()["you"]["tier"], "gold");
    lab.dago(&["--home", "other", "info", "a"])
        .ok()
        .says("tier = \"default\"")
        .says("recipient = \"age1");
}

#[test]
fn a_trusted_host_lends_its_own_tier_to_nobody() {
    let lab = Lab::new();
    let (a, b) = (lab.host("a", ""), lab.host("b", ""));
    b.configure(&(a.entry("peer = true\ntier = 'gold'") + &gold(&lab, "")), "");
    lab.person("other", "");
    lab.write("tour/agent.data", "route=b");
    lab.agent("tour", TOUR);
    lab.dago(&["--home", "other", "send", "a", "tour"]).ok().prints("a default\nb default\n");
    lab.agent("parent", "agent_send b --code 'result $(var get tier)'");
    let child = lab.dago(&["--home", "other", "send", "-q", "a", "parent"]).line();
    lab.dago(&["--home", "other", "wait", &child]).ok().prints("default\n");
}

#[test]
fn a_copy_of_a_signed_agent_gains_a_stranger_nothing() {
    let lab = Lab::new();
    let _hosts = federation(&lab, ["a", "b"], "", "");
    lab.person("other", "");
    lab.write("tour/agent.data", "route=b");
    lab.agent("tour", TOUR);
    let run_as = |who| {
        let signed = lab.dago(&["pack", "tour", "--sign", "-o", "-"]).ok().bytes;
        lab.client("ssh", who).args(["a", "run"]).feed(signed).ok()
    };
    run_as("sender").prints("a gold yes\nb gold yes\n");
    run_as("other").prints("a default\nb default\n").says("which is not its signer");
}

#[test]
fn one_untrusted_host_in_the_trail_costs_the_signers_tier_for_good() {
    let lab = Lab::new();
    let [a, b, c] = federation(&lab, ["a", "b", "c"], "", "");
    let keys = a.entry("peer = true") + &b.entry("peer = true\ntrusted = false");
    c.configure(&(keys + &gold(&lab, "")), "");
    lab.agent("tour", TOUR);
    let send = |route: &str| lab.dago(&["send", "a", "tour", "--set", &format!("route={route}")]);
    send("c").ok().prints("a gold yes\nc gold yes\n");
    send("bc").ok().says("c default\n").says("it has been on b");
    send("bac").ok().says("a gold yes\nc default\n");
}

#[test]
fn once_keys_are_listed_only_peers_may_hand_over() {
    let lab = Lab::new();
    let (a, b) = (lab.host("a", ""), lab.host("b", ""));
    let tar = lab.agent("agent", "[ $DAGO_HOP = 1 ] || go b");
    a.feed("run", &tar).ok();
    b.configure(&a.entry(""), "");
    a.feed("run", &tar).exits(1).says("may not hand over agents");
    b.configure(&a.entry("peer = true"), "");
    a.feed("run", &tar).ok();
}

#[test]
fn a_revoked_key_is_refused_on_a_warm_connection_in_the_queue_and_on_a_later_host() {
    let (lab, gate) = (Lab::new(), Gate::new());
    let (a, b) = (
        lab.build_host("a").settings("max_agents = 1").tier(&gate.tier()).start(),
        lab.host("b", ""),
    );
    let revoked = format!("revoked = ['{}']", lab.fingerprint("sender"));
    lab.agent("agent", "[ $DAGO_HOP = 1 ] || go b");
    lab.dago(&["send", "a", "agent"]).ok();
    b.configure(&revoked, "");
    lab.dago(&["send", "a", "agent"]).exits(1).says("is revoked on b");

    a.submit(&gate.wait());
    let queued = a.submit("echo ran");
    gate.await_callers(1);
    a.configure(&revoked, "");
    lab.dago(&["send", "a", "agent"]).refuses("is revoked on a");
    lab.dago(&["info", "a"]).refuses("is revoked on a");
    a.ssh("ls").refuses("is revoked on a");
    gate.open();
    a.dago(&["wait", &queued]).refuses("is revoked on a").prints("");
}

#[test]
fn no_share_may_hold_the_hosts_keys() {
    let lab = Lab::new();
    lab.dago(&["host", "key"]).ok().says("ssh-ed25519 ");
    lab.bash("stat -c %a sender/keys sender/keys/host").prints("700\n600\n");
    lab.jail(&["--share", "sender/keys/host"], "true").refuses("DAGO's own keys");
}

#[test]
fn a_host_that_leaves_itself_out_of_the_trail_gains_nothing_through_a_trusted_one() {
    let lab = Lab::new();
    let [mut a, b, c] = federation(&lab, ["a", "b", "c"], "", "");
    let (mut u, _gone) = (lab.host("u", ""), lab.build_host("gone").down());
    let keys =
        a.entry("peer = true") + &c.entry("peer = true") + &u.entry("peer = true\ntrusted = false");
    b.configure(&(keys + &gold(&lab, "")), "");
    lab.agent("agent", "result $DAGO_HOST $(var get tier); case $DAGO_HOST in a) go --wait 1h gone;; b) go c;; esac");
    let id = lab.dago(&["send", "-d", "a", "agent"]).line();
    a.await_state(&id, "parked");
    // u has what a sent on, as if it had been the next host, and passes just that to b.
    a.crash();
    u.crash();
    let copy = "cp -r a/spool u/; rm u/spool/spool.json; sed -i 's/\"parked\",\"to\":\"gone/\"parked\",\"to\":\"b/' u/spool/journeys/*/0.json";
    lab.bash(copy).ok();
    u.dago(&["wait", "-q", &id]).ok().prints("a gold\nb default\nc default\n");
}
