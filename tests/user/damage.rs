//! Each kind of file that a home stores, zeroed, cut short and emptied, and a journey's files deleted.

use std::fs;

use dago_tests::{Gate, Host, Lab, Run, until};

#[derive(Clone, Copy, Debug)]
enum Harm {
    Zero,
    Cut,
    Empty,
}

const HARMS: [Harm; 3] = [Harm::Zero, Harm::Cut, Harm::Empty];

impl Harm {
    /// Returns the file's path.
    fn do_to(self, lab: &Lab, file: &str) -> String {
        let bytes = fs::read(lab.path(file)).unwrap();
        assert!(!bytes.is_empty(), "{file} is empty already");
        let left = match self {
            Self::Zero => vec![0; bytes.len()],
            Self::Cut => bytes[..bytes.len() / 2].to_vec(),
            Self::Empty => Vec::new(),
        };
        fs::write(lab.path(file), left).unwrap();
        within_home(lab, &lab.at(file))
    }
}

/// What `dago doctor` finds damaged in the home `who`.
fn found_by_doctor(lab: &Lab, who: &str) -> Vec<String> {
    let all = lab.dago(&["--home", who, "doctor", "--json"]).json();
    let damaged = all["checks"].as_array().unwrap().iter().filter(|one| one["cause"] == "damaged");
    let subject = |one: &serde_json::Value| {
        assert!(one["state"] == "failed" && one["fix"].is_string(), "{one}");
        within_home(lab, one["subject"].as_str().unwrap())
    };
    sorted(damaged.map(subject).collect())
}

/// As a sender is told it.
fn within_home(lab: &Lab, path: &str) -> String {
    let in_lab = path.strip_prefix(&lab.at("")).unwrap();
    in_lab[in_lab.find('/').unwrap()..].to_owned()
}

fn sorted(mut paths: Vec<String>) -> Vec<String> {
    paths.sort();
    paths
}

/// Sends an agent for each harm to each of `files`.
fn journeys<'a>(host: &Host, files: &[&'a str], code: &str) -> Vec<(String, &'a str, Harm)> {
    let cases = files.iter().flat_map(|&file| HARMS.map(|harm| (file, harm)));
    cases.map(|(file, harm)| (host.submit(code), file, harm)).collect()
}

/// Harms the files, which the doctor must find. Returns each journey's ID and damaged path.
fn damage(lab: &Lab, journeys: Vec<(String, &str, Harm)>) -> Vec<(String, String)> {
    let harmed = journeys.into_iter().map(|(id, file, harm)| {
        let path = harm.do_to(lab, &format!("a/spool/journeys/{id}/{file}"));
        (id, path)
    });
    let harmed: Vec<_> = harmed.collect();
    let paths = harmed.iter().map(|(_, path)| path.clone()).collect();
    assert_eq!(found_by_doctor(lab, "a"), sorted(paths));
    harmed
}

fn each_fails_by_name_and_can_be_removed(lab: &Lab, host: &Host, harmed: &[(String, String)]) {
    for (id, path) in harmed {
        host.ssh(&format!("wait {id}")).refuses(&format!("{path} is damaged"));
        host.ssh(&format!("kill {id}")).ok();
        host.ssh(&format!("rm {id}")).ok();
    }
    assert_eq!(found_by_doctor(lab, "a"), [""; 0]);
}

#[test]
fn a_finished_journey_with_a_damaged_file_fails_and_harms_no_other() {
    let lab = Lab::new();
    let host = lab.host("a", "");
    let code = "echo said; result made";
    let (whole, cases) =
        (host.submit(code), journeys(&host, &["0.out.tar", "0.log", "0.json"], code));
    until("all retired", || host.spool("tickets").is_empty());
    let harmed = damage(&lab, cases);

    let ((no_archive, archive), (no_record, record)) = (&harmed[0], &harmed[6]);
    host.ssh(&format!("fetch {no_archive}")).refuses(archive).prints("");
    lab.dago(&["wait", no_archive, "--host", "a", "--out", "out"]).refuses(archive);
    host.ssh("ls").ok().says(&whole).says(record);
    host.dago(&["host", "recover"]).exits(1).says(record);
    lab.person("other", "");
    lab.client("ssh", "other").args(["a", "rm", no_record]).run().refuses("keeps no journey");

    each_fails_by_name_and_can_be_removed(&lab, &host, &harmed);
    host.ssh(&format!("wait {whole}")).ok().prints("said\nmade\n");
    assert_eq!(host.spool("journeys"), [whole]);
}

