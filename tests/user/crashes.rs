//! A crash before each step that a host takes on its spool, in turn: every sync, rename and removal.

use dago_tests::{Gate, Host, Lab, Run, project, until};

/// Sends one journey to and fro, from `a` on, for each step of `victim`. Returns how many there were.
fn crash_at_each_step(victim: &str, visits: usize) -> usize {
    let route: Vec<_> = ["a", "b"].into_iter().cycle().take(visits).collect();
    let (lab, gate) = (Lab::new(), Gate::new());
    gate.open();
    lab.write("crash_at.c", include_str!("crash_at.c"));
    // Workers take no library from the environment, and the static program can't take one at all.
    std::fs::copy(project("dynamic-run"), lab.path("dago-run")).unwrap();
    lab.bash(
        r#"cc -Wall -Werror -shared -fPIC "-DCOUNTER=\"$PWD/counter\"" -o crash_at.so crash_at.c &&
           patchelf --add-needed "$PWD/crash_at.so" dago-run"#,
    )
    .ok();
    let crashing = format!("ForceCommand exec {0}dago-run --home {0}{victim}", lab.at(""));
    let hosts = ["a", "b"].map(|name| {
        lab.build_host(name)
            .tier(&gate.tier())
            .sshd(if name == victim { &crashing } else { "" })
            .start()
    });
    let onward = "[ $DAGO_HOST = a ] && to=b || to=a; go --wait 1h $to";
    let code = format!("result $DAGO_HOST; ((DAGO_HOP == {visits} - 1)) || {{ {onward}; }}");
    lab.agent("agent", &format!("{}; {code}", gate.wait()));
    let is_at_rest = |host: &Host| host.recover().is_object() && host.spool("tickets").is_empty();
    lab.dago(&["send", "a", "agent", "--rm"]).ok();

    for step in 1.. {
        lab.write("counter", vec![0; step]);
        let id = lab.dago(&["send", "--detach", "a", "agent"]).line();
        // The processes that recovery starts lack the library, so first the others have their turn.
        until("the crash came, or the journey ended", || {
            lab.read("counter").is_empty()
                || hosts.iter().all(|host| host.spool("tickets").is_empty())
        });
        let has_crashed = lab.read("counter").is_empty();
        lab.write("counter", "");
        // The other host offers again before anything has cleared up after the crash.
        let other = hosts.iter().find(|host| host.name != victim).unwrap();
        until("the other host was done", || other.spool("tickets").is_empty());
        until("both hosts came to rest", || hosts.iter().all(is_at_rest));

        lab.dago(&["wait", "-q", &id]).ok().prints(&(route.join("\n") + "\n"));
        let trail = lab.dago(&["trail", "--json", &id]).json();
        assert_eq!(trail.as_array().unwrap().len(), route.len(), "step {step}");
        // A visit may run again if it was cut short, but never once the next has begun.
        let visits: Vec<String> =
            gate.heard().into_iter().filter(|line| line.starts_with(&id)).collect();
        assert!(visits.is_sorted(), "step {step}: {visits:?}");
        for (hop, &host) in route.iter().enumerate() {
            let runs = visits.iter().filter(|line| line.ends_with(&format!(" {hop}"))).count();
            let most = if host == victim { trail[hop]["attempt"].as_u64().unwrap() } else { 1 };
            assert!((1..=most).contains(&(runs as u64)), "step {step}: {visits:?}");
        }
        lab.command("dago").args(["rm", &id]).run().ok();
        for host in &hosts {
            assert_eq!(
                [host.spool("journeys"), host.spool("incoming")].concat(),
                [""; 0],
                "step {step}"
            );
        }
        if !has_crashed {
            return step;
        }
    }
    unreachable!()
}

#[test]
fn a_host_that_takes_in_hands_over_and_takes_back_may_crash_at_any_step() {
    assert!(crash_at_each_step("a", 3) > 40);
}

#[test]
fn a_ticket_whose_record_was_never_written_does_not_hold_up_the_queue() {
    let (lab, gate) = (Lab::new(), Gate::new());
    let host = lab.build_host("a").settings("max_agents = 1").tier(&gate.tier()).start();
    host.submit(&gate.wait());
    gate.await_callers(1);
    lab.write(&format!("a/spool/tickets/1.{0}.0.{0}.0.queued", "0".repeat(20)), "");
    host.submit(&gate.wait());
    gate.open();
    gate.await_callers(2);
}
