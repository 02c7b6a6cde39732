//! Commands and agents.

use dago_tests::{Cluster, Lab, Run};
use serde_json::json;

#[test]
fn a_command_runs_on_a_node_with_its_limits_as_the_jobs_request() {
    let lab = Lab::new();
    let cluster = Cluster::start(&lab, 4);
    lab.bash("head -c 3000000 /dev/urandom >bytes").ok();
    let run = "dago-run --slurm=second --slurm-option '--comment a study' --memory 200M --cpu 1.5 --wall-time 10m \
               --in bytes --out out --report r.json -- sh -c 'tee copy; cmp copy bytes; echo $DAGO_HOST >&2; exit 3' <bytes >echoed";
    cluster.bash(run).exits(3).says("n2\n").says("subuid");
    lab.bash("cmp bytes echoed && cmp bytes out/copy").ok();
    let report = lab.read_json("r.json");
    assert_eq!(json!([report["host"], report["reason"]]), json!(["n2", "exit"]));
    cluster.as_root("squeue -h -t all -o '%m %C %l %k %P'").prints("264M 2 12:00 a study second\n");
    cluster.await_empty_queue();
    cluster
        .bash("dago-run --slurm --memory 32M -- sh -c 'head -c 100M /dev/zero | tail'")
        .exits(137)
        .says("memory limit");
    cluster.bash("dago-run --slurm --disk 10M --report r.json -- touch made").ok();
    assert!(lab.path(&format!("disk/dago-{}/n1/scratch", dago_tests::account().uid)).exists());
}

#[test]
fn send_takes_an_agent_there_from_the_login_node_or_through_it() {
    let lab = Lab::new();
    let cluster = Cluster::start(&lab, 2);
    let _login = lab.build_host("login").sshd(&cluster.login("there")).start();
    lab.write("agent", "result on $DAGO_HOST");
    cluster.bash("dago send --slurm=second agent").ok().prints("on n2\n");
    cluster.bash("dago send --slurm -- echo here").ok().prints("here\n");
    lab.dago(&["send", "login", "--slurm=second", "agent"]).ok().prints("on n2\n");
    lab.dago(&["send", "login", "--slurm=third", "agent"])
        .refuses("invalid partition specified: third");
    cluster.bash("dago-run --slurm --allow-go '*' agent").refuses("can't move or mail");
    cluster.await_empty_queue();
}

#[test]
fn slurms_refusals_come_in_its_own_words() {
    let lab = Lab::new();
    let cluster = Cluster::start(&lab, 1);
    cluster
        .bash("dago-run -q --slurm --memory 64G --report r.json -- true")
        .refuses("Memory specification can not be satisfied");
    assert_eq!(lab.read_json("r.json")["never_started"], true);
    cluster
        .bash("dago sandbox create --slurm --slurm-option=--nonsense")
        .refuses("unrecognized option '--nonsense'");
    cluster.bash("dago sandbox ls --json").prints("[]\n");
    lab.bash("PATH=$(dirname $(command -v dago)) dago-run --slurm -- true")
        .refuses("can't run srun");
}

#[test]
fn no_option_or_variable_takes_the_jobs_command_or_its_streams() {
    let lab = Lab::new();
    let cluster = Cluster::start(&lab, 1);
    let run = |options: &str| {
        cluster.bash(&format!("SLURM_LABELIO=1 SLURM_STDOUTMODE=log dago-run --slurm=second {options} -- printenv DAGO_HOST"))
    };
    run("--slurm-option='--exclusive user' --slurm-option=--comment").ok().prints("n2\n");
    run("--slurm-option=--comment=x --slurm-option=/bin/echo").refuses("is no option");
    run("--slurm-option=--output=log").refuses("leave out srun's --output");
    cluster.as_root("scontrol update partition=second MaxTime=60").ok();
    run("").refuses("would never start (PartitionTimeLimit)");
    run("--wall-time 58m").ok();
    run("--slurm-option=--time-min=5").ok();
    cluster.as_root("scontrol update partition=second State=DOWN").ok();
    run("--wall-time 1m --slurm-option=--immediate=2")
        .refuses("Unable to allocate")
        .never_says("scancel");
}

#[test]
fn a_nodes_copy_that_was_cut_short_is_made_anew() {
    let lab = Lab::new();
    let cluster = Cluster::start(&lab, 1);
    cluster.bash("dago-run --slurm=second -- true").ok();
    lab.bash("truncate -s 100000 disk/*/n2/programs/*/dago-run").ok();
    cluster.bash("dago-run --slurm=second -- echo ran").ok().prints("ran\n");
}

#[test]
fn the_accounts_rules_hold_on_the_node_or_the_run_is_refused() {
    let lab = Lab::new();
    let cluster = Cluster::start(&lab, 1);
    let settings = "waive = ['cgroup', 'subuid']\naudit.syslog = ''\ntier.small.env.TIER = 'small'";
    lab.write("sender/host.toml", settings);
    cluster.bash("dago-run --slurm --tier small -- printenv TIER").ok().prints("small\n");
    let unseen = "home=$(mktemp -dp ~); trap 'rm -r $home' EXIT; cp sender/host.toml $home; dago-run --home $home --slurm -- true";
    cluster.bash(unseen).refuses("the node can't see");
}

#[test]
fn from_inside_a_job_it_asks_for_another() {
    let lab = Lab::new();
    let cluster = Cluster::start(&lab, 1);
    let inner = "cp $(command -v dago-run) .; srun -w n1 ./dago-run --slurm -- printenv DAGO_HOST";
    cluster.command(inner).run().ok().prints("n2\n");
}

/// tests/manual follows the other pages, and can't start a cluster.
#[test]
fn the_manuals_first_jobs() {
    let lab = Lab::new();
    let cluster = Cluster::start(&lab, 2);
    let _login = lab.build_host("login").sshd(&cluster.login("there")).start();
    let page = std::fs::read_to_string(dago_tests::project("docs/cluster.md")).unwrap();
    let blocks = page.split("```console\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    let (commands, shown): (Vec<_>, Vec<_>) =
        blocks.flat_map(str::lines).partition(|line| line.starts_with("$ "));
    let script = String::from_iter(commands.iter().map(|line| format!("{}\n", &line[2..])));
    cluster.bash(&format!("set -e\n{script}")).ok().prints(&(shown.join("\n") + "\n"));
}

#[test]
fn a_partition_after_a_space_is_told_its_sign() {
    let lab = Lab::new();
    for line in ["dago-run --slurm short -- true", "dago sandbox create --slurm short"] {
        lab.bash(line).refuses("write --slurm=short");
    }
    lab.write("ssh_config", "Host short\n  ProxyCommand sh -c 'echo No route to host >&2'\n");
    let send = |words| lab.bash(&format!("dago -F ssh_config send {words} -- true")).fails();
    send("--slurm short").says("write --slurm=short");
    send("short --slurm").never_says("partition");
    send("--slurm me@short").never_says("partition");
    for words in ["agent.sh --nonsense", "--nonsense -- --slurm short"] {
        lab.bash(&format!("dago-run --slurm {words}")).fails().never_says("partition");
    }
}
