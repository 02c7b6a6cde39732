//! What goes wrong between two steps of DAGO's, or takes long at the worst moment.

use std::net::UdpSocket;

use dago_tests::{Lab, Run, ask, echo_server};

use crate::Machine;

/// A machine whose name server never answers, and whose /etc/hosts is the lab's `hosts`.
fn with_silent_name_server(lab: &Lab) -> (Machine<'_>, UdpSocket) {
    let address = format!("127.53.{}.{}", fastrand::u8(..), fastrand::u8(1..255));
    let silent = UdpSocket::bind((&*address, 53)).unwrap();
    lab.write("nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n");
    lab.write("resolv.conf", format!("nameserver {address}\noptions timeout:30 attempts:5\n"));
    lab.write("hosts", "");
    let bind =
        "for file in nsswitch.conf resolv.conf hosts; do mount --bind $file /etc/$file; done";
    (Machine::with(lab, bind), silent)
}

#[test]
fn a_name_server_that_does_not_answer_puts_off_no_limit_and_no_other_port() {
    let (lab, port) = (Lab::new(), echo_server("127.0.0.1"));
    let (machine, _silent) = with_silent_name_server(&lab);
    let run = |options: &str, then: &str| {
        lab.write(
            "agent.sh",
            format!("exec 3<>/dev/tcp/slow.test/1; sleep 0.2; {then}; echo survived"),
        );
        machine.bash(&format!("dago-run --allow-port slow.test:1,{port} {options} agent.sh"))
    };
    run("--wall-time 1s", "sleep 2")
        .exits(124)
        .never_says("survived")
        .says("its name server has not answered");
    run("--memory 64M", "(head -c 200M /dev/zero; sleep 2) | tail >/dev/null")
        .exits(137)
        .never_says("survived");
    run("", &ask("host", &port)).ok().says("survived");
}

#[test]
fn a_look_up_that_times_out_blames_the_name_server() {
    let lab = Lab::new();
    let (machine, silent) = with_silent_name_server(&lab);
    let address = silent.local_addr().unwrap().ip();
    let settings = format!("nameserver {address}\noptions timeout:4 attempts:1\n");
    std::fs::write(lab.path("resolv.conf"), settings).unwrap();
    machine
        .bash("dago-run --allow-port slow.test:1 -- bash -c 'cat </dev/tcp/slow.test/1'")
        .fails()
        .says("see whether the host's name server answers");
}

#[test]
fn a_name_that_was_not_found_is_looked_up_again() {
    let (lab, port) = (Lab::new(), echo_server("127.0.0.1"));
    let (machine, _silent) = with_silent_name_server(&lab);
    std::fs::write(lab.path("nsswitch.conf"), "passwd: files\ngroup: files\nhosts: files\n")
        .unwrap();
    let script =
        format!("until {} 2>/dev/null | grep hello; do sleep 0.1; done", ask("late.test", &port));
    let mut command = lab.command_under(&machine.wrapper(), "dago-run");
    command.args(["--allow-port", &format!("late.test:{port}"), "--", "bash", "-c", &script]);
    let running = command.start().hear("no address is known");
    std::fs::write(lab.path("hosts"), "127.0.0.1 late.test\n").unwrap();
    running.wait().ok();
}

#[test]
fn a_share_that_is_swapped_after_its_check_is_refused() {
    let lab = Lab::new();
    lab.write("public/data/file", "");
    lab.write("sender/keys/secret", "");
    lab.write("profile.json", include_str!("../../seccomp-profiles/default.json"));
    // The profile is read after the shares are checked and before the jail is built.
    let swap = "mv public old; mkdir public; mv sender/keys public/data";
    let run = |between: &str| {
        lab.bash(&format!(
            "rm -f fifo.json; mkfifo fifo.json; {{ {between}; cat profile.json; }} >fifo.json &
             dago-run -q --seccomp fifo.json --share public/data:/data -- ls /data"
        ))
    };
    run(":").ok().prints("file\n");
    run(swap).refuses("was replaced after it had been checked").prints("");
}

#[test]
fn a_uid_is_not_leased_while_it_is_unknown_whether_its_last_jail_is_gone() {
    let lab = Lab::new();
    let first =
        lab.bash(&format!("grep ^{}: /etc/subuid | cut -d: -f2", dago_tests::ACCOUNT)).line();
    let uid = first.parse::<u32>().unwrap() + 9000 + fastrand::u32(..1000);
    lab.write("sender/host.toml", format!("uids = '{uid}-{uid}'\nwaive = ['cgroup']"));
    // A lease's length is the number of its last PID 1.
    let run = |errno: &str| {
        lab.bash(&format!(
            "mkdir -p ~/.local/state/dago/leases; truncate -s 1 ~/.local/state/dago/leases/{uid}
             strace -o /dev/null -e inject=pidfd_open:error={errno} dago-run -- echo ran"
        ))
    };
    run("EMFILE").refuses("can't tell whether UID").prints("");
    run("ESRCH").ok().prints("ran\n");
}
