//! Setting a host up, as its administrator does. What needs systemd is in tests/cgroup/package.rs.

mod access;
mod certificates;
mod init;
mod links;
mod package;
mod serve;

use std::process::Command;

use dago_tests::{ACCOUNT, Lab, Ran, Run, Running};

const PORT: &str = "22022";

/// A host that is made with nothing but `dago host`, on a loopback address of its own.
struct Made<'a> {
    lab: &'a Lab,
    name: &'a str,
    address: String,
    serving: Option<Running>,
}

impl<'a> Made<'a> {
    fn init(lab: &'a Lab, name: &'a str) -> Self {
        let host = Self { lab, name, address: loopback(), serving: None };
        let place = ["--name", name, "--listen", &host.address, "--port", PORT];
        host.verb(&[&["init", "--waive", "cgroup,linger"], &place[..]].concat()).ok();
        host.edit("host.toml", "\nname =", "\naudit.syslog = ''\nname =");
        host
    }

    fn open(lab: &'a Lab, name: &'a str) -> Self {
        let mut host = Self::init(lab, name);
        host.serve();
        host
    }

    fn command(&self) -> Command {
        let mut dago = self.lab.command("dago");
        dago.env("DAGO_HOME", self.lab.path(self.name)).arg("host");
        dago
    }

    /// `dago host WORDS`.
    #[track_caller]
    fn verb(&self, words: &[&str]) -> Ran {
        self.command().args(words).run()
    }

    fn serve(&mut self) {
        self.serving = Some(self.command().arg("serve").start().hear("Server listening"));
    }

    fn read(&self, file: &str) -> String {
        self.lab.read(&format!("{}/{file}", self.name))
    }

    #[track_caller]
    fn edit(&self, file: &str, old: &str, new: &str) {
        let text = self.read(file);
        assert!(text.contains(old), "{file} has no {old:?}");
        self.lab.write(&format!("{}/{file}", self.name), text.replacen(old, new, 1));
    }

    /// Adds a tier whose agents see its name in `$TIER`.
    fn add_tier(&self, tier: &str) {
        let table = format!("[tier.{tier}]\nenv.TIER = '{tier}'\n[tier.default]\n");
        self.edit("host.toml", "[tier.default]\n", &table);
    }

    /// Allows `who`, who then does what that prints.
    fn welcome(&self, who: &str, options: &[&str]) {
        self.lab.identity(who);
        let key = format!("{who}/key.pub");
        self.follow(self.verb(&[&["allow", &key, "--name", who], options].concat()));
    }

    /// Runs the lines for a sender that `allow` has printed, on the files that all senders read.
    fn follow(&self, allowed: Ran) {
        self.lab.write(&format!("hosts/{}.ssh", self.name), "");
        let words = allowed.ok().stdout.replace("~/.ssh/known_hosts", "known");
        let words =
            words.replace(&format!("Host {}-dago", self.name), &format!("Host {}", self.name));
        let words = words.replace("~/.ssh/config", &format!("hosts/{}.ssh", self.name));
        let lines: Vec<&str> = words.lines().filter(|line| line.starts_with("  ")).collect();
        assert!(lines.concat().contains(ACCOUNT), "{words}");
        self.lab.bash(&lines.join(" &&\n")).ok();
    }

    /// Runs here the command that `other` prints, after `change`.
    #[track_caller]
    fn link(&self, other: &Made, change: impl Fn(String) -> String) -> Ran {
        let command = change(other.verb(&["link"]).line());
        self.lab.bash(&format!("DAGO_HOME={} {command}", self.name))
    }

    #[track_caller]
    fn ssh(&self, who: &str, words: &str) -> Ran {
        self.lab.client("ssh", who).args([self.name, words]).run()
    }

    /// A shell agent, through stock ssh.
    #[track_caller]
    fn run(&self, who: &str, code: &str) -> Ran {
        let tar = self.lab.agent("agent", code);
        self.lab.client("ssh", who).args([self.name, "run"]).feed(tar)
    }

    /// `who`'s connection, which stays open and takes the requests that follow.
    fn keep_connected(&self, who: &str) -> Running {
        let file = format!("{who}/ssh_config");
        let socket = format!("ControlPath {}\n", self.lab.at(&format!("{who}/socket")));
        self.lab.write(&file, self.lab.read(&file) + &socket);
        let master = self.lab.client("ssh", who).args(["-M", "-N", self.name]).start();
        dago_tests::until("ssh connected", || self.lab.path(&format!("{who}/socket")).exists());
        master
    }
}

fn loopback() -> String {
    let [b, c, d] = [(); 3].map(|()| fastrand::u8(1..255));
    format!("127.{b}.{c}.{d}")
}
