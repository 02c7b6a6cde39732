//! Jobs that wait, and jobs that something other than their program ends.

use dago_tests::{Cluster, Lab, Run, Running, processes, until};
use rustix::process::Signal;

/// It exits with 0 on Slurm's SIGTERM, as if all were well.
const PROGRAM: &str = "sh -c 'trap \"exit 0\" TERM; touch made; echo started; sleep 600 & wait'";

fn start(cluster: &Cluster, options: &str) -> Running {
    cluster.command(&format!("exec dago-run --slurm {options} -- {PROGRAM}")).start()
}

#[test]
fn a_pending_job_shows_slurms_reason_and_ends_with_its_caller() {
    let lab = Lab::new();
    let cluster = Cluster::start(&lab, 1);
    let _login = lab.build_host("login").sshd(&cluster.login("there")).start();
    let running = [(); 2].map(|()| start(&cluster, "").hear("started"));
    for (line, signal) in [
        ("dago-run --slurm -- true", Signal::INT),
        ("dago-run --slurm -- true", Signal::KILL),
        ("dago send login --slurm -- true", Signal::KILL),
        ("dago sandbox create --slurm", Signal::KILL),
        ("dago sandbox create --slurm --host login", Signal::INT),
    ] {
        let pending =
            cluster.command(&format!("exec {line}")).start().hear("is pending: Resources");
        pending.signal(signal).wait().fails();
        until("the job was cancelled", || cluster.queue().len() == 2);
    }
    for place in ["", "--host login"] {
        let create = format!("exec dago sandbox create --slurm --name w {place}");
        let pending = cluster.command(&create).start().hear("is pending");
        cluster.bash("dago sandbox ls").ok().says("pending");
        let listed = cluster.bash("dago sandbox ls --json").json();
        assert_eq!([&listed[0]["name"], &listed[0]["state"]], ["w", "pending"]);
        let exec =
            cluster.command("dago sandbox exec w -- true").start().hear("waits for its Slurm job");
        cluster.bash("dago sandbox rm w").ok().never_says("waits");
        exec.wait().refuses("was removed");
        pending.wait().refuses("was removed");
        assert_eq!(cluster.bash("dago sandbox ls --json").json(), serde_json::json!([]));
    }

    let cancelled = start(&cluster, "--report r.json").hear("is pending");
    cluster.bash("scancel --state PENDING --me").ok();
    cancelled.wait().refuses("was cancelled");
    assert_eq!(lab.read_json("r.json")["never_started"], true);

    let [first, second] = running;
    first.signal(Signal::INT).wait().exits(130);
    second.signal(Signal::KILL).wait();
    cluster.await_empty_queue();
    until("the jails had gone", || processes(&lab.at("disk")).is_empty());
}

/// Does `harm` to a command's job and to a sandbox's.
fn ends(harm: &str, status: i32, reason: &str, words: &str) {
    let lab = Lab::new();
    let cluster = Cluster::start(&lab, 2);
    let command =
        start(&cluster, "--report r.json --out o --slurm-option=--nodelist=n1").hear("started");
    cluster.bash("dago sandbox create --name w --slurm --slurm-option=--nodelist=n1").ok();
    let exec = cluster
        .command(&format!("exec dago sandbox exec w --report exec.json -- {PROGRAM}"))
        .start()
        .hear("started");
    cluster.as_root(&format!("for job in $(squeue -ho %i); do {harm}; done")).ok();
    let ran = command.wait().exits(status).says(words);
    assert!(lab.path("o/made").exists() || ran.stderr.contains("none come back"), "{}", ran.stderr);
    assert_eq!(lab.read_json("r.json")["reason"], reason);
    exec.wait().refuses(words);
    assert_eq!(lab.read_json("exec.json")["reason"], reason);
    cluster.bash("dago sandbox exec w -- true").refuses(words);
}

#[test]
fn a_login_that_never_answered_does_not_keep_the_name() {
    let lab = Lab::new();
    lab.write("ssh_config", "Host silent\n  ProxyCommand sh -c 'touch asked; cat >/dev/null'\n");
    let words = "-F ssh_config sandbox create --slurm --host silent --name w".split(' ');
    let creating = lab.command("dago").args(words).start();
    until("the login was asked", || lab.path("asked").exists());
    creating.signal(Signal::TERM).wait().fails();
    assert_eq!(lab.dago(&["sandbox", "ls", "--json"]).json(), serde_json::json!([]));
}

#[test]
fn scancel_is_named() {
    ends("scancel $job", 125, "slurm_cancelled", "on n1 was cancelled");
}

#[test]
fn a_signal_from_scancel_is_no_lost_node() {
    for signal in ["USR1", "HUP"] {
        ends(&format!("scancel -s {signal} $job"), 125, "slurm_cancelled", "was ended by a signal");
    }
}

#[test]
fn the_jobs_time_limit_is_named() {
    ends(
        "scontrol update job=$job EndTime=now+2",
        124,
        "slurm_time_limit",
        "reached its time limit",
    );
}

#[test]
fn a_lost_node_is_named() {
    ends("scontrol update node=n1 state=down reason=test", 125, "slurm_node_lost", "lost its node");
}

#[test]
fn a_program_that_kills_itself_is_not_blamed_on_slurm() {
    let lab = Lab::new();
    let cluster = Cluster::start(&lab, 1);
    cluster.bash("dago-run --slurm -- sh -c 'kill $$'").exits(143).says("ended by SIGTERM");
    cluster
        .bash("dago sandbox create --name w --slurm; dago sandbox exec w -- sh -c 'kill $$'")
        .exits(143);
    cluster.bash("dago sandbox exec w -- true && dago sandbox rm w").ok();
}

#[test]
fn a_reader_that_has_had_enough_ends_the_job_without_a_word() {
    let lab = Lab::new();
    let cluster = Cluster::start(&lab, 1);
    let _login = lab.build_host("login").sshd(&cluster.login("there")).start();
    for start in ["dago-run", "dago send", "dago send login"] {
        let line = format!("rm -f r.json; {start} -q --slurm --report r.json -- yes | head -1");
        let ran = cluster.bash(&format!("{line}; exit ${{PIPESTATUS[0]}}")).exits(141);
        assert_eq!([ran.stdout, ran.stderr], ["y\n", ""]);
        assert_eq!(lab.read_json("r.json")["signal"], 13);
        cluster.await_empty_queue();
    }
}

#[test]
fn a_job_whose_own_daemon_dies_is_lost_and_one_that_is_only_silent_is_not() {
    let lab = Lab::new();
    let cluster = Cluster::start(&lab, 2);
    let quiet = cluster.command("exec dago-run --slurm=second -- sleep 95").start();
    cluster.bash("dago sandbox create --name quiet --slurm=second").ok();
    let command = start(&cluster, "--report r.json --slurm-option=-wn1").hear("started");
    cluster.bash("dago sandbox create --name w --slurm --slurm-option=-wn1").ok();
    let daemons = cluster.job_daemons("n1");
    assert_eq!(daemons.len(), 2);
    daemons.iter().for_each(dago_tests::Process::kill);
    std::thread::sleep(std::time::Duration::from_secs(85));
    command.wait().refuses("no word from DAGO");
    assert_eq!(lab.read_json("r.json")["reason"], "slurm_node_lost");
    cluster.bash("dago sandbox exec w -- true").refuses("no word from DAGO");
    quiet.wait().ok();
    cluster.bash("dago sandbox exec quiet -- true && dago sandbox rm quiet").ok();
}
