use anyhow::Result;
use dago_agent::Requests;
use dago_common::grants::Profile;
use fastrand::Rng;

use super::{parse, refused};
use crate::{DEFAULT_TIER, Storage, Terms, Tier};

/// Each with a lower and a higher value.
const LIMITS: [(&str, [&str; 2]); 10] = [
    ("memory", ["'64M'", "'1G'"]),
    ("cpu", ["0.5", "2"]),
    ("cpu_time", ["'1s'", "'1h'"]),
    ("wall_time", ["'1s'", "'2h'"]),
    ("pids", ["8", "999"]),
    ("storage", ["'1M'", "'1G'"]),
    ("max_output", ["'1K'", "'1G'"]),
    ("open_files", ["64", "4096"]),
    ("max_hops", ["0", "2000"]),
    ("max_children", ["0", "99"]),
];
const GRANTS: [(&str, [&str; 3]); 5] = [
    ("ports", ["80", "443", "db.lab:80"]),
    ("services", ["a", "b", "c"]),
    ("shares", ["/srv/a", "/srv/b:/data", "/srv?"]),
    ("go", ["*", "*.lab", "db.lab:*"]),
    ("mail", ["*", "*@lab.org", "ada@*"]),
];
const CHOICES: [(&str, [&str; 2]); 3] = [
    ("keep_groups", ["false", "true"]),
    ("image", ["'one'", "'two'"]),
    ("seccomp", ["'default'", "'strict'"]),
];
const SERVICES: &str = "service.a.command = ['/a']\nservice.b.command = ['/b']\n\
                        service.c.command = ['/c']";

fn decide_for(tier: &Tier, asked: &Requests) -> Result<Terms> {
    Terms::decide(&parse(SERVICES)?, tier, asked, Storage::Spool)
}

fn decide(tier: &str, asked: &str) -> Result<Terms> {
    decide_for(&toml::from_str(tier)?, &toml::from_str(asked)?)
}

/// Lines for a tier or a request. Each key is there with that chance.
fn settings(rng: &mut Rng, chance: f64) -> String {
    let mut lines = Vec::new();
    for (key, values) in LIMITS.into_iter().chain(CHOICES) {
        lines.push(format!("{key} = {}\n", values[rng.usize(..2)]));
    }
    for (key, values) in GRANTS {
        let some: Vec<_> = values.into_iter().filter(|_| rng.bool()).collect();
        lines.push(format!("{key} = {some:?}\n"));
    }
    lines.into_iter().filter(|_| rng.f64() < chance).collect()
}

fn is_within(less: &Terms, more: &Terms) -> bool {
    let goes = |terms: &Terms, host| terms.check_go(host).is_ok();
    let mails = |terms: &Terms, to: &str| terms.check_mail(&to.parse().unwrap()).is_ok();
    let hosts = ["db.lab", "db.lab:22", "root@db.lab", "far.org"];
    let addresses = ["ada@lab.org", "bob@lab.org", "ada@far.org", "bob@far.org"];
    [
        less.memory <= more.memory && less.storage <= more.storage && less.cpu <= more.cpu,
        less.cpu_time <= more.cpu_time && less.wall_time <= more.wall_time,
        less.pids <= more.pids && less.open_files <= more.open_files,
        less.max_hops <= more.max_hops && less.max_children <= more.max_children,
        less.max_output.is_some() && less.max_output <= more.max_output,
        less.ports.iter().all(|port| more.ports.contains(port)),
        less.services.keys().all(|name| more.services.contains_key(name)),
        less.shares.iter().all(|one| more.shares.iter().any(|other| one.source == other.source)),
        hosts.iter().all(|host| !goes(less, host) || goes(more, host)),
        addresses.iter().all(|to| !mails(less, to) || mails(more, to)),
        less.image == more.image && less.tier.keep_groups == more.tier.keep_groups,
        less.seccomp == more.seccomp || less.seccomp == [Profile::Strict],
    ]
    .iter()
    .all(|holds| *holds)
}

#[test]
fn a_request_never_widens_a_tier() {
    let mut admitted = 0;
    for mut rng in (0..2000).map(Rng::with_seed) {
        let (tier, asked) = (settings(&mut rng, 0.7), settings(&mut rng, 0.2));
        if let Ok(terms) = decide(&tier, &asked) {
            assert!(is_within(&terms, &decide(&tier, "").unwrap()), "{tier}\ngave way to\n{asked}");
            admitted += 1;
        }
    }
    assert!((200..1800).contains(&admitted), "{admitted}");
}

