//! Kernels and file systems that this machine does not have. strace makes their calls answer as there.

use dago_tests::{Lab, Ran, Run, account};

/// A line for bash, with these options for strace.
fn traced(lab: &Lab, options: &str, script: &str) -> Ran {
    let wrapper =
        Vec::from_iter(["strace", "-f", "-o", "trace"].into_iter().chain(options.split(' ')));
    lab.command_under(&wrapper, "bash").args(["-c", script]).run()
}

#[test]
fn a_call_that_the_kernel_lacks_is_named_with_the_kernel_that_has_it() {
    for (call, error, version) in
        [("mount_setattr", "ENOSYS", "5.12"), ("close_range", "EINVAL", "5.11")]
    {
        let (lab, options) = (Lab::new(), format!("-e inject={call}:error={error}"));
        let words = traced(&lab, &options, "dago doctor --json")
            .findings()
            .get("jail", "failed")
            .to_string();
        assert!(
            words.contains("old_kernel") && words.contains(call) && words.contains(version),
            "{words}"
        );
        traced(&lab, &options, "dago-run -- true")
            .refuses(&format!("this kernel lacks {call}"))
            .says(version);
    }
}

#[test]
fn a_kernel_with_no_landlock_runs_jails_and_says_what_an_observer_lacks() {
    let (lab, options) = (Lab::new(), "-e inject=landlock_create_ruleset:error=ENOSYS");
    traced(&lab, options, "dago-run -- echo ran").ok().prints("ran\n").never_says("landlock");
    traced(&lab, options, "dago-run --observe -- true")
        .ok()
        .says("landlock (a program under --observe can write");
    lab.write("sender/host.toml", "waive = ['cgroup']\naudit.syslog = ''");
    traced(&lab, options, "dago-run --observe -- true").refuses("\"landlock\" is missing");
}

#[test]
fn a_kernel_that_refuses_landlocks_scope_for_signals_still_gets_the_other_rules() {
    let lab = Lab::new();
    traced(&lab, "-e trace=landlock_create_ruleset", "dago-run -- true").ok();
    // Those before it only ask for the version.
    let Some(index) = lab
        .read("trace")
        .lines()
        .filter(|line| line.contains("ruleset("))
        .position(|line| !line.contains("(NULL"))
    else {
        return eprintln!("this kernel has no Landlock");
    };
    let options = format!(
        "-e trace=/^landlock -e inject=landlock_create_ruleset:error=EINVAL:when={}",
        index + 1
    );
    traced(&lab, &options, "dago-run -- echo ran").ok().prints("ran\n");
    lab.bash("grep -c INJECTED trace; grep -c 'landlock_restrict_self.* = 0' trace")
        .prints("1\n1\n");
}

#[test]
fn an_image_is_replaced_where_two_names_can_not_be_exchanged() {
    let lab = Lab::new();
    let import = "mkdir -p root/bin; cp /bin/busybox root/bin/cat; date +%N >root/version; tar -C root -c . | dago image import - --name tiny";
    lab.bash(import).ok();
    traced(&lab, "-e trace=renameat2 -e inject=renameat2:error=EINVAL", import).ok();
    assert!(lab.read("trace").contains("RENAME_EXCHANGE) = -1 EINVAL"));
    lab.dago_run(&["--image", "tiny", "--", "cat", "/version"])
        .ok()
        .prints(&lab.read("root/version"));
}

#[test]
fn two_machines_that_share_a_home_over_nfs_keep_apart() {
    let lab = Lab::new();
    let (home, _web) = (account().dir, lab.host("web", ""));
    let on = |machine: &str, script: &str| {
        let as_nfs = format!(
            "hostname {machine}; exec strace -f -o /dev/null -P {} -P {} -e inject=statfs:poke_exit=@arg2=6969000000000000 \"$@\"",
            home.display(),
            lab.at("sender")
        );
        lab.command_under(&["unshare", "--uts", "sh", "-c", &as_nfs, "sh"], "bash")
            .args(["-c", script])
            .run()
    };
    // What another machine is working on, with locks that don't show here.
    let others = ["sender/scratch/jail.1.0123456789abcdef", "sender/images/.work-second@1"]
        .map(|name| lab.folder(name));
    let work = "mkdir -p root/bin; echo >root/bin/x; tar -C root -c . | dago image import - --name tiny && dago-run --disk 9M -- touch made";
    on("first", work).ok();
    assert!(
        others.iter().all(|folder| folder.exists())
            && home.join(".local/state/dago/leases/first").is_dir()
    );
    on("second", work).ok();
    assert!(!others[1].exists());
    for machine in ["first", "second"] {
        lab.command_under(
            &["unshare", "--uts", "sh", "-c", &format!("hostname {machine}; exec \"$@\""), "sh"],
            "dago",
        )
        .args(["info", "web"])
        .run()
        .ok();
    }
    lab.bash("ls sender/ssh | wc -l").prints("2\n");
}
