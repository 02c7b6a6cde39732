use dago_tests::{ACCOUNT, Gate, Lab, Run, until};

use crate::{Made, PORT};

/// Signs the public key `file` with the authority `ca`.
fn certify(lab: &Lab, ca: &str, file: &str, options: &str) {
    if !lab.path(ca).exists() {
        lab.new_key(ca);
    }
    lab.bash(&format!("ssh-keygen -q -s {ca} -I test {options} {file}")).ok();
}

fn holder(lab: &Lab, who: &str, ca: &str, options: &str) {
    lab.identity(who);
    certify(lab, ca, &format!("{who}/key.pub"), options);
}

/// A host that lets in the principals `staff`, with that tier, and `guest`.
fn trusting<'a>(lab: &'a Lab, name: &'a str) -> Made<'a> {
    let host = Made::open(lab, name);
    host.add_tier("staff");
    let allow =
        |words: &str| host.command().args(["allow", "--ca", "ca.pub"]).args(words.split(' ')).run();
    host.follow(allow("--name staff --principal staff --tier staff"));
    allow("--name visitors --principal guest").ok();
    host
}

/// Two hosts that know each other by the authorities `logins` and `servers` alone. The first lets Ada
/// in, and logs in to the second as `principal`: `hosts` may hand agents over, and `guest` may not.
fn fleet<'a>(lab: &'a Lab, names: [&'a str; 2], principal: &str) -> [Made<'a>; 2] {
    let [mut a, mut b] = names.map(|name| Made::init(lab, name));
    certify(lab, "logins", &format!("{}/keys/host.pub", names[0]), &format!("-n {principal}"));
    certify(
        lab,
        "servers",
        &format!("{}/keys/sshd.pub", names[1]),
        &format!("-h -n {}", b.address),
    );
    a.verb(&["link", "127.*", "--host-ca", "servers.pub", "--port", PORT]).ok();
    let allow = ["allow", "--ca", "logins.pub", "--name"];
    b.verb(&[&allow[..], &["fleet", "--principal", "hosts", "--peer"]].concat()).ok();
    b.verb(&[&allow[..], &["people", "--principal", "guest"]].concat()).ok();
    a.welcome("ada", &[]);
    a.serve();
    b.serve();
    [a, b]
}

#[test]
fn a_certificates_principal_picks_the_tier_and_others_stay_out() {
    let lab = Lab::new();
    holder(&lab, "ada", "ca", "-n staff");
    holder(&lab, "bob", "ca", "-n guest -V +1h");
    let host = trusting(&lab, "a");
    host.run("ada", "result $TIER.").ok().prints("staff.\n");
    host.run("bob", "result $TIER.").ok().prints(".\n");
    lab.agent("signed", "result $TIER.");
    lab.dago(&["--home", "ada", "send", "a", "signed", "--quiet"]).ok().prints("staff.\n");

    for (ca, options) in [("ca", "-n other"), ("ca", "-n staff -V -2h:-1h"), ("forged", "-n staff")]
    {
        holder(&lab, "cy", ca, options);
        host.ssh("cy", "info").exits(255).says("Permission denied");
    }
    holder(&lab, "cy", "ca", &format!("-n {ACCOUNT}"));
    host.verb(&["allow", "--ca", "ca.pub", "--name", "all"]).ok();
    host.ssh("cy", "info").ok();

    holder(&lab, "ada", "ca", "-n guest");
    host.run("ada", "result $TIER.").ok().prints(".\n");
    host.verb(&["allow", "ada/key-cert.pub"]).refuses("that is a certificate");
}

#[test]
fn a_revocation_of_a_holder_a_principal_or_the_authority_holds_on_open_connections() {
    let lab = Lab::new();
    let holders = [("ada", "-n staff"), ("bob", "-n staff"), ("cy", "-n guest")];
    holders.iter().for_each(|(who, options)| holder(&lab, who, "ca", options));
    let host = trusting(&lab, "a");
    let _masters = holders.map(|(who, _)| host.keep_connected(who));
    for (revoked, who, words) in [
        ("ada/key.pub", "ada", "is revoked"),
        ("staff", "bob", "names no principal"),
        ("visitors", "cy", "authority is no longer trusted"),
    ] {
        host.ssh(who, "info").ok();
        host.verb(&["revoke", revoked]).ok();
        host.ssh(who, "info").refuses(words);
    }
    assert_eq!(host.read("authorized_keys"), "");
}

