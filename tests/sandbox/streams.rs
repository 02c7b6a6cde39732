//! A command's streams, signals and terminal.

use std::io::Read;
use std::process::Stdio;

use dago_tests::{Lab, Run, project, until};
use rustix::process::Signal;

use crate::Place;

every_way!(
    bytes_pass_unchanged_and_apart,
    a_reader_that_waits_holds_back_its_command_and_no_other,
    commands_run_at_once_and_signal_each_other,
    signals_reach_the_command_and_a_caller_that_vanishes_takes_it_along,
    a_terminal_follows_resizes_and_ctrl_c,
    a_judge_sees_the_end_of_the_output_while_the_command_still_runs,
);

fn a_judge_sees_the_end_of_the_output_while_the_command_still_runs(place: &Place) {
    let w = place.create("");
    let judge = format!(
        "mkfifo verdict
         dago sandbox exec {} -i --timeout 30s -- sh -c 'echo answer; exec >&-; read v; echo $v >&2' <verdict |
         {{ exec 3>verdict; cat; echo accepted >&3; }}",
        w.name
    );
    place.lab.bash(&judge).ok().prints("answer\n").says("accepted");
    for file in ["-", "/dev/stdout"] {
        let line = format!(
            "dago sandbox exec {} --report {file} -- sh -c 'exec >&-; sleep 0.1' | cat",
            w.name
        );
        place.lab.bash(&line).ok().says("exit_status");
    }
}

fn bytes_pass_unchanged_and_apart(place: &Place) {
    let (w, mut random) = (place.create(""), fastrand::Rng::with_seed(1));
    let bytes: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(9 << 20).collect();
    let ran =
        w.command("-i").args(["sh", "-c", "cat; printf apart >&2; exit 7"]).feed(&bytes).exits(7);
    assert!(ran.bytes == bytes && ran.stderr == "apart", "{}", ran.stderr);
    w.command("").arg("cat").feed("unasked").ok().prints("");
    w.command("--cwd /tmp --env A=b=c")
        .args(["sh", "-c", "echo $PWD $A $0", "-x y"])
        .run()
        .ok()
        .prints("/tmp b=c -x y\n");
    let shell = |line: &str| {
        place.lab.bash(&line.replace("EXEC", &format!("dago sandbox exec {}", w.name)))
    };
    shell("yes | EXEC -i -- head -1; true").ok().prints("y\n");
    shell("EXEC -- yes | head -1; echo ${PIPESTATUS[0]}").prints("y\n141\n");
    shell("EXEC -- sh -c 'for i in 1 2 3; do echo o; echo e >&2; done' 2>&1")
        .ok()
        .prints(&"o\ne\n".repeat(3));
    // What it wrote arrives, though its child never lets go of the pipe or stops writing.
    shell("EXEC -- sh -c 'yes >&2 & seq 300000' 2>/dev/null | tail -1").ok().prints("300000\n");
    w.command("").arg("absent").run().exits(127).says("absent");
    w.exec("--cwd absent", "true").exits(126).says("the working directory absent is not there");
}

fn a_reader_that_waits_holds_back_its_command_and_no_other(place: &Place) {
    let w = place.create("");
    let count = "echo 0 >count; for i in $(seq 200); do head -c 1M /dev/zero; echo $i >count.new; mv count.new count; done";
    let mut writer =
        w.command("").args(["bash", "-c", count]).stdout(Stdio::piped()).spawn().unwrap();
    let written = || w.exec("", "cat count; sleep 0.5").stdout.trim().parse::<u32>().ok();
    until("it stood still", || written().is_some_and(|before| written() == Some(before)));
    assert!(written() < Some(12), "{:?} MiB were taken from it", written());
    let mut all = Vec::new();
    writer.stdout.take().unwrap().read_to_end(&mut all).unwrap();
    assert_eq!((all.len(), writer.wait().unwrap().code()), (200 << 20, Some(0)));
}

