//! Whether jails would outlive the account's last login.

use std::path::Path;
use std::process::{Command, Stdio};

use nix::unistd::geteuid;
use serde_json::Value;

use crate::diagnosis::{Cause, Diagnosis, quoted};
use crate::ids::account_name;

/// Why the processes of `cgroup` end at logout, if they do.
pub(super) fn ends(cgroup: &Path) -> Option<Diagnosis> {
    let manager = format!("user@{}.service", geteuid());
    let mut units = cgroup.iter().filter_map(|unit| unit.to_str());
    match units.find(|unit| *unit == manager || unit.starts_with("session-"))? {
        unit if unit == manager => ends_the_manager(),
        _ => ends_a_session(),
    }
}

pub(super) fn ends_the_manager() -> Option<Diagnosis> {
    let name = account_name();
    (!Path::new("/var/lib/systemd/linger").join(&name).exists()).then(|| {
        Cause::NoLinger.told(
            format!("{name} does not linger, so its agents die after its last logout"),
            format!("run `loginctl enable-linger {}`", quoted(&name)),
        )
    })
}

/// Jails stay in the login's own scope where systemd gives them no other. Lingering is no help there.
pub(super) fn ends_a_session() -> Option<Diagnosis> {
    let output = Command::new("busctl")
        .args(["--system", "--json=short", "get-property", "org.freedesktop.login1"])
        .args(["/org/freedesktop/login1", "org.freedesktop.login1.Manager"])
        .args(["KillUserProcesses", "KillOnlyUsers", "KillExcludeUsers"])
        .stdin(Stdio::null())
        .output()
        .ok()?;
    let mut answers = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    let mut next = || Some(answers.next()?.ok()?["data"].take());
    let (all, only, spared, name) = (next()?, next()?, next()?, account_name());
    let (only, spared, entry) = (only.as_array()?, spared.as_array()?, Value::from(&*name));
    let is_spared = spared.contains(&entry) || spared.is_empty() && name == "root";
    (!is_spared && if only.is_empty() { all == true } else { only.contains(&entry) }).then(|| {
        Cause::KilledAtLogout.told(
            format!("logind kills what a login of {name} leaves running"),
            format!(
                "as root, add {name} to KillExcludeUsers= in /etc/systemd/logind.conf, and run \
                 `systemctl restart systemd-logind`"
            ),
        )
    })
}
