//! What a baseline lets change, and what a host and an owner find in a trail that was tampered with.

use std::collections::BTreeMap;
use std::fs::File;
use std::time::Duration;

use anyhow::Result;
use dago_archive::{Entry, Writer};
use dago_common::disk::in_memory;
use dago_common::units::{Size, Time};
use fastrand::Rng;
use serde_json::json;
use ssh_key::PrivateKey;
use ssh_key::private::Ed25519Keypair;

use crate::inventory::{Baseline, Inventory};
use crate::signed::{Signed, Signer};
use crate::trail::Extent;
use crate::verdict::{KnownHosts, Verdict, judge};
use crate::{Envelope, Report, TrailEntry};

const HOSTS: [&str; 4] = ["a", "b", "c", "d"];

fn key(name: &str) -> PrivateKey {
    Ed25519Keypair::from_seed(&[name.as_bytes()[0]; 32]).into()
}

#[track_caller]
fn refused<T>(outcome: Result<T>, words: &str) {
    let Err(error) = outcome else { panic!("it was not refused with {words:?}") };
    assert!(format!("{error:#}").contains(words), "{words:?} is not in: {error:#}");
}

/// An agent's files, by path.
#[derive(Clone)]
struct Files(BTreeMap<String, String>);

impl Files {
    fn new() -> Self {
        let files = Self(BTreeMap::new()).with("agent.code", "go b").with("helper.js", "");
        files.with("agent.data", "visits=0\nname=ada").with("notes/first", "")
    }

    fn with(mut self, path: &str, text: &str) -> Self {
        self.0.insert(path.into(), text.into());
        self
    }

    fn archive(&self) -> File {
        let archive = in_memory().unwrap();
        let mut writer = Writer::new(&archive, Size::ANY).unwrap();
        for (path, text) in &self.0 {
            writer.add(&Entry::file(path, text.len() as u64), text.as_bytes()).unwrap();
        }
        writer.finish().unwrap();
        archive
    }

    fn inventory(&self) -> Inventory {
        Inventory::of(&self.archive()).unwrap()
    }
}

fn baseline(state: &[&str]) -> Baseline {
    let state: Vec<_> = state.iter().map(ToString::to_string).collect();
    Baseline::new(&Files::new().archive(), &state).unwrap()
}

#[test]
fn before_the_first_visit_not_even_the_state_may_differ() {
    let check = |files: Files| baseline(&["notes"]).check_start(&files.inventory());
    check(Files::new()).unwrap();
    for path in ["agent.data", "notes/first", "extra"] {
        refused(check(Files::new().with(path, "a=1")), &format!("{path} is not as it was signed"));
    }
}

#[test]
fn later_only_what_is_marked_as_state_may_change_and_no_pattern_frees_the_code() {
    for (state, path, may) in [
        (&[][..], "agent.data", true),
        (&[], "notes/first", false),
        (&["./notes/"], "notes/first", true),
        (&["note"], "notes/first", false),
        (&["*"], "helper.js", true),
        (&["*", "agent.code"], "agent.code", false),
        (&["*", "agent.toml"], "agent.toml", false),
    ] {
        let (changed, mut removed) = (Files::new().with(path, "a=1"), Files::new());
        let check = |files: Files| baseline(state).check_sent(&files.inventory()).is_ok();
        assert_eq!(check(changed), may, "{path} under {state:?}");
        assert!(removed.0.remove(path).is_none() || check(removed) == may, "{path} is gone");
    }
}

#[test]
fn a_new_file_is_refused_if_it_could_be_taken_for_code() {
    let check = |path| baseline(&[]).check_sent(&Files::new().with(path, "").inventory());
    for path in ["table.csv", "notes/second", "python.txt"] {
        check(path).unwrap();
    }
    for path in ["json.py", "agent.toml", "helper", ".profile", "a/libc.so.6", "node_modules/a"] {
        refused(check(path), &format!("{path} is not signed, and could be taken for code"));
    }
}

#[test]
fn a_variable_that_was_signed_as_a_number_stays_one() {
    let check =
        |data| baseline(&[]).check_numbers(&Files::new().with("agent.data", data).archive());
    for data in ["visits=-1.5", "visits=(1 2)", "name='x[$(id)]'"] {
        check(data).unwrap();
    }
    for data in ["visits='x[$(id)]'", "visits=(1 name)"] {
        refused(check(data), "visits was a number");
    }
}

