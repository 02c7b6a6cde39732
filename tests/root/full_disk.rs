//! A host whose disk fills up.

use dago_tests::{Gate, Lab};

use crate::Machine;

#[test]
fn a_full_disk_refuses_arrivals_and_loses_nothing_that_was_accepted() {
    let (lab, gate) = (Lab::new(), Gate::new());
    lab.folder("a/spool");
    let machine = Machine::with(&lab, "mount -t tmpfs -o size=40m,mode=777 none a/spool");
    let host = machine.host("a").settings("max_agents = 1").tier(&gate.tier()).start();
    let code =
        format!("{}; seq 100000 | tee made | result; seq 20000; {}", gate.wait(), gate.wait());
    let (running, queued) = (host.submit(&code), host.submit("result had waited"));
    gate.await_callers(1);

    machine.bash("head -c 50M /dev/zero >a/spool/filler").fails();
    gate.open();
    host.feed("submit", lab.agent("late", "true")).refuses("the host's disk is full");
    assert_eq!(host.status(&running)["state"], "running");

    machine.bash("rm a/spool/filler").ok();
    let numbers = lab.bash("seq 20000; seq 100000").stdout;
    host.ssh(&format!("wait {running}")).ok().prints(&numbers);
    host.ssh(&format!("wait {queued}")).ok().prints("had waited\n");
    host.feed("run", lab.agent("late", "true")).ok();
}
