//! `release = "review"`.

use dago_tests::{Host, Lab, Run};

use crate::{SECRET, configure, log, records, run};

const LEAKY: &str = "attach records; s=$(cat /records/all); echo out $s; echo err $s >&2; result $s
                     echo $s > copy; mkdir sub; echo 1 patient > sub/count; var set board $s
                     go clinic; mail_result ada@example.org; echo : > c.sh; agent_send clinic c.sh; exit 77";

fn clinic<'a>(lab: &'a Lab, release: &str) -> Host<'a> {
    let tier = format!("{}\nrelease = '{release}'\nmail = ['*']", records(lab));
    let settings = "variable.board.access = 'writable'\nsendmail = '/bin/true'";
    lab.build_host("clinic").settings(settings).tier(&tier).start()
}

fn hold(host: &Host) -> String {
    let id = host.submit(LEAKY);
    host.await_state(&id, "held");
    id
}

/// All that the sender can get to see of a journey.
fn seen(host: &Host, id: &str, verbs: &[&str]) -> String {
    let ask = |verb: &&str| {
        let ran = host.ssh(&verb.replace("ID", id));
        ran.stdout + &ran.stderr
    };
    verbs.iter().map(ask).collect::<String>() + &host.dago(&["var", "get", "board"]).stdout
}

const AFTER: [&str; 4] = ["wait ID", "fetch ID", "status ID --json", "ls --json"];

#[test]
fn with_no_review_the_sender_gets_everything() {
    let lab = Lab::new();
    let host = clinic(&lab, "immediate");
    let id = host.submit(&LEAKY.replace("go clinic; mail_result ada@example.org;", ""));
    host.ssh(&format!("wait {id}")).exits(77).says(&format!("out {SECRET}"));
    for verb in ["fetch ID", "help"] {
        assert!(seen(&host, &id, &[verb]).contains(SECRET));
    }
}

#[test]
fn the_stewards_repository_gets_no_hook_and_a_release_is_no_mirror() {
    let lab = Lab::new();
    let host = clinic(&lab, "review");
    lab.bash("git init -q looked; mkdir w; touch w/f").ok();
    let script = "mkdir -p .git/hooks; touch .git/hooks/pre-commit made; ln -s made link";
    let id = lab.dago(&["send", "-d", "clinic", "--in", "w/.", "--", "sh", "-c", script]).line();
    let waiting = lab.command("dago").args(["wait", &id, "--out", "w", "--mirror"]).start();
    host.await_state(&id, "held");
    host.dago(&["review", &id, "--out", "looked"]).ok().says("--allow-hooks").says("1 link");
    assert!(lab.path("looked/made").exists() && !lab.path("looked/.git/hooks/pre-commit").exists());

    host.dago(&["release", &id, "made"]).ok();
    waiting.wait().refuses("it has kept files back");
    lab.bash("ls -A w").prints("f\nmade\n");
}

#[test]
fn the_sender_gets_just_what_is_released() {
    let lab = Lab::new();
    let host = clinic(&lab, "review");
    let id = hold(&host);
    let waiting = lab
        .command("dago")
        .args(["wait", &id, "--host", "clinic", "--out", "out"])
        .start()
        .hear("held for review");
    let early = seen(&host, &id, &["fetch ID", "status ID --json", "ls --json", "kill ID"]);
    assert!(!early.contains(SECRET) && !early.contains("exit_status"), "{early}");
    assert_eq!(host.spool("journeys"), [id.as_str()]);

    host.dago(&["review"]).ok().says(&id).says("exit 77");
    let shown =
        host.dago(&["review", &id[..6], "--out", "looked"]).ok().says(&format!("out {SECRET}"));
    assert_eq!(
        shown.stdout.matches("nothing leaves clinic before review").count(),
        4,
        "{}",
        shown.stdout
    );
    assert_eq!(lab.read("looked/copy").trim(), SECRET);
    host.dago(&["release", &id, "absent"]).refuses("no file absent");
    host.dago(&["release", &id, "sub/"]).refuses("sub is a folder; name each file");
    host.ssh(&format!("kill {id}")).says("until the steward releases or rejects it");
    host.ssh(&format!("rm {id}")).fails().says("once the steward has released or rejected it");
    host.dago(&["release", &id, "./sub/count"]).ok();

    waiting.wait().ok().never_says(SECRET);
    assert_eq!(lab.read("out/sub/count"), "1 patient\n");
    let all = seen(&host, &id, &AFTER);
    assert!(!all.contains(SECRET) && !all.contains("\"exit_status\": 77"), "{all}");
    host.dago(&["release", &id, "copy"]).refuses("is not held");
    assert_eq!(log(&lab, "clinic", &["--event", "release"])[0]["files"][0], "sub/count");
}

