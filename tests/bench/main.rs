//! Start-to-exit times of DAGO and its peers, taken in turns in one run, as the unprivileged
//! account. Root only starts them: crun needs a mount namespace in which cgroups are v2.

mod rules;

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use dago_tests::{Lab, Run, account};
use rustix::thread::move_into_link_name_space;
use serde_json::json;

const WARM_UPS: usize = 20;
const RUNS: usize = 300;

struct Contender<'a> {
    name: &'a str,
    command: Command,
    mounts: &'a File,
    times: Vec<Duration>,
}

impl<'a> Contender<'a> {
    fn new(lab: &Lab, name: &'a str, words: &str, mounts: &'a File) -> Self {
        let (mut words, account) = (words.split_whitespace(), account());
        let mut command = Command::new(words.next().unwrap());
        command.args(words).uid(account.uid.as_raw()).gid(account.gid.as_raw());
        command
            .current_dir(lab.path(""))
            .env("HOME", account.dir)
            .env("DAGO_HOME", lab.path("home"));
        command.stdin(Stdio::null());
        Self { name, command, mounts, times: Vec::new() }
    }

    fn run(&mut self) {
        move_into_link_name_space(self.mounts.as_fd(), None).unwrap();
        let start = Instant::now();
        let status = self.command.status().unwrap();
        self.times.push(start.elapsed());
        // A peer that fails is as quick as one that works.
        assert!(status.success(), "{} failed: {status}", self.name);
    }

    fn milliseconds(&self, percentile: usize) -> f64 {
        let mut times = self.times[WARM_UPS..].to_vec();
        times.sort();
        times[times.len() * percentile / 100].as_secs_f64() * 1e3
    }
}

/// A rootless container on the host's /usr, with a namespace of each kind and no seccomp filter.
fn write_bundle(lab: &Lab) {
    lab.bash("mkdir -p bundle/root/{usr,proc,dev,tmp}; ln -s usr/{bin,lib,lib64} bundle/root").ok();
    let map = |id: u32| json!([{"containerID": 0, "hostID": id, "size": 1}]);
    let kinds = ["user", "mount", "pid", "ipc", "uts", "cgroup", "network"];
    let tmpfs = |place| json!({"destination": place, "type": "tmpfs", "source": "tmpfs"});
    let config = json!({
        "ociVersion": "1.0.0",
        "process": {"args": ["/bin/sh", "-c", ":"], "cwd": "/", "user": {"uid": 0, "gid": 0}},
        "root": {"path": "root", "readonly": true},
        "mounts": [
            {"destination": "/proc", "type": "proc", "source": "proc"}, tmpfs("/dev"), tmpfs("/tmp"),
            {"destination": "/usr", "type": "bind", "source": "/usr", "options": ["rbind", "ro"]},
        ],
        "linux": {
            "namespaces": kinds.map(|kind| json!({"type": kind})),
            "uidMappings": map(account().uid.as_raw()),
            "gidMappings": map(account().gid.as_raw()),
        },
    });
    lab.write("bundle/config.json", config.to_string());
}

fn main() {
    let lab = Lab::new();
    lab.agent("empty", "#!/bin/sh\n");
    write_bundle(&lab);
    let as_v2 =
        "! test -d /sys/fs/cgroup/unified || mount --bind /sys/fs/cgroup/unified /sys/fs/cgroup
                 echo ready; exec sleep 3600";
    let holder = Command::new("unshare").args(["--mount", "sh", "-c", as_v2]).start().hear("ready");
    let [own, v2] = ["self".to_owned(), holder.child.id().to_string()]
        .map(|process| File::open(format!("/proc/{process}/ns/mnt")).unwrap());

    let bubblewrap = "bwrap --unshare-all --die-with-parent --ro-bind /usr /usr --symlink usr/bin /bin \
        --symlink usr/lib /lib --symlink usr/lib64 /lib64 --proc /proc --dev /dev --tmpfs /tmp sh -c :";
    let crun = "crun --root state --cgroup-manager=disabled run --bundle bundle bench";
    let crun = crun.replace("state", &lab.at("state"));
    let mut contenders = [
        Contender::new(&lab, "dago-run", "dago-run --quiet empty.tar", &own),
        Contender::new(
            &lab,
            "dago-run with a port",
            "dago-run --quiet --allow-port 4444 empty.tar",
            &own,
        ),
        Contender::new(&lab, "bubblewrap", bubblewrap, &own),
        Contender::new(&lab, "crun", &crun, &v2),
    ];
    for _ in 0..WARM_UPS + RUNS {
        contenders.iter_mut().for_each(Contender::run);
    }
    move_into_link_name_space(own.as_fd(), None).unwrap();

    println!("An empty sh agent, start to exit, {RUNS} runs each, in ms");
    println!("{:22}{:>8}{:>8}{:>14}{:>8}", "", "median", "99th", "/ bubblewrap", "/ crun");
    for one in &contenders {
        let (median, slowest) = (one.milliseconds(50), one.milliseconds(99));
        let [bubblewrap, crun] = [2, 3].map(|peer| median / contenders[peer].milliseconds(50));
        println!("{:22}{median:8.1}{slowest:8.1}{bubblewrap:14.2}{crun:8.2}", one.name);
    }
    println!(
        "Protections that this machine lacks: {}",
        lab.dago_run(&["empty.tar"]).report["missing"]
    );
    rules::main(&lab);
}
