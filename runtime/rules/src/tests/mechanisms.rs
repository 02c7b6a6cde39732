use anyhow::Result;
use fastrand::Rng;

use super::{parse, refused};
use crate::mechanisms::{Analysis, Event, Finding, Rules, Saved, State, Unlimited, Verdict, World};
use crate::{Config, DEFAULT_TIER};

const ORDER: (&str, &str) = ("order", "expect = 'open (read write)* close'; otherwise = 'return'");
const RESTART: &str = "on = 'read'; after = 'open read read'; do = ['invoke close', 'invoke open']";

/// A host whose default tier has `mechanisms`, each a name and lines parted by `; `, and the
/// granted commands `a` and `b`.
fn host(mechanisms: &[(&str, &str)]) -> Result<Config> {
    let names: Vec<_> = mechanisms.iter().map(|(name, _)| name).collect();
    let mut text = format!(
        "service = {{ a.command = ['/a'], b.command = ['/b'] }}
         tier.default = {{ services = ['a', 'b'], mechanisms = {names:?} }}\n"
    );
    for (name, lines) in mechanisms {
        text += &format!("[[mechanism]]\nname = '{name}'\n{}\n", lines.replace("; ", "\n"));
    }
    parse(&text)
}

fn compile(mechanisms: &[(&str, &str)]) -> Rules {
    let config = host(mechanisms).unwrap();
    config.compile(&config.tier(DEFAULT_TIER).unwrap().mechanisms).unwrap()
}

fn analyse(mechanisms: &[(&str, &str)]) -> Analysis {
    compile(mechanisms).analyse(&Unlimited)
}

#[track_caller]
fn find<'a>(list: &'a [Finding], kind: &str, event: &str) -> &'a Finding {
    let found = list.iter().find(|one| one.to_string().starts_with(kind) && one.event == event);
    found.unwrap_or_else(|| panic!("no {kind} of {event} in {list:?}"))
}

/// An agent's visit. Its variable `mode` is `open`, and the action `fail` fails.
#[derive(Default)]
struct Visit {
    now: u64,
    performed: Vec<String>,
}

impl World for Visit {
    fn now(&self) -> u64 {
        self.now
    }

    fn variable(&mut self, name: &str) -> Option<String> {
        (name == "mode").then(|| "open".to_owned())
    }

    fn perform(&mut self, _: usize, event: &Event, _: bool, _: &mut State) -> Result<()> {
        anyhow::ensure!(event.name != "fail", "it failed");
        self.performed.push(event.to_string());
        Ok(())
    }
}

impl Visit {
    /// The verdict on the last of `events`, which commas part. `+N` lets N seconds pass.
    fn play(&mut self, rules: &Rules, state: &mut State, events: &str) -> &'static str {
        let mut verdict = Verdict::Proceed;
        for text in events.split(',') {
            match text.trim().strip_prefix('+') {
                Some(seconds) => self.now += 1000 * seconds.parse::<u64>().unwrap(),
                None => verdict = rules.judge(state, &text.parse().unwrap(), self),
            }
        }
        match verdict {
            Verdict::Proceed => "continue",
            Verdict::Denied { .. } => "return",
            Verdict::Replaced { .. } => "dispatch",
            Verdict::Halt { .. } => "halt",
            Verdict::Loop { .. } => "loop",
            Verdict::Failed { .. } => "failed",
        }
    }
}

/// The last verdict, and all that was invoked.
fn play(mechanisms: &[(&str, &str)], events: &str) -> (&'static str, String) {
    let (rules, mut visit) = (compile(mechanisms), Visit::default());
    (visit.play(&rules, &mut State::new(&rules), events), visit.performed.join(", "))
}

#[test]
fn each_action_gives_its_verdict() {
    for (actions, verdict, performed) in [
        ("'continue'", "continue", ""),
        ("'return'", "return", ""),
        ("['invoke b 2', 'halt']", "halt", "b 2"),
        ("'dispatch b'", "dispatch", "b 1"),
        ("'dispatch b 2'", "dispatch", "b 2"),
        ("['invoke fail', 'invoke b']", "failed", ""),
        ("'invoke a'", "loop", ""),
    ] {
        let played = play(&[("m", &format!("on = 'a'; do = {actions}"))], "a 1");
        assert_eq!(played, (verdict, performed.to_owned()), "{actions}");
    }
}

