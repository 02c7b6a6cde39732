use std::sync::{Arc, LazyLock};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use dago_agent::signed::{Signed, Signer};
use dago_agent::trail::Birth;
use dago_agent::{Certificate, Envelope, Key, Report, TrailEntry};
use dago_common::units::Time;
use fastrand::Rng;
use serde_json::{Value, json};
use ssh_key::PrivateKey;
use ssh_key::certificate::Builder;
use ssh_key::private::Ed25519Keypair;

use super::{parse, refused};
use crate::{Certificates, Config, DEFAULT_TIER, Trust};

use Who::*;

#[derive(Debug, Clone, Copy)]
enum Who {
    /// The host that decides.
    Own,
    /// She signs the agents, and has the tier `gold`.
    Ada,
    AdasLaptop,
    /// A peer whose own tier is `silver`.
    Peer,
    UntrustedPeer,
    /// Listed, and no peer.
    Bob,
    Stranger,
    Authority,
}

const EXPIRY: u64 = 1000;

impl Who {
    fn secret(self) -> &'static PrivateKey {
        static KEYS: LazyLock<[PrivateKey; 8]> = LazyLock::new(|| {
            std::array::from_fn(|at| Ed25519Keypair::from_seed(&[at as u8; 32]).into())
        });
        &KEYS[self as usize]
    }

    fn key(self) -> Key {
        self.secret().key()
    }
}

fn host(settings: &str) -> Config {
    let [ada, laptop, peer, untrusted, bob, authority] =
        [Ada, AdasLaptop, Peer, UntrustedPeer, Bob, Authority].map(Who::key);
    let text = format!(
        "{settings}
         tier = {{ gold = {{}}, silver = {{}}, staff = {{}} }}
         keys.ada = {{ key = ['{ada}', '{laptop}'], tier = 'gold' }}
         keys.peer = {{ key = '{peer}', peer = true, tier = 'silver' }}
         keys.untrusted = {{ key = '{untrusted}', peer = true, trusted = false }}
         keys.bob = {{ key = '{bob}' }}
         authority.lab = {{ key = '{authority}', principals = ['staff'], tier = 'staff' }}"
    );
    parse(&text).unwrap()
}

fn revoking(who: Who) -> Config {
    host(&format!("revoked = ['{}']", who.key()))
}

fn with_no_files(mut statement: Value) -> Value {
    (statement["files"], statement["state"], statement["numbers"]) =
        (json!({}), json!([]), json!([]));
    statement
}

/// Everyone who has had a hand in an agent of Ada's.
#[derive(Debug, Clone)]
struct Journey {
    is_signed: bool,
    first_sender: Who,
    visits: Vec<Visit>,
    sender: Who,
}

#[derive(Debug, Clone)]
struct Visit {
    host: Who,
    doubtful_sender: Option<Who>,
    /// If a child goes on from here, whether its parent ran as the signer's.
    inherits: Option<bool>,
}

impl Visit {
    fn at(host: Who) -> Self {
        Self { host, doubtful_sender: None, inherits: None }
    }

    fn entry(&self) -> Signed<TrailEntry> {
        let birth = |inherits| with_no_files(json!({"number": 0, "inherits": inherits}));
        let birth: Option<Birth> = serde_json::from_value(json!(self.inherits.map(birth))).unwrap();
        let now = Time::now();
        let mut entry = json!({
            "arrived": now, "started": now, "ended": now, "attempt": 1, "key": self.host.key(),
            "doubtful_sender": self.doubtful_sender.map(Who::key), "birth": birth,
            "previous": "", "files": "", "result": {"bytes": 0, "digest": ""},
            "came_whole": true, "children": [], "children_left": 0,
        });
        let report = json!(Report::refusal(None, &format!("{:?}", self.host), ""));
        entry.as_object_mut().unwrap().extend(report.as_object().unwrap().clone());
        Signed::new(&serde_json::from_value(entry).unwrap(), self.host.secret()).unwrap()
    }
}

