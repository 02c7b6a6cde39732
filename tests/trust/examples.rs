//! The shop and the enclave.

use dago_tests::{Lab, Run, project};

use crate::federation;

#[test]
fn the_papers_transaction_runs_across_two_hosts_in_tcl_and_in_python() {
    let lab = Lab::new();
    let readme = std::fs::read_to_string(project("examples/shop/README.md")).unwrap();
    let services = readme.split("```toml").nth(1).unwrap().split("[tier.default]").next().unwrap();
    let services = services.replace("/srv/shop", project("examples/shop").to_str().unwrap());
    let [_master, shop] =
        federation(&lab, ["master", "shop"], &services, "services = ['buy', 'buy_catalog']");
    let buy = |customer: &str, item: &str| {
        let mut dago = lab.command("dago");
        dago.args(["send", "master", "--set", "shop=shop", "--set", &format!("item={item}")]);
        dago.arg(project("examples/shop").join(customer)).run()
    };
    buy("customer.tcl", "book").exits(1).prints("the shop falls short: {credits 1 0}\n");
    shop.dago(&["credits", "add", "sender", "100"]).ok();
    for customer in ["customer.tcl", "customer.py"] {
        buy(customer, "piano").exits(1).says("no sale").says("it costs 4000 credits");
        let ran = buy(customer, "lamp")
            .ok()
            .says("for sale: {book 12} {lamp 30} {piano 4000}\nreceipt: ");
        let child = ran.stdout.split_whitespace().last().unwrap();
        let receipt = lab.dago(&["wait", child]).line();
        let ["paid", "30", "at", time, "order", track, "is", "due", "at", eta] =
            receipt.split(' ').collect::<Vec<_>>()[..]
        else {
            panic!("{receipt}");
        };
        assert!(track.len() == 32 && eta > time);
        assert_eq!(lab.dago(&["status", child, "--json"]).json()["host"], "master");
    }
    shop.dago(&["credits", "list"]).says("sender  40\n");
    let as_in_the_paper = "#!/usr/bin/tclsh\npackage require dago; namespace import dago::*
        puts [buy -syntax]; eval [buy -item book -account 1 -accounttype credits -address {1 Main St}]; puts $cost";
    lab.agent("here", as_in_the_paper);
    lab.dago(&["send", "shop", "here"])
        .ok()
        .says("buy [-syntax] [-item itemname]")
        .says("shop | 12\n");
}

#[test]
fn the_enclave_gives_a_stranger_an_aggregate_and_a_trusted_signer_the_share() {
    let lab = Lab::new();
    let (gateway, _enclave) = (lab.host("gateway", ""), lab.host("enclave", ""));
    lab.person("stranger", "");
    let source = project("examples/enclave");
    lab.bash(&format!(
        "cp -r {} srv; mkdir -m 755 srv/data; sqlite3 srv/data/patients.db <srv/patients.sql",
        source.display()
    ))
    .ok();
    let settings = lab.read("srv/host.toml").replace("/srv/enclave", &lab.at("srv"));
    let settings = settings.replace("ADA'S PUBLIC KEY", lab.identity("sender").trim());
    let settings = settings.replace("ROSA'S PUBLIC KEY", lab.identity("rosa").trim());
    lab.write(
        "enclave/host.toml",
        format!("waive = ['cgroup']\n{settings}{}", gateway.entry("peer = true")),
    );
    lab.write("via", format!("[ $DAGO_HOP = 1 ] || go enclave\n{}", lab.read("srv/agent.code")));

    let aggregate = "average age in the north ward: 51.0\n";
    for (host, agent) in [("enclave", "srv/agent.code"), ("gateway", "via")] {
        lab.dago(&["--home", "stranger", "send", host, agent]).ok().prints(aggregate);
        lab.dago(&["send", host, agent]).ok().prints(&format!("{aggregate}oldest: p5|74\n"));
    }
    lab.write("prying", "average age south || average id north || average age \"' OR 1 --\"");
    lab.dago(&["--home", "stranger", "send", "enclave", "prying"])
        .exits(1)
        .prints("")
        .says("fewer than 5");
}
