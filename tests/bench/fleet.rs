//! One script on many hosts, with connections warm.

use dago_tests::{Lab, Run};

use crate::measure::{in_turns, line, plain_host, table, time};

const HOSTS: usize = 20;

pub fn main(lab: &Lab) {
    let names = |stem: &str| (0..HOSTS).map(|number| format!("{stem}{number}")).collect::<Vec<_>>();
    let _ours: Vec<_> = names("dago").iter().map(|name| lab.host(name, "")).collect();
    let _plain: Vec<_> = names("plain").iter().map(|name| plain_host(lab, name)).collect();
    lab.write("hosts.txt", names("dago").join("\n"));
    lab.write("inventory", names("plain").join("\n"));
    lab.write("script.sh", "#!/bin/sh\nuname -s\n");
    let (root, config) = (lab.at(""), lab.at("sender/ssh_config"));
    lab.write(
        "ansible.cfg",
        format!(
            "[defaults]\nhome = {root}ansible\nremote_tmp = {root}ansible/remote\n[ssh_connection]
pipelining = true\ncontrol_path_dir = {root}ansible/warm
ssh_args = -F {config} -o ControlMaster=auto -o ControlPersist=600\n"
        ),
    );
    let words = [
        format!("dago send --each hosts.txt --jobs {HOSTS} script.sh"),
        format!("ansible all -i inventory --forks {HOSTS} --one-line -m script -a script.sh"),
    ];
    for words in &words {
        let ran = line(lab, words).run().ok();
        assert_eq!(ran.stdout.lines().filter(|line| line.contains("Linux")).count(), HOSTS);
    }
    let mut contenders = words.map(|words| line(lab, &words));
    let [dago, ansible] =
        in_turns((1, 10), |turn| time(contenders[turn].stderr(std::process::Stdio::null())));
    table(
        &format!("A script on {HOSTS} hosts, in ms"),
        &[("ansible -m script", &ansible), ("dago send --each", &dago)],
    );
}
