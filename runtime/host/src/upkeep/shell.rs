//! Whether the account's login shell lets sshd start `dago-run`.

use std::path::Path;
use std::process::{Command, Stdio};

use dago_jail::diagnosis::{Cause, Diagnosis, quoted};

/// Starts a command through the login shell, as sshd does.
pub fn examine(shell: &Path, account: &str, folder: &Path) -> Result<String, Diagnosis> {
    let shell = if shell.as_os_str().is_empty() { Path::new("/bin/sh") } else { shell };
    let shown = shell.display();
    let runs_nothing = || {
        Cause::NologinShell.told(
            format!("{account}'s shell is {shown}, through which sshd can't start dago-run"),
            format!("as root, run `usermod --shell /bin/sh {}`", quoted(account)),
        )
    };
    // Running it would log an attempt to break in.
    if shell.ends_with("nologin") {
        return Err(runs_nothing());
    }
    let output = Command::new(shell)
        .args(["-c", "exec echo dago"])
        .env_clear()
        .envs([("PATH", "/usr/bin:/bin"), ("USER", account)])
        // This makes bash read .bashrc.
        .env("SSH_CLIENT", "192.0.2.1 1 22")
        .env("HOME", folder)
        .stdin(Stdio::null())
        .output();
    let stdout = output.map_err(|_| runs_nothing())?.stdout;
    match String::from_utf8_lossy(&stdout).strip_suffix("dago\n").ok_or_else(runs_nothing)? {
        "" => Ok(format!("{shown} starts a command, and prints nothing")),
        noise => Err(Cause::NoisyShell.told(
            format!("{shown} prints \"{:.60}\", which breaks scp and hops", noise.trim_end()),
            "keep its start-up files, such as ~/.bashrc, quiet unless it is interactive",
        )),
    }
}