#[test]
fn a_renewed_certificate_counts_at_once_though_a_warm_connection_has_the_old_one() {
    let lab = Lab::new();
    holder(&lab, "ada", "ca", "-n staff");
    let host = trusting(&lab, "a");
    host.edit("host.toml", "env.TIER", "sandboxes = 1\nenv.TIER");
    let dago = |words: &str| lab.bash(&format!("dago --home ada {words}"));
    for words in ["send -n a -- true", "sandbox ls --host a"] {
        until("it connected in time", || {
            lab.bash("for one in ada/ssh/*; do ssh -qS $one -O exit a; done; true");
            certify(&lab, "ca", "ada/key.pub", "-n staff -V -1m:+3s");
            dago("info a").status == 0
        });
        std::thread::sleep(std::time::Duration::from_secs(3));
        certify(&lab, "ca", "ada/key.pub", "-n staff");
        dago(words).ok();
    }
    let refusals = lab.bash("grep -rh 'has expired' a/audit | wc -l").line();
    assert!(refusals.parse::<u32>().unwrap() >= 2, "{refusals}");
}

#[test]
fn a_parked_agent_goes_on_with_its_hosts_renewed_certificate() {
    let lab = Lab::new();
    let [a, b] = fleet(&lab, ["a", "b"], "hosts");
    b.verb(&["drain"]).ok();
    let code = format!("[ $DAGO_HOP = 1 ] || go --wait 1h {}; result $DAGO_HOST", b.address);
    let (agent, mut id) = (lab.agent("agent", &code), String::new());
    until("it was turned away for the drain, before its certificate expired", || {
        certify(&lab, "logins", "a/keys/host.pub", "-n hosts -V -1m:+4s");
        id = lab.client("ssh", "ada").args(["a", "submit"]).feed(&agent).line();
        let status = || a.ssh("ada", &format!("status {id}")).stdout;
        until("it had tried", || status().contains("parked") || status().contains("ended"));
        status().contains("drain")
    });
    certify(&lab, "logins", "a/keys/host.pub", "-n hosts");
    until("the old one was refused", || lab.bash("grep -rq 'has expired' b/audit").status == 0);
    b.verb(&["undrain"]).ok();
    a.ssh("ada", &format!("wait {id}")).ok().prints("b\n");
}

#[test]
fn an_expiry_holds_on_an_open_connection_but_an_accepted_agent_keeps_its_tier() {
    let (lab, gate) = (Lab::new(), Gate::new());
    holder(&lab, "bob", "ca", "-n guest");
    let host = trusting(&lab, "a");
    host.edit("host.toml", "#max_agents = 64", "max_agents = 1");
    host.edit("host.toml", "go = []", &gate.tier());
    host.edit("host.toml", "env.TIER", &format!("{}\nenv.TIER", gate.tier()));
    let agent = lab.agent("agent", &format!("{}; result $TIER", gate.wait()));
    lab.client("ssh", "bob").args(["a", "submit"]).feed(&agent).ok();

    holder(&lab, "ada", "ca", "-n staff -V -1m:+15s");
    let master = host.keep_connected("ada");
    let id = lab.client("ssh", "ada").args(["a", "submit"]).feed(&agent).line();
    until("the certificate expired", || {
        std::thread::sleep(std::time::Duration::from_millis(500));
        host.ssh("ada", "ls").stderr.contains("has expired")
    });
    drop(master);
    gate.open();
    gate.await_callers(2);
    holder(&lab, "ada", "ca", "-n guest");
    host.ssh("ada", &format!("wait {id}")).ok().prints("staff\n");
}

#[test]
fn a_fleet_knows_its_hosts_by_certificates_alone() {
    let lab = Lab::new();
    let [a, b] = fleet(&lab, ["a.lab", "b.lab"], "guest");
    let code = format!("[ $DAGO_HOP = 1 ] || go {}; result $DAGO_HOST", b.address);
    a.run("ada", &code).prints("a.lab\n").says("may not hand over agents");

    // Each new link also ends the use of the warm connection.
    let relink = |ca| a.verb(&["link", "127.*", "--host-ca", ca, "--port", PORT]).ok();
    certify(&lab, "logins", "a.lab/keys/host.pub", "-n hosts");
    relink("logins.pub");
    a.run("ada", &code).prints("a.lab\n").says("Host key verification failed");
    lab.bash("cat servers.pub logins.pub >both.pub").ok();
    relink("both.pub");
    a.run("ada", &code).ok().prints("b.lab\n");
}

#[test]
fn a_queued_agent_does_not_start_once_its_authority_is_revoked() {
    let (lab, gate) = (Lab::new(), Gate::new());
    holder(&lab, "ada", "ca", "-n guest");
    let host = trusting(&lab, "a");
    host.edit("host.toml", "#max_agents = 64", "max_agents = 1");
    host.edit("host.toml", "go = []", &gate.tier());
    let agent = lab.agent("agent", &gate.wait());
    let [_, queued] =
        [(); 2].map(|()| lab.client("ssh", "ada").args(["a", "submit"]).feed(&agent).line());
    gate.await_callers(1);
    host.verb(&["revoke", "ca.pub"]).ok();
    gate.open();
    until("the spool was idle", || {
        let found = host.verb(&["recover", "--json"]).json();
        ["resumed", "queued", "busy"].iter().all(|count| found[count] == 0)
    });
    host.welcome("ada", &[]);
    host.ssh("ada", &format!("wait {queued}")).refuses("authority is no longer trusted");
}

