//! The library, as another crate uses it.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use dago::{Jail, Reason, Sandbox};
use tempfile::TempDir;

fn jail() -> (Jail, TempDir) {
    let (mut jail, folder) = (Jail::new(), tempfile::tempdir().unwrap());
    jail.dago_run(env!("CARGO_BIN_EXE_dago-run")).dago_home(folder.path().join("home"));
    (jail, folder)
}

fn shell(jail: &Jail, script: &str) -> dago::Output {
    jail.run(["bash", "-c", script]).unwrap()
}

#[test]
fn many_threads_run_jails_at_once() {
    let (jail, _folder) = jail();
    std::thread::scope(|scope| {
        for number in 0..8 {
            let mut jail = jail.clone();
            scope.spawn(move || {
                let input = vec![number; 1 << 20];
                let ran = shell(jail.stdin(input.clone()), "cat; whoami >&2; exit 125");
                assert!(ran.stdout == input && ran.stderr == b"agent\n");
                assert_eq!((ran.report.reason, ran.report.exit_status), (Reason::Exit, 125));
            });
        }
    });
}

#[test]
fn a_command_has_what_is_granted_and_no_more() {
    let (mut jail, folder) = jail();
    let path = |name| folder.path().join(name);
    fs::write(path("shared"), "shared ").unwrap();
    fs::set_permissions(path("shared"), fs::Permissions::from_mode(0o644)).unwrap();
    fs::write(path("-copied"), "copied ").unwrap();
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = server.local_addr().unwrap().port();
    std::thread::spawn(move || server.accept().unwrap().0.write_all(b"served"));
    let script = format!(
        "cat /data ./-copied; printf %s \"$V\"; cat </dev/tcp/localhost/{port}; echo made >made"
    );
    assert_eq!(shell(&jail, &script).stdout, b"");

    jail.share(path("shared"), "/data").copy_in(path("-copied")).copy_out(path("out"));
    let ran = shell(jail.env("V", "a=b ").allow_port("localhost", port), &script);
    assert!(ran.report.success(), "{ran:?}");
    assert_eq!(ran.stdout, b"shared copied a=b served");
    assert_eq!(fs::read(path("out/made")).unwrap(), b"made\n");
}

#[test]
fn what_is_not_copied_out_is_reported_and_a_mirror_brings_it() {
    let (mut jail, folder) = jail();
    let work = folder.path().join("work");
    fs::create_dir_all(work.join(".hg")).unwrap();
    fs::write(work.join("gone"), "").unwrap();
    let script = "rm gone; echo [hooks] >.hg/hgrc";
    let ran = shell(jail.copy_in(work.join(".")).clone().copy_out(&work), script);
    let [deletion, hook] = &ran.report.warnings[..] else { panic!("{ran:?}") };
    assert!(deletion.contains("(gone)") && hook.contains("(.hg/hgrc)") && ran.stderr.is_empty());
    assert!(work.join("gone").exists() && !work.join(".hg/hgrc").exists());

    assert_eq!(shell(jail.mirror_out(&work).allow_hooks(), script).report.warnings, [""; 0]);
    assert!(!work.join("gone").exists() && work.join(".hg/hgrc").exists());
}

#[test]
fn the_report_names_the_limit() {
    let (mut jail, _folder) = jail();
    jail.wall_time(Duration::from_secs(60)).cpu(0.5).pids(16).storage(1 << 20).image("host");
    let reason = |jail: &Jail, script| shell(jail, script).report.reason;
    let moment = Duration::from_millis(100);
    assert_eq!(reason(jail.clone().wall_time(moment), "sleep 60"), Reason::WallTime);
    assert_eq!(reason(jail.clone().cpu_time(moment), "while :; do :; done"), Reason::CpuTime);
    let hog = "x=$(head -c 100M /dev/zero | tr '\\0' x); sleep 60";
    assert_eq!(reason(jail.clone().memory(16 << 20), hog), Reason::Memory);
    assert_eq!(shell(jail.clone().max_output(4), "yes").stdout, b"y\ny\n");
    assert_eq!(reason(&jail, "head -c 65M /dev/zero"), Reason::Output);
    assert_eq!(reason(&jail, "kill $$"), Reason::Signal);
    assert!(!shell(&jail, "head -c 2M /dev/zero >big").report.success());
    assert_eq!(jail.run(["absent"]).unwrap().report.exit_status, 127);
}

