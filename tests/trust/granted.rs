//! Granted commands.

use dago_tests::{Gate, Lab, processes, until};

use crate::{federation, service};

#[test]
fn it_runs_outside_the_jail_with_arguments_as_arguments() {
    let lab = Lab::new();
    let secret = lab.write("secret", "outside");
    let script =
        format!("cat {}; printf '[%s]' \"$@\"; cat; echo oops >&2; exit 3", secret.display());
    let services = service(&lab, "show", &script, "")
        + &service(&lab, "upper", "tr a-z A-Z", "stdin = true")
        + &service(&lab, "other", "echo escaped", "");
    let host = lab.build_host("a").settings(&services).tier("services = ['show', 'upper']").start();
    let run = |code: &str| host.feed("run", lab.agent("agent", code));
    run("echo unread | show '$(id) ;' '' -x")
        .exits(3)
        .prints("outside[$(id) ;][][-x]")
        .says("oops");
    run("printf 'a\\0b' | upper").ok().prints("A\0B");
    run(&format!("cat {}", secret.display())).exits(1);
    run("other").exits(127);
    run("printf 'service\\0other\\0000' | /dago/dago-shim ask")
        .says("not granted the command other")
        .never_says("escaped");
    run("#!/usr/bin/python3\nimport dago; print(dago.upper(stdin='py')); dago.show()")
        .exits(1)
        .prints("PY\n")
        .says("status 3: oops");
    run("#!/usr/bin/perl\nuse dago; print dago::call('upper', \\'pl')").ok().prints("PL");
    run("#!/usr/bin/tclsh\npackage require dago; puts [dago::call upper {} tcl]; dago::show")
        .exits(1)
        .prints("TCL\n")
        .says("status 3");
}

#[test]
fn it_is_told_only_an_identity_that_the_host_has_verified() {
    let lab = Lab::new();
    let who = service(
        &lab,
        "who",
        "echo $DAGO_TIER ${DAGO_SIGNER:--} ${DAGO_OWNER:--} ${DAGO_OWNER_NAME:--}$FORGED",
        "",
    );
    let [a, b] = federation(&lab, ["a", "b"], &who, "services = ['who']");
    lab.agent(
        "agent",
        "DAGO_SIGNER=x DAGO_OWNER=x FORGED=x who | result; [ $DAGO_HOP = 1 ] || go b",
    );
    let key = lab.fingerprint("sender");
    let verified = format!("gold {key} {key} sender\n");
    lab.dago(&["send", "a", "agent"]).ok().prints(&verified.repeat(2));
    lab.dago(&["send", "a", "agent", "--unsigned"])
        .ok()
        .prints(&format!("gold - {key} sender\ndefault - - -\n"));
    b.configure(&(who + &a.entry("peer = true\ntrusted = false")), "services = ['who']");
    lab.dago(&["send", "a", "agent"]).ok().prints(&format!("{verified}default - - -\n"));
}

#[test]
fn its_time_and_output_are_limited_and_nothing_of_it_stays() {
    let lab = Lab::new();
    let sleep = format!("sleep 60.{}", fastrand::u32(..));
    let services = service(&lab, "slow", &format!("{sleep} & sleep $1"), "time = '2s'")
        + &service(&lab, "loud", "head -c $1 /dev/zero", "max_output = '100K'");
    let host = lab.build_host("a").settings(&services).tier("services = ['slow', 'loud']").start();
    let run = |code: &str| host.feed("run", lab.agent("agent", code));
    run("slow 0; loud 100K | wc -c").ok().prints("102400\n");
    run("slow 60").exits(125).says("its time limit of 2s");
    run("loud 10M").exits(125).says("its output limit of 100KiB").prints("");
    until("its children ended", || processes(&sleep).is_empty());
}

#[test]
fn the_agent_is_supervised_while_a_command_runs() {
    let (lab, gate) = (Lab::new(), Gate::new());
    let held =
        service(&lab, "held", "until [ -e open ]; do sleep 0.05; done; echo done >finished", "");
    let host = lab
        .build_host("a")
        .settings(&held)
        .tier(&format!("services = ['held']\n{}", gate.tier()))
        .start();
    let sleep = format!("sleep 60.{}", fastrand::u32(..));
    let id = host.submit(&format!("held & sleep 0.5; {}; {sleep}", gate.wait()));
    gate.open();
    until("the agent got through its port", || {
        !processes(&sleep).is_empty() && !processes(&lab.at("services/held")).is_empty()
    });
    lab.write(&format!("a/spool/journeys/{id}/kill"), "");
    until("the agent was ended", || processes(&sleep).is_empty());
    lab.write("a/open", "");
    host.ssh(&format!("wait {id}")).exits(137);
    assert_eq!(lab.read("a/finished"), "done\n");
}
