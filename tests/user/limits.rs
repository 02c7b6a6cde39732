//! The limits, on whatever this machine has. tests/cgroup/ repeats those that a cgroup holds.
//! Every hog is bounded, so that it ends even if its limit fails.

use dago_tests::Lab;
use serde_json::json;

/// Four processes that each hold 40 MB for a while.
const HOGS: &str = "for i in 1 2 3 4; do /usr/bin/python3 -c \"
import time; held = b'x' * 40_000_000; open('/tmp/$i', 'w'); time.sleep(60)\" & done
until [ $(ls /tmp | wc -l) = 4 ]; do sleep 0.1; done";

#[test]
fn memory_is_summed_over_all_processes() {
    let lab = Lab::new();
    let control = lab.jail(&["--memory", "400M"], &format!("{HOGS}; sleep 1")).ok();
    assert!(
        control.report["peak_memory_bytes"].as_u64().unwrap() > 160_000_000,
        "{}",
        control.report
    );
    let hog = lab.jail(&["--memory", "100M"], &format!("{HOGS}; wait"));
    hog.exits(137)
        .reports("reason", "memory")
        .reports("limits_hit", json!(["memory"]))
        .says("--memory");
}

#[test]
fn a_program_that_its_user_may_not_read_is_measured_after_a_sleep() {
    let hog =
        "import time; time.sleep(2.5); held = b'x' * 150_000_000; time.sleep(5); print('alive')";
    let script = format!("install -m 111 /usr/bin/python3 closed; exec ./closed -c \"{hog}\"");
    Lab::new().jail(&["--memory", "100M"], &script).reports("reason", "memory").prints("");
}

#[test]
fn pages_that_forks_share_count_once() {
    let forks = "import os, time\nheld = b'x' * 50_000_000\nfor _ in range(8):\n  if not os.fork(): break\ntime.sleep(1)";
    Lab::new().python(&["--memory", "150M"], forks).ok();
}

#[test]
fn a_fork_loop_is_stopped() {
    let lab = Lab::new();
    let forks =
        "import os, time\nfor _ in range(100):\n  if not os.fork(): time.sleep(60); os._exit(0)";
    lab.python(&["--pids", "120", "--memory", "2G"], forks).ok();
    let ran = lab.python(&["--pids", "16"], forks).exits(1).says("BlockingIOError");
    ran.reports("limits_hit", json!(["pids"])).says("the process limit of 16");
}

#[test]
fn cpu_time_is_summed_over_children_that_have_ended() {
    let lab = Lab::new();
    let burn = "for i in 1 2 3 4 5; do /usr/bin/python3 -c '
import time
while time.process_time() < 0.3: pass'; done";
    let control = lab.jail(&["--cpu-time", "30s"], burn).ok();
    assert!(control.report["cpu_seconds"].as_f64().unwrap() >= 1.4, "{}", control.report);
    lab.jail(&["--cpu-time", "1s"], burn).exits(124).reports("reason", "cpu_time");
}

#[test]
fn wall_time_ends_a_sleeper() {
    let lab = Lab::new();
    lab.jail(&["--wall-time", "200s"], "sleep 0.5").ok();
    let ran = lab.jail(&["--wall-time", "200ms"], "trap '' TERM INT; sleep 60");
    ran.exits(124).reports("reason", "wall_time").says("--wall-time");
}

#[test]
fn one_storage_limit_covers_home_tmp_and_shm() {
    let lab = Lab::new();
    let fill = "set -e; for d in ~ /tmp /dev/shm; do head -c 3M /dev/zero >$d/file; done";
    lab.jail(&["--storage", "10M"], fill).ok();
    let ran = lab.jail(&["--storage", "8M"], fill).fails().says("No space left");
    ran.reports("limits_hit", json!(["storage"])).says("the storage limit of 8MiB");
    lab.jail(&["--storage", "1M"], "touch {1..1000}").fails().says("No space left");
}

#[test]
fn output_is_cut_at_its_limit() {
    let lab = Lab::new();
    let talk = "head -c 1M /dev/zero";
    assert_eq!(lab.jail(&["--max-output", "1M"], talk).ok().bytes.len(), 1 << 20);
    let ran = lab.jail(&["--max-output", "64K"], talk).exits(137).reports("reason", "output");
    assert_eq!(ran.bytes.len(), 64 << 10);
}

#[test]
fn open_files_are_limited() {
    let lab = Lab::new();
    let open = "files = [open('/dev/null') for _ in range(100)]";
    lab.python(&[], open).ok();
    lab.python(&["--open-files", "50"], open).exits(1).says("Too many open files");
    lab.jail(&["--open-files", "50"], "ulimit -n 51").fails();
}

#[test]
fn a_crash_leaves_no_core() {
    let lab = Lab::new();
    lab.bash("ulimit -c 100").ok();
    lab.jail(&[], "ulimit -c 100").fails();
    lab.jail(&[], "sh -c 'kill -SEGV $$'; ls").ok().prints("").never_says("core dumped");
}