impl Journey {
    fn starting(sender: Who) -> Self {
        Self { is_signed: true, first_sender: sender, visits: Vec::new(), sender }
    }

    fn handed_over(sender: Who) -> Self {
        Self { visits: vec![Visit::at(sender)], sender, ..Self::starting(Ada) }
    }

    fn in_good_hands(rng: &mut Rng) -> Self {
        let visit = |_| Visit {
            inherits: rng.bool().then_some(true),
            ..Visit::at(rng.choice([Own, Peer]).unwrap())
        };
        let visits: Vec<_> = (0..4).map(visit).collect();
        let visits = visits[rng.usize(..4)..].to_vec();
        let first_sender = rng.choice([Ada, AdasLaptop, Peer]).unwrap();
        Self { is_signed: true, first_sender, sender: visits[visits.len() - 1].host, visits }
    }

    fn envelope(&self) -> Envelope {
        let mut envelope = Envelope::new(&self.first_sender.key().to_string(), "agent");
        let header = with_no_files(json!({
            "signer": Ada.key(), "nonce": "", "expires": Time::now(), "recipient": "",
            "command": [], "requests": {},
        }));
        if self.is_signed {
            let header = serde_json::from_value(header).unwrap();
            envelope.adopt(Signed::new(&header, Ada.secret()).unwrap());
        }
        envelope.trail = self.visits.iter().map(Visit::entry).collect();
        envelope.hop = self.visits.len() as u32;
        envelope
    }

    fn trust(&self, config: &Config) -> Result<Trust> {
        config.trust(&self.envelope(), self.sender.key(), Own.key())
    }
}

#[test]
fn the_sender_picks_the_first_tier_whoever_has_signed() {
    for (sender, tier, owner) in [
        (Ada, "gold", Ada),
        (AdasLaptop, "gold", Ada),
        (Peer, "silver", Ada),
        (Bob, DEFAULT_TIER, Bob),
        (Stranger, DEFAULT_TIER, Stranger),
    ] {
        let trust = Journey::starting(sender).trust(&host("")).unwrap();
        assert_eq!((&*trust.tier, trust.owner), (tier, Some(owner.key())), "{sender:?}");
    }
}

#[test]
fn one_doubtful_hand_anywhere_costs_the_signers_rights() {
    let config = host("");
    for mut rng in (0..150).map(Rng::with_seed) {
        let mut journey = Journey::in_good_hands(&mut rng);
        let trust = journey.trust(&config).unwrap();
        assert_eq!((&*trust.tier, trust.signer), ("gold", Some(Ada.key())), "{journey:?}");

        let doubtful = rng.choice([UntrustedPeer, Bob, Stranger]).unwrap();
        let at = rng.usize(..journey.visits.len());
        match rng.u8(..6) {
            0 => journey.first_sender = doubtful,
            1 => journey.visits.insert(at, Visit::at(doubtful)),
            2 => journey.visits[at].doubtful_sender = Some(doubtful),
            3 => journey.visits[at].inherits = Some(false),
            4 => journey.sender = UntrustedPeer,
            _ => journey.is_signed = false,
        }
        let trust = journey.trust(&config).unwrap();
        let rights = (&*trust.tier, trust.signer, trust.owner);
        assert_eq!(rights, (DEFAULT_TIER, None, None), "{journey:?}");
        assert_eq!(trust.doubt.is_some(), journey.is_signed, "{journey:?}");
    }
}

#[test]
fn a_revoked_key_is_refused_in_every_role() {
    let visits = vec![Visit::at(Stranger)];
    let journey = Journey { is_signed: true, first_sender: Bob, visits, sender: Peer };
    journey.trust(&revoking(UntrustedPeer)).unwrap();
    for who in [Ada, Bob, Stranger, Peer] {
        refused(journey.trust(&revoking(who)), &format!("{} is revoked on penne", who.key()));
    }
}

