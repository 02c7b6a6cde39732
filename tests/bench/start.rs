//! What an agent that does nothing costs.

use std::fs::File;
use std::os::fd::AsFd;
use std::process::Command;

use dago_tests::{ACCOUNT, Lab, Process, Run, account, processes, project, until};
use rustix::thread::move_into_link_name_space;
use serde_json::json;

use crate::measure::{in_turns, line, megabytes, table, time};

pub const BUBBLEWRAP: &str = "bwrap --unshare-all --die-with-parent --ro-bind /usr /usr \
    --symlink usr/bin /bin --symlink usr/lib /lib --symlink usr/lib64 /lib64 \
    --proc /proc --dev /dev --tmpfs /tmp sh -c :";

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

pub fn main(lab: &Lab) {
    lab.agent("empty", "#!/bin/sh\n");
    write_bundle(lab);
    // crun needs a mount namespace in which cgroups are v2.
    let as_v2 =
        "! test -d /sys/fs/cgroup/unified || mount --bind /sys/fs/cgroup/unified /sys/fs/cgroup
         echo ready; exec sleep 3600";
    let holder = Command::new("unshare").args(["--mount", "sh", "-c", as_v2]).start().hear("ready");
    let [own, v2] = ["self".to_owned(), holder.child.id().to_string()]
        .map(|process| File::open(format!("/proc/{process}/ns/mnt")).unwrap());
    let enter = |mounts: &File| move_into_link_name_space(mounts.as_fd(), None).unwrap();

    let state = lab.at("state");
    let crun = format!("crun --root {state} --cgroup-manager=disabled run --bundle bundle bench");
    let mut contenders = [
        ("dago-run --quiet empty.tar", &own),
        (BUBBLEWRAP, &own),
        ("dago-run --quiet --allow-port 4444 empty.tar", &own),
        (&crun, &v2),
        ("dago-run --quiet --allow-port *.example.org:443 empty.tar", &own),
    ]
    .map(|(words, mounts)| (line(lab, words), mounts));
    let [dago, bubblewrap, with_port, crun, with_pattern] = in_turns((20, 500), |turn| {
        let (command, mounts) = &mut contenders[turn];
        enter(mounts);
        time(command)
    });
    enter(&own);
    let title = "An empty sh agent, start to exit, in ms";
    table(title, &[("dago-run", &dago), ("bubblewrap", &bubblewrap)]);
    table("The same with an allowed port", &[("dago-run", &with_port), ("crun", &crun)]);
    table("The same with a pattern", &[("a pattern", &with_pattern), ("a port", &with_port)]);
}

/// The argument with which this program takes the figures of [`with_cgroups`] in the guest.
pub const IN_GUEST: &str = "--in-guest";

/// Software emulation makes every time far longer, so only the ratios tell anything.
pub fn with_cgroups(_: &Lab) {
    let suite = format!("env PATH=/share/bin:/usr/bin /share/suite {IN_GUEST}");
    let script = format!(
        "loginctl enable-linger {ACCOUNT}; su -l {ACCOUNT} -c '{suite} login'
         systemd-run --quiet --wait --pipe --uid {ACCOUNT} --property Delegate=yes {suite} unit
         unshare --mount sh -c 'mount -t tmpfs none /sys/fs/cgroup; runuser -u {ACCOUNT} -- {suite} none'"
    );
    let mut guest = Command::new(std::env::var("DAGO_GUEST").unwrap());
    assert!(guest.arg(project("")).args(["sh", "-ec", &script]).status().unwrap().success());
}

pub fn in_guest(setting: &str) {
    let lab = &Lab::new();
    lab.agent("empty", "#!/bin/sh\n");
    write_bundle(lab);
    let has_cgroup = lab.dago_run(&["empty.tar"]).ok().report["missing"] == json!([]);
    assert_eq!(has_cgroup, setting != "none");
    let crun =
        format!("crun --root {} --systemd-cgroup run --bundle bundle bench", lab.at("state"));
    let mut contenders =
        ["dago-run --quiet empty.tar", BUBBLEWRAP, &crun].map(|words| line(lab, words));
    let [dago, bubblewrap, crun] = in_turns((3, 30), |turn| match turn {
        2 if setting != "login" => 0.0,
        _ => time(&mut contenders[turn]),
    });
    let rows = [
        ("crun, with a scope of systemd's", &crun[..]),
        ("dago-run", &dago),
        ("bubblewrap", &bubblewrap),
    ];
    let (title, rows) = match setting {
        "login" => ("from a login, with a cgroup from systemd", &rows[..]),
        "unit" => ("in a unit that has a cgroup delegated", &rows[1..]),
        _ => ("with no cgroup", &rows[1..]),
    };
    table(&format!("An empty sh agent in the guest, {title}, in ms"), rows);
}

/// The programs' own pages count in full for a lone agent, and are shared among several.
pub fn idle(lab: &Lab) {
    println!("\nDAGO's memory for each idle agent on a host: PSS in MB");
    let host = lab.build_host("a").settings("max_agents = 10").start();
    let mut sent = 0;
    for count in [1, 3, 10] {
        (sent..count).for_each(|_| drop(host.submit("#!/bin/sh\nexec sleep 600")));
        sent = count;
        until("the visits began", || processes("dago-shim").len() == count);
        std::thread::sleep(std::time::Duration::from_secs(1));
        let shims = processes("dago-shim");
        let mean = |pid: fn(&Process) -> i32| {
            let each = shims.iter().map(|shim| megabytes(pid(shim), "smaps_rollup", "Pss:"));
            each.sum::<f64>() / count as f64
        };
        let (outer, inner) = (mean(|shim| shim.parent), mean(|shim| shim.pid));
        println!("with {count:<29}{:.2} = supervisor {outer:.2} + shim {inner:.2}", outer + inner);
    }
}