#[test]
fn an_archive_with_no_checksum_is_held_against_the_trail() {
    let lab = Lab::new();
    let host = lab.host("a", "");
    let cases = journeys(&host, &["0.out.tar"], "result made");
    until("all retired", || host.spool("tickets").is_empty());
    lab.bash("sed -i s/checksums/unknown/ a/spool/journeys/*/0.json").ok();
    host.ssh(&format!("wait {}", cases[0].0)).ok().prints("made\n");
    each_fails_by_name_and_can_be_removed(&lab, &host, &damage(&lab, cases));
}

#[test]
fn a_queued_agent_with_a_damaged_file_never_runs() {
    let (lab, gate) = (Lab::new(), Gate::new());
    let host = lab.build_host("a").settings("max_agents = 1").tier(&gate.tier()).start();
    host.submit(&gate.wait());
    let harmed = damage(&lab, journeys(&host, &["0.in.tar", "0.json"], &gate.wait()));
    let last = host.submit("echo ran");
    gate.open();
    // With nobody waiting, since that would start it too.
    until("it had its turn", || lab.path(&format!("a/spool/journeys/{last}/0.out.tar")).exists());
    host.ssh(&format!("wait {last}")).ok().prints("ran\n");
    each_fails_by_name_and_can_be_removed(&lab, &host, &harmed);
    assert_eq!(gate.heard().len(), 1);
}

#[test]
fn a_parked_agent_with_a_damaged_file_ends() {
    let lab = Lab::new();
    let (mut a, mut b) = (lab.host("a", ""), lab.build_host("b").down());
    let cases = journeys(&a, &["0.out.tar", "0.log", "0.json"], "echo said; go --wait 1h b");
    cases.iter().for_each(|(id, ..)| a.await_state(id, "parked"));
    a.crash();
    let harmed = damage(&lab, cases);
    b.start();
    a.start();
    each_fails_by_name_and_can_be_removed(&lab, &a, &harmed);
    assert_eq!([a.spool("tickets"), b.spool("journeys")].concat(), [""; 0]);
}

#[test]
fn a_journey_whose_record_is_deleted_is_named_and_goes_on_once_that_is_restored() {
    let (lab, gate) = (Lab::new(), Gate::new());
    let mut a = lab.build_host("a").settings("max_agents = 1").tier(&gate.tier()).start();
    let mut b = lab.build_host("b").down();
    let pair = |code: &str| [(); 2].map(|()| a.submit(code));
    let (ended, parked) =
        (pair("result made"), pair("[ $DAGO_HOP = 1 ] || go --wait 1h b; result made"));
    parked.iter().for_each(|id| a.await_state(id, "parked"));
    a.submit(&gate.wait());
    let queued = pair("result made");
    a.crash();
    gate.open();
    let path = |id: &str| format!("/spool/journeys/{id}/0.json");
    let all = [ended, parked, queued];
    for id in all.iter().flatten() {
        lab.bash(&format!("mv a{} {id}", path(id))).ok();
    }
    b.start();
    a.start();
    a.dago(&["host", "recover"]).exits(1).says("it is missing");
    assert_eq!(
        found_by_doctor(&lab, "a"),
        sorted(all.iter().flatten().map(|id| path(id)).collect())
    );
    for [restored, _] in &all {
        a.ssh("ls").ok().says(&path(restored));
        lab.bash(&format!("mv {restored} a{}", path(restored))).ok();
        a.ssh(&format!("wait {restored}")).ok().prints("made\n");
    }
    each_fails_by_name_and_can_be_removed(
        &lab,
        &a,
        &all.map(|[_, lost]| (lost.clone(), path(&lost))),
    );
}

#[test]
fn the_deleted_record_of_a_second_visit_is_not_made_up_for_by_the_first() {
    let lab = Lab::new();
    let (mut a, _b, mut c) = (lab.host("a", ""), lab.host("b", ""), lab.build_host("c").down());
    let id = a.submit(
        "case $DAGO_HOP in 0) go b;; 1) go a;; 2) go --wait 1h c;; esac; result $DAGO_HOST",
    );
    a.await_state(&id, "parked");
    a.crash();
    let path = format!("/spool/journeys/{id}/2.json");
    lab.bash(&format!("mv a{path} backup")).ok();
    c.start();
    a.start();
    a.ssh(&format!("wait {id}")).refuses(&path);
    a.dago(&["host", "recover"]).exits(1).says(&path);
    lab.bash(&format!("mv backup a{path}")).ok();
    a.ssh(&format!("wait {id}")).ok().prints("c\n");
}

