//! A sandbox of the lab's sender.

use std::process::Command;

use crate::{Lab, Process, Ran, Run, Running, processes, until};

pub struct Sandbox<'a> {
    pub lab: &'a Lab,
    pub name: String,
}

impl Lab {
    /// `dago sandbox create` with `options`, which are parted by spaces.
    #[track_caller]
    pub fn sandbox(&self, options: &str) -> Sandbox<'_> {
        let created =
            self.command("dago").args(["sandbox", "create"]).args(options.split_whitespace()).run();
        Sandbox { lab: self, name: created.line() }
    }

    /// The supervisors of the sandboxes in any of its homes.
    pub fn sandbox_supervisors(&self) -> Vec<Process> {
        let mut found = processes("--internal-sandbox");
        found.retain(|process| process.command.contains(&self.at("")));
        found
    }
}

impl Sandbox<'_> {
    /// `dago sandbox exec`, up to the `--`.
    pub fn command(&self, options: &str) -> Command {
        let mut dago = self.lab.command("dago");
        dago.args(["sandbox", "exec", &self.name]).args(options.split_whitespace()).arg("--");
        dago
    }

    /// Runs `script` with bash, and reads its report.
    #[track_caller]
    pub fn exec(&self, options: &str, script: &str) -> Ran {
        let report = format!("report-{}.json", fastrand::u64(..));
        let mut ran = self
            .command(&format!("--report {report} {options}"))
            .args(["bash", "-c", script])
            .run();
        ran.report = self.lab.read_json(&report);
        ran
    }

    /// Starts `script`, and waits until it has said `ready`.
    #[track_caller]
    pub fn start(&self, options: &str, script: &str) -> Running {
        self.command(options).args(["bash", "-c", script]).start().hear("ready")
    }

    /// `dago sandbox cp`, where a word that starts with `:` is in this sandbox.
    #[track_caller]
    pub fn cp(&self, words: &str) -> Ran {
        let side =
            |word: &str| format!("{}{word}", if word.starts_with(':') { &self.name } else { "" });
        self.lab.command("dago").args(["sandbox", "cp"]).args(words.split(' ').map(side)).run()
    }

    #[track_caller]
    pub fn remove(&self) -> Ran {
        self.lab.dago(&["sandbox", "rm", &self.name])
    }

    /// How many of its processes have exactly this command line.
    #[track_caller]
    pub fn count(&self, command: &str) -> usize {
        self.command("").args(["pgrep", "-cxf", command]).run().stdout.trim().parse().unwrap()
    }

    /// Leaves `sleep SECONDS` running in the background.
    #[track_caller]
    pub fn leave_sleeper(&self, seconds: u32) {
        self.exec("", &format!("sleep {seconds} &")).ok();
        until("the sleeper began", || self.count(&format!("sleep {seconds}")) == 1);
    }

    /// Whatever holds the limits, a command that meets one dies with all its descendants, and alone.
    /// The sandbox must have 64 MiB of memory.
    pub fn assert_verdicts_hit_one_command(&self) {
        self.exec("", "echo kept >file").ok();
        self.exec("", "ulimit -m 2000000; sleep 901 &").ok();
        until("the sleeper began", || self.count("sleep 901") == 1);
        let strays =
            "setsid -f sleep 902; (sleep 902 &); (ulimit -m 5 -x 5 -R 5; setsid -f sleep 902)
                      until [ $(pgrep -cxf 'sleep 902') = 3 ]; do sleep 0.05; done; echo strayed;";
        // On a slow machine the first timeout may come too early to tell anything.
        let mut tries = [1, 5, 30].into_iter().map(|seconds| {
            self.exec(&format!("--timeout {seconds}s"), &format!("{strays} sleep 900"))
        });
        let late = tries.find(|ran| ran.stdout.contains("strayed")).expect("it never got so far");
        late.exits(124).reports("reason", "wall_time").says("timeout of");
        assert_eq!([self.count("sleep 902"), self.count("sleep 901")], [0, 1]);

        let hog = format!("{strays} head -c 200M /dev/zero | tail >/dev/null; sleep 60");
        self.exec("", &hog).exits(137).reports("reason", "memory").says("memory limit of 64MiB");
        assert_eq!([self.count("sleep 902"), self.count("sleep 901")], [0, 1]);

        self.exec("", "exit 124").exits(124).reports("reason", "exit");
        self.exec("", "kill -9 $$").exits(137).reports("reason", "signal");
        self.exec("", "head -c 100M /dev/zero >big").fails().says("No space left");
        self.exec("", "rm big").ok();
        self.exec("", "cat file")
            .ok()
            .prints("kept\n")
            .reports("limits_hit", serde_json::json!([]));
    }
}
