//! The diagnoses that take systemd, cgroup v2 or AppArmor. The doctor runs outside the host's unit,
//! as an administrator's would.

use std::process::Command;

use dago_tests::{ACCOUNT, Findings, Gate, Lab, Process, Run, until};

use crate::{delegated, system, turn};

const DOCTOR: &str = "dago --home a doctor --json --sshd-config hosts/a.sshd";

fn doctor(lab: &Lab) -> Findings {
    lab.bash(DOCTOR).findings()
}

#[track_caller]
fn root(script: &str) {
    Command::new("sh").args(["-ec", script]).run().ok();
}

/// What root runs when this is dropped, since the next test has the same guest.
struct Undo(String);

impl Drop for Undo {
    fn drop(&mut self) {
        Command::new("sh").args(["-c", &self.0]).run();
    }
}

#[test]
fn a_delegated_unit_is_seen_from_outside() {
    let (_turn, lab, gate) = (turn(false), Lab::new(), Gate::new());
    let host = delegated(&lab, "a", &gate.tier());
    let id = host.submit(&format!("head -c 8M /dev/zero >file; {}", gate.wait()));
    let found = doctor(&lab);
    assert_eq!([found.causes("failed"), found.causes("warning")], [[""; 0]; 2]);

    gate.await_callers(1);
    let agent = lab.dago(&["--home", "a", "ps", "--json"]).ok().json()[0].take();
    assert!(agent["memory_bytes"].as_u64() > Some(8 << 20) && agent["pids"] == 2, "{agent}");

    host.processes().iter().for_each(Process::kill);
    until("the worker had died", || host.processes().is_empty());
    lab.dago(&["--home", "a", "host", "recover"]).refuses("no agent can resume from here");
    gate.open();
    host.ssh(&format!("wait {id}")).ok();
}

#[test]
fn a_controller_that_is_not_delegated() {
    let (_turn, lab) = (turn(false), Lab::new());
    // In a slice of its own, since a unit also gets the controllers that a sibling has.
    let unit = ["systemd-run", "--wait", "--uid", ACCOUNT, "--slice=narrow", "--unit=narrow"];
    let unit = [&unit[..], &["--collect", "--property=Delegate=memory pids"]].concat();
    let host = lab.build_host("a").settings("waive = []").under(&unit).as_root().start();
    let fix = "`systemctl edit narrow.service`";
    let words = doctor(&lab).only_failure("cpu", "controller_not_delegated", fix);
    host.feed("run", lab.agent("agent", "true")).refuses(&words).says("the cpu controller");
    for waiver in ["cpu", "cgroup"] {
        host.configure(&format!("waive = ['{waiver}']"), "");
        // Polling does not see a file in memory that has no name.
        let hog =
            "import os; [os.posix_fallocate(os.memfd_create('a'), 0, 9 << 20) for _ in range(9)]";
        let send = [
            "send",
            "a",
            "--connect-timeout",
            "2m",
            "--memory",
            "48M",
            "--report",
            "r.json",
            "--",
            "python3",
            "-c",
            hog,
        ];
        lab.dago(&send).exits(137);
        assert_eq!(lab.read_json("r.json")["missing"], serde_json::json!(["cpu"]));
    }
}

#[test]
fn a_unit_that_delegates_nothing() {
    let (_turn, lab) = (turn(false), Lab::new());
    let unit = ["systemd-run", "--wait", "--collect", "--uid", ACCOUNT];
    let _host = lab.build_host("a").settings("waive = []").under(&unit).as_root().start();
    doctor(&lab).only_failure("cgroup", "no_delegation", "Delegate=yes");
}

#[test]
fn no_linger_is_a_refusal_until_it_is_waived() {
    let (_turn, lab) = (turn(false), Lab::new());
    let (host, agent) = (system(&lab, "a", ""), lab.agent("agent", "echo ran"));
    root(&format!("systemctl start user@$(id -u {ACCOUNT})"));
    let words = doctor(&lab).only_failure("linger", "no_linger", "loginctl enable-linger");
    host.feed("run", &agent).refuses(&words);
    host.configure("waive = ['linger']", "");
    host.feed("run", &agent).ok().prints("ran\n");
}

#[test]
fn a_login_that_has_no_cgroup_and_is_killed_at_its_end() {
    let (_turn, lab) = (turn(true), Lab::new());
    let (folder, restart) = ("/run/systemd/logind.conf.d", "systemctl restart systemd-logind");
    let _undo = Undo(format!("rm -r {folder}; {restart}"));
    root(&format!(
        "mkdir {folder}; printf '[Login]\\nKillUserProcesses=yes\\n' >{folder}/kill.conf; {restart}"
    ));
    let hide =
        ["unshare", "--mount", "sh", "-c", "mount -t tmpfs none /sys/fs/cgroup; exec \"$@\"", "-"];
    let host = lab.build_host("a").sshd("UsePAM yes").under(&hide).as_root().start();
    let found = lab.command_under(&hide, "sh").args(["-c", DOCTOR]).run().findings();
    let words = found.only_failure("linger", "killed_at_logout", "KillExcludeUsers");
    host.feed("run", lab.agent("agent", "true")).refuses(&words);
}

