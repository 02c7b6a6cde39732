//! The demo and the fleet audit.

use dago_tests::{Host, Lab, Run, processes, project};

#[test]
fn the_demo_finds_the_one_altered_file_and_cleans_up() {
    let ran = Lab::new().command(project("examples/checker/demo")).arg(project("bin")).run().ok();
    let found: Vec<_> = ran.stdout.lines().filter(|line| line.contains("is altered")).collect();
    let expected = [2, 5]
        .map(|visit| format!("maccheroni, visit {visit}: /data/file-1234 is altered or missing"));
    assert_eq!(found, expected);
    ran.says("penne | visit 6: 2098 files checked, 0 altered");
    dago_tests::until("the demo's processes ended", || processes("/tmp/dago-demo.").is_empty());
}

/// web1 and web3 are up, and web2 is dead.
fn fleet(lab: &Lab) -> [Host<'_>; 3] {
    let tier = |name: &str, root_login: &str| {
        let file = lab.write(&format!("etc/{name}"), format!("PermitRootLogin {root_login}\n"));
        format!(
            "shares = ['/etc/os-release:/audit/os-release', '{}:/audit/sshd_config']",
            file.display()
        )
    };
    [
        lab.host("web1", &tier("web1", "no")),
        lab.build_host("web2").down(),
        lab.host("web3", &tier("web3", "yes")),
    ]
}

#[test]
fn the_audit_tours_past_a_dead_host() {
    let lab = Lab::new();
    let _fleet = fleet(&lab);
    let mut dago = lab.command("dago");
    let ran = dago
        .args(["send", "web1", "--set", "route=web2 web3"])
        .arg(project("examples/fleet-audit"))
        .run();
    ran.ok().says("PermitRootLogin no\nweb2: NOT AUDITED\nweb3: ").says("PermitRootLogin yes\n");
}

#[test]
fn the_audit_fans_out_through_a_jump_host_past_a_dead_host() {
    let lab = Lab::new();
    let _fleet = fleet(&lab);
    let _bastion = lab.build_host("bastion").sshd("DisableForwarding no").start();
    lab.write(
        "sender/ssh_config",
        lab.read("sender/ssh_config") + "Host web*\nProxyJump bastion\n",
    );
    lab.write("hosts.txt", "web1\nweb2\nweb3\n");
    let mut dago = lab.command("dago");
    dago.args(["send", "--each", "hosts.txt", "--out", "audit"])
        .arg(project("examples/fleet-audit"));
    dago.run().exits(1).says("web2  unreachable").says("Connection refused");
    assert!(
        lab.read("audit/web1/result").ends_with("no\n")
            && lab.read("audit/web3/result").ends_with("yes\n")
    );
    assert_eq!(lab.read("audit/failed.txt"), "web2\n");
    assert!(lab.read("hosts/bastion.log").contains("Accepted publickey"));
}
