//! Patterns, secrets, proxies and forwards. Root makes two network namespaces for each test, joined by a
//! veth and with no other way out. DAGO runs in one, as the account, and `servers.py` in the other.

mod forwards;
mod hostile;
mod patterns;
mod programs;
mod proxies;
mod secrets;

use std::process::Command;

use dago_tests::{HostBuilder, Lab, Ran, Run, Running, project};

/// The host itself is 203.0.113.1, 10.9.0.1 and 2a00::1. These lead to the other machine.
const ZONE: &str = "index.pkg.test 203.0.113.2; files.pkg.test 203.0.113.3; api.pkg.test 203.0.113.2; \
                    other.pkg.test 203.0.113.2; six.pkg.test 2a00::2; inner.pkg.test 10.9.0.2";

struct World<'a> {
    lab: &'a Lab,
    _processes: [Running; 2],
    /// The PID of a process in the host's namespaces.
    host: String,
}

impl<'a> World<'a> {
    /// The lab gets `ca.crt`, which has signed the web server's certificate for `*.pkg.test`.
    fn new(lab: &'a Lab) -> Self {
        Self::with_constraints(lab, "CA:false")
    }

    /// `constraints` are the basic ones of the web server's certificate.
    fn with_constraints(lab: &'a Lab, constraints: &str) -> Self {
        let new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
        lab.bash(&format!(
            "set -e; mkdir -p site; touch asked.log; echo '{ZONE}' >zone; echo nameserver 203.0.113.2 >resolv.conf
             {new} -subj /CN=authority -addext keyUsage=keyCertSign -keyout ca.key -out ca.crt
             {new} -subj /CN=web -CA ca.crt -CAkey ca.key -keyout web.key -out web.crt \
                 -addext basicConstraints={constraints} -addext 'subjectAltName=DNS:*.pkg.test'"
        ))
        .ok();
        let start = |script: &str| {
            let mut unshare = Command::new("unshare");
            unshare.args([
                "--mount",
                "--net",
                "sh",
                "-ec",
                &format!("ip link set lo up; {script}"),
            ]);
            unshare.current_dir(lab.path("")).start().hear("ready")
        };
        let holder = start("mount --bind resolv.conf /etc/resolv.conf; echo ready; exec sleep 900");
        let host = holder.child.id().to_string();
        let servers = start(&format!(
            "ip link add e type veth peer e netns {host}
             for a in 203.0.113.2/24 203.0.113.3/24 10.9.0.2/24 '2a00::2/64 nodad'; do ip address add $a dev e; done
             ip link set e up
             nsenter -n -t {host} sh -ec 'ip link set e up
                 for a in 203.0.113.1/24 10.9.0.1/24 \"2a00::1/64 nodad\"; do ip address add $a dev e; done'
             exec /usr/bin/python3 {}",
            project("servers.py").display()
        ));
        Self { lab, _processes: [holder, servers], host }
    }

    fn wrapper(&self) -> [&str; 6] {
        ["nsenter", "--wd", "--mount", "--net", "--target", &self.host]
    }

    fn host(&self, name: &str) -> HostBuilder<'a> {
        self.lab.build_host(name).under(&self.wrapper())
    }

    /// A line for bash on the host, as the account.
    fn command(&self, script: &str) -> Command {
        let mut bash = self.lab.command_under(&self.wrapper(), "bash");
        bash.args(["-c", script]);
        bash
    }

    #[track_caller]
    fn bash(&self, script: &str) -> Ran {
        self.command(script).run()
    }

    /// `script` in a jail. `options` go through bash, and `before` stands before `dago-run`.
    #[track_caller]
    fn jail_after(&self, before: &str, options: &str, script: &str) -> Ran {
        let line =
            format!("set -f; {before} dago-run --report report.json {options} -- bash -c \"$0\"");
        let mut ran = self.command(&line).arg(script).run();
        let report = std::fs::read(self.lab.path("report.json")).unwrap_or_default();
        ran.report = serde_json::from_slice(&report).unwrap_or_default();
        ran
    }

    #[track_caller]
    fn jail(&self, options: &str, script: &str) -> Ran {
        self.jail_after("", options, script)
    }

    fn add_names(&self, entries: &str) {
        self.lab.write("zone", format!("{ZONE}; {entries}"));
    }

    /// What the servers were asked since the last call, of the kind `dns`, `get`, `post` or `connect`.
    fn asked(&self, kind: &str) -> Vec<String> {
        let log = self.lab.read("asked.log");
        self.lab.write("asked.log", "");
        log.lines().filter_map(|line| Some(line.strip_prefix(kind)?.trim().into())).collect()
    }
}

/// Options for a jail that may reach the web server, and trusts it.
const WEB: &str = "--allow-port *.pkg.test:80 --allow-port *.pkg.test:443 --share ca.crt:/ca.crt \
                   --env CURL_CA_BUNDLE=/ca.crt";