#[test]
fn an_apparmor_profile_that_forbids_mounts() {
    let (_turn, lab) = (turn(false), Lab::new());
    let rules = "file, capability, network, signal, ptrace,";
    let profile = format!("profile tight /share/bin/dago{{,-run}} {{ {rules} }}\n");
    let profile = lab.write("profile", profile);
    let parser = format!("apparmor_parser --skip-cache {}", profile.display());
    let _undo = Undo(format!("{parser} --remove"));
    root(&parser);
    lab.write("sender/host.toml", "waive = ['cgroup']");
    let found = lab.dago(&["doctor", "--json"]).findings();
    let words = found.only_failure("jail", "apparmor", "outside that profile");
    lab.dago_run(&["--", "true"]).refuses(&words);
}

/// The cgroups are laid out by hand as Slurm does it, and belong to root.
#[test]
fn what_a_slurm_jobs_cgroup_holds_is_not_called_missing() {
    let (_turn, lab) = (turn(true), Lab::new());
    let job = "/sys/fs/cgroup/slurmstepd.scope/job_7";
    let _undo = Undo(format!("rmdir {job}/step_0 {job} /sys/fs/cgroup/slurmstepd.scope"));
    root(&format!("mkdir -p {job}/step_0; echo +memory >{job}/../cgroup.subtree_control"));
    let enter = format!("echo $$ >{job}/step_0/cgroup.procs; exec \"$@\"");
    // The guest has one CPU.
    for (most, cpu, expected) in [
        ("128M", "0.5", r#"[["cpu"],["memory"]]"#),
        ("128M", "1", r#"[[],["memory","cpu"]]"#),
        ("900M", "1", r#"[["memory"],["cpu"]]"#),
        ("900M", "0.5", r#"[["cgroup"],null]"#),
    ] {
        root(&format!("echo {most} >{job}/memory.max"));
        let mut run = lab.command_under(&["sh", "-c", &enter, "sh"], "dago-run");
        run.args(["--memory", "64M", "--cpu", cpu, "--report", "r.json", "--", "true"]).run().ok();
        let report = lab.read_json("r.json");
        assert_eq!(
            serde_json::json!([report["missing"], report["held_by_job"]]).to_string(),
            expected
        );
    }
}

/// This kernel has no such switch, so Debian's refuses the namespace and a file stands for Ubuntu's.
#[test]
fn the_packages_apparmor_profile_and_the_one_that_is_advised_load_and_attach() {
    let (_turn, lab) = (turn(false), Lab::new());
    let as_ubuntu = "mount -t tmpfs none /proc/sys/kernel; echo 1 >/proc/sys/kernel/apparmor_restrict_unprivileged_userns; exec \"$@\"";
    let copy = format!("my cache/{}/dago-run", "0".repeat(64));
    lab.bash(&format!("install -D /share/bin/dago-run '{copy}'")).ok();
    let words = {
        let _undo = Undo("sysctl -w kernel.unprivileged_userns_clone=1".into());
        root("sysctl -w kernel.unprivileged_userns_clone=0");
        let mut run = lab
            .command_under(&["unshare", "--mount", "sh", "-c", as_ubuntu, "sh"], lab.path(&copy));
        run.args(["--", "true"]).run().refuses("AppArmor restricts user namespaces").stderr
    };
    let _undo = Undo("apparmor_parser --remove /etc/apparmor.d/dago-*".into());
    root(words.split('`').nth(1).unwrap());
    let label = |program: &str| {
        lab.command(program).args(["--", "cat", "/proc/self/attr/apparmor/current"]).run().ok()
    };
    let later = copy.replace('0', "1");
    lab.bash(&format!("install -D /share/bin/dago-run '{later}'")).ok();
    assert!(label(&lab.at(&later)).stdout.starts_with("dago-"));

    let _undo = Undo(
        "apparmor_parser --remove /tmp/deb/usr/share/dago/apparmor; umount --lazy /usr/bin".into(),
    );
    root(
        "dpkg-deb --extract /share/package/*.deb /tmp/deb; apparmor_parser /tmp/deb/usr/share/dago/apparmor
         mount -t overlay -o lowerdir=/tmp/deb/usr/bin:/usr/bin none /usr/bin",
    );
    label("/usr/bin/dago-run").prints("dago (unconfined)\n");
}

#[test]
fn debians_switch_for_user_namespaces() {
    let (_turn, lab) = (turn(false), Lab::new());
    let _undo = Undo("sysctl -w kernel.unprivileged_userns_clone=1".into());
    root("sysctl -w kernel.unprivileged_userns_clone=0");
    lab.dago_run(&["--", "true"]).refuses("`sysctl -w kernel.unprivileged_userns_clone=1`");
}
