//! The .deb, and docs/host.md word for word: every command comes from the page.

use std::fs;
use std::process::Command;

use dago_tests::{Gate, Ran, Run, project, until};
use serde_json::json;

use crate::{jails, turn};

/// The page's machine, with an administrator, Ada, and someone who has an account there.
struct Penne;

impl Penne {
    fn new() -> Self {
        root(&format!(
            "hostname penne; echo 127.0.0.1 penne >>/etc/hosts
             for who in penne ada you; do useradd --create-home --password '*' $who; done
             echo 'penne,you ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/page
             cp {}/*.deb ~penne",
            project("package").display()
        ))
        .ok();
        typed("ada", "ssh-keygen -q -t ed25519 -N '' -f ~/.ssh/id_ed25519").ok();
        root("cp ~ada/.ssh/id_ed25519.pub ~penne/ada.pub; cp ~penne/ada.pub ~you").ok();
        Self
    }
}

impl Drop for Penne {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let logs = "journalctl -n 60 --no-pager; cat {/var/lib/dago,~you}/.local/state/dago/spool/errors.log";
            eprintln!("{}", root(logs).stdout);
        }
        root(
            "set +e; ! test -e /usr/bin/dago || dpkg --purge dago
             systemctl mask --now --no-reload ssh; mkdir -p /run/sshd
             hostname guest; sed -i /penne/d /etc/hosts
             rm -f /etc/sudoers.d/page /etc/ssh/sshd_config.d/dago.conf /etc/systemd/system/dago*
             for who in dago you; do loginctl disable-linger $who && systemctl stop user@$(id -u $who); done
             for who in dago penne ada you; do pkill -KILL -u $who; userdel --force --remove $who; done",
        );
    }
}

#[track_caller]
fn root(script: &str) -> Ran {
    Command::new("bash").args(["-ec", script]).env("PATH", "/usr/sbin:/usr/bin").run()
}

/// A line that `who` types in their home.
#[track_caller]
fn typed(who: &str, line: &str) -> Ran {
    let login = r#"cd /home/$0; exec setpriv --reuid $0 --regid $0 --init-groups --reset-env \
        env XDG_RUNTIME_DIR=/run/user/$(stat -c %u .) bash -ec "$1""#;
    Command::new("sh").args(["-c", login, who, line]).run()
}

/// Runs the commands under a heading of the page, each as the one whom its prompt names. Returns
/// all that they printed.
fn follow(heading: &str) -> String {
    let page = fs::read_to_string(project("docs/host.md")).unwrap();
    let section = page.split("\n## ").find(|section| section.starts_with(heading)).unwrap();
    let prompted = section.lines().filter_map(|line| line.split_once("$ "));
    let commands: Vec<_> = prompted.filter(|(who, _)| !who.contains(' ')).collect();
    assert!(!commands.is_empty());
    commands.iter().map(|(who, line)| typed(who, line).ok().stdout).collect()
}

/// Ada runs the lines that `allow` printed for her.
fn ada_follows(printed: &str) {
    let lines: Vec<_> = printed.lines().filter(|line| line.contains(">> ~/.ssh/")).collect();
    // The usual key exchange takes seconds under emulation.
    typed("ada", "echo KexAlgorithms curve25519-sha256 >.ssh/config").ok();
    typed("ada", &lines.join("\n")).ok();
}

fn ada_sends_the_pages_agent() {
    let listed = follow("Send an agent");
    let id = listed.lines().nth(1).unwrap().split(' ').next().unwrap();
    typed("ada", &format!("ssh dago@penne wait {id}")).ok().prints("hello from penne\n");
}

/// `init` told the administrator to run just the commands that the page has.
fn the_page_has_the_steps_in(printed: &str) {
    let page = fs::read_to_string(project("docs/host.md")).unwrap();
    let steps: Vec<_> = printed.lines().filter(|line| line.starts_with("  sudo ")).collect();
    assert!(!steps.is_empty() && steps.iter().all(|step| page.contains(step.trim())), "{printed}");
}

/// Sends by scp an agent that runs `first`, and then waits at the gate. Returns its ID.
fn send_and_hold(gate: &Gate, first: &str) -> String {
    root(&format!("sed -i \"s/^#ports.*/{}/\" ~dago/.config/dago/host.toml", gate.tier())).ok();
    let code = format!("{first}\n{}\nresult hop $DAGO_HOP attempt $DAGO_ATTEMPT", gate.wait());
    typed("ada", &format!("echo '{code}' >agent.code; tar -cf held.tar agent.code")).ok();
    typed("ada", "scp held.tar dago@penne:").ok();
    gate.await_callers(1);
    gate.heard()[0].split(' ').next().unwrap().to_owned()
}

/// As the kernel shows it, for the one agent that is running.
fn every_protection_is_in_force() {
    let jail = jails().pop().unwrap();
    let limits = root(&format!("cd {jail}; cat memory.max memory.swap.max cpu.max pids.max"));
    limits.prints("536870912\n0\n100000 100000\n257\n");
    let pid = root(&format!("find {jail} -name cgroup.procs | xargs cat | tail -n 1")).line();
    let status = root(&format!("cat /proc/{pid}/status")).ok();
    let status =
        status.says("Seccomp:\t2").says("NoNewPrivs:\t1").says("CapBnd:\t0000000000000000");
    let uid = status.stdout.split("Uid:").nth(1).unwrap().split_whitespace().next().unwrap();
    let first: u32 = root("grep ^dago: /etc/subuid | cut -d: -f2").line().parse().unwrap();
    assert!((first..first + 65536).contains(&uid.parse().unwrap()), "{uid}");
    for kind in ["user", "mnt", "pid", "net", "ipc", "uts", "cgroup"] {
        let of = |pid: &str| fs::read_link(format!("/proc/{pid}/ns/{kind}")).unwrap();
        assert_ne!(of(&pid), of("1"));
    }
    assert_eq!(typed("ada", "ssh dago@penne info --json").ok().json()["missing"], json!([]));
}

/// The TCP ports on which something listens, in hexadecimal, but for the tests' own gates.
fn open_ports() -> String {
    root("awk '$4 == \"0A\" && $2 !~ /^0100007F/ {print substr($2, length($2) - 3)}' /proc/net/tcp* | sort -u").line()
}

/// One installation serves all three ways, since it takes long under emulation.
#[test]
fn the_page_makes_a_host_in_each_of_its_ways() {
    let (_turn, _penne) = (turn(false), Penne::new());
    follow("Install");
    root("systemctl is-enabled dago").prints("disabled\n");
    assert_eq!(open_ports(), "");
    root("dago host init").refuses("sudo -u dago");

    let forget = "rm -r ~ada/.ssh/known_hosts; rm -rf ~dago/.config ~dago/.local";
    agents_outlive_the_login_at_the_systems_sshd();
    root("systemctl disable --now --no-reload dago-recover.timer; systemctl stop ssh").ok();
    root("rm /etc/ssh/sshd_config.d/dago.conf").ok();
    root("loginctl disable-linger dago; systemctl stop user@$(id -u dago)").ok();
    root(forget).ok();
    ones_own_account_is_a_host();
    root("loginctl disable-linger you; systemctl stop user@$(id -u you)").ok();
    root(forget).ok();
    agents_survive_a_restart_of_the_unit();

    root("dpkg --purge dago").ok();
    assert_eq!(open_ports(), "");
    root("ls /etc/systemd/system/*.wants").ok().never_says("dago");
    root("ls ~dago/.config/dago").ok().says("host.toml");
}

fn agents_survive_a_restart_of_the_unit() {
    let (gate, printed) = (Gate::new(), follow("Open the host"));
    the_page_has_the_steps_in(&printed);
    assert_eq!(open_ports(), format!("{:04X}", 2222));
    root("dago --home ~dago/.config/dago host revoke ada").refuses("another account's");
    ada_follows(&printed);
    ada_sends_the_pages_agent();

    // The guest is one machine, so the other host is this one.
    typed("penne", &format!("sudo -u dago {}", follow("Other hosts"))).ok();
    let id = send_and_hold(&gate, "[ $DAGO_HOP = 1 ] || go penne");
    every_protection_is_in_force();
    root("systemctl restart dago").ok();
    gate.await_callers(2);
    gate.open();
    typed("ada", &format!("ssh dago@penne wait {id}")).ok().prints("hop 1 attempt 2\n");
}

fn agents_outlive_the_login_at_the_systems_sshd() {
    root("systemctl unmask ssh; systemctl start ssh").ok();
    let (gate, printed) = (Gate::new(), follow("With the system's sshd"));
    the_page_has_the_steps_in(&printed);
    root("sshd -T -C user=ada").ok().says("forcecommand none").says("disableforwarding no");
    ada_follows(&printed);
    ada_sends_the_pages_agent();

    let id = send_and_hold(&gate, "");
    every_protection_is_in_force();
    until("the logins ended", || root("loginctl --no-legend").stdout.is_empty());
    assert_eq!((jails().len(), gate.heard().len()), (1, 1));
    // What a restart of the machine does to these two.
    root("systemctl stop dago-recover.timer user@$(id -u dago)").ok();
    assert_eq!(jails().len(), 0);
    root("systemctl start dago-recover.timer").ok();
    gate.await_callers(2);
    gate.open();
    typed("ada", &format!("ssh dago@penne wait {id}")).ok().prints("hop 0 attempt 2\n");
}

fn ones_own_account_is_a_host() {
    // As a login does.
    root("systemctl start user@$(id -u you)").ok();
    let locks_out = "mkdir -p .ssh; cp ada.pub .ssh/authorized_keys; dago host init --system-sshd";
    typed("you", locks_out).refuses("would end the SSH logins of you");
    ada_follows(&follow("Under your own account"));
    let send = "echo result ran >agent.code; tar -c agent.code | ssh penne-dago";
    typed("ada", send).ok().prints("ran\n");
}
