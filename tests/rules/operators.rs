//! The five operators and each kind of event, on live agents.

use dago_tests::{Gate, Lab};

use crate::{SECRET, configure, listed, log, records, run};

#[test]
fn each_operator_acts() {
    let lab = Lab::new();
    for (action, ran, printed, status) in [
        ("continue", "a 1\n", "a 1\n0\n", 0),
        ("return", "", "1\n", 0),
        ("dispatch b", "b 1\n", "b 1\n0\n", 0),
        ("invoke b 2", "b 2\na 1\n", "a 1\n0\n", 0),
        ("halt", "", "", 137),
    ] {
        configure(&lab, "", &listed(&[("rule", &format!("on = 'a'; do = '{action}'"))]));
        let done = run(&lab, "a 1; echo $?").exits(status).prints(printed);
        assert_eq!(lab.read("home/ran"), ran, "{action}");
        match action {
            "return" => drop(done.says("the mechanism rule denied a")),
            "halt" => drop(done.reports("reason", "policy").says("the mechanism rule halted")),
            _ => {}
        }
    }
}

#[test]
fn others_see_what_is_invoked_and_a_loop_halts() {
    let lab = Lab::new();
    let first = ("first", "on = 'a'; do = 'invoke b'");
    configure(
        &lab,
        "allow_interference = true",
        &listed(&[first, ("second", "on = 'b'; do = 'invoke c'")]),
    );
    run(&lab, "a").ok();
    assert_eq!(lab.read("home/ran"), "c\nb\na\n");
    configure(
        &lab,
        "allow_interference = true",
        &listed(&[first, ("second", "on = 'b'; do = 'invoke a'")]),
    );
    run(&lab, "a").reports("reason", "policy").says("invocations ran in a loop");
    assert_eq!(lab.read("home/ran"), "");
    lab.dago(&["policy", "check", "home/host.toml"]).exits(1).says("error: loop");
}

#[test]
fn an_event_waits_for_its_actions_and_fails_with_them() {
    let lab = Lab::new();
    configure(&lab, "", &listed(&[("rule", "on = 'a'; do = 'invoke b'")]));
    run(&lab, "a").ok();
    lab.bash("sed -i \"s|^b.command.*|b.command = ['/bin/false']|\" home/host.toml; : > home/ran")
        .ok();
    run(&lab, "a").exits(1).says("the mechanism rule denied a, since b failed");
    assert_eq!(lab.read("home/ran"), "");
}

#[test]
fn a_system_call_is_an_event() {
    let lab = Lab::new();
    let code = "mkdir one; a; mkdir two; why_denied; ls -d one two";
    configure(&lab, "", &listed(&[("rule", "on = 'sys:mkdirat'; after = 'b'; do = 'return'")]));
    let make = "mkdir() { python3 -c 'import os, sys; os.mkdir(sys.argv[1], dir_fd=os.open(\".\", 0))' $1; }";
    run(&lab, &format!("{make}; {code}")).ok().prints("a\none\ntwo\n");
    configure(&lab, "", &listed(&[("rule", "on = 'sys:mkdirat'; after = 'a'; do = 'return'")]));
    run(&lab, &format!("{make}; {code}"))
        .prints("a\nthe mechanism rule denied sys:mkdirat\none\n")
        .says("denied once: sys:mkdirat; the mechanism rule");
}

#[test]
fn a_jail_works_with_its_commonest_calls_watched_and_its_profile_still_denies() {
    let lab = Lab::new();
    let on = "sys:read | sys:write | sys:openat | sys:execve | sys:mmap | sys:close | sys:unshare";
    configure(&lab, "", &listed(&[("rule", &format!("on = '{on}'; do = 'continue'"))]));
    let code = "head -c 3000000 /dev/zero > big; result done; unshare -m true";
    run(&lab, code).prints("done\n").says("denied once: the system call unshare");
    lab.dago_run(&["--home", "home", "--out", "out", "agent"]);
    assert_eq!(lab.read("out/big").len(), 3_000_000);
}

