use std::fs;
use std::os::unix::fs::PermissionsExt;

use dago_tests::{ACCOUNT, Lab, Run};

use crate::{Made, PORT, loopback};

#[test]
fn it_never_overwrites_and_says_which_options_had_no_effect() {
    let lab = Lab::new();
    let host = Made::init(&lab, "a");
    let sums = || lab.bash("find a -type f | sort | xargs sha256sum").ok().stdout;
    let before = sums();
    let again = host.verb(&["init", "--port", "2223", "--waive", "subuid"]).ok();
    again.never_says("wrote").says("--port has no effect").says("--waive has no effect");
    assert_eq!(sums(), before);

    fs::remove_file(lab.path("a/keys/sshd.pub")).unwrap();
    host.verb(&["init"]).ok().says(&format!("wrote {}", lab.at("a/keys/sshd.pub")));
    assert_eq!(sums(), before);
}

#[test]
fn it_waives_only_what_it_is_told_to_and_keeps_the_home_private() {
    let lab = Lab::new();
    lab.dago(&["host", "init", "--waive", "seccomp"]).refuses("cgroup");
    lab.dago(&["host", "init"]).ok().says("systemctl enable --now dago").says("doctor");
    assert!(lab.read("sender/host.toml").contains("\nwaive = []\n"));
    let mode = |file| fs::metadata(lab.path(file)).unwrap().permissions().mode() & 0o777;
    assert_eq!(["sender", "sender/keys/sshd"].map(mode), [0o700, 0o600]);
}

#[test]
fn the_defaults_in_its_comments_are_the_real_ones() {
    let lab = Lab::new();
    let host = Made::open(&lab, "a");
    host.welcome("ada", &[]);
    let before = host.ssh("ada", "info --json").ok().json();
    for key in "max_agents require_signature memory cpu cpu_time wall_time pids storage".split(' ')
    {
        host.edit("host.toml", &format!("#{key} ="), &format!("{key} ="));
    }
    assert_eq!(host.ssh("ada", "info --json").ok().json(), before);
}

#[test]
fn a_path_that_could_be_taken_for_code_is_refused_before_anything_is_written() {
    let lab = Lab::new();
    for home in ["a$(id)", "a\"b", "100%", "a\nPermitTTY yes"] {
        lab.dago(&["--home", home, "host", "init"]).refuses("use another path");
        assert!(!lab.path(home).exists());
    }
    lab.dago(&["host", "init", "--name", "a\"\nwaive = ['subuid']"]).refuses("only letters");
}

#[test]
fn a_host_in_unusual_xdg_folders_with_spaces_is_the_one_that_logins_reach() {
    let lab = Lab::new();
    let host = |words: &[&str]| {
        let mut dago = lab.command("dago");
        dago.env_remove("DAGO_HOME").env("XDG_CONFIG_HOME", lab.path("my settings"));
        dago.env("XDG_STATE_HOME", lab.path("état civil")).arg("host").args(words);
        dago
    };
    let address = loopback();
    let place = ["--name", "a", "--listen", &address, "--port", PORT];
    host(&["init", "--user", "--waive", "cgroup,linger"]).args(place).run().ok();
    let unit = lab.read("my settings/systemd/user/dago.service");
    assert!(unit.contains(&format!("Environment=\"XDG_STATE_HOME={}\"", lab.at("état civil"))));
    assert!(!unit.contains(&format!("User={ACCOUNT}")));

    let serving = Some(host(&["serve"]).start().hear("Server listening"));
    let made = Made { lab: &lab, name: "a", address, serving };
    lab.identity("ada");
    made.follow(host(&["allow", "ada/key.pub"]).run());
    assert_eq!(made.ssh("ada", "info --json").ok().json()["name"], "a");
    assert!(lab.path("état civil/dago/spool").exists());
}

#[test]
fn a_unit_that_starts_another_home_is_pointed_out() {
    let lab = Lab::new();
    let init = |home| {
        let mut dago = lab.command("dago");
        dago.env("XDG_CONFIG_HOME", lab.path("xdg"))
            .args(["--home", home, "host", "init", "--user"]);
        dago.run().ok()
    };
    init("first");
    init("first").never_says("another host's");
    init("second").says("dago.service may be another host's");
}

#[test]
fn a_host_is_named_after_its_machine_unless_it_is_told_otherwise() {
    let lab = Lab::new();
    lab.dago(&["host", "init"]);
    let name = format!("name = \"{}\"", lab.bash("uname -n").line());
    assert!(lab.read("sender/host.toml").contains(&name), "{}", lab.read("sender/host.toml"));
}
