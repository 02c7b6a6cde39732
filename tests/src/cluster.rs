//! A Slurm cluster of two nodes on loopback, for a suite that runs as root.
//!
//! Each node has a mount namespace in which the account has no home and no subordinate IDs, and DAGO is
//! not installed. The lab's folder stands for a shared file system.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering};

use crate::{Lab, Process, Ran, Run, Running, account, eventually, processes, project, until};

const NODES: [&str; 2] = ["n1", "n2"];
/// Slurm listens on every address, so no two clusters of a suite get the same ports.
static NEXT_PORT: LazyLock<AtomicU16> = LazyLock::new(|| fastrand::u16(10_000..20_000).into());

pub struct Cluster<'a> {
    lab: &'a Lab,
    /// The nodes' come first.
    daemons: Vec<Running>,
}

impl<'a> Cluster<'a> {
    /// Each node has `cpus` CPUs, whatever the machine has, and a gibibyte of memory for each.
    pub fn start(lab: &'a Lab, cpus: u32) -> Self {
        let root = lab.at("slurm");
        // In a part of loopback that no other test uses, and below the ports that the kernel picks.
        let address = format!("127.{}.{}.1", fastrand::u8(1..), fastrand::u8(..));
        let is_free = |port: &u16| TcpListener::bind(("0.0.0.0", *port)).is_ok();
        let first = eventually("ports were free", || {
            Some(NEXT_PORT.fetch_add(3, Ordering::Relaxed))
                .filter(|&first| (first..first + 3).all(|port| is_free(&port)))
        });
        let node = |(name, port)| {
            format!(
                "NodeName={name} NodeHostname=localhost NodeAddr={address} Port={port} CPUs={cpus} RealMemory={}\n",
                cpus * 1024
            )
        };
        let nodes = String::from_iter(NODES.into_iter().zip(first + 1..).map(node));
        let machine = Command::new("hostname").arg("-s").run().line();
        lab.write(
            "slurm.conf",
            format!(
                "ClusterName=lab\nSlurmctldHost={machine}({address})\nSlurmctldPort={first}\nSlurmUser=root\n\
                 AuthInfo=socket={root}/munge.socket\nStateSaveLocation={root}/state\nSlurmdSpoolDir={root}/%n\n\
                 SlurmctldPidFile={root}/ctld.pid\nSlurmdPidFile={root}/%n.pid\nSlurmctldLogFile={root}/ctld.log\n\
                 SlurmdLogFile={root}/%n.log\nProctrackType=proctrack/linuxproc\nTaskPlugin=task/none\nMailProg=/bin/true\n\
                 SelectType=select/cons_tres\nSelectTypeParameters=CR_CPU_Memory\nDefMemPerCPU=512\nKillWait=2\n\
                 SlurmdParameters=config_overrides\nReturnToService=2\n{nodes}\
                 PartitionName=all Nodes=ALL Default=YES State=UP\nPartitionName=second Nodes=n2 State=UP\n"
            ),
        );
        let mut cluster = Self { lab, daemons: Vec::new() };
        cluster.as_root(&format!("mkdir -m 755 {root} {root}/state; mungekey --create --keyfile {root}/key; touch {root}/none")).ok();
        lab.folder("disk");
        let munge = format!(
            "exec munged --foreground --force --socket {root}/munge.socket --key-file {root}/key \
             --pid-file {root}/munge.pid --seed-file {root}/seed"
        );
        let munge = cluster.root(&munge).start();
        until("munge listened", || lab.path("slurm/munge.socket").exists());
        let controller = cluster.root(&format!("exec slurmctld -D -f {root}.conf")).start();
        // Not by `is_free`, which holds the port for a moment, and so may keep the controller from it.
        until("the controller listened", || TcpStream::connect((&*address, first)).is_ok());
        for name in NODES {
            let (home, programs) = (account().dir, project("bin"));
            let script = format!(
                "mount --bind {root}/none /etc/subuid; mount -t tmpfs -o ro none {}; mount -t tmpfs none {}; exec slurmd -D -N {name} -f {root}.conf",
                home.display(),
                programs.display()
            );
            let node = cluster.root(&format!("exec unshare --mount sh -ec '{script}'")).start();
            cluster.daemons.push(node);
        }
        cluster.daemons.extend([controller, munge]);
        until("both nodes were idle", || {
            cluster.as_root("sinfo -hp all -o '%D %t'").stdout == "2 idle\n"
        });
        cluster
    }

    fn root(&self, script: &str) -> Command {
        let mut shell = Command::new("sh");
        shell.args(["-c", script]).envs(self.variables());
        shell
    }

    #[track_caller]
    pub fn as_root(&self, script: &str) -> Ran {
        self.root(script).run()
    }

    /// What a login on it has in its environment.
    pub fn variables(&self) -> [(&'static str, String); 2] {
        [("SLURM_CONF", self.lab.at("slurm.conf")), ("DAGO_NODE_FOLDER", self.lab.at("disk"))]
    }

    /// A line for bash, as the account on the login node.
    pub fn command(&self, script: &str) -> Command {
        let mut bash = self.lab.command("bash");
        bash.args(["-c", script]).envs(self.variables());
        bash
    }

    #[track_caller]
    pub fn bash(&self, script: &str) -> Ran {
        self.command(script).run()
    }

    /// The lines of sshd's settings for a login node, whose logins have `home`.
    pub fn login(&self, home: &str) -> String {
        let variables = self.variables().map(|(name, value)| format!("{name}={value}")).join(" ");
        format!("ForceCommand none\nSetEnv HOME={} {variables}", self.lab.folder(home).display())
    }

    /// `ID STATE NODE` for each job that `squeue` lists.
    pub fn queue(&self) -> Vec<String> {
        self.as_root("squeue -ho '%i %T %N'").ok().stdout.lines().map(String::from).collect()
    }

    /// One for each job on `node`. Another cluster's have the same names, so these are told by the
    /// node's log, which they hold open.
    pub fn job_daemons(&self, node: &str) -> Vec<Process> {
        let log = self.lab.path(&format!("slurm/{node}.log"));
        let holds_log = |daemon: &Process| {
            let files = fs::read_dir(format!("/proc/{}/fd", daemon.pid)).into_iter().flatten();
            files.flatten().any(|file| fs::read_link(file.path()).is_ok_and(|path| path == log))
        };
        processes("slurmstepd").into_iter().filter(holds_log).collect()
    }

    #[track_caller]
    pub fn await_empty_queue(&self) {
        until("the queue was empty", || self.queue().is_empty());
    }
}

impl Drop for Cluster<'_> {
    fn drop(&mut self) {
        // A job's own daemon would outlive the node's.
        self.as_root(&format!("scancel --user {}; for i in $(seq 50); do [ -z \"$(squeue -h)\" ] && break; sleep 0.1; done", crate::ACCOUNT));
        // On a node that is down, it is never told.
        NODES.iter().flat_map(|node| self.job_daemons(node)).for_each(|daemon| daemon.kill());
        if std::thread::panicking() {
            eprintln!(
                "{}",
                self.as_root(&format!("tail -n 5 {}/*.log", self.lab.at("slurm"))).stdout
            );
        }
    }
}