#[test]
fn a_parked_agent_with_a_file_that_is_closed_to_the_account_waits_for_that_or_for_a_kill() {
    let lab = Lab::new();
    let (mut a, mut b) = (lab.host("a", ""), lab.build_host("b").down());
    let [killed, mended] = [(); 2].map(|()| a.submit("[ $DAGO_HOP = 1 ] || go --wait 1h b"));
    [&killed, &mended].into_iter().for_each(|id| a.await_state(id, "parked"));
    a.crash();
    lab.bash("chmod 0 a/spool/journeys/*/0.out.tar").ok();
    b.start();
    a.start();
    a.dago(&["doctor"]).fails().says("0.out.tar").says("chown and chmod");
    a.ssh(&format!("status {mended}")).ok().says("0.out.tar").says("chown and chmod");
    let waiting = lab.client("ssh", "sender").args(["a", "wait", &mended]).start();
    let waiting = waiting.hear("chown and chmod");
    a.ssh(&format!("kill {killed}")).ok();
    a.ssh(&format!("wait {killed}")).fails();
    a.ssh(&format!("rm {killed}")).ok();
    lab.bash("chmod 600 a/spool/journeys/*/0.out.tar").ok();
    waiting.wait().ok();
}

#[test]
fn a_worker_notices_damage_while_it_waits_and_mends_its_own_record() {
    let lab = Lab::new();
    let (a, mut b) = (lab.host("a", ""), lab.build_host("b").down());
    let [lost, mended, deleted] = [(); 3].map(|()| a.submit("[ $DAGO_HOP = 1 ] || go --wait 1h b"));
    [&lost, &mended, &deleted].into_iter().for_each(|id| a.await_state(id, "parked"));
    let path = Harm::Zero.do_to(&lab, &format!("a/spool/journeys/{lost}/0.out.tar"));
    Harm::Cut.do_to(&lab, &format!("a/spool/journeys/{mended}/0.json"));
    fs::remove_file(lab.path(&format!("a/spool/journeys/{deleted}/0.json"))).unwrap();
    a.ssh(&format!("wait {lost}")).refuses(&path);
    a.await_state(&mended, "parked");
    until("it was written anew", || {
        lab.path(&format!("a/spool/journeys/{deleted}/0.json")).exists()
    });
    b.start();
    a.ssh(&format!("wait {mended}")).ok();
}

#[test]
fn a_held_visit_with_a_damaged_file_is_not_released() {
    let lab = Lab::new();
    let host = lab.host("a", "release = 'review'");
    let cases = journeys(&host, &["0.out.tar", "0.held.log"], "echo secret; result secret");
    until("all were held", || host.spool("tickets").is_empty());
    let harmed = damage(&lab, cases);
    for (id, path) in &harmed {
        host.dago(&["review", id]).refuses(path);
    }
    each_fails_by_name_and_can_be_removed(&lab, &host, &harmed);
}

#[test]
fn a_damaged_reply_is_not_given_to_a_visit_that_runs_again() {
    let (lab, gate) = (Lab::new(), Gate::new());
    let sale = "[service.buy]\ncommand = ['/bin/echo', 'a receipt']\ntransaction = true";
    let tier = format!("{}\nservices = ['buy']", gate.tier());
    let mut host = lab.build_host("a").settings(sale).tier(&tier).start();
    let ids = HARMS.map(|_| host.submit(&format!("buy || exit 3; {}", gate.wait())));
    gate.await_callers(3);
    host.crash();
    let paths = ids.iter().zip(HARMS).map(|(id, harm)| {
        harm.do_to(&lab, &lab.bash(&format!("echo a/spool/journeys/{id}/0.replies/*")).line())
    });
    let paths: Vec<_> = paths.collect();
    assert_eq!(found_by_doctor(&lab, "a"), sorted(paths.clone()));
    host.start();
    for (id, path) in ids.iter().zip(&paths) {
        host.ssh(&format!("wait {id}")).exits(3).says(path);
    }
}

#[test]
fn mechanisms_do_not_forget_in_silence() {
    let (lab, gate) = (Lab::new(), Gate::new());
    let once = "mechanisms = ['once']\n[[mechanism]]\nname = 'once'\non = 'require'\nafter = 'query'\ndo = 'return'";
    let (a, _b) = (lab.host("a", once), lab.host("b", &gate.tier()));
    let code =
        format!("case $DAGO_HOP in 0) query; go b;; 1) {}; go a;; 2) require;; esac", gate.wait());
    let ids = HARMS.map(|_| a.submit(&code));
    gate.await_callers(3);
    until("all had left", || a.spool("tickets").is_empty());
    let harm = |(id, harm): (_, Harm)| harm.do_to(&lab, &format!("a/mechanisms/{id}"));
    let paths: Vec<_> = ids.iter().zip(HARMS).map(harm).collect();
    assert_eq!(found_by_doctor(&lab, "a"), sorted(paths.clone()));
    gate.open();
    for (id, path) in ids.iter().zip(&paths) {
        a.ssh(&format!("wait {id}")).refuses(path);
    }
}

