//! Network namespaces on one bridge. They have no name, and end with the processes that hold them.

use std::collections::BTreeMap;
use std::process::Command;
use std::time::Duration;

use dago_tests::{Run, Running};

pub struct Network {
    /// The bridge is in `hub`, which is also where senders run.
    holders: BTreeMap<String, Running>,
}

impl Network {
    pub fn new(hosts: &[&str]) -> Self {
        let hold = |name: &&str| {
            let script = "ip link set lo up; echo ready; exec sleep 7200";
            (
                name.to_string(),
                Command::new("unshare").args(["--net", "sh", "-c", script]).start().hear("ready"),
            )
        };
        let network = Self { holders: hosts.iter().chain(&["hub"]).map(hold).collect() };
        network.ip("hub", "link add name switch up type bridge");
        network.ip("hub", &format!("address add {}/24 dev switch", network.address("hub")));
        for &host in hosts {
            let pid = network.holders[host].child.id();
            network.ip(
                "hub",
                &format!(
                    "link add name to-{host} master switch up type veth peer name eth0 netns {pid}"
                ),
            );
            network.ip(host, &format!("address add {}/24 dev eth0", network.address(host)));
            network.ip(host, "link set eth0 up");
        }
        network
    }

    pub fn address(&self, name: &str) -> String {
        format!("192.0.2.{}", 1 + self.holders.keys().position(|known| known == name).unwrap())
    }

    /// The option with which nsenter enters `name`.
    pub fn entrance(&self, name: &str) -> String {
        format!("--net=/proc/{}/ns/net", self.holders[name].child.id())
    }

    fn ip(&self, name: &str, words: &str) {
        Command::new("nsenter")
            .args([&self.entrance(name), "ip"])
            .args(words.split(' '))
            .run()
            .ok();
    }

    /// Drops all of `host`'s packets for a while, with no word to either side.
    pub fn cut(&self, host: &str, length: Duration) {
        self.ip("hub", &format!("link set to-{host} nomaster"));
        std::thread::sleep(length);
        self.ip("hub", &format!("link set to-{host} master switch"));
    }
}
