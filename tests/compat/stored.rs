//! Homes that the last release wrote, under today's programs.

use dago_tests::{Gate, Host, Lab, Run, until};
use serde_json::{Value, json};

use crate::probe::{Probe, SERVICES};
use crate::{New, Old, Programs, assert_keeps, trust, upgrade};

/// Has the old `dago` sign a shell agent and send it to `a`. Returns its ID.
#[track_caller]
fn send(lab: &Lab, code: &str) -> String {
    lab.write("agent.sh", code);
    Old.dago(lab, &["send", "--detach", "a", "agent.sh"]).line()
}

#[test]
fn a_finished_journey_is_found_by_the_senders_notes_and_opens_whole() {
    let lab = Lab::new();
    let [mut a, mut b] = ["a", "b"].map(|name| Old.host(&lab, name, "", ""));
    trust(&lab, &[&a, &b]);
    let id = send(
        &lab,
        "echo at $DAGO_HOST; result $DAGO_HOST; [ $DAGO_HOP = 1 ] || { result --seal hush; go b; }
         echo made >file; echo oops >&2; exit 3",
    );
    Old.dago(&lab, &["wait", &id]).exits(3);
    a.feed("submit", "no archive").fails();
    let (start, archive) = (&id[..8], Old.dago(&lab, &["fetch", &id]).ok().bytes);
    let questions = [&["status", start][..], &["trail", start], &["verify", start], &["ls"]];
    let ask = |programs: Programs| {
        json!(questions.map(|words| programs.dago(&lab, &[words, &["--json"]].concat()).json()))
    };
    let (answers, listing) = (ask(Old), a.ssh("ls --json").json());
    assert_eq!(listing.as_array().unwrap().len(), 2, "the journey and the refusal: {listing}");

    [&mut a, &mut b].into_iter().for_each(upgrade);
    assert_keeps(&answers, &ask(New), "the answers");
    assert_keeps(&listing, &a.ssh("ls --json").json(), "the listing");
    let ran = lab.dago(&["wait", start, "--out", "out"]).exits(3).says("oops");
    ran.prints("a | at a\nb | at b\na\nhush\nb\n");
    assert_eq!(lab.read("out/file"), "made\n");
    let read = |tar: Vec<u8>| {
        ["-tv", "-xO"]
            .map(|how| lab.command("tar").args(["--full-time", how]).feed(&tar).ok().stdout)
    };
    assert_eq!(read(lab.dago(&["fetch", start]).ok().bytes), read(archive));
    lab.dago(&["verify", start]).ok();
    lab.dago(&["rm", start]).ok();
    assert_eq!([a.spool("journeys"), b.spool("journeys")].concat(), [""; 0]);
}

#[test]
fn a_visit_that_was_cut_short_runs_again_and_the_queue_follows_with_every_request() {
    let (lab, gate) = (Lab::new(), Gate::new());
    let probe = Probe::new(&lab);
    let (settings, tier) = (format!("max_agents = 1\n{SERVICES}"), probe.tier(&[&gate.port()]));
    let mut host = Old.host(&lab, "a", &settings, &tier);
    probe.equip(&host);
    trust(&lab, &[&host]);
    let running = send(&lab, &format!("{}; result attempt $DAGO_ATTEMPT", gate.wait()));
    gate.await_callers(1);
    let queued = probe.send(Old, "a");

    upgrade(&mut host);
    gate.await_callers(2);
    assert!(queued.iter().all(|id| host.status(id)["state"] == "queued"));
    assert_eq!(host.status(&queued[1])["name"], "probe");
    gate.open();
    lab.dago(&["wait", &running]).ok().prints("attempt 2\n");
    for id in queued {
        probe.check(New, &id);
        lab.dago(&["verify", &id]).ok();
    }
}

#[test]
fn a_parked_journey_goes_on_with_every_request() {
    let lab = Lab::new();
    let probe = Probe::new(&lab);
    let [mut a, mut b] = ["a", "b"].map(|name| Old.host(&lab, name, SERVICES, &probe.tier(&[])));
    [&a, &b].into_iter().for_each(|host| probe.equip(host));
    trust(&lab, &[&a, &b]);
    b.stop();
    let parked = probe.send(Old, "b");
    parked.iter().for_each(|id| a.await_state(id, "parked"));

    a.crash();
    [&mut b, &mut a].into_iter().for_each(upgrade);
    for id in parked {
        probe.check(New, &id);
        lab.dago(&["verify", &id]).ok();
    }
}

