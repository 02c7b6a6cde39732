//! The owner's signature, and sealed results.

use dago_tests::{Lab, Run, until};

fn pack_signed(lab: &Lab, options: &[&str]) -> Vec<u8> {
    lab.dago(&[&["pack", "agent", "--sign", "-o", "signed.tar"], options].concat()).ok();
    std::fs::read(lab.path("signed.tar")).unwrap()
}

#[test]
fn ssh_keygen_agrees_for_each_kind_of_key() {
    let lab = Lab::new();
    let host = lab.build_host("a").settings("require_signature = true").start();
    lab.agent("agent", "ls");
    for kind in ["ed25519", "ecdsa", "rsa"] {
        lab.bash(&format!(
            "ssh-keygen -qN '' -t {kind} -f {kind}; echo ada $(cat {kind}.pub) >allowed"
        ))
        .ok();
        let signed = pack_signed(&lab, &["--key", kind]);
        let verify =
            "ssh-keygen -Y verify -f allowed -I ada -n dago-agent -s agent.sig <agent.header";
        lab.bash(&format!("tar -xf signed.tar agent.header agent.sig; {verify}")).ok().says("Good");
        host.feed("run", signed).ok().prints("agent.code\n");
    }
}

#[test]
fn send_signs_with_the_login_key_even_if_only_ssh_agent_has_it() {
    let lab = Lab::new();
    let _host = lab.build_host("a").settings("require_signature = true").start();
    lab.agent("agent", "true");
    let socket = lab.at("socket");
    let _agent = lab.command("ssh-agent").args(["-D", "-a", &socket]).start().hear("SSH_AUTH_SOCK");
    lab.new_key("unrelated");
    let (key, only_agent) = (lab.fingerprint("sender"), "sed -i /^Identit/d sender/ssh_config");
    lab.bash(&format!(
        "SSH_AUTH_SOCK={socket} ssh-add unrelated sender/key; rm sender/key*; {only_agent}"
    ))
    .ok();
    let dago = |words: &[&str]| lab.command("dago").env("SSH_AUTH_SOCK", &socket).args(words).run();
    let id = dago(&["send", "-d", "a", "agent"]).line();
    dago(&["wait", &id]).ok();
    assert_eq!(dago(&["verify", &id, "--json"]).json()["signer"], key);
    dago(&["send", "a", "agent", "--unsigned"]).refuses("takes only signed agents");
}

#[test]
fn whatever_differs_from_what_was_signed_is_refused() {
    let lab = Lab::new();
    let host = lab.host("a", "");
    lab.write("agent/agent.data", "n=1");
    lab.agent("agent", "echo ran");
    let signed = pack_signed(&lab, &[]);
    for (change, why) in [
        ("echo id >>agent.code", "agent.code is not as it was signed"),
        ("echo n=2 >agent.data", "agent.data is not as it was signed"),
        ("touch extra", "extra is not as it was signed"),
        ("rm agent.sig", "has both agent.header and agent.sig"),
        ("sed -i 's/\"nonce\":\"/&0/' agent.header", "signature is bad"),
        (
            "rm agent.sig; ssh-keygen -qY sign -n dago-agent -f ../a/key <agent.header >agent.sig",
            "whom it names",
        ),
        (
            "rm agent.sig; ssh-keygen -qY sign -n git -f ../sender/key <agent.header >agent.sig",
            "signature is bad",
        ),
    ] {
        let changed = lab.bash(&format!(
            "rm -rf x; mkdir x; cd x; tar -xf ../signed.tar; {change}; tar -c . | tee ../x.tar"
        ));
        host.feed("run", changed.ok().bytes).refuses(why).prints("");
        lab.dago_run(&["x.tar"]).refuses(why).prints("");
        lab.dago(&["send", "a", "x.tar"]).refuses(why).prints("");
    }
    host.feed("run", signed).ok().prints("ran\n");
}

#[test]
fn a_signed_agent_is_one_journey_even_after_it_is_removed() {
    let lab = Lab::new();
    let host = lab.host("a", "");
    lab.person("other", "");
    lab.agent("agent", "echo ran");
    let signed = pack_signed(&lab, &[]);
    let id = host.feed("submit", &signed).line();
    host.ssh(&format!("wait {id}")).ok();
    let replay = || {
        host.feed("run", &signed)
            .refuses(&format!("has been here already, as journey {id}"))
            .prints("");
        lab.client("ssh", "other")
            .args(["a", "run"])
            .feed(&signed)
            .refuses("has been here already");
        lab.dago(&["send", "a", "signed.tar"]).refuses("has been here already");
    };
    replay();
    host.ssh(&format!("rm {id}")).ok();
    host.recover();
    replay();
    host.feed("run", pack_signed(&lab, &[])).ok().prints("ran\n");
}

