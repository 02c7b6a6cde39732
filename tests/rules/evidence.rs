//! What a steward is shown, what the host keeps of it, and what a sender is told.

use dago_tests::{Host, Lab, Run};
use serde_json::json;

use crate::{SECRET, log, records};

fn clinic<'a>(lab: &'a Lab, settings: &str) -> Host<'a> {
    let host = lab.host("clinic", "");
    let sender = format!("[keys.rosa]\nkey = '{}'", lab.identity("sender").trim());
    host.configure(
        &format!("{settings}\n{sender}"),
        &format!("{}\nrelease = 'review'\ngo = []", records(lab)),
    );
    host
}

fn hold(lab: &Lab, host: &Host, code: &str) -> String {
    lab.write("study/agent.code", code);
    let id = lab.dago(&["send", "-d", "clinic", "study"]).line();
    host.await_state(&id, "held");
    id
}

#[test]
fn the_steward_reads_what_is_sealed_and_it_leaves_sealed() {
    let lab = Lab::new();
    let host = clinic(&lab, "");
    let id = hold(
        &lab,
        &host,
        "attach records >/dev/null; result open; result --seal $(cat /records/all); tee copy <agent.result",
    );
    host.dago(&["review", &id]).ok().says(&format!("  | {SECRET}")).never_says("Encrypted");
    host.dago(&["release", &id, "agent.result", "copy", "--output"]).ok();
    for verb in ["wait", "fetch"] {
        host.ssh(&format!("{verb} {id}")).says("BEGIN AGE").never_says(SECRET);
    }
    lab.dago(&["wait", "-q", &id]).says(&format!("open\n{SECRET}\n"));

    let id = hold(&lab, &host, "echo '-----BEGIN AGE ENCRYPTED FILE-----' >own");
    host.dago(&["review", &id]).says("Encrypted text that can't be shown is in: own");
}

#[test]
fn the_code_and_what_left_outlast_the_senders_rm_for_as_long_as_the_host_says() {
    let lab = Lab::new();
    let host = clinic(&lab, "");
    let id = hold(&lab, &host, "echo 41 >mean; echo unreleased >rows; echo printed # the study");
    host.dago(&["release", &id, "mean", "--output"]).ok();
    lab.dago(&["rm", &id]).ok();
    assert!(host.spool("journeys").is_empty());

    host.dago(&["evidence"]).ok().says(&id).says("rosa").says("released by dago-test");
    let shown = host.dago(&["evidence", &id[..8], "--out", "left", "--code", "came"]).ok();
    shown.says("# the study").says("  | 41\n").says("Output\n  | printed");
    lab.bash("ls left; cmp came/agent.code study/agent.code; grep -rlx unreleased clinic")
        .prints("mean\n");
    let digest = |file: &str| {
        let sum = lab.bash(&format!("sha256sum <{file} | cut -c-64; wc -c <{file}")).ok().stdout;
        let (sha256, bytes) = sum.trim().split_once('\n').unwrap();
        json!({"sha256": sha256, "bytes": bytes.parse::<u64>().unwrap()})
    };
    let (line, code) = (
        &log(&lab, "clinic", &["--event", "release"])[0],
        digest("$(ls clinic/evidence/*/code.tar)"),
    );
    assert_eq!(
        [&line["digests"][0], &line["code"], &line["steward"]],
        [&digest("left/mean"), &code, &json!("dago-test")]
    );
    assert_eq!(log(&lab, "clinic", &["--event", "evidence"])[0]["code"], code);

    lab.bash("touch -d '364 days ago' clinic/evidence/*").ok();
    host.recover();
    host.dago(&["evidence", &id]).ok();
    lab.bash("touch -d '366 days ago' clinic/evidence/*").ok();
    host.recover();
    host.dago(&["evidence", &id]).refuses("no evidence");
}

#[test]
fn a_study_in_variables_or_a_makefile_is_shown_and_kept_too() {
    let lab = Lab::new();
    let host = clinic(&lab, "");
    lab.write("p/Makefile", "all:\n\tprintf 'ward;mean\\nnorth;3,5\\n' >t.csv\n");
    lab.write("study", "true");
    for (options, shown) in [
        (
            "--env 'QUERY=select 6*7' --in p --workdir p -- make",
            &["QUERY='select 6*7'", "  | all:"][..],
        ),
        ("--set query=select-42 study", &["select-42"]),
    ] {
        let id = lab.bash(&format!("dago send -dn clinic {options}")).line();
        host.await_state(&id, "held");
        if options.contains("make") {
            host.dago(&["review", &id, "--html", "-"]).says("<td>north</td><td>3,5</td>");
        }
        let review = host.dago(&["review", &id]).ok();
        host.dago(&["release", &id, "--output"]).ok();
        lab.dago(&["rm", &id]).ok();
        for view in [review, host.dago(&["evidence", &id]).ok()] {
            shown.iter().fold(view, |view, words| view.says(words));
        }
    }
}

