//! Sandboxes that last as long as their job.

use dago_tests::{Cluster, Lab, PYTHON_TOOLS, Run, project};
use rustix::process::Signal;

#[test]
fn a_sandbox_on_each_node_takes_commands_and_copies_until_it_is_removed() {
    let lab = Lab::new();
    let cluster = Cluster::start(&lab, 1);
    let _login = lab.build_host("login").sshd(&cluster.login("there")).start();
    lab.bash("head -c 9000000 /dev/urandom >bytes").ok();
    cluster.bash("dago sandbox create --slurm --name here --in bytes").ok().prints("here\n");
    lab.dago(&[
        "sandbox", "create", "--slurm", "--host", "login", "--name", "far", "--in", "bytes",
    ])
    .ok();
    lab.dago(&["sandbox", "ls"]).says("here").says("far").never_says("pending");
    for (name, node) in [("here", "n1\n"), ("far", "n2\n")] {
        // One that never reads must not hold up the others.
        let _stalled = lab
            .command("bash")
            .args(["-c", &format!("dago sandbox exec {name} -- yes | sleep 600")])
            .start();
        lab.dago(&["sandbox", "exec", name, "--", "sh", "-c", "echo $DAGO_HOST; exit 3"])
            .exits(3)
            .prints(node);
        lab.bash(&format!("dago sandbox cp {name}:bytes back && cmp bytes back && rm back")).ok();
        lab.dago(&["sandbox", "snapshot", name, "image"]).refuses("would stay on this one node");
        lab.dago(&["sandbox", "rm", name]).ok();
    }
    cluster.await_empty_queue();
    cluster.bash("dago sandbox create --slurm --name here --idle 1s").ok();
    cluster.await_empty_queue();
    lab.dago(&["sandbox", "exec", "here", "--", "true"]).refuses("no command for");
}

fn python(cluster: &Cluster, words: &str) -> std::process::Command {
    cluster.command(&format!("HOME=$PWD exec {PYTHON_TOOLS}/bin/{words}"))
}

#[test]
fn an_evaluation_of_100_samples_runs_on_both_nodes_though_few_fit_at_once() {
    let lab = Lab::new();
    let cluster = Cluster::start(&lab, 4);
    let tests = project("source/tests/slurm/test_evaluation.py");
    python(
        &cluster,
        &format!("pytest -q --tb=short -p no:cacheprovider --basetemp tmp {}", tests.display()),
    )
    .run()
    .ok();
    cluster.await_empty_queue();
}

#[test]
fn a_python_program_that_is_killed_leaves_no_job_running_or_pending() {
    let lab = Lab::new();
    let cluster = Cluster::start(&lab, 1);
    lab.write(
        "three.py",
        "from dago_sandbox import Sandbox\nboxes = [Sandbox(slurm='all') for _ in range(3)]",
    );
    let program = python(&cluster, "python three.py").start().hear("is pending: Resources");
    assert_eq!(cluster.queue().len(), 3);
    let listed = cluster.bash("dago sandbox ls --json").json();
    let pending = listed.as_array().unwrap().iter().find(|one| one["state"] == "pending").unwrap();
    lab.write(
        "attach.py",
        format!("from dago_sandbox import Sandbox\nSandbox.attach({})", pending["name"]),
    );
    let _waiting = python(&cluster, "python attach.py").start().hear("waits for its Slurm job");
    program.signal(Signal::KILL).wait();
    cluster.await_empty_queue();
}
