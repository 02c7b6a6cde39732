use std::os::unix::fs::symlink;

use dago_tests::{Lab, Run};

use crate::Made;

#[test]
fn a_key_gets_in_once_it_is_allowed_and_gets_its_tier() {
    let lab = Lab::new();
    let host = Made::open(&lab, "a");
    host.add_tier("staff");
    host.welcome("ada", &["--tier", "staff"]);
    host.run("ada", "result $TIER").ok().prints("staff\n");
    lab.identity("bob");
    host.ssh("bob", "info").exits(255).says("Permission denied");

    host.verb(&["allow", "ada/key.pub", "--name", "ada"]).ok().says("in the tier staff");
    host.verb(&["allow", "ada/key.pub", "--tier", "default"]).ok().says("allowed ada");
    host.run("ada", "result $TIER.").ok().prints(".\n");
    assert_eq!(host.read("authorized_keys").lines().count(), 1);
}

#[test]
fn a_revocation_holds_on_an_open_connection_and_can_be_undone() {
    let lab = Lab::new();
    let host = Made::open(&lab, "a");
    host.welcome("ada", &[]);
    host.welcome("bob", &[]);
    let master = host.keep_connected("ada");
    host.verb(&["revoke", "ada"]).ok().says(&lab.fingerprint("ada"));
    host.ssh("ada", "info").refuses("is revoked");
    drop(master);
    host.ssh("ada", "info").exits(255).says("Permission denied");
    host.ssh("bob", "info").ok();

    host.verb(&["allow", "ada/key.pub", "--name", "ada"]).ok().says("was revoked");
    host.ssh("ada", "info").ok();
}

#[test]
fn only_a_name_that_is_given_joins_two_keys_and_one_can_be_revoked_alone() {
    let lab = Lab::new();
    let host = Made::open(&lab, "a");
    host.welcome("ada", &[]);
    let second = lab.identity("laptop").split(' ').take(2).collect::<Vec<_>>().join(" ");
    host.verb(&["allow", &second]).refuses("give --name");
    host.verb(&["allow", &format!("{second} ada@laptop")]).refuses("--name ada");
    host.verb(&["allow", "ada/key.pub", "--name", "bob"]).refuses("is ada's already");
    host.verb(&["allow", &second, "--name", "ada"]).ok();
    assert_eq!(host.ssh("laptop", "info --json").ok().json()["you"]["name"], "ada");

    host.verb(&["revoke", &lab.fingerprint("laptop")]).ok();
    host.ssh("laptop", "info").exits(255);
    host.ssh("ada", "info").ok();
    host.verb(&["revoke", "adda"]).refuses("nobody called \"adda\"");
}

#[test]
fn a_file_with_several_peoples_keys_makes_nobody_another() {
    let lab = Lab::new();
    let host = Made::init(&lab, "a");
    let key = |who, comment| {
        lab.identity(who).split(' ').take(2).chain([comment]).collect::<Vec<_>>().join(" ")
    };
    let [ada, desk, bob] = [key("ada", "ada@lap"), key("desk", "ada@desk"), key("bob", "bob@lap")];
    host.verb(&["allow", &format!("{ada}\n{bob}")]).refuses("several people's");
    host.verb(&["allow", &format!("{ada}\n{desk}")]).ok().says("allowed ada");
    host.verb(&["allow", &format!("{ada}\n{bob}")]).refuses("several people's");
    host.verb(&["revoke", &bob]).ok().says("was not listed");
    host.verb(&["revoke", &desk]).ok().never_says("was not listed");
}

#[test]
fn files_as_people_save_them_give_the_same_result_and_keep_their_comments() {
    let lab = Lab::new();
    let (clean, untidy) = (Made::init(&lab, "clean"), Made::init(&lab, "untidy"));
    let key = lab.identity("ada");
    let settings = format!("\u{feff}{}", untidy.read("host.toml").replace('\n', "\r\n"));
    lab.write("kept/host.toml", settings);
    std::fs::remove_file(lab.path("untidy/host.toml")).unwrap();
    symlink(lab.path("kept/host.toml"), lab.path("untidy/host.toml")).unwrap();

    let before = clean.read("host.toml");
    clean.verb(&["allow", "ada/key.pub"]).ok();
    assert!(clean.read("host.toml").starts_with(&before));
    let pasted = format!("\u{feff}\r\n  {} \r\n", key.trim().replace(' ', " \t"));
    untidy.command().args(["allow", "-"]).feed(pasted).ok();
    assert_eq!(untidy.read("authorized_keys"), clean.read("authorized_keys"));
    let edited = lab.read("kept/host.toml").replace('\r', "").replace("untidy", "clean");
    assert_eq!(edited, clean.read("host.toml"));
}

#[test]
fn what_is_no_public_key_is_refused_with_the_cause_and_changes_nothing() {
    let lab = Lab::new();
    let host = Made::init(&lab, "a");
    let (key, before) = (lab.identity("ada"), host.read("host.toml"));
    lab.write("options", format!("command=\"sh\" {key}"));
    lab.write("utf16", b"\xff\xfes\0s\0h\0");
    lab.bash("ssh-keygen -e -f ada/key.pub >putty; : >empty").ok();
    for (words, cause) in [
        (&["ada/key"][..], "a private key"),
        (&[&*lab.read("ada/key")], "a private key"),
        (&["putty"], "ssh-keygen -i"),
        (&["options"], "line 1 is not a public key"),
        (&["utf16"], "not UTF-8"),
        (&["empty"], "no key"),
        (&["absent"], "can't read absent"),
        (&["/dev/zero"], "over 64 KiB"),
        (&["ada/key.pub", "--tier", "staf"], "no [tier.staf]"),
        (&["ada/key.pub", "--name", "a\nb"], "only letters"),
        (&["ada/key.pub", "--ca", "--principal", "a\" ssh-rsa"], "not a principal"),
    ] {
        host.verb(&[&["allow"], words].concat()).refuses(cause);
    }
    assert_eq!([host.read("host.toml"), host.read("authorized_keys")], [before, String::new()]);
    lab.dago(&["host", "allow", "ada/key.pub"]).refuses("dago host init");
}

#[test]
fn changes_at_the_same_moment_are_all_kept() {
    let lab = Lab::new();
    let host = Made::init(&lab, "a");
    let names = ["ada", "bob", "cy", "di", "ed", "flo"];
    let keys = names.map(|name| (name, lab.identity(name)));
    let all = keys.map(|(name, key)| host.command().args(["allow", &key, "--name", name]).start());
    all.into_iter().for_each(|one| drop(one.wait().ok()));
    assert_eq!(host.read("host.toml").matches("\n[keys.").count(), names.len());
    assert_eq!(host.read("authorized_keys").lines().count(), names.len());
}
