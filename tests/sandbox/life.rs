//! How a sandbox begins and ends.

use dago_tests::{Lab, Run, Sandbox, jail_of, processes, until};

use crate::{Place, names};

every_way!(
    a_project_is_built_in_steps_while_a_server_stays,
    of_racing_creates_one_wins_and_a_taken_name_is_refused,
    removal_ends_a_running_command_and_leaves_nothing,
    it_ends_when_idle_and_not_during_a_command,
    a_killed_supervisor_leaves_nothing_and_the_next_exec_says_so,
    limits_cover_its_whole_life,
    a_create_that_fails_halfway_leaves_no_sandbox,
);

#[track_caller]
fn assert_nothing_is_left(lab: &Lab) {
    until("the supervisor went", || lab.sandbox_supervisors().is_empty());
    assert_eq!(names(lab, ""), [""; 0]);
    let files = r"find . \( -path '*sandboxes/*' -o -path '*/tickets/*' \) ! -type d ! -name ended";
    lab.bash(files).ok().prints("");
}

fn a_project_is_built_in_steps_while_a_server_stays(place: &Place) {
    let lab = place.lab;
    lab.write("project/Makefile", "test:\n\tmkdir out; echo passed >out/log\n");
    let w = place.create("--name w --memory 256M");
    assert_eq!((&*w.name, names(lab, "")), ("w", vec!["w".into()]));
    w.cp("./project :project").ok();
    w.command("--cwd project").args(["make", "-s", "test"]).run().ok();
    // It keeps the command's output open, and goes on writing there.
    w.exec("", "/usr/bin/python3 -m http.server 8000 &").ok();
    let get = "exec 3<>/dev/tcp/127.0.0.1/8000; printf 'GET /project/out/log HTTP/1.0\r\n\r\n' >&3; cat <&3";
    until("the server answered", || w.exec("", get).stdout.ends_with("passed\n"));
    w.exec("--timeout 100ms", "sleep 60").exits(124);
    w.exec("", get).ok().says("passed");
    w.cp(":project/out ./out").ok();
    w.remove().ok();
    assert_eq!(lab.read("out/log"), "passed\n");
    assert_nothing_is_left(lab);
}

fn of_racing_creates_one_wins_and_a_taken_name_is_refused(place: &Place) {
    let create = format!("dago sandbox create --name w {}", place.options());
    let start = |_| place.lab.command("sh").args(["-c", &create]).start();
    let racers: Vec<_> = (0..6).map(start).collect();
    let (won, lost): (Vec<_>, Vec<_>) =
        racers.into_iter().map(|one| one.wait()).partition(|ran| ran.status == 0);
    assert_eq!(won.len(), 1);
    lost.into_iter().for_each(|ran| drop(ran.exits(125).says("there is a sandbox w already")));
    place.lab.bash("dago sandbox create --name w").exits(125).says("already");
    until("one was left", || place.lab.sandbox_supervisors().len() == 1);

    let w = Sandbox { lab: place.lab, name: "w".into() };
    w.exec("", "touch old").ok();
    w.remove().ok();
    place.create("--name w").exec("", "ls").ok().prints("");
}

fn removal_ends_a_running_command_and_leaves_nothing(place: &Place) {
    let (w, mark) = (place.create(""), format!("900.{}", fastrand::u32(..)));
    let running = w.start("", &format!("setsid -f sleep {mark}; echo ready; sleep {mark}"));
    w.remove().ok();
    running.wait().exits(137).says("its sandbox was removed");
    assert!(processes(&mark).is_empty());
    assert_nothing_is_left(place.lab);
    w.exec("", "true").exits(125).says("ended at 20").says("it was removed");
    w.remove().exits(125).says("there is no sandbox");
    place.lab.dago(&["sandbox", "rm", "--force", &w.name]).ok();
}

fn it_ends_when_idle_and_not_during_a_command(place: &Place) {
    let w = place.create("--idle 4s");
    w.exec("", "sleep 900 & sleep 5; echo outlasted").ok().prints("outlasted\n");
    until("it ended", || place.lab.sandbox_supervisors().is_empty());
    w.exec("", "true").exits(125).says("ended at 20").says("--idle").reports("reason", "refused");
    assert_nothing_is_left(place.lab);
}

fn a_killed_supervisor_leaves_nothing_and_the_next_exec_says_so(place: &Place) {
    let w = place.create("");
    let running = w.start("--report cut.json", "setsid -f sleep 900; echo ready; sleep 900");
    let [supervisor] = &place.lab.sandbox_supervisors()[..] else { panic!("there is not one") };
    let jail = jail_of(supervisor.pid);
    assert!(jail.len() >= 3, "{jail:?}");
    supervisor.kill();
    running.wait().exits(125).says("supervisor was killed");
    until("its processes went", || {
        jail.iter().all(|old| processes(&old.command).iter().all(|one| one.pid != old.pid))
    });
    let late = w.exec("", "true").exits(125).says("ended at 20").says("supervisor was killed");
    late.reports("never_started", true);
    let cut = place.lab.read_json("cut.json");
    assert_eq!(cut["never_started"], false, "{cut}");
    assert_eq!(cut["host"] == "far", place.way != crate::Way::Here, "{cut}");
    place
        .host
        .iter()
        .filter(|_| place.way == crate::Way::Host)
        .for_each(|host| drop(host.recover()));
    assert_nothing_is_left(place.lab);
}

