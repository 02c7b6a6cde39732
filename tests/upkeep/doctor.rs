//! `dago doctor` on a machine as it is.

use dago_tests::{Findings, Host, Lab, Run, project};

fn doctor(lab: &Lab, host: &Host) -> Findings {
    let settings = lab.at(&format!("hosts/{}.sshd", host.name));
    host.dago(&["doctor", "--json", "--sshd-config", &settings]).findings()
}

#[test]
fn a_sound_host_has_each_protection_reported_and_no_trace_left() {
    let lab = Lab::new();
    lab.write("data/file", "");
    let host = lab.host("a", &format!("shares = ['{}']", lab.at("data")));
    let (files, found) = (lab.bash("ls a").line(), doctor(&lab, &host));
    assert_eq!(found.causes("failed"), [""; 0]);
    let checks = "config storage sshd shell jail namespaces privileges seccomp network subuid linger share tier";
    for check in checks.split(' ') {
        found.get(check, "ok");
    }
    assert_eq!(lab.bash("ls a").line(), files);
    host.dago(&["doctor"])
        .ok()
        .says("0 FAILED")
        .says("none is running")
        .says("fix: run `dago host init`");
}

#[test]
fn landlock_is_reported_as_the_kernel_has_it() {
    let lab = Lab::new();
    let version = "import ctypes; print(ctypes.CDLL(None).syscall(444, 0, 0, 1))";
    let has_it = lab.python(&[], version).line().parse::<i32>().unwrap() >= 2;
    lab.dago(&["doctor", "--json"])
        .findings()
        .get("landlock", if has_it { "ok" } else { "warning" });
    // Under the caller's own UID, since newuidmap can't be traced.
    let without = "setpriv --no-new-privs strace -f -o/dev/null \
                   --inject=landlock_create_ruleset:error=ENOSYS dago doctor --json";
    assert_eq!(lab.bash(without).findings().get("landlock", "warning")["cause"], "no_landlock");
}

#[test]
fn a_filter_that_forbids_namespaces_is_named() {
    let lab = Lab::new();
    let share = format!("{}:/opt", project("bin").display());
    let inside = |command: &str| lab.jail(&["--share", &share], command);
    let found = inside("/opt/dago doctor --json").findings();
    assert_eq!(found.get("jail", "failed")["cause"], "namespaces_filtered");
    inside("/opt/dago-run -- true").refuses("--security-opt seccomp=unconfined");
}

#[test]
fn a_share_that_the_agent_cannot_read_gets_a_fix_that_works() {
    let lab = Lab::new();
    lab.write("my data/deep/file", "read\n");
    let host = lab.host("a", &format!("shares = ['{}:/data']", lab.at("my data")));
    let agent = lab.agent("agent", "cat /data/deep/file");
    lab.bash("chmod 700 my*; chmod 600 my*/deep/file").ok();
    let words = doctor(&lab, &host).only_failure("share", "unreadable_share", "chmod");
    host.feed("run", &agent).refuses("can't offer one of its shares");

    lab.bash("chmod 755 my*").ok();
    let found = doctor(&lab, &host);
    assert!(found.get("share", "warning")["detail"].as_str().unwrap().ends_with("data/deep/file"));
    host.feed("run", &agent).exits(1).says("Permission denied");

    lab.bash(words.split('`').nth(1).unwrap()).ok();
    host.configure("", &format!("shares = ['{}:/data']\nkeep_groups = true", lab.at("my data")));
    doctor(&lab, &host).get("share", "ok");
    host.feed("run", &agent).ok().prints("read\n");
}

#[test]
fn a_share_behind_a_folder_that_is_closed_to_the_account_gets_a_fix() {
    let lab = Lab::new();
    lab.write("outer/data/file", "");
    let host = lab.host("a", &format!("shares = ['{}']", lab.at("outer/data")));
    lab.bash("chmod 0 outer").ok();
    let found = doctor(&lab, &host);
    lab.bash("chmod 755 outer").ok();
    found.only_failure("tier", "unreadable_share", &format!("chmod g+x {}`", lab.at("outer")));
}

#[test]
fn an_sshd_that_forwards_is_told_from_one_that_does_not() {
    let (lab, echo) = (Lab::new(), dago_tests::echo_server("127.0.0.1"));
    let through = |host: &Host| {
        let mut ssh = lab.client("ssh", "sender");
        ssh.args(["-W", &format!("127.0.0.1:{echo}"), &host.name]).feed("hello\n")
    };
    let open = lab.build_host("open").sshd("disableforwarding=no").start();
    doctor(&lab, &open).only_failure("sshd", "sshd_forwards", "`DisableForwarding yes`");
    through(&open).prints("hello\n");

    let each = "DisableForwarding no\nAllowTcpForwarding no\nAllowStreamLocalForwarding no\n\
                AllowAgentForwarding no";
    let shut = lab.build_host("shut").sshd(each).start();
    doctor(&lab, &shut).get("sshd", "ok");
    through(&shut).fails().prints("");
}

#[test]
fn the_homes_own_sshd_settings_are_found_and_judged() {
    let lab = Lab::new();
    let host = lab.build_host("a").down();
    let judge = |first: &str| {
        lab.write("a/sshd_config", format!("{first}\n{}", lab.read("hosts/a.sshd")));
        host.dago(&["doctor", "--json"]).findings()
    };
    assert_eq!(judge("").get("sshd", "warning")["cause"], "no_sshd");
    judge("PermitTunnel yes").only_failure("sshd", "sshd_forwards", "`PermitTunnel no`");
    judge("ExposeAuthInfo no").only_failure("sshd", "sshd_settings", "`ExposeAuthInfo yes`");
    judge("ForceCommand none").only_failure("sshd", "sshd_settings", "dago-run`");
    let misspelled = judge("Forcecomand x");
    assert!(misspelled.get("sshd", "failed")["detail"].as_str().unwrap().contains("line 1"));
    judge("DenyUsers dago*").only_failure("sshd", "sshd_settings", "`DenyUsers`");
    judge("AllowGroups wheel").only_failure("sshd", "sshd_settings", "`AllowGroups`");
    judge("Include /dev/null").only_failure("sshd", "sshd_settings", "remove line 1");
    let moved = format!("ForceCommand /moved/dago-run --home {}", lab.at("a"));
    judge(&moved).only_failure("sshd", "sshd_settings", "make `ForceCommand` run");
    judge("ForceCommand exec dago-run").only_failure("sshd", "sshd_settings", "init` again");

    let elsewhere = "ForceCommand exec dago-run --home '/else where'";
    lab.write("other.sshd", format!("{elsewhere}\n{}", lab.read("hosts/a.sshd")));
    let other = host.dago(&["doctor", "--json", "--sshd-config", "other.sshd"]).findings();
    assert!(other.get("sshd", "warning")["fix"].as_str().unwrap().contains("--home '/else where'"));
}

#[test]
fn a_wrong_host_toml_is_one_finding_among_the_others() {
    let lab = Lab::new();
    lab.write("sender/host.toml", "\nmax_agent = 3\n");
    let found = lab.dago(&["doctor", "--json"]).findings();
    assert!(found.get("config", "failed").to_string().contains("max_agent"));
    found.get("jail", "ok");
}