#[test]
fn code_that_can_not_be_kept_is_not_run() {
    let lab = Lab::new();
    let _host = clinic(&lab, "audit.evidence_max_size = '4KiB'");
    lab.write("agent", "echo ran");
    lab.dago(&["send", "clinic", "agent"]).refuses("audit.evidence_max_size");
    assert!(log(&lab, "clinic", &["--event", "start"]).is_empty());
}

#[test]
fn review_shows_the_code_the_sender_and_only_what_changed_and_the_page_keeps_text_as_text() {
    let lab = Lab::new();
    let host = clinic(&lab, "");
    lab.bash("mkdir -p study/data; cd study; touch data/{1..1100}; echo 1 >data/1; echo 'print(1)' >fit.py").ok();
    let code = r#"echo 2 >data/1; seq 30 >long; printf 'ward,"<b>n,m</b>"\nnorth,5\n' >t.csv; printf '\x89PNG' >'<i>.png'
        echo '<svg xmlns="http://www.w3.org/2000/svg"><script>alert(1)</script></svg>' >p.svg; echo '</pre><script>'"#;
    let id = hold(&lab, &host, code);
    host.dago(&["review"]).says("rosa");
    let shown = host
        .dago(&["review", &id])
        .ok()
        .says("rosa (SHA256:")
        .says("  | echo 2 >data/1")
        .says("  | print(1)");
    let shown =
        shown.says("1099 more files").says("data/1 (2B, changed)\n  | 2\n").never_says("data/2 (");
    shown.says("  | 10\n  … 60B not shown here");

    let page =
        host.dago(&["review", &id, "--html", "-"]).ok().says("<th>&lt;b&gt;n,m&lt;/b&gt;</th>");
    let page = page.says("src=\"data:image/png;base64,").says("src=\"data:image/svg+xml;base64,");
    page.never_says("<script").never_says("<svg").never_says("<i>").never_says("<b>");
}

#[test]
fn no_odd_byte_or_large_file_hides_the_code_or_the_result() {
    let lab = Lab::new();
    let host = clinic(&lab, "");
    lab.write("study/steps.txt", b"# M\xfcller\nfor n in {1..9}; do head -c 4M /dev/zero >a$n; done; printf 'rows\\u200d' >agent.result");
    let id = hold(&lab, &host, "bash steps.txt");
    host.dago(&["review", &id]).says(r"  | # M\xfcller").says(r"  | rows\u{200d}");
    host.dago(&["review", &id, "--html", "page"]).ok();
    lab.bash("stat -c %a page").prints("600\n");
}

#[test]
fn a_status_that_was_not_released_is_not_called_ok() {
    let lab = Lab::new();
    let host = clinic(&lab, "");
    lab.write("hosts.txt", "clinic");
    let sending = lab
        .command("dago")
        .args(["send", "--each", "hosts.txt", "--", "sh", "-c", "echo half; exit 9"])
        .start();
    let id = dago_tests::eventually("it was held", || {
        Some(host.dago(&["review", "--json"]).json()[0]["id"].as_str()?.to_owned())
    });
    host.dago(&["release", &id, "--output"]).ok();
    sending.wait().ok().says("clinic  status withheld").never_says("exit 9");
    lab.dago(&["ls"]).says("status withheld");
}

#[test]
fn a_sender_hears_no_path_of_the_hosts_and_both_checks_fail_a_share_that_no_jail_can_read() {
    let lab = Lab::new();
    let host = clinic(&lab, "");
    let (root, agent) = (lab.at(""), lab.agent("agent", "true"));
    lab.dago(&["info", "clinic"]).ok().says("/records");
    lab.dago(&["--home", "clinic", "host", "check"]).ok();
    for breakage in ["chmod 700 records", "rm -r records"] {
        lab.bash(breakage).ok();
        lab.dago(&["send", "-q", "clinic", "agent"])
            .refuses("can't offer one of its shares")
            .never_says(&root);
        host.feed("run", &agent).refuses("can't offer one of its shares").never_says(&root);
        host.ssh("ls").never_says(&root);
        for check in [&["host", "check"][..], &["doctor"]] {
            host.dago(check).fails().says(&lab.at("records")).never_says("o+rX");
        }
    }
    assert!(
        log(&lab, "clinic", &["--event", "refusal"])[0]["why"].as_str().unwrap().contains(&root)
    );
    lab.write("clinic/host.toml", "nonsense");
    lab.dago(&["send", "clinic", "agent"]).refuses("host.toml").never_says(&root);
}

#[test]
fn a_tier_with_review_and_go_fails_the_check_and_does_not_advertise_go() {
    let lab = Lab::new();
    let host = lab.host("clinic", "release = 'review'\ngo = ['elsewhere']");
    host.dago(&["host", "check"]).fails().says("`go` can never be used");
    lab.dago(&["info", "clinic"]).ok().says("review").never_says("elsewhere");
}

#[test]
fn attach_can_be_rehearsed_with_stand_in_data() {
    let lab = Lab::new();
    lab.write("made-up/all", "nobody\n");
    lab.write("agent", "ls /records; cat $(attach records)/all");
    lab.dago_run(&["--attach", "records=made-up:/records", "agent"]).ok().prints("nobody\n");
    lab.dago_run(&["agent"]).says("no share records");
}
