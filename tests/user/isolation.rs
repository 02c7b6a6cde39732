//! What a jail sees and may do. Each test has a control: the same action outside, or when allowed.

use std::os::unix::net::UnixListener;

use dago_tests::{Lab, Run};

#[test]
fn every_namespace_is_the_jails_own() {
    let lab = Lab::new();
    let script = "cd /proc/self/ns; readlink user mnt pid ipc uts cgroup net";
    let (inside, outside) = (lab.jail(&[], script).line(), lab.bash(script).line());
    assert_eq!(inside.lines().count(), 7);
    assert!(inside.lines().all(|namespace| !outside.contains(namespace)), "{inside}\n{outside}");
}

#[test]
fn one_uid_and_gid_are_mapped_and_neither_is_the_accounts() {
    let lab = Lab::new();
    let ran = lab.jail(&[], "cat /proc/self/uid_map /proc/self/gid_map").ok();
    let maps: Vec<Vec<&str>> =
        ran.stdout.lines().map(|line| line.split_whitespace().collect()).collect();
    assert_eq!((maps.len(), maps[0][2], maps[1][2]), (2, "1", "1"));
    assert_eq!(maps[0][1], ran.report["uid"].to_string());
    assert_ne!(maps[0][1], lab.bash("id -u").line());
    assert_ne!(maps[1][1], lab.bash("id -g").line());
}

#[test]
fn ps_shows_two_live_agents_under_two_uids() {
    let lab = Lab::new();
    let mark = format!("600.{}", fastrand::u32(..));
    let script = format!("(echo up; exec sleep {mark})");
    let start = || lab.command("dago-run").args(["--", "sh", "-c", &script]).start().hear("up\n");
    let _agents = [start(), start()];
    let ps = format!(
        "ps -eo uid=,args= | awk '$2 == \"sleep\" && $3 == \"{mark}\" {{print $1}}' | sort -u"
    );
    dago_tests::until("ps showed two UIDs", || lab.bash(&ps).stdout.lines().count() == 2);
    let own = lab.bash("id -u").line();
    assert!(lab.bash(&ps).stdout.lines().all(|uid| uid != own));
}

#[test]
fn the_hosts_files_and_processes_do_not_show() {
    let lab = Lab::new();
    let file = lab.write("data/file", "public");
    let cat = format!("cat {}", file.display());
    lab.jail(&[], &cat).fails().says("No such file");
    lab.jail(&["--share", "data"], &cat).ok().prints("public");
    lab.jail(&[], "cat /etc/passwd; ls /home").ok().never_says(dago_tests::ACCOUNT);
    lab.jail(&[], "ls /etc/ssh || ls /etc/shadow || ls /root || ls /var/log").fails();
    let pids = lab.jail(&[], "cd /proc; echo [0-9]*").ok();
    assert_eq!(pids.stdout == "1 2\n", dago_tests::has_own_proc());
    let devices = "fd full null ptmx pts random shm stderr stdin stdout tty urandom zero\n";
    lab.jail(&[], "cd /dev; echo *").ok().prints(devices);
}

#[test]
fn only_the_storage_is_writable() {
    let lab = Lab::new();
    lab.jail(&[], "touch ~/a /tmp/a /dev/shm/a && echo one >/dev/stdout").ok().prints("one\n");
    for path in ["/a", "/usr/a", "/etc/passwd", "/dev/a", "/dago/dago-shim"] {
        lab.jail(&[], &format!("chmod u+w {path} || touch {path}"))
            .fails()
            .says("Read-only file system");
    }
}

#[test]
fn no_capability_is_held_or_can_be_gained() {
    let status =
        Lab::new().jail(&[], "read -r _ _ _ init _ </proc/self/stat; grep -hE '^(Cap|NoNewPrivs|Seccomp:)' /proc/{$init,self}/status");
    let lines: Vec<_> = status.stdout.lines().collect();
    assert_eq!(lines.iter().filter(|line| line.ends_with("\t0000000000000000")).count(), 10);
    assert_eq!(
        lines.iter().filter(|line| ["NoNewPrivs:\t1", "Seccomp:\t2"].contains(line)).count(),
        4
    );
}

#[test]
fn no_user_namespace_can_be_nested() {
    let lab = Lab::new();
    lab.bash("unshare --user true").ok();
    lab.jail(&[], "unshare --user true").fails().says("Operation not permitted");
    let most = lab.jail(&[], "cat /proc/sys/user/max_user_namespaces").ok();
    assert_eq!(most.stdout == "0\n", dago_tests::has_own_proc());
    lab.jail(&[], "echo 5 >/proc/sys/user/max_user_namespaces").fails();
}

#[test]
fn seccomp_denies_what_the_profile_does_not_list() {
    let lab = Lab::new();
    for attempt in [
        "import ctypes; assert ctypes.CDLL(None).ptrace(0, 0, 0, 0) == 0",
        "import socket; socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 15)",
    ] {
        lab.command("/usr/bin/python3").args(["-c", attempt]).run().ok();
        lab.python(&[], attempt).exits(1).says("Error");
    }
}

#[test]
fn no_variable_or_descriptor_is_inherited() {
    let lab = Lab::new();
    lab.write("file", "through nine");
    let under =
        |jail: &str, script: &str| lab.bash(&format!("SECRET=s {jail} bash -c '{script}' 9<file"));
    under("", "printenv SECRET && cat <&9").ok().prints("s\nthrough nine");
    under("dago-run --", "printenv SECRET").exits(1);
    under("dago-run --", "cat <&9").fails().says("Bad file descriptor");
    under("dago-run --", "ls /proc/self/fd").ok().prints("0\n1\n2\n3\n");
    under("dago-run --env SECRET --", "printenv SECRET").ok().prints("s\n");
}

