//! `dago doctor` on machines that lack something. A run that fails there must say the same.

use dago_tests::{ACCOUNT, Findings, Lab, Run, account};

use crate::Machine;

const NO_CGROUP: &str = "mount -t tmpfs none /sys/fs/cgroup";

fn doctor(machine: &Machine) -> Findings {
    machine.bash("dago --home a doctor --json").findings()
}

/// The doctor finds only `cause`, and both a local run and one over SSH are refused in its words.
#[track_caller]
fn diagnoses(machine: &Machine, check: &str, cause: &str, fix: &str) -> String {
    let host = machine.host("a").start();
    let words = doctor(machine).only_failure(check, cause, fix);
    machine.bash("dago-run --home a -- true").refuses(&words);
    host.feed("run", machine.lab.agent("agent", "echo ran")).refuses(&words).prints("");
    words
}

/// The first command that `words` give.
fn command(words: &str) -> &str {
    words.split('`').nth(1).unwrap()
}

#[test]
fn user_namespaces_that_are_off() {
    for kind in ["user", "net"] {
        let (lab, limit) = (Lab::new(), format!("user.max_{kind}_namespaces"));
        let machine = Machine::contained(&lab);
        machine.as_root(&format!("sysctl -w {limit}=0")).ok();
        let words = diagnoses(&machine, "jail", "namespaces_off", &limit);
        machine.as_root(command(&words)).ok();
        doctor(&machine).get("jail", "ok");
    }
}

#[test]
fn a_masked_proc_can_be_waived_and_a_pod_is_told_its_settings() {
    for mask in ["mount --bind /dev/null /proc/version", "mount --bind -o ro /proc/sys /proc/sys"] {
        let lab = Lab::new();
        let machine = Machine::with(&lab, mask);
        diagnoses(&machine, "proc", "masked_proc", "systempaths=unconfined");
        let in_pod = machine
            .bash("KUBERNETES_SERVICE_HOST=127.0.0.1 dago --home a doctor --json")
            .findings();
        in_pod.only_failure(
            "proc",
            "masked_proc",
            "`hostUsers: false`, and its container `securityContext: {procMount: Unmasked",
        );
        machine.bash("dago-run -- true").ok().says("proc (the jail sees the names, arguments");

        let host = machine.host("b").settings("waive = ['cgroup', 'proc']").start();
        lab.dago(&["send", "b", "--report", "r.json", "--", "true"]).ok();
        assert_eq!(lab.read_json("r.json")["missing"], serde_json::json!(["cgroup", "proc"]));
        // Hosts and senders of the first release know only three names.
        lab.bash(
            "grep -l 'missing.\":\\[.\"cgroup.\"\\],.\"also_missing' b/spool/journeys/*/0.json",
        )
        .ok();
        host.ssh("ls --json").says("\"proc\"").never_says("also_missing");
    }
}

#[test]
fn with_a_masked_proc_the_limits_hold_and_hit_no_other_process() {
    let lab = Lab::new();
    let machine = Machine::with(
        &lab,
        "mount --bind /dev/null /proc/version; mount --bind /dev/null /etc/subuid",
    );
    let mut bystander = lab.command("env").args(["SECRET=1", "sleep", "600"]).start();
    let pid = bystander.child.id();
    let pry = format!(
        "cat /proc/{pid}/comm; cat /proc/{pid}/environ; ls /proc/{pid}/root/; echo 9 >/proc/{pid}/oom_score_adj || kill {pid}"
    );
    machine.bash(&format!("dago-run -- sh -c '{pry}'")).fails().prints("sleep\n");
    machine
        .bash("dago-run --memory 32M -- sh -c 'head -c 200M /dev/zero | tail | sleep 20'")
        .exits(137)
        .says("memory limit");
    let sandbox = "dago sandbox create --name w >/dev/null; dago sandbox exec w --timeout 1s -- sh -c 'setsid sleep 601 & wait'
                   echo $?; pgrep -fxc 'sleep 601'; dago sandbox rm w";
    machine.bash(sandbox).ok().prints("124\n0\n");
    assert!(bystander.child.try_wait().unwrap().is_none());
}

#[test]
fn no_newuidmap() {
    let lab = Lab::new();
    let hide = "mkdir top; mount -t tmpfs -o mode=755 none top; mknod top/newuidmap c 0 0
                mount -t overlay -o lowerdir=top:/usr/bin none /usr/bin";
    diagnoses(&Machine::with(&lab, hide), "subuid", "no_newuidmap", "uidmap");
}

