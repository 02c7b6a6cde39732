//! The tests for which root first changes the machine, in a mount namespace of the test's own.
//! DAGO still runs as the unprivileged account, unless a test is about root.

mod bootstrap;
mod full_disk;
mod machines;

use dago_tests::{Lab, Ran, Run, Running};

/// A mount namespace that lasts as long as this value.
struct Machine<'a> {
    lab: &'a Lab,
    holder: Running,
}

impl<'a> Machine<'a> {
    /// Runs `changes` as root, in the lab's folder.
    fn with(lab: &'a Lab, changes: &str) -> Self {
        let script = format!("set -e; {changes}; echo ready; exec sleep 600");
        let mut unshare = std::process::Command::new("unshare");
        unshare.args(["--mount", "sh", "-c", &script]).current_dir(lab.path(""));
        Self { lab, holder: unshare.start().hear("ready") }
    }

    fn wrapper(&self) -> [String; 4] {
        [
            "nsenter".into(),
            "--mount".into(),
            "--wd".into(),
            format!("--target={}", self.holder.child.id()),
        ]
    }

    fn host(&self, name: &str) -> dago_tests::HostBuilder<'a> {
        self.lab.build_host(name).under(&self.wrapper().each_ref().map(String::as_str))
    }

    /// A line for bash, as the account.
    #[track_caller]
    fn bash(&self, script: &str) -> Ran {
        let wrapper = self.wrapper();
        self.lab
            .command_under(&wrapper.each_ref().map(String::as_str), "bash")
            .args(["-c", script])
            .run()
    }
}
