//! Others' archives and TOML are read by a confined child.

use std::io::Write;
use std::process::Stdio;

use dago_tests::{Lab, Process, Run, Running, eventually, processes};
use rustix::process::Signal;

fn read(process: &Process, file: &str) -> String {
    std::fs::read_to_string(format!("/proc/{}/{file}", process.pid)).unwrap_or_default()
}

/// The reader of one of `parents`, once it has confined itself.
fn reader_of(parents: impl Fn() -> Vec<i32>) -> Process {
    eventually("a reader was confined", || {
        let mut readers = processes("--internal-reader").into_iter();
        readers.find(|one| {
            parents().contains(&one.parent) && read(one, "status").contains("Seccomp:\t2")
        })
    })
}

fn feed(running: &mut Running, bytes: &[u8]) {
    running.child.stdin.as_ref().unwrap().write_all(bytes).unwrap();
}

#[test]
fn a_host_reads_an_upload_in_a_child_that_can_open_nothing_and_start_nothing() {
    let lab = Lab::new();
    let (host, agent) = (lab.host("a", ""), lab.agent("agent", "echo ran"));
    let mut upload = lab.client("ssh", "sender").args(["a", "run"]).start_with(Stdio::piped());
    feed(&mut upload, &agent[..512]);
    let reader = reader_of(|| host.processes().iter().map(|one| one.pid).collect());
    assert!(read(&reader, "status").contains("NoNewPrivs:\t1"));
    let limits = read(&reader, "limits").split_whitespace().collect::<Vec<_>>().join(" ");
    for limit in ["open files 0 0", "processes 0 0", "file size 0 0", "address space 1073741824"] {
        assert!(limits.contains(limit), "{limits}");
    }
    feed(&mut upload, &agent[512..]);
    upload.child.stdin.take();
    upload.wait().ok().prints("ran\n");
}

#[test]
fn a_reader_that_crashes_costs_only_its_archive() {
    let lab = Lab::new();
    let agent = lab.agent("agent", "echo ran");
    let mut run = lab.command("dago-run").arg("-").start_with(Stdio::piped());
    feed(&mut run, &agent[..512]);
    reader_of(|| vec![run.child.id() as i32]).signal(Signal::ABORT);
    run.child.stdin.take();
    run.wait().refuses("crashed its reader").prints("");
}
