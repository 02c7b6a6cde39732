//! `--observe` over logins of several accounts, against what plain ssh says.

use std::net::TcpListener;

use dago_tests::{Host, Lab, Run};

use crate::Machine;

/// The even ones have no subordinate range. The last is not in the group `logs`.
const ACCOUNTS: &str = r#"
    mkdir etc-changes etc-work; mkdir -p /run/sshd
    mount -t overlay -o lowerdir=/etc,upperdir=etc-changes,workdir=etc-work none /etc
    groupadd logs
    for n in $(seq 10); do
        useradd -l -m -d "$PWD/home$n" -s /bin/sh -p '*' -G logs -K SUB_UID_COUNT=$((n % 2 * 65536)) \
            -K SUB_GID_COUNT=$((n % 2 * 65536)) login$n
        mkdir home$n/.ssh; echo key >home$n/.ssh/id_ed25519; echo "note of $n" >home$n/note
        chown -R login$n: home$n; chmod -R go= home$n
        echo "web$n ansible_host=fleet ansible_user=login$n" >>hosts.ini
    done
    gpasswd -d login10 logs >/dev/null
    printf 'fine\nerror 7\n' >app.log; chgrp logs app.log; chmod 640 app.log
    mkdir 'a disk' alias; mount -t tmpfs -o size=3m fleet-disk 'a disk'; mount --bind home1 alias
    mkdir roots-home; mount --bind roots-home /root; mkdir /root/.ssh; echo key >/root/.ssh/id_rsa"#;

fn fleet<'a>(lab: &'a Lab) -> (Machine<'a>, Host<'a>) {
    let machine = Machine::with(lab, ACCOUNTS);
    let settings = "ForceCommand none\nMaxStartups 100\nPermitRootLogin yes";
    let host = machine.host("fleet").as_root().sshd(settings).start();
    (machine, host)
}

#[test]
fn ten_logins_see_under_observe_what_they_see_over_ssh() {
    let lab = Lab::new();
    let (machine, host) = fleet(&lab);
    machine.as_root("grep -c ^login /etc/subuid").prints("5\n");
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (port, root) = (listener.local_addr().unwrap().port(), lab.at(""));
    let script = format!(
        "ps -o user,pid,ppid,comm -p 1,{},{}; ps aux | awk '$2 == 1 {{print $1, $11}}'
         ss -ltnH | awk '/:{port} / || /{}:/ {{print $1, $4}}'; df --output=source,size,target / '{root}a disk'
         df -P | grep -c fleet-disk; grep fleet-disk /proc/mounts; dpkg-query -W openssl; hostname
         grep error {root}app.log; cat {root}home$(id -un | tr -d a-z)/note; id -un
         cat /proc/sys/net/ipv4/ip_local_port_range; find / -xdev -maxdepth 2 -name os-release 2>/dev/null",
        std::process::id(),
        machine.target,
        host.address
    );
    let send = [
        "send",
        "--bootstrap",
        "--observe",
        "--each",
        "hosts.ini",
        "--json",
        "--",
        "sh",
        "-c",
        &script,
    ];
    let ran = lab.dago(&send).never_says("subuid").never_says("only the jail");
    assert_eq!(ran.stderr.matches("running without cgroup").count(), 1, "{}", ran.stderr);
    let answers: Vec<serde_json::Value> = serde_json::from_str(&ran.stdout).unwrap();
    assert_eq!(answers.len(), 10);
    for (n, answer) in (1..).zip(answers) {
        let plain = lab.client("ssh", "sender").arg(format!("login{n}@fleet")).arg(&script).run();
        assert_eq!(plain.stdout.contains("error 7"), n < 10);
        let plain = plain.says(&format!(":{port}")).says(&format!("note of {n}")).says("root ");
        assert_eq!(answer["stdout"], plain.stdout, "{answer}");
        assert_eq!(answer["stderr"], plain.stderr);
    }
}

#[test]
fn a_logins_keys_are_hidden_by_every_path_and_root_reads_all_else_without_being_root() {
    let lab = Lab::new();
    let _fleet = fleet(&lab);
    let observe = |login: &str, script: &str| {
        let script = format!("cd {}; {script}", lab.at(""));
        lab.dago(&[
            "send",
            "-q",
            "--bootstrap",
            "--observe",
            &format!("{login}@fleet"),
            "--",
            "sh",
            "-c",
            &script,
        ])
    };
    observe("login1", "cat alias/note alias/.ssh/id_ed25519 home1/.ssh/id_ed25519")
        .exits(1)
        .prints("note of 1\n");
    let script = "cat home2/note /root/.ssh/id_rsa /etc/ssh/ssh_host_ed25519_key; stat -c %U:%G app.log home3
                  test -r app.log && test $(id -u) != 0 && ! echo x >>app.log && echo confined";
    observe("root", script).prints("note of 2\nroot:logs\nlogin3:login3\nconfined\n");
}
