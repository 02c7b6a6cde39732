//! The shipped profiles, an administrator's own, and what an agent may ask for.

use dago_tests::{Lab, Ran, Run, project};
use serde_json::{Value, json};

use crate::fixtures::sh;

/// Prints the names of the things that work.
const PROBE: &str = "
import ctypes, os, socket
libc = ctypes.CDLL(None)
for name, attempt in dict(
    tcp=lambda: socket.socket().fileno(),
    udp=lambda: socket.socket(type=socket.SOCK_DGRAM).fileno(),
    netlink=lambda: socket.socket(socket.AF_NETLINK, socket.SOCK_RAW).fileno(),
    memfd=lambda: os.memfd_create('m'),
    inotify=libc.inotify_init,
    ipc=lambda: libc.shmget(0, 4096, 0o600),
    mkdir=lambda: libc.mkdir(b'/tmp/new', 0o700),
    ptrace=lambda: os.waitstatus_to_exitcode(os.waitpid(os.fork() or os._exit(-libc.ptrace(0, 0, 0, 0)), 0)[1]) * -1,
).items():
    try:
        attempt() < 0 or print(name, end=' ')
    except OSError:
        pass";
const UNDER_DEFAULT: &str = "tcp udp netlink memfd inotify ipc mkdir ";

fn allowing_all_but(rules: Value) -> String {
    json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": rules}).to_string()
}

fn without_mkdir() -> String {
    allowing_all_but(json!([{"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO"}]))
}

fn under(lab: &Lab, profile: &str) -> Ran {
    lab.write("own.json", profile);
    lab.python(&["--seccomp", "own.json"], PROBE)
}

#[test]
fn strict_denies_more_than_default_and_default_more_than_none() {
    let lab = Lab::new();
    under(&lab, &allowing_all_but(json!([]))).ok().prints(&format!("{UNDER_DEFAULT}ptrace "));
    lab.python(&[], PROBE).ok().prints(UNDER_DEFAULT);
    lab.python(&["--seccomp", "strict"], PROBE).ok().prints("tcp mkdir ");
}

#[test]
fn a_shipped_profile_does_the_same_as_a_file() {
    let lab = Lab::new();
    for name in ["default", "strict"] {
        let file = project(&format!("seccomp-profiles/{name}.json"));
        let built_in = lab.python(&["--seccomp", name], PROBE).ok().stdout;
        lab.python(&["--seccomp", file.to_str().unwrap()], PROBE).ok().prints(&built_in);
    }
}

#[test]
fn an_agent_keeps_state_and_moves_under_strict() {
    let lab = Lab::new();
    let _hosts = ["penne", "orzo"].map(|name| lab.host(name, "seccomp = 'strict'"));
    lab.agent(
        "agent",
        "[ $DAGO_HOP = 1 ] || { setdata from $DAGO_HOST; go orzo; }; result $from $DAGO_HOST",
    );
    lab.dago(&["send", "penne", "agent.tar"]).ok().says("penne orzo");
}

#[test]
fn a_profile_of_ones_own_has_its_actions_and_conditions() {
    let lab = Lab::new();
    under(&lab, &without_mkdir()).ok().prints("tcp udp netlink memfd inotify ipc ptrace ");
    let family = |number| json!([{"index": 0, "value": u32::MAX, "valueTwo": number, "op": "SCMP_CMP_MASKED_EQ"}]);
    let no_netlink = json!([
        {"names": ["socket"], "action": "SCMP_ACT_ERRNO", "args": family(16)},
        {"names": ["socket"], "action": "SCMP_ACT_ALLOW", "args": family(2)},
    ]);
    under(&lab, &allowing_all_but(no_netlink)).ok().says("tcp udp memfd");
    let deadly = json!([{"names": ["memfd_create"], "action": "SCMP_ACT_KILL_PROCESS"}]);
    under(&lab, &allowing_all_but(deadly)).says("SIGSYS").reports("reason", "signal");
}