#[test]
fn no_subordinate_range() {
    let lab = Lab::new();
    lab.write("ranges", "other:100000:65536\nanother:165536:65536\n");
    let machine =
        Machine::with(&lab, "mount --bind ranges /etc/subuid; mount --bind ranges /etc/subgid");
    let fix = format!("usermod --add-subuids 231072-296607 --add-subgids 231072-296607 {ACCOUNT}");
    diagnoses(&machine, "subuid", "no_subordinate_range", &fix);
}

#[test]
fn no_new_privs_on_the_caller_or_only_on_sshd() {
    let lab = Lab::new();
    let host = lab.build_host("a").under(&["setpriv", "--no-new-privs"]).start();
    let words = host.dago(&["doctor", "--json"]).findings();
    let words = words.only_failure("subuid", "no_new_privs", "NoNewPrivileges");
    host.feed("run", lab.agent("agent", "echo ran")).refuses(&words);
    let outside = lab.bash("dago --home a doctor --json --sshd-config hosts/a.sshd").findings();
    assert_eq!(outside.only_failure("subuid", "no_new_privs", ""), words);
}

#[test]
fn cgroup_v1_fails_until_it_is_waived() {
    let lab = Lab::new();
    let machine = Machine::with(&lab, NO_CGROUP);
    let host = machine.host("a").settings("waive = []").start();
    let words = doctor(&machine).only_failure("cgroup", "cgroup_v1", "unified_cgroup_hierarchy=1");
    host.feed("run", lab.agent("agent", "echo ran")).refuses(&words);
    host.configure("waive = ['cgroup']", "");
    assert_eq!(doctor(&machine).causes("waived"), ["cgroup_v1"]);
    host.dago(&["doctor"]).ok().says("not a determined agent");
}

#[test]
fn a_login_shell_that_runs_nothing_or_prints() {
    for (shell, cause, fix) in [
        ("/usr/sbin/nologin", "nologin_shell", "usermod --shell /bin/sh"),
        ("/bin/false", "nologin_shell", "usermod --shell /bin/sh"),
        ("/bin/bash", "noisy_shell", ".bashrc"),
    ] {
        let (lab, account) = (Lab::new(), account());
        lab.write("home/.bashrc", "echo Welcome\n");
        let entry =
            format!("{ACCOUNT}:x:{}:{}::{}:{shell}", account.uid, account.gid, lab.at("home"));
        let change = format!(
            "sed 's|^{ACCOUNT}:.*|{entry}|' /etc/passwd >passwd; chmod 644 passwd
             mount --bind passwd /etc/passwd; mount --bind /dev/null /etc/subuid"
        );
        // With no range, since a lease in this home would be unknown to the other tests.
        let machine = Machine::with(&lab, &change);
        let _host = machine.host("a").settings("waive = ['cgroup', 'subuid']").start();
        doctor(&machine).only_failure("shell", cause, fix);
        lab.dago(&["send", "a", "--", "true"]).refuses("nologin").says("dago doctor");
    }
}

#[test]
fn the_systems_sshd_is_judged_by_what_it_gives_the_account() {
    let lab = Lab::new();
    lab.write("system", "");
    let machine = Machine::with(&lab, "mount --bind system /etc/ssh/sshd_config");
    let _host = machine.host("a").down();
    let judge = |user: &str, more: &str| {
        let block = "ForceCommand exec dago-run\nExposeAuthInfo yes";
        std::fs::write(lab.path("system"), format!("Match User {user}\n{block}\n{more}\n"))
            .unwrap();
        doctor(&machine)
    };
    assert_eq!(judge("other", "").get("sshd", "warning")["cause"], "no_sshd");
    let found = judge(ACCOUNT, "");
    assert_eq!(found.get("sshd", "failed")["cause"], "sshd_forwards");
    assert!(found.get("sshd", "failed")["fix"].as_str().unwrap().contains("Match User dago-test"));
    judge(ACCOUNT, "DisableForwarding yes").get("sshd", "ok");
}

#[test]
fn root_is_sent_to_the_hosts_account() {
    let lab = Lab::new();
    let machine = Machine::with(&lab, NO_CGROUP);
    let _host = machine.host("a").down();
    let upkeep = ["doctor", "ps", "host check", "host drain", "host recover"];
    for verb in upkeep.into_iter().chain(["review", "var set colour red", "image ls"]) {
        machine.as_root(&format!("dago --home a {verb}")).refuses("sudo -u");
    }
    assert!(!lab.path("a/spool").exists());
}
