//! What the suites share. `tests/run SUITE` runs one, with `dago` and `dago-run` on its PATH.

mod cluster;
mod echo;
mod findings;
mod gate;
mod host;
mod lab;
mod process;
mod ran;
mod sandbox;

use std::path::PathBuf;
use std::time::{Duration, Instant};

pub use cluster::Cluster;
pub use echo::{ask, echo_server};
pub use findings::Findings;
pub use gate::Gate;
pub use host::{Host, HostBuilder};
pub use lab::{ACCOUNT, Lab, account};
pub use process::{Process, jail_of, processes};
pub use ran::{Ran, Run, Running};
pub use sandbox::Sandbox;

/// Only a hang takes this long, even under emulation.
const PATIENCE: Duration = Duration::from_secs(120);

/// A file of the project, such as `examples/checker`.
pub fn project(path: &str) -> PathBuf {
    std::env::current_exe().unwrap().with_file_name(path)
}

/// Waits until `probe` gives something.
#[track_caller]
pub fn eventually<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(start.elapsed() < PATIENCE, "it never happened that {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Waits until `holds` does.
#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    eventually(what, || holds().then_some(()));
}

/// The virtual environment that `tests/python/prepare` makes.
pub const PYTHON_TOOLS: &str = "/var/cache/dago-tests/python";

/// The protections that the machine lacks. See tests/machines.
pub fn missing() -> Vec<String> {
    std::env::var("DAGO_MISSING").unwrap_or("cgroup".into()).split(',').map(String::from).collect()
}

/// Without one, the jail sees the processes around it, and shares the account's budgets.
pub fn has_own_proc() -> bool {
    missing().iter().all(|protection| protection != "proc")
}