#[test]
fn the_priority_is_lower_and_stays_so() {
    let lab = Lab::new();
    lab.jail(&[], "nice; nice -n 2 nice; nice -n -5 nice").prints("10\n12\n10\n");
    lab.jail(&[], "chrt --fifo 1 true").fails();
}

#[test]
fn budgets_shared_with_the_account_are_capped() {
    let lab = Lab::new();
    let take = |count| {
        format!(
            "import ctypes; assert all(ctypes.CDLL(None).inotify_init() > 0 for _ in range({count}))"
        )
    };
    lab.python(&[], &take(8)).ok();
    lab.python(&[], &take(9)).exits(dago_tests::has_own_proc().into());
    lab.jail(&[], "ulimit -Hi; ulimit -Hq; ulimit -Hl").ok().prints("1024\n102400\n64\n");
}

#[test]
fn a_limit_that_makes_no_sense_is_refused() {
    let lab = Lab::new();
    for size in ["256M", "256m", "256MiB", "256 MB"] {
        lab.jail(&["--storage", size], "df --output=size -BM /tmp").ok().says("256M");
    }
    lab.jail(&["--memory", "lots"], "true").refuses("--memory");
    lab.jail(&["--memory", "256"], "true").refuses("the least is 4MiB");
    lab.jail(&["--cpu", "0"], "true").refuses("--cpu");
}

#[test]
fn a_run_whose_short_peak_passed_the_limit_has_hit_it() {
    let lab = Lab::new();
    lab.write("touch.c", "#include <stdlib.h>\nint main(void) { volatile char *p = malloc(66 << 20); for (int i = 0; i < 66 << 20; i += 4096) p[i] = 1; _Exit(0); }");
    lab.bash("cc -O -o touch touch.c").ok();
    lab.dago_run(&["--memory", "80M", "--in", "touch", "--", "./touch"]).ok();
    for _ in 0..30 {
        lab.dago_run(&["--memory", "64M", "--in", "touch", "--", "./touch"])
            .exits(137)
            .reports("reason", "memory");
    }
}

#[test]
fn a_mapped_file_is_no_memory_of_the_programs() {
    let lab = Lab::new();
    lab.bash("mkdir -m 755 data; head -c 100M /dev/zero >data/big; chmod a+r data/big").ok();
    // All but the first end before a look may have seen the file.
    for seconds in [1, 0, 0, 0, 0] {
        let read = format!(
            "import mmap, time; file = open('/data/big'); mmap.mmap(file.fileno(), 0, prot=1)[::4096]; time.sleep({seconds})"
        );
        let ran = lab.python(&["--memory", "64M", "--share", "data:/data"], &read).ok();
        assert!(ran.report["peak_memory_bytes"].as_u64() <= Some(64 << 20), "{}", ran.report);
    }
    lab.dago_run(&["--memory", "4M", "--", "perl", "-e", "1"]).ok();
}

#[test]
fn nothing_of_the_callers_limits_or_umask_reaches_the_program() {
    let lab = Lab::new();
    let look =
        "sh -c 'cat /proc/self/limits /proc/self/personality; umask; head -c 2M /dev/zero >big'";
    let usual = lab.bash(&format!("dago-run -- {look}")).ok().stdout;
    let changes =
        "ulimit -S -s 1024 -n 200 -f 1 -t 500 -v 8000000 -d 8000000 -m 100 -x 9 -l 0; umask 077";
    lab.bash(&format!("{changes}; setarch -R dago-run -- {look}")).ok().prints(&usual);
    lab.bash(&format!("ulimit -s unlimited; dago-run -- {look}")).ok().prints(&usual);

    // Only root could undo these.
    let hard = lab.bash("ulimit -t 500; dago-run -- sh -c 'ulimit -t'");
    hard.ok().prints("500\n").says("`ulimit -Ht`");
    lab.bash("ulimit -s 9000; dago-run --stack 64M -- true").refuses("ulimit -Hs");
}

#[test]
fn the_stack_is_as_large_as_asked_for() {
    let lab = Lab::new();
    lab.write(
        "deep.c",
        "int main() { volatile char a[32 << 20]; for (long i = sizeof a; i--;) a[i] = 0; }",
    );
    lab.bash("cc -o deep deep.c").ok();
    let run = |options: &[&str], script| lab.jail(&[&["--in", "deep"], options].concat(), script);
    run(&[], "ulimit -s; exec ./deep").exits(139).prints("8192\n");
    run(&[], "ulimit -s 65536; exec ./deep").ok();
    run(&["--stack", "64M"], "exec ./deep").ok();
    run(&["--stack", "16M"], "ulimit -s 65536 || exec ./deep").exits(139);

    let _host = lab.host("a", "stack = '16M'");
    let send = |stack| lab.dago(&["send", "a", "--stack", stack, "--", "sh", "-c", "ulimit -s"]);
    send("1M").ok().prints("1024\n");
    send("64M").refuses("stack");
}