/// Passes frames on, up to the one that commits a hop.
const LOSE_THE_COMMIT: &str = r#"
import sys
read, output = sys.stdin.buffer.read, sys.stdout.buffer
while head := read(5):
    body = read(int.from_bytes(head[1:], "big"))
    if head[:1] == b"m" and b'"commit"' in body:
        open(sys.argv[1], "w").close()
        read()
        break
    output.write(head + body)
    output.flush()
"#;

#[test]
fn a_departing_journey_is_handed_over_once() {
    let (lab, gate) = (Lab::new(), Gate::new());
    gate.open();
    lab.write("lose.py", LOSE_THE_COMMIT);
    let (root, old) = (lab.at(""), Old.folder());
    let lossy = format!(
        "ForceCommand python3 {root}lose.py {root}lost | {}/dago-run --home {root}b",
        old.display()
    );
    let mut a = Old.host(&lab, "a", "", &gate.tier());
    let mut b = lab.build_host("b").programs(old).tier(&gate.tier()).sshd(&lossy).start();
    trust(&lab, &[&a, &b]);
    let id = send(&lab, &format!("{}; result $DAGO_HOST; [ $DAGO_HOP = 1 ] || go b", gate.wait()));
    until("the commit was lost", || lab.path("lost").exists());
    assert_eq!(a.status(&id)["state"], "departing");

    a.crash();
    lab.write("hosts/b.sshd", lab.read("hosts/b.sshd").replace(&lossy, ""));
    [&mut b, &mut a].into_iter().for_each(upgrade);
    lab.dago(&["wait", &id]).ok().prints("a\nb\n");
    assert_eq!(gate.heard(), [format!("{id} 0"), format!("{id} 1")]);
    lab.dago(&["verify", &id]).ok();
}

#[test]
fn an_agent_that_runs_through_the_upgrade_is_left_to_its_old_worker() {
    let (lab, gate) = (Lab::new(), Gate::new());
    let mut host = Old.host(&lab, "a", "max_agents = 1", &gate.tier());
    let running = send(&lab, &format!("{}; result attempt $DAGO_ATTEMPT", gate.wait()));
    gate.await_callers(1);

    host.restart_with(New.folder());
    host.recover();
    let next = host.submit("result next");
    assert_eq!(host.status(&next)["state"], "queued");
    host.dago(&["ps"]).ok().says(&running[..6]);
    gate.open();
    lab.dago(&["wait", &running]).ok().prints("attempt 1\n");
    host.ssh(&format!("wait {next}")).ok().prints("next\n");
}

#[test]
fn a_held_journey_is_reviewed_and_released() {
    let lab = Lab::new();
    let mut host = Old.host(&lab, "a", "", "release = 'review'");
    let id = send(&lab, "echo 12 >count; echo ada >names; echo counted; exit 5");
    host.await_state(&id, "held");

    upgrade(&mut host);
    assert_eq!(host.status(&id)["state"], "held");
    host.dago(&["review", &id]).ok().says("names").says("| counted");
    host.dago(&["release", &id, "count", "--output", "--status"]).ok();
    lab.dago(&["wait", &id, "--quiet", "--out", "out"]).exits(5).prints("counted\n");
    lab.bash("grep -r --exclude agent.code . out").prints("out/count:12\n");
}

#[test]
fn mail_that_was_due_is_sent() {
    let lab = Lab::new();
    let sendmail = |script: &str| {
        lab.write("sendmail", format!("#!/bin/sh\ncd {}; {script}", lab.at("")));
        lab.bash("chmod +x sendmail").ok();
    };
    sendmail("touch tried; exit 75");
    let settings = format!("sendmail = '{}'", lab.at("sendmail"));
    let mut host = Old.host(&lab, "a", &settings, "mail = ['*@example.org']");
    send(&lab, "result pasta; mail_result ada@example.org");
    until("sendmail failed", || lab.path("tried").exists());

    host.crash();
    sendmail("{ echo \"$@\"; cat; } >part; mv part mail");
    upgrade(&mut host);
    until("the mail came", || lab.path("mail").exists());
    lab.bash("cat mail").says("-- ada@example.org\n").says("pasta");
}

