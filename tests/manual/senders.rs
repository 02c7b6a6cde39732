//! The pages for those who write and send agents.

use dago_tests::{Host, Lab, Run, project};

use crate::page::{Page, assert_shows, read};
use crate::{configure, journey};

/// Logins with a shell and no DAGO, which are the lines of `hosts.txt`. They share one home.
fn plain_servers<'a, const N: usize>(lab: &'a Lab, names: [&str; N]) -> [Host<'a>; N] {
    let settings = format!("ForceCommand none\nSetEnv HOME={}", lab.folder("login").display());
    lab.write("hosts.txt", names.join("\n"));
    names.map(|name| lab.build_host(name).sshd(&settings).start())
}

#[test]
fn readme() {
    let lab = Lab::new();
    let mut page = Page::open(&lab, "README.md");
    // The suite `python` runs it.
    page.block("python");
    lab.write("data.csv", "1,2\n");
    lab.write("gen.py", "open('sum', 'w').write(str(sum(eval(open('data.csv').read()))))");
    (0..4).for_each(|_| drop(page.step().ok()));
    assert_eq!([lab.read("results/sum"), lab.read("sorted.csv")], ["3", "1,2\n"]);

    let _servers = plain_servers(&lab, ["web1", "web2"]);
    lab.write("srv/logs/access.log", "GET /pay 500 error\n");
    page.step().ok().says("web2 | 1\n");

    let _hosts = [("penne", 3), ("maccheroni", 0), ("spaghetti", 41)].map(|(name, failures)| {
        let log = "GET / 200 ok\n".to_owned() + &"GET /pay 500 error\n".repeat(failures);
        lab.write(&format!("logs/{name}/access.log"), log);
        lab.host(name, &format!("shares = ['{}:/logs']", lab.at(&format!("logs/{name}"))))
    });
    lab.write("count.sh", page.block("bash"));
    let id = journey(&page.step().ok());
    let printed = page.peek().split_whitespace().last().unwrap().to_owned();
    page.stand_in(&printed, &id).step().ok();
    page.step().ok().says("penne: 3 failed requests");
}