#[test]
fn the_agents_own_commands_are_events() {
    let lab = Lab::new();
    let settings = "variable.n = { access = 'writable', scope = 'local', value = 0 }";
    let rule = "on = 'setdata | getdata | result | query | require | var_get'; when = 'n == 1'; do = 'return'";
    configure(&lab, settings, &listed(&[("rule", rule)]));
    for command in ["setdata k v", "getdata k", "result x", "query", "require hops 1", "var get n"]
    {
        run(&lab, &format!("setdata k v; {command}")).ok();
        run(&lab, &format!("setdata k v; var set n 1; {command}"))
            .fails()
            .says("the mechanism rule denied");
    }
    run(&lab, "printf getdata | /dago/dago-shim ask").says("wrong number of fields");
    run(&lab, "setdata k old; var set n 1; setdata k new; var set n 0; getdata k").prints("old\n");
}

#[test]
fn a_share_appears_only_when_it_is_attached() {
    let lab = Lab::new();
    configure(&lab, "", &records(&lab));
    run(&lab, "ls -A /records; cat /records/all").fails().prints("");
    run(&lab, "attach records; attach records; cat /records/all")
        .ok()
        .prints(&format!("/records\n/records\n{SECRET}"));
    run(&lab, "attach records; touch /records/new").says("Read-only");
    run(&lab, "attach others").fails().says("no share others");
    run(
        &lab,
        "#!/usr/bin/python3\nimport dago\nprint(open(dago.attach('records') + '/all').read())",
    )
    .says(SECRET);

    configure(
        &lab,
        "",
        &format!("{}\n{}", records(&lab), listed(&[("rule", "on = 'attach'; do = 'return'")])),
    );
    run(&lab, "attach records; cat /records/all").fails().never_says(SECRET);
    configure(
        &lab,
        "",
        &format!("{}\nshares = ['{}:/open']", records(&lab), lab.at("records/all")),
    );
    run(&lab, ":").refuses("without `attach records`");
}

#[test]
fn the_half_of_a_register_that_the_kernel_ignores_gets_no_call_past_a_rule() {
    let lab = Lab::new();
    let rule = "on = 'sys:umask'; when = 'arg1 == 7 or arg1 == -2'; do = 'return'";
    configure(&lab, "", &listed(&[("rule", rule)]));
    let code = "#!/usr/bin/python3\nimport ctypes, platform
number = {'x86_64': 95, 'aarch64': 166}[platform.machine()]
for mask in 6, 7, 7 + 2**32, -2, 2**32 - 2, -3:
    print(ctypes.CDLL(None).syscall(number, ctypes.c_long(mask)) >= 0, end=' ')";
    run(&lab, code).prints("True False False False False True ");
}

#[test]
fn the_streams_are_told_apart_also_where_they_go_to_one_file() {
    let lab = Lab::new();
    configure(&lab, "", &listed(&[("rule", "on = 'output:stderr'; do = 'return'")]));
    let ran = lab.bash("dago-run --home home -- sh -c 'echo plain; echo private >&2' 2>&1");
    ran.says("plain").never_says("private");
}

#[test]
fn no_connection_is_put_through_after_a_halt() {
    let (lab, gate) = (Lab::new(), Gate::new());
    let other = gate.tier().replace("ports = [", "ports = [1, ");
    // The slow action keeps the supervisor busy until both connections wait for it.
    let rules = listed(&[
        ("slow", "on = 'sys:chdir'; do = 'invoke b'"),
        ("stop", "on = 'connect:1'; do = 'halt'"),
    ]);
    configure(&lab, "", &format!("{other}\n{rules}"));
    lab.bash("sed -i \"s|^b.command.*|b.command = ['/bin/sleep', '0.5']|\" home/host.toml").ok();
    let code = format!("cd . & sleep 0.1; exec 8<>/dev/tcp/host/1; {}", gate.wait());
    run(&lab, &code).reports("reason", "policy");
    assert!(log(&lab, "home", &["--event", "connection"]).is_empty());
}
