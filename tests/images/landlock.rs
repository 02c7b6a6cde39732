//! The second wall.

use dago_tests::{Lab, Run};

use crate::fixtures::sh;

/// A read-only mount does not keep a FIFO from being opened for writing, so only Landlock does.
#[test]
fn landlock_allows_writing_only_in_the_storage_where_the_kernel_has_it() {
    let lab = Lab::new();
    sh(&lab, "mkdir data; mkfifo -m 666 data/fifo");
    lab.jail(&[], "mkfifo fifo; : 3<>fifo; mkdir a b; touch a/f; ln a/f b/f").ok();
    // Under the caller's own UID, since newuidmap can't be traced.
    let write = |fault: &[&str]| {
        let mut strace = lab.command("setpriv");
        strace.args(["--no-new-privs", "strace", "-f", "-o/dev/null"]).args(fault);
        strace
            .args(["dago-run", "--share", "data:/data", "--", "sh", "-c", ": 3<>/data/fifo"])
            .run()
    };
    let version = "import ctypes; print(ctypes.CDLL(None).syscall(444, 0, 0, 1))";
    match lab.python(&[], version).line().parse::<i32>().unwrap() {
        2.. => {
            write(&[]).fails().says("Permission denied");
            write(&["--inject=landlock_restrict_self:error=EPERM"]).refuses("can't apply Landlock")
        }
        _ => write(&[]).ok(),
    };
    write(&["--inject=landlock_create_ruleset:error=ENOSYS"]).ok();
}