/// An agent that Olga has signed and sent to `a`.
struct Journey {
    envelope: Envelope,
    files: Files,
}

impl Journey {
    /// It has visited that many of [`HOSTS`], and ended on the last.
    fn through(count: usize) -> Self {
        let (owner, mut header) = (key("olga"), json!(baseline(&[])));
        let rest = json!({
            "signer": owner.key(), "nonce": "", "recipient": "", "command": [], "requests": {},
            "expires": Time(Time::now().0 + Duration::from_secs(3600)),
        });
        header.as_object_mut().unwrap().extend(rest.as_object().unwrap().clone());
        let mut envelope = Envelope::new(&owner.key().to_string(), "agent");
        envelope.adopt(Signed::new(&serde_json::from_value(header).unwrap(), &owner).unwrap());
        let mut journey = Self { envelope, files: Files::new() };
        (0..count).for_each(|hop| journey.visit(hop, |_| {}));
        journey
    }

    /// Its host does `meddle` after the agent has run, and then signs.
    fn visit(&mut self, hop: usize, meddle: impl FnOnce(&mut Self)) {
        let came_whole = self.envelope.check_archive(&self.files.archive()).unwrap_or(true);
        *self.result() += &format!("from {}\n", HOSTS[hop]);
        meddle(self);
        let now = Time::now();
        let mut entry = json!({
            "arrived": now, "started": now, "ended": now, "attempt": 1, "to": HOSTS.get(hop + 1),
            "key": key(HOSTS[hop]).key(), "came_whole": came_whole,
            "previous": self.envelope.link_before(self.envelope.trail.len()),
            "files": self.files.inventory().digest(),
            "result": Extent::of(&self.files.archive()).unwrap(), "children": [], "children_left": 0,
        });
        let report = json!(Report::refusal(None, HOSTS[hop], ""));
        entry.as_object_mut().unwrap().extend(report.as_object().unwrap().clone());
        let entry = serde_json::from_value(entry).unwrap();
        self.envelope.trail.push(Signed::new(&entry, &key(HOSTS[hop])).unwrap());
    }

    /// The whole journey, on which the host of `hop` meddles.
    fn meddled_at(hop: usize, meddle: impl FnOnce(&mut Self)) -> Self {
        let mut journey = Self::through(hop);
        journey.visit(hop, meddle);
        (hop + 1..HOSTS.len()).for_each(|hop| journey.visit(hop, |_| {}));
        journey
    }

    fn result(&mut self) -> &mut String {
        self.files.0.entry("agent.result".into()).or_default()
    }

    /// Makes the entries from `first` on a good chain again, all signed by `signer`.
    fn sign_anew(&mut self, first: usize, signer: &str) {
        for hop in first..self.envelope.trail.len() {
            let (previous, signer) = (self.envelope.link_before(hop), key(signer));
            let entry =
                TrailEntry { previous, key: signer.key(), ..(*self.envelope.trail[hop]).clone() };
            self.envelope.trail[hop] = Signed::new(&entry, &signer).unwrap();
        }
    }

