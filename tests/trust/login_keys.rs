//! Whatever logs in, signs.

use dago_tests::{Host, Lab, Run};

/// The sender logs in only as `settings` say. `script` makes the key `k` with `make`, which also
/// lets it in, and may use the ssh-agent at `$SOCKET`.
#[track_caller]
fn signs(lab: &Lab, script: &str, settings: &str) {
    let socket = lab.at("socket");
    let _agent = lab.command("ssh-agent").args(["-D", "-a", &socket]).start().hear("SSH_AUTH_SOCK");
    let key = lab.bash(&format!(
        "set -e; rm -rf k k.pub k-cert.pub; export SSH_AUTH_SOCK={socket}
         make() {{ ssh-keygen -q -f k \"$@\"; cat k.pub >>authorized; ssh-keygen -lf k.pub | cut -d' ' -f2; }}
         {script}"
    )).line();
    let usual = lab.bash("grep -v '^Identit\\|^Batch' a/ssh_config").line();
    lab.write("sender/ssh_config", format!("ControlPath {}\n{settings}\n{usual}", lab.at("none")));
    lab.write("ask", "#!/bin/sh\necho secret");
    let send = format!(
        "chmod +x ask; export LAB=$PWD SOCKET={socket} HOME=/ SSH_ASKPASS=$PWD/ask SSH_ASKPASS_REQUIRE=force
         id=$(dago send -d a -- true) && dago wait $id && dago verify $id --json"
    );
    assert_eq!(lab.bash(&send).json()["signer"], key);
    lab.bash("rm socket");
}

fn host(lab: &Lab) -> Host<'_> {
    lab.build_host("a").settings("require_signature = true").start()
}

#[test]
fn a_pem_key_signs_with_no_public_half_beside_it() {
    let lab = Lab::new();
    let _host = host(&lab);
    for kind in [
        "-t rsa -b 1024 -m PEM -N ''",
        "-t ecdsa -b 521 -m PKCS8 -N ''",
        "-t ecdsa -m PEM -N secret",
    ] {
        signs(&lab, &format!("make {kind}; rm k.pub"), "IdentityFile k");
    }
    lab.bash("ssh-keygen -qp -m PEM -P secret -N '' -f k").ok();
    lab.agent("agent", "true");
    lab.dago(&["pack", "agent", "--sign", "--key", "k"]).ok();
}

#[test]
fn the_name_of_a_key_may_have_tokens_and_variables() {
    let lab = Lab::new();
    let _host = host(&lab);
    let depth = dago_tests::account().dir.components().count() - 1;
    let from_home = "/..".repeat(depth) + &lab.at("k");
    for (name, file) in [
        (format!("%d{from_home}"), "k"),
        (format!("~{from_home}"), "k"),
        ("\"${LAB}/k %n-%p\"".into(), "k a-22022"),
    ] {
        signs(
            &lab,
            &format!("make -t ed25519 -N ''; mv k new; mv new '{file}'"),
            &format!("IdentityFile {name}"),
        );
    }
}

#[test]
fn an_agent_that_holds_only_the_certificate_signs() {
    let lab = Lab::new();
    let _host = host(&lab);
    lab.new_key("ca");
    lab.bash("echo cert-authority $(cat ca.pub) >authorized").ok();
    for (kind, left) in [("ed25519", "rm k k.pub k-cert.pub"), ("rsa -b 2048", "rm k k.pub")] {
        let script = format!(
            "make -t {kind} -N ''; sed -i '$d' authorized; ssh-keygen -qs ca -I k -n $(id -un) k.pub
             ssh-add -q k; ssh-add -qdk k; {left}"
        );
        signs(&lab, &script, "IdentityAgent $SOCKET\nIdentityFile k");
    }
}
