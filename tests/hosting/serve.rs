use std::net::{TcpListener, TcpStream};

use dago_tests::{Gate, Lab, Process, Run, echo_server, processes, until};
use rustix::process::Signal;

use crate::{Made, PORT, loopback};

#[test]
fn it_takes_agents_by_scp_and_gives_neither_a_shell_nor_a_tunnel() {
    let lab = Lab::new();
    let host = Made::open(&lab, "a");
    host.welcome("ada", &[]);
    lab.agent("hello", "result hello from $DAGO_HOST");
    lab.client("scp", "ada").args(["hello.tar", "a:"]).run().ok();
    let listed = host.ssh("ada", "ls --json").ok().json();
    let id = listed[0]["id"].as_str().unwrap();
    host.ssh("ada", &format!("wait {id}")).ok().prints("hello from a\n");

    host.ssh("ada", "id").refuses("has no shell");
    let target = format!("127.0.0.1:{}", echo_server("127.0.0.1"));
    lab.client("ssh", "ada").args(["-W", &target, "a"]).run().fails().says("prohibited");
}

#[test]
fn it_resumes_an_agent_though_nobody_calls() {
    let (lab, gate) = (Lab::new(), Gate::new());
    let mut host = Made::open(&lab, "a");
    host.edit("host.toml", "go = []", &gate.tier());
    host.welcome("ada", &[]);
    let agent = lab.agent("agent", &format!("{}; result attempt $DAGO_ATTEMPT", gate.wait()));
    let id = lab.client("ssh", "ada").args(["a", "submit"]).feed(agent).line();
    let kill_worker = || {
        let all = processes(&lab.at("a")).into_iter();
        let workers: Vec<_> = all.filter(|one| one.command.contains("--internal-worker")).collect();
        workers.iter().for_each(Process::kill);
    };
    gate.await_callers(1);
    host.serving.take().unwrap().signal(Signal::TERM).wait().ok();
    kill_worker();
    host.serve();
    gate.await_callers(2);

    kill_worker();
    gate.await_callers(3);
    gate.open();
    host.ssh("ada", &format!("wait {id}")).ok().prints("attempt 3\n");
}

#[test]
fn its_port_closes_even_when_it_is_killed() {
    let lab = Lab::new();
    let mut host = Made::open(&lab, "a");
    host.verb(&["serve"]).refuses("is taken");
    let address = format!("{}:{PORT}", host.address);
    assert!(TcpStream::connect(&address).is_ok());
    host.serving = None;
    until("the port closed", || TcpStream::connect(&address).is_err());
}

#[test]
fn it_does_not_start_on_some_of_its_addresses() {
    let lab = Lab::new();
    let (host, second) = (Made::init(&lab, "a"), format!("{}:{PORT}", loopback()));
    let _other = TcpListener::bind(&second).unwrap();
    host.edit("sshd_config", "HostKey", &format!("ListenAddress {second}\nHostKey"));
    host.verb(&["serve"]).refuses(&format!("{second} is taken"));
}

#[test]
fn its_end_is_that_of_open_connections_too() {
    let lab = Lab::new();
    let mut host = Made::open(&lab, "a");
    host.welcome("ada", &[]);
    let _master = host.keep_connected("ada");
    host.ssh("ada", "info").ok();
    let _stopping = host.serving.take().unwrap().signal(Signal::TERM);
    until("no request got through", || host.ssh("ada", "info").status == 255);
}

#[test]
fn it_does_not_start_on_settings_that_lead_round_dago_or_that_are_broken() {
    let lab = Lab::new();
    lab.dago(&["host", "serve"]).refuses("dago host init");
    let host = Made::init(&lab, "a");
    for (file, old, new, words) in [
        ("sshd_config", "DisableForwarding", "#DisableForwarding", "`DisableForwarding yes`"),
        ("sshd_config", "ForceCommand", "#ForceCommand", "`ForceCommand`"),
        ("sshd_config", "AllowUsers", "AlowUsers", "AlowUsers"),
        ("sshd_config", "MaxSessions", " match Address 10.0.0.0/8\nMaxSessions", "a `Match`"),
        ("sshd_config", "MaxSessions", "Include=more\nMaxSessions", "an `Include`"),
        ("sshd_config", "dago-run --home ", "dago-run --home /copy/of", "another home"),
        ("sshd_config", "/bin/dago-run", "/moved/dago-run", "which is gone"),
        ("host.toml", "#memory", "memroy", "memroy"),
    ] {
        host.edit(file, old, new);
        host.verb(&["serve"]).refuses(words);
        host.edit(file, new, old);
    }
}

#[test]
fn it_does_not_start_while_a_protection_is_missing() {
    let lab = Lab::new();
    let host = Made::init(&lab, "a");
    // This disables newuidmap.
    let mut serve = lab.command_under(&["setpriv", "--no-new-privs"], "dago");
    serve.args(["--home", host.name, "host", "serve"]).run().refuses("subuid");
}
