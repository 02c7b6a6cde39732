//! The pages of examples/. Other suites try each example harder.

use dago_tests::{Lab, Run};

use crate::page::Page;

#[test]
fn those_that_need_no_host() {
    let lab = Lab::new();
    Page::open(&lab, "examples/grader/README.md").finish();
}

#[test]
fn mplayer() {
    let lab = Lab::new();
    let mut page = Page::open(&lab, "examples/mplayer/README.md");
    page.step().ok();
    page.step().exits(1);
    page.finish();
}

#[test]
fn tour() {
    let lab = Lab::new();
    let _hosts = ["penne", "maccheroni", "fusilli"].map(|name| lab.host(name, ""));
    let mut page = Page::open(&lab, "examples/tour/README.md");
    page.step().ok().says("visited penne maccheroni fusilli");
    page.step().ok();
    page.step().ok().says("visited penne maccheroni fusilli");
}

#[test]
fn fleet_audit() {
    let lab = Lab::new();
    let mut page = Page::open(&lab, "examples/fleet-audit/README.md");
    let settings = lab.write("sshd_config", "PermitRootLogin no\n");
    let tier = page.stand_in("/etc/ssh/sshd_config", settings.to_str().unwrap()).block("toml");
    let host = |name| lab.build_host(name).tier(tier.trim_start_matches("[tier.default]"));
    let (_up, mut late) = ([host("web1").start(), host("web3").start()], host("web2").down());
    page.step().ok().says("web2: NOT AUDITED\nweb3: ");
    lab.write("hosts.txt", "web1\nweb2\nweb3\n");
    page.step().exits(1);
    page.step().ok().says("web3: ");
    late.start();
    page.step().ok().says("web2 | web2: ");

    let login = format!("ForceCommand none\nSetEnv HOME={}", lab.folder("login").display());
    let _plain = lab.build_host("plain").sshd(&login).start();
    lab.write("hosts.txt", "plain\n");
    page.step().ok().says("PermitRootLogin no");
}

#[test]
fn enclave() {
    let lab = Lab::new();
    let mut page = Page::open(&lab, "examples/enclave/README.md");
    let enclave = lab.host("enclave", "");
    lab.person("rosa", "");
    lab.person("stranger", "");
    lab.person("ada", "");
    lab.bash("mkdir srv; cp -r examples/enclave srv; cp examples/enclave/* .").ok();
    let settings = lab.read("host.toml").replace("/srv/", &lab.at("srv/"));
    let settings = settings.replace("ADA'S PUBLIC KEY", lab.identity("ada").trim());
    let settings = settings.replace("ROSA'S PUBLIC KEY", lab.identity("rosa").trim());
    lab.write("enclave/host.toml", format!("waive = ['cgroup']\naudit.syslog = ''\n{settings}"));
    page.step().ok();
    page.step().ok().never_says("oldest");
    page.step().ok();
    let id = page.command().0.run().line();
    dago_tests::until("it was held", || enclave.dago(&["review"]).stdout.contains(&id));
    page.stand_in("5d1e08c4b7a2f9360e4b", &id).finish();
}

#[test]
fn shop() {
    let lab = Lab::new();
    let mut page = Page::open(&lab, "examples/shop/README.md");
    let (master, shop) = (lab.host("master", ""), lab.host("shop", ""));
    lab.bash("mkdir srv; cp -r examples/shop srv; cp examples/shop/customer.tcl .").ok();
    let keys = master.entry("peer = true") + &shop.entry("peer = true") + &lab.person("ada", "");
    lab.write("ada.pub", lab.identity("ada"));
    let settings = page.block("toml");
    let (services, tier) = settings.split_once("[tier.default]").unwrap();
    shop.configure(&format!("{services}{keys}"), tier);
    master.configure(&keys, "");
    page.step().ok();
    let bought = page.step().line();
    page.stand_in("7c1d02e9b4a85f36d0e15616d265", bought.split_whitespace().last().unwrap());
    page.finish();
}
