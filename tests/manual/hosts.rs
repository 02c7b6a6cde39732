//! The pages for those who run a host.

use dago_tests::{Lab, Run};

use crate::page::{Page, assert_shows};
use crate::{configure, journey};

#[test]
fn trust() {
    let lab = Lab::new();
    let mut page = Page::open(&lab, "docs/trust.md");
    let hosts = ["spaghetti", "maccheroni", "penne"].map(|name| lab.host(name, ""));
    let ada = lab.identity("sender");
    lab.write("allowed_signers", format!("ada {ada}"));
    lab.dago(&["new", "audit"]).ok();
    page.step().ok();
    page.step().ok().says("Good \"dago-agent\" signature for ada");

    let host_keys = hosts.each_ref().map(|host| host.dago(&["host", "key"]).line());
    lab.write("sender/host_keys", host_keys[..2].join("\n"));
    let sent = lab.dago(&["send", "spaghetti", "audit", "--set", "route=maccheroni penne"]).ok();
    // The host that alters results is in the suite `trust`. These are honest.
    let (mut verify, shown) = page.stand_in("5616d2", &journey(&sent)).command();
    let honest: Vec<_> = shown.into_iter().filter(|line| !line.contains("altered")).collect();
    assert_shows(&honest, &verify.run().exits(1).stdout);

    lab.person("revoked", "");
    lab.write("srv/data/file", "for staff\n");
    page.stand_in("SHA256:Jq0…", &lab.fingerprint("revoked"));
    page.stand_in("ssh-ed25519 AAAA… ada@laptop", ada.trim());
    page.stand_in("ssh-ed25519 AAAA… its login key", lab.identity("penne").trim());
    page.stand_in("ssh-ed25519 AAAA… from `dago host key`", &host_keys[2]);
    hosts[0].configure(&page.block("toml"), "");
    let read = ["spaghetti", "--", "cat", "/data/file"];
    lab.dago(&[&["send"], &read[..]].concat()).ok().prints("for staff\n");
    lab.dago(&[&["send", "--unsigned"], &read[..]].concat()).refuses("sign");
    lab.dago(&[&["--home", "revoked", "send"], &read[..]].concat()).refuses("revoked");

    lab.new_key("ca");
    lab.identity("holder");
    lab.bash("ssh-keygen -q -s ca -I holder -n staff holder/key.pub").ok();
    let ca = lab.read("ca.pub");
    lab.write("authorized", format!("cert-authority,principals=\"staff\" {ca}"));
    let authority = page.stand_in("ssh-ed25519 AAAA… the authority's", ca.trim()).block("toml");
    hosts[0].configure(&format!("{authority}[tier.staff]\nenv.TIER = 'staff'"), "");
    let ran = lab.dago(&[
        "--home",
        "holder",
        "send",
        "--unsigned",
        "spaghetti",
        "--",
        "printenv",
        "TIER",
    ]);
    ran.ok().prints("staff\n");
}

#[test]
fn settings() {
    let lab = Lab::new();
    let mut page = Page::open(&lab, "docs/settings.md");
    let _penne = lab.host("penne", "");
    lab.write("srv/data/file", "shared\n");
    let settings = page.stand_in("db.lab", "localhost").block("toml");
    lab.write("penne/host.toml", format!("waive = ['cgroup']\naudit.syslog = ''\n{settings}"));
    lab.dago(&["info", "penne"]).ok().says("ops@example.org").says("256MiB");
    lab.dago(&["send", "penne", "--", "cat", "/data/file"]).ok().prints("shared\n");
}

#[test]
fn offers() {
    let lab = Lab::new();
    let mut page = Page::open(&lab, "docs/offers.md");
    let tcl = "#!/usr/bin/tclsh\npackage require dago; namespace import dago::*\n";
    let local = "variable.xcoord = {scope = 'local', access = 'writable', value = 0}";
    let penne = lab.build_host("penne").settings(local).tier("cpu_time = '20s'").start();
    let send = |code: &str, more: &[&str]| {
        lab.write("agent", code);
        lab.dago(&[&["send", "--quiet", "penne", "agent"], more].concat()).ok()
    };

    let session = page.block("tcl");
    let (typed, shown): (Vec<_>, Vec<_>) =
        session.lines().map(String::from).partition(|line| line.starts_with("% "));
    let code: String = typed.iter().map(|line| format!("puts [{}]\n", &line[2..])).collect();
    assert_shows(&shown, &send(&format!("{tcl}{code}"), &[]).stdout);

    configure(&lab, &format!("{}[tier.staff]", page.block("toml")));
    lab.write("visit", page.block("bash"));
    lab.dago_run(&["--tier", "staff", "visit"]).ok();
    lab.dago(&["var", "get", "visitors"]).ok().prints("1\n");

    let database = "sqlite3 srv/enclave/data/patients.db <srv/enclave/patients.sql";
    lab.bash(&format!("mkdir srv; cp -r examples/enclave srv; mkdir srv/enclave/data; {database}"))
        .ok();
    configure(&lab, &page.block("toml"));
    lab.write("ask", "average age north");
    lab.dago_run(&["ask"]).ok().prints("51.0\n");

    lab.write("receipt.tcl", "set paid 12");
    let ada = lab.write("ada.pub", lab.identity("sender"));
    page.step().ok();
    let given = "foreach {name file} {signer ada.pub wound wound} {set $name [string trim [read [open $file]]]}
        set recipient [lindex [lsearch -inline -index 0 [query] recipient] 1]\n";
    let code = format!("{tcl}{given}{}puts $paid", page.block("tcl"));
    send(&code, &["--in", "wound", "--in", ada.to_str().unwrap()]).prints("12\n");

    lab.write("child", "result born on $DAGO_HOST");
    let child = send(&(page.block("bash") + "echo $id"), &["--in", "child"]).line();
    lab.dago(&["wait", &child]).ok().prints("born on penne\n");
    drop(penne);
}

#[test]
fn policy() {
    let lab = Lab::new();
    let mut page = Page::open(&lab, "docs/policy.md");
    lab.write("srv/records/one", "a diagnosis\n");
    configure(&lab, &page.stand_in("db.lab", "localhost").block("toml"));
    lab.write("agent", "echo before; cat $(attach records)/one");
    lab.dago_run(&["agent"]).prints("before\n").says("withheld").reports("reason", "policy");

    lab.write("pair.toml", page.block("toml"));
    let ran = lab.dago(&["policy", "check", "pair.toml"]);
    ran.exits(1).says("restart invokes close, which order stops");
}

#[test]
fn audit() {
    let lab = Lab::new();
    let mut page = Page::open(&lab, "docs/audit.md");
    configure(&lab, "");
    let ran = lab.jail(&[], ": </dev/tcp/host/5432").fails();
    page.stand_in("3f9a", ran.report["id"].as_str().unwrap());
    page.step().ok().says("5432");
    page.command().0.start().hear("\"event\":\"end\"");
    page.step().ok().says("VISITS");
}
