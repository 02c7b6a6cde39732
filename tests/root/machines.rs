//! Machines that lack something, or have something unusual.

use std::process::Command;

use dago_tests::{ACCOUNT, Lab, Run, ask, echo_server};
use serde_json::json;

use crate::Machine;

const NO_CGROUP: &str = "mount -t tmpfs none /sys/fs/cgroup";
const NO_RANGE: &str = "mount --bind /dev/null /etc/subuid";

#[test]
fn a_local_run_goes_ahead_and_says_in_one_line_what_is_missing() {
    let lab = Lab::new();
    let machine = Machine::with(&lab, &format!("{NO_CGROUP}; {NO_RANGE}"));
    let ran = machine.bash("dago-run --report r.json -- ls /home").ok().prints("agent\n");
    let ran = ran.says("without cgroup").says("not a determined agent").says("subuid");
    assert_eq!(ran.stderr.lines().count(), 1);
    let report = lab.read_json("r.json");
    assert_eq!(report["missing"], json!(["cgroup", "subuid"]));
    assert_eq!(report["uid"].to_string(), lab.bash("id -u").line());
}

#[test]
fn over_ssh_a_missing_protection_is_a_refusal_unless_it_is_waived() {
    let lab = Lab::new();
    let machine = Machine::with(&lab, &format!("{NO_CGROUP}; {NO_RANGE}"));
    let (host, agent) =
        (machine.host("a").settings("waive = []").start(), lab.agent("agent", "echo ran"));
    host.feed("run", &agent).refuses("\"cgroup\" is missing").prints("");
    host.configure("waive = ['cgroup']", "");
    host.feed("run", &agent)
        .refuses("\"subuid\" is missing")
        .says("usermod --add-subuids")
        .prints("");
    machine.bash("dago-run --home a agent").refuses("\"subuid\" is missing");
    host.configure("waive = ['cgroup', 'subuid']", "");
    host.feed("run", &agent).ok().prints("ran\n");
    std::fs::remove_file(lab.path("a/host.toml")).unwrap();
    host.feed("run", &agent).refuses("is missing").prints("");
}

#[test]
fn without_a_cgroup_a_memory_hog_and_a_fork_loop_are_stopped() {
    let lab = Lab::new();
    for lacks in [NO_CGROUP.to_owned(), format!("{NO_CGROUP}; {NO_RANGE}")] {
        let machine = Machine::with(&lab, &lacks);
        let hog = |memory| {
            format!(
                "dago-run --memory {memory} -- sh -c '(head -c 200M /dev/zero; sleep 2) | tail | wc -c'"
            )
        };
        machine.bash(&hog("1G")).ok();
        machine.bash(&hog("64M")).exits(137).says("memory limit");
        let forks = |pids| {
            format!("dago-run --pids {pids} -- sh -c 'for i in $(seq 50); do sleep 60 & done'")
        };
        machine.bash(&forks(60)).ok();
        machine.bash(&forks(20)).fails().says("fork");
    }
}

#[test]
fn as_root_the_agent_is_not_root_and_no_helper_is_needed() {
    let lab = Lab::new();
    let secret = lab.write("data/secret", "");
    std::os::unix::fs::chown(&secret, Some(0), Some(0)).unwrap();
    Command::new("chmod").arg("660").arg(secret).run().ok();
    // With the cgroups hidden, so that root leaves the machine's own alone.
    let machine =
        Machine::with(&lab, &format!("{NO_CGROUP}; mount --bind /dev/null /usr/bin/newuidmap"));
    let jail = "dago-run --home root --report r.json --share data:/data -- cat /data/secret";
    machine.as_root(jail).exits(1).says("Permission denied");
    assert!(lab.read_json("r.json")["uid"].as_u64() > Some(65_535));
}

#[test]
fn supplementary_groups_are_dropped_unless_they_are_kept() {
    let lab = Lab::new();
    let file = lab.write("data/file", "for the group");
    std::os::unix::fs::chown(&file, Some(0), Some(4242)).unwrap();
    Command::new("chmod").arg("640").arg(file).run().ok();
    let run = |options: &str| {
        let ids = format!("--reuid {ACCOUNT} --regid {ACCOUNT} --groups 4242");
        let words =
            format!("{ids} dago-run --home sender --share data:/data {options} cat /data/file");
        Command::new("setpriv").args(words.split(' ')).current_dir(lab.path("")).run()
    };
    run("--keep-groups --").ok().prints("for the group");
    run("--").exits(1).says("Permission denied");
}

#[test]
fn a_share_is_read_only_in_the_mounts_below_it_and_hides_their_fifos() {
    let lab = Lab::new();
    lab.write("data/top", "top ");
    let below = "mkdir 'data/b c'; cd data/b*; mount -t tmpfs -o mode=777 none .; cd ../b*
                 echo below >file; mkfifo fifo; chmod 666 *; exec 5<>fifo; cd ../..";
    let machine = Machine::with(&lab, below);
    let run = |jail: &str, script: &str| {
        machine.bash(&format!("{jail} sh -c 'cd {}/b*; {script}'", lab.at("data")))
    };
    let jail = "dago-run --share data --";
    run(jail, "cat ../top file").ok().prints("top below\n");
    for (write, why) in [
        ("touch new", "Read-only"),
        ("echo >>file", "Read-only"),
        ("dd if=file of=fifo oflag=nonblock", "fifo"),
    ] {
        run(jail, write).fails().says(why);
        run("", write).ok();
    }
}

#[test]
fn a_port_is_allowed_by_name() {
    let (lab, db, web) = (Lab::new(), echo_server("127.0.0.2"), echo_server("127.0.0.3"));
    lab.write("hosts", "127.0.0.2 db.lab\n127.0.0.3 web.lab\n");
    let machine = Machine::with(&lab, "mount --bind hosts /etc/hosts");
    let jail = format!("dago-run --allow-port db.lab:{db} --allow-port WEB.lab:{web} --");
    let reach = |name, port: &str| machine.bash(&format!("{jail} sh -c '{}'", ask(name, port)));
    reach("db.lab", &db).ok().prints("hello\n");
    reach("web.lab", &web).ok().prints("hello\n");
    reach("db.lab", &web).fails().says("Permission denied");
    reach("host", &db).fails().says("Permission denied");
}

#[test]
fn a_home_that_forbids_running_files_is_no_obstacle() {
    let lab = Lab::new();
    let home = dago_tests::account().dir;
    for options in ["noexec", "ro", "exec"] {
        let mount = format!(
            "mount -t tmpfs -o {options},uid={} none {}",
            dago_tests::account().uid,
            home.display()
        );
        // With no range, since a lease in this home would be unknown to the other tests.
        let machine = Machine::with(&lab, &format!("{NO_RANGE}; {mount}"));
        lab.agent("agent", "result ran; chmod u+w /dago/dago-shim");
        machine.bash("dago-run agent").exits(1).prints("ran\n").says("Read-only file system");
    }
}
