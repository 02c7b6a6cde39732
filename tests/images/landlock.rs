//! The second wall.

use dago_tests::{Lab, Run};

use crate::fixtures::sh;

/// A read-only mount does not keep a FIFO from being opened for writing, so only Landlock does.
/// On a kernel without it the same jail still runs.
#[test]
fn landlock_allows_writing_only_in_the_storage_where_the_kernel_has_it() {
    let lab = Lab::new();
    sh(&lab, "mkdir data; mkfifo -m 666 data/fifo");
    let write = ["--share", "data:/data", "--", "sh", "-c", ": 3<>/data/fifo"];
    let version = "import ctypes; print(ctypes.CDLL(None).syscall(444, 0, 0, 1))";
    match lab.python(&[], version).line().parse().unwrap() {
        2.. => lab.dago_run(&write).fails().says("Permission denied"),
        ..2_i32 => lab.dago_run(&write).ok(),
    };
    lab.jail(&[], "mkfifo fifo; : 3<>fifo; mkdir a b; touch a/f; ln a/f b/f").ok();

    // The control: strace answers for the kernel, that it has no Landlock.
    let absent = "--inject=landlock_create_ruleset:error=ENOSYS";
    let as_own_uid = ["--no-new-privs", "strace", "-f", "-o/dev/null"];
    let traced = |fault: &[&str]| {
        lab.command("setpriv").args(as_own_uid).args(fault).arg("dago-run").args(write).run()
    };
    let without = traced(&[absent]).ok();
    assert_eq!(traced(&[]).status == without.status, lab.dago_run(&write).status == 0);
}
