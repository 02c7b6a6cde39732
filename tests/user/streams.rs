//! A command's standard streams behave as they would with no jail.

use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use dago_tests::{Lab, Run};

#[test]
fn input_that_the_command_does_not_read_stays_unread() {
    let lab = Lab::new();
    lab.write("lines", "a\nb\nc\nd\n");
    let each = |command| format!("while read x; do dago-run -q -- {command}; done");
    let (none, one) = (each("echo $x"), each("sh -c 'read y; echo $0$y' $x"));
    for (script, output) in [(none, "a\nb\nc\nd\n"), (one, "ab\ncd\n")] {
        lab.bash(&format!("cat lines | {script}")).ok().prints(output);
        lab.bash(&format!("{script} <lines")).ok().prints(output);
        let (mut ours, theirs) = UnixStream::pair().unwrap();
        ours.write_all(b"a\nb\nc\nd\n").unwrap();
        drop(ours);
        lab.command("bash")
            .args(["-c", &script])
            .start_with(OwnedFd::from(theirs))
            .wait()
            .ok()
            .prints(output);
    }
}

#[test]
fn bulk_input_is_taken_to_the_byte() {
    let lab = Lab::new();
    lab.bash("head -c 5000000 /dev/urandom >all").ok();
    let split = "{ dago-run -q -- head -c 1234567; dago-run -q -- dd bs=1000 count=99 iflag=fullblock status=none; cat; }";
    lab.bash(&format!("cat all | {split} | cmp - all && {split} <all | cmp - all")).ok();
}

#[test]
fn a_judge_sees_the_end_of_the_output_while_the_program_still_runs() {
    let judge = "mkfifo verdict; dago-run -q -- sh -c 'echo answer; exec >&-; read v; echo $v >&2' <verdict |
                 { exec 3>verdict; cat; echo accepted >&3; }";
    Lab::new().bash(judge).ok().prints("answer\n").says("accepted");
}

#[test]
fn a_writer_sees_that_the_program_has_closed_its_input() {
    let script = "mkfifo done; { yes; echo >done; } | dago-run -q -- sh -c 'exec <&-; exec sleep 600' & read <done; kill $!";
    Lab::new().bash(script).ok();
}
