//! One hop, with messages that are late or lost, crashes on both sides, and a receiver that changes
//! its mind. `DAGO_SEED` picks other runs.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::*;

const HOP: u32 = 3;
const RETENTION: Duration = Duration::from_secs(100);
const HOSTS: [&str; 2] = ["first", "second"];

/// The sender's record.
#[derive(Debug, Clone, PartialEq)]
enum Record {
    Running,
    Parked,
    Departing { host_id: String, since: u64 },
    Moved(String),
    Kept,
    Abandoned,
}

/// What a connection waits for.
enum Stage {
    /// The receiver is yet to read the offer.
    Offered(Option<Committed>),
    /// The receiver holds a ticket, and has said "ready".
    Ready,
    /// The same, and the sender has said "commit".
    Committed,
    Over,
}

struct Connection {
    host: usize,
    stage: Stage,
    /// On its way to the sender.
    reply: Option<Result<Offered<usize>, Fault>>,
}

#[derive(Default)]
struct Receiver {
    history: History,
    runs: u32,
    refuses: bool,
    may_store: bool,
    has_forgotten: bool,
}

struct World {
    rng: Rng,
    now: u64,
    record: Record,
    is_killed: bool,
    /// The connection that the sender listens to. It has hung up on the others.
    current: Option<usize>,
    connections: Vec<Connection>,
    receivers: [Receiver; 2],
    /// The host that the name leads to.
    named: usize,
}

fn fault(kind: FaultKind) -> Result<Offered<usize>, Fault> {
    Err(Fault { kind, why: format!("{kind:?}") })
}

fn ready(link: usize, host_id: &str) -> Result<Offered<usize>, Fault> {
    Ok(Offered::Ready { link, id: "0".repeat(20).parse().unwrap(), host_id: host_id.to_owned() })
}

impl World {
    fn new(rng: Rng) -> Self {
        let (record, connections, receivers) = (Record::Running, Vec::new(), Default::default());
        Self {
            rng,
            now: 0,
            record,
            is_killed: false,
            current: None,
            connections,
            receivers,
            named: 0,
        }
    }

    fn standing(&mut self) -> Option<Standing> {
        let is_killed = self.is_killed;
        match self.record {
            Record::Running => Some(Standing::Running { may_wait: self.rng.u8(..4) > 0 }),
            Record::Parked => Some(Standing::Parked { is_killed, is_overdue: self.now > 0 }),
            Record::Departing { since, .. } => {
                let is_overdue = self.now - since > 2 * RETENTION.as_secs();
                Some(Standing::Departing { is_killed, is_overdue })
            }
            _ => None,
        }
    }

    /// The sender makes an offer, or acts on the reply if that has come.
    fn send(&mut self) {
        let Some(standing) = self.standing() else { return };
        let Some(current) = self.current else {
            let committed = match self.record.clone() {
                Record::Departing { host_id, since } => {
                    Some(Committed { host_id, seconds_ago: self.now - since })
                }
                _ => None,
            };
            self.current = Some(self.connections.len());
            let stage = Stage::Offered(committed);
            return self.connections.push(Connection { host: self.named, stage, reply: None });
        };
        let Some(heard) = self.connections[current].reply.take() else { return };
        self.current = None;
        self.record = match standing.step("there", heard) {
            Step::Depart { link, host_id } => {
                // It may crash between the record and the commit.
                (self.rng.u8(..5) > 0).then(|| self.commit(link));
                Record::Departing { host_id, since: self.now }
            }
            Step::Commit(link) => return self.commit(link),
            Step::Moved { host_id } => Record::Moved(host_id),
            Step::Wait(_) if self.record == Record::Running => Record::Parked,
            Step::Wait(_) => return,
            Step::Keep(_) | Step::Kill => Record::Kept,
            Step::Abandon(_) => Record::Abandoned,
        };
    }

    fn commit(&mut self, link: usize) {
        self.current = Some(link);
        match self.connections[link].stage {
            Stage::Ready => self.connections[link].stage = Stage::Committed,
            _ => self.cut(link),
        }
    }

    fn is_arriving(&self, host: usize) -> bool {
        let holds_ticket = |one: &Connection| matches!(one.stage, Stage::Ready | Stage::Committed);
        self.connections.iter().any(|one| one.host == host && holds_ticket(one))
    }

    /// The receiver reads what has come on a connection.
    fn receive(&mut self, link: usize) {
        let host = self.connections[link].host;
        let (own_id, is_arriving) = (HOSTS[host], self.is_arriving(host));
        let (connection, receiver) = (&mut self.connections[link], &mut self.receivers[host]);
        let earlier = receiver.history.clone().answer(HOP, own_id);
        let (settled, never) = (|it| Ok(Offered::Settled(it)), Settled::Never("no".into()));
        let mut stage = Stage::Over;
        connection.reply = Some(match &connection.stage {
            Stage::Offered(committed) => {
                match Reception::of(committed.as_ref(), earlier.clone(), own_id, RETENTION) {
                    Reception::Misdirected => fault(FaultKind::Refused),
                    Reception::Repeat(answer) => settled(answer),
                    Reception::Receive if !receiver.refuses => {
                        stage = Stage::Ready;
                        ready(link, own_id)
                    }
                    _ if committed.is_none() => fault(FaultKind::Refused),
                    _ => match Denial::of(earlier, receiver.may_store, is_arriving) {
                        Denial::Repeat(answer) => settled(answer),
                        Denial::Promise => {
                            receiver.history.promise = Some("no".into());
                            settled(never)
                        }
                        Denial::Tell => settled(never),
                        Denial::Postpone => fault(FaultKind::Closed),
                    },
                }
            }
            Stage::Committed => settled(earlier.unwrap_or_else(|| {
                (receiver.history.last_visit, receiver.runs) = (Some(HOP), receiver.runs + 1);
                Settled::Have { host_id: own_id.to_owned() }
            })),
            Stage::Ready if self.current != Some(link) => fault(FaultKind::Dropped),
            Stage::Ready | Stage::Over => return,
        });
        connection.stage = stage;
    }

