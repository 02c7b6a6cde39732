//! `--observe`. tests/root/fleet.rs compares its answers with those of plain ssh.

use std::os::unix::net::{UnixDatagram, UnixListener};

use dago_tests::{Lab, Run, project};

const OBSERVE: [&str; 2] = ["--observe", "-q"];

#[test]
fn nothing_of_the_machines_can_be_written() {
    let lab = Lab::new();
    lab.bash("echo old >file; mkfifo fifo").ok();
    let mut fifo = lab.command("cat").arg("fifo").start();
    let script = format!(
        "cd {}; cat file; exec 2>/dev/null
         for try in 'echo new >file' 'rm file' 'touch file' 'chmod 0 file' 'mkdir new' 'touch /tmp/new' \
             'echo new >fifo' 'echo 0 >/proc/self/oom_score_adj' 'echo new >/proc/{}/root$PWD/file'; do
             (eval \"$try\") && echo \"$try\"
         done; echo own >~/a; cp ~/a $TMPDIR/b; cp ~/a /dev/shm; cat $TMPDIR/b >/dev/stdout",
        lab.at(""),
        std::process::id()
    );
    lab.jail(&OBSERVE, &script).ok().prints("old\nown\n");
    assert!(lab.read("file") == "old\n" && fifo.child.try_wait().unwrap().is_none());
}

#[test]
fn a_process_of_the_same_account_shows_but_takes_no_signal_and_keeps_its_memory() {
    let lab = Lab::new();
    let mut sleeper = lab.command("sleep").arg("600").start();
    let program = format!(
        "import os, signal\npid = {}\nprint(open(f'/proc/{{pid}}/comm').read().strip())
for act in (lambda: os.kill(pid, 9), lambda: signal.pidfd_send_signal(os.open(f'/proc/{{pid}}', 0), 9),
            lambda: open(f'/proc/{{pid}}/environ').read(), lambda: open(f'/proc/{{pid}}/mem')):
    try: act()
    except OSError: print('no')",
        sleeper.child.id()
    );
    lab.python(&OBSERVE, &program).ok().prints("sleep\nno\nno\nno\nno\n");
    assert!(sleeper.child.try_wait().unwrap().is_none());
}

#[test]
fn no_socket_of_the_machines_can_be_reached_even_if_a_mechanism_allows_the_call() {
    let lab = Lab::new();
    let (stream, datagram) =
        (UnixListener::bind(lab.path("s")).unwrap(), UnixDatagram::bind(lab.path("d")).unwrap());
    let tcp = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let program = format!(
        "import os\nfrom socket import *\nos.chdir({:?})\nprint(os.path.exists('s'), len(socketpair()))
for act in (lambda: socket(AF_UNIX), lambda: socketpair(AF_UNIX, SOCK_DGRAM), lambda: socketpair(AF_UNIX, SOCK_RAW),
            lambda: socket(AF_UNIX).connect('s'), lambda: socketpair()[0].connect('s'),
            lambda: socketpair(AF_UNIX, SOCK_DGRAM)[0].sendto(b'x', 'd'), lambda: create_connection(('127.0.0.1', {}))):
    try: act(); print('yes')
    except OSError: pass",
        lab.at(""),
        tcp.local_addr().unwrap().port()
    );
    lab.python(&OBSERVE, &program).ok().prints("True 2\n");
    let watching = "waive = ['cgroup']\naudit.syslog = ''\ntier.default.mechanisms = ['m']\n\
                    [[mechanism]]\nname = 'm'\non = 'sys:socket'\nwhen = 'cputime > 1000'\ndo = 'return'";
    lab.write("sender/host.toml", watching);
    lab.python(&OBSERVE, &program).ok().prints("True 2\n");
    stream.set_nonblocking(true).and(datagram.set_nonblocking(true)).unwrap();
    assert!(stream.accept().is_err() && datagram.recv(&mut [0]).is_err());
}

#[test]
fn the_accounts_keys_and_dagos_state_are_hidden() {
    let lab = Lab::new();
    for file in [
        "home/.ssh/id_rsa",
        "home/.aws/credentials",
        "linked",
        "named",
        "sender/keys/k",
        "home/open",
    ] {
        lab.write(file, format!("{file}\n"));
    }
    lab.write("home/.ssh/config", "Include config.d/*\n");
    lab.write("home/.ssh/config.d/work", format!("IdentityFile {}\n", lab.at("n%h")));
    lab.bash("ln -s $PWD/linked home/.ssh/id_linked").ok();
    let read = "cat home/open home/.ssh/id_rsa home/.aws/credentials linked named sender/keys/k";
    lab.bash(&format!("HOME=$PWD/home dago-run -q --observe -- sh -c \"cd $PWD; {read}\""))
        .exits(1)
        .prints("home/open\n")
        .says("id_rsa: Permission denied");
}

#[test]
fn a_tier_has_to_grant_it_and_then_gives_only_what_all_may_read() {
    let lab = Lab::new();
    lab.bash("echo public >public; (umask 077; echo private >private)").ok();
    let host = lab.host("web", "");
    let ask = || {
        lab.dago(&["send", "web", "--observe", "--", "cat", &lab.at("public"), &lab.at("private")])
    };
    ask().refuses("`observe = true` in the tier");
    host.configure("", "observe = true");
    ask().exits(1).prints("public\n");
    lab.dago(&["send", "web", "--", "cat", &lab.at("public")]).exits(1).prints("");
    lab.jail(&["--observe", "--disk", "1G"], "true").refuses("leave out --disk");
}

#[test]
fn agents_in_each_language_and_sandboxes_can_observe() {
    let lab = Lab::new();
    let _web = lab.host("web", "observe = true");
    for code in [
        "result seen; echo 1 >made",
        "#!/usr/bin/python3\nimport dago\ndago.result('seen')\nopen('made', 'w')",
        "#!/usr/bin/perl\nuse dago;\ndago::result('seen'); open my $f, '>', 'made';",
        "#!/usr/bin/tclsh\nresult seen; open made w",
    ] {
        lab.write("agent/agent.code", code);
        lab.bash("rm -rf out; dago send -q web agent --observe --out out && ls out/made")
            .prints("seen\nout/made\n");
    }
    let sandbox = lab.sandbox("--observe");
    sandbox.exec("", &format!("ls {}", project("examples/enclave/host.toml").display())).ok();
    sandbox.cp("agent/agent.code :in").ok();
    sandbox.exec("-t", "tty; ls").ok().says("/dev/pts").says("in");
}

#[test]
fn a_question_about_the_machine_is_told_once_that_it_saw_the_jail() {
    let lab = Lab::new();
    let _hosts = ["web1", "web2"].map(|name| lab.host(name, ""));
    lab.write("hosts.txt", "web[1:2]");
    for line in [
        "dago-run -- ps aux",
        "dago send web1 -- sh -c 'df | head'",
        "dago send --each hosts.txt -- ss -ltn",
    ] {
        assert_eq!(lab.bash(line).ok().stderr.matches("saw only the jail").count(), 1, "{line}");
    }
    for line in ["dago-run --observe -- ps aux", "dago-run -q -- ps aux", "dago-run -- echo ps"] {
        lab.bash(line).ok().never_says("saw only the jail");
    }
}
