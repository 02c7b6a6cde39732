//! `query`, `require` and `var`.

use dago_tests::{Gate, Lab, Ran};

const VARIABLES: &str = "
[variable.xcoord]\nscope = 'local'\naccess = 'writable'\nvalue = 0
[variable.ycoord]\nscope = 'local'\naccess = 'writable'\nvalue = 0
[variable.counter]\naccess = 'writable'\nvalue = 0
[variable.motd]\nvalue = 'hello there'
[variable.token]\naccess = 'hidden'\nvalue = 'hush'
[variable.staff]\ntiers = ['gold']
[tier.gold]
";

fn run(lab: &Lab, name: &str, code: &str, options: &[&str]) -> Ran {
    let top = "name = 'penne'\nowner = 'ops@example.org'\nwaive = ['cgroup']";
    lab.write("sender/host.toml", format!("{top}{VARIABLES}"));
    lab.write(name, code);
    lab.dago_run(&[options, &[name]].concat())
}

fn tcl(lab: &Lab, code: &str, options: &[&str]) -> Ran {
    run(
        lab,
        "agent.tcl",
        &format!("package require dago; namespace import dago::*\n{code}"),
        options,
    )
}

#[test]
fn the_papers_require_gives_a_triplet_for_each_pair_that_is_not_met() {
    let lab = Lab::new();
    let example = "puts [require { {cputime 50} {bytesfree 500} {version 5.65} }]";
    tcl(&lab, example, &["--cpu-time", "20s"]).ok().prints("{cputime 50 20} {version 5.65 0.1}\n");
    let full = format!("catch {{exec head -c 2M /dev/zero >fill}}\n{example}");
    tcl(&lab, &full, &["--storage", "1M"]).ok().prints("{bytesfree 500 0} {version 5.65 0.1}\n");
    let met = "puts [require {{cputime 50} {version 0.1} {query command} {location penne} {authmethods sshsig}}]";
    tcl(&lab, met, &[]).ok().prints("true\n");
    let unknown =
        "puts [require {{buy command} {go command} {nothing 1} {token hush} {cryptmethods RC4}}]";
    let unmet = "{buy command undefined} {go command undefined} {nothing 1 undefined} {token hush undefined} {cryptmethods RC4 {age ssh}}\n";
    tcl(&lab, unknown, &[]).ok().prints(unmet);
}

#[test]
fn the_papers_query_gives_a_triad_for_each_variable_and_command() {
    let ran = tcl(&Lab::new(), "puts [query]", &["--cpu-time", "20s"])
        .ok()
        .never_says("hush")
        .never_says("staff");
    for triad in [
        "{cputime 20 LR}",
        "{xcoord 0 LW} {ycoord 0 LW}",
        "{counter 0 GW}",
        "{motd {hello there} GR}",
        "{token {} GN}",
        "{require defined GR}",
        "{owner ops@example.org GR}",
    ] {
        assert!(ran.stdout.contains(triad), "{triad} in {}", ran.stdout);
    }
    let standard = "version location cryptmethods authmethods time idnum greet credits storage memory bytesfree";
    assert!(standard.split(' ').all(|name| ran.stdout.contains(&format!("{{{name} "))));
}

#[test]
fn the_values_are_what_remains_of_the_limits() {
    let code = "import dago, time
before = dago.query()
open('file', 'wb').write(b'x' * 3_000_000); held = b'x' * 50_000_000
while time.process_time() < 2: pass
used = lambda name: int(before[name][0]) - int(dago.var.get(name))
print(2 <= used('cputime') <= 3, used('storage') // 10_000, 50 <= used('memory') // 1_000_000 < 70, abs(int(dago.var.get('time')) - time.time()) < 60)
print(bool(dago.require(memory=1)), dago.require(memory=10**12, hops=1).unmet.keys())";
    run(&Lab::new(), "agent.py", code, &[])
        .ok()
        .prints("True 300 True True\nTrue dict_keys(['memory'])\n");
}

#[test]
fn the_shell_and_perl_have_the_same_commands() {
    let lab = Lab::new();
    let shell = "require cputime 1 var command && ! require motd bye; query | grep ^motd; var set xcoord 5; var get xcoord";
    run(&lab, "agent.sh", shell, &[])
        .ok()
        .prints("motd\tbye\thello there\nmotd\thello there\tGR\n5\n");
    let perl = r#"use dago; print "@$_\n" for dago::require(hops => 5000, time => 1); print query->{motd}[0], "\n";
        print var(set => xcoord => 2, if => 1) ? "set" : "kept", var(set => xcoord => 3, if => 0), var(get => 'xcoord');"#;
    run(&lab, "agent.pl", perl, &[]).ok().prints("hops 5000 1000\nhello there\nkept13");
}

#[test]
fn only_a_writable_variable_can_be_set_and_only_a_global_one_lasts() {
    let lab = Lab::new();
    for (code, why) in [
        ("var set motd x", "not writable"),
        ("var set token x", "not writable"),
        ("var get token", "hidden"),
        ("var set cputime 9", "read-only"),
        ("var get staff", "no variable staff"),
        ("var set ../x 1", "no variable"),
        ("var set counter $(printf %070000d 1)", "64KiB at most"),
        ("var set counter 'x[$(id)]'", "only whole numbers"),
    ] {
        run(&lab, "agent.sh", code, &[]).exits(2).says(why).never_says("hush");
    }
    run(&lab, "agent.sh", "var get staff", &["--tier", "gold"]).ok();
    tcl(&lab, "var set xcoord 7; puts [var set counter 7 -if 1][var set counter 7 -if 0]", &[])
        .ok()
        .prints("01\n");
    run(&lab, "agent.sh", "var get xcoord; var get counter", &[]).ok().prints("0\n7\n");
    lab.dago(&["var", "set", "motd", "closed"]).ok();
    run(&lab, "agent.sh", "var get motd", &[]).ok().prints("closed\n");
    lab.dago(&["var", "list"]).ok().says("token    GN      hush");
}

#[test]
fn a_global_variable_outlives_a_crash_and_each_visit_has_its_own_number() {
    let (lab, gate) = (Lab::new(), Gate::new());
    let mut host = lab.build_host("a").settings(VARIABLES).tier(&gate.tier()).start();
    let id = host.submit(&format!(
        "var set counter $DAGO_ATTEMPT --if 0; {}; var get counter; var get idnum",
        gate.wait()
    ));
    gate.await_callers(1);
    host.crash();
    gate.open();
    host.start();
    let (first, second) = (
        host.ssh(&format!("wait {id}")).line(),
        host.feed("run", lab.agent("x", "var get idnum")).line(),
    );
    assert!(
        first.starts_with("1\n")
            && first[2..].parse::<u64>().unwrap() != second.parse::<u64>().unwrap()
    );
}