#[test]
fn when_reads_arguments_variables_counts_and_rates() {
    // In floating point, 0.29 times 100 is just under 29.
    let [thirty, one_more] = [30, 31].map(|count| vec!["a"; count].join(","));
    for (when, passes, fires) in [
        ("arg1 > 5 and arg2 ~ \"x*\"", "a 6 y", "a 6 xy"),
        ("arg1 > 5", "a 5", "a many"),
        ("not (mode != \"open\" or argc > 0)", "a 1", "a"),
        ("count(a) >= 2", "a, a", "a, +3600, a, a"),
        ("rate(a) >= 2", "a, +2, a, a", "a, a, a"),
        ("rate(a, 100s) > 0.29", &thirty, &one_more),
        ("distinct(a) >= 2", "a 1, a 1, a 2", "a 1, a 2, a 3"),
    ] {
        let lines = format!("on = 'a'; when = '{when}'; do = 'return'");
        let verdicts = [passes, fires].map(|events| play(&[("m", &lines)], events).0);
        assert_eq!(verdicts, ["continue", "return"], "{when}");
    }
}

#[test]
fn letter_case_does_not_count_in_a_host() {
    for lines in ["on = 'go:Far.lab'", "on = 'go'; when = 'arg1 ~ \"*.Lab\"'"] {
        assert_eq!(play(&[("m", &format!("{lines}; do = 'return'"))], "go far.LAB").0, "return");
    }
}

#[test]
fn an_override_says_what_becomes_of_the_state() {
    for (fate, allowed) in [("keep", "b"), ("follow", "c"), ("reset", "a")] {
        let jump = format!("on = 'z'; do = 'invoke b'; overrides = {{ order = '{fate}' }}");
        let both = [("order", "expect = 'a b c'; otherwise = 'return'"), ("jump", &jump)];
        for next in ["a", "b", "c"] {
            let passes = play(&both, &format!("a, z, {next}")).0 == "continue";
            assert_eq!(passes, next == allowed, "{fate} {next}");
        }
    }
}

#[test]
fn saving_and_restoring_the_state_changes_no_verdict() {
    let rules = compile(&[
        ("order", "expect = '(a b)*'; otherwise = 'return'"),
        ("seal", "on = 'c'; after = 'a a | b'; until = 'd'; do = 'return'"),
        ("burst", "on = 'd'; when = 'count(d, 3s) >= 2'; do = 'return'"),
        ("sweep", "on = 'e'; when = 'distinct(e) >= 2'; until = 'b'; do = 'return'"),
    ]);
    for seed in 0..100 {
        let (mut rng, mut visit) = (Rng::with_seed(seed), Visit::default());
        let (mut steady, mut saved) = (State::new(&rules), Saved::default());
        for _ in 0..30 {
            let event =
                rng.choice(["a", "b", "c", "d", "d", "e 1", "e 2", "e 3", "+1, c"]).unwrap();
            let mut restored = State::restore(&rules, &saved).unwrap();
            let before = visit.now;
            let verdict = visit.play(&rules, &mut restored, event);
            visit.now = before;
            assert_eq!(visit.play(&rules, &mut steady, event), verdict, "seed {seed}");
            if restored.has_changed() {
                restored.save(&rules, &mut saved);
                saved = serde_json::from_value(serde_json::json!(saved)).unwrap();
            }
        }
    }
}

#[test]
fn a_state_is_not_restored_into_a_mechanism_that_has_changed() {
    let with = |after| compile(&[("m", &format!("on = 'a'; after = '{after}'; do = 'return'"))]);
    let (rules, mut saved) = (with("b"), Saved::default());
    let mut state = State::new(&rules);
    Visit::default().play(&rules, &mut state, "b");
    state.save(&rules, &mut saved);
    State::restore(&with("b"), &saved).unwrap();
    refused(State::restore(&with("c"), &saved), "has been changed");
}

#[test]
fn a_suspect_that_no_trace_reaches_is_no_error() {
    let all = analyse(&[ORDER, ("restart", &RESTART.replace("open read read", "close open"))]);
    find(&all.ruled_out, "blocked", "open");
    assert!(!all.findings.iter().any(Finding::is_error), "{all:?}");
}

