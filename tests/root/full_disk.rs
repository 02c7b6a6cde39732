//! A host whose disk fills up, or turns read-only.

use dago_tests::{Gate, Lab, until};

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

#[test]
fn go_wait_waits_for_room_on_the_disk_that_it_leaves() {
    let (lab, gate) = (Lab::new(), Gate::new());
    lab.folder("a/spool");
    let machine = Machine::with(&lab, "mount -t tmpfs -o size=40m,mode=777 none a/spool");
    let (a, _b) = (machine.host("a").tier(&gate.tier()).start(), lab.host("b", ""));
    let leave = |talk: &str| {
        let wait = gate.wait();
        format!(
            "[ $DAGO_HOP = 1 ] || {{ {wait}; {talk}; go b || go --wait 1h b; }}; result $DAGO_HOST"
        )
    };
    // One has no room for its archive, and the other none even for its output.
    let ids = [a.submit(&leave(":")), a.submit(&leave("seq 2000 >&2"))];
    gate.await_callers(2);
    machine.bash("head -c 50M /dev/zero >a/spool/filler").fails();
    gate.open();
    until("each had asked twice", || {
        lab.read("a/audit/audit.log").matches(r#""event":"request""#).count() >= 4
    });
    let found = a.dago(&["doctor", "--json"]).findings();
    assert_eq!(found.get("storage", "failed")["cause"], "disk_full");

    machine.bash("rm a/spool/filler").ok();
    for id in ids {
        a.ssh(&format!("wait {id}")).ok().prints("b\n");
    }
}

#[test]
fn a_read_only_disk_is_named_and_a_parked_agent_waits_for_it() {
    let lab = Lab::new();
    lab.folder("b/spool");
    let machine = Machine::with(&lab, "mount -t tmpfs -o mode=777 none b/spool");
    let (a, b) = (lab.host("a", ""), machine.host("b").start());
    let done = b.submit("result made");
    b.ssh(&format!("wait {done}")).ok();
    until("it was read-only", || machine.as_root("mount -o remount,ro b/spool").status == 0);

    assert_eq!(
        b.dago(&["doctor", "--json"]).findings().get("storage", "failed")["cause"],
        "read_only"
    );
    b.ssh(&format!("wait {done}")).ok().prints("made\n");
    let agent = lab.agent("agent", "[ $DAGO_HOP = 1 ] || go --wait 1h b");
    let [kill, rm] = ["kill", "rm"].map(|verb| b.ssh(&format!("{verb} {done}")));
    for refused in [b.feed("submit", &agent), kill, rm, b.dago(&["host", "recover"])] {
        refused.refuses("/spool/").says("mounted writable");
    }
    let id = a.feed("submit", &agent).line();
    a.await_state(&id, "parked");
    machine.as_root("mount -o remount,rw b/spool").ok();
    a.ssh(&format!("wait {id}")).ok();
}

#[test]
fn a_jail_is_ended_before_the_hosts_disk_is_full() {
    let lab = Lab::new();
    lab.folder("sender/scratch");
    let options = format!("size=400m,nr_inodes=5000,mode=700,uid={}", dago_tests::account().uid);
    let machine = Machine::with(&lab, &format!("mount -t tmpfs -o {options} none sender/scratch"));
    let run = |script: &str| machine.bash(&format!("dago-run --disk 10G -- bash -ec '{script}'"));
    let slowly = |count, work| format!("for i in $(seq {count}); do {work}; sleep 0.02; done");
    run(&slowly(20, "head -c 3M /dev/zero >$i")).ok();
    for work in ["head -c 3M /dev/zero >$i", "touch $i.{1..40}"] {
        run(&slowly(200, work))
            .exits(137)
            .says("the host's disk is nearly full")
            .never_says("No space");
    }
    machine.bash("head -c 390M /dev/zero >sender/scratch/filler").ok();
    run("true").refuses("nearly full");
}

#[test]
fn a_full_disk_in_the_middle_of_a_snapshot_leaves_no_image_and_a_sandbox_that_works() {
    let lab = Lab::new();
    lab.folder("sender/images");
    let machine = Machine::with(&lab, "mount -t tmpfs -o size=10m,mode=777 none sender/images");
    let sandbox = |words: &str| machine.bash(&format!("dago sandbox {words}"));
    sandbox("create --name w").ok();
    sandbox("exec w -- sh -c 'head -c 20M /dev/zero >big; echo kept >small'").ok();
    sandbox("snapshot w s").refuses("has no room for the snapshot");
    machine.bash("find sender/images -mindepth 1").ok().prints("sender/images/.layers\n");
    sandbox("exec w rm big").ok();
    sandbox("snapshot w s").ok();
    machine.bash("dago-run --image s -- cat small").ok().prints("kept\n");
}

#[test]
fn no_copy_of_an_image_takes_the_disks_reserve() {
    let lab = Lab::new();
    lab.folder("sender/scratch");
    let options = format!("size=20m,mode=700,uid={}", dago_tests::account().uid);
    let machine = Machine::with(&lab, &format!("mount -t tmpfs -o {options} none sender/scratch"));
    lab.bash("mkdir root; head -c 19M /dev/zero >root/f; tar -C root -cf big.tar .; dago image import big.tar").ok();
    machine.bash("dago-run --image big --root -- true").refuses("nearly full");
    machine.bash("find sender/scratch -type f").ok().prints("");
}