#[test]
fn the_hosts_small_files_stop_no_journey_and_the_doctor_finds_them() {
    let lab = Lab::new();
    let host = lab.build_host("a").settings("[variable.n]\nvalue = 0\nscope = 'global'").start();
    let agent = lab.agent("agent", "echo ran");
    host.feed("run", &agent).ok();
    for harm in HARMS {
        lab.bash("rm -rf a/credits a/variables").ok();
        host.feed("submit", "not a tar").exits(125);
        host.dago(&["credits", "add", &lab.fingerprint("sender"), "5"]).ok();
        host.dago(&["var", "set", "n", "1"]).ok();
        let files = lab.bash("echo a/spool/refusals/* a/credits/* a/variables/*").line();
        let paths: Vec<_> = files.split(' ').map(|file| harm.do_to(&lab, file)).collect();
        harm.do_to(&lab, "a/spool/usage.json");
        assert_eq!(found_by_doctor(&lab, "a"), sorted(paths.clone()));
        host.feed("run", &agent).ok().prints("ran\n");
        host.ssh("ls").ok().says(&paths[0]);
        host.ssh("info").refuses("is damaged");
        until("the visit retired", || host.spool("tickets").is_empty());
    }
}

#[test]
fn a_damaged_drain_mark_still_drains() {
    let lab = Lab::new();
    let (a, b) = (lab.host("a", ""), lab.host("b", ""));
    b.dago(&["host", "drain"]).ok();
    let path = Harm::Zero.do_to(&lab, "b/spool/drain.json");
    let id = a.submit("[ $DAGO_HOP = 1 ] || go --wait 1h b");
    a.await_state(&id, "parked");
    a.ssh(&format!("status {id}")).says(&path);
    b.dago(&["host", "undrain"]).ok();
    a.ssh(&format!("wait {id}")).ok();
}

#[test]
fn an_accepted_agent_waits_until_the_hosts_key_and_id_are_restored() {
    let (lab, gate) = (Lab::new(), Gate::new());
    let mut host = lab.host("a", &gate.tier());
    host.ssh("info").ok();
    let id = host.submit(&format!("{}; result attempt $DAGO_ATTEMPT", gate.wait()));
    gate.await_callers(1);
    host.crash();
    gate.open();
    host.start();
    lab.bash("cp -r a/keys a/spool/spool.json .").ok();
    for harm in HARMS {
        let key = harm.do_to(&lab, "a/keys/host");
        host.recover();
        host.ssh(&format!("status {id}")).ok().says(&key);
        host.feed("submit", lab.agent("agent", "true")).refuses(&key);
        let [age, identity] =
            ["a/keys/host.age", "a/spool/spool.json"].map(|it| harm.do_to(&lab, it));
        host.ssh("ls").refuses(&identity);
        assert_eq!(found_by_doctor(&lab, "a"), [key, age, identity]);
        until("the worker gave up", || host.processes().is_empty());
        lab.bash("cp keys/* a/keys; cp spool.json a/spool").ok();
    }
    host.ssh(&format!("wait {id}")).ok().prints("attempt 2\n");
}

#[test]
fn a_senders_damaged_files_keep_no_result_from_it() {
    let lab = Lab::new();
    let _host = lab.host("a", "");
    lab.agent("agent", "result made");
    let send = || lab.dago(&["send", "--detach", "a", "agent"]).line();
    let (whole, ids) = (send(), HARMS.map(|_| send()));
    let key = Harm::Cut.do_to(&lab, "sender/keys/owner.age");
    for (id, harm) in ids.iter().zip(HARMS) {
        let path = harm.do_to(&lab, &format!("sender/sent/{id}.json"));
        assert_eq!(found_by_doctor(&lab, "sender"), [&*key, &*path]);
        lab.dago(&["ls"]).ok().says(&whole).says(id);
        lab.dago(&["wait", id]).refuses(&path);
        lab.dago(&["wait", id, "--host", "a"]).ok().prints("made\n").says(&key);
        lab.dago(&["rm", id]).ok();
    }
}
