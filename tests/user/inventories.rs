//! The lists that `--each` reads, against Ansible's own reading of them.

use std::collections::BTreeMap;

use dago_tests::{Lab, Ran, Run};
use serde_json::Value;

const INI: &str = r#"; Hosts
lone ansible_host=10.0.0.1 ansible_user="the.user" note='a b' # the first
[web]  # in front
web[08:11].example.org
web-[a:c]:2200 ansible_user=deploy
rack[1:2]-n[0:4:2]
[db]
db1 ansible_ssh_host=2001:db8::1 ansible_port=2222
[2001:db8::2]:2201
192.0.2.[1:3]
web08.example.org ansible_port=2208
[db:vars]
ansible_user = 'postgres'
[prod:children]
web
db
[prod:vars]
ansible_user=prod
ansible_port=23 # not the usual
[all:vars]
ansible_user=everyone
[empty]
"#;

const YAML: &str = "# Hosts
all:
  vars: &usual {ansible_user: everyone, list: [1, 2]}
  hosts:
    lone: {ansible_host: 10.0.0.1}
  children:
    prod:
      vars:
        <<: *usual
        ansible_port: 23
      children:
        web:
          hosts:
            web[08:11].example.org:
            web-[a:c]:2200: {ansible_user: deploy}
        db:
db:
  vars: {ansible_user: postgres, ansible_group_priority: 5}
  hosts:
    db1: {ansible_port: '2222'}
    web08.example.org:
";

/// With an ssh that only fails, so that no name in a list is ever dialled.
fn send(lab: &Lab, words: &str) -> Ran {
    lab.bash("mkdir -p bin; printf '#!/bin/sh\\nexit 3' >bin/ssh; chmod +x bin/ssh").ok();
    lab.bash(&format!("PATH=$PWD/bin:$PATH dago send --bootstrap --json {words} -- true"))
}

fn ours(lab: &Lab, words: &str) -> BTreeMap<String, String> {
    let ran = send(lab, words);
    let lines: Vec<Value> = serde_json::from_str(&ran.stdout).expect(&ran.stderr);
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    lines.iter().map(|line| (text(&line["host"]), text(&line["destination"]))).collect()
}

fn ansibles(lab: &Lab, file: &str) -> BTreeMap<String, String> {
    let listed = lab.command("ansible-inventory").args(["-i", file, "--list"]).run().json();
    let place = |(name, variables): (&String, &Value)| {
        let get = |key: &str| {
            let value = variables
                .get(format!("ansible_ssh_{key}"))
                .or(variables.get(format!("ansible_{key}")));
            value.map(|value| value.to_string().trim_matches('"').to_owned())
        };
        let host = get("host").unwrap_or(name.clone());
        let host = if host.contains(':') { format!("[{host}]") } else { host };
        let port = get("port").map(|port| format!(":{port}")).unwrap_or_default();
        (name.clone(), format!("{}@{host}{port}", get("user").unwrap()))
    };
    listed["_meta"]["hostvars"].as_object().unwrap().iter().map(place).collect()
}

#[test]
fn an_inventory_gives_the_hosts_users_and_ports_that_ansible_reads() {
    let lab = Lab::new();
    lab.write("group_vars/web/login.yml", "ansible_user: from-a-folder");
    lab.write("host_vars/lone.yaml", "ansible_port: 99");
    for (file, text, count) in [("hosts.ini", INI, 19), ("hosts.yml", YAML, 9)] {
        lab.write(file, text);
        lab.bash("rm -rf out").ok();
        let expected = ansibles(&lab, file);
        assert_eq!(
            (ours(&lab, &format!("--each {file} --out out")), expected.len()),
            (expected.clone(), count)
        );
        assert_eq!(ours(&lab, "--each out/failed.txt"), expected);
        assert_eq!(ours(&lab, &format!("--each {file} --limit @out/failed.txt")), expected);
        lab.write("saved", format!("\u{feff}{}", text.replace('\n', " \r\n")));
        assert_eq!(ours(&lab, "--each saved"), expected);
        let directive = if file.ends_with("yml") { "%YAML 1.1\n---\n" } else { "" };
        let body = text.trim_start().trim_start_matches("---");
        lab.write("saved", [b"# B\xfcro\n", directive.as_bytes(), body.as_bytes()].concat());
        assert_eq!(ours(&lab, "--each saved"), expected);
        lab.bash(&format!("ansible-inventory -i {file} --list --yaml >piped")).ok();
        assert_eq!(ours(&lab, "--each - <piped"), expected);
    }
}

#[test]
fn a_limit_picks_what_ansibles_does() {
    let lab = Lab::new();
    lab.write("hosts", INI);
    for limit in [
        "ungrouped,web[-1]",
        "prod:!web:&db",
        "!db",
        "web0*,~rack[12]-n[^0]",
        "prod[1:3],db[5:]",
        "192.0.2.2:lone",
    ] {
        let listed = lab
            .bash(&format!("ansible -i hosts all --list-hosts --limit '{limit}' | tail -n+2"))
            .ok();
        let mut expected = Vec::from_iter(listed.stdout.split_whitespace());
        expected.sort();
        assert_eq!(
            Vec::from_iter(ours(&lab, &format!("--each hosts --limit '{limit}'")).into_keys()),
            expected,
            "{limit}"
        );
    }
    send(&lab, "--each hosts --limit 'prod,!wbe'").refuses("no host or group is called wbe");
    send(&lab, "--each hosts --limit empty").refuses("picks no host");
    lab.write("plain", "db01:2222\nweb01\nweb02:23");
    lab.write("host_vars/web02", "ansible_user: bob");
    assert_eq!(
        Vec::from_iter(ours(&lab, "--each plain --limit '!*01'").into_values()),
        ["bob@web02:23"]
    );
}

#[test]
fn what_is_not_supported_is_named() {
    let lab = Lab::new();
    let laughs =
        String::from_iter((1..30).map(|n| format!("g{n}: &g{n} [*g{0}, *g{0}, *g{0}]\n", n - 1)));
    for (text, words) in [
        ("a ansible_host='{{ address }}'", "ansible_host is a template"),
        ("a ansible_connection=winrm", "ansible_connection=winrm is not supported"),
        ("plugin: amazon.aws.aws_ec2\n", "no inventory plugin"),
        ("#!/bin/sh\n", "no inventory script"),
        ("[a:children]\nb\n[b:children]\na", "among its own children"),
        ("../a ansible_host=b", "can't be a host's name"),
        ("a ansible_host=-oProxyCommand=x", "is not a host"),
        ("a[0:999999]", "over 100000 hosts"),
        ("web1\nweb2 web3", "line 2"),
        ("w\0e\0b\0", "save it as UTF-8"),
        ("[web]\na\n[wbe:vars]\nansible_user=b", "the group wbe has no section"),
        (&format!("g0: &g0 x\n{laughs}"), "repetition limit"),
    ] {
        lab.write("hosts", text);
        send(&lab, "--each hosts").refuses(words);
    }
    send(&lab, "--each .").refuses("is a folder");
    lab.write(
        "hosts",
        "a ansible_ssh_common_args='-J b' ansible_become=True\nc ansible_connection=local",
    );
    send(&lab, "--each hosts --limit '!c'")
        .says("ansible_ssh_common_args is not supported")
        .says("ansible_become is not used");
}
