//! The tests for which root first changes the machine, in a mount namespace of the test's own.
//! DAGO still runs as the unprivileged account, unless a test is about root.

mod bootstrap;
mod diagnoses;
mod fleet;
mod full_disk;
mod kernels;
mod machines;
mod races;
mod subordinate;

use dago_tests::{Lab, Ran, Run, Running};

/// A mount namespace that lasts as long as this value.
struct Machine<'a> {
    lab: &'a Lab,
    _holder: Running,
    /// The holder's PID.
    target: String,
    /// What nsenter is to enter.
    namespaces: &'static [&'static str],
}

impl<'a> Machine<'a> {
    /// Runs `changes` as root, in the lab's folder.
    fn with(lab: &'a Lab, changes: &str) -> Self {
        let script = format!("set -e; {changes}; echo ready; exec sleep 600");
        let mut unshare = std::process::Command::new("unshare");
        unshare.args(["--mount", "sh", "-c", &script]).current_dir(lab.path(""));
        let holder = unshare.start().hear("ready");
        Self {
            lab,
            target: holder.child.id().to_string(),
            _holder: holder,
            namespaces: &["--mount"],
        }
    }

    /// With a user namespace too, which has every ID and its own sysctls under `user.`.
    fn contained(lab: &'a Lab) -> Self {
        let mut unshare = std::process::Command::new("unshare");
        unshare.args(["--user", "--mount", "sh", "-c", "echo ready; exec sleep 600"]);
        let holder = unshare.current_dir(lab.path("")).start().hear("ready");
        for map in ["uid_map", "gid_map"] {
            let every_id = std::fs::read_to_string(format!("/proc/self/{map}")).unwrap();
            let count = every_id.split_whitespace().nth(2).unwrap();
            std::fs::write(format!("/proc/{}/{map}", holder.child.id()), format!("0 0 {count}"))
                .unwrap();
        }
        Self {
            lab,
            target: holder.child.id().to_string(),
            _holder: holder,
            namespaces: &["--mount", "--user"],
        }
    }

    /// A line for sh, as the machine's root.
    #[track_caller]
    fn as_root(&self, script: &str) -> Ran {
        std::process::Command::new("nsenter")
            .args(&self.wrapper()[1..])
            .args(["sh", "-c", script])
            .run()
    }

    fn wrapper(&self) -> Vec<&str> {
        [&["nsenter", "--wd", "--target", &self.target], self.namespaces].concat()
    }

    fn host(&self, name: &str) -> dago_tests::HostBuilder<'a> {
        self.lab.build_host(name).under(&self.wrapper())
    }

    /// A line for bash, as the account.
    #[track_caller]
    fn bash(&self, script: &str) -> Ran {
        let wrapper = self.wrapper();
        self.lab.command_under(&wrapper, "bash").args(["-c", script]).run()
    }
}