#[test]
fn once_keys_are_listed_only_peers_may_hand_over() {
    for who in [Own, Peer, UntrustedPeer] {
        Journey::handed_over(who).trust(&host("")).unwrap();
    }
    for who in [Ada, Bob, Stranger] {
        refused(Journey::handed_over(who).trust(&host("")), "may not hand over agents");
        assert_eq!(Journey::handed_over(who).trust(&parse("").unwrap()).unwrap().signer, None);
    }
}

#[test]
fn a_host_that_requires_signatures_takes_a_child_only_from_good_hands() {
    let config = host("require_signature = true");
    let check = |journey: Journey| {
        config.check_signed(&journey.envelope(), &journey.trust(&config).unwrap())
    };
    let child_from = |host| {
        let visits = vec![Visit { inherits: Some(true), ..Visit::at(host) }];
        Journey { visits, ..Journey::handed_over(host) }
    };
    check(Journey::handed_over(UntrustedPeer)).unwrap();
    check(child_from(Peer)).unwrap();
    refused(check(child_from(UntrustedPeer)), "only signed agents");
    refused(check(Journey { is_signed: false, ..Journey::starting(Ada) }), "only signed agents");
}

impl Certificates for Certificate {
    fn last(&self, key: Key) -> Option<Certificate> {
        (self.key() == key).then(|| self.clone())
    }
}

fn certificate(holder: Who, issuer: Who, principal: &str) -> Certificate {
    let key = holder.secret().public_key().key_data().clone();
    let mut builder = Builder::new([0; 16], key, 0, EXPIRY).unwrap();
    builder.valid_principal(principal).unwrap();
    builder.sign(issuer.secret()).unwrap().to_string().parse().unwrap()
}

#[test]
fn a_certificate_picks_a_tier_only_by_a_known_authority_and_principal() {
    for (holder, issuer, principal, tier) in [
        (Stranger, Authority, "staff", "staff"),
        (Stranger, Authority, "guest", DEFAULT_TIER),
        (Stranger, Stranger, "staff", DEFAULT_TIER),
        (Bob, Authority, "staff", DEFAULT_TIER),
        (Ada, Authority, "staff", "gold"),
    ] {
        let mut config = host("");
        config.certificates = Some(Arc::new(certificate(holder, issuer, principal)));
        assert_eq!(config.tier_of(holder.key()), tier, "{holder:?} by {issuer:?} as {principal}");
    }
}

#[test]
fn a_certificate_is_judged_anew_at_each_request() {
    let check = |config: Config, principal, second| {
        let now = Time(UNIX_EPOCH + Duration::from_secs(second));
        config.check_login(Stranger.key(), &certificate(Stranger, Authority, principal), now)
    };
    check(host(""), "staff", EXPIRY - 1).unwrap();
    refused(check(host(""), "staff", EXPIRY), "has expired");
    refused(check(host(""), "guest", 0), "names no principal");
    refused(check(revoking(Authority), "staff", 0), "no longer trusted");
}

/// Ada's agent has been on `Stranger` and then on `Peer`, which hands it over. The host lists only
/// `Peer`. `forge` may change the entries, which have the certificates of Ada and of `Stranger`.
fn tier_by_certificates(forge: impl Fn(&mut [TrailEntry; 2]), last_signer: Who) -> String {
    let (peer, authority) = (Peer.key(), Authority.key());
    let config = parse(&format!(
        "tier.staff = {{}}
         keys.peer = {{ key = '{peer}', peer = true }}
         authority.fleet = {{ key = '{authority}', principals = ['hosts'], peer = true, trusted = true }}
         authority.people = {{ key = '{authority}', principals = ['staff'], tier = 'staff' }}"
    ));
    let entry = |host, sender, principal| TrailEntry {
        sender_certificate: Some(certificate(sender, Authority, principal)),
        ..TrailEntry::clone(&Visit::at(host).entry())
    };
    let mut entries = [entry(Stranger, Ada, "staff"), entry(Peer, Stranger, "hosts")];
    forge(&mut entries);
    let mut envelope = Journey::starting(Ada).envelope();
    let sign = |(entry, who): (_, Who)| Signed::new(entry, who.secret()).unwrap();
    (envelope.hop, envelope.trail) =
        (2, entries.iter().zip([Stranger, last_signer]).map(sign).collect());
    config.unwrap().trust(&envelope, peer, Own.key()).unwrap().tier
}

