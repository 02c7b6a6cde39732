//! The page for those who look after a host.

use dago_tests::{Gate, Lab, Run};

use crate::page::{Page, assert_shows};

#[test]
fn upkeep() {
    let (lab, gate) = (Lab::new(), Gate::new());
    let mut page = Page::open(&lab, "docs/upkeep.md");
    lab.bash("mkdir -p srv/data; chmod 700 srv/data").ok();
    let host = lab.host("penne", &format!("shares = ['{}']", lab.at("srv/data")));
    let (mut doctor, shown) = page.command();
    assert_shows(&shown, &doctor.run().exits(1).stdout.replace(&lab.at("srv/"), "/srv/"));

    host.configure(&format!("max_agents = 1\n{}", lab.person("ada", "")), &gate.tier());
    for name in ["audit", "backup"] {
        lab.write(&format!("{name}/agent.toml"), format!("name = '{name}'"));
        let agent = lab.agent(name, &gate.wait());
        lab.client("ssh", "ada").args(["penne", "submit"]).feed(agent).ok();
    }
    gate.await_callers(1);
    // What a running agent uses is in the suite `upkeep`.
    let (mut ps, mut shown) = page.command();
    shown.retain(|line| !line.contains("running"));
    assert_shows(&shown, &ps.run().ok().says("running").stdout);
    gate.open();
    page.finish();
}