#[test]
fn a_signature_expires() {
    let lab = Lab::new();
    let host = lab.host("a", "");
    lab.agent("agent", "echo ran");
    let signed = pack_signed(&lab, &["--expires", "3s"]);
    until("it expired", || lab.dago_run(&["signed.tar"]).status == 125);
    host.feed("run", signed).refuses("signature expired");
    lab.dago(&["pack", "agent", "--sign", "--expires", "2y"]).refuses("366 days at most");
}

#[test]
fn only_state_may_change_and_new_code_stays_behind() {
    let lab = Lab::new();
    let _hosts = ["a", "b"].map(|name| lab.host(name, ""));
    lab.write("agent/log/visits", "");
    lab.agent("agent", "[ $DAGO_HOP = 1 ] && exec ls -A; echo >>log/visits; touch notes.txt json.py .profile; go b");
    lab.dago(&["send", "a", "agent"])
        .exits(1)
        .says("log/visits is not as it was signed")
        .says("`state` in agent.toml");
    lab.write("agent/agent.toml", "state = ['log/']");
    let ran =
        lab.dago(&["send", "a", "agent"]).ok().says("left behind .profile").says("b | notes.txt");
    ran.never_says("b | json.py").never_says("b | .profile");
}

#[test]
fn a_sealed_result_is_closed_to_later_hosts_and_opened_for_its_owner() {
    let lab = Lab::new();
    let (a, _b) = (lab.host("a", "env = {SECRET = 'hush_hush'}"), lab.host("b", ""));
    let code = "if [ $DAGO_HOP = 0 ]; then
                  printf open | result; result --seal $SECRET; echo piped $SECRET | result --seal
                  python3 -c \"import dago; dago.result('python', '$SECRET', seal=True)\"
                  perl -Mdago -e 'sealed_result perl => $ENV{SECRET}'
                  echo 'package require dago; dago::result -seal tcl $env(SECRET)' | tclsh; go b
                fi; result last";
    let tar = lab.agent("agent", code);
    let id = lab.dago(&["send", "-d", "a", "agent"]).line();
    let clear =
        "openhush_hush\npiped hush_hush\npython hush_hush\nperl hush_hush\ntcl hush_hush\nlast\n";
    lab.dago(&["wait", &id]).ok().prints(clear);
    lab.bash("grep -r hush_hush b").exits(1);
    let closed = a.ssh(&format!("wait {id}")).ok().never_says("hush_hush").stdout;
    lab.command("dago").arg("unseal").feed(&closed).ok().prints(clear);
    let first = &closed[4..closed.find("END AGE ENCRYPTED FILE-----\n").unwrap() + 28];
    lab.command("age")
        .args(["-d", "-i", "sender/keys/owner.age"])
        .feed(first)
        .ok()
        .prints("hush_hush\n");
    a.feed("run", tar).says("only a signed agent").never_says("hush_hush");
}

#[test]
fn a_python_folder_travels_with_a_stale_cache() {
    let lab = Lab::new();
    let _hosts = ["a", "b"].map(|name| lab.host(name, ""));
    lab.write("agent/helper.py", "NEXT = 'b'");
    lab.bash("python3 -m compileall -q agent; echo >>agent/helper.py; ls agent/__pycache__/*").ok();
    lab.agent("agent", "#!/usr/bin/python3\nimport dago, helper\nif dago.var.get('location') == 'a': dago.go(helper.NEXT)");
    lab.dago(&["send", "a", "agent"]).ok().never_says("left behind");
}

#[test]
fn unseal_opens_armour_as_mail_and_editors_leave_it_and_fails_if_any_stays_closed() {
    let lab = Lab::new();
    let host = lab.host("a", "");
    lab.agent("agent", "result --seal hush_hush");
    let id = lab.dago(&["send", "-d", "a", "agent"]).line();
    let armour = host.ssh(&format!("wait {id}")).ok().stdout;
    let unseal = |text: &str| lab.command("dago").arg("unseal").feed(text);
    for line_end in ["\r\n", " \n", "\n\n", "\n\t"] {
        unseal(armour.replace('\n', line_end).trim_end()).ok().prints("hush_hush\n");
    }
    unseal(&format!("a\r\n{}b\r\n", armour.replace('\n', "\r\n")))
        .ok()
        .prints("a\r\nhush_hush\nb\r\n");
    for damaged in [&armour[..100], &armour.replace('\n', " "), &armour.replace('\n', "\n> ")] {
        let text = format!("{damaged}\n");
        unseal(&(text.clone() + &armour))
            .exits(1)
            .says("1 of the sealed parts")
            .prints(&(text + "hush_hush\n"));
    }
    unseal(armour.split_once('\n').unwrap().1).exits(1);
    unseal(&String::from_iter(armour.chars().flat_map(|letter| [letter, '\0'])))
        .exits(1)
        .says("UTF-16");
}
