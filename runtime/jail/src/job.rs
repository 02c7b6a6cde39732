//! The limits that the cgroup of a Slurm job holds, for a jail that is all that the job runs.

use std::fs;
use std::path::{Path, PathBuf};

use dago_common::grants::Protection;
use dago_common::units::Size;

use crate::Spec;
use crate::delegation::ROOT;

/// What a job asks for beyond its jail's memory: DAGO's own processes count toward it too.
pub const JOB_OVERHEAD: Size = Size::mebibytes(64);

/// Slurm's are like `slurmstepd.scope/job_7/step_0` in v2, and `slurm/uid_1000/job_7` in v1.
pub(super) fn is_of_a_job(cgroup: &Path) -> bool {
    let mut parts = cgroup.iter().map(|part| part.to_string_lossy());
    parts.any(|part| part.contains("slurm"))
        && parts.any(|part| part.starts_with("job_") || part.starts_with("step_"))
}

/// Each of our cgroups that is a job's, with those above it, and its controllers if it is of v1.
fn cgroups() -> Vec<(String, PathBuf)> {
    let lines = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = lines.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
        is_of_a_job(Path::new(path))
            .then(|| (controllers, Path::new(ROOT).join(controllers).join(path)))
    });
    own.flat_map(|(controllers, path)| {
        Vec::from_iter(path.ancestors().map(|up| (controllers.into(), up.into())))
    })
    .collect()
}

/// Those of memory and cpu that it holds about as tightly as `spec` asks.
pub(super) fn holds(spec: &Spec) -> Vec<Protection> {
    let cgroups = cgroups();
    let texts = |files: [&'static str; 2]| {
        let paths = cgroups
            .iter()
            .map(move |(controllers, path)| path.join(files[usize::from(!controllers.is_empty())]));
        paths.filter_map(|path| fs::read_to_string(path).ok())
    };
    let least = |files| texts(files).filter_map(|text| text.trim().parse::<u64>().ok()).min();
    let mut memory = least(["memory.max", "memory.limit_in_bytes"]);
    if fs::read_to_string("/proc/swaps").is_ok_and(|table| table.lines().count() > 1) {
        // Version 1 has a limit on the sum, and version 2 one on swap alone.
        let sum = memory.zip(least(["memory.swap.max", ""])).map(|(memory, swap)| memory + swap);
        memory = sum.or(least(["", "memory.memsw.limit_in_bytes"]));
    }
    // Slurm may round up, and adds a margin if it is told to.
    let holds_memory = memory
        .is_some_and(|bytes| bytes <= spec.memory.0 + spec.memory.0 / 10 + 2 * JOB_OVERHEAD.0);
    let cpus =
        texts(["cpuset.cpus.effective", "cpuset.effective_cpus"]).map(|list| count(&list)).min();
    let online =
        fs::read_to_string("/sys/devices/system/cpu/online").map_or(0, |list| count(&list));
    // It gives whole cores, of two threads at times.
    let holds_cpu = cpus.is_some_and(|cpus| {
        f64::from(cpus) <= spec.cpu.0
            || cpus < online && spec.cpu.0 >= 1.0 && f64::from(cpus) <= spec.cpu.0 + 1.0
    });
    [(Protection::Memory, holds_memory), (Protection::Cpu, holds_cpu)]
        .into_iter()
        .filter_map(|(one, holds)| holds.then_some(one))
        .collect()
}

/// Of a list such as `0-3,8`.
fn count(list: &str) -> u32 {
    let size = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(last.parse::<u32>().ok()?.checked_sub(first.parse().ok()?)? + 1)
    };
    list.trim().split(',').map(size).sum::<Option<u32>>().unwrap_or(u32::MAX)
}
