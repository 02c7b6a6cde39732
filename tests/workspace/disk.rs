//! `--disk`.

use dago_tests::{Lab, Run, until};
use rustix::process::Signal;
use serde_json::json;

use crate::{run, scratch, sh};

#[test]
fn files_on_disk_are_no_memory_and_are_gone_at_the_end() {
    let lab = Lab::new();
    let write = "head -c 200M /dev/zero >f && head -c 200M /dev/zero >/tmp/f && cp /bin/echo /var/tmp && sleep 0.3 && /var/tmp/echo fits";
    run(&lab, "--memory 128M --storage 1G", write).exits(137).reports("reason", "memory");
    run(&lab, "--memory 128M --disk 1G", write).ok().prints("fits\n");
    let closed = "mkdir -p a/b; touch a/b/c; chmod 0 a/b a; cd /tmp; perl -e 'mkdir q(d) and chdir q(d) for 1..400'; stat -fc %T /dev/shm";
    run(&lab, "--disk 1G", closed).ok().prints("tmpfs\n");
    assert_eq!(scratch(&lab), "");
}

#[test]
fn a_jail_that_passes_its_size_ends_however_it_has_done_so() {
    let lab = Lab::new();
    let fill = "head -c 8M /dev/zero";
    for (script, control) in [
        // It ends by itself before any count would be due.
        (format!("{fill} >a; {fill} >/tmp/b"), ""),
        (format!("mkdir a; {fill} >a/a; {fill} >a/b; chmod 0 a"), "sleep 60"),
        (format!("exec 3>a 4>b; rm a b; {fill} >&3; {fill} >&4"), "sleep 60"),
        ("seq 4000 | xargs touch".into(), "sleep 60"),
        ("head -c 30M /dev/zero >a".into(), ""),
    ] {
        run(&lab, "--disk 40M", &script).ok();
        let ran = run(&lab, "--disk 10M", &format!("{script}; {control}")).exits(137);
        ran.reports("reason", "disk")
            .reports("limits_hit", json!(["disk"]))
            .says("disk limit of 10MiB");
    }
    run(&lab, "--disk 10M", "fallocate -l 1T a").fails();
    let past_the_end = "touch a; fallocate -n -l 50M a; perl -e 'open F, q(>>a); ioctl F, 0x4030582a, $r = pack q(x8 q q x24), 0, 5e7'
                        fallocate -l 1M a && fallocate -p -l 512K a && du -k a";
    run(&lab, "--disk 10M", past_the_end).ok().prints("512\ta\n");
    assert_eq!(scratch(&lab), "");
}

#[test]
fn a_sandbox_that_passes_its_size_ends_and_says_so() {
    let lab = Lab::new();
    let w = lab.sandbox("--disk 10M");
    w.exec("", "head -c 8M /dev/zero >a").ok();
    w.exec("", "head -c 8M /dev/zero >b").exits(137).reports("reason", "disk");
    until("it ended", || lab.sandbox_supervisors().is_empty());
    w.exec("", "true").exits(125).says("disk limit");
    assert_eq!(scratch(&lab), "");
}

#[test]
fn what_a_crash_leaves_is_deleted_at_the_next_start() {
    let lab = Lab::new();
    let start = || {
        let script = "mkdir a; echo secret >a/b; chmod 0 a; echo ready; sleep 100";
        lab.command("dago-run")
            .args(["--disk", "10M", "--", "sh", "-c", script])
            .start()
            .hear("ready")
    };
    let files = || sh(&lab, "find sender/scratch -mindepth 3 -maxdepth 3 | wc -l");
    start().signal(Signal::KILL).wait();
    until("the helper deleted them", || files() == "0");

    let running = start();
    let helpers = dago_tests::processes("--internal-scratch");
    helpers.iter().find(|one| one.parent == running.child.id() as i32).unwrap().kill();
    running.signal(Signal::KILL).wait();
    assert_eq!(files(), "3");
    until("a start deleted them", || run(&lab, "", "true").status == 0 && scratch(&lab).is_empty());
}

#[test]
fn a_setting_moves_the_scratch_folder_and_no_share_may_show_it() {
    let lab = Lab::new();
    let configure = |folder: &str| {
        lab.write(
            "sender/host.toml",
            format!("waive = ['cgroup']\naudit.syslog = ''\nscratch = '{folder}'"),
        )
    };
    configure(&lab.at("elsewhere/scratch"));
    let w = lab.sandbox("--disk 10M");
    assert_eq!(
        sh(&lab, "ls elsewhere/scratch | cut -d. -f1; stat -c %a elsewhere/scratch"),
        "jail\n700"
    );
    run(&lab, "--share elsewhere:/x", "true").refuses("can't share");
    sh(&lab, "cd elsewhere/scratch; mkdir jail.notes.old jail.1.2 copy.of.my.thesis");
    run(&lab, "", "true").ok();
    sh(&lab, "cd elsewhere/scratch; rmdir jail.notes.old jail.1.2 copy.of.my.thesis");
    w.remove().ok();
    configure("/usr/nowhere");
    run(&lab, "--disk 10M", "true").refuses("`scratch` in host.toml");
}

#[test]
fn an_agent_asks_for_a_disk_and_its_home_travels() {
    let lab = Lab::new();
    let _hosts = ["a", "b"].map(|name| lab.host(name, "disk = '100M'\nstorage = '1M'"));
    let _stingy = lab.host("c", "");
    lab.write("big/agent.toml", "disk = '50M'");
    lab.agent("big", "[ $DAGO_HOP = 1 ] || { head -c 20M /dev/zero >state; go b; }; result $DAGO_HOST $(wc -c <state)");
    lab.dago(&["send", "a", "big"]).ok().prints("b 20971520\n");
    lab.dago(&["send", "c", "big"]).refuses("disk is not granted");
    lab.dago(&["send", "a", "--disk", "1G", "--", "true"])
        .refuses("disk = 1GiB, and 100MiB is granted");
    lab.dago(&["send", "a", "--", "stat", "-fc", "%T", "."]).ok().prints("tmpfs\n");
    lab.dago_run(&["big"]).refuses("--disk");
}
