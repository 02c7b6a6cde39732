//! `dago host check`.

use dago_tests::Lab;

#[test]
fn all_that_host_toml_names_is_looked_for() {
    let lab = Lab::new();
    lab.dago(&["host", "check"]).exits(1).says("dago host init");
    let host = lab.build_host("a").tier("go = []").down();
    let check = || host.dago(&["host", "check"]);
    check().ok().says("0 FAILED");
    for (settings, tier, words) in [
        ("max_agent = 1", "", "max_agent"),
        ("uids = '10-20'", "", "is outside"),
        ("", "shares = ['/no/such']", "can't share /no/such"),
        ("", "image = 'absent'", "absent"),
        ("", "memory = '1K'", "too little"),
        ("[service.date]\ncommand = ['/etc/passwd']", "", "/etc/passwd is not a program"),
        ("sendmail = '/no/sendmail'", "mail = ['*']", "/no/sendmail is not a program"),
    ] {
        host.configure(settings, &format!("go = []\n{tier}"));
        check().exits(1).says(words).says("1 FAILED");
    }
}

#[test]
fn each_peer_is_asked_as_a_hop_would_ask_it() {
    let lab = Lab::new();
    let (a, b) = (lab.build_host("a").tier("go = ['b*']").down(), lab.host("b", ""));
    let _not_a_peer = lab.build_host("c").down();
    let check = || a.dago(&["host", "check", "--json"]).findings();
    let found = check();
    assert_eq!(
        (found.causes("failed").len(), &found.get("peer", "ok")["subject"]),
        (0, &"b".into())
    );

    b.configure(&a.entry(""), "");
    check().only_failure("peer", "unclassified", "dago host link");
    b.configure(&a.entry("peer = true"), "");
    check().get("peer", "ok");

    let login_only = format!("[keys.b]\nkey = '{}'\npeer = true", lab.identity("b").trim());
    a.configure(&login_only, "go = ['b']");
    assert!(check().get("peer", "warning").to_string().contains("dago host key"));

    b.dago(&["host", "drain"]).ok();
    assert_eq!(check().get("peer", "warning")["cause"], "draining");
    a.dago(&["host", "check", "c"]).exits(1).says("Connection refused").never_says("drained");
}

#[test]
fn a_peer_whose_host_key_is_not_pinned_fails() {
    let lab = Lab::new();
    let (a, _b) = (lab.build_host("a").tier("go = ['b']").down(), lab.host("b", ""));
    lab.write("known", "");
    a.dago(&["host", "check"]).exits(1).says("Host key verification").says("dago host link");
}
