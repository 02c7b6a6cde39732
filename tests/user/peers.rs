//! Hosts that say too much, or never get to the point.

use dago_tests::{Host, Lab, until};

const PEER: &str = r#"
import json, os, sys, time
def hear():
    head = sys.stdin.buffer.read(5)
    return sys.stdin.buffer.read(int.from_bytes(head[1:], 'big')) if head else sys.exit()
def say(word, **more):
    body = json.dumps(dict(say=word, **more)).encode()
    os.write(1, b'm' + len(body).to_bytes(4, 'big') + body)
def get_ready():
    say('send')
    for file in range(2):
        while hear(): pass
    say('ready', id='0' * 20, host_id='peer')
    hear()
def beat():
    for _ in range(3000): say('beat'); time.sleep(0.05)
def trickle():
    open(sys.argv[0] + '.trickles', 'w')
    os.write(1, b'm\0\0\1\0')
    for _ in range(150): os.write(1, b' '); time.sleep(1)
request = json.loads(hear())
"#;

/// The host `b`, which reads a request and then runs `python`.
fn peer<'a>(lab: &'a Lab, python: &str) -> Host<'a> {
    let script = lab.write("peer.py", format!("{PEER}{python}"));
    lab.build_host("b").sshd(&format!("ForceCommand python3 {}", script.display())).start()
}

#[test]
fn endless_beats_hold_no_conversation_but_a_wait() {
    let lab = Lab::new();
    let (a, _b) = (lab.host("a", ""), peer(&lab, "beat()"));
    a.feed("run", lab.agent("agent", "go b")).exits(1).says("keeps putting off its answer");
    for words in [&["info", "b"][..], &["status", "abc", "--host", "b"]] {
        lab.dago(words).refuses("keeps putting off its answer");
    }
}

#[test]
fn kill_ends_a_parked_agent_whose_next_host_trickles() {
    let lab = Lab::new();
    let (a, mut b) = (lab.host("a", ""), peer(&lab, "trickle()"));
    b.stop();
    let id = a.submit("go --wait 1h b");
    a.await_state(&id, "parked");
    b.start();
    until("b trickled", || lab.path("peer.py.trickles").exists());
    a.ssh(&format!("kill {id}")).ok();
    a.ssh(&format!("wait {id}")).exits(137);
}

#[test]
fn kill_ends_a_departing_agent_whose_next_host_trickles_and_says_that_it_may_be_there() {
    let lab = Lab::new();
    let (a, _b) = (lab.host("a", ""), peer(&lab, "get_ready(); trickle()"));
    let id = a.submit("result so far; go b");
    until("b trickled", || lab.path("peer.py.trickles").exists());
    a.ssh(&format!("kill {id}")).ok();
    let ran = a.ssh(&format!("wait {id}")).exits(137).prints("so far\n");
    ran.says(&format!("`dago kill {id} --host b`"));
}

#[test]
fn only_the_end_of_a_hosts_standard_error_is_kept() {
    let lab = Lab::new();
    let flood = "for _ in range(40): sys.stderr.write('noise ' * 100_000)
sys.stderr.write('\\nthe\\ncause\\n'); sys.exit(3)";
    let (a, _b) = (lab.host("a", ""), peer(&lab, flood));
    a.feed("run", lab.agent("agent", "go b")).exits(1).says("b failed: the; cause");
    lab.dago(&["send", "b", "agent"]).refuses("b failed: the; cause");
}

#[test]
fn a_hosts_long_refusal_is_cut_before_it_is_stored() {
    let lab = Lab::new();
    let script = "say('never', why='no ' * 10**6) if request['committed'] else get_ready()";
    let (a, _b) = (lab.host("a", ""), peer(&lab, script));
    let ran = a.feed("run", lab.agent("agent", "go b")).refuses("b refused: no no");
    assert!(ran.stderr.len() < 4000);
}