#[test]
fn a_denial_holds_whatever_the_upper_half_of_an_argument_is() {
    let lab = Lab::new();
    let deny = |op: &str, value: u64, bits: u64| {
        let condition =
            json!({"index": 0, "value": value, "valueTwo": bits, "op": format!("SCMP_CMP_{op}")});
        allowing_all_but(
            json!([{"names": ["socket"], "action": "SCMP_ACT_ERRNO", "args": [condition]}]),
        )
    };
    for profile in [deny("EQ", 16, 0), deny("MASKED_EQ", u64::MAX, 16)] {
        under(&lab, &profile).refuses("upper 32 bits").says("4294967295");
    }
    under(&lab, &deny("MASKED_EQ", 15, 16)).refuses("can never match");

    lab.write("own.json", deny("MASKED_EQ", u32::MAX.into(), 16));
    let call = if cfg!(target_arch = "x86_64") { 41 } else { 198 };
    let program = format!(
        "from ctypes import *
for family in 2, 16: print(CDLL(None).syscall({call}, c_long(family | 1 << 32), 2, 0) >= 0)"
    );
    lab.python(&["--seccomp", "own.json"], &program).ok().prints("True\nFalse\n");
}

#[test]
fn dockers_conditional_rules_are_refused_by_name() {
    let lab = Lab::new();
    for key in ["includes", "excludes"] {
        let rule = json!({"names": ["mount"], "action": "SCMP_ACT_ALLOW", key: {"caps": ["CAP_SYS_ADMIN"]}});
        under(&lab, &allowing_all_but(json!([rule])))
            .refuses(&format!("unknown key `{key}`; these are Docker's conditional rules"));
    }
    // The real thing, which comes with skopeo.
    sh(&lab, "cp /usr/share/containers/seccomp.json podman.json");
    lab.jail(&["--seccomp", "podman.json"], ":").refuses("`excludes`, `includes`");
}

#[test]
fn a_profile_that_can_not_be_carried_out_exactly_is_refused() {
    let lab = Lab::new();
    let deny = |more: Value| {
        let mut rule = json!({"names": ["mkdir"], "action": "SCMP_ACT_ERRNO"});
        rule.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        rule
    };
    let first_is_one = json!({"args": [{"index": 0, "value": 1, "op": "SCMP_CMP_EQ"}]});
    for (rules, words) in [
        (json!([deny(json!({"arg": []}))]), "unknown key `arg`"),
        (
            json!([deny(
                json!({"args": [{"index": 0, "value": 1, "value2": 1, "op": "SCMP_CMP_EQ"}]})
            )]),
            "`value2`",
        ),
        (json!([deny(json!({"names": ["mkdri"]}))]), "does not know the call mkdri"),
        (json!([deny(json!({"action": "SCMP_ACT_NOTIFY"}))]), "is not supported"),
        (
            json!([deny(json!({"action": "SCMP_ACT_LOG"})), deny(first_is_one)]),
            "two rules for mkdir",
        ),
    ] {
        under(&lab, &allowing_all_but(rules)).refuses(words);
    }
    under(&lab, r#"{"defaultAction": "SCMP_ACT_ALLOW", "syscall": []}"#).refuses("key `syscall`");
    under(&lab, r#"{"defaultAction": "SCMP_ACT_ERRNO"}"#).refuses("does own.json allow");
    lab.jail(&["--seccomp", "absent.json"], ":").refuses("No such file");
    lab.jail(&["--seccomp", "unconfined"], ":").refuses("is not a seccomp profile");
}

#[test]
fn a_request_can_only_narrow_the_tiers_profile() {
    let lab = Lab::new();
    let penne = lab.host("penne", "");
    let ask = |profile: Option<&str>| {
        let mut send = lab.command("dago");
        send.args(["send", "penne"]).args(profile.map(|profile| format!("--seccomp={profile}")));
        send.args(["--", "/usr/bin/python3", "-c", PROBE]).run()
    };
    lab.write("own.json", without_mkdir());
    let own = lab.at("own.json");
    ask(Some("default")).ok().prints(UNDER_DEFAULT);
    ask(Some("strict")).ok().prints("tcp mkdir ");
    ask(Some(&own)).refuses("but not for a file");

    penne.configure("", "seccomp = 'strict'");
    ask(None).ok().prints("tcp mkdir ");
    ask(Some("default")).refuses("strict is granted");

    penne.configure("", &format!("seccomp = '{own}'"));
    ask(None).ok().prints("tcp udp netlink memfd inotify ipc ptrace ");
    ask(Some("default")).ok().prints("tcp udp netlink memfd inotify ipc ");
    ask(Some("strict")).ok().prints("tcp ");
}

#[test]
fn agent_toml_can_not_name_a_file_even_in_a_local_run() {
    let lab = Lab::new();
    lab.write("own.json", without_mkdir());
    lab.write("agent/agent.toml", "seccomp = 'own.json'");
    lab.agent("agent", "echo ran");
    lab.dago_run(&["agent.tar"]).refuses("but not for a file");
}