#[test]
fn the_output_and_the_status_can_be_released_too() {
    let lab = Lab::new();
    let host = clinic(&lab, "review");
    let id = hold(&host);
    host.dago(&["release", &id, "agent.result", "--output", "--status"]).ok();
    host.ssh(&format!("wait {id}"))
        .exits(77)
        .prints(&format!("/records\nout {SECRET}\n{SECRET}\n"));
}

#[test]
fn what_is_released_has_nothing_that_the_steward_was_not_shown() {
    let lab = Lab::new();
    let host = clinic(&lab, "review");
    let id = host.submit(
        "mkdir d; touch -d 1999-12-31 d/{1..9}; chmod 653 d/*
         echo one; sleep 0.1; echo two >&2; sleep 0.1; echo three",
    );
    host.await_state(&id, "held");
    host.dago(&["review", &id]).says("Output\n  | one\n  | three\n\nErrors\n  | two\n");
    let files: Vec<_> = (1..=9).map(|name| format!("d/{name}")).collect();
    let names: Vec<_> = files.iter().map(String::as_str).collect();
    host.dago(&[&["release", &id, "--output"], &names[..]].concat()).ok();
    assert_eq!(log(&lab, "clinic", &["--event", "release"])[0]["files"], serde_json::json!(files));

    let ssh = "ssh -F sender/ssh_config clinic";
    let listing = lab.bash(&format!("{ssh} fetch {id} | tar -tv")).ok().says("d/9");
    listing.never_says("1999-12").never_says("rw-r-x-wx");
    let log = lab.read(&format!("clinic/spool/journeys/{id}/0.log"));
    assert!(log.contains("one\nthree\n"), "{log:?}");
}

#[test]
fn a_signed_agent_and_a_command_get_what_is_released() {
    let lab = Lab::new();
    let host = clinic(&lab, "review");
    let code = "echo 1 > count; echo 2 > other; echo 3 >> agent.result; echo 4";
    lab.write("agent.sh", code);
    for what in [&["agent.sh"][..], &["--", "sh", "-c", code]] {
        let id = lab.dago(&[&["send", "clinic", "--detach"], what].concat()).line();
        host.await_state(&id, "held");
        host.dago(&["release", &id, "count"]).ok();
        lab.dago(&["wait", &id, "--out", &id]).ok().prints("");
        lab.bash(&format!("grep -r --exclude agent.code . {id}"))
            .prints(&format!("{id}/count:1\n"));
    }
    host.dago(&["review", "abc"]).refuses("`dago review` lists");
}

#[test]
fn a_rejected_agent_gives_nothing_also_after_a_crash() {
    let lab = Lab::new();
    let mut host = clinic(&lab, "review");
    let id = hold(&host);
    host.crash();
    host.start();
    host.recover();
    host.dago(&["reject", &id, "--reason", "rows, not sums"]).ok();
    host.ssh(&format!("wait {id}")).refuses("released nothing: rows, not sums");
    assert!(!seen(&host, &id, &AFTER).contains(SECRET));
    lab.bash(&format!("grep -rl {SECRET} clinic/spool")).prints("");
}

#[test]
fn a_tier_that_could_not_keep_the_promise_is_refused() {
    let lab = Lab::new();
    configure(&lab, "", "release = 'review'\nports = ['db.lab:5432']");
    run(&lab, ":").refuses("remove the port db.lab:5432");
    configure(&lab, "", "release = 'review'");
    run(&lab, ":").refuses("a local run can't be held");
    lab.bash("sed -i 's/^b.command/b.cost = 1\\n&/' home/host.toml").ok();
    run(&lab, ":").refuses("what b charges");
}