fn commands_run_at_once_and_signal_each_other(place: &Place) {
    let w = place.create("");
    let wait = |number| {
        w.start(
            "",
            &format!("trap 'exit {number}' USR1; echo $$ >>pids; echo ready; sleep 100 & wait"),
        )
    };
    let waiting: Vec<_> = (1..=12).map(wait).collect();
    w.exec("", "kill -USR1 $(cat pids)").ok();
    assert!(waiting.into_iter().map(|one| one.wait().status).eq(1..=12));
}

fn signals_reach_the_command_and_a_caller_that_vanishes_takes_it_along(place: &Place) {
    let w = place.create("");
    for (signal, name) in
        [(Signal::INT, "INT"), (Signal::TERM, "TERM"), (Signal::HUP, "HUP"), (Signal::USR2, "USR2")]
    {
        let running = w.start(
            "",
            &format!("trap 'echo got {name}; exit 9' {name}; echo ready; sleep 99 & wait"),
        );
        running.signal(signal).wait().exits(9).says(&format!("got {name}"));
    }
    w.start("", "echo ready; exec sleep 100").signal(Signal::TERM).wait().exits(143);
    w.leave_sleeper(901);
    let running = w.start("", "trap '' TERM HUP; setsid -f sleep 902; echo ready; sleep 902");
    until("both slept", || w.count("sleep 902") == 2);
    running.signal(Signal::KILL).wait();
    until("its processes went", || w.count("sleep 902") == 0);
    assert_eq!(w.count("sleep 901"), 1);
}

fn a_terminal_follows_resizes_and_ctrl_c(place: &Place) {
    let w = place.create("");
    let mut python = place.lab.command("/usr/bin/python3");
    python.arg(project("terminal.py")).arg(&w.name).run().ok();
    w.exec("-t", "test -t 0 -a -t 1 -a -t 2 -a -O $(tty) && echo yes >/dev/tty")
        .ok()
        .prints("yes\r\n");
    w.command("-it").args(["sh", "-c", "wc -c >count"]).feed("one\ntwo").ok();
    w.exec("", "cat count").ok().prints("7\n");
    w.command("-it").arg("bash").feed("echo hi\n").ok();
    assert!(w.exec("-t", "seq 50000").ok().stdout.ends_with("\r\n49999\r\n50000\r\n"));
}

#[test]
fn a_signal_ends_a_caller_whose_output_nobody_reads() {
    let lab = Lab::new();
    let w = lab.sandbox("");
    let mut caller = w.command("").arg("yes").stdout(Stdio::piped()).spawn().unwrap();
    let pipe = caller.stdout.take().unwrap();
    until("the pipe was full", || rustix::io::ioctl_fionread(&pipe).unwrap() > 60_000);
    rustix::process::kill_process(rustix::process::Pid::from_child(&caller), Signal::TERM).unwrap();
    until("it ended", || caller.try_wait().unwrap().is_some());
    assert_eq!(caller.wait().unwrap().code(), Some(143));
}

#[test]
fn a_second_sigterm_ends_a_caller_whose_sandbox_is_silent() {
    let lab = Lab::new();
    let mut running = lab.sandbox("").start("", "echo ready; sleep 100");
    lab.sandbox_supervisors()[0].signal(Signal::STOP);
    let pid = rustix::process::Pid::from_child(&running.child);
    until("it ended", || {
        rustix::process::kill_process(pid, Signal::TERM).is_ok()
            && running.child.try_wait().unwrap().is_some()
    });
    running.wait().exits(143);
}

#[test]
fn a_commands_limit_on_open_files_does_not_bound_how_many_commands_run() {
    let lab = Lab::new();
    let w = lab.sandbox("--open-files 20");
    let _waiting: Vec<_> = (0..20).map(|_| w.start("", "echo ready; exec sleep 100")).collect();
    w.exec("", "ulimit -n").ok().prints("20\n");
}