#[test]
fn variables_credits_the_audit_log_and_a_drain_stay() {
    let lab = Lab::new();
    let settings = "variable.board.access = 'writable'
                    service.sell = { command = ['/bin/echo', 'sold'], cost = 4 }";
    let mut host = Old.host(&lab, "a", settings, "services = ['sell']");
    host.dago(&["credits", "add", "sender/key.pub", "10"]).ok();
    let id = send(&lab, "var set board 'é, and\nmore'; sell; : </dev/tcp/host/9; true");
    Old.dago(&lab, &["wait", &id]).ok();
    until("the visit retired", || host.spool("tickets").is_empty());
    host.dago(&["host", "drain", "--reason", "an upgrade"]).ok();
    let books = |host: &Host| {
        let lines = host.dago(&["log", &id, "--json"]).ok().stdout;
        let log: Vec<Value> = lines.lines().map(|line| line.parse().unwrap()).collect();
        let [usage, credits, variables] = [&["usage"][..], &["credits", "list"], &["var", "list"]]
            .map(|words| host.dago(&[words, &["--json"]].concat()).json());
        json!({"log": log, "usage": usage, "credits": credits, "variables": variables})
    };
    let before = books(&host);

    upgrade(&mut host);
    assert_keeps(&before, &books(&host), "the books");
    lab.agent("again", "var get board; var get credits; sell; var get credits");
    lab.dago(&["send", "a", "again"]).refuses("an upgrade");
    host.dago(&["host", "undrain"]).ok();
    lab.dago(&["send", "--quiet", "a", "again"]).ok().prints("é, and\nmore\n6\nsold\n2\n");
    assert_eq!(host.dago(&["usage", "--period", "all", "--json"]).json()[0]["visits"], 2);
    for event in ["arrival", "start", "request", "denial", "end"] {
        host.dago(&["log", &id, "--event", event]).ok().says(event);
    }
}

#[test]
fn mechanisms_remember_what_a_journey_did() {
    let (lab, gate) = (Lab::new(), Gate::new());
    lab.write("records/all", "");
    let tier = format!(
        "{}\nattach.records = '{}:/records'\nservices = ['ask']\nmechanisms = ['sealed', 'thrice']
         [[mechanism]]\nname = 'sealed'\non = 'go'\nafter = 'attach:records'\ndo = 'return'
         [[mechanism]]\nname = 'thrice'\non = 'ask'\nwhen = 'count(ask, 1h) >= 3'\ndo = 'return'",
        gate.tier(),
        lab.at("records")
    );
    let mut host = Old.host(&lab, "a", "service.ask.command = ['/bin/echo', 'yes']", &tier);
    let first = format!("attach records; ask; ask; {}", gate.wait());
    let second = "ask | result; ask | result; [ $DAGO_HOP = 1 ] || go a || result stayed";
    let id =
        send(&lab, &format!("if [ $DAGO_ATTEMPT$DAGO_HOP = 10 ]; then {first}; else {second}; fi"));
    gate.await_callers(1);

    upgrade(&mut host);
    lab.dago(&["wait", &id]).ok().says("thrice").says("sealed").says("\nyes\nstayed\n");
}

