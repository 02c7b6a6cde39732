//! One jail runs many commands.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use dago_common::grants::Profile;
use dago_common::units::{Cores, Size};
use dago_jail::{Exec, ExecId, Jail, Machine, Pipes, Spec, filter_of};
use dago_wire::control::{Notice, Order};

fn build() -> Jail {
    let spec = Spec {
        hostname: "test".into(),
        memory: Size::mebibytes(64),
        cpu: Cores(1.0),
        pids: 16,
        storage: Size::mebibytes(1),
        open_files: 64,
        stack: None,
        reach: Default::default(),
        shares: Vec::new(),
        attachable: Vec::new(),
        keep_groups: false,
        layers: Vec::new(),
        home_layers: Vec::new(),
        is_root: false,
        disk: None,
        scratch: "/nonexistent".into(),
        seccomp: Profile::Default,
        filters: vec![filter_of(&Profile::Default).unwrap()],
        observation: None,
        is_sandbox: false,
        watched: Vec::new(),
    };
    Jail::build(&spec, &Machine::probe(None, false).unwrap()).unwrap()
}

fn spawn(jail: &mut Jail, name: &str, script: &str) -> (ExecId, Pipes) {
    let command = ["/bin/sh", "-c", script].map(String::from).into();
    let environment = vec![("NAME".into(), name.into())];
    let id = jail.spawn(&Exec { command, environment, ..Exec::default() }).unwrap();
    match jail.channel.receive().unwrap() {
        Some((Notice::Spawned(spawned), pipes)) if spawned == id => {
            (id, Pipes::open(pipes).unwrap())
        }
        other => panic!("{other:?}"),
    }
}

fn wait(jail: &Jail, count: usize) -> BTreeMap<ExecId, ExitStatus> {
    let next = |_| match jail.channel.receive().unwrap() {
        Some((Notice::Exited(id, exit), _)) => (id, ExitStatus::from_raw(exit.status)),
        other => panic!("{other:?}"),
    };
    (0..count).map(next).collect()
}

/// Of a command that has ended.
fn output(mut pipes: Pipes) -> String {
    let mut text = String::new();
    pipes.stdout.read_to_string(&mut text).map(|_| text).unwrap()
}

fn three_commands_two_of_them_at_once_each_get_their_own_status_and_streams() {
    let mut jail = build();
    let (first, its) = spawn(&mut jail, "first", "read line; echo $NAME $line | tee kept; exit 3");
    let (second, theirs) = spawn(&mut jail, "second", "read line; echo $NAME $line; exit 4");
    // The later one ends first, while the other still waits for its input.
    (&theirs.stdin).write_all(b"b\n").unwrap();
    assert_eq!(wait(&jail, 1)[&second].code(), Some(4));
    (&its.stdin).write_all(b"a\n").unwrap();
    assert_eq!(wait(&jail, 1)[&first].code(), Some(3));
    assert_eq!([output(its), output(theirs)], ["first a\n", "second b\n"]);

    let (third, pipes) = spawn(&mut jail, "third", "cat kept");
    assert_eq!(wait(&jail, 1)[&third].code(), Some(0));
    assert_eq!(output(pipes), "first a\n");
}

fn a_signal_reaches_only_the_command_that_it_is_for() {
    let mut jail = build();
    let (hit, _pipes) = spawn(&mut jail, "", "read line");
    let (spared, pipes) = spawn(&mut jail, "", "read line");
    jail.channel.send(&Order::Signal(hit, libc::SIGTERM), &[]).unwrap();
    assert_eq!(wait(&jail, 1)[&hit].signal(), Some(libc::SIGTERM));
    (&pipes.stdin).write_all(b"\n").unwrap();
    assert_eq!(wait(&jail, 1)[&spared].code(), Some(0));
}

fn main() {
    three_commands_two_of_them_at_once_each_get_their_own_status_and_streams();
    a_signal_reaches_only_the_command_that_it_is_for();
    println!("spawn: 2 passed, 0 failed");
}