#[test]
fn a_certificate_counts_however_its_authority_wrote_it() {
    let lab = Lab::new();
    holder(&lab, "ada", "ca", "-n staff");
    let host = trusting(&lab, "a");
    // Today's ssh-keygen sorts the extensions. So two of them change places, and are signed anew.
    lab.write("swap.py", SWAP_EXTENSIONS);
    lab.bash(r#"ssh-keygen -qN '' -t rsa -b 2048 -m PEM -f old"#).ok();
    host.verb(&[
        "allow",
        "--ca",
        "old.pub",
        "--name",
        "old",
        "--principal",
        "staff",
        "--tier",
        "staff",
    ])
    .ok();
    certify(
        &lab,
        "old",
        "ada/key.pub",
        "-n staff -O extension:a@example.org -O extension:b@example.org",
    );
    lab.bash("python3 swap.py ada/key-cert.pub old; ssh-keygen -Lf ada/key-cert.pub | grep -o '.@example.org'").prints("b@example.org\na@example.org\n");
    host.run("ada", "result $TIER").ok().prints("staff\n");

    certify(
        &lab,
        "ca",
        "ada/key.pub",
        r"-I $'ren\xe9' -n $'staff,ren\xe9' -O extension:x@example.org=$'\xff'",
    );
    host.run("ada", "result $TIER").ok().prints("staff\n");
}

const SWAP_EXTENSIONS: &str = r#"
import base64, subprocess, sys
kind, text = open(sys.argv[1]).read().split()[:2]
blob = base64.b64decode(text)
start = blob.rindex(b'rsa-sha2-512') - 8
body = blob[:start].replace(b'a@example', b'_@example').replace(b'b@example', b'a@example').replace(b'_@example', b'b@example')
signature = subprocess.check_output(['openssl', 'dgst', '-sha512', '-sign', sys.argv[2]], input=body)
blob = body + blob[start:-len(signature)] + signature
open(sys.argv[1], 'w').write(f'{kind} {base64.b64encode(blob).decode()}\n')
"#;

#[test]
fn a_signers_tier_holds_at_every_hop_of_a_fleet_that_lists_no_key() {
    let lab = Lab::new();
    holder(&lab, "sender", "ca", "-n staff");
    let hosts = ["a", "b", "c"].map(|name| lab.host(name, ""));
    hosts.iter().for_each(|host| {
        certify(&lab, "ca", &format!("{}/key.pub", host.name), &format!("-n hosts,{}", host.name))
    });
    let ca = lab.read("ca.pub");
    lab.write("authorized", format!("cert-authority,principals=\"staff,hosts\" {ca}"));
    let configure = |host: &dago_tests::Host, top: &str, people: &str, fleet: &str| {
        let key = format!("key = '{}'", ca.trim());
        let settings = format!(
            "{top}\n[tier.staff]\ngo = ['*']\nenv.TIER = 'staff'\n\
             [authority.people]\n{key}\ntier = 'staff'\nprincipals = ['{people}']\n\
             [authority.fleet]\n{key}\npeer = true\n{fleet}"
        );
        host.configure(&settings, "env.TIER = 'default'");
    };
    let all = "principals = ['hosts']\ntrusted = true";
    hosts.iter().for_each(|host| configure(host, "", "staff", all));
    lab.agent(
        "tour",
        "route=(b a b c); [ $DAGO_HOP = 4 ] || go ${route[DAGO_HOP]}; result $DAGO_HOST $TIER",
    );
    let tour = |options: &[&str]| lab.dago(&[&["send", "a", "tour"], options].concat()).ok();
    tour(&[]).prints("c staff\n");
    tour(&["--unsigned"]).prints("c default\n");
    lab.new_key("other");
    tour(&["--key", "other"]).prints("c default\n");

    let revoked = format!("revoked = ['{}']", lab.fingerprint("a"));
    for (top, people, fleet, words) in [
        ("", "others", all, ""),
        ("", "staff", "principals = ['b']\ntrusted = true", "it has been on a"),
        (&revoked, "staff", all, "it has been on a"),
        // As the first release would have written it.
        ("", "staff", "principals = ['hosts']", "is not trusted here"),
    ] {
        configure(&hosts[2], top, people, fleet);
        tour(&[]).prints("c default\n").says(words);
    }
}
