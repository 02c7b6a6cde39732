//! What a job and a sandbox on a node cost, beside Slurm's own time.

use std::process::Stdio;

use dago_tests::{Cluster, Lab, processes};

use crate::measure::{in_turns, line, megabytes, table, time};

pub fn main(lab: &Lab) {
    let cluster = Cluster::start(lab, 4);
    cluster.bash("dago sandbox create --slurm --name w").ok();
    let mut contenders = ["dago-run --slurm -- true", "dago sandbox exec w -- echo", "srun true"]
        .map(|words| line(lab, words));
    let [command, exec, srun] = in_turns((3, 40), |turn| {
        // A job that is still being cleared away would hold up the next.
        dago_tests::until("the last job was gone", || cluster.queue().len() == 1);
        time(contenders[turn].envs(cluster.variables()).stderr(Stdio::null()))
    });
    let rows = [("dago-run --slurm", &command[..]), ("sandbox exec", &exec), ("srun", &srun)];
    table("A command on a node, in ms", &rows);

    let mut sruns = processes("srun ");
    sruns.retain(|one| one.command.starts_with("srun "));
    let mut pids = Vec::from_iter(sruns.iter().flat_map(|one| [one.pid, one.parent]));
    pids.sort();
    pids.dedup();
    let own: f64 = pids.iter().map(|&pid| megabytes(pid, "status", "RssAnon:")).sum();
    let count = |pid: &i32| std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().count();
    let threads: usize = pids.iter().map(count).sum();
    println!(
        "A sandbox on the login node: {} processes, {threads} threads, {own:.1} MB of private memory",
        pids.len()
    );
    cluster.bash("dago sandbox rm w").ok();
}