#[test]
fn a_when_or_the_bound_makes_a_finding_only_possible() {
    let all = analyse(&[ORDER, ("restart", &format!("{RESTART}; when = 'cputime < 10'"))]);
    assert!(find(&all.findings, "blocked", "open").possible);

    // Twenty switches that one event resets have a million states, and `late` needs the last.
    let switch = |at| {
        (format!("s{at}"), format!("on = 'go{at}'; after = 'e{at}'; until = 'x'; do = 'return'"))
    };
    let switches: Vec<_> = (0..20).map(switch).collect();
    let mut many: Vec<_> = switches.iter().map(|(name, lines)| (&**name, &**lines)).collect();
    many.push(("late", "on = 'y'; after = 'y{30}'; do = 'invoke x'"));
    let all = analyse(&many);
    let finding = find(&all.findings, "injects", "x");
    assert!(finding.possible && finding.witness.is_none());
}

#[test]
fn composition_resolves_findings() {
    for construct in ["overrides = { order = 'reset' }", "yields_to = 'order'"] {
        let all = analyse(&[ORDER, ("restart", &format!("{RESTART}; {construct}"))]);
        find(&all.resolved, "blocked", "open");
        assert!(!all.findings.iter().any(Finding::is_error), "{all:?}");
    }
    let (stop, note) = (("stop", "on = 'a'; do = 'halt'"), "on = 'a'; do = 'invoke alert'");
    find(&analyse(&[stop, ("note", note)]).findings, "halts", "a");
    assert_eq!(play(&[stop, ("note", note)], "a").1, "");
    let ordered = [stop, ("note", &format!("{note}; before = 'stop'"))];
    assert!(analyse(&ordered).findings.is_empty());
    assert_eq!(play(&ordered, "a"), ("halt", "alert".to_owned()));
}

#[test]
fn a_rule_that_could_not_work_is_refused() {
    let load =
        |lines| host(&[("m", lines)])?.check_mechanisms("host.toml".as_ref(), dago_jail::filter_of);
    load("on = 'a'; do = 'return'").unwrap();
    for (lines, words) in [
        ("on = 'conect'; do = 'return'", "no [service.conect]"),
        ("on = 'go'; after = 'attach records'; do = 'return'", "no [service.records]"),
        ("on = 'attach:recods'; do = 'return'", "recods is no name"),
        ("on = 'connect:localhost:1'; do = 'return'", "write connect:4444"),
        ("on = 'sys:nothing'; do = 'return'", "no system call nothing"),
        ("on = 'sys:sendmsg'; do = 'return'", "can't be watched"),
        ("on = 'go:*.lab'; do = 'return'", "arg1 ~ '*.lab'"),
        ("on = 'go:near,far'; do = 'return'", "near,far is no host"),
        ("on = 'mail:example.org'; do = 'return'", "example.org is no address"),
        ("on = 'files:secret.txt'; do = 'return'", "`files` has no argument"),
        ("on = 'exit:failure'; do = 'return'", "failure is no exit status"),
        ("on = 'a'; do = 'invoke go'", "only granted commands"),
        ("on = 'a'; do = ['return', 'invoke b']", "only `invoke` can be followed"),
        ("on = 'a'; when = 'cpu < 1'; do = 'return'", "reads cpu"),
        ("on = 'a'; when = 'count(a, 1s) > 5000'; do = 'return'", "1000 events at most"),
        ("on = 'a'; when = 'memory < 64M'; do = 'return'", "a size as 64MiB"),
        ("on = 'a'; after = 'b:x.* c'; do = 'return'", "put a space before the ."),
        ("on = 'a'; do = 'invoke b'; overrides = ['m']", "overrides = { NAME = "),
        ("expect = 'a b'; after = 'c'; otherwise = 'return'", "`after` goes with `on`"),
        ("on = 'a'; after = 'a) (b'; do = 'return'", "check its brackets"),
        ("expect = '(a | b)* a .{20}'; otherwise = 'return'", "over 1000 states"),
        ("on = 'a'; do = 'return'; before = 'm'", "runs in a circle"),
    ] {
        refused(load(lines), words);
    }
}