#[test]
fn the_flags_of_a_local_run_grant_all_that_they_ask() {
    for mut rng in (0..500).map(Rng::with_seed) {
        let tier: Tier = toml::from_str(&settings(&mut rng, 0.5)).unwrap();
        let flags: Requests = toml::from_str(&settings(&mut rng, 0.5)).unwrap();
        let decided = decide_for(&tier.with(&flags), &flags);
        assert!(decided.is_ok(), "{tier:?} with {flags:?}: {decided:?}");
    }
}

#[test]
fn each_limit_may_be_lowered_and_a_higher_one_is_refused_by_name() {
    for (key, values) in LIMITS {
        let [low, high] = values.map(|value| format!("{key} = {value}"));
        let in_force = |tier, asked| decide(tier, asked).unwrap().as_tier();
        assert_eq!(in_force(&high, &low), in_force(&low, ""));
        assert_ne!(in_force(&high, &high), in_force(&low, &low));
        refused(decide(&low, &high), &format!("raise `{key}`"));
        refused(decide("", &high), &format!("asks for {key} = "));
    }
}

#[test]
fn what_is_not_granted_is_refused_with_what_would_grant_it() {
    for (asked, grant, words) in [
        ("ports = [80]", "ports = [80]", "`ports`"),
        ("services = ['a']", "services = ['a']", "`services`"),
        ("shares = ['/srv/a']", "shares = ['/srv/a']", "`shares`"),
        ("image = 'python'", "images = ['py*']", "`images`"),
        ("keep_groups = true", "keep_groups = true", "keep_groups"),
    ] {
        refused(decide("", asked), words);
        decide(grant, asked).unwrap();
    }
}

#[test]
fn a_share_is_asked_for_by_either_of_its_paths_and_never_by_a_part() {
    let shares = |asked| {
        let terms = decide("shares = ['/srv/a:/data', '/srv/b']", &format!("shares = ['{asked}']"));
        terms.map(|terms| terms.shares.iter().map(ToString::to_string).collect::<String>())
    };
    assert_eq!(shares("/data").unwrap(), "/srv/a:/data");
    assert_eq!(shares("/srv/a:/in").unwrap(), "/srv/a:/in");
    assert_eq!(shares("/etc?").unwrap(), "");
    for other in ["/srv", "/srv/a/..", "/srv/a/inner", "/etc:/data"] {
        refused(shares(other), "not granted");
    }
}

#[test]
fn a_request_adds_to_a_hosts_own_profile_and_names_no_file() {
    let own = "seccomp = '/etc/own.json'";
    let profiles = decide(own, "seccomp = 'default'").unwrap().seccomp;
    assert_eq!(profiles, [Profile::Default, Profile::File("/etc/own.json".into())]);
    refused(decide(own, own), "not for a file");
    refused(decide("seccomp = 'strict'", "seccomp = 'default'"), "strict is granted");
}

#[test]
fn the_tiers_variables_stand_over_the_agents() {
    let terms = decide("env.A = 'host'", "env = { A = 'agent', B = 2 }").unwrap();
    assert_eq!(Vec::from_iter(terms.env.0.values()), ["host", "2"]);
}

#[test]
fn nothing_leaves_a_reviewed_tier_whatever_it_grants() {
    let tier = "go = ['*']\nmail = ['*']\nrelease = 'review'";
    let (terms, ada) = (decide(tier, "").unwrap(), "ada@lab.org".parse().unwrap());
    refused(terms.check_go("db"), "before review");
    refused(terms.check_mail(&ada), "before review");
    assert!(!terms.may_leave() && !terms.may_mail() && !terms.tier.allows_mail(&ada));
    let config = parse(&format!("[tier.default]\n{tier}")).unwrap();
    let tier = config.tier(DEFAULT_TIER).unwrap();
    refused(Terms::decide(&config, tier, &Requests::default(), Storage::None), "can't be held");
}

#[test]
fn limits_that_no_jail_can_have_are_refused_just_past_their_bounds() {
    for (key, fits, fails, words) in [
        ("memory", "'4M'", "'4095K'", "the least is 4MiB"),
        ("storage", "'64K'", "'63K'", "the least is 64KiB"),
        ("pids", "1", "0", "the least is 1"),
        ("pids", "4194303", "4194304", "more than Linux has"),
        ("open_files", "16", "15", "the least is 16"),
        ("max_hops", "5000", "5001", "5000 at most"),
        ("max_children", "10000", "10001", "10000 at most"),
    ] {
        decide(&format!("{key} = {fits}"), "").unwrap();
        refused(decide(&format!("{key} = {fails}"), ""), words);
    }
}