fn limits_cover_its_whole_life(place: &Place) {
    let w = place.create("--max-output 1000");
    w.exec("", "head -c 600 /dev/zero").ok();
    let cut = w.exec("", "head -c 600 /dev/zero").exits(137).reports("reason", "output");
    assert_eq!(cut.bytes.len(), 400);
    w.exec("", "true").exits(125).says("output limit");

    let w = place.create("--cpu-time 1s");
    w.exec("", "while ((SECONDS < 100)); do :; done &").ok();
    until("it ended", || place.lab.sandbox_supervisors().is_empty());
    w.exec("", "true").exits(125).says("CPU time limit of 1s");

    let w = place.create("--wall-time 2s");
    w.exec("", "sleep 100").fails().says("wall time limit of 2s");
    assert_nothing_is_left(place.lab);
}

fn a_create_that_fails_halfway_leaves_no_sandbox(place: &Place) {
    place.lab.write("big", vec![1; 3 << 20]);
    let create = format!("dago sandbox create {} --name w --in big", place.options());
    place.lab.bash(&format!("{create} --storage 1M")).exits(125).says("big does not fit");
    assert_nothing_is_left(place.lab);
    place
        .create("--name w --in big --env A=1")
        .exec("", "echo $A $(wc -c <big)")
        .ok()
        .prints("1 3145728\n");
}

#[test]
fn it_outlives_the_terminal_and_the_pipe_that_made_it() {
    let lab = Lab::new();
    let in_terminal =
        "import pty; pty.spawn(['sh', '-c', 'dago sandbox create --name w | cat; kill -HUP 0'])";
    lab.command("/usr/bin/python3").args(["-c", in_terminal]).run().ok();
    Sandbox { lab: &lab, name: "w".into() }.exec("", "echo alive").ok().prints("alive\n");
}

#[test]
fn a_supervisor_that_stands_still_is_removed_all_the_same() {
    let lab = Lab::new();
    let w = lab.sandbox("");
    lab.sandbox_supervisors()[0].signal(rustix::process::Signal::STOP);
    w.remove().ok();
    assert_nothing_is_left(&lab);
}

#[test]
fn a_spoilt_record_hides_no_other_sandbox_and_the_doctor_finds_it() {
    let lab = Lab::new();
    let [spoilt, _whole] = ["spoilt", "whole"].map(|name| lab.sandbox(&format!("--name {name}")));
    lab.bash(": >sender/sandboxes/local/spoilt.json").ok();
    lab.write("sender/remote-sandboxes/far.json", "");
    lab.dago(&["sandbox", "ls"]).says("whole").says("its record is damaged");
    lab.dago(&["doctor"]).fails().says("spoilt.json").says("far.json");
    spoilt.remove().ok();
    lab.dago(&["sandbox", "rm", "--force", "far"]).ok();
    assert_eq!(crate::names(&lab, ""), ["whole"]);

    let host = lab.host("a", "sandboxes = 2");
    let _far = ["bad", "good"].map(|name| lab.sandbox(&format!("--host a --name {name}")));
    lab.bash("truncate -cs 0 a/sandboxes/*/bad.json").ok();
    lab.dago(&["sandbox", "ls"]).says("good").says("its record is damaged");
    host.dago(&["ps"]).says("good");
}

#[test]
fn a_plain_login_without_bootstrap_is_refused_with_that_flag() {
    crate::Way::Login.run(|place| {
        // The second has a warm connection.
        for _ in 0..2 {
            let ran = place.lab.dago(&["sandbox", "create", "--host", "far"]);
            ran.refuses("add --bootstrap").never_says("trying again");
        }
    });
}

#[test]
fn a_name_is_never_a_path_and_a_long_home_is_no_obstacle() {
    let lab = Lab::new();
    for name in ["../x", "a/b", ".hidden", "", "a b", &"n".repeat(64)] {
        lab.dago(&["sandbox", "create", "--name", name])
            .exits(125)
            .says("can't be a sandbox's name");
        lab.dago(&["sandbox", "rm", name]).exits(125).says("can't be a sandbox's name");
    }
    let (home, name) = ("h".repeat(200), "n".repeat(63));
    let steps = format!(
        "export DAGO_HOME=$PWD/{home}; dago sandbox exec $(dago sandbox create --name {name}) echo yes"
    );
    lab.bash(&steps).ok().prints("yes\n");
    lab.dago(&["sandbox", "exec", "nobody", "true"]).exits(125).says("there is no sandbox nobody");
}

#[test]
fn it_is_the_same_jail_as_a_single_commands() {
    let lab = Lab::new();
    let look = "id; grep -E '^(Cap|Seccomp:|NoNewPrivs|Sig(Blk|Ign))' /proc/self/status; ls / /proc/self/fd
                cat /proc/self/oom_score_adj /proc/1/oom_score_adj; tail -n +3 /proc/net/dev | cut -d: -f1; umask";
    lab.sandbox("").exec("", look).ok().prints(&lab.jail(&[], look).ok().stdout);
}