/// It names the authority, whose signature it does not have.
fn forged(holder: Who, principal: &str) -> Certificate {
    let genuine = certificate(holder, Authority, principal).to_string();
    let mut bytes = ssh_key::Certificate::from_openssh(&genuine).unwrap().to_bytes().unwrap();
    *bytes.iter_mut().nth_back(40).unwrap() ^= 1;
    ssh_key::Certificate::from_bytes(&bytes).unwrap().to_string().parse().unwrap()
}

#[test]
fn a_certificate_in_the_trail_counts_only_if_it_is_genuine_and_a_trusted_host_has_signed_for_it() {
    assert_eq!(tier_by_certificates(|_| (), Peer), "staff");
    assert_eq!(tier_by_certificates(|_| (), Stranger), DEFAULT_TIER);
    for (hop, shown) in [
        (0, None),
        (0, Some(forged(Ada, "staff"))),
        (0, Some(certificate(Bob, Authority, "staff"))),
        (0, Some(certificate(Ada, Stranger, "staff"))),
        (1, None),
        (1, Some(forged(Stranger, "hosts"))),
        (1, Some(certificate(Stranger, Authority, "staff"))),
    ] {
        let tier =
            tier_by_certificates(|entries| entries[hop].sender_certificate = shown.clone(), Peer);
        assert_eq!(tier, DEFAULT_TIER, "{hop}: {shown:?}");
    }
}

#[test]
fn an_abridged_trail_is_judged_as_the_whole_one() {
    let (peer, authority, mut rng) = (Peer.key(), Authority.key(), Rng::with_seed(19));
    let (ada, mut verdicts) = (Ada.key(), std::collections::BTreeSet::new());
    let configs = ["".into(), format!("revoked = ['{}']", Bob.key())].map(|revoked: String| {
        let text = format!(
            "{revoked}
             tier.gold = {{}}
             keys.ada = {{ key = '{ada}', tier = 'gold' }}
             keys.peer = {{ key = '{peer}', peer = true }}
             authority.fleet = {{ key = '{authority}', principals = ['hosts'], peer = true, trusted = true }}"
        );
        parse(&text).unwrap()
    });
    let shown = certificate(AdasLaptop, Authority, "hosts");
    for _ in 0..150 {
        let (mut whole, mut abridged) = (Journey::starting(Ada).envelope(), None::<Envelope>);
        for _ in 0..rng.usize(2..14) {
            let mut rarely = |one_in| rng.u8(..one_in) == 0;
            let hosts = [(14, Stranger), (20, Bob), (2, Own), (1, Peer)];
            let visit = Visit {
                host: hosts.into_iter().find(|host| rarely(host.0)).unwrap().1,
                doubtful_sender: rarely(20).then_some(AdasLaptop),
                inherits: rarely(10).then(|| !rarely(3)),
            };
            let sender_certificate = rarely(4).then(|| shown.clone());
            let entry = TrailEntry { sender_certificate, ..TrailEntry::clone(&visit.entry()) };
            let entry = Signed::new(&entry, visit.host.secret()).unwrap();
            let own = abridged.get_or_insert_with(|| whole.clone());
            for envelope in [&mut whole, own] {
                envelope.trail.push(entry.clone());
                envelope.hop += 1;
            }
            rarely(3).then(|| abridged.as_mut().map(Envelope::abridge));
        }
        let abridged = abridged.unwrap();
        assert_eq!(abridged.id(), whole.id());
        assert_eq!(abridged.entry(whole.hop - 2), whole.trail.iter().nth_back(1));
        for config in &configs {
            let judge = |envelope| format!("{:?}", config.trust(envelope, peer, Own.key()).ok());
            assert_eq!(judge(&abridged), judge(&whole));
            verdicts.insert(judge(&whole));
        }
    }
    assert!(verdicts.len() >= 6, "{verdicts:?}");
}
