//! `dago send --bootstrap`, to a plain sshd whose logins have no DAGO.

use std::fs;
use std::os::unix::fs::MetadataExt;

use dago_tests::{Host, Lab, Ran, Run, processes, project, until};
use rustix::process::Signal;

/// A login as the account, with a home of its own. `login` is what sshd runs, or `none`.
fn server<'a>(lab: &'a Lab, name: &str, login: &str) -> Host<'a> {
    let home = lab.folder(&format!("{name} home"));
    let settings = format!("ForceCommand {login}\nSetEnv \"HOME={}\"", home.display());
    lab.build_host(name).sshd(&settings).start()
}

fn under(shell: &str) -> String {
    format!("exec {shell} -c \"$SSH_ORIGINAL_COMMAND\"")
}

fn send(lab: &Lab, words: &[&str]) -> Ran {
    lab.dago(&[&["send", "--bootstrap"], words].concat())
}

#[test]
fn an_audit_runs_where_no_dago_is_and_only_a_missing_or_damaged_copy_is_sent() {
    let lab = Lab::new();
    let web = server(&lab, "web", "none");
    web.ssh("command -v dago-run || command -v dago || echo neither").prints("neither\n");
    lab.write("web home/sshd_config", "PermitRootLogin no\n");
    let agent = project("examples/fleet-audit");
    let settings = lab.at("web home/sshd_config:/audit/sshd_config");
    let audit = || {
        let shares = ["--share", "/etc/os-release:/audit/os-release", "--share", &settings];
        let ran = send(&lab, &[&["web", agent.to_str().unwrap()], &shares[..]].concat());
        ran.ok().says("PermitRootLogin no\n")
    };
    audit().says("copying dago-run");
    let copy = lab.path(&lab.bash("find 'web home/.cache' -type f").line());
    let inode = fs::metadata(&copy).unwrap().ino();
    audit().never_says("copying");
    assert_eq!(fs::metadata(&copy).unwrap().ino(), inode);

    let mut damaged = fs::read(&copy).unwrap();
    *damaged.last_mut().unwrap() ^= 1;
    fs::write(&copy, damaged).unwrap();
    audit().says("copying dago-run");
    assert!(fs::read(&copy).unwrap() == fs::read(project("bin/dago-run")).unwrap());
    assert_eq!(fs::read_dir(copy.parent().unwrap()).unwrap().count(), 1);
}

#[test]
fn it_is_a_local_run_there_and_ends_with_its_sender() {
    let lab = Lab::new();
    let (_web, _next) = (server(&lab, "web", "none"), lab.host("next", ""));
    lab.write("in.txt", "file ");
    let mut dago = lab.command("dago");
    dago.args(["send", "--bootstrap", "web", "--in", "in.txt", "--out", "out", "--report", "r"]);
    dago.args(["--memory", "1G", "--env", "V=it's $(a) \"b\"", "--", "sh", "-c"]);
    let script = "cat in.txt - | tee made; echo \"$V\"; whoami >&2; test -e \"$0\" || exit 5";
    let ran = dago.args([script, &lab.at("in.txt")]).feed("input ");
    ran.exits(5).prints("file input it's $(a) \"b\"\n").says("agent\n");
    lab.bash("ls out; cat out/made").prints("made\nfile input ");
    assert_eq!(lab.read_json("r")["exit_status"], 5);
    send(&lab, &["web", "--wall-time", "0.1", "--", "sleep", "60"]).exits(124);

    lab.write("big", vec![1; 8 << 20]);
    send(&lab, &["web", "--storage", "1M", "--in", "big", "--", "true"]).refuses("1MiB");
    lab.write("web home/.config/dago/host.toml", "colour = 1");
    send(&lab, &["web", "--", "true"]).refuses("host.toml, line 1");
    fs::remove_file(lab.path("web home/.config/dago/host.toml")).unwrap();

    lab.write("web home/.config/dago/ssh_config", lab.read("sender/ssh_config"));
    lab.write("hop", "[ $DAGO_HOP = 1 ] || go next; result ended on $DAGO_HOST");
    send(&lab, &["web", "hop", "--allow-go", "next", "-q"]).ok().prints("ended on next\n");

    lab.write("sealing", "result --seal secret");
    lab.dago(&["pack", "sealing", "--sign"]).ok();
    send(&lab, &["web", "sealing.tar", "-q"]).ok().prints("secret\n");

    let mark = lab.at("sleeper");
    let mut dago = lab.command("dago");
    dago.args(["send", "--bootstrap", "web", "--", "sh", "-c", "echo up; sleep 600; :", &mark]);
    let running = dago.start().hear("up\n");
    assert!(processes(&mark).len() > 1);
    running.signal(Signal::INT).wait().exits(130).says("ends with its connection");
    until("the jail ended", || processes(&mark).is_empty());
}

#[test]
fn a_fleet_may_have_any_login_shell_and_each_host_that_fails_is_explained() {
    let lab = Lab::new();
    let logins = [
        ("bash", under("bash")),
        ("tcsh", under("tcsh")),
        ("fish", under("fish")),
        ("zsh", under("zsh")),
        ("replaced", under("bash")),
        ("nologin", under("/usr/sbin/nologin")),
        ("other", under("linux32 sh")),
        ("full", format!("ulimit -f 100; trap '' XFSZ; {}", under("sh"))),
        ("closed", under("sh")),
    ];
    let _servers = logins.each_ref().map(|(name, login)| server(&lab, name, login));
    let _others = (lab.host("dago", ""), lab.build_host("down").down());
    lab.write("bash home/.bashrc", "echo Welcome; echo oops >&2; printf 'no newline'; read -r _");
    lab.write("replaced home/.bashrc", "exec zsh");
    lab.write("closed home/.cache", "a file");
    let names = logins.map(|(name, _)| name).join("\n");
    lab.write("hosts.txt", names + "\ndago\ndown\n");
    lab.write("agent", "echo hello; result done");

    let ran = send(&lab, &["--each", "hosts.txt", "agent", "--out", "out"]).exits(1);
    for name in ["bash", "tcsh", "fish", "zsh"] {
        assert!(ran.stdout.contains(&format!("{name} | hello\n")), "{}", ran.stdout);
        assert_eq!(lab.read(&format!("out/{name}/result")), "done\n");
    }
    let failures = [
        ("replaced", "starts another shell"),
        ("nologin", "not available"),
        ("other", "and this dago-run is for Linux"),
        ("full", "is the disk or the quota full?"),
        ("closed", "set XDG_CACHE_HOME"),
        ("dago", "leave out --bootstrap"),
        ("down", "Connection refused"),
    ];
    for (name, words) in failures {
        let report = lab.read(&format!("out/{name}/report.json"));
        assert!(report.contains(words), "{report}");
    }
    assert_eq!(lab.read("out/failed.txt"), failures.map(|(name, _)| format!("{name}\n")).concat());
    lab.bash("find 'full home' 'other home' -type f").ok().prints("");
}

#[test]
fn only_a_static_program_is_copied() {
    let lab = Lab::new();
    let send = "./dago send --bootstrap web -- true";
    lab.bash(&format!("cp {} . && {send}", project("bin/dago").display())).refuses("can't be read");
    lab.bash(&format!("cp /bin/true dago-run && {send}")).refuses("not a statically linked");
}

#[test]
fn quiet_keeps_the_output_of_each_host() {
    let lab = Lab::new();
    let _web = server(&lab, "web", "none");
    lab.write("hosts.txt", "web");
    send(&lab, &["-q", "--each", "hosts.txt", "--", "echo", "hi"])
        .ok()
        .says("web | hi\n")
        .never_says("dago:");
}
