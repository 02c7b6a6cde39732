//! Which images an agent may ask a host for.

use dago_tests::{Gate, Lab, Ran};

use crate::fixtures::*;

fn send(lab: &Lab, requests: &str) -> Ran {
    lab.write("agent/agent.toml", requests);
    lab.agent("agent", "result in $DAGO_IMAGE");
    lab.dago(&["send", "penne", "agent.tar"])
}

#[test]
fn an_agent_gets_only_an_image_that_its_tier_lists() {
    let lab = Lab::new();
    let penne = lab.host("penne", "");
    busybox(&lab, "penne");
    send(&lab, "image = 'busybox'").refuses("the image \"busybox\", which is not granted");
    send(&lab, "image = 'absent'").refuses("the image \"absent\", which is not granted");
    send(&lab, "image = 'busybox'\nimages = ['*']").refuses("`images` is a key of tiers");

    penne.configure("", "images = ['busy*', 'absent']");
    send(&lab, "image = 'busybox'").ok().says("in busybox");
    send(&lab, "").ok().says("in host");
    send(&lab, "image = 'absent'").refuses("there is no image \"absent\" here");
    lab.dago(&["send", "penne", "--image", "busybox", "--", "ls", "/bin/busybox"]).ok();
    penne.ssh("info").ok().says("busy*");
}

#[test]
fn a_tier_with_an_image_of_its_own_does_not_grant_host() {
    let lab = Lab::new();
    let penne = lab.host("penne", "image = 'busybox'");
    busybox(&lab, "penne");
    send(&lab, "").ok().says("in busybox");
    send(&lab, "image = 'host'").refuses("the image \"host\", which is not granted");
    penne.configure("", "image = 'busybox'\nimages = ['host']");
    send(&lab, "image = 'host'").ok().says("in host");
}

#[test]
fn a_queued_agent_holds_its_image() {
    let (lab, gate) = (Lab::new(), Gate::new());
    let tier = format!("images = ['*']\n{}", gate.tier());
    let penne = lab.build_host("penne").settings("max_agents = 1").tier(&tier).start();
    busybox(&lab, "penne");
    penne.dago(&["image", "import", "busybox.tar", "--name", "other"]).ok();
    penne.submit(&gate.wait());
    let send = ["send", "--detach", "penne", "--image", "busybox", "--", "ls", "/bin/busybox"];
    let id = lab.dago(&send).line();
    penne.dago(&["image", "remove", "busybox"]).refuses(&id);
    penne.dago(&["image", "import", "busybox.tar"]).refuses(&id);
    penne.dago(&["image", "remove", "other"]).ok();
    gate.open();
    lab.dago(&["wait", &id]).ok().prints("/bin/busybox\n");
    dago_tests::until("it was free", || penne.dago(&["image", "remove", "busybox"]).status == 0);
}