#[test]
fn a_refusal_is_an_error_and_no_value_passes_for_another() {
    let (jail, _folder) = jail();
    let refuses = |change: fn(&mut Jail) -> &mut Jail, words: &str| {
        let error = change(&mut jail.clone()).run(["true"]).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    };
    refuses(|jail| jail.share("/absent", "/data"), "can't share /absent");
    refuses(|jail| jail.share("/absent?", "/data"), "rename it");
    refuses(|jail| jail.share("/usr", "ro"), "rename it");
    refuses(|jail| jail.allow_port("22,localhost", 80), "not a host name");
    refuses(|jail| jail.env("A=B", "c"), "has a =");
    refuses(|jail| jail.wall_time(Duration::ZERO), "above zero");
    refuses(|jail| jail.dago_run("/absent/dago-run"), "can't start /absent/dago-run");
    assert!(jail.run([""; 0]).unwrap_err().to_string().contains("empty"));
}

/// The caller is this test again, in a process of its own.
#[test]
fn a_jail_ends_with_its_caller() {
    if let (Ok(port), Ok(home)) = (std::env::var("CALL_PORT"), std::env::var("CALL_HOME")) {
        let mut jail = Jail::new();
        jail.dago_run(env!("CARGO_BIN_EXE_dago-run")).dago_home(home);
        jail.allow_port("localhost", port.parse().unwrap());
        shell(&jail, &format!("exec 3<>/dev/tcp/localhost/{port}; sleep 90"));
        return;
    }
    let (server, home) = (TcpListener::bind("127.0.0.1:0").unwrap(), tempfile::tempdir().unwrap());
    let mut caller = Command::new(std::env::current_exe().unwrap());
    caller.arg("a_jail_ends_with_its_caller").stdout(Stdio::null()).env("CALL_HOME", home.path());
    caller.env("CALL_PORT", server.local_addr().unwrap().port().to_string());
    let mut caller = caller.spawn().unwrap();
    server.set_nonblocking(true).unwrap();
    let mut connection = loop {
        assert!(caller.try_wait().unwrap().is_none(), "the caller ended by itself");
        match server.accept() {
            Ok((connection, _)) => break connection,
            Err(_) => std::thread::sleep(Duration::from_millis(20)),
        }
    };
    caller.kill().and_then(|()| caller.wait()).unwrap();
    connection.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    assert_eq!(connection.read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_sandbox_keeps_its_files_for_many_threads_and_goes_when_it_is_dropped() {
    let (mut jail, folder) = jail();
    let path = |name| folder.path().join(name);
    fs::write(path("first"), "1\n").unwrap();
    let sandbox = jail.copy_in(path("first")).env("A", "a").sandbox().name("w").create().unwrap();
    assert!(jail.sandbox().name("w").create().unwrap_err().to_string().contains("already"));
    sandbox.copy_in(path("first"), "/tmp/second").unwrap();
    std::thread::scope(|scope| {
        for number in 0..8 {
            let mut exec = sandbox.exec(["sh", "-c", "cat; echo $A$B $PWD >&2; echo >>lines"]);
            scope.spawn(move || {
                let input = vec![number; 3 << 20];
                let ran = exec.stdin(input.clone()).env("B", "b").cwd("/tmp").output().unwrap();
                assert!(ran.stdout == input && ran.stderr == b"ab /tmp\n" && ran.report.success());
            });
        }
    });
    let late = sandbox.exec(["sleep", "60"]).timeout(Duration::from_millis(50)).output().unwrap();
    assert_eq!((late.report.reason, late.report.exit_status), (Reason::WallTime, 124));
    assert!(sandbox.exec(["yes"]).output().unwrap_err().to_string().contains("64 MiB"));

    let again = Sandbox::open_in(path("home"), "w").unwrap();
    assert_eq!(again.exec(["cat", "first", "/tmp/second"]).output().unwrap().stdout, b"1\n1\n");
    drop(again);
    sandbox.copy_out("/tmp/lines", path("lines")).unwrap();
    assert_eq!(fs::read(path("lines")).unwrap(), [b'\n'; 8]);
    drop(sandbox);
    let gone = Sandbox::open_in(path("home"), "w").unwrap_err();
    assert!(gone.to_string().contains("it was removed"), "{gone}");
}