#[test]
fn no_keyring_is_inherited() {
    let lab = Lab::new();
    let under = |jail: &str| {
        let look = "sh -c 'keyctl print %user:token; cat /proc/keys'";
        lab.bash(&format!(
            "keyctl session - sh -c \"keyctl add user token hidden @s; {jail} {look}\""
        ))
    };
    let control = under("").says("hidden");
    assert_eq!(control.stdout.contains("token: "), dago_tests::has_own_proc());
    // With no filter, so that only the new keyring stands in the way.
    lab.write("open.json", r#"{"defaultAction": "SCMP_ACT_ALLOW"}"#);
    under("dago-run --seccomp ./open.json --")
        .says("Can't find")
        .never_says("hidden")
        .never_says("token: ");
}

#[test]
fn no_terminal_is_inherited() {
    let lab = Lab::new();
    let on_a_terminal = |jail: &str| {
        let look = "bash -c 'for n in 0 1 2; do test -t $n && echo has; done; echo has >/dev/tty; echo done'";
        lab.command("script").args(["-qec", &format!("{jail} {look}"), "/dev/null"]).run()
    };
    assert_eq!(on_a_terminal("").stdout.matches("has").count(), 4);
    on_a_terminal("dago-run -q --").says("done").never_says("has");
}

#[test]
fn the_agent_can_not_reach_into_its_pid_1() {
    let lab = Lab::new();
    let attempts = |pid: &str| {
        [
            format!("ls /proc/{pid}/fd"),
            format!("head -c0 /proc/{pid}/mem"),
            format!("cat /proc/{pid}/environ"),
        ]
    };
    for (own, init) in attempts("self").iter().zip(attempts("1")) {
        lab.jail(&[], own).ok();
        lab.jail(&[], &init).fails();
    }
    lab.jail(&[], "prlimit --nofile=20 true && renice -n 15 -p 0").ok();
    lab.jail(&[], "prlimit --pid 1 --nofile=1 || renice -n 19 -p 1").fails();
    lab.jail(&[], "kill -KILL 1; kill -STOP 1; kill -TERM 1; exit 7").exits(7);
}

#[test]
fn a_share_is_read_only_and_can_be_placed() {
    let lab = Lab::new();
    lab.write("data/deep/file", "text");
    lab.bash("chmod -R a+w data").ok();
    let share = ["--share", "data:/data", "--share", "absent?:/absent"];
    lab.jail(&share, "cat /data/deep/file; ! test -e /absent").ok().prints("text");
    lab.jail(&share, "echo x >/data/deep/file || touch /data/new").fails().says("Read-only");
    lab.jail(&["--share", "absent"], "true").refuses("can't share absent");
    lab.bash("chmod 700 data").ok();
    lab.jail(&share, "true").refuses("chmod -R g+rX").never_says("o+rX");
}

#[test]
fn no_socket_or_fifo_of_the_host_is_reachable_under_a_share() {
    let lab = Lab::new();
    let _listener = UnixListener::bind(lab.folder("data").join("socket")).unwrap();
    lab.bash("mkfifo data/fifo && chmod 777 data/*").ok();
    let _reader =
        std::fs::File::options().read(true).write(true).open(lab.path("data/fifo")).unwrap();
    let data = lab.at("data");
    for attempt in [
        format!("import socket; socket.socket(socket.AF_UNIX).connect('{data}/socket')"),
        format!("import os; os.open('{data}/fifo', os.O_WRONLY | os.O_NONBLOCK)"),
    ] {
        lab.command("/usr/bin/python3").args(["-c", &attempt]).run().ok();
        lab.python(&["--share", "data"], &attempt).exits(1).never_says("FileNotFoundError");
    }
    lab.jail(&["--share", "data/socket"], "true").refuses("neither a folder nor a regular file");
}

#[test]
fn a_share_that_holds_dagos_keys_is_refused() {
    let lab = Lab::new();
    lab.identity("sender");
    lab.write("elsewhere/key", "");
    lab.write("data/file", "");
    lab.jail(&["--share", "elsewhere", "--share", "data"], "true").ok();
    lab.write("sender/ssh_config", format!("IdentityFile {}\n", lab.at("elsewhere/key")));
    lab.bash("ln -s ../sender data/link").ok();
    for share in [".", "sender", "sender/key", "data/link", "elsewhere"] {
        lab.jail(&["--share", share], "true").refuses("DAGO's own keys");
    }
}

#[test]
fn the_jail_has_its_own_name_and_ipc() {
    let lab = Lab::new();
    lab.write("sender/host.toml", "name = 'penne'\nwaive = ['cgroup', 'proc']");
    lab.jail(&[], "uname -n; echo $DAGO_HOST").ok().prints("penne\npenne\n");
    let holder = "ipcmk -M 4096 >/dev/null; ipcs -m | grep -c 4096; echo up; sleep 600";
    let holder = lab.command("dago-run").args(["--", "sh", "-c", holder]).start().hear("up\n");
    assert!(holder.output().starts_with("1\n"));
    lab.jail(&[], "ipcs -m").ok().never_says("4096");
}