#[test]
fn every_key_of_host_toml_means_what_it_did() {
    let lab = Lab::new();
    let probe = Probe::new(&lab);
    let mut host = Old.host(&lab, "a", "", "");
    probe.equip(&host);
    lab.write("records/all", "");
    let (sender, authority) = (lab.person("sender", "tier = 'gold'"), lab.identity("authority"));
    lab.person("thief", "");
    let settings = format!(
        "owner = 'ops@example.org'\ngreet = 'ciao'\nmax_agents = 7\nsendmail = '/bin/true'
         require_signature = true\nrevoked = ['{thief}']\nallow_interference = true
         audit.max_size = '2MiB'\naudit.keep = 3\n{SERVICES}
         [service.sell]\ncommand = ['/bin/true']\ntime = '5s'\nmax_output = '1KiB'\nstdin = true
         cost = 2\ntransaction = true
         [variable.level]\nscope = 'local'\naccess = 'read-only'\nvalue = 4\ntiers = ['gold']
         [spool]\nmax_queue = 11\nmax_queue_per_sender = 5\nmax_size = '1GiB'
         max_size_per_sender = '300MiB'\nretention = '2d'\nmax_attempts = 4\nmax_wait = '3h'
         {sender}peer = true\ntrusted = false
         [authority.staff]\nkey = '{authority}'\nprincipals = ['staff']\ntier = 'gold'\npeer = true
         [[mechanism]]\nname = 'order'\nexpect = 'asked other*'\notherwise = 'halt'\nuntil = 'query'
         before = ['quiet']\noverrides = {{ quiet = 'keep' }}
         [[mechanism]]\nname = 'quiet'\non = ['other']\nafter = 'asked'\nwhen = 'level > 3'
         do = ['invoke alert', 'return']\nyields_to = ['order']
         [tier.gold]\n{tier}\nattach.records = '{records}:/records'\nrelease = 'review'
         mechanisms = ['order', 'quiet', 'halt-on-port-sweep']",
        thief = lab.fingerprint("thief"),
        authority = authority.trim(),
        tier = probe.tier(&[]),
        records = lab.at("records"),
    );
    host.configure(&settings, "");
    let (mut info, images) =
        (host.ssh("info --json").json(), host.dago(&["image", "list", "--json"]).json());
    info.as_object_mut().unwrap().remove("version");
    // The release listed these, though it refused both under review.
    info["tier"].as_object_mut().unwrap().retain(|key, _| key != "go" && key != "mail");

    upgrade(&mut host);
    assert_keeps(&info, &host.ssh("info --json").json(), "info");
    assert_eq!([&info["tier"]["memory"], &info["spool"]["max_wait"]], ["200MiB", "3h"]);
    assert_keeps(&images, &host.dago(&["image", "list", "--json"]).json(), "the images");
    lab.client("ssh", "thief").args(["a", "ls"]).run().refuses("revoked");
}

#[test]
fn a_signed_archive_runs_and_one_that_was_spent_stays_so() {
    let lab = Lab::new();
    let mut host = Old.host(&lab, "a", "require_signature = true", "");
    trust(&lab, &[&host]);
    lab.agent("agent", "result $word; result --seal hush");
    for file in ["fresh.tar", "spent.tar"] {
        Old.dago(&lab, &["pack", "agent", "--sign", "--set", "word=open", "-o", file]).ok();
    }
    Old.dago(&lab, &["send", "a", "spent.tar", "--rm"]).ok();

    upgrade(&mut host);
    lab.dago(&["send", "a", "spent.tar"]).refuses("has been here already");
    lab.dago(&["inspect", "fresh.tar"]).ok().says(&lab.fingerprint("sender"));
    let id = lab.dago(&["send", "--detach", "a", "fresh.tar"]).line();
    lab.dago(&["wait", &id]).ok().prints("open\nhush\n");
    lab.dago(&["verify", &id]).ok();
}

#[test]
fn an_image_of_the_release_can_be_written_over_exported_and_outlived_by_a_snapshot() {
    let lab = Lab::new();
    let make = "mkdir -p root/bin; cp /bin/busybox root/bin; ln -s busybox root/bin/sh; echo old >root/file
                chmod 600 root/file; tar -C root --owner=0 -cf old.tar .";
    lab.bash(make).ok();
    Old.dago(&lab, &["image", "import", "old.tar"]).ok();
    let w = lab.sandbox("--image old --root");
    w.command("").args(["sh", "-c", "echo new >>/file"]).run().ok();
    lab.dago(&["sandbox", "snapshot", &w.name, "new"]).ok();
    w.remove().ok();
    lab.bash("dago image export old layout && dago image prune && dago-run --image old -- sh -c :")
        .ok();
    lab.bash("dago image rm old && dago-run --image new -- sh -c 'busybox cat /file'")
        .ok()
        .prints("old\nnew\n");
}