#[test]
fn agents() {
    let lab = Lab::new();
    lab.write("a/agent.data", Page::open(&lab, "docs/agents.md").block("bash"));
    lab.write("a/agent.code", r#"echo "$numHostsVisited,$destination,${fileList[1]}""#);
    lab.dago_run(&["a"]).ok().prints("3, ,/data/b c\n");
}

#[test]
fn languages() {
    let lab = Lab::new();
    let (command, shown) = Page::open(&lab, "docs/languages.md").take();
    lab.write("a", format!("setdata --array seen penne fusilli\n{command}"));
    assert_shows(&shown, &lab.dago_run(&["a"]).ok().stdout);
}

#[test]
fn jail() {
    let lab = Lab::new();
    Page::open(&lab, "docs/jail.md").finish();
}

#[test]
fn sending() {
    let lab = Lab::new();
    let mut page = Page::open(&lab, "docs/sending.md");
    let _hosts = ["penne", "maccheroni", "spaghetti"].map(|name| lab.host(name, ""));
    lab.dago(&["new", "audit"]).ok();
    page.step().ok().says("hello from spaghetti");
    lab.write("data.csv", "1,2\n");
    lab.write("gen.py", "open('copy', 'w').write(open('data.csv').read())");
    page.step().ok();
    assert_eq!(lab.read("results/copy"), "1,2\n");

    let _servers = plain_servers(&lab, ["db1", "db2"]);
    lab.write("srv/logs/access.log", "one\ntwo\n");
    page.finish();
}

#[test]
fn fleet() {
    let lab = Lab::new();
    let mut page = Page::open(&lab, "docs/fleet.md");
    let _servers = plain_servers(&lab, ["web1", "web2", "web3"]);
    let mut late = lab.build_host("web4").sshd("ForceCommand none").down();
    lab.write("hosts.ini", "[web]\nweb[1:3]\n[db]\ndb1 ansible_host=web3\n");
    lab.write("hosts.txt", "web1\nweb4\n");
    (0..3).for_each(|_| drop(page.step().ok()));
    page.step().exits(1);
    late.start();
    page.step().ok().says("web4  ok").never_says("web1");
}

#[test]
fn review() {
    let lab = Lab::new();
    let mut page = Page::open(&lab, "docs/review.md");
    lab.write("made-up/all.csv", "nobody\n");
    lab.write("srv/private/records/all.csv", "ada\nbob\n");
    lab.bash("chmod 700 srv/private").ok();
    let clinic = lab.host("clinic", "");
    let rosa = format!("[keys.rosa]\nkey = '{}'", lab.identity("sender").trim());
    clinic.configure(&rosa, page.block("toml").strip_prefix("[tier.default]").unwrap());
    (0..3).for_each(|_| drop(page.step().ok()));
    let id = page.command().0.run().line();
    clinic.await_state(&id, "held");
    page.stand_in("1f0c39d2a7b84e65c0d1", &id).finish();
}

#[test]
fn library() {
    let lab = Lab::new();
    let mut page = Page::open(&lab, "docs/library.md");
    let dependency = page.block("toml");
    let folder = dependency.split("../dago/").nth(1).unwrap().split('"').next().unwrap();
    assert!(read(&format!("{folder}/Cargo.toml")).contains("name = \"dago\""));
    assert_eq!(page.block("rust"), read("runtime/examples/jail.rs"));
    assert_eq!(page.block("rust"), read("runtime/examples/sandbox.rs"));
    page.stand_in("cargo run --quiet --example sandbox", project("sandbox").to_str().unwrap());
    let example = project("jail");
    page.stand_in("cargo run --quiet --example jail", example.to_str().unwrap()).finish();
}

#[test]
fn images() {
    let lab = Lab::new();
    let mut page = Page::open(&lab, "docs/images.md");
    page.step().ok();
    // The suite `images` pulls, from a registry of its own. Here the page's recipe makes the image.
    page.pass_over("dago image pull").stand_in("/opt/bin/x", "/usr/bin/jq");
    let tier = page.block("toml");
    lab.write(
        "reports.toml",
        page.stand_in("/usr/share/dict/", "/usr/share/base-files/").block("toml"),
    );
    lab.dago(&["image", "build", "./reports.toml", "--name", "tool:1.2"]).ok();
    page.stand_in("-- tool", "-- jq").step().ok().says("jq-");
    page.pass_over("podman login").pass_over("dago image pull");

    configure(&lab, &tier);
    lab.jail(&[], "echo $DAGO_IMAGE").ok().prints("minimal\n");
    lab.write("a/agent.toml", "image = 'tool:1.2'");
    lab.write("a/agent.code", "echo $REPORT_STYLE");
    lab.dago_run(&["a"]).ok().prints("short\n");
}

#[test]
fn seccomp() {
    let lab = Lab::new();
    let mut page = Page::open(&lab, "docs/seccomp.md");
    let trace = "import ctypes; print(ctypes.CDLL(None).ptrace(0, 0, 0, 0))";
    let mut profile: serde_json::Value =
        serde_json::from_str(&read("seccomp-profiles/default.json")).unwrap();
    let rule = serde_json::from_str(&page.block("json")).unwrap();
    profile["syscalls"].as_array_mut().unwrap().push(rule);
    lab.write("debug.json", profile.to_string());
    lab.python(&[], trace).ok().prints("-1\n");
    lab.python(&["--seccomp", "debug.json"], trace).ok().prints("0\n");

    let udp = "import socket; socket.socket(type=socket.SOCK_DGRAM)";
    lab.python(&[], udp).ok();
    configure(&lab, &page.block("toml"));
    lab.command("dago-run").args(["--", "python3", "-c", udp]).run().exits(1).says("not permitted");
}

#[test]
fn files() {
    let lab = Lab::new();
    configure(&lab, "");
    Page::open(&lab, "docs/files.md").finish();
}

#[test]
fn sandboxes() {
    let lab = Lab::new();
    let mut page = Page::open(&lab, "docs/sandboxes.md");
    configure(&lab, "");
    let _host = lab.host("penne", page.block("toml").trim_start_matches("[tier.default]"));
    lab.write("project/Makefile", "test:\n\tsh test.sh\n");
    lab.write("project/test.sh", "mkdir out; echo passed >out/log");
    page.finish();
    assert_eq!(lab.read("out/log"), "passed\n");
}

#[test]
fn workspace() {
    let lab = Lab::new();
    let mut page = Page::open(&lab, "docs/workspace.md");
    configure(&lab, &page.block("toml"));
    lab.dago(&["image", "build", "minimal", "--name", "debian"]).ok();
    // The suite `workspace` runs apt, with a mirror of its own.
    let install = r##"printf "#!/bin/sh\necho jq-1.6" >/usr/bin/jq; chmod +x /usr/bin/jq"##;
    page.stand_in("apt-get update && apt-get install -y jq git", install).step().ok();
    page.step().ok();
    page.command().0.run().ok().says("stored tools (");
    page.finish();
}

#[test]
fn network() {
    let lab = Lab::new();
    let mut page = Page::open(&lab, "docs/network.md");
    configure(&lab, &[page.block("toml"), page.block("toml")].concat());
    lab.write("sender/api.key", "a key");
    // The suite `network` has a server for it.
    page.pass_over("dago-run --allow-port").step().exits(6);
    assert!(page.command().0.run().line().starts_with("dago-secret-"));
    page.step().ok();
    page.step().ok();
    let forward = page
        .stand_in("dago sandbox forward web 9000", "exec dago sandbox forward web 0")
        .command()
        .0
        .start()
        .hear("\n");
    let fetch = format!("curl -s {}", forward.output());
    dago_tests::until("the page came", || lab.bash(&fetch).stdout == "hello\n");
    lab.dago(&["sandbox", "rm", "web"]).ok();
}
