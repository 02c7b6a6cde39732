//! `go`, between real hosts.

use dago_tests::{Gate, Lab, Run, until};

#[test]
fn a_tour_carries_its_state_and_shows_every_hosts_output() {
    let lab = Lab::new();
    let hosts = ["a", "b", "c"].map(|name| lab.host(name, ""));
    let code = "route=(b c a b); echo $DAGO_HOP $DAGO_HOST; setdata seen $seen$DAGO_HOST; echo $DAGO_ID >>ids
                [ $DAGO_HOP = 4 ] && { result $seen $(sort -u ids | wc -l); exit 3; }
                (go ${route[DAGO_HOP]}); echo go returned";
    hosts[0]
        .feed("run", lab.agent("tour", code))
        .exits(3)
        .prints("0 a\n1 b\n2 c\n3 a\n4 b\nabca 1\n");
    lab.dago(&["send", "a", "tour"]).exits(3).says("c | 2 c\n");
}

#[test]
fn a_local_run_can_go_and_its_result_comes_back() {
    let lab = Lab::new();
    let _host = lab.host("b", "");
    lab.write("sender/host.toml", "name = 'laptop'\nwaive = ['cgroup']");
    lab.agent("a", "result $DAGO_HOST; touch $DAGO_HOST; [ $DAGO_HOP = 1 ] || go b");
    lab.dago_run(&["a"]).exits(1).says("--allow-go").prints("laptop\n");
    lab.dago_run(&["a", "--allow-go", "b", "--out", "out"])
        .ok()
        .prints("laptop\nb\n")
        .reports("host", "b");
    assert!(lab.path("out/laptop").exists() && lab.path("out/b").exists());
}

#[test]
fn go_says_why_it_stays_and_the_next_one_works() {
    let lab = Lab::new();
    let a = lab.host("a", "go = ['down', 'small', 'stranger', 'b']");
    let _others = [
        lab.build_host("down").down(),
        lab.host("small", "storage = '64K'"),
        lab.host("b", ""),
        lab.host("forbidden", ""),
    ];
    let stranger = lab.host("stranger", "");
    lab.bash(&format!("sed -i '/{}]/d' known", stranger.address)).ok();
    let code = "[ $DAGO_HOP = 0 ] || { echo on $DAGO_HOST; exit; }; head -c 1M /dev/zero >load
                go forbidden || go down || go small || go stranger || go -oProxyCommand=x || go b";
    let ran = a.feed("run", lab.agent("agent", code)).ok().prints("on b\n");
    let ran = ran.says("does not allow going to forbidden").says("Connection refused");
    ran.says("storage limit of 64KiB").says("Host key verification failed").says("is not a host");
}

#[test]
fn background_work_stands_still_for_a_hop_and_goes_on_after_a_refusal() {
    let lab = Lab::new();
    let (a, _down, _b) = (lab.host("a", ""), lab.build_host("down").down(), lab.host("b", ""));
    let code = "if [ $DAGO_HOP = 0 ]; then
                  for ((i = 0; i < 10000000; i++)); do echo $i >>first; echo $i >>second; done &
                  go down; seen=$(wc -l <first); until [ $(wc -l <first) -gt $seen ]; do :; done; go b
                fi
                echo $(( ($(wc -l <first) - $(wc -l <second)) / 2 ))";
    a.feed("run", lab.agent("agent", code)).ok().prints("0\n");
}

#[test]
fn hosts_count_the_hops() {
    let lab = Lab::new();
    let (a, _b) = (lab.host("a", "max_hops = 3"), lab.host("b", "max_hops = 1"));
    let code = "echo $DAGO_HOP; [ $DAGO_HOP = 9 ] && exit; DAGO_HOP=0 go a || go b";
    a.feed("run", lab.agent("loop", code)).exits(1).prints("0\n1\n2\n3\n").says("max_hops");
    let code = "[ $DAGO_HOP = 0 ] && go a; go b";
    a.feed("run", lab.agent("far", code)).exits(1).says("this would be hop 2, and max_hops is 1");
}

#[test]
fn go_wait_parks_the_agent_without_a_jail_until_the_host_is_up() {
    let lab = Lab::new();
    let (a, mut b) =
        (lab.build_host("a").settings("max_agents = 1").start(), lab.build_host("b").down());
    let id = a.submit("result $DAGO_HOST; [ $DAGO_HOP = 1 ] || go --wait 1h b");
    a.await_state(&id, "parked");
    a.feed("run", lab.agent("other", "echo has the place")).ok();
    b.start();
    a.ssh(&format!("wait {id}")).ok().prints("a\nb\n");
}

#[test]
fn a_wait_that_runs_out_returns_the_state_and_the_cause() {
    let lab = Lab::new();
    let (a, _b) = (lab.host("a", ""), lab.build_host("b").down());
    let id = a.submit("echo said; result so far; setdata n 1; go --wait 30d b; go --wait 1s b");
    let ran = a.ssh(&format!("wait {id}")).refuses("a: the wait for b is over").says("max_wait");
    ran.prints("said\nso far\n");
    lab.write("back.tar", a.ssh(&format!("fetch {id}")).ok().bytes);
    assert_eq!(lab.dago(&["inspect", "back.tar", "--json"]).json()["data"]["n"], "1");
}

#[test]
fn go_gets_through_an_sshd_that_turns_a_crowd_away() {
    let lab = Lab::new();
    let (a, b) =
        (lab.host("a", ""), lab.build_host("b").sshd("MaxStartups 1\nLogLevel VERBOSE").start());
    let crowd = std::net::TcpStream::connect((&*b.address, 22022)).unwrap();
    let id = a.submit("[ $DAGO_HOP = 1 ] || go b; echo on $DAGO_HOST");
    until("sshd turned ssh away", || lab.read("hosts/b.log").contains("past MaxStartups"));
    drop(crowd);
    a.ssh(&format!("wait {id}")).ok().prints("on b\n");
}

#[test]
fn a_result_comes_back_along_a_chain_with_no_way_back() {
    let (lab, gate) = (Lab::new(), Gate::new());
    let only = |name: &str, caller: &str| {
        let keys = lab.write(&format!("{name}.keys"), lab.identity(caller));
        lab.build_host(name)
            .tier(&gate.tier())
            .sshd(&format!("AuthorizedKeysFile {}", keys.display()))
            .start()
    };
    let [a, _b, _c] = [only("a", "sender"), only("b", "a"), only("c", "b")];
    for (from, to) in [("b", "a"), ("c", "b"), ("c", "a"), ("sender", "c")] {
        lab.client("ssh", from).args([to, "ls"]).run().exits(255).says("Permission denied");
    }
    let id = a.submit(&format!(
        "result $DAGO_HOST; case $DAGO_HOST in a) go b;; b) go c;; esac; {}",
        gate.wait()
    ));
    gate.await_callers(1);
    assert_eq!(a.status(&id)["host"], "c");
    gate.open();
    a.ssh(&format!("wait {id}")).ok().prints("a\nb\nc\n");
}

#[test]
fn a_parked_agent_waits_while_the_next_host_has_a_typo() {
    let lab = Lab::new();
    let (a, b) = (lab.host("a", ""), lab.host("b", "memroy = '1G'"));
    let id = a.submit("[ $DAGO_HOP = 1 ] || go --wait 1h b");
    a.await_state(&id, "parked");
    b.configure("", "");
    a.ssh(&format!("wait {id}")).ok();
}