    fn edit_entry(&mut self, hop: usize) {
        let [text, signature] = self.envelope.trail[hop].parts();
        let text = text.replace(r#""attempt":1"#, r#""attempt":2"#);
        self.envelope.trail[hop] = Signed::parse(text, signature.into()).unwrap();
    }

    /// What the next host checks.
    fn arrive(&self) -> Result<bool> {
        self.envelope.check_signatures()?;
        self.envelope.check_archive(&self.files.archive())
    }

    /// The owner's first finding that is not `verified`.
    fn complaint(&self) -> Option<String> {
        let known =
            HOSTS.map(|name| format!("{} {name}\n", key(name).public_key().to_openssh().unwrap()));
        let known = KnownHosts::parse(&known.concat()).unwrap();
        let findings = judge(&self.envelope, &self.files.archive(), &known, Some("a")).unwrap();
        let first = findings.into_iter().find(|one| one.verdict != Verdict::Verified)?;
        Some(format!("{:?} by {}: {}", first.verdict, first.suspect, first.why?))
    }

    #[track_caller]
    fn is_found(&self, words: &str) {
        let complaint = self.complaint().unwrap_or_default();
        assert!(complaint.starts_with(words), "{words:?} is not {complaint:?}");
    }
}

#[test]
fn an_honest_journey_passes_each_host_and_its_owner() {
    assert!((0..=HOSTS.len()).all(|count| Journey::through(count).arrive().unwrap()));
    assert_eq!(Journey::through(HOSTS.len()).complaint(), None);
}

#[test]
fn whichever_host_changes_an_earlier_result_is_named() {
    for (hop, host) in HOSTS.iter().enumerate().skip(1) {
        for instead in ["from A\n", ""] {
            let forge = |it: &mut Journey| *it.result() = it.result().replace("from a\n", instead);
            Journey::meddled_at(hop, forge)
                .is_found(&format!("Altered by {host}: earlier results"));
        }
    }
}

#[test]
fn a_changed_entry_is_found_though_the_chain_is_mended() {
    let mut journey = Journey::through(2);
    journey.edit_entry(0);
    refused(journey.arrive(), "the trail is broken");
    journey.sign_anew(1, "b");
    journey.arrive().unwrap();
    journey.is_found("Altered by a: this entry was changed after it was signed");
    journey.edit_entry(1);
    refused(journey.arrive(), "the last host's signature is bad");
}

#[test]
fn a_dropped_visit_is_found_at_any_place() {
    for hop in 1..HOSTS.len() {
        let (dropped, next) = (HOSTS[hop - 1], HOSTS[hop]);
        Journey::meddled_at(hop, |it| drop(it.envelope.trail.pop()))
            .is_found(&format!("Altered by {dropped} or {next}: the agent was sent to {dropped}"));
    }
    Journey::through(2).is_found("Altered by b: it went on to c, and the rest");
}

#[test]
fn a_whole_chain_that_is_signed_anew_is_found() {
    let mut journey = Journey::through(HOSTS.len());
    journey.sign_anew(0, "d");
    journey.is_found("Altered by a: this entry was signed by d");
    journey.sign_anew(0, "stranger");
    journey.is_found("Unverified by a: its key is not in your list");
}

#[test]
fn other_files_or_another_command_are_refused_and_found() {
    let mut journey = Journey::through(HOSTS.len());
    *journey.result() += "more";
    refused(journey.arrive(), "not those that the last host signed");
    journey.is_found("Altered by d: the files that came back");

    let mut journey =
        Journey::meddled_at(3, |it| it.files = it.files.clone().with("agent.code", ""));
    refused(journey.arrive(), "agent.code is not as it was signed");
    journey.is_found("Altered by d: by the agent or by the host");
    journey.envelope.command.push("id".into());
    refused(journey.arrive(), "not those that were signed");

    let code = |it: &mut Journey| it.files = it.files.clone().with("agent.data", "visits=x");
    refused(Journey::meddled_at(3, code).arrive(), "visits was a number");
}

#[test]
fn no_host_can_rearrange_the_entries_before_its_own_unseen() {
    for seed in 0..40 {
        let mut rng = Rng::with_seed(seed);
        let journey = Journey::meddled_at(3, |it| {
            let honest = it.envelope.trail.clone();
            while it.envelope.trail == honest {
                let count = rng.usize(..5);
                it.envelope.trail = (0..count).map(|_| honest[rng.usize(..3)].clone()).collect();
            }
        });
        journey.is_found("Altered");
    }
}

#[test]
fn the_rest_of_a_trail_joins_only_its_own_start() {
    let (whole, other) = (Journey::through(3).envelope, Journey::through(3).envelope);
    let arriving = |all: &Envelope, first: usize| {
        let mut rest = all.with_trail(all.trail[first..].to_vec());
        rest.hop = 3;
        rest
    };
    let mut own = whole.with_trail(whole.trail[..2].to_vec());
    for _ in 0..2 {
        for first in 0..=2 {
            let joined = arriving(&whole, first).continuing(first as u32, &own).unwrap();
            joined.check_signatures().unwrap();
            assert_eq!(joined.trail, whole.trail);
            let strangers = whole.with_trail(other.trail.clone());
            let is_joined = arriving(&strangers, first).continuing(first as u32, &own).is_some();
            assert!(!is_joined, "from hop {first}");
        }
        let mut anothers = arriving(&whole, 2);
        anothers.owner += "x";
        assert_eq!(anothers.continuing(2, &own), None);
        assert_eq!(arriving(&whole, 2).continuing(1, &own), None);
        own.abridge();
    }
    own.hop = 2;
    assert!(own.is_consistent());
    assert!(own.check_form().is_err(), "an abridged trail is no peer's to send");
}