    /// The receiver's process for a connection ends, and what it has said last is lost.
    fn cut(&mut self, link: usize) {
        self.connections[link].stage = Stage::Over;
        self.connections[link].reply = Some(fault(FaultKind::Dropped));
    }

    fn any_event(&mut self) {
        let (host, link) = (self.rng.usize(..2), self.rng.choice(0..self.connections.len()));
        let is_arriving = self.is_arriving(host);
        let receiver = &mut self.receivers[host];
        match (self.rng.u8(..100), link) {
            (0..25, Some(link)) => self.receive(self.current.unwrap_or(link)),
            (25..32, Some(link)) => self.receive(link),
            (32..36, Some(link)) => self.cut(link),
            // The sender crashes. What it has said may still arrive.
            (36..46, _) => self.current = None,
            (46..49, Some(link)) => self.connections[link].reply = Some(fault(FaultKind::Stalled)),
            (49..57, _) => receiver.refuses = self.rng.bool(),
            (57..61, _) => receiver.may_store = self.rng.bool(),
            // `rm`, which waits until the journey has no ticket.
            (61..65, _) if !is_arriving => receiver.history.promise = None,
            (65..68, _) => self.named = host,
            (68, _) => self.is_killed = true,
            (69, _) => {
                self.now += RETENTION.as_secs() + 1;
                (0..self.connections.len()).for_each(|link| self.cut(link));
                for receiver in &mut self.receivers {
                    receiver.has_forgotten |= receiver.history.last_visit.is_some();
                    receiver.history = History::default();
                }
            }
            _ => self.send(),
        }
    }

    /// With no more faults, and the name leading to the host that can settle it.
    fn come_to_rest(&mut self) {
        for _ in 0..8 {
            if let Record::Departing { host_id, .. } = &self.record {
                self.named = HOSTS.iter().position(|host| host == host_id).unwrap();
            }
            self.send();
            (0..self.connections.len()).for_each(|link| self.receive(link));
        }
    }
}

#[test]
fn a_hop_is_made_once_or_not_at_all_and_the_sender_knows_which() {
    let seed = std::env::var("DAGO_SEED").ok().and_then(|seed| seed.parse().ok()).unwrap_or(1);
    let (mut seeds, mut endings) = (Rng::with_seed(seed), BTreeSet::new());
    for run in 0..30_000 {
        let mut world = World::new(seeds.fork());
        (0..seeds.u32(..80)).for_each(|_| world.any_event());
        world.come_to_rest();
        let runs = world.receivers.each_ref().map(|receiver| receiver.runs);
        let has_forgotten = world.receivers.iter().any(|receiver| receiver.has_forgotten);
        let is_right = match &world.record {
            Record::Moved(host_id) => runs == HOSTS.map(|host| u32::from(host == host_id)),
            Record::Kept if !has_forgotten => runs == [0, 0],
            Record::Kept | Record::Abandoned => runs[0] + runs[1] <= 1,
            Record::Running | Record::Parked | Record::Departing { .. } => false,
        };
        assert!(is_right, "DAGO_SEED={seed}, run {run}: {:?} after runs {runs:?}", world.record);
        endings.insert(format!("{:?} {}", world.record, runs[0] + runs[1]));
    }
    assert_eq!(endings.len(), 6, "not every ending was met: {endings:?}");
}

#[test]
fn after_the_departure_record_no_refusal_but_never_gives_the_agent_back() {
    let departing = Standing::Departing { is_killed: false, is_overdue: false };
    for kind in [FaultKind::Refused, FaultKind::Unknown, FaultKind::Closed, FaultKind::Stalled] {
        assert_eq!(departing.step("b", fault(kind)), Step::Wait(format!("{kind:?}")));
    }
    let never = Offered::<usize>::Settled(Settled::Never("no".into()));
    assert_eq!(departing.step("b", Ok(never)), Step::Keep("no".into()));
}

#[test]
fn a_kill_ends_a_departure_if_the_receiver_stalls_and_waits_for_one_that_is_down() {
    let killed = Standing::Departing { is_killed: true, is_overdue: false };
    assert_eq!(killed.step("b", fault(FaultKind::Stalled)), Step::Abandon("Stalled".into()));
    assert_eq!(killed.step("b", fault(FaultKind::Closed)), Step::Wait("Closed".into()));
    assert_eq!(killed.step("b", ready(7, "id")), Step::Commit(7));
}

#[test]
fn a_parked_agent_leaves_unless_it_is_killed_and_fails_once_its_wait_is_over() {
    let parked = |is_killed, is_overdue| Standing::Parked { is_killed, is_overdue };
    let depart = Step::Depart { link: 7, host_id: "id".into() };
    assert_eq!(parked(false, true).step("b", ready(7, "id")), depart);
    assert_eq!(parked(true, false).step("b", ready(7, "id")), Step::Kill);
    let down = || fault(FaultKind::Closed);
    assert_eq!(parked(false, false).step("b", down()), Step::Wait("Closed".into()));
    let over = Step::Keep("the wait for b is over: Closed".into());
    assert_eq!(parked(false, true).step("b", down()), over);
}

#[test]
fn a_later_visit_answers_for_an_earlier_hop_and_not_for_the_next() {
    let history = History { promise: None, last_visit: Some(4) };
    assert_eq!(history.clone().answer(2, "id"), Some(Settled::Have { host_id: "id".into() }));
    assert_eq!(history.answer(6, "id"), None);
}
