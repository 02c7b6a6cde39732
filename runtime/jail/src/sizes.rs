//! The jail's /sys, from which runtimes learn how many threads and how large a heap to make.
//!
//! It tells the jail's limits and not the machine's size. It enforces nothing.

use std::fs;
use std::path::Path;

use anyhow::Result;

use crate::Spec;
use crate::cgroup::PERIOD_MICROS;
use crate::mounts::{READ_ONLY, attach, bind_read_only, new_mount};

/// Holds the files that are bound over the kernel's.
const OURS: &str = "dago/sizes";
const CPUS: &str = "sys/devices/system/cpu";
const CGROUP: &str = "sys/fs/cgroup";
/// /proc/cgroups on a machine that has only cgroup v2. Java reads it first.
const CONTROLLERS: &str = "#subsys_name\thierarchy\tnum_cgroups\tenabled\n\
    cpuset\t0\t1\t1\ncpu\t0\t1\t1\ncpuacct\t0\t1\t1\nmemory\t0\t1\t1\npids\t0\t1\t1\n";

pub(super) fn write(spec: &Spec) -> Result<()> {
    [CPUS, CGROUP, &format!("{OURS}/cgroup/memory")]
        .into_iter()
        .try_for_each(fs::create_dir_all)?;
    let (quota, memory) = ((spec.cpu.0 * PERIOD_MICROS as f64).round(), spec.memory.0);
    let online = match spec.cpu_count() {
        1 => "0\n".to_owned(),
        count => format!("0-{}\n", count - 1),
    };
    for (file, text) in [
        ("online", online),
        ("cgroups", CONTROLLERS.into()),
        ("cgroup/cgroup.controllers", "cpu memory pids\n".into()),
        ("cgroup/cpu.max", format!("{quota} {PERIOD_MICROS}\n")),
        ("cgroup/memory.max", format!("{memory}\n")),
        ("cgroup/memory.high", "max\n".into()),
        ("cgroup/memory.swap.max", "0\n".into()),
        ("cgroup/pids.max", format!("{}\n", spec.pids)),
        // Where Node looks if the host has cgroup v1.
        ("cgroup/memory/memory.limit_in_bytes", format!("{memory}\n")),
        ("cgroup/memory/memory.soft_limit_in_bytes", format!("{memory}\n")),
    ] {
        fs::write(Path::new(OURS).join(file), text)?;
    }
    Ok(())
}

pub(super) fn mount(spec: &Spec, has_cgroup: bool) -> Result<()> {
    // The host's folder has the caches and the topology, which numerical libraries read.
    let hosts = Path::new("/").join(CPUS);
    if hosts.join("online").exists() {
        bind_read_only(hosts, CPUS)?;
        bind_read_only(format!("{OURS}/online"), &format!("{CPUS}/online"))?;
    }
    if Path::new("proc/cgroups").exists() {
        bind_read_only(format!("{OURS}/cgroups"), "proc/cgroups")?;
    }
    // Java believes no file unless the table of mounts has a cgroup there.
    if let Ok(real) = new_mount("cgroup2", &[]) {
        dago_sys::restrict_mount(&real, READ_ONLY)?;
        attach(&real, Path::new(CGROUP))?;
        if has_cgroup && spec.is_sandbox {
            // Each command's cgroup repeats the limits.
            return Ok(());
        } else if has_cgroup {
            // The program is in this child, and its limits are on the parent.
            return bind_read_only(CGROUP, &format!("{CGROUP}/agent"));
        }
    }
    // This hides the real one, which is the caller's.
    bind_read_only(format!("{OURS}/cgroup"), CGROUP)
}
